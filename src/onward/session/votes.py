"""`Votes`: what the ranks agree on between two steps, and when a safe point can do without them."""

from __future__ import annotations

import math
import time

from onward.checkpoint.save_policy import SaveReason
from onward.distributed import step_sync
from onward.distributed.step_sync import FetchFlags, ManualFlags
from onward.errors import Halt
from onward.guard.health_monitor import HealthMonitor
from onward.session.resources import Resources
from onward.session.run_state import LoopPosition
from onward.session.saver import Saver
from onward.session.script_files import ScriptFiles

_LONG_STEP = 0.5
"""After a step of so many seconds a vote costs nothing, and a signal should not have to wait for another."""
_IDLE = 0.25
"""For so many seconds a rank does not look at what only time can change."""


class Votes:
    """Several ranks announce a step ahead that a safe point needs a vote. A single one knows when it next must look."""

    def __init__(self, resources: Resources, saver: Saver, health: HealthMonitor, files: ScriptFiles) -> None:
        self._settings, self._records, self._comm = resources.settings, resources.records, resources.ranks.comm
        self._signals, self._mirroring = resources.process.signals, resources.mirroring
        self._ownership, self._verification = resources.ownership, resources.verification
        self._saver, self._health, self._files = saver, health, files
        self._is_due, self._fetched_at, self._halt = True, -math.inf, ""
        self._looked_at, self._idle_until, self._idle_before = 0.0, 0.0, 0.0

    def call_for_one(self) -> None:
        """Makes the next safe point act on all that has arisen. All ranks call it alike."""
        self._is_due, self._idle_until = True, 0.0

    def is_idle(self, step: int) -> bool:
        """Tells whether a single rank's safe point can be seen at a glance to have nothing to do."""
        return self._comm.world == 1 and self._is_quiet(step)

    def _is_quiet(self, step: int) -> bool:
        return (
            step < self._idle_before
            and time.monotonic() < self._idle_until
            and not (self._signals.received or self._saver.requested)
            and self._files.saved_model_at < self._looked_at
        )

    def idle_before(self, step: int, *events: float | None) -> None:
        """Lets this rank look for no reason to save for a moment, up to the first step that has something planned."""
        if not self._records.rollback_log.watches(step):
            later = (one for one in (*events, *self._saver.planned_after(step)) if one is not None and one > step)
            self._looked_at, self._idle_before = time.monotonic(), min(later, default=math.inf)
            self._idle_until = self._looked_at + min(_IDLE, (self._settings.save_policy.seconds or math.inf) / 10)

    def after_fetch(
        self, step: int, halt: str = "", *, interrupted: bool = False, exhausted: bool = False, empty: bool = False
    ) -> tuple[str, FetchFlags, ManualFlags]:
        """Makes the vote that every step has. Returns any rank's reason to halt, and the flags over all ranks."""
        comm, health = self._comm, self._health
        compares = comm.world > 1 and self._verification.compares(step)
        may_save = comm.world == 1 or self._may_save(step + 1)
        own = FetchFlags(interrupted, exhausted, empty, compares, may_save, health.late.read(step - 1))
        vote = step_sync.after_fetch(comm, self._records.quarantine, halt, own, health.manual_flags)
        self._is_due = bool(vote[1].may_save or vote[1].empty)
        return vote

    def _may_save(self, step: int) -> bool:
        """Tells whether this rank wants a vote at that step. What arises in the step before waits for one more."""
        before, self._fetched_at = self._fetched_at, time.monotonic()
        # Only the first rank hears of a new best, which must be saved as it is.
        if self._fetched_at - before > _LONG_STEP or self._settings.best or self._halt:
            return True
        if self._is_quiet(step):
            return False
        if self._signals.received or self._records.rollback_log.watches(step) or self._saver.reason_at(step):
            return True
        self.idle_before(step)
        return False

    def takes_one(self, *, anyway: bool) -> bool:
        """Tells whether the present safe point has a vote."""
        is_due, self._is_due = self._is_due, True
        return is_due or anyway

    def pass_by(self, position: LoopPosition) -> None:
        """Is called in place of `at_safe_point`, where that has no vote."""
        if self._mend_folder(position.step, at_once=False):
            self._saver.request(SaveReason.CHANGED)
        self._name_place(position, ending=False)

    def at_safe_point(self, position: LoopPosition, *, by_policy: bool, ending: bool) -> tuple[int, SaveReason, bool]:
        """Returns the signal to stop for, the reason to save, and whether anything is unsaved, over all ranks."""
        saver, signal = self._saver, self._signals.received
        own = SaveReason.END if ending and saver.dirty else saver.reason_at(position.step, by_policy=by_policy)
        mended = self._mend_folder(position.step, at_once=bool(own or ending or signal))
        own = own or (SaveReason.NONE if not mended else SaveReason.END if ending else SaveReason.CHANGED)
        self._name_place(position, ending=ending)
        signal, reason, dirty = step_sync.at_safe_point(self._comm, signal, own, saver.dirty, self._halt)
        return signal, SaveReason(reason), bool(dirty)

    def _name_place(self, position: LoopPosition, *, ending: bool) -> None:
        if self._comm.world > 1:
            before = "between epochs, before" if position.part is None else "before"
            where = "at the loop's end, after" if ending else before
            self._comm.place = f"{where} step {position.step:,} (epoch {position.epoch:,})"

    def _mend_folder(self, step: int, *, at_once: bool) -> bool:
        """Puts back what has been deleted, and returns whether something was. The next vote halts if that fails."""
        if self._mirroring is not None:
            self._halt = self._halt or self._mirroring.halt
        try:
            mended = self._ownership and self._ownership.mend(step, self._records.decision_logs, at_once=at_once)
        except Halt as error:
            self._halt = str(error)
            return False
        if mended:
            self._records.step_log.begin(step)
        return bool(mended)
