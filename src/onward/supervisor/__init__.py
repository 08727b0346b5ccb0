"""Keeping a trainer alive from outside: restarts, hangs, leaks, signals and launching. Nothing here imports torch."""
