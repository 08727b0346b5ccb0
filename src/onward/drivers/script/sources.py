"""`Sources`: what a training does with the batches of the script's loaders."""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.data import DataLoader

from onward.data import inspection
from onward.data.cursor import Interrupted, LoadedBatch
from onward.data.observed import tap
from onward.data.observed.cursor import FrameworkCursor
from onward.data.observed.recorder import EpochRecorder
from onward.distributed import step_sync
from onward.drivers.framework.screening import Screen
from onward.drivers.script.passes import Pass, passes
from onward.errors import Stopped
from onward.guard import crash_isolation
from onward.guard.micro_batch import cycled
from onward.session.session import Phase, Session
from onward.state import rng
from onward.state.graph.census import Change, Moment
from onward.state.serialization import revive

Moments = Mapping[str, list[Change]]


def _own(moments: Moments, owner: object) -> Moments:
    return {name.rpartition("/")[2]: one for name, one in moments.items() if name.rpartition("/")[0] == str(owner)}


class Sources:
    """Names the samples, leaves out those that are set aside, and stores and finds each loader's place.

    Args:
        session: The run's session.
        loaders: Those that the script has set up.
        approach: Restores the pending checkpoint as far as it can, and returns the way back to its moments.
    """

    def __init__(self, session: Session[Any], loaders: list[DataLoader[Any]], approach: Callable[[], Moments]) -> None:
        self._session, self._graph, self._approach = session, session.tracked.graph, approach
        self._context, self._quarantine = session.state.loaders, session.records.quarantine
        bases = map(tap.base_of, loaders)
        self._persistent = {str(self._graph.place_of(one)): one for one in bases if one.persistent_workers}
        self.known: dict[str, list[int]] = {}
        """For each dataset that has been trained on: its number, and how many passes it has had."""
        self.are_savable = True
        """Whether a checkpoint may be taken inside a pass that is opened now."""
        self._unchecked: list[FrameworkCursor] = []
        self._sought: list[tuple[Pass, Mapping[str, Any]]] = []
        self._stored: set[int] = set()
        self._first_counts = {one.serial: one.count for one in passes}
        for one in passes:
            self.watch(one)

    def watch(self, source: Pass) -> None:
        recorder = source.recorder
        recorder.graph, recorder.keeps_moments = self._graph, self.are_savable or source.loader.persistent_workers
        key, recorder.beat = self._key(source.loader), self._context.beat
        recorder.screen = Screen(self._session, recorder, lambda: str(self.known.get(key, [None])[0]))

    def _key(self, loader: Any) -> str:
        base = inspection.unwrap(loader.dataset)[0]
        if self._graph.is_set_up(base):
            return str(self._graph.place_of(base))
        return f"{type(base).__name__} {inspection.length_of(base)}"

    def _cursor(self, source: Pass, epoch: int | None = None) -> FrameworkCursor:
        counts = self.known.setdefault(self._key(source.loader), [len(self.known), 0])
        if epoch is None:
            epoch, counts[1] = counts[1], counts[1] + 1
        source.open_if_late()
        weak = weakref.proxy(source)  # workers that the collector ends take seconds over it
        cursor = source.cursor = FrameworkCursor(self._context, epoch, source.recorder, lambda: weak.fetch())
        cursor.source_id = str(counts[0])
        self._unchecked.append(cursor)
        return cursor

    def _last_epoch(self, source: Pass) -> int:
        return max(0, self.known.get(self._key(source.loader), [0, 0])[1] - 1)

    def check(self, step: int, *, seeking: bool = False) -> bool:
        """Halts for another dataset, and readmits mended files. Returns whether a dataset has been replaced.

        All ranks call it together, and may have opened other passes.
        """
        session, replaced, waiting, self._unchecked = self._session, False, self._unchecked, []
        for cursor in waiting[: min(session.ranks.comm.all_gather(len(waiting)))]:
            own, _ = session.state.checks.check_dataset(
                int(cursor.source_id), cursor.fingerprint(), step, seeking=seeking
            )
            replaced |= own
            if not seeking:
                cursor.readmit(step, session.records.rollback_log)
        return replaced

    def take(self, source: Pass, ahead: int) -> LoadedBatch:
        """Returns the next batch to train on, for the step that is `ahead` of the present one."""
        session, step, asked = self._session, self._session.position.step + ahead, time.monotonic()
        if (cursor := source.cursor) is None:
            cursor = self._cursor(source, None if session.phase is Phase.RUNNING else self._last_epoch(source))
            if session.ranks.comm.world == 1 and session.phase is Phase.RUNNING:
                self.check(step)
        while True:
            try:
                taken: LoadedBatch | None = source.take(functools.partial(_one, cursor, step))
            except Interrupted:
                raise Stopped(session.process.signals.received) from None
            if self._quarantine.news or self._quarantine.entries or session.process.hints.careful:
                taken = self._sifted(taken, cursor, step)
            if taken is not None:
                session.records.journal.seconds["loading"] += time.monotonic() - asked
                return taken

    def _sifted(self, loaded: LoadedBatch | None, cursor: FrameworkCursor, step: int) -> LoadedBatch | None:
        """Leaves out what is known only by its place in the pass. One of several ranks must still take its step."""
        session, quarantine, comm = self._session, self._quarantine, self._session.ranks.comm
        is_careful = session.phase is Phase.RUNNING and session.process.hints.is_careful_at(step)
        if loaded is not None and is_careful and not quarantine.has_entries_at(step):
            crash_isolation.kills_manual_step(comm, session.records, session.process, loaded, step)
        if comm.world == 1 and quarantine.news:
            step_sync.share_quarantine(comm, quarantine)
        own = cursor.source_id, comm.rank
        names = {one.name for one in quarantine.entries if (one.source, one.rank) == own and one.step <= step}
        if loaded is not None and loaded.label().name in names:
            loaded = None
        if loaded is not None and loaded.count:
            rows = range(loaded.count)
            kept = [slot for slot in rows if loaded.indices is not None or loaded.sample_id(slot).name not in names]
            size = (loaded.full_count or 0) if session.records.rollback_log.pads(step) else len(kept)
            if (len(kept), size) != (loaded.count, loaded.count) and (samples := loaded.samples()):
                with rng.Preserved():
                    loaded.batch = loaded.collate(cycled([samples[slot] for slot in kept], size)) if kept else None
            loaded = loaded if kept else None
        if loaded is None and comm.world > 1:
            loaded = cursor.any_other()
        return loaded

    # Checkpoints

    def _touched(self) -> list[Pass]:
        return [one for one in passes if one.is_current() and self._first_counts.get(one.serial) != one.count]

    def _idle(self) -> dict[str, EpochRecorder]:
        iterators = {name: loader._iterator for name, loader in self._persistent.items()}
        return {name: one.recorder for name, one in iterators.items() if hasattr(one, "recorder")}

    def moments(self) -> dict[str, Moment]:
        self._stored = set()
        owners: dict[object, EpochRecorder] = {one.serial: one.recorder for one in self._touched()} | self._idle()  # type: ignore[operator]
        return {f"{owner}/{name}": moment for owner, one in owners.items() for name, moment in one.moments.items()}

    def record(self, source: Pass) -> dict[str, Any]:
        self._stored.add(id(source.recorder))
        return source.state_dict()

    def state_dict(self) -> dict[str, Any]:
        """Is called once every pass that the script goes on with has been recorded."""
        touched, current = self._touched(), [one for one in passes if one.is_current()]
        as_set_up = (one for one in current if one not in touched or getattr(one.recorder.tap, "is_stream", True))
        in_use = self._stored | {id(one.recorder) for one in as_set_up}
        workers = {name: None if id(one) in in_use else one.between_passes() for name, one in self._idle().items()}
        return {"known": self.known, "workers": workers}

    def seek(self, source: Pass, stored: Mapping[str, Any], ahead: int = 0) -> tuple[Any, LoadedBatch | None]:
        """Moves a pass to its stored place. Returns its last batch, as the script got it."""
        session, checks, step = self._session, self._session.state.checks, self._session.position.step
        self.watch(source)
        count, recorder = stored["data"]["taken"], source.recorder
        if not (recorder.can_skip or (stored["data"]["tap"] or stored["data"].get("torchdata") or {}).get("waypoint")):
            self._context.begin_replay(count, "The script's loader cannot skip them.")
        matched, last = source.seek(stored, lambda: _own(self._approach(), stored["serial"]), self.beat)
        self._context.replay, replaced = None, False
        self._sought.append((source, stored))
        if stored["epoch"] is not None:
            self._cursor(source, stored["epoch"])
            replaced = session.ranks.comm.world == 1 and self.check(step, seeking=True)
        if (then := stored["data"]["batch_size"]) != recorder.batch_size:
            message = f"The batch size was {then} and is now {recorder.batch_size}, from step {step:,}."
            session.records.journal.record("changed", message, what="settings", step=step)
        elif not (matched or replaced):
            checks.note_inexact("a loader did not give the epoch's earlier batches again as it first did", own=True)
        elif doubt := recorder.doubt():
            checks.note_inexact(doubt)
        if last is None or source.cursor is None:
            return last and last[0], None
        source.cursor.step = step
        loaded = self._sifted(source.cursor.sift(*last, count - 1), source.cursor, step)
        if loaded is None and ahead:  # a wrapper is about to hand it on
            loaded = self.take(source, 0)
        return source.cursor.latest if loaded is None else loaded.batch, loaded

    def beat(self) -> None:
        self._context.beat()
        if (number := self._session.process.signals.received) and self._session.ranks.comm.world == 1:
            raise Stopped(number)

    def restore_workers(self, stored: Mapping[str, Any]) -> None:
        """Starts the persistent workers that waited between two passes, and ends those that did not exist yet."""
        in_use = {id(one.loader) for one, _ in self._sought}
        for name, loader in self._persistent.items():
            if id(loader) in in_use or (name in stored and stored[name] is None):
                continue
            tap.end_persistent_workers(loader)
            if name in stored:
                (recorder := EpochRecorder(self._graph)).watch([loader], through_torch=True)
                if reason := recorder.start_workers(revive(stored[name]), _own(self._approach(), name)):
                    self._session.state.checks.note_inexact(reason)
                vars(loader._iterator)["recorder"] = recorder

    def take_moments(self, moments: Moments) -> None:
        """Is called at the checkpoint's place."""
        for name, recorder in self._idle().items():
            recorder.restore(None, _own(moments, name))
        for source, stored in self._sought:
            source.recorder.restore(stored["data"], _own(moments, stored["serial"]))
            self._first_counts.pop(source.serial, None)
        self._sought = []


def _one(cursor: FrameworkCursor, step: int) -> LoadedBatch | None:
    if (taken := cursor.take(1, step)) is None:
        raise StopIteration
    return taken[0] if taken else None
