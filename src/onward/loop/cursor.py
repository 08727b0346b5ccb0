"""Keeps a `Position` that a script has pickled loadable, since a pickle names its class by this module."""

from onward.core.run_state import Position

__all__ = ["Position"]
