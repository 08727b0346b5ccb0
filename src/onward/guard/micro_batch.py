"""The batches of one step, and the ways to take them apart without guessing an axis."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from onward.data.cursor import LoadedBatch
from onward.rundir.quarantine import SampleId
from onward.rundir.rollback_log import ChunkLimit
from onward.utils import pytree

Split = Callable[[Any], Sequence[Any]]
_DEEPEST_SPLIT = 24


@dataclass
class Chunk:
    """What one forward and backward pass takes: a micro-batch, or a piece of one."""

    batch: Any
    size: float
    """Its samples where they can be counted, else its share of a batch."""
    micro_batch: int = 0
    counted: bool = False


class _Unrelated(Exception):
    pass


def rebuilder(given: Any, yielded: Any) -> Callable[[Any], Any] | None:
    """Does to another batch what the loop's body did to this one, if that was only repacking, moving or casting."""
    if given is yielded:
        return lambda batch: batch
    known = [(route, node) for route, node, _ in pytree.walk(yielded) if type(node) not in pytree.ATOMS]
    by_identity = {id(value): route for route, value in known}
    used = []

    def plan(value: Any) -> Callable[[Any], Any]:
        if type(value) in pytree.ATOMS:
            return lambda _: value
        if (same_route := by_identity.get(id(value))) is not None:
            used.append(same_route)
            return lambda batch: pytree.follow(batch, same_route)
        if isinstance(value, Mapping):
            by_key = {key: plan(item) for key, item in value.items()}
            return lambda batch: pytree.mapping_like(value, {key: make(batch) for key, make in by_key.items()})
        if isinstance(value, list | tuple):
            in_order = [plan(item) for item in value]
            return lambda batch: pytree.sequence_like(value, [make(batch) for make in in_order])
        for route, other in known if isinstance(value, torch.Tensor) else ():
            if (
                isinstance(other, torch.Tensor)
                and other.shape == value.shape
                and pytree.same(other.to(value.dtype), value)
            ):
                used.append(route)
                return lambda batch: pytree.follow(batch, route).to(value.device, value.dtype)
        raise _Unrelated

    try:
        rebuild = plan(given)
    except _Unrelated:
        return None
    return rebuild if used else None


def _shapes(batch: Any) -> list[tuple[int, ...]]:
    return [tuple(array.shape) for _, array in pytree.arrays(batch)]


def split_once(batch: Any, split: Split) -> list[tuple[Any, float]]:
    """Returns the pieces with their shares, or nothing if the batch is as small as it gets."""
    whole = _shapes(batch)
    pieces = [piece for piece in split(batch) or () if not whole or any(0 not in shape for shape in _shapes(piece))]
    if len(pieces) < 2:
        return []
    # The axis along which the pieces add up to the whole is the one that was cut.
    shapes = [_shapes(piece) for piece in pieces]
    for number, shape in enumerate(whole if all(len(one) == len(whole) for one in shapes) else ()):
        for axis, length in enumerate(shape):
            lengths = [one[number][axis] for one in shapes if len(one[number]) == len(shape)]
            if len(lengths) == len(pieces) and sum(lengths) == length > 0:
                return [(piece, held / length) for piece, held in zip(pieces, lengths, strict=True)]
    return [(piece, 1 / len(pieces)) for piece in pieces]


def cycled(samples: Sequence[Any], count: int) -> list[Any]:
    return list(itertools.islice(itertools.cycle(samples), count))


