"""`Policy(audit=...)`: computing a step twice now and then, to catch a machine that computes wrongly."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from onward.distributed.comm import Communicator
from onward.errors import Halt
from onward.guard.integrity import machine_of
from onward.policy import Policy
from onward.rundir.journal import Journal
from onward.state import devices
from onward.utils import units

_MOST_PASSES = 4
_MOST_FAULTS = 3
_BEYOND_ROUNDING = 1e-2
_PROOF_OF_DETERMINISM = 3
"""After so many audits that matched, passes that differ widely are not put down to the kernels."""


class Outcome(NamedTuple):
    """What one pass gave on one rank."""

    digest: str
    loss: float
    norm: float


class Audits:
    """Chooses the steps to audit, and judges their passes. All ranks call it alike."""

    def __init__(self, policy: Policy, comm: Communicator, journal: Journal) -> None:
        self._policy, self._comm, self._journal = policy, comm, journal
        self._share = policy.audit
        self._due: int | None = None
        self._matched = 0
        self._began, self._steps, self._spent = 0.0, 0, 0.0
        self._passes: list[list[Outcome]] = []
        self._faults: deque[int] = deque()

    def begin_step(self, step: int) -> None:
        """Plans the next audit after each, so that their time so far stays within the share."""
        if not self._share:
            return
        if self._due is None:
            self._due, self._began = step + 1, time.perf_counter()
        elif step > self._due:
            plain = (time.perf_counter() - self._began - self._spent) / self._steps
            audits = max(1, self._matched + len(self._faults))
            owed = (self._spent + self._spent / audits) / (self._share * plain) - self._steps
            self._due = step + self._comm.all_reduce_max([0 if self._share >= 1 else max(1, math.ceil(owed))])[0]
        self._steps += 1
        self._passes = []

    def is_due(self, step: int) -> bool:
        return self._share >= 1 or (bool(self._share) and step == self._due)

    @contextmanager
    def timed(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self._spent += time.perf_counter() - began

    def forget_passes(self) -> None:
        self._passes = []

    def confirms(self, step: int, own: Outcome) -> bool:
        """Takes a pass. Returns whether it may be applied, which it may once an earlier one has given the same bits."""
        now, earlier = self._comm.all_gather(own), self._passes
        same = [one for one in earlier if [part.digest for part in one] == [part.digest for part in now]]
        if not same and len(earlier) + 1 < _MOST_PASSES:
            earlier.append(now)
            return False
        self._passes, wrong = [], [one for one in earlier if one not in same]
        if not wrong:
            self._matched += 1
            return True
        far = any(
            not math.isclose(a, b, rel_tol=_BEYOND_ROUNDING)
            for one in wrong
            for ours, theirs in zip(one, now, strict=True)
            for a, b in zip(ours[1:], theirs[1:], strict=True)
        )
        if devices.are_strictly_deterministic() or (far and (same or self._matched >= _PROOF_OF_DETERMINISM)):
            self._report(step, now, wrong, settled=bool(same))
        elif not same:
            self._share, message = (
                0,
                (
                    f"Step {step:,} gave other bits each time that it was computed, so the kernels are not "
                    f"deterministic, "
                    "or the loss depends on something that is not tracked. Audits cannot judge that, and are off. Use "
                    "`onward run --deterministic`."
                ),
            )
            self._journal.record("warning", message, step=step)
        return True

    def _report(self, step: int, right: list[Outcome], wrong: list[list[Outcome]], *, settled: bool) -> None:
        machines = self._comm.all_gather(machine_of(self._comm))
        # The ranks share their gradients, so only a loss shows which of them it was.
        known = [
            one for rank, one in enumerate(machines) if any(other[rank].loss != right[rank].loss for other in wrong)
        ]
        where = (
            units.some(known or machines, 3)
            if len(known or machines) == 1
            else f"one of {units.some(known or machines, 3)}"
        )
        self._faults.append(step)
        while step - self._faults[0] > self._policy.calm_steps * max(1, 1 / self._share):
            self._faults.popleft()
        if not settled or len(self._faults) >= _MOST_FAULTS or self._policy.strict:
            what = (
                f"{units.count(len(self._faults), 'audited step')} came out wrong"
                if settled
                else f"{_MOST_PASSES} passes of one step all differ"
            )
            doubt = "" if settled else " A loss that depends on the clock or on another process does this too."
            raise Halt(
                f"Halted at step {step:,}: {what} on {where}. No wrong result was applied in an audited step, but the "
                f"other steps were not checked. Test that hardware, or move the run to another machine.{doubt}"
            )
        message = (
            f"Step {step:,} was computed twice with different results, which is a fault of {where}. Another pass "
            f"confirmed one of them, and that was applied. That is {len(self._faults)} of the {_MOST_FAULTS} at which "
            f"the run halts."
        )
        self._journal.record("corruption", message, step=step, machine=where)
