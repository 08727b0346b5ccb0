"""Reading a stream's lanes, one for each logical worker. This runs in a worker, or in the main process."""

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

from onward import digests, nested, randomness
from onward.checkpoint.attributes import Attributes, Changes
from onward.checkpoint.survey import Kind, Survey, spell
from onward.errors import one_line
from onward.feed import collation, inspection
from onward.feed.failure import COLLATING, NO_SLOT
from onward.feed.worker import Identity, posing_as

_MOST_FAILURES_IN_A_ROW = 16
_SAMPLES_COMPARED, _BATCHES_COMPARED = 32, 2
_SHARED_WITH_A_COPY = 1 << 20
_READ_IN_A_WORKER = 1 << 26


class Signal(enum.Enum):
    END = enum.auto()
    LOST_PLACE = enum.auto()
    """The lane is not at the batch that was asked for, and the ticket did not say how to get there."""


@dataclass(frozen=True)
class Start:
    state: Any
    """The dataset's own, just before the batch asked for. Without one, the lane is replayed."""
    read: int
    forgiven: tuple[int, ...]
    """The batches in which bad samples are left out."""
    glimpse: str
    """Of the batch before, to tell whether a replay gives what the stream gave the first time."""
    in_place: bool
    """The source is an iterator that already stands there."""
    earlier: tuple[Any, int] | None = None
    """The state and the count of records from one batch before, with which `state` is checked."""
    first: Any = None
    """The dataset's own state when the epoch began."""
    carried: Changes | None = None
    """What earlier epochs changed in a persistent worker's dataset."""
    afresh: bool = False
    """The epoch is to begin from where the dataset stands."""


@dataclass(frozen=True)
class LaneTicket:
    lane: int
    number: int
    start: Start | None = None


@dataclass
class Left:
    """What a persistent worker's dataset would take into the next epoch."""

    changes: Changes
    unstorable: list[str]


class Read(NamedTuple):
    """A tuple, so that pinning reaches the batch."""

    batch: Any
    places: list[int]
    """Each sample's place in the lane."""
    dropped: list[Any]
    """The place and reason of each that was left out."""
    state: Any
    samples: Any
    last: bool
    """The dataset has run out, and its state may already be that of the next epoch."""
    glimpse: str
    strayed: bool
    first: Any = None
    """With a lane's first batch, the dataset's state before it."""
    incomplete: bool = False
    """The dataset's state did not lead to the same samples, so the lane was replayed."""
    left: Left | None = None


@dataclass
class _Lane:
    dataset: Any
    identity: Identity | None
    generators: list[Any]
    first_state: Any
    attributes: Attributes | None = None
    """Of a worker's own copy of the dataset."""
    samples: Iterator[Any] | None = None
    number: int = 0
    read: int = 0
    forgiven: tuple[int, ...] = ()
    ended: bool = False
    glimpse: str = ""
    strayed: bool = False
    incomplete: bool = False
    touched: bool = False


def _glimpse(sample: Any) -> str:
    """A few values, cheap enough to take from each batch."""
    for _, leaf in itertools.islice(nested.leaves(sample), 8):
        if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            return xxhash.xxh3_64_hexdigest(leaf.flat[:16].tobytes())
        if type(leaf) is torch.Tensor and leaf.is_cpu and leaf.layout == torch.strided and not leaf.is_nested:
            return xxhash.xxh3_64_hexdigest(repr(leaf.reshape(-1)[:16].tolist()).encode())
    plain = [leaf for _, leaf in itertools.islice(nested.leaves(sample), 8) if type(leaf) in nested.ATOMS]
    return xxhash.xxh3_64_hexdigest(ascii(plain).encode())


def is_accelerates(source: Any) -> bool:
    return type(source).__module__.startswith("accelerate.")


def is_stateful(dataset: Any) -> bool:
    if is_accelerates(dataset):  # its loader has these methods without a state, and shuffles anew if it has one
        return False
    return callable(getattr(dataset, "state_dict", None)) and callable(getattr(dataset, "load_state_dict", None))


def _copy_to_try(dataset: Any) -> Any:
    """A copy that shares the dataset's large tables, or the dataset itself if it cannot be copied."""
    held = Survey((), _SHARED_WITH_A_COPY, any_object=True).of(dataset).values()
    large = [
        seen.value
        for seen in held
        if seen.size > _SHARED_WITH_A_COPY or (seen.kind is Kind.OBJECT and _is_bulky(seen.value))
    ]
    with suppress(Exception):
        return copy.deepcopy(dataset, {id(one): one for one in large})
    return dataset


