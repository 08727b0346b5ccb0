"""What happens between two batches: one shared decision to save, stop or roll back."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from onward.errors import Halt, Stopped
from onward.feed.base import Services
from onward.guard.watch import Watch
from onward.loop.keeper import Keeper
from onward.loop.progress import Glance, Progress
from onward.loop.rollback import Rollbacks
from onward.loop.settings import Settings
from onward.loop.signals import Signals
from onward.record.ownership import Ownership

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
    ownership: Ownership | None

    def _own_reason(self, now: float, by_cadence: bool) -> str:
        keeper = self.keeper
        saver, step = keeper.saver, keeper.cursor.step
        if keeper.request:
            return keeper.request
        if keeper.at_milestone() and step != saver.last.step:
            return "milestone"
        if step == self.services.hints.save_at != saver.last.step:
            return "crash"  # the last attempt died in this step, and this one may too
        # Only one rank reads the clock.
        timely = by_cadence and self.services.ranks.first
        return "cadence" if timely and self.settings.cadence.due(step, now, saver.last, writing=saver.writing) else ""

    def _mend_folder(self, now: float, *, at_once: bool) -> tuple[bool, str]:
        """Returns whether a checkpoint is needed, and why the run must halt, if it must."""
        ledgers = self.services.quarantine.ledger, self.watch.course.ledger
        try:
            if self.ownership is None or not self.ownership.mend(
                self.keeper.cursor.step, now, ledgers, at_once=at_once
            ):
                return False, ""
        except Halt as error:
            return False, str(error)
        self.keeper.verification.reopen()
        return True, ""

    def reach(self, *, by_cadence: bool = True, ending: bool = False) -> bool:
        """Returns False if the run has rolled back."""
        keeper, watch, now = self.keeper, self.watch, time.monotonic()
        if self.progress.due(now):
            self.progress.show(now, self.glance())
        if watch.trouble is None:
            own = "end" if ending and keeper.moved else self._own_reason(now, by_cadence)
            mended, halt = self._mend_folder(now, at_once=bool(own or ending or self.signals.received))
            own = own or ("end" if ending else "changed") * mended
            ranks, cursor = self.services.ranks, keeper.cursor
            if ranks.world > 1:
                where = (
                    "at the loop's end, after"
                    if ending
                    else "between epochs, before"
                    if cursor.part is None
                    else "before"
                )
                ranks.place = f"{where} step {cursor.step:,} (epoch {cursor.epoch:,})"
            votes = [self.signals.received, _REASONS.index(own), keeper.moved, bool(halt)]
            stop, reason, moved, halting = ranks.highest(votes)
            if halting:
                raise Halt(ranks.from_first(halt))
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