class MicroBatch:
    """One batch of a step, less what has been set aside."""

    def __init__(self, number: int, batch: Any, loaded: LoadedBatch | None, split: Split | None) -> None:
        self.number, self.batch, self.loaded, self.split = number, batch, loaded, split
        self.count = loaded.count if loaded else None
        self.dropped_samples: set[int] = set()
        self.dropped_pieces: set[str] = set()
        """Routes through `split`, such as "0/1/0". The member's bare number is the whole batch."""
        self.padded = False
        """Whether samples are repeated to fill the gaps, for a model that takes one batch size only."""

    @cached_property
    def rebuild(self) -> Callable[[Any], Any] | None:
        return rebuilder(self.batch, self.loaded.batch) if self.loaded else None

    @cached_property
    def samples(self) -> list[Any] | None:
        return self.loaded.samples() if self.loaded and self.count and self.rebuild else None

    def kept_slots(self) -> list[int]:
        return [slot for slot in range(self.count or 0) if slot not in self.dropped_samples]

    def join(self, samples: list[Any]) -> Any:
        assert self.loaded is not None and self.rebuild is not None
        return self.rebuild(self.loaded.collate(samples))

    def label(self, step: int) -> SampleId:
        return self.loaded.label() if self.loaded else SampleId(f"the batch of step {step:,}")

    def chunks(self, limit: ChunkLimit) -> list[Chunk]:
        whole = not (self.dropped_samples or self.padded or limit.samples)
        if whole and not self.dropped_pieces and not limit.halvings:
            return [Chunk(self.batch, self.count or 1.0, self.number, self.count is not None)]
        if whole or self.samples is None:
            return self.chunks_of_batch(self.batch, self.count, limit, str(self.number))
        kept = [self.samples[slot] for slot in self.kept_slots()]
        if len(kept) == self.count and not self.padded and (self.split or len(kept) <= (limit.samples or 0)):
            return self.chunks_of_batch(self.batch, self.count, limit, str(self.number))
        if self.padded and self.loaded is not None:
            kept = cycled(kept, self.loaded.full_count or 0)
        return self.chunks_of_samples(kept, limit, str(self.number)) if kept else []

    def chunks_of_samples(self, samples: list[Any], limit: ChunkLimit, route: str = "") -> list[Chunk]:
        if self.split is not None or not limit.samples or route in self.dropped_pieces:
            return self.chunks_of_batch(self.join(samples), len(samples), limit, route)
        count = -(-len(samples) // limit.samples)
        edges = [len(samples) * number // count for number in range(count + 1)]
        return [Chunk(self.join(samples[a:b]), b - a, self.number, True) for a, b in itertools.pairwise(edges)]

    def chunks_of_batch(self, batch: Any, size: float | None, limit: ChunkLimit, route: str = "") -> list[Chunk]:
        return list(self._pieces(batch, size or 1.0, route, limit.halvings))

    def _pieces(self, batch: Any, size: float, route: str, halvings: int) -> Iterator[Chunk]:
        if route in self.dropped_pieces:
            return
        wanted = halvings > 0 or any(dropped.startswith(route + "/") for dropped in self.dropped_pieces)
        pieces = self.halves(batch, route) if wanted else []
        if not pieces:
            yield Chunk(batch, size, self.number, self.count is not None)
        for number, (piece, share) in enumerate(pieces):
            yield from self._pieces(piece, size * share, f"{route}/{number}", halvings - 1)

    def halves(self, batch: Any, route: str) -> list[tuple[Any, float]]:
        return split_once(batch, self.split) if self.split and route.count("/") < _DEEPEST_SPLIT else []


def aux_by_micro_batch(count: int, chunks: list[Chunk], aux: list[Any], divisors: Sequence[float]) -> list[Any]:
    """Returns for each of `count` micro-batches the `aux` of its chunks, joined, or None."""
    joined: list[Any] = [None] * count
    triples = zip(chunks, aux, (1 / one for one in divisors), strict=False)
    for micro_batch, found in itertools.groupby(triples, key=lambda triple: triple[0].micro_batch):
        if made := [triple for triple in found if triple[1] is not None]:
            own_chunks, values, weights = map(list, zip(*made, strict=True))
            summed = all(weight == 1 for weight in weights)
            shares = weights if summed else [weight / (sum(weights) or 1) for weight in weights]
            joined[micro_batch] = joined_aux(values, own_chunks, shares)
    return joined


def joined_aux(values: list[Any], chunks: list[Chunk], weights: list[float]) -> Any:
    """Joins the chunks' `aux`: integers are summed, scalars are weighed, and rows are concatenated."""
    first = values[0]
    if len(values) == 1 or first is None:
        return first
    if isinstance(first, Mapping):
        joined = {key: joined_aux([value[key] for value in values], chunks, weights) for key in first}
        return pytree.mapping_like(first, joined)
    if isinstance(first, tuple):
        return pytree.sequence_like(
            first, [joined_aux(list(same), chunks, weights) for same in zip(*values, strict=True)]
        )
    if isinstance(first, list):
        return [item for value in values for item in value]
    if isinstance(first, float) or (isinstance(first, torch.Tensor) and not first.ndim and first.is_floating_point()):
        return sum(value * weight for value, weight in zip(values, weights, strict=True))
    if isinstance(first, int) or (isinstance(first, torch.Tensor) and not first.ndim):
        return sum(values)
    if isinstance(first, torch.Tensor) and all(value.shape[1:] == first.shape[1:] for value in values):
        rows_per_sample = {round(len(value) / chunk.size, 6) for value, chunk in zip(values, chunks, strict=True)}
        if len(rows_per_sample) == 1:
            return torch.cat(values)
    return values
