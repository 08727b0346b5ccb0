"""Loading a batch of a map-style dataset by its keys. This runs in a worker, or in the main process."""

from __future__ import annotations

import enum
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from onward.data import collation, inspection
from onward.data.failure import COLLATING, NO_SLOT
from onward.data.owned.worker import Note, Unshared
from onward.state import rng


class Want(enum.Enum):
    """What a fetch should return."""

    BATCH = enum.auto()
    SAMPLES = enum.auto()
    UNCOLLATABLE = enum.auto()


@dataclass(slots=True)
class FetchRequest:
    """The keys of one batch, and the seed of its random draws."""

    keys: list[Any]
    seed: int
    want: Want = Want.BATCH
    spares: tuple[Any, ...] = ()
    """Other keys, to outvote a sample of an odd shape in a small batch."""


class Fetcher:
    """Loads and collates the samples that a request names."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any] | None, *, batched: bool) -> None:
        self.dataset, self.collate, self.batched = dataset, collate, batched

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has its own copies of generators that are module globals.
        return {key: value for key, value in vars(self).items() if key != "borrowed_generators"}

    @cached_property
    def borrowed_generators(self) -> list[Any]:
        return inspection.generators_in(self.dataset, self.collate)

    def __call__(self, request: FetchRequest, note: Note) -> Any:
        rng.seed_host(request.seed)
        rng.reseed(self.borrowed_generators, request.seed)
        if not self.batched:
            note(0)
            sample = self.dataset[request.keys[0]]
            return sample if self.collate is None else self.collate(sample)
        assert self.collate is not None
        samples = self._samples(request.keys, note)
        if request.want is Want.SAMPLES:
            return Unshared([samples])
        if request.want is Want.UNCOLLATABLE:
            spares = []
            for key in request.spares:
                try:
                    spares += self._samples([key], lambda _: note(NO_SLOT))
                except Exception:
                    continue
            return Unshared(collation.find_uncollatable(samples, spares, self.collate).items())
        note(COLLATING)
        return self.collate(samples)

    def _samples(self, keys: list[Any], note: Note) -> Any:
        if getattr(self.dataset, "__getitems__", None):
            note(NO_SLOT)
            return self.dataset.__getitems__(keys)
        samples: list[Any] = []
        quiet_until = 0.0
        try:
            for key in keys:
                if time.monotonic() >= quiet_until:
                    quiet_until = note(len(samples))
                samples.append(self.dataset[key])
        except Exception:
            note(len(samples))
            raise
        return samples
