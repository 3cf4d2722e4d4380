"""Lifts the functions that an author writes to a `Stage`: an optimizer on buffers."""
