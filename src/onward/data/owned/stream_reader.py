"""Reading a stream's shards, one for each logical worker. This runs in a worker, or in the main process."""

from __future__ import annotations

import copy
import enum
import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.data import get_worker_info

from onward.data import collation, inspection
from onward.data.failure import COLLATING, MOST_FAILURES_IN_A_ROW, NO_SLOT
from onward.data.owned.worker import Note, WorkerInfo, as_worker
from onward.data.streams.stream import Stream, is_due, open_stream
from onward.errors import one_line
from onward.state import rng
from onward.state.graph.census import Reach
from onward.state.graph.graph import Graph
from onward.utils import digests, pytree

_SAMPLES_COMPARED, _BATCHES_COMPARED = 32, 2
_SHARED_WITH_A_COPY = Reach(objects=10_000, widest=64, largest=1 << 20, copied=0, follows_code=False)
_IN_A_WORKER = Reach(objects=100_000, widest=10_000, read=1 << 26, copied=1 << 28, follows_code=False)


class Signal(enum.Enum):
    """What a read gives in place of a batch."""

    END = enum.auto()
    LOST_PLACE = enum.auto()
    """The shard is not at the batch that was asked for, and the request did not say how to get there."""


@dataclass(frozen=True)
class Start:
    """How a worker finds its place in a stream."""

    state: Any
    """The dataset's own, just before the batch asked for. Without one, the shard is replayed."""
    read: int
    skips_errors: tuple[int, ...]
    """The batches in which bad samples are left out."""
    sample_digest: str
    """Of the batch before, to tell whether a replay gives what the stream gave the first time."""
    in_place: bool
    """The source is an iterator that already stands there."""
    earlier: tuple[Any, int] | None = None
    """The state and the count of records from one batch before, with which `state` is checked."""
    first: Any = None
    """The dataset's own state when the epoch began."""
    carried: dict[Any, Any] | None = None
    """What earlier epochs changed in a persistent worker's dataset."""
    afresh: bool = False
    """The epoch is to begin from where the dataset stands."""
    waypoint: dict[str, Any] | None = None
    """The place of a known library's stream a few batches before, from which the replay may begin."""


@dataclass(frozen=True)
class ShardRequest:
    """Asks for one batch of one worker's shard."""

    shard: int
    number: int
    start: Start | None = None


@dataclass
class Left:
    """What a persistent worker's dataset would take into the next epoch."""

    changes: dict[str, Any]
    unstorable: list[str]


class Read(NamedTuple):
    """A tuple, so that pinning reaches the batch."""

    batch: Any
    places: list[int]
    """Each sample's place in the shard."""
    dropped: list[Any]
    """The place and reason of each that was left out."""
    state: Any
    samples: Any
    last: bool
    """The dataset has run out, and its state may already be that of the next epoch."""
    sample_digest: str
    differs: bool
    first: Any = None
    """With a shard's first batch, the dataset's state before it."""
    incomplete: bool = False
    """The dataset's state did not lead to the same samples, so the shard was replayed."""
    left: Left | None = None
    waypoint: dict[str, Any] | None = None


@dataclass
class _Shard:
    dataset: Any
    identity: WorkerInfo | None
    generators: list[Any]
    first_state: Any
    graph: Graph | None = None
    """Of a worker's own copy of the dataset."""
    samples: Iterator[Any] | None = None
    stream: Stream | None = None
    number: int = 0
    read: int = 0
    skips_errors: tuple[int, ...] = ()
    ended: bool = False
    sample_digest: str = ""
    differs: bool = False
    incomplete: bool = False
    touched: bool = False


def _sample_digest(sample: Any) -> str:
    """Digests a few values, cheaply enough for each batch."""
    for _, leaf in itertools.islice(pytree.leaves(sample), 8):
        if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            return xxhash.xxh3_64_hexdigest(leaf.flat[:16].tobytes())
        if type(leaf) is torch.Tensor and leaf.is_cpu and leaf.layout == torch.strided and not leaf.is_nested:
            return xxhash.xxh3_64_hexdigest(repr(leaf.reshape(-1)[:16].tolist()).encode())
    plain = [leaf for _, leaf in itertools.islice(pytree.leaves(sample), 8) if type(leaf) in pytree.ATOMS]
    return xxhash.xxh3_64_hexdigest(ascii(plain).encode())


