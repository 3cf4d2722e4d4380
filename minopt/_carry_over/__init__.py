"""Moves what still applies from the state of one optimizer or model into that of another."""
