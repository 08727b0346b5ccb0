"""`Saver`: whether a session should save now, and the taking of that checkpoint."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from onward.channel.heartbeat import Activity
from onward.channel.process import Process
from onward.checkpoint.manager import CheckpointManager
from onward.checkpoint.save_policy import FailureRate, SaveReason
from onward.checkpoint.snapshot import Snapshot
from onward.distributed.ranks import Ranks
from onward.guard.health_monitor import HealthMonitor
from onward.rundir import checkpoint_index, journal
from onward.rundir.records import Records
from onward.session import ending
from onward.session.run_state import LoopPosition, RunState
from onward.session.script_files import ScriptFiles
from onward.session.settings import Settings
from onward.session.training_state import TrainingState
from onward.state.flaws import CheckedCopies
from onward.state.tracked import Tracked
from onward.utils.memory import collector_paused


class Saver:
    """Knows what is unsaved, and turns the state at a position into a checkpoint. All ranks save together.

    Args:
        state: The driver's part of each checkpoint.
        health: What checks the weights before they are saved.
        checkpoints: What writes them.
        files: The script's own files.
    """

    def __init__(
        self, settings: Settings, tracked: Tracked, ranks: Ranks, records: Records, process: Process,
        state: TrainingState, health: HealthMonitor, checkpoints: CheckpointManager, files: ScriptFiles,
    ) -> None:  # fmt: skip
        self._settings, self._tracked, self._ranks, self._records = settings, tracked, ranks, records
        self._process, self._state, self._health, self._checkpoints = process, state, health, checkpoints
        self._files = files
        files.expect_weights(tracked.trained_bytes())
        self._comm, self._journal = ranks.comm, records.journal
        self._owner = os.getpid(), threading.get_ident()
        self.requested = SaveReason.NONE
        self.dirty = False
        """Whether anything has happened since the last snapshot."""
        self._best: float | None = None
        self._best_is_unsaved = False
        self._best_of = str(settings.best)
        self._failures = FailureRate.of(
            journal.events_backward(records.folder) if ranks.comm.is_main else (), time.monotonic()
        )

    def request(self, reason: SaveReason) -> None:
        """Asks for a checkpoint at the next safe point."""
        self.requested, self.dirty = max(self.requested, reason), self.dirty or reason is SaveReason.CHANGED

    def drop_request(self) -> None:
        self.requested = SaveReason.NONE

    def note_restored(self) -> None:
        """Takes the state to be a checkpoint's, and the best so far to be the one in the folder."""
        self.dirty = self.requested is SaveReason.CHANGED
        bests = [manifest.best for _, manifest in checkpoint_index.readable(self._records.folder) if manifest.best]
        self._best = bests[-1]["value"] if bests and bests[-1]["of"] == str(self._settings.best) else None

    def note_metrics(self, values: dict[str, float]) -> bool:
        """Returns whether they hold a new best."""
        best = self._settings.best
        if best and self._comm.is_main and best.metric in values and best.improves(values[best.metric], self._best):
            self._best, self._best_is_unsaved = values[best.metric], True
            return True
        return False

    def note_best(self, of: str, value: float) -> None:
        """Takes a framework's word that the present weights are the best so far."""
        self._best_of, self._best, self._best_is_unsaved = of, value, True
        self.request(SaveReason.BEST)

    def drop_unsaved_best(self) -> None:
        self._best_is_unsaved = False

    def reason_at(self, step: int, *, by_policy: bool = True) -> SaveReason:
        """Returns why this rank would save if it were at `step`."""
        manager = self._checkpoints
        if self.requested:
            return self.requested
        if self._at_milestone(step) and step != manager.last.step:
            return SaveReason.MILESTONE
        if step == self._process.hints.save_at != manager.last.step:
            return SaveReason.CRASH  # the last attempt died in this step, and this one may too
        policy, reads_clock = self._settings.save_policy, by_policy and self._comm.is_main
        if reads_clock and step != manager.last.step and self._keeps_up():
            return SaveReason.CADENCE
        due = reads_clock and policy.due(
            step,
            time.monotonic(),
            manager.last,
            writing=manager.writing,
            failures=self._failures,
            script_saved_at=self._files.saved_model_at,
        )
        return SaveReason.CADENCE if due else SaveReason.NONE

    def _keeps_up(self) -> bool:
        lived, stalled = time.monotonic() - self._failures.since, self._journal.seconds["saving"]
        policy, saved_at = self._settings.save_policy, self._files.saved_model_at
        return policy.keeps_up(self._checkpoints.last, saved_at, lived=lived, stalled=stalled)

    def planned_after(self, step: int) -> list[int | None]:
        """Returns the coming steps at which `reason_at` may have a reason whatever the time, and perhaps past ones."""
        periods = filter(None, (self._settings.keep_every, self._settings.save_policy.steps))
        return [self._process.hints.save_at, *((step // every + 1) * every for every in periods)]

    def _at_milestone(self, step: int) -> bool:
        every = self._settings.keep_every
        return every is not None and step > 0 and step % every == 0

    def save(self, position: LoopPosition, reason: SaveReason, *, resumable: bool = True) -> None:
        """Takes a snapshot and starts to write it, unless the weights have diverged."""
        health, manager, step = self._health, self._checkpoints, position.step
        if not (health.judge_by_hand() and health.late.settle()):
            return
        asked, keeps_up = time.monotonic(), self._keeps_up()
        self._process.heartbeat.move(Activity.SAVING, *position.public)
        manager.wait()
        started = time.monotonic()
        self._records.step_log.flush()
        # Other ranks copy little, and a snapshot that waits for room must not make way for a bad one.
        checked = None if self._comm.world > 1 or manager.behind else CheckedCopies()
        self._tracked.excuse_new_buffers()
        saved_before = manager.safe_step is not None and step > 0
        if not (
            (checked or health.check_weights(step)) and health.integrity.replicas_agree(step, saved_before=saved_before)
        ):
            return
        manager.drop_unwritten()
        live = self._comm.any(not manager.copy_fits(self._state.expected_bytes()))
        snapshot = self.snapshot(position, reason, resumable=resumable, live=live, checked=checked)
        if checked and not health.check_weights(step, checked):
            return
        self.submit(snapshot, time.monotonic() - started)
        del snapshot, checked
        if live:
            message = "Memory has no room for a copy of the state, so training waits while each checkpoint is written."
            self._journal.once("no room for a copy", "warning", message, step=step)
            if reason is SaveReason.END or self._comm.any(
                bool(self._process.signals.received)
            ):  # there is no later try
                ending.flush(
                    self._settings.policy, self._comm, self._process, manager, finished=reason is SaveReason.END
                )
            manager.drop_live()
        if keeps_up or (manager.safe_step is None and not manager.last.failures):
            manager.wait()  # no step is made before the folder holds a checkpoint, and one as new as the script's
        self._journal.seconds["saving"] += time.monotonic() - asked
        self._process.heartbeat.beat(Activity.BODY if not resumable and position.part is not None else Activity.OUTSIDE)

    @collector_paused()
    def snapshot(
        self,
        position: LoopPosition,
        reason: SaveReason,
        *,
        resumable: bool = True,
        live: bool = False,
        checked: CheckedCopies | None = None,
    ) -> Snapshot:
        """Returns the whole state, copied or with `live` only referred to, for `submit`."""
        self._checkpoints.drop_unwritten()
        run = RunState(
            position.to_dict(), self._records.metrics.mark(position.step), self._health.state(),
            self._ranks.parallel.flags(),
            {log.path.stem: log.unwritten() for log in self._records.decision_logs},
            {log.path.name: len(log.records) for log in self._records.decision_logs},
        )  # fmt: skip
        best: Any = {"of": self._best_of, "value": self._best} if self._best_is_unsaved else None
        best = self._comm.broadcast(best)
        manifest = checkpoint_index.Manifest(
            *position.public, position.loop, round(time.time(), 3), reason.stored, resumable, best,
            resumable and self._at_milestone(position.step), run.metrics["latest"],
            self._comm.world,
        )  # fmt: skip
        state = self._state.capture(position, resumable=resumable)
        state |= {"config": self._settings.config, "run": state.get("run", {}) | run.to_dict()}
        self._best_is_unsaved = False
        outputs = self._files.capture()
        return replace(
            self._checkpoints.snapshot(state, manifest, self._comm, live=live, checked=checked), outputs=outputs
        )

    def submit(self, snapshot: Snapshot, stall: float = 0.0) -> None:
        """Starts to write a snapshot of the present state, for which training has stood still for `stall` seconds."""
        if self._comm.is_main and not self._state.checks.is_another_training:
            self._settings.identity.write(self._records.folder)
        self._state.name_unstorable()
        self._files.expect_weights(self._tracked.trained_bytes())
        self._checkpoints.submit(snapshot, stall)
        if snapshot.manifest.resumable:
            self.requested, self.dirty = SaveReason.NONE, False

    def before_load(self, position: LoopPosition, which: str | int, *, running: bool) -> Callable[[int], None]:
        """Makes what `onward.load` finds in this run's folder independent of how fast the disk is."""
        if self._owner != (os.getpid(), threading.get_ident()):
            return lambda _: None
        step, manager, alone = position.step, self._checkpoints, running and self._comm.world == 1
        if which == "best" and self._best_is_unsaved and alone and not self._tracked.flaws():
            self.save(position, SaveReason.BEST, resumable=False)
        manager.wait()
        if which == "best" and (self._best_is_unsaved or manager.holds_a_best):
            when = "once the disk has room" if manager.behind else "at the next safe point, so load it after that"
            message = (
                f"Step {step:,}: onward.load gets an earlier best than the one just logged, which is saved {when}."
            )
            self._journal.record("warning", message, step=step)

        def check(loaded: int) -> None:
            if which == "best" and loaded > step and running:
                reason = f"onward.load got the best of step {loaded:,}, which the run had not reached the first time"
                self._journal.inexact(reason, step)

        return check
