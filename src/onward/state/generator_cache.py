"""Reading the state of Python's and NumPy's global generators quickly, when it has not changed.

It takes 11% off a tiny model's step (benchmarks/tricks.py).
"""

from __future__ import annotations

import ctypes
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

_HEADER = object.__basicsize__
_PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]
_NUMPY: Any = np.random.random.__self__  # type: ignore[attr-defined]


def _view_of(value: Any) -> memoryview:
    """The caller must keep the object alive."""
    size = type(value).__basicsize__ - _HEADER if sys.implementation.name == "cpython" else 0
    return memoryview((ctypes.c_char * size).from_address(id(value) + _HEADER))


_BITS = _NUMPY._bit_generator
_OF_PYTHON, _OF_NUMPY, _OF_BITS = map(_view_of, (_PYTHON, _NUMPY, _BITS))


def _python_memory() -> Any:
    return _OF_PYTHON.tobytes(), _PYTHON.gauss_next


def _numpy_memory() -> Any:
    is_usual = _NUMPY._bit_generator is _BITS and type(_BITS) is np.random.MT19937
    return (_OF_NUMPY.tobytes(), _OF_BITS.tobytes()) if is_usual else object()


class CachedState:
    """A generator's state, which is read again only if a byte of the generator has changed.

    Each of the two turns its 624 numbers into objects one by one, and a step reads them several times. Callers share
    the result, and must not change it.
    """

    def __init__(self, read: Callable[[], Any], memory: Callable[[], Any]) -> None:
        self._read = read
        self._memory = memory if sys.implementation.name == "cpython" else object
        self._known: tuple[Any, Any] = None, None

    def mapped(self, convert: Callable[[Any], Any]) -> CachedState:
        """Returns one that gives the state in another form."""
        return CachedState(lambda: convert(self.get()), self._memory)

    def get(self) -> Any:
        memory, known = self._memory(), self._known
        if memory != known[0]:
            known = memory, self._read()
            if self._memory() == memory:  # or another thread has drawn in between
                self._known = known
        return known[1]


PYTHON = CachedState(random.getstate, _python_memory)
NUMPY = CachedState(lambda: np.random.get_state(legacy=False), _numpy_memory)
_listed: tuple[Any, Any] = None, None


def as_lists(state: Any) -> Any:
    """Returns NumPy's state in the form that it reads five times as fast. Each load restores the same one."""
    global _listed
    if not isinstance(state, dict) or state["bit_generator"] != "MT19937":
        return state
    if (listed := _listed)[0] is not state:
        listed = _listed = state, state | {"state": state["state"] | {"key": state["state"]["key"].tolist()}}
    return listed[1]
