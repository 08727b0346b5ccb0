"""Reading a stream's lanes, one for each logical worker. This runs in a worker, or in the main process."""

from __future__ import annotations

import copy
import enum
import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.data import get_worker_info

from onward import nested, randomness
from onward.errors import one_line
from onward.feed import collation, inspection
from onward.feed.failure import COLLATING, NO_SLOT
from onward.feed.worker import Identity, posing_as

_MOST_FAILURES_IN_A_ROW = 16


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


@dataclass(frozen=True)
class LaneTicket:
    lane: int
    number: int
    start: Start | None = None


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


@dataclass
class _Lane:
    dataset: Any
    identity: Identity | None
    generators: list[Any]
    first_state: Any
    samples: Iterator[Any] | None = None
    number: int = 0
    read: int = 0
    forgiven: tuple[int, ...] = ()
    ended: bool = False
    glimpse: str = ""
    strayed: bool = False


def _glimpse(sample: Any) -> str:
    """A few values, cheap enough to take from each batch."""
    for _, leaf in itertools.islice(nested.leaves(sample), 8):
        if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            return xxhash.xxh3_64_hexdigest(leaf.flat[:16].tobytes())
        if type(leaf) is torch.Tensor and leaf.is_cpu and leaf.layout == torch.strided and not leaf.is_nested:
            return xxhash.xxh3_64_hexdigest(repr(leaf.reshape(-1)[:16].tolist()).encode())
    plain = [leaf for _, leaf in itertools.islice(nested.leaves(sample), 8) if type(leaf) in nested.ATOMS]
    return xxhash.xxh3_64_hexdigest(ascii(plain).encode())


def is_stateful(dataset: Any) -> bool:
    return callable(getattr(dataset, "state_dict", None)) and callable(getattr(dataset, "load_state_dict", None))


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
            if not samples or (self.drop_last and lane.ended):
                return Signal.END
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
        return lane

    @staticmethod
    def _state(lane: _Lane) -> Any:
        if not is_stateful(lane.dataset):
            return None
        generators = [randomness.state_of(generator) for generator in lane.generators]
        return {"dataset": nested.clone(lane.dataset.state_dict()), "generators": generators}

    def _wind(self, lane: _Lane, ticket: LaneTicket, start: Start, note: Callable[[int], None]) -> None:
        # The same in every lane and rank, as copies of one generator are: lanes often split one shuffled list.
        randomness.reseed(lane.generators, self.seed)
        if start.state is not None:
            lane.dataset.load_state_dict(nested.clone(start.state["dataset"]))
            for generator, state in zip(lane.generators, start.state["generators"], strict=False):
                randomness.set_state_of(generator, state)
        elif lane.first_state is not None and (lane.number or lane.read):
            lane.dataset.load_state_dict(nested.clone(lane.first_state))
        lane.number, lane.read = (0, 0) if start.state is None and not start.in_place else (ticket.number, start.read)
        lane.forgiven, lane.ended = start.forgiven, False
        randomness.seed_host(randomness.derive(self.seed, self.rank, ticket.lane))
        lane.samples = iter(lane.dataset)
        while lane.number < ticket.number:
            self._pull(lane, ticket.lane, note)
            lane.strayed = lane.number == ticket.number and lane.glimpse != start.glimpse != ""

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
            note(NO_SLOT)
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
