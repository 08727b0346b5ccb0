"""Python's and NumPy's global generators. Their own accessors are too slow for each step, so these read their memory.

A state is an ordinary one, made again only when the memory has changed. Any other generator takes the ordinary way.
"""

from __future__ import annotations

import ctypes
import random
import struct
import sys
from typing import Any

import numpy as np

_Words = ctypes.c_char * (625 * 4)
"""The Mersenne Twister's 624 words and its position among them."""


def _words_of(generator: random.Random) -> Any:
    if sys.implementation.name != "cpython" or random.Random.__basicsize__ < object.__basicsize__ + ctypes.sizeof(
        _Words
    ):
        return None
    words = _Words.from_address(id(generator) + object.__basicsize__)
    *key, position = generator.getstate()[1]
    return words if words.raw == struct.pack("625I", position, *key) else None


class PythonGlobal:
    def __init__(self) -> None:
        self._generator: Any = random.getstate.__self__  # type: ignore[attr-defined]
        self._words = _words_of(self._generator)
        self._raw = b""
        self._state: Any = None

    def get(self) -> Any:
        raw = self._words.raw if self._words else b""
        if not raw or raw != self._raw or self._generator.gauss_next != self._state[2]:
            self._raw, self._state = raw, random.getstate()
        return self._state

    def set(self, state: Any) -> None:
        if self._raw and state is self._state:
            self._words.raw, self._generator.gauss_next = self._raw, state[2]
        else:
            random.setstate(state)


class NumpyGlobal:
    def __init__(self) -> None:
        self._bits: Any = None
        self._words: Any = None
        self._raw = b""
        self._state: Any = None

    def _follow(self) -> None:
        if (bits := np.random.get_bit_generator()) is not self._bits:  # type: ignore[attr-defined]
            self._bits, self._raw = bits, b""
            self._words = _Words.from_address(bits.ctypes.state_address) if type(bits) is np.random.MT19937 else None

    def get(self) -> Any:
        self._follow()
        raw = self._words.raw if self._words else b""
        # A normal draw can use up a cached Gaussian and leave that memory as it was.
        if not raw or raw != self._raw or self._state["has_gauss"]:
            self._raw, self._state = raw, np.random.get_state(legacy=False)
        return self._state

    def set(self, state: Any) -> None:
        self._follow()
        if self._raw and state is self._state and not state["has_gauss"]:
            np.random.set_bit_generator(self._bits)  # type: ignore[attr-defined] # drops a cached Gaussian
            self._words.raw = self._raw
        else:
            np.random.set_state(state)
