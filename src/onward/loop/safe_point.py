"""What happens between two batches: one shared decision to save, stop or roll back."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from onward.errors import Stopped
from onward.feed.base import Services
from onward.guard.watch import Watch
from onward.loop.keeper import Keeper
from onward.loop.progress import Glance, Progress
from onward.loop.rollback import Rollbacks
from onward.loop.settings import Settings
from onward.loop.signals import Signals

_REASONS = ("", "cadence", "milestone", "crash", "requested", "best", "changed", "start", "end")


@dataclass
class SafePoint:
    keeper: Keeper
    watch: Watch
    rollbacks: Rollbacks
    signals: Signals
    progress: Progress
    settings: Settings
    services: Services
    glance: Callable[[], Glance]

    def _own_reason(self, now: float, by_cadence: bool) -> str:
        keeper = self.keeper
        saver, step = keeper.saver, keeper.cursor.step
        if keeper.request:
            return keeper.request
        if keeper.at_milestone() and step != saver.last.step:
            return "milestone"
        if step == self.services.pulse.orders["save_at"] != saver.last.step:
            return "crash"  # the last attempt died in this step, and this one may too
        # Only one rank reads the clock.
        timely = by_cadence and self.services.ranks.first
        return "cadence" if timely and self.settings.cadence.due(step, now, saver.last, writing=saver.writing) else ""

    def reach(self, *, by_cadence: bool = True, ending: bool = False) -> bool:
        """Returns False if the run has rolled back."""
        keeper, watch, now = self.keeper, self.watch, time.monotonic()
        if self.progress.due(now):
            self.progress.show(now, self.glance())
        if watch.trouble is None:
            own = "end" if ending and keeper.moved else self._own_reason(now, by_cadence)
            stop, reason, moved = self.services.ranks.highest(
                [self.signals.received, _REASONS.index(own), keeper.moved]
            )
            saving = bool(reason or (stop and (moved or keeper.saver.safe_step is None)))
            if saving:
                keeper.save(_REASONS[reason] or "signal")
            elif moved and watch.course.watches(keeper.cursor.step):
                watch.check_weights(keeper.cursor.step)
            if watch.trouble is None:
                if _REASONS[reason] == "crash":
                    keeper.saver.wait()
                if stop:
                    raise Stopped(stop)
                return True
        assert watch.trouble is not None
        self.rollbacks.perform(watch.trouble)
        return False
