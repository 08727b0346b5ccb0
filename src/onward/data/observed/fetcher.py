"""The loading side of a `Tap`: it loads a batch as torch does, and tells what it did. It may run in a worker."""

from __future__ import annotations

import functools
import inspect
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import _DatasetKind, get_worker_info

from onward.data import collation, inspection
from onward.data.failure import MOST_FAILURES_IN_A_ROW, Failure
from onward.data.observed import draws
from onward.data.observed.draws import Draws
from onward.data.streams.stream import Stream, is_due, open_stream
from onward.utils import digests

_PAUSES = (0.1, 0.5)


@dataclass
class Jump:
    """Tells a worker to leave out part of its stream. A turn is one batch from each worker."""

    after: int
    """How many batches it gives first."""
    turn: int
    """The turn at which it goes on."""
    last: int
    """The last turn that it has had before."""
    waypoint: dict[str, Any] | None
    """None if its stream had ended."""


@dataclass
class Request:
    """What is sent to a worker in place of a batch's keys."""

    number: int
    keys: Any
    draws: Draws | None = None
    """The random state to load from."""
    skip: bool = False
    """Whether the batch is not wanted, since a resume is passing over it."""
    withheld: bool = False
    """Whether it is loaded elsewhere."""
    jump: Jump | None = None


@dataclass
class Receipt:
    """What comes back beside a batch."""

    number: int
    keys: Any
    worker: int = 0
    digest: int | None = None
    """None if nothing was loaded."""
    before: Draws | None = None
    after: Draws | None = None
    """A worker's random states. It sends the first once, and the second when that has changed."""
    drew: bool = False
    failure: Failure | None = None
    """The first failure, also if a retry then worked."""
    withheld: bool = False
    dropped: list[tuple[int, str]] = field(default_factory=list)
    """The place in the stream of each record that was passed over, and why."""
    turn: int = 0
    """How many batches the worker's stream has had before this one."""
    waypoint: dict[str, Any] | None = None
    """Where that stream stood before this batch, now and then."""


@dataclass
class MarkedCollate:
    """A collate function whose loader is tapped. Unpickling it in a spawned worker imports this module."""

    collate: Any
    beat: Callable[[], None]


@dataclass
class WatchedCollate:
    """A collate function whose workers load as they would alone, and set a shared flag once they have drawn."""

    collate: Any
    drew: Any

    def watch(self, create: Callable[[Any], Any], dataset: Any) -> Any:
        before = draws.capture(generators := inspection.generators_in(self.collate, *_unstated(dataset)))
        fetch = (fetcher := create(self.collate)).fetch

        def watched(keys: Any) -> Any:
            batch = fetch(keys)
            if not self.drew.value and draws.capture(generators) != before:
                self.drew.value = 1
            return batch

        fetcher.fetch = watched
        return fetcher


def _unstated(dataset: Any) -> list[Any]:
    """A dataset that has a state answers for its own generators."""
    return [] if hasattr(dataset, "load_state_dict") else [dataset]


class _Records:
    """Passes over the records of a stream that cannot be read or collated."""

    def __init__(self, records: Iterator[Any], collate: Any) -> None:
        self.records, self._collate, self.read = records, collate, 0
        self.places: list[int] = []
        self.dropped: list[tuple[int, str]] = []

    def __next__(self) -> Any:
        known = len(self.dropped)
        while True:
            self.read += 1
            try:
                record = next(self.records)
            except StopIteration:
                raise
            except Exception as error:
                # A generator that has raised is over, and what the storage refuses now it may give in a replay.
                failure, in_a_row = Failure.of(error), len(self.dropped) - known
                if inspect.isgenerator(self.records) or failure.passing or in_a_row >= MOST_FAILURES_IN_A_ROW:
                    raise
                self.dropped.append((self.read - 1, failure.reason))
            else:
                self.places.append(self.read - 1)
                return record

    def collate(self, samples: list[Any]) -> Any:
        try:
            return self._collate(samples)
        except Exception:
            if not 0 < len(odd := collation.find_uncollatable(samples, [], self._collate)) < len(samples):
                raise
        self.dropped += [(self.places[slot], failure.reason) for slot, failure in odd.items()]
        return self._collate([one for slot, one in enumerate(samples) if slot not in odd])


