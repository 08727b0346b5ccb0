"""Putting a wrapper in the place of a function, so that it passes for that function."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class _Inside(threading.local):
    busy = False


_inside = _Inside()


@contextmanager
def busy() -> Iterator[None]:
    """Lets the calls that a stand-in makes itself go straight through."""
    before, _inside.busy = _inside.busy, True
    try:
        yield
    finally:
        _inside.busy = before


class _StandIn:
    """Passes for the function: it does not become a method in a class, and `in os.supports_fd` still holds."""

    def __init__(self, original: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
        self._original, self._wrapper = original, wrapper
        functools.update_wrapper(self, original, updated=())

    def __call__(self, /, *given: Any, **named: Any) -> Any:
        if _inside.busy or sys.is_finalizing():
            return self._original(*given, **named)
        return self._wrapper(self._original, *given, **named)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __or__(self, other: Any) -> Any:
        return self._original | other

    def __reduce__(self) -> Any:
        return self._original.__qualname__

    def __repr__(self) -> str:
        return repr(self._original)


def stand_in(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name, None)
    if original is None or any(getattr(one, "_wrapper", None) is wrapper for one in _layers(original)):
        return
    wrapped = _StandIn(original, wrapper)
    if isinstance(owner, type):
        method = functools.wraps(original)(lambda *given, **named: wrapped(*given, **named))
        vars(method)["_wrapper"] = wrapper
        setattr(owner, name, method)
    else:
        wrapped.__module__ = owner.__name__
        setattr(owner, name, wrapped)


def _layers(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)
