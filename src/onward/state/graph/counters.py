"""The iterators round a `Run`'s loops, such as an `enumerate`, which no variable leads to."""

from __future__ import annotations

import ctypes
import functools
import gc
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from onward.state.graph.scopes import Frames, stack
from onward.utils.origins import is_runtime

_OF_ITERTOOLS = ("islice", "zip_longest", "accumulate", "batched", "compress", "cycle", "dropwhile", "pairwise")
_KINDS = frozenset({enumerate, zip, map, *(getattr(itertools, name, zip) for name in _OF_ITERTOOLS)})
_NAMES = frozenset(kind.__name__ for kind in _KINDS)
_MOST = 64
"""So many iterators are followed from each."""


def _remembers(value: Any) -> bool:
    """Tells whether it carries something from one item to the next. A `map` does so only in a second iterator."""
    return type(value) in _KINDS and (type(value) is not map or len(value.__reduce__()[1]) > 2)


def _held_by(value: Any) -> Iterator[Any]:
    """Asks the collector for a tuple's items too, since one inside a `zip_longest` may have null pointers."""
    for one in gc.get_referents(value):
        yield from gc.get_referents(one)[:_MOST] if type(one) in (tuple, dict) else [one]


def _loop_in(iterator: Any, seen: set[int]) -> str:
    """Names the loop that it draws from, perhaps through others such as a progress bar's, or else returns nothing."""
    for one in _held_by(iterator):
        if not hasattr(type(one), "__next__") or id(one) in seen or len(seen) >= _MOST:
            continue
        seen.add(id(one))
        if type(one) is types.GeneratorType:
            if is_runtime((code := one.gi_code).co_filename):
                if code.co_name in ("epochs", "batches", "steps") and one.gi_frame:
                    return code.co_name
                continue
            if one.gi_running and any(one.gi_frame is frame for frame in stack()):
                return code.co_name
        if name := _loop_in(one, seen):
            return f"{type(one).__name__}({name})" if _remembers(one) else name
    return ""


def _round_the_loops(objects: list[Any]) -> Iterator[tuple[str, Any]]:
    objects[:] = itertools.compress(objects, map(_KINDS.__contains__, map(type, objects)))
    for one in objects:  # the others are let go at once, since a thread cannot finish a tuple that is held here
        if _remembers(one) and (name := _loop_in(one, set())):
            yield f"{type(one).__name__}({name})", one


def _fields(iterator: Any) -> Any:
    """Returns its first words in memory, since neither an `enumerate` nor an `islice` has a setter."""
    count = 1 if type(iterator) is enumerate else 5
    return (ctypes.c_ssize_t * count).from_address(id(iterator) + object.__basicsize__)


@functools.cache
def _is_laid_out_as_known() -> bool:
    next(sliced := itertools.islice(source := iter(range(9)), 2, 8, 3))
    numbered = enumerate("", 0x0123_4567)
    return _fields(numbered)[0] == 0x0123_4567 and list(_fields(sliced)) == [id(source), 5, 8, 3, 3]


def _count(iterator: Any) -> int | None:
    if type(iterator) is enumerate:
        return int(iterator.__reduce__()[1][1])
    if type(iterator) is not itertools.islice or not _is_laid_out_as_known():
        return None
    _, wanted, _, stride, taken = _fields(iterator)
    return taken if stride == 1 and wanted == taken else None


def _set_count(iterator: Any, count: int) -> bool:
    if _count(iterator) is not None and _is_laid_out_as_known():
        for place in (0,) if type(iterator) is enumerate else (1, 4):
            _fields(iterator)[place] = count
    return _count(iterator) == count


class Counters:
    """Finds them among all the process's objects. That takes a tenth of a second, so it is done only for a reason.

    Args:
        frames: The script's running functions.
        consumers: Names whatever else has a state of its own from taking the loops' items.
    """

    def __init__(self, frames: Frames, consumers: Callable[[], Iterable[str]]) -> None:
        self._frames, self._consumers = frames, consumers
        self._has_seen_one = False
        self._begun: set[Any] = set()
        self._bare: set[Any] = set()
        """The places in the script at which a search has found none round the present loops."""

    def _place(self) -> tuple[tuple[types.CodeType, int], ...]:
        return tuple((frame.f_code, frame.f_lineno) for frame in self._frames.all())

    def note_loop(self) -> None:
        """Is called as a loop begins. One that a helper has made is then still among the few youngest objects."""
        self._bare.clear()
        if not self._has_seen_one and (place := self._place()) not in self._begun:
            self._begun.add(place)
            self._has_seen_one = any(_round_the_loops(gc.get_objects(0) + gc.get_objects(1)))

    def read(self) -> dict[str, int | None]:
        """Returns each one's count, or None if that is not all its state."""
        return self._search() | dict.fromkeys(self._consumers())

    def _search(self) -> dict[str, int | None]:
        place = self._place()
        is_named = any(not _NAMES.isdisjoint(code.co_names) for code, _ in place)
        if place in self._bare or not (is_named or self._has_seen_one):
            return {}
        if not (found := {name: _count(one) for name, one in _round_the_loops(gc.get_objects())}):
            self._bare.add(place)
        return found

    def write(self, stored: Mapping[str, int | None]) -> list[str]:
        """Returns the names of those that could not be set."""
        counts = {name: count for name, count in stored.items() if count is not None}
        found = _round_the_loops(gc.get_objects() if counts else [])
        failed = [name for name, one in found if name in counts and not _set_count(one, counts[name])]
        return [*failed, *(name for name in stored if name not in counts)]
