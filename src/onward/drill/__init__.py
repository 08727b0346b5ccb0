"""Injecting real faults, and comparing the result with an undisturbed run's."""