def _is_bulky(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray | torch.nn.Module) or (
        type(value) in (list, dict) and len(value) > 1000
    )


@dataclass
class Streamer:
    dataset: Any
    seed: int
    rank: int
    lanes: int = 0
    batch_size: int | None = None
    drop_last: bool = False
    collate: Callable[[Any], Any] | None = None
    init: Callable[[int], None] | None = None
    persistent: bool = False
    as_opened: Callable[[], AbstractContextManager[None]] = nullcontext
    """For a dataset that is read in the main process."""
    _open: dict[int, _Lane] = field(default_factory=dict)
    _collate_generators: list[Any] | None = None

    def __call__(self, ticket: LaneTicket, note: Callable[[int], None]) -> Any:
        lane = self._open.get(ticket.lane) or self._create(ticket.lane)
        if ticket.start is None and (lane.samples is None or lane.number != ticket.number):
            return Signal.LOST_PLACE
        try:
            with posing_as(lane.identity) if lane.identity else nullcontext():
                if ticket.start is not None:
                    self._wind(lane, ticket, ticket.start, note)
                samples, places, dropped = self._pull(lane, ticket.lane, note)
            over = not samples or (self.drop_last and lane.ended)
            left = self._left(lane) if self.persistent and (over or lane.ended or not ticket.number) else None
            if over:
                return left or Signal.END
            note(COLLATING)
            batch = self._collated(samples, places, dropped, ticket, ticket.number in lane.forgiven)
            local = get_worker_info() is None and self.batch_size is not None
            return Read(
                batch,
                places,
                dropped,
                self._state(lane),
                samples if local else None,
                lane.ended,
                lane.glimpse,
                lane.strayed,
                None if ticket.number else lane.first_state,
                lane.incomplete,
                left,
            )
        except BaseException:
            lane.samples = None
            raise

    def _create(self, number: int) -> _Lane:
        dataset, identity = self.dataset, None
        if self.lanes and get_worker_info() is None:  # standing in for workers that could not be had
            dataset = copy.deepcopy(dataset)
            identity = Identity(number, self.lanes, randomness.derive(self.seed, self.rank) + number, dataset)
            if self.init is not None:
                with posing_as(identity):
                    randomness.seed_host(identity.seed)
                    self.init(number)
        first_state = nested.clone(dataset.state_dict()) if is_stateful(dataset) else None
        lane = self._open[number] = _Lane(dataset, identity, inspection.generators_in(dataset), first_state)
        if self.lanes:
            lane.attributes = Attributes("dataset", dataset, lambda: Survey((), _READ_IN_A_WORKER, generators=False))
        elif is_accelerates(dataset) and getattr(dataset, "use_stateful_dataloader", False):
            dataset.load_state_dict({})  # drops the order that it drew when it was made
        return lane

    @staticmethod
    def _left(lane: _Lane) -> Left:
        assert lane.attributes is not None
        iterators = [route for route, value in lane.attributes.unstorable().items() if isinstance(value, Iterator)]
        return Left(lane.attributes.changes(copied=True), [spell("dataset", route) for route in iterators])

    @staticmethod
    def _state(lane: _Lane) -> Any:
        if not is_stateful(lane.dataset):
            return None
        generators = [randomness.state_of(generator) for generator in lane.generators]
        return {"dataset": nested.clone(lane.dataset.state_dict()), "generators": generators}

    def _wind(self, lane: _Lane, ticket: LaneTicket, start: Start, note: Callable[[int], None]) -> None:
        """Takes the lane to the batch that is asked for: by the dataset's state if that is whole, else by replay."""
        used, lane.touched, lane.strayed = lane.touched, True, False
        if start.in_place and start.state is None:
            self._begin(lane, ticket.lane, start, None, ticket.number, start.read)
            return
        if lane.attributes is not None and (start.carried or used) and not start.afresh:
            lane.attributes.restore(start.carried or {})
        if start.state is not None:
            if start.earlier is None or self._state_is_whole(lane, ticket, start, note):
                self._begin(lane, ticket.lane, start, start.state, ticket.number, start.read)
                return
            lane.incomplete = used = True
        first = lane.first_state if start.first is None else start.first
        # To some datasets a state from between two epochs means "go on", and to others "nothing is left".
        tries = [False] if first is None or start.afresh or not (used or ticket.number) else [True, False]
        for loads in tries:
            rewinds = (used or ticket.number or len(tries) > 1) and not start.afresh
            if rewinds and lane.attributes is not None:
                lane.attributes.restore(start.carried or {})
            with self.as_opened() if rewinds else nullcontext():
                if loads:
                    lane.dataset.load_state_dict(nested.clone(first))
                self._begin(lane, ticket.lane, start, None, 0, 0)
                while lane.number < ticket.number:
                    self._pull(lane, ticket.lane, note)
            lane.strayed = bool(ticket.number) and (lane.glimpse != start.glimpse != "")
            if not lane.strayed:
                return

    def _begin(self, lane: _Lane, number: int, start: Start, state: Any, batches: int, records: int) -> None:
        # The same in every lane and rank, as copies of one generator are: lanes often split one shuffled list.
        randomness.reseed(lane.generators, self.seed)
        if state is not None:
            lane.dataset.load_state_dict(nested.clone(state["dataset"]))
            for generator, own in zip(lane.generators, state["generators"], strict=False):
                randomness.set_state_of(generator, own)
        lane.number, lane.read, lane.forgiven, lane.ended = batches, records, start.forgiven, False
        randomness.seed_host(randomness.derive(self.seed, self.rank, number))
        lane.samples = iter(lane.dataset)

    def _state_is_whole(self, lane: _Lane, ticket: LaneTicket, start: Start, note: Callable[[int], None]) -> bool:
        """A state often leaves a shuffle buffer out. Then it leads elsewhere than reading on from the last does."""
        assert start.earlier is not None
        count = (
            max(_BATCHES_COMPARED, -(-_SAMPLES_COMPARED // self.batch_size))
            if self.batch_size
            else 2 * _BATCHES_COMPARED
        )

        def read_on(state: Any, batches: int, records: int) -> list[str]:
            dataset = _copy_to_try(lane.dataset)
            trial, found = _Lane(dataset, None, inspection.generators_in(dataset), None), []
            try:
                if state is None:
                    dataset.load_state_dict(nested.clone(start.first))
                self._begin(trial, ticket.lane, start, state, batches, records)
                while trial.number < ticket.number + count and not trial.ended:
                    found.append(digests.of(self._pull(trial, ticket.lane, lambda _: note(NO_SLOT))[0]))
                    if trial.number == ticket.number:
                        found = [] if start.glimpse in ("", trial.glimpse) else ["another batch"]
            except Exception as error:  # the real read will meet it too
                found.append(type(error).__name__ + " before" * (trial.number < ticket.number))
            return found

        return read_on(start.earlier[0], ticket.number - 1, start.earlier[1]) == read_on(
            start.state, ticket.number, start.read
        )

    def _pull(self, lane: _Lane, number: int, note: Callable[[int], None]) -> tuple[list[Any], list[int], list[Any]]:
        assert lane.samples is not None
        randomness.seed_host(randomness.derive(self.seed, self.rank, number, lane.number))
        samples: list[Any] = []
        places: list[int] = []
        dropped: list[Any] = []
        wanted, in_a_row = self.batch_size or 1, 0
        # A generator that has raised is over; an iterator class can go on.
        forgiving = lane.number in lane.forgiven and not inspect.isgenerator(lane.samples)
        while not lane.ended and (len(samples) + len(dropped) < wanted or in_a_row):
            note(lane.read)
            lane.read += 1
            try:
                samples.append(next(lane.samples))
                places.append(lane.read - 1)
                in_a_row = 0
            except StopIteration:
                lane.ended = True
            except Exception as error:
                in_a_row += 1
                if not forgiving or in_a_row > _MOST_FAILURES_IN_A_ROW:
                    raise
                dropped.append((lane.read - 1, f"cannot be loaded: {one_line(error).rstrip('.')}"))
        lane.number, lane.glimpse = lane.number + 1, _glimpse(samples[:1])
        return samples, places, dropped

    def _collated(
        self, samples: list[Any], places: list[int], dropped: list[Any], ticket: LaneTicket, forgiving: bool
    ) -> Any:
        if self.collate is None:
            return samples[0]
        if self._collate_generators is None:
            self._collate_generators = inspection.generators_in(self.collate)
        if self.batch_size is not None and forgiving:
            misfits = collation.misfits(samples, [], self.collate)
            for slot in sorted(misfits, reverse=True) if len(misfits) < len(samples) else ():
                dropped.append((places.pop(slot), misfits[slot].reason))
                del samples[slot]
        with randomness.Preserved(self._collate_generators) if self._collate_generators else nullcontext():
            randomness.reseed(
                self._collate_generators, randomness.derive(self.seed, self.rank, ticket.lane, ticket.number)
            )
            return self.collate(samples[0] if self.batch_size is None else samples)
