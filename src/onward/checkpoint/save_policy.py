"""When to save. Pure decisions."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from onward.errors import UsageError
from onward.utils import units

_SHARE_OF_TIME = 0.005
"""Half of the 1% that Onward may cost; the checks of each step get the rest."""
_REASONS = ("", "signal", "halt", "cadence", "milestone", "crash", "requested", "best", "changed", "start", "end")
_SHORTEST = 5.0
_LONGEST_RETRY = 60.0


class SaveReason(enum.IntEnum):
    """Why a checkpoint is taken. Of several reasons, the highest is recorded."""

    NONE, SIGNAL, HALT, CADENCE, MILESTONE, CRASH, REQUESTED, BEST, CHANGED, START, END = range(11)

    @property
    def stored(self) -> str:
        """The word for it in a manifest."""
        return _REASONS[self]


@dataclass(frozen=True)
class LastSave:
    """When the last snapshot was taken, and what it cost."""

    step: int = -1
    at: float = 0.0
    stall: float = 0.0
    """How long training stood still, plus the processor time of the write."""
    write: float = 0.0
    failures: int = 0


def retry_delay(failures: int) -> float:
    return min(_LONGEST_RETRY, 2.0 ** min(failures, 10))


@dataclass(frozen=True)
class SavePolicy:
    """Saves every so many steps, every so many seconds, or with neither as often as is cheap."""

    steps: int | None = None
    seconds: float | None = None

    @classmethod
    def parse(cls, every: object) -> SavePolicy:
        if isinstance(every, int) and not isinstance(every, bool) and every > 0:
            return cls(steps=every)
        if not isinstance(every, str) or every.strip() == "0":
            raise UsageError(f"every={every!r}: give a number of steps (500), a time ('5min') or 'auto'.")
        if every.strip().isdecimal():
            return cls.parse(int(every))
        return cls() if every == "auto" else cls(seconds=units.parse_duration(every, "every"))

    def due(self, step: int, now: float, last: LastSave, *, writing: bool) -> bool:
        if step == last.step and not last.failures:
            return False
        if self.steps and step % self.steps == 0 and step != last.step:
            return True
        if writing:
            return False
        if last.failures:
            return now - last.at >= retry_delay(last.failures)
        if self.steps:
            return False
        # The last term keeps the disk idle most of the time, for the loader's sake.
        automatic = max(_SHORTEST, last.stall / _SHARE_OF_TIME, 5 * last.write)
        return now - last.at >= (automatic if self.seconds is None else self.seconds)
