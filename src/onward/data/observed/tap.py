"""`Tap`: seeing the keys of each batch of a torch `DataLoader`, and the random state of its workers."""

from __future__ import annotations

import multiprocessing
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils.signal_handling import _error_if_any_worker_fails  # type: ignore[attr-defined]
from torch.utils.data._utils.worker import _IterableDatasetStopIteration
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter, _SingleProcessDataLoaderIter

from onward.data.failure import name_in_stream
from onward.data.observed.draws import Draws
from onward.data.observed.fetcher import MarkedCollate, Receipt, Request
from onward.data.observed.waypoints import Waypoints
from onward.utils.patching import nothing


def base_of(loader: Any) -> Any:
    """Returns the loader inside one of Accelerate's."""
    return getattr(loader, "__dict__", {}).get("base_dataloader", loader)


def has_persistent_workers(loader: Any) -> bool:
    base = base_of(loader)
    return bool(getattr(base, "persistent_workers", False)) and getattr(base, "_iterator", None) is not None


def end_persistent_workers(loader: Any) -> None:
    if has_persistent_workers(loader):
        base = base_of(loader)
        base._iterator._shutdown_workers()
        base._iterator = None


def set_persistent_workers(loader: Any, running: bool) -> None:
    """Starts or ends them. A loader draws a seed only when it starts its workers, so later draws depend on this."""
    if not running:
        end_persistent_workers(loader)
    elif not has_persistent_workers(loader):
        iter(base_of(loader))


class _Ticks:
    """Counts the rows that workers read on the way to their places, which may take longer than any batch has."""

    def __init__(self) -> None:
        self._count, self._seen = multiprocessing.RawValue("q"), 0

    def __call__(self) -> None:
        self._count.value += 1

    def have_moved(self) -> bool:
        seen, self._seen = self._seen, self._count.value
        return bool(seen != self._seen)


class _Tapped:
    """Is mixed into torch's iterators."""

    def __init__(self, loader: Any, tap: Tap) -> None:
        self.tap, collate = tap, loader.collate_fn
        self._ticks = _Ticks() if tap.is_stream and loader.num_workers else None
        loader.collate_fn = MarkedCollate(collate, self._ticks or (nothing if loader.num_workers else tap.beat))
        try:
            super().__init__(loader)  # type: ignore[call-arg]
        finally:
            loader.collate_fn = collate

    @property
    def _base_seed(self) -> int | None:
        return self.tap.seed

    @_base_seed.setter
    def _base_seed(self, seed: int) -> None:
        self.tap.seed = self.tap.seed if self.tap.priming else seed

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self.tap.requested = 0
        super()._reset(loader, first_iter)  # type: ignore[misc]

    def _next_index(self) -> Request:
        if self.tap.priming:
            raise StopIteration
        return self.tap.request(super()._next_index())  # type: ignore[misc]

    def _try_get_data(self, *given: Any, **named: Any) -> Any:
        if self._ticks is not None and self._ticks.have_moved():
            self.tap.beat()
        return super()._try_get_data(*given, **named)  # type: ignore[misc]

    def _get_data(self) -> Any:
        try:
            index, data = super()._get_data()  # type: ignore[misc]
        except (EOFError, ConnectionError, FileNotFoundError):
            # The worker is dying. torch reports that from a signal handler, which must not interrupt the run's ending.
            for _ in range(500):
                _error_if_any_worker_fails()
                time.sleep(0.01)
            raise
        if isinstance(data, tuple | list):  # also what an epoch that ended early had loaded ahead
            self.tap.follow(data[1])
        return index, data

    def _next_data(self) -> Any:
        while True:
            batch, receipt = super()._next_data()  # type: ignore[misc]
            if self.tap.receive(receipt):
                return batch


class _InProcess(_Tapped, _SingleProcessDataLoaderIter):  # type: ignore[misc]
    pass


class _InWorkers(_Tapped, _MultiProcessingDataLoaderIter):  # type: ignore[misc]
    pass


