"""Onward under Lightning."""

from onward.integrations.lightning import fit

__all__ = ["fit"]
