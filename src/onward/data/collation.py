"""Taking batches apart, and finding the sample that will not collate."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from onward.data.failure import COLLATING, Failure
from onward.data.threads import OneThread
from onward.state import rng
from onward.utils import pytree

Collate = Callable[[list[Any]], Any]


def uncollate(batch: Any, count: int) -> list[Any] | None:
    """Inverts `default_collate`, whose axis is no guess. Returns None if the batch has been changed since."""

    def sample(value: Any, slot: int) -> Any:
        strings = isinstance(value, list | tuple) and value and isinstance(value[0], str | bytes)
        if not strings and pytree.children(value) is not None:
            return pytree.map_children(lambda item: sample(item, slot), value)
        if not (strings or isinstance(value, torch.Tensor)) or len(value) != count:
            raise TypeError
        return value[slot]

    try:
        return [sample(batch, slot) for slot in range(count)]
    except TypeError:
        return None


def seeded(collate: Collate, generators: Callable[[], Sequence[Any]], seed: int) -> Collate:
    """Wraps `collate` for use in the main process, with draws that repeat in a replay."""
    if collate is default_collate:
        return default_collate

    def collate_again(samples: list[Any]) -> Any:
        with rng.Preserved(generators()), OneThread():
            rng.seed_host(seed)
            rng.reseed(generators(), seed)
            return collate(pytree.clone(samples))  # some pad in place

    return collate_again


def find_uncollatable(samples: Sequence[Any], spares: Sequence[Any], collate: Collate) -> dict[int, Failure]:
    """Returns the slots of samples that do not collate by themselves, or else not beside what most others do."""

    def failure_of(*few: Any) -> Failure | None:
        try:
            collate(pytree.clone(list(few)))
        except Exception as error:
            return Failure.of(error, COLLATING).portable()
        return None

    alone = {slot: failure for slot, sample in enumerate(samples) if (failure := failure_of(sample, sample))}
    if alone:
        return alone
    everyone = [*samples, *spares]
    for anchor in everyone[:: max(1, len(everyone) // 4)]:
        odd = {slot: failure for slot, sample in enumerate(everyone) if (failure := failure_of(anchor, sample))}
        if 2 * len(odd) < len(everyone):
            return {slot: failure for slot, failure in odd.items() if slot < len(samples)}
    return {}
