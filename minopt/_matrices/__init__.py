"""Leaves as stacks of matrices, and work on those, on one device or across a mesh."""
