"""How the processes of one run agree. Alone, each call returns at once."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

# One rank may validate for hours while the rest wait at a vote. Hangs are the supervisor's to find.
_PATIENCE = timedelta(days=7)


class PeerLost(RuntimeError):
    """Another rank died or cannot be reached."""


class Ranks:
    """A gloo group of its own, so that votes never pair with the model's collectives nor wait for a device."""

    def __init__(self, *, alone: bool = False) -> None:
        self.rank, self.world = 0, 1
        self._group: Any = None
        if not alone and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            self.rank, self.world = dist.get_rank(), dist.get_world_size()
            self._group = dist.new_group(backend="gloo", timeout=_PATIENCE)

    @property
    def first(self) -> bool:
        return self.rank == 0

    def highest(self, votes: Sequence[int]) -> list[int]:
        """The largest of each vote over all ranks."""
        if self._group is None:
            return list(votes)
        tensor = torch.tensor(votes, dtype=torch.int64, device="cpu")
        try:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        except RuntimeError as error:
            raise PeerLost(f"Rank {self.rank} lost contact with another rank: {error}") from None
        return tensor.tolist()

    def any(self, vote: bool) -> bool:
        return bool(self.highest([vote])[0])

    def gather(self, value: T) -> list[T]:
        if self._group is None:
            return [value]
        values: list[Any] = [None] * self.world
        try:
            dist.all_gather_object(values, value, self._group)
        except RuntimeError as error:
            raise PeerLost(f"Rank {self.rank} lost contact with another rank: {error}") from None
        return values

    def from_first(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        chosen: Any = self.gather(value if self.first else None)[0]
        return chosen  # type: ignore[no-any-return]
