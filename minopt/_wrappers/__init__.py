"""Wrappers: each takes a triple and returns one."""