def is_accelerates(source: Any) -> bool:
    return type(source).__module__.startswith("accelerate.")


def is_stateful(dataset: Any) -> bool:
    if is_accelerates(dataset):  # its loader has these methods without a state, and shuffles anew if it has one
        return False
    return callable(getattr(dataset, "state_dict", None)) and callable(getattr(dataset, "load_state_dict", None))


def _copy_to_try(dataset: Any) -> Any:
    """Returns a copy that shares the dataset's large tables, or the dataset itself if it cannot be copied."""
    census = Graph().survey(_SHARED_WITH_A_COPY, {"dataset": dataset})
    large = [*filter(_is_bulky, census.unwatched), *(one for one in census.nodes() if _is_bulky(one, arrays=False))]
    with suppress(Exception):
        return copy.deepcopy(dataset, {id(one): one for one in large})
    return dataset


def _is_bulky(value: Any, *, arrays: bool = True) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return arrays
    return isinstance(value, torch.nn.Module) or (type(value) in (list, dict) and len(value) > 1000)


@dataclass
class StreamReader:
    """Reads batches from a stream's shards, and finds its place in them again."""

    dataset: Any
    seed: int
    rank: int
    shards: int = 0
    batch_size: int | None = None
    drop_last: bool = False
    collate: Callable[[Any], Any] | None = None
    init: Callable[[int], None] | None = None
    persistent: bool = False
    as_opened: Callable[[], AbstractContextManager[None]] = nullcontext
    """For a dataset that is read in the main process."""
    _open: dict[int, _Shard] = field(default_factory=dict)
    _collate_generators: list[Any] | None = None

    def __call__(self, request: ShardRequest, note: Note) -> Any:
        shard = self._open.get(request.shard) or self._create(request.shard)
        if request.start is None and (shard.samples is None or shard.number != request.number):
            return Signal.LOST_PLACE
        try:
            with as_worker(shard.identity) if shard.identity else nullcontext():
                if request.start is not None:
                    self._seek(shard, request, request.start, note)
                waypoint = self._waypoint(shard)
                samples, places, dropped = self._pull(shard, request.shard, note)
            over = not samples or (self.drop_last and shard.ended)
            left = self._left(shard) if self.persistent and (over or shard.ended or not request.number) else None
            if over:
                return left or Signal.END
            note(COLLATING)
            batch = self._collated(samples, places, dropped, request, request.number in shard.skips_errors)
            local = get_worker_info() is None and self.batch_size is not None
            return Read(
                batch,
                places,
                dropped,
                self._state(shard),
                samples if local else None,
                shard.ended,
                shard.sample_digest,
                shard.differs,
                None if request.number else shard.first_state,
                shard.incomplete,
                left,
                waypoint,
            )
        except BaseException:
            shard.samples = None
            raise

    def _create(self, number: int) -> _Shard:
        dataset, identity = self.dataset, None
        if self.shards and get_worker_info() is None:  # standing in for workers that could not be had
            dataset = copy.deepcopy(dataset)
            identity = WorkerInfo(number, self.shards, rng.derive(self.seed, self.rank) + number, dataset)
            if self.init is not None:
                with as_worker(identity):
                    rng.seed_host(identity.seed)
                    self.init(number)
        first_state = pytree.clone(dataset.state_dict()) if is_stateful(dataset) else None
        shard = self._open[number] = _Shard(dataset, identity, inspection.generators_in(dataset), first_state)
        if self.shards:
            shard.graph = Graph()
            shard.graph.reader.pass_over(*shard.generators)  # they are reseeded
            shard.graph.add_scope("worker", lambda: {"dataset": dataset})
            shard.graph.begin(_IN_A_WORKER)
        elif is_accelerates(dataset) and getattr(dataset, "use_stateful_dataloader", False):
            dataset.load_state_dict({})  # drops the order that it drew when it was made
        return shard

    @staticmethod
    def _left(shard: _Shard) -> Left:
        assert shard.graph is not None
        changes = shard.graph.capture(copied=True)
        iterators = [str(one.place) for one in shard.graph.unstorable if isinstance(one.value, Iterator)]
        return Left(changes if changes["changes"] else {}, iterators)

    def _waypoint(self, shard: _Shard) -> dict[str, Any] | None:
        if shard.stream is None or not is_due(shard.number, self.batch_size) or not (place := shard.stream.place()):
            return None
        generators = [rng.state_of(generator) for generator in shard.generators]
        return {"stream": place, "taken": shard.number, "read": shard.read, "generators": generators}

    @staticmethod
    def _state(shard: _Shard) -> Any:
        if shard.stream is not None or not is_stateful(shard.dataset):
            return None
        generators = [rng.state_of(generator) for generator in shard.generators]
        return {"dataset": pytree.clone(shard.dataset.state_dict()), "generators": generators}

    def _seek(self, shard: _Shard, request: ShardRequest, start: Start, note: Note) -> None:
        """Takes the shard to the batch that is asked for: by a state if that is whole, else by replay."""
        used, shard.touched, shard.differs = shard.touched, True, False
        if start.in_place and start.state is None:
            self._begin(shard, request.shard, start, None, request.number, start.read)
            return
        if shard.graph is not None and (start.carried or used) and not start.afresh:
            shard.graph.restore(start.carried or {}, arriving=False)
        if start.state is not None:
            if start.earlier is None or self._state_is_whole(shard, request, start, note):
                self._begin(shard, request.shard, start, start.state, request.number, start.read)
                return
            shard.incomplete = used = True
        first = shard.first_state if start.first is None else start.first
        # To some datasets a state from between two epochs means "go on", and to others "nothing is left".
        tries = [False] if first is None or start.afresh or not (used or request.number) else [True, False]
        shortcut = [(False, start.waypoint)] if start.waypoint else []
        for loads, waypoint in [*shortcut, *((one, None) for one in tries)]:
            rewinds = (used or request.number or len(tries) > 1) and not start.afresh
            if rewinds and shard.graph is not None:
                shard.graph.restore(start.carried or {}, arriving=False)
            with self.as_opened() if rewinds else nullcontext():
                if loads:
                    shard.dataset.load_state_dict(pytree.clone(first))
                self._begin(shard, request.shard, start, None, 0, 0)
                if waypoint is not None and not self._jump(shard, request, waypoint, note):
                    continue
                while shard.number < request.number:
                    self._pull(shard, request.shard, note)
                drawn = [(one, rng.state_of(one)) for one in shard.generators]
            for generator, state in drawn:  # one that has come to where the pass found it was taken to be untouched
                rng.set_state_of(generator, state)
            shard.differs = bool(request.number) and (shard.sample_digest != start.sample_digest != "")
            if not shard.differs:
                return

    def _jump(self, shard: _Shard, request: ShardRequest, waypoint: dict[str, Any], note: Note) -> bool:
        """Replays from a waypoint, and returns whether the stream has found the same rows there."""
        stream = open_stream(shard.dataset, shard.generators, None, waypoint["stream"], lambda: note(NO_SLOT))
        if stream is None:
            return False
        for generator, state in zip(shard.generators, waypoint["generators"], strict=False):
            rng.set_state_of(generator, state)
        shard.stream, shard.samples = stream, stream.samples
        shard.number, shard.read = waypoint["taken"], waypoint["read"]
        while shard.number < request.number:
            self._pull(shard, request.shard, note)
        return stream.arrive()

    def _begin(self, shard: _Shard, number: int, start: Start, state: Any, batches: int, records: int) -> None:
        # The same in every shard and rank, as copies of one generator are: shards often split one shuffled list.
        rng.reseed(shard.generators, self.seed)
        if state is not None:
            shard.dataset.load_state_dict(pytree.clone(state["dataset"]))
            for generator, own in zip(shard.generators, state["generators"], strict=False):
                rng.set_state_of(generator, own)
        shard.number, shard.read, shard.skips_errors, shard.ended = batches, records, start.skips_errors, False
        rng.seed_host(rng.derive(self.seed, self.rank, number))
        shard.stream = open_stream(shard.dataset, shard.generators) if state is None and not batches else None
        shard.samples = iter(shard.dataset) if shard.stream is None else shard.stream.samples

    def _state_is_whole(self, shard: _Shard, request: ShardRequest, start: Start, note: Note) -> bool:
        """Tells whether a state leads where reading on from the last one does. A shuffle buffer is often left out."""
        assert start.earlier is not None
        count = (
            max(_BATCHES_COMPARED, -(-_SAMPLES_COMPARED // self.batch_size))
            if self.batch_size
            else 2 * _BATCHES_COMPARED
        )

        def read_on(state: Any, batches: int, records: int) -> list[str]:
            dataset = _copy_to_try(shard.dataset)
            probe, found = _Shard(dataset, None, inspection.generators_in(dataset), None), []
            try:
                if state is None:
                    dataset.load_state_dict(pytree.clone(start.first))
                self._begin(probe, request.shard, start, state, batches, records)
                while probe.number < request.number + count and not probe.ended:
                    found.append(digests.of(self._pull(probe, request.shard, lambda _: note(NO_SLOT))[0]))
                    if probe.number == request.number:
                        found = [] if start.sample_digest in ("", probe.sample_digest) else ["another batch"]
            except Exception as error:  # the real read will meet it too
                found.append(type(error).__name__ + " before" * (probe.number < request.number))
            return found

        return read_on(start.earlier[0], request.number - 1, start.earlier[1]) == read_on(
            start.state, request.number, start.read
        )

    def _pull(self, shard: _Shard, number: int, note: Note) -> tuple[list[Any], list[int], list[Any]]:
        assert shard.samples is not None
        rng.seed_host(rng.derive(self.seed, self.rank, number, shard.number))
        samples: list[Any] = []
        places: list[int] = []
        dropped: list[Any] = []
        wanted, in_a_row = self.batch_size or 1, 0
        # A generator that has raised is over; an iterator class can go on.
        skips_errors = shard.number in shard.skips_errors and not inspect.isgenerator(shard.samples)
        while not shard.ended and (len(samples) + len(dropped) < wanted or in_a_row):
            note(shard.read)
            shard.read += 1
            try:
                samples.append(next(shard.samples))
                places.append(shard.read - 1)
                in_a_row = 0
            except StopIteration:
                shard.ended = True
            except Exception as error:
                in_a_row += 1
                if not skips_errors or in_a_row > MOST_FAILURES_IN_A_ROW:
                    raise
                dropped.append((shard.read - 1, f"cannot be loaded: {one_line(error).rstrip('.')}"))
        shard.number, shard.sample_digest = shard.number + 1, _sample_digest(samples[:1])
        return samples, places, dropped

    def _collated(
        self, samples: list[Any], places: list[int], dropped: list[Any], request: ShardRequest, skips_errors: bool
    ) -> Any:
        if self.collate is None:
            return samples[0]
        if self._collate_generators is None:
            self._collate_generators = inspection.generators_in(self.collate)
        if self.batch_size is not None and skips_errors:
            odd = collation.find_uncollatable(samples, [], self.collate)
            for slot in sorted(odd, reverse=True) if len(odd) < len(samples) else ():
                dropped.append((places.pop(slot), odd[slot].reason))
                del samples[slot]
        with rng.Preserved(self._collate_generators) if self._collate_generators else nullcontext():
            rng.reseed(self._collate_generators, rng.derive(self.seed, self.rank, request.shard, request.number))
            return self.collate(samples[0] if self.batch_size is None else samples)
