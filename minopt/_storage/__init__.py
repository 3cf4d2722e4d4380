"""Checkpoints, configs and pickles, and all that opens those of earlier releases."""
