"""How the script takes a loop's items. What a comprehension or `sum` has gathered so far is in no variable."""

from __future__ import annotations

import dis
import functools
import inspect
import os
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import NamedTuple

from onward.state.graph.liveness import number_at
from onward.state.graph.scopes import Frames, stack
from onward.utils.origins import is_runtime

Offsets = Mapping[tuple[int, CodeType], int]
"""Where each running function stands, by its frame's id and its code."""
_GATHERING = ("LIST_APPEND", "SET_ADD", "MAP_ADD")


class _Waiting(NamedTuple):
    """What a function is doing at one instruction."""

    takes_one: bool
    """Whether it asks for a single item, by `for`, `next` or `yield from`."""
    gathers: bool
    """Whether that `for` is a comprehension's."""
    inside: list[range]
    """The offsets of each other `for` that it is in."""


@functools.lru_cache(256)
def _waiting_at(code: CodeType, offset: int) -> _Waiting:
    instructions = list(dis.get_instructions(code))
    now = instructions[number_at(instructions, offset)]
    loops = [range(one.offset, one.argval) for one in instructions if one.opname == "FOR_ITER"]
    gathering = set()
    for one in instructions:
        if one.opname in _GATHERING and one.argval > 1:  # the result lies below one iterator for each `for`
            gathering.update([loop.start for loop in loops if one.offset in loop][1 - one.argval :])
    # A call begins in the source where the name of its function does.
    names = (
        one.argval
        for one in instructions
        if one.positions and now.positions and one.positions[::2] == now.positions[::2]
    )
    takes_one = now.opname in ("FOR_ITER", "SEND") or any(name in ("next", "__next__") for name in names)
    return _Waiting(takes_one, now.offset in gathering, [one for one in loops if one.start < now.offset < one.stop])


def offsets() -> Offsets:
    return {(id(frame), frame.f_code): frame.f_lasti for frame in stack()}


def _named(what: str, frame: FrameType) -> str:
    return f"the {what} at {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def unstorable_consumer(frames: Frames, made_at: Offsets) -> str:
    """Is called inside a loop's iterator. Names what is asking for the item, if a resume would begin that anew."""
    own, is_asking = frames.all(), True
    for frame in stack() if own else ():
        code = frame.f_code
        passes_on = bool(code.co_flags & inspect.CO_GENERATOR) or code.co_name == "__next__"
        if is_runtime(code.co_filename):
            is_asking = passes_on
            continue
        waiting = _waiting_at(code, frame.f_lasti)
        if is_asking and not (passes_on or frame in own):
            continue  # a library's function, whose variables are not stored. Its caller is named.
        if is_asking and (waiting.gathers or not waiting.takes_one):
            return _named("comprehension" if waiting.gathers else "call", frame)
        if frame in own and any(made_at.get((id(frame), code), -1) not in loop for loop in waiting.inside):
            return _named("`for` round the line", frame)
        if frame is own[-1]:
            break
        is_asking &= passes_on
    return ""
