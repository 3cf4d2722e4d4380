"""Reads and writes the parts of any state: slots, counters, hyperparameters and shardings."""
