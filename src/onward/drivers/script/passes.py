"""`Pass`: the iterator of a script's own `DataLoader`. It gives the same batches, and can be moved to any place."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from torch.utils.data.dataloader import _BaseDataLoaderIter

from onward.data.cursor import LoadedBatch
from onward.data.observed.cursor import FrameworkCursor
from onward.data.observed.fetcher import Receipt, load_as_torch_does
from onward.data.observed.recorder import EpochRecorder
from onward.drivers.script import hooks
from onward.state.graph.census import Change
from onward.state.graph.graph import Graph


class Puller(Protocol):
    """An iterator that the driver follows, while it is being asked for an item."""

    is_replaying: bool
    loaded: list[LoadedBatch]

    def batch_of(self, source: Pass) -> Any:
        """Returns what that pass is to give."""


pulling: list[Puller] = []
passes: weakref.WeakSet[Pass] = weakref.WeakSet()
_serials = itertools.count()


def open_pass(loader: Any, iterate: Callable[[Any], Any]) -> Any:
    is_loading = any(one.is_loading for one in passes)  # a dataset may have a loader of its own
    return iterate(loader) if is_loading else Pass(loader, iterate)


class Pass(_BaseDataLoaderIter):
    """Follows one pass through a recorder. Unless a training takes its batches, an error comes as it would alone."""

    def __init__(self, loader: Any, iterate: Callable[[Any], Any]) -> None:
        self._iterate = iterate
        driver, earlier = hooks.training, vars(loader).get("_iterator")
        self.loader, self.serial, self.count, self.has_ended, self.is_loading = loader, next(_serials), 0, False, False
        self.cursor: FrameworkCursor | None = None
        self._inner: Any = None
        self.recorder: EpochRecorder = getattr(earlier, "recorder", None) or EpochRecorder(Graph())
        self.recorder.watch([loader], through_torch=True)
        passes.add(self)
        if driver is not None:
            driver.sources.watch(self)
        if not (pulling and pulling[-1].is_replaying):
            self._open()

    def _open(self) -> None:
        self.recorder.open()
        self._start()

    def _start(self) -> None:
        self._inner = self._iterate(self.loader)
        if self.loader.persistent_workers:
            vars(self._inner).update(recorder=self.recorder, latest=weakref.ref(self))

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_inner"), name)

    def __len__(self) -> int:
        return len(self.loader._index_sampler)

    def __next__(self) -> Any:
        if pulling and hooks.is_main_thread():
            return pulling[-1].batch_of(self)
        return self.take_plainly()

    def fetch(self) -> Any:
        return next(self._inner)

    def open_if_late(self) -> None:
        """One that a replay has made starts no workers until it must."""
        if self._inner is None:
            self._open()

    def take(self, take: Callable[[], Any]) -> Any:
        """Calls what fetches one batch."""
        self.is_loading = True
        try:
            batch = take()
        except StopIteration:
            self.has_ended = True
            raise
        finally:
            self.is_loading = False
        self.count += 1
        return batch

    def take_plainly(self) -> Any:
        self.open_if_late()
        return self.take(lambda: self.as_alone(*self.recorder.next(self.fetch)))

    def as_alone(self, batch: Any, receipt: Receipt | None) -> Any:
        if (tap := self.recorder.tap) is not None and tap.dropped:
            name, reason = tap.dropped.pop(0)
            raise RuntimeError(f"The loader's {name} {reason}.")
        if receipt is not None and receipt.digest is None:
            return load_as_torch_does(self.loader, receipt.keys)
        return batch

    def any_batch(self) -> Any:
        """Returns one that stands in for those that a replay passes over."""

        def load() -> Any:
            while True:
                batch, receipt = self.recorder.next(self.fetch)
                if receipt is None or receipt.digest is not None:
                    return batch

        try:
            self.open_if_late()
            return self.take(load)
        except StopIteration:  # the script has read it on its way here
            self._open()
            return self.take(load)

    def state_dict(self) -> dict[str, Any]:
        epoch = None if self.cursor is None else self.cursor.epoch
        return {"serial": self.serial, "data": self.recorder.state_dict(), "epoch": epoch}

    def seek(
        self, stored: Mapping[str, Any], moments: Callable[[], Mapping[str, list[Change]]], beat: Callable[[], None]
    ) -> tuple[bool, tuple[Any, Receipt | None] | None]:
        """Moves to a stored place. Returns whether the way was the same, and the last batch, which it has loaded."""
        recorder, data, matched = self.recorder, stored["data"], False
        then, now = data["batch_size"], recorder.batch_size
        count = data["taken"] * then // now if then and now else data["taken"]

        def fetch() -> Any:
            beat()
            return next(self._inner)

        self.is_loading = True
        try:
            for thorough in (False, True):  # a dataset that has a memory must load every batch again
                self._inner = None
                recorder.reopen(data, max(0, count - 1), moments(), thorough=thorough)
                self._start()
                matched = recorder.replay(data, count, fetch, thorough=thorough)
                if matched or then != now or not recorder.has_shortcut:
                    break
        finally:
            self.is_loading = False
        if recorder.tap is not None:
            recorder.tap.dropped.clear()
        last, recorder.replayed, self.count, self.has_ended = recorder.replayed, None, count, False
        return matched, last

    def end(self) -> None:
        self._inner, self.has_ended = iter(()), True

    def is_current(self) -> bool:
        """Tells whether it has batches left, and its workers have not gone on to a later pass."""
        latest = getattr(self._inner, "latest", None)
        return self._inner is not None and not self.has_ended and (latest is None or latest() is self)
