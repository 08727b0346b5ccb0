"""When to save. Pure decisions."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from onward.errors import UsageError
from onward.utils import units
from onward.utils.jsonl import Record

_SHARE_OF_TIME = 0.005
"""Half of the 1% that Onward may cost; the checks of each step get the rest."""
_SPARE_AT_FIRST = 0.5
"""Seconds on top of that share, so that a run keeps up with its script from the first save on."""
_REASONS = ("", "signal", "halt", "cadence", "milestone", "crash", "requested", "best", "changed", "start", "end")
_SHORTEST, _SHORTEST_WHEN_FAILING = 5.0, 1.0
_FAILURES_REMEMBERED, _MOST_EVENTS = 8, 20_000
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


@dataclass(frozen=True)
class FailureRate:
    """How often the run has lately died without saving."""

    count: int = 0
    seconds: float = 0.0
    """How long the earlier attempts lived in which it did."""
    since: float = 0.0
    """When this attempt began."""

    @classmethod
    def of(cls, events_backward: Iterable[Record], now: float) -> FailureRate:
        count, seconds, end, failed = 0, 0.0, 0.0, True
        with suppress(OSError, TypeError, KeyError):
            for event in itertools.islice(events_backward, _MOST_EVENTS):
                if event["event"] in ("started", "resumed"):
                    count, seconds = count + failed, seconds + max(0.0, end - event["time"])
                    end, failed = event.get("last_seen") or 0.0, True
                    if count == _FAILURES_REMEMBERED:
                        break
                else:
                    end = max(end, event["time"])
                    ending = event.get("kind") or event["event"]
                    failed = failed and ending not in ("finished", "stopped", "halted", "bug", "usage")
        return cls(count, seconds, now)

    def best_interval(self, cost: float, now: float) -> float:
        """Returns the interval of Young and Daly, at which saves and lost work together take the least time."""
        return math.sqrt(2 * cost * (self.seconds + now - self.since) / self.count) if self.count else math.inf


def retry_delay(failures: int) -> float:
    return min(_LONGEST_RETRY, 2.0 ** min(failures, 10))


@dataclass(frozen=True)
class SavePolicy:
    """Saves every so many steps, every so many seconds, or with neither as often as pays."""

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

    def keeps_up(self, last: LastSave, script_saved_at: float, *, lived: float, stalled: float) -> bool:
        """Tells whether the script has saved, and training can afford to stand still until a checkpoint is written too.

        Args:
            last: The last snapshot.
            script_saved_at: When the script last saved.
            lived: For how long this attempt has run.
            stalled: For how much of that time it has stood still for checkpoints.
        """
        is_behind = script_saved_at > last.at and not (self.steps or self.seconds or last.failures)
        return is_behind and stalled + last.write < _SPARE_AT_FIRST + _SHARE_OF_TIME * lived

    def due(
        self,
        step: int,
        now: float,
        last: LastSave,
        *,
        writing: bool,
        failures: FailureRate | None = None,
        script_saved_at: float = -math.inf,
    ) -> bool:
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
        if self.seconds is not None:
            return now - last.at >= self.seconds
        if script_saved_at > last.at and now - last.at >= _SHORTEST:
            return True  # a restart must not lose more than the script alone would
        # The last term keeps the disk idle most of the time, for the loader's sake.
        automatic = max(_SHORTEST, last.stall / _SHARE_OF_TIME, 5 * last.write)
        if failures is not None:
            automatic = min(automatic, max(_SHORTEST_WHEN_FAILING, failures.best_interval(last.stall, now), last.write))
        if 0 <= last.at - script_saved_at < automatic:
            automatic *= 2  # the script's next save may be near, and will call for a checkpoint in any case
        return now - last.at >= automatic
