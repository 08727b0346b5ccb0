"""How the processes of one run agree. Alone, each call returns at once."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from onward.distributed.stragglers import TICK, Stragglers, script_line
from onward.errors import Halt

T = TypeVar("T")

# One rank may validate for hours while the rest wait. `Stragglers` tells that from a hang, which gloo cannot.
_GLOO_TIMEOUT = timedelta(days=7)
_MOST_VOTES = 6
_CURE = "Every rank must take the same path through the loop: decide on all ranks together to skip or to break."


class RankMismatch(Halt):
    """The ranks have taken different paths through the loop."""


class PeerLost(RuntimeError):
    """Another rank died or cannot be reached."""


class Communicator:
    """A gloo group of its own, so that votes never pair with the model's collectives nor wait for a device."""

    def __init__(self, *, alone: bool = False) -> None:
        self.rank, self.world = 0, 1
        self.place = "outside the loops"
        """Where this rank is. Ranks that meet in different places halt."""
        self._group: Any = None
        self._count = 0
        self._stragglers: Stragglers | None = None
        self._watch: Callable[[], Callable[[], tuple[str, bool] | None]] = lambda: lambda: None
        if not alone and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            self.rank, self.world = dist.get_rank(), dist.get_world_size()
            self._group = dist.new_group(backend="gloo", timeout=_GLOO_TIMEOUT)

    def watch_stragglers(self, patience: float, report: Callable[[str, str], None]) -> None:
        """From now on a long wait is given to `report`, with a topic, and one for an idle rank ends at `patience`."""
        if self._group is not None:
            found = Stragglers(self._group.group_name, self.rank, self.world, lambda: (self._count, self.place))
            self._stragglers, self._watch = found, lambda: found.watch(patience, report)

    def close(self) -> None:
        if self._stragglers is not None:
            self._stragglers.close()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_reduce_max(self, votes: Sequence[int]) -> list[int]:
        """The largest of each vote over all ranks."""
        if self._group is None:
            return list(votes)
        return self._meet(votes)

    def _meet(self, votes: Sequence[int]) -> list[int]:
        """Every all-reduce has the same size and says what it is for, so that two different ones cannot pair."""
        code = zlib.crc32(f"{self.place} {len(votes)}".encode())
        padding = [0] * (_MOST_VOTES - len(votes))
        tensor = torch.tensor([code, -code, *votes, *padding], dtype=torch.int64, device="cpu")
        self._count += 1
        try:
            self._wait(dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group, async_op=True))
        except PeerLost:
            raise
        except RuntimeError as error:
            raise PeerLost(f"Rank {self.rank} lost contact with another rank: {error}") from None
        highest, lowest, *result = tensor.tolist()
        if highest != -lowest:
            places = self._gather((code, f"{self.place} ({script_line(sys._getframe())})"))
            other = next(rank for rank, (one, _) in enumerate(places) if one != places[0][0])
            raise RankMismatch(
                f"The ranks are out of step: rank {other} is {places[other][1]}, while rank 0 is {places[0][1]}. "
                + _CURE
            )
        return result[: len(votes)]

    def _wait(self, work: Any) -> None:
        look = None
        while True:
            try:
                work.wait(timedelta(seconds=TICK))
                return
            except RuntimeError:
                if work.is_completed():
                    work.wait()
                    return
            look = look or self._watch()
            if verdict := look():
                text, deadlocked = verdict
                if deadlocked:
                    raise RankMismatch(f"The ranks are out of step. {text}. {_CURE}")
                raise PeerLost(f"{text}. If it is only slow, raise Policy(rank_wait=...).")

    def any(self, vote: bool) -> bool:
        return bool(self.all_reduce_max([vote])[0])

    def all_gather(self, value: T) -> list[T]:
        if self._group is None:
            return [value]
        self._meet(())
        return self._gather(value)

    def _gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.world
        try:
            dist.all_gather_object(values, value, self._group)
        except RuntimeError as error:
            raise PeerLost(f"Rank {self.rank} lost contact with another rank: {error}") from None
        return values

    def broadcast(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        chosen: Any = self.all_gather(value if self.is_main else None)[0]
        return chosen  # type: ignore[no-any-return]
