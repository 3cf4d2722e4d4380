"""Lifts the functions that an author writes to the three that a user calls."""
