"""Turns a stage into the three functions that users call, on their own pytrees."""
