"""The stages of a stream that hold rows, such as a shuffle buffer, and how one finds its place again.

No row is stored. A stage notes where its source stood before the oldest row that it still holds, and reads on from
there. So a checkpoint stays small whatever the rows are, and the way back is a few buffers long at any position.
"""

from __future__ import annotations

import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol

import numpy as np
import torch
import xxhash

from onward.data.failure import Failure
from onward.state import generator_cache

_ROWS_CHECKED, _ROWS_APART, _SAMPLED = 32, 7, 8
_WHERE_FROM = ("__url__", "__local_path__")


class Source(Protocol):
    """What a stage reads from."""

    def open(self, state: Any) -> Iterator[Any]:
        """Reads from a `state`, or from the start if that is None."""

    def state(self) -> Any:
        """Returns where it stands, as data for JSON."""


def dumps(state: Any) -> str:
    """Text costs nothing to copy, and `datasets` copies its state for each row."""
    return json.dumps(state, default=lambda array: array.tolist())


def _position(state: Any) -> Any:
    """Leaves out what may differ between two readings that stand at the same row."""
    if isinstance(state, list):
        return list(map(_position, state))
    if not isinstance(state, dict):
        return state
    if "ex_iterables" in state:  # the parts of a concatenation that have ended
        state = state | {"ex_iterables": state["ex_iterables"][state.get("ex_iterable_idx", 0) :]}
    unused = "examples_iterable" if state.get("previous_state") or "onward" in state else None
    return {key: _position(one) for key, one in state.items() if key not in ("start", unused)}


def _rows_in(item: Any) -> int:
    """`datasets` hands on a key with a row, or with a table of them."""
    return len(item[1]) if type(item) is tuple and item and type(item[-1]).__module__ == "pyarrow.lib" else 1


