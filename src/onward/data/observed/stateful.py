"""`LoaderStates`: the recent states of torchdata's `StatefulDataLoader`, from one of which a replay can begin."""

from __future__ import annotations

import multiprocessing
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch.utils.data import IterableDataset

from onward.data.observed.fetcher import WatchedCollate
from onward.data.streams.stream import is_due
from onward.errors import UsageError
from onward.state.serialization import Encoder, revive
from onward.utils import pytree

_BATCHES_REPLAYED = 8
"""The last of them must come out as it first did, which shows whether the state was complete."""
_LEAVES_A_BATCH = 16
"""A large state, such as a shuffle buffer, is copied less often."""


def is_torchdatas(loader: Any) -> bool:
    iterate = getattr(type(loader), "__iter__", None)
    return getattr(iterate, "__module__", "").startswith("torchdata.stateful_dataloader")


class LoaderStates:
    """Follows one pass. The loader's state leaves out its workers' random draws, so it serves only if there are none.

    Args:
        loader: One for which `is_torchdatas` is true, just before it is asked for an iterator.
        stored: What `state_dict` has returned, for a pass that had begun.
        jumps: Whether that pass may begin at its waypoint.
    """

    def __init__(self, loader: Any, stored: Mapping[str, Any] | None = None, *, jumps: bool = False) -> None:
        self._loader, self._next_at, self._offset, self._iterator = loader, 0, 0, 0
        self._drew = multiprocessing.RawValue("b", 0) if loader.num_workers else None
        self._found: deque[tuple[int, Any]] = deque()
        self.skipped = 0
        """How many batches a replay leaves out."""
        stored = stored if stored is not None and stored["workers"] == loader.num_workers else None
        if stored is not None:
            loader.load_state_dict({})
            loader.next_iter_state = revive(stored["opening"])  # the script may have loaded a later one this time
        self._opening = pytree.clone(loader.next_iter_state)
        if jumps and stored is not None and stored["waypoint"]:
            self._found.append(revive(tuple(stored["waypoint"])))
            self.skipped, loader.next_iter_state = revive(stored["waypoint"])  # a copy that the dataset may change
        has_state = hasattr(loader.dataset, "load_state_dict") or not isinstance(loader.dataset, IterableDataset)
        if has_state and loader.in_order and not (loader.persistent_workers or loader._initial_iter_for_state_dict):
            vars(loader)["_get_iterator"] = self._start

    def _start(self) -> Any:
        loader, collate = self._loader, self._loader.collate_fn
        del vars(loader)["_get_iterator"]
        loader.collate_fn = collate if self._drew is None else WatchedCollate(collate, self._drew)
        try:
            iterator = loader._get_iterator()
        finally:
            loader.collate_fn = collate
        self._iterator, self._offset = id(iterator), iterator._num_yielded - self.skipped
        return iterator

    def note(self, taken: int) -> None:
        """Is called after each batch."""
        iterator, found = self._loader._iterator, self._found
        if len(found) > 1 and taken - found[1][0] >= _BATCHES_REPLAYED:
            found.popleft()
        if id(iterator) == self._iterator and is_due(taken, self._loader.batch_size) and taken >= self._next_at:
            with suppress(Exception):  # the script alone would not have asked
                found.append((iterator._num_yielded - self._offset, pytree.clone(iterator.state_dict())))
                self._next_at = taken + sum(1 for _ in pytree.walk(found[-1])) // _LEAVES_A_BATCH

    def state_dict(self, taken: int) -> dict[str, Any] | None:
        """Returns None if the loader's state holds what a checkpoint cannot."""
        usable = self._found and taken - self._found[0][0] >= _BATCHES_REPLAYED
        waypoint = self._found[0] if usable and (self._drew is None or not self._drew.value) else None
        state = {"workers": self._loader.num_workers, "opening": self._opening, "waypoint": waypoint}
        with suppress(UsageError):
            Encoder().encode(state)
            return state
        return None
