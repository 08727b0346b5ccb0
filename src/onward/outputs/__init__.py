"""The files that a script writes: seeing them written, keeping them with checkpoints, and putting them back."""
