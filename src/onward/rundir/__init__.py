"""A run's folder: its layout and the files that tell what happened. Nothing here imports torch."""
