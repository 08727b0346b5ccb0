"""The plain data in a pickle, read from its opcodes. Nothing is imported, built or called."""

from __future__ import annotations

import pickletools
from dataclasses import dataclass, field
from typing import Any

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_GETS = ("GET", "BINGET", "LONG_BINGET")


@dataclass(eq=False)
class Call:
    """Stands for whatever the pickle would have made of `parts`."""

    parts: list[Any] = field(default_factory=list)


def plain_data(data: bytes) -> Any:
    """Tuples become lists, and keys become text. Raises ValueError if it is malformed."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def take(count: int | None) -> list[Any]:
        start = marks.pop() if count is None else len(stack) - count
        taken, stack[start:] = stack[start:], []
        return taken

    try:
        for code, argument, _ in pickletools.genops(data):
            name, marked = code.name, pickletools.markobject in code.stack_before
            if name == "MARK":
                marks.append(len(stack))
            elif name.endswith("PUT") or name == "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif name in _GETS:
                stack.append(memo[argument])  # type: ignore[index]
            elif name.startswith("APPEND"):
                items = take(None if marked else 1)
                stack[-1].extend(items)
            elif name.startswith("SETITEM") or name.endswith("DICT"):
                items = take(None if marked else 2 if name == "SETITEM" else 0)
                stack += [{}] * name.endswith("DICT")
                stack[-1].update(zip(map(as_text, items[::2]), items[1::2], strict=True))
            elif "TUPLE" in name or "LIST" in name:
                stack.append(take(None if marked else len(code.stack_before)))
            elif name == "BUILD":
                state = stack.pop()
                stack[-1].parts.append(state)
            elif name == "STOP":
                return stack[-1]
            elif code.stack_before:
                stack.append(Call(take(None if marked else len(code.stack_before))))
            elif code.stack_after:
                stack.append(_CONSTANTS.get(name, argument))
    except (LookupError, AttributeError, TypeError, OverflowError) as error:
        raise ValueError(f"its opcodes do not fit together: {error!r}") from None


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else longest_bytes(value).decode("latin-1")


def longest_bytes(value: Any) -> bytes:
    """An array's contents, whichever protocol and NumPy wrote it."""
    longest: Any = b""
    waiting, seen = [value], set()
    while waiting:
        if isinstance(item := waiting.pop(), str | bytes | bytearray):
            longest = max(longest, item, key=len) if item not in ("_codecs encode", "latin1") else longest
        elif isinstance(item, list | Call) and id(item) not in seen:
            seen.add(id(item))
            waiting += item.parts if isinstance(item, Call) else item
    return longest.encode("latin-1") if isinstance(longest, str) else bytes(longest)
