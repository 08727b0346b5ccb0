"""Checking a step on a device without waiting for it. A fault then costs a replay, in which each step is waited for."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from onward.distributed.comm import Communicator
from onward.policy import Policy
from onward.rundir.records import Records
from onward.rundir.rollback_log import Divergence, Rollback, streak
from onward.state import devices

_WHAT = "a loss, a gradient or a buffer was not finite"


class Readback:
    """Numbers on their way from a device."""

    def __init__(self, values: torch.Tensor) -> None:
        self._values = values.detach().float().to("cpu", non_blocking=True)
        self.on_read: Callable[[Any], None] | None = None
        self._copied = None if values.is_cpu else torch.Event(values.device)
        if self._copied is not None:
            self._copied.record(torch.accelerator.current_stream(values.device))

    def read(self) -> Any:
        if self._copied is not None:
            self._copied.synchronize()
        values, on_read, self.on_read = self._values.tolist(), self.on_read, None
        if on_read is not None:
            on_read(values)
        return values


class LateChecks:
    """Holds the numbers that should be finite until the device has gone on to later work.

    Args:
        on_loss: Is given the step, the call, the loss and the norm of each sound pass, in order.
        on_divergence: Is called, on all ranks, when the run has to roll back.
    """

    def __init__(
        self, policy: Policy, comm: Communicator, records: Records, on_loss: Callable[[int, int, float, float], Any],
        on_divergence: Callable[[Divergence], None],
    ) -> None:  # fmt: skip
        self._policy, self._comm, self._records = policy, comm, records
        self._on_loss, self._on_divergence = on_loss, on_divergence
        self._waiting: deque[tuple[int, int | None, Readback, bool]] = deque()
        self._step, self._bad_step = 0, math.inf
        self.loss = math.nan
        """The latest that has been read."""
        self.is_possible = bool(devices.holding_the_model())
        """Whether any step may be checked late. It is the same on all ranks."""
        self.allowed = False
        """Whether the present one may."""
        self.failed_overflow: Callable[[], float] = lambda: math.inf
        """Returns the step of a scaler's overflow that proves to be a fault. All ranks call it together."""

    def begin_step(self, step: int, *, wanted: bool) -> None:
        """After any fault the steps are waited for, for a while, so that many faults do not cost many replays."""
        policy, quarantine = self._policy, self._records.quarantine
        self._step, self.allowed = step, wanted and not (
            policy.strict or policy.audit or not policy.rollbacks or policy.spikes in ("skip", "rollback")
            or streak(self._records.rollback_log.rollbacks, step, policy) or quarantine.has_entries_at(step)
            or any(step - one.step < policy.calm_steps for one in quarantine.entries)
        )  # fmt: skip
        if self._waiting and not self.allowed:
            self.read()

    def add(self, values: Readback, call: int | None = None, *, scaled: bool = False) -> None:
        """Takes numbers of the present step. With a `call`, they begin with its loss and any norm.

        If they are `scaled`, the norm is for `failed_overflow` to judge.
        """
        self._waiting.append((self._step, call, values, scaled))

    def read(self, before: float = math.inf) -> bool:
        """Reads this rank's numbers of the steps before that one. Returns whether any so far was not finite."""
        while self._waiting and self._waiting[0][0] < before:
            step, call, waiting, scaled = self._waiting.popleft()
            values = waiting.read()
            if not all(map(math.isfinite, values[::2] if scaled else values)):
                self._bad_step = min(self._bad_step, step)
            elif call is not None and self._bad_step == math.inf:
                self.loss, norm = [*values, math.nan][:2]
                if not (skipped := scaled and not math.isfinite(norm)):
                    self._on_loss(step, call, self.loss, norm)
                if not call:
                    self._records.step_log.note_late(step, None if skipped else (self.loss, norm))
        return self._bad_step < math.inf

    def settle(self) -> bool:
        """Judges all steps so far, on all ranks together. Returns False for a divergence."""
        self._bad_step = min(self.failed_overflow(), self._bad_step)
        if not self._comm.any(self.read()):
            return True
        step, self._bad_step = min(self._comm.all_gather(self._bad_step)), math.inf
        self._on_divergence(Divergence(int(step), None, _WHAT))
        return False

    def explains(self, error: BaseException) -> bool:
        """Tells whether an error may come of an unchecked step. If so, the next attempt checks that step at once."""
        if not self.read():
            return False
        self._records.rollback_log.roll_back(Rollback(step := int(self._bad_step), None), alone=True)
        error.add_note(f"In step {step:,}, {_WHAT}. When the run resumes, that step is examined first.")
        return True