class _Fetcher:
    def __init__(self, kind: int, dataset: Any, auto_collation: bool, marked: MarkedCollate, drop_last: bool) -> None:
        self._dataset, self._marked, collate = dataset, marked, marked.collate
        self._stream: Stream | None = None
        self._jump: Jump | None = None
        self._turn = 0
        self._create = functools.partial(_torch_create_fetcher, kind, dataset, auto_collation, collate, drop_last)
        self._is_stream, self._worker = kind == _DatasetKind.Iterable, get_worker_info()
        self._state: Draws | None = None
        self._records = _Records(iter(()), collate)
        # A worker's stream may shuffle as it opens, so that waits for the random state of the first request.
        self._inner = None if self._is_stream and self._worker else self._open()
        self._generators = inspection.generators_in(dataset, collate)

    def _open(self) -> Any:
        inner = self._create()
        if self._is_stream:
            self._records.records, inner.dataset_iter = inner.dataset_iter, self._records
            inner.collate_fn = self._records.collate if inner.auto_collation else inner.collate_fn
        return inner

    def fetch(self, request: Request) -> tuple[Any, Receipt]:
        receipt = Receipt(request.number, request.keys, self._worker.id if self._worker else 0)
        if request.draws is not None:
            draws.restore(request.draws, self._generators)
            self._state = None
        if request.skip:
            return {}, receipt
        if self._is_stream:
            self._take_turn(request, receipt)
        before = self._state or draws.capture(self._generators)
        receipt.withheld, self._records.places, self._records.dropped = request.withheld, [], receipt.dropped
        batch = {} if request.withheld else self._load(request.keys, before, receipt)
        if self._stream is not None and self._stream.is_lost:
            raise StopIteration  # so the replay does not match, and is made again from the start
        if self._stream is not None and self._jump is not None and receipt.turn == self._jump.last:
            self._stream.arrive()
        if self._worker is not None or receipt.failure is not None:
            after = draws.capture(self._generators)
            receipt.drew = after != before
            if self._worker is not None:
                receipt.before, receipt.after = None if self._state else before, after if receipt.drew else None
                self._state = after
        return batch, receipt

    def _take_turn(self, request: Request, receipt: Receipt) -> None:
        jump = self._jump = self._jump or request.jump
        if jump is not None and self._turn == jump.after:
            if jump.waypoint is None or not self._follow(jump.waypoint["stream"]):
                raise StopIteration
            draws.restore(jump.waypoint["draws"] or {}, self._generators)
            self._turn, self._records.read, self._state = jump.turn, jump.waypoint["read"], None
        elif not self._turn:
            self._follow(None)
        receipt.turn, self._turn = self._turn, self._turn + 1
        # How many requests go to a worker that has ended is a matter of timing.
        receipt.number = receipt.turn * (self._worker.num_workers if self._worker else 1) + receipt.worker
        due = is_due(receipt.turn, len(request.keys) if request.keys else None)
        if due and self._stream is not None and (place := self._stream.place()):
            receipt.waypoint = {"stream": place, "read": self._records.read}

    def _follow(self, place: str | None) -> bool:
        self._inner, marked = self._inner or self._open(), self._marked
        self._stream = open_stream(self._dataset, self._generators, marked.collate, place, marked.beat)
        if self._stream is not None:
            self._records.records, self._inner.ended = self._stream.samples, False
        return self._stream is not None

    def _load(self, keys: Any, before: Draws, receipt: Receipt) -> Any:
        self._inner = self._inner or self._open()
        for pause in (*_PAUSES, None):
            try:
                batch = self._inner.fetch(keys)
            except Exception as error:
                if self._is_stream or isinstance(error, StopIteration):  # a generator that has raised is over
                    raise
                receipt.failure = receipt.failure or Failure.of(error).portable()
                if pause is not None:
                    time.sleep(pause * receipt.failure.passing)
                    draws.restore(before, self._generators)
            else:
                receipt.digest = digests.sampled(batch)
                return batch
        return {}


def _create_fetcher(kind: int, dataset: Any, auto_collation: bool, collate: Any, drop_last: bool) -> Any:
    if isinstance(collate, WatchedCollate):
        return collate.watch(lambda own: _torch_create_fetcher(kind, dataset, auto_collation, own, drop_last), dataset)
    if not isinstance(collate, MarkedCollate):
        return _torch_create_fetcher(kind, dataset, auto_collation, collate, drop_last)
    return _Fetcher(kind, dataset, auto_collation, collate, drop_last)


# The one way into torch's workers that leaves the dataset itself as it is. Other loaders pass through.
_torch_create_fetcher: Any = _DatasetKind.create_fetcher
_DatasetKind.create_fetcher = staticmethod(_create_fetcher)  # type: ignore[method-assign]


def load_as_torch_does(loader: Any, keys: Any) -> Any:
    """Loads a batch in this process, so that an error is the dataset's own."""
    given = (loader._dataset_kind, loader.dataset, loader._auto_collation, loader.collate_fn, loader.drop_last)
    return _torch_create_fetcher(*given).fetch(keys)
