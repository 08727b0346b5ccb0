"""Checkpoints: what goes into one, how it is written, and which are kept."""
