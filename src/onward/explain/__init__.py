"""Reading about a run. Nothing here imports torch."""