def _glimpse(value: Any) -> Any:
    """Returns a few of its values."""
    if isinstance(value, dict):
        return [_glimpse(one) for key, one in value.items() if key not in _WHERE_FROM]
    if isinstance(value, str | bytes):
        return len(value), value[:: len(value) // (4 * _SAMPLED) + 1]
    if isinstance(value, list | tuple):
        return len(value), list(map(_glimpse, value[:: len(value) // _SAMPLED + 1]))
    if isinstance(value, np.ndarray | torch.Tensor):
        return _glimpse(value.reshape(-1)[:: int(np.prod(value.shape)) // _SAMPLED + 1].tolist())
    if type(value).__module__ == "pyarrow.lib":
        return len(value), _glimpse(value.slice(max(0, len(value) - 1)).to_pylist())
    return value if isinstance(value, int | float) else None


def _draws() -> tuple[Any, ...]:
    return generator_cache.PYTHON.get(), generator_cache.NUMPY.get(), torch.default_generator.get_state()


class Search:
    """What the stages of one stream share while they go to their places."""

    def __init__(self, beat: Callable[[], object], place: str | None) -> None:
        self.beat, self.is_on, self.has_failed = beat, place is not None, False
        self.unmoved_from = place
        """The stream's place, until it has given a sample."""
        self._before: tuple[Any, ...] | None = None

    @property
    def is_lost(self) -> bool:
        return self.is_on and self.has_failed

    @contextmanager
    def giving_up(self) -> Iterator[None]:
        """Leaves an error on the way to the replay, which meets it too if it is the script's. An outage is raised."""
        try:
            yield
        except Exception as error:
            if not self.is_on or Failure.of(error).passing:
                raise
            self.has_failed = True

    def watching(self, rows: Iterator[Any]) -> Iterator[Any]:
        """Fails if a row takes a random draw, since it would not get the one that it had the first time."""
        while self.is_on:
            self._before = _draws()
            row = next(rows, self)
            self.note_draws()
            self._before = None
            if row is self or self.has_failed:
                return
            yield row
        yield from rows

    def note_draws(self) -> None:
        if (before := self._before) is not None:
            python, numpy, own = _draws()
            self.has_failed |= not (python is before[0] and numpy is before[1] and own.equal(before[2]))


def new_place() -> dict[str, Any]:
    return {"start": None, "given": 0, "digest": 0, "source": 0}


class Stage(ABC):
    """Keeps its `place` up to date. That has where to `start` again, and how many items it has `given`.

    It also has a `digest` of what it has read, and one of where its `source` stood. Reading again must lead to
    both, or else the stage reads its source from the very start.
    """

    def __init__(self, source: Source, search: Search, place: dict[str, Any] | None = None) -> None:
        self._source, self._search, self._place = source, search, place or new_place()
        self._start: str | None = None
        self._given = self._read = self._digest = self._stood = 0

    @abstractmethod
    def _run(self, mark: dict[str, Any]) -> Iterator[Any]:
        """Reads on from a mark, which is empty at the stream's start, and keeps `_start` up to date."""

    def _mark(self, **own: Any) -> str:
        state = self._source.state()
        self._stood = xxhash.xxh3_64_intdigest(dumps(_position(state)).encode())
        return dumps({"source": state, "counts": [self._given, self._read, self._digest, self._stood], **own})

    def _note(self, item: Any) -> None:
        """Digests one row in a few. That is enough, since a row that is lost or repeated moves all the later ones."""
        before, self._read = self._read, self._read + _rows_in(item)
        if before // _ROWS_APART != self._read // _ROWS_APART:
            row = item[-1] if type(item) is tuple and len(item) == 2 else item  # a key may tell how it was reached
            with suppress(Exception):  # a row may be anything
                self._digest = xxhash.xxh3_64_intdigest(ascii(_glimpse(row)).encode(), self._digest)

    def _from(self, start: str | None) -> Iterator[Any]:
        mark = json.loads(start or "{}")
        self._start = start
        self._given, self._read, self._digest, self._stood = mark.get("counts", (0, 0, 0, 0))
        for item in self._run(mark):
            self._given += 1
            self._place.update(start=self._start, given=self._given, digest=self._digest, source=self._stood)
            yield item

    def _reaches(self, items: Iterator[Any], wanted: dict[str, Any]) -> bool:
        for _ in items:
            self._search.beat()
            if self._given >= wanted["given"]:
                return bool(_position(self._place) == _position(wanted))
        return False

    def __iter__(self) -> Iterator[Any]:
        wanted, search = dict(self._place), self._search
        items, found = self._from(wanted["start"]), not wanted["given"]
        if not found and wanted["start"] is not None:
            try:
                found = self._reaches(items, wanted)
            except Exception as error:
                if Failure.of(error).passing:
                    raise
            search.note_draws()
            if search.is_lost:
                return
            items = items if found else self._from(None)
        if not (found or self._reaches(items, wanted)):
            search.has_failed = True
        yield from items

    def open(self, state: Any) -> Iterator[Any]:
        self._place.update(state or new_place())
        return iter(self)

    def state(self) -> Any:
        return dict(self._place)


class Checked(Stage):
    """Hands its source's rows on. It starts again a little before its place, and so checks the source's state."""

    def __iter__(self) -> Iterator[Any]:
        return self._search.watching(super().__iter__())

    def _run(self, mark: dict[str, Any]) -> Iterator[Any]:
        items, newer, marked = self._source.open(mark.get("source")), self._start, self._read
        for item in items:
            self._note(item)
            yield item
            if self._read - marked >= _ROWS_CHECKED:
                self._start, newer, marked = newer, self._mark(), self._read


class Piped:
    """A source, and functions that take its rows one at a time."""

    def __init__(self, source: Source, functions: list[Callable[[Iterator[Any]], Iterator[Any]]]) -> None:
        self._source, self._functions = source, functions

    def open(self, state: Any) -> Iterator[Any]:
        rows = self._source.open(state)
        for function in self._functions:
            rows = function(rows)
        return rows

    def state(self) -> Any:
        return self._source.state()


def peeked(items: Iterator[Any]) -> tuple[list[Any], Iterator[Any]]:
    """Returns a list with the first item, if there is one, and all the items."""
    first = list(itertools.islice(items, 1))
    return first, itertools.chain(first, items)
