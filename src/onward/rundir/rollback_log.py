"""Rollbacks and out-of-memory splits, recorded by step so that a replay repeats them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onward.policy import Policy
from onward.rundir.decision_log import DecisionLog

_SAME_TROUBLE = 50
_WATCH_AFTER = 200


@dataclass(frozen=True)
class ChunkLimit:
    """How much of a batch fits into memory at once."""

    samples: int | None = None
    halvings: int = 0
    """How many times the user's `split` is applied."""


NO_LIMIT = ChunkLimit()


@dataclass(frozen=True)
class Divergence:
    """A reason to roll back."""

    step: int
    """The last step that is known to be part of it."""
    onset: int | None
    """The first, or None if the weights went bad at some time since they were last checked."""
    what: str
    refused: bool = False
    """Whether it is an update by hand that was not made, since its gradient was not finite."""
    suspects_own_batch: bool = False
    advice: str = "Lower the learning rate or clip the gradients, then run again."
    """What to do if rolling back does not help."""
    is_one_step: bool = False
    """Whether it is a step that may pass on a second try, in a loop that can only try again from a checkpoint."""


@dataclass(frozen=True)
class Rollback:
    """A decision to go back, and which steps to leave out on the way forward."""

    step: int
    first_skipped: int | None
    """The steps from here through `step` are stepped over. None for a replay that only looks for the bad step."""


def streak(history: Sequence[Rollback], step: int, policy: Policy) -> list[Rollback]:
    """Returns the rollbacks that lead up to `step` with no calm spell between them."""
    found: list[Rollback] = []
    for rollback in reversed(history):
        if step - rollback.step >= policy.calm_steps:
            break
        found.append(rollback)
        step = rollback.step
    return found[::-1]


def plan(history: Sequence[Rollback], divergence: Divergence, policy: Policy) -> Rollback | None:
    """Decides on a rollback, whichever checkpoints exist, or returns None if the budget is spent."""
    recent = streak(history, divergence.step, policy)
    skipping = [rollback for rollback in recent if rollback.first_skipped is not None]
    replays = policy.rollbacks + policy.transients * divergence.is_one_step
    if policy.strict or len(skipping) >= policy.rollbacks or len(recent) - len(skipping) > replays:
        return None
    first = divergence.onset
    last = skipping[-1] if skipping else None
    if first is not None and last and last.first_skipped is not None and first - last.step <= _SAME_TROUBLE:
        # Stepping over those batches was not enough, so the trouble began earlier.
        first = max(0, min(first, last.first_skipped) - max(10, 2 * (last.step - last.first_skipped)))
    return Rollback(divergence.step, first)


class RollbackLog:
    """The rollbacks, splits and retries in course.jsonl, and what they mean for each step."""

    def __init__(self, decision_log: DecisionLog) -> None:
        self.decision_log = decision_log
        self.rollbacks: list[Rollback] = []
        self._limits: list[tuple[int, ChunkLimit]] = []
        self.skips: list[tuple[int, int]] = []
        """The steps that the user has asked to skip: the first, and the one after the last."""
        self.rewound_to: int | None = None
        """The step that the last rewind or fork goes on from."""
        self.retried_at = -1
        """The last step at which samples that did not load were tried again. A replay does not repeat the try."""
        self._reread()

    def adopt(self, records: Sequence[Any]) -> None:
        """Adds those of a checkpoint's lines that the file lacks."""
        self.decision_log.adopt(records)
        self._reread()

    def _reread(self) -> None:
        self.rollbacks, self._limits, self.skips = [], [], []
        # A line whose sync failed is in the file twice.
        for record in {repr(record): record for record in self.decision_log.records}.values():
            if not isinstance(step := record.get("step"), int):
                continue
            if record.get("kind") == "rollback":
                self.rollbacks.append(Rollback(step, record.get("first_skipped")))
            elif record.get("kind") == "split":
                self._limits.append((step, ChunkLimit(record.get("samples"), record.get("halvings", 0))))
            elif record.get("kind") == "rewind":
                self.rewound_to = step
                self.skips += [(first, end) for first, end in record.get("skip", ())]
            elif record.get("kind") == "retry":
                self.retried_at = max(self.retried_at, step)
            elif record.get("kind") == "withdrawn":
                self.rollbacks = [rollback for rollback in self.rollbacks if rollback.step < step]

    def _add(self, kind: str, step: int, *, force_write: bool = False, **facts: Any) -> None:
        record = {"kind": kind, "step": step, **facts, "number": len(self.decision_log.records)}
        self.decision_log.add(record, force_write=force_write)
        self._reread()

    def roll_back(self, rollback: Rollback, *, alone: bool = False) -> None:
        self._add("rollback", rollback.step, first_skipped=rollback.first_skipped, force_write=alone)

    def pad(self, step: int) -> None:
        self._add("pad", step, force_write=True)

    def pads(self, step: int) -> bool:
        """Tells whether a batch that lacks a sample is filled up with repeats."""
        return any(one.get("kind") == "pad" and one["step"] <= step for one in self.decision_log.records)

    def withdraw_from(self, step: int) -> None:
        """Lifts the rollbacks from `step` on, since after a halt the user deserves a fresh try."""
        self._add("withdrawn", step)

    def split(self, step: int, limit: ChunkLimit, *, alone: bool = False) -> None:
        self._add("split", step, samples=limit.samples, halvings=limit.halvings, force_write=alone)

    def note_cut(self, step: int, serial: int) -> None:
        """Records that the checkpoints after that one have been discarded, so that a mirror drops them too."""
        self._add("cut", step, serial=serial)

    def note_rewind(self, step: int, kept: tuple[int, int], skip: list[tuple[int, int]]) -> None:
        self._add("rewind", step, kept=list(kept), skip=list(map(list, skip)))

    def note_retry(self, step: int) -> None:
        self.retried_at = step
        self.decision_log.add({"kind": "retry", "step": step, "number": len(self.decision_log.records)})

    def limit_at(self, step: int) -> ChunkLimit:
        in_force = [limit for since, limit in self._limits if since <= step]
        if not in_force:
            return NO_LIMIT
        sizes = [limit.samples for limit in in_force if limit.samples]
        return ChunkLimit(min(sizes, default=None), max(limit.halvings for limit in in_force))

    def steps_over(self, step: int) -> bool:
        if not (self.skips or self.rollbacks):
            return False
        if any(first <= step < end for first, end in self.skips):
            return True
        return any(one.first_skipped is not None and one.first_skipped <= step <= one.step for one in self.rollbacks)

    def watches(self, step: int) -> bool:
        """Tells whether the weights are checked after every step, to find the one that spoils them."""
        return any(one.first_skipped is None and step <= one.step + _WATCH_AFTER for one in self.rollbacks)
