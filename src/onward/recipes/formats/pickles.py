"""The plain data in a pickle. Nothing that it names is imported or called."""

from __future__ import annotations

import io
import pickle
from typing import Any


class Call:
    """Stands for whatever the pickle would have built, and keeps what it would have been built from."""

    def __init__(self, *arguments: Any) -> None:
        self.parts = list(arguments)

    def __setstate__(self, state: Any) -> None:
        self.parts.append(state)


class _Unpickler(pickle._Unpickler):  # the one in C allocates as much as a damaged memo index asks for
    def find_class(self, module: str, name: str) -> Any:
        return lambda *arguments: Call(*arguments)  # a new function, since a pickle can set its attributes


def plain_data(data: bytes) -> dict[str, Any]:
    """Returns a pickled dict, with text for its keys. Raises ValueError if it is malformed."""
    try:
        return {as_text(key): value for key, value in _Unpickler(io.BytesIO(data), encoding="latin-1").load().items()}
    except Exception as error:
        raise ValueError(f"it is no pickle of a dict: {error!r}") from None


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else longest_bytes(value).decode("latin-1")


def longest_bytes(value: Any) -> bytes:
    """An array's contents, whichever protocol and NumPy wrote it."""
    longest: Any = b""
    waiting, seen = [value], set()
    while waiting:
        if isinstance(item := waiting.pop(), str | bytes | bytearray):
            longest = longest if isinstance(item, str) and item == "latin1" else max(longest, item, key=len)
        elif isinstance(item, list | tuple | Call) and id(item) not in seen:
            seen.add(id(item))
            waiting += item.parts if isinstance(item, Call) else item
    return longest.encode("latin-1") if isinstance(longest, str) else bytes(longest)
