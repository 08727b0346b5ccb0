"""The drivers for training loops that other libraries own."""
