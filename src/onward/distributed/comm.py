"""How the processes of one run agree. Alone, each call returns at once."""

from __future__ import annotations

import os
import sys
import weakref
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from onward.distributed import interfaces
from onward.distributed.sockets import Sockets
from onward.distributed.stragglers import TICK, Stragglers, script_line
from onward.errors import Halt

T = TypeVar("T")

# One rank may validate for hours while the rest wait. `Stragglers` tells that from a hang, which gloo cannot.
_GLOO_TIMEOUT = timedelta(days=7)
_MOST_VALUES = 10
_CURE = "Every rank must take the same path through the loop: decide on all ranks together to skip or to break."
_INTERFACES = weakref.WeakKeyDictionary[Any, dict[int, str | None]]()


class RankMismatch(Halt):
    """The ranks have taken different paths through the loop."""


class PeerLost(RuntimeError):
    """Another rank died or cannot be reached."""


def _too_late(text: str) -> PeerLost:
    return PeerLost(f"{text}. If it is only slow, raise the policy's rank_wait.")


def rank_and_world() -> tuple[int, int]:
    """Returns this process's rank and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def _new_group() -> Any:
    """Makes a gloo group on an interface that works, and leaves the environment as the script had it."""
    c10d, (rank, world) = dist.distributed_c10d, rank_and_world()
    if dist.group.WORLD not in _INTERFACES:
        store = c10d.PrefixStore(f"onward/interfaces/{c10d._world.group_count}", c10d._get_default_store())
        _INTERFACES[dist.group.WORLD] = interfaces.agree(store, rank, world, _GLOO_TIMEOUT)
    chosen, before = _INTERFACES[dist.group.WORLD], os.environ.get(interfaces.VARIABLE)
    if cut_off := [other for other, name in chosen.items() if name is None]:
        raise PeerLost(
            f"The other machines cannot open a TCP connection to that of rank {cut_off[0]}, at any of its addresses. "
            "Let the job's machines reach each other on any port."
        )
    if name := chosen[rank]:
        os.environ[interfaces.VARIABLE] = name
    try:
        return dist.new_group(backend="gloo", timeout=_GLOO_TIMEOUT)
    finally:
        os.environ.pop(interfaces.VARIABLE, None)
        os.environ.update({} if before is None else {interfaces.VARIABLE: before})


class Communicator:
    """Collectives on a gloo group of Onward's own, which never pair with the model's and never wait for a device.

    The small all-reduces go over `Sockets` instead, unless the ranks are too many for that.

    Args:
        report: Gets a topic and a text when a wait is long. Without it, nobody looks for the rank that is late.
        patience: The seconds after which a wait for an idle rank ends.
        alone: Act as the only rank.
        waiting: Tells whether this rank waits for its device.
        leader: The lowest rank that shares this one's folder.
        give_up: Ends the process, from another thread, when the trainer has waited too long in the model's collective.
    """

    def __init__(
        self, report: Callable[[str, str], None] | None = None, patience: float = 0.0, *, alone: bool = False,
        waiting: Callable[[], bool] = bool, give_up: Callable[[PeerLost], None] = lambda _: None, leader: int = 0,
    ) -> None:  # fmt: skip
        self.leader = leader
        self.rank, self.world = (0, 1) if alone else rank_and_world()
        self.place = "outside the loops"
        """Where this rank is. Ranks that meet in different places halt."""
        self._group: Any = _new_group() if self.world > 1 else None
        self._count = 0
        self._work: Any = None
        self._look: Callable[[], tuple[str, bool] | None] | None = None
        self._stragglers = self._sockets = None
        if self._group is not None and report is not None:
            self._stragglers = Stragglers(
                self._group.group_name, lambda: (self._count, self.place), patience, report, waiting,
                lambda text: give_up(_too_late(text)),
            )  # fmt: skip
            host = interfaces.addresses().get(_INTERFACES[dist.group.WORLD][self.rank] or "")
            self._sockets = Sockets.connect(self.rank, self.world, host, self.all_gather, TICK)

    def close(self) -> None:
        """Destroys the group, unless a collective is stuck in it, since gloo would wait for that."""
        if self._stragglers is not None:
            self._stragglers.close()
        if self._sockets is not None:
            self._sockets.close()
        if self._group is not None and (self._work is None or self._work.is_completed()):
            with suppress(ValueError, RuntimeError, AssertionError):  # the script may have destroyed all groups
                dist.destroy_process_group(self._group)
            self._group = self._work = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def leads(self) -> bool:
        """Whether it is this rank that lists, publishes and deletes in its folder."""
        return self.rank == self.leader

    def key_value_store(self) -> Any:
        """Returns this group's part of the ranks' store, for threads that must not wait for each other."""
        c10d = dist.distributed_c10d
        return c10d.PrefixStore(f"onward/{self._group.group_name}/own", c10d._get_default_store())

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        """Returns the largest of each number over all ranks."""
        if self._group is None:
            return list(values)
        return self._all_reduce(values)

    def _all_reduce(self, values: Sequence[int]) -> list[int]:
        """Makes an all-reduce that has a fixed size and says what it is for, so that two different ones cannot pair."""
        code = zlib.crc32(f"{self.place} {len(values)}".encode())
        own = [code, -code, *values, *[0] * (_MOST_VALUES - len(values))]
        self._count, self._look = self._count + 1, None
        try:
            highest, lowest, *result = (
                self._sockets.all_reduce_max(own, self._check_wait) if self._sockets else self._through_gloo(own)
            )
        except PeerLost:
            raise
        except (RuntimeError, OSError) as error:
            raise PeerLost(f"Rank {self.rank} lost contact with another rank: {error}") from None
        if highest != -lowest:
            places = self._gather((code, f"{self.place} ({script_line(sys._getframe())})"))
            other = next(rank for rank, (one, _) in enumerate(places) if one != places[0][0])
            raise RankMismatch(
                f"The ranks are out of step: rank {other} is {places[other][1]}, while rank 0 is {places[0][1]}. "
                + _CURE
            )
        return result[: len(values)]

    def _through_gloo(self, values: list[int]) -> list[int]:
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        work: Any = dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group, async_op=True)
        self._work = work
        while True:
            try:
                work.wait(timedelta(seconds=TICK))
                return tensor.tolist()
            except RuntimeError:
                if work.is_completed():
                    work.wait()
                    return tensor.tolist()
            self._check_wait()

    def _check_wait(self) -> None:
        """Raises if it makes no sense to wait on. It is called after each `TICK` of a wait."""
        if self._stragglers is None:
            return
        self._look = self._look or self._stragglers.watch()
        if verdict := self._look():
            text, deadlocked = verdict
            if deadlocked:
                raise RankMismatch(f"The ranks are out of step. {text}. {_CURE}")
            raise _too_late(text)

    def any(self, flag: bool) -> bool:
        return bool(self.all_reduce_max([flag])[0])

    def all_gather(self, value: T) -> list[T]:
        if self._group is None:
            return [value]
        self._all_reduce(())
        return self._gather(value)

    def _gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.world
        try:
            dist.all_gather_object(values, value, self._group)
        except RuntimeError as error:
            raise PeerLost(f"Rank {self.rank} lost contact with another rank: {error}") from None
        return values

    def broadcast(self, value: T) -> T:
        """Returns rank 0's value on every rank."""
        chosen: Any = self.all_gather(value if self.is_main else None)[0]
        return chosen  # type: ignore[no-any-return]

    def from_leader(self, value: T) -> T:
        """Returns the value of the rank that leads in this one's folder."""
        chosen: Any = self.all_gather(value if self.leads else None)[self.leader]
        return chosen  # type: ignore[no-any-return]