class Tap:
    """Sits between a loader's sampler and its workers. The loader gives the batches that it would give without it.

    Args:
        loader: A loader for which `fits` is true.
        screen: Tells whether a batch's keys must be kept from the loader, since one would kill its process.
    """

    def __init__(self, loader: Any, screen: Callable[[Any], bool] = lambda _: False) -> None:
        self._screen, self._outer = screen, loader
        self.beat: Callable[[], None] = nothing
        self.waypoints: Waypoints | None = None
        self.dropped: list[tuple[str, str]] = []
        """The records that a stream has passed over, each with its name and the reason."""
        self.loader = base = base_of(loader)
        self.is_stream = isinstance(base.dataset, IterableDataset)
        self.has_keys = not self.is_stream and type(loader).__name__ != "DataLoaderDispatcher"
        """Whether each batch reaches the framework as it was loaded, and so belongs to the next receipt."""
        self.receipts: deque[Receipt] = deque()
        self.seed: int | None = None
        self.priming, self.requested = False, 0
        self._states: dict[int, Draws] = {}
        """The random state of each worker."""
        self._opening: dict[int, Draws] = {}
        self._latest: dict[int, Receipt] = {}
        self._reloads: dict[int, tuple[int | None, Draws | None]] = {}
        self._skipped = 0
        self._resumed = False

    @staticmethod
    def fits(loader: Any, *, through_torch: bool = False) -> bool:
        """Tells whether the loader iterates as torch's own does. With `through_torch`, torch's `__iter__` is called."""
        kind = type(base_of(loader))
        if not issubclass(kind, DataLoader) or has_persistent_workers(loader):
            return False
        return (
            through_torch or kind.__iter__ is DataLoader.__iter__
        ) and kind._get_iterator is DataLoader._get_iterator

    def open(self, stored: dict[str, Any] | None = None, skipped: int = 0, *, jumps: bool = False) -> None:
        """Prepares for an epoch, or for one that has a `stored` state, of which the first batches are `skipped`.

        With `jumps`, a stream begins at its stored waypoint.
        """
        self.receipts.clear()
        self._latest, self._reloads, self._skipped, self.requested = {}, {}, skipped, 0
        self._resumed = stored is not None
        if stored is not None:
            self._opening, self._reloads = stored["opening"], stored["latest"]
        self.waypoints = Waypoints(self._outer, self.loader) if self.is_stream else None
        if self.waypoints is not None and stored is not None and jumps:
            self.waypoints.start_from(stored.get("waypoint"), self._reloads)
        if not has_persistent_workers(self.loader):
            self._states = {}
            vars(self.loader)["_get_iterator"] = self._iterator

    def prime(self, stored: dict[str, Any]) -> None:
        """Starts persistent workers as an earlier epoch did, and gives them nothing to load."""
        self.seed, self.priming, self._states = stored["seed"], True, dict(stored["opening"])
        try:
            self.loader._iterator = self._iterator()
        finally:
            self.priming = False

    def _iterator(self) -> Any:
        vars(self.loader).pop("_get_iterator", None)  # so that the loader can be copied
        if not self.loader.num_workers:
            return _InProcess(self.loader, self)
        self.loader.check_worker_number_rationality()
        return _InWorkers(self.loader, self)

    def request(self, keys: Any) -> Request:
        request = self._request(keys)
        request.jump = self.waypoints.jumps.get(request.number) if self.waypoints else None
        request.withheld = self.has_keys and not request.skip and self._screen(keys)
        return request

    def _request(self, keys: Any) -> Request:
        number, self.requested = self.requested, self.requested + 1
        if not self._resumed:
            if not number:
                self._opening = dict(self._states)
            return Request(number, keys)
        if self._skipped and number in self._reloads:
            return Request(number, keys, self._reloads[number][1], skip=number < self._skipped and not self._workers)
        return Request(number, keys, self._opening.get(number), skip=number < self._skipped)

    @property
    def _workers(self) -> int:
        return int(self.loader.num_workers)

    def follow(self, receipt: Receipt) -> None:
        """Completes a worker's receipt with the random state that its load began in."""
        if receipt.digest is not None or receipt.failure is not None or receipt.withheld:
            receipt.before = receipt.before or self._states[receipt.worker]
            self._states[receipt.worker] = receipt.after or receipt.before

    def receive(self, receipt: Receipt) -> bool:
        """Returns whether the batch is wanted, which one on the way to a waypoint is not."""
        self._latest[receipt.worker] = receipt
        self.dropped += [(name_in_stream(at, receipt.worker, self._workers), why) for at, why in receipt.dropped]
        if self.has_keys:
            self.receipts.append(receipt)
        elif receipt.digest is None and receipt.failure is not None:
            raise receipt.failure.as_error()
        return self.waypoints is None or self.waypoints.take(receipt)

    def matches(self) -> bool:
        """Tells whether each worker's latest batch is what it was, where the replay has loaded that."""
        for worker, jump in self.waypoints.jumps.items() if self.waypoints else ():
            if jump.waypoint is None:
                number = jump.last * self._workers + worker
                self._latest[worker] = Receipt(number, None, worker, *self._reloads[number])
        digests = {one.number: one.digest for one in self._latest.values()}
        return digests.keys() == self._reloads.keys() and all(
            digests[number] == digest or None in (digest, digests[number])
            for number, (digest, _) in self._reloads.items()
        )

    def states_between_passes(self) -> dict[int, Draws]:
        iterator = self.loader._iterator
        # What a short pass has left unread. A worker whose stream has ended answers no more.
        while iterator is not None and any(
            len(task) == 1 and iterator._workers_status[task[0]] for task in iterator._task_info.values()
        ):
            index, data = iterator._get_data()
            if isinstance(data, _IterableDatasetStopIteration):
                iterator._task_info.pop(index, None)
                iterator._workers_status[data.worker_id] = False
            elif index in iterator._task_info:  # as torch keeps a batch that has come before its turn
                iterator._task_info[index] += (data,)
                iterator._tasks_outstanding -= 1
        return dict(self._states)

    def state_dict(self) -> dict[str, Any]:
        if not self.requested and not self._resumed:  # Accelerate opens an epoch only when it is asked for a batch
            self._opening = self.states_between_passes()
        latest = {one.number: (one.digest, one.before) for one in self._latest.values()}
        waypoint = self.waypoints and self.waypoints.state_dict()
        return {"seed": self.seed, "opening": self._opening, "latest": latest} | (
            {"waypoint": waypoint} if waypoint else {}
        )

    def close(self) -> None:
        """Lets persistent workers go on as plain ones."""
        vars(self.loader).pop("_get_iterator", None)
        self.has_keys = self._resumed = False
        self.waypoints = None
