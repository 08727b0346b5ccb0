"""`Body`: what is noted and checked while the loop's body has a step's batches."""

from __future__ import annotations

import math
import time
from typing import Any

from onward.channel.heartbeat import Activity
from onward.channel.process import Process
from onward.data.cursor import LoadedBatch
from onward.distributed.comm import Communicator
from onward.guard.executor import StepExecutor
from onward.guard.health_monitor import HealthMonitor
from onward.guard.index_checks import FIRST_STEPS, BoundsCheck
from onward.guard.manual_updates import ManualUpdates
from onward.guard.micro_batch import Split
from onward.guard.step import Guard, Step
from onward.guard.verification import Verification
from onward.rundir.journal import Journal
from onward.session.callbacks import SessionCallback
from onward.session.rehearsal import Rehearsal
from onward.session.run_state import Position
from onward.state.tracked import Tracked
from onward.utils import digests


class Body:
    """Takes each step's fingerprint, and judges the updates that did not go through the guard.

    Args:
        compiled: Whether the script uses torch.compile.
        replaying: Whether one step is being debugged under `ONWARD_REPLAY`, so that no check may come late.
    """

    def __init__(
        self, tracked: Tracked, comm: Communicator, journal: Journal, process: Process, guard: Guard,
        health: HealthMonitor, verification: Verification, rehearsal: Rehearsal, callback: SessionCallback, *,
        compiled: bool, replaying: bool,
    ) -> None:  # fmt: skip
        self._tracked, self._comm, self._journal, self._process = tracked, comm, journal, process
        self._guard, self._health, self._verification = guard, health, verification
        self._rehearsal, self._callback = rehearsal, callback
        self._can_check_ids = not (compiled or guard.only_observes)
        self._can_check_late = health.late.is_possible and not replaying
        self.is_open = self._in_guard = False
        self._loss: float | None = None
        self._bounds: BoundsCheck | None = None
        self._began, self._is_careful = 0.0, False
        self.updates = ManualUpdates(
            tracked, health.late, lambda: self.is_open and not (self._in_guard or guard.expects_calls)
        )

    def begin(
        self, position: Position, loaded: list[LoadedBatch], *, grouped: bool, follows_a_save: bool, can_go_back: bool
    ) -> None:
        """Is called just before the body, and `end` or `abandon` after it. A late check needs a way back."""
        guard, verification, process, step = self._guard, self._verification, self._process, position.step
        guard.begin(position, loaded, grouped=grouped)
        batches, sampled = [], []
        for one in loaded:
            batches.append(one.batch)
            # A script that is only observed has had its batch, and may have changed it.
            sampled.append((guard.only_observes and one.digest) or digests.sampled(one.batch))
        verification.before_body(step, sampled, batches, at_once=follows_a_save)
        self._callback.on_step_begin(batches)
        if self._comm.world > 1:
            self._comm.place = f"in the loop's body in step {step:,}, or just past it"
        process.heartbeat.beat(Activity.STEPPING if guard.latest is None else Activity.BODY)
        self._is_careful = process.hints.is_careful_at(step)
        checks_ids = step < FIRST_STEPS or self._is_careful or step == process.crashed_step
        if self._can_check_late:
            self._health.late.begin_step(step, wanted=can_go_back and not (checks_ids or verification.is_compared))
        self.is_open, self._loss, self._began = True, None, time.monotonic()
        self.updates.refused, self.updates.norm = "", math.nan
        if checks_ids and self._can_check_ids:
            self._bounds = BoundsCheck(self._tracked).__enter__()

    def end(self) -> None:
        """Is called when the body has run to its end."""
        guard, verification, updates = self._guard, self._verification, self.updates
        try:
            if self._bounds is not None:
                self._end_bounds_check()
            verification.after_body(None if guard.calls else (self._loss, updates.norm))
            self._rehearsal.step_seconds = time.monotonic() - self._began
            self._rehearsal.finish()
            verification.note_result(applied=guard.applied or not (guard.calls or updates.refused))
            if guard.expects_calls and guard.applied:
                guard.note_update(self._tracked.optimizers[0])
            self._callback.on_step_end()
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Is called when the body is left in another way. Outside one it does nothing."""
        self.is_open = False
        if self._bounds is not None:
            self._end_bounds_check()
        if self._is_careful:
            self._is_careful = False
            self._process.heartbeat.note_suspect(None)

    def _end_bounds_check(self) -> None:
        assert self._bounds is not None
        bounds, self._bounds = self._bounds, None
        bounds.__exit__(None, None, None)

    def step(self, executor: StepExecutor, batch: Any, split: Split | None) -> Step:
        self._callback.on_update(executor)
        self._in_guard = True
        try:
            step = self._guard.step(executor, batch, split)
        finally:
            self._in_guard = False
        if not self._guard.expects_calls and (self._rehearsal.signal or self._verification.is_compared):
            self._verification.note_update(rehearsing=bool(self._rehearsal.signal))
            if self._rehearsal.signal:  # the rest of the body may log, save or validate
                self._verification.after_body()
                self._rehearsal.finish()
        return step

    def note_loss(self, loss: float, *, decisive: bool) -> None:
        """Gives `review` the present step's loss. If `decisive`, one that is not finite fails the step."""
        self._loss = loss
        if decisive and not math.isfinite(loss):
            self.updates.refused = "the loss is not finite"

    def review(self, step: int, *, defer: bool = False) -> None:
        """Judges the step that has ended by its gradients and its loss, as far as it did not go through the guard.

        With `defer`, several ranks do so in their next vote, which comes before any other step or checkpoint.
        """
        loss, self._loss, health, alone = self._loss, None, self._health, self._comm.world == 1
        refused, self.updates.refused = self.updates.refused, ""
        if self._guard.calls and not refused:
            return
        if not self._guard.calls and (loss is not None or refused or not alone):
            health.stepped_by_hand(step, loss, refused, self._guard.last_samples)
        elif refused and alone:
            health.stepped_by_hand(step, None, refused)
        elif refused:  # the ranks have no vote left in this step
            message = f"Step {step:,}: {refused}, so that update was not made."
            self._journal.record("skipped", message, own=True, step=step)
        if not defer or alone:
            health.judge_by_hand()
