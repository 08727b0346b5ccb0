"""Onward's checkpoints inside training loops that other libraries own."""
