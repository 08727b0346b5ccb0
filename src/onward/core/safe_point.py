"""What happens between two batches: one shared decision to save, stop or roll back."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from onward.checkpoint.manager import CheckpointManager
from onward.core.rollback import Rollbacks
from onward.core.settings import Settings
from onward.core.signals import Signals
from onward.data.cursor import LoaderContext
from onward.errors import Halt, Stopped
from onward.guard.health_monitor import HealthMonitor
from onward.loop.progress import Progress, ProgressInfo
from onward.rundir.ownership import Ownership

_REASONS = ("", "cadence", "milestone", "crash", "requested", "best", "changed", "start", "end")


@dataclass
class SafePoint:
    keeper: CheckpointManager
    health: HealthMonitor
    rollbacks: Rollbacks
    signals: Signals
    progress: Progress
    settings: Settings
    context: LoaderContext
    glance: Callable[[], ProgressInfo]
    ownership: Ownership | None

    def _own_reason(self, now: float, by_cadence: bool) -> str:
        keeper = self.keeper
        writer, step = keeper.writer, keeper.cursor.step
        if keeper.request:
            return keeper.request
        if keeper.at_milestone() and step != writer.last.step:
            return "milestone"
        if step == self.context.hints.save_at != writer.last.step:
            return "crash"  # the last attempt died in this step, and this one may too
        # Only one rank reads the clock.
        timely = by_cadence and self.context.comm.is_main
        return (
            "cadence"
            if timely and self.settings.save_policy.due(step, now, writer.last, writing=writer.writing)
            else ""
        )

    def _mend_folder(self, now: float, *, at_once: bool) -> tuple[bool, str]:
        """Returns whether a checkpoint is needed, and why the run must halt, if it must."""
        decision_logs = self.context.quarantine.decision_log, self.health.rollback_log.decision_log
        try:
            if self.ownership is None or not self.ownership.mend(
                self.keeper.cursor.step, now, decision_logs, at_once=at_once
            ):
                return False, ""
        except Halt as error:
            return False, str(error)
        self.keeper.verification.reopen()
        return True, ""

    def reach(self, *, by_cadence: bool = True, ending: bool = False) -> bool:
        """Returns False if the run has rolled back."""
        keeper, health, now = self.keeper, self.health, time.monotonic()
        if self.progress.due(now):
            self.progress.show(now, self.glance())
        if health.divergence is None:
            own = "end" if ending and keeper.moved else self._own_reason(now, by_cadence)
            mended, halt = self._mend_folder(now, at_once=bool(own or ending or self.signals.received))
            own = own or ("end" if ending else "changed") * mended
            comm, cursor = self.context.comm, keeper.cursor
            if comm.world > 1:
                where = (
                    "at the loop's end, after"
                    if ending
                    else "between epochs, before"
                    if cursor.part is None
                    else "before"
                )
                comm.place = f"{where} step {cursor.step:,} (epoch {cursor.epoch:,})"
            votes = [self.signals.received, _REASONS.index(own), keeper.moved, bool(halt)]
            stop, reason, moved, halting = comm.all_reduce_max(votes)
            if halting:
                raise Halt(comm.broadcast(halt))
            saving = bool(reason or (stop and (moved or keeper.writer.safe_step is None)))
            if saving:
                keeper.save(_REASONS[reason] or "signal")
            elif moved and health.rollback_log.watches(keeper.cursor.step):
                health.check_weights(keeper.cursor.step)
            if health.divergence is None:
                if _REASONS[reason] == "crash":
                    keeper.writer.wait()
                if stop:
                    raise Stopped(stop)
                return True
        assert health.divergence is not None
        self.rollbacks.perform(health.divergence)
        return False
