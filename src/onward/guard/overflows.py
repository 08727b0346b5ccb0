"""Telling a `GradScaler`'s ordinary overflow, which goes away at a low scale, from a fault."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from onward.distributed.comm import Communicator
from onward.guard.forward_backward import PassResult
from onward.guard.late import Readback
from onward.guard.recovery import StepContext
from onward.policy import Policy
from onward.state.tracked import Tracked


class Overflows:
    """The scaler skips the update either way. So on a device a pass can be kept, and examined after the next one.

    It is then made again from the state that it began with, and must give the same loss. If it does not, or if it
    fails at the low scale too, the run goes back and checks that step at once.

    Args:
        report_lost: Is given the names of what a second pass has changed for good.
    """

    def __init__(
        self, policy: Policy, tracked: Tracked, comm: Communicator,
        report_lost: Callable[[StepContext, list[str]], None],
    ) -> None:  # fmt: skip
        self._policy, self._tracked, self._comm, self._report_lost = policy, tracked, comm, report_lost
        self._kept: tuple[StepContext, Readback | None] | None = None
        self._passes_repeat = True

    def _again_at_low_scale(self, ctx: StepContext) -> PassResult | None:
        """Returns None if it fails on any rank. A plain loop makes no such pass, so all that it does is put back."""
        passes, scaler = ctx.passes, ctx.passes.executor.scaler
        if scaler is None or scaler.get_scale() <= self._policy.min_scale:
            return None
        present = passes.from_here()
        present.copies.begin_audit()
        passes.undo()
        failed = self._comm.any((result := passes.run(ctx.chunks(), low_scale=True)).fault is not None)
        present.copies.end_audit()
        present.undo()
        self._report_lost(ctx, [*passes.copies.lost, *present.copies.changed] if failed else present.copies.lost)
        return None if failed else result

    def ends_step(self, ctx: StepContext) -> bool:
        """Tells whether the gradients that have just failed had an ordinary overflow, and then acts as the scaler."""
        if is_ordinary := self._again_at_low_scale(ctx) is not None:
            ctx.passes.end_in_overflow()
        return is_ordinary

    def can_judge_late(self, ctx: StepContext) -> bool:
        """A second pass adds to every gradient, so none may be another optimizer's that the script steps itself."""
        others = (one for one in self._tracked.optimizers if one is not ctx.passes.executor.optimizer)
        return self._passes_repeat and all(one.keeps_gradients is False for one in others)

    def keep(self, ctx: StepContext, late: Readback | None) -> None:
        """Holds on to a pass that has been accepted. A rank that has waited for it may have to help the others."""
        if late is not None or self._comm.world > 1:
            ctx.passes.copies = ctx.passes.copies.hand_over()
            self._kept = ctx, late

    def has_come(self) -> bool:
        """Tells whether the kept pass has overflowed on any rank, and else lets it go."""
        if self._kept is not None:
            late = self._kept[1]
            if not self._comm.any(late is not None and not math.isfinite(late.read()[1])):
                self._kept = None
        return self._kept is not None

    def failed_step(self) -> float:
        """Examines any overflow of the kept pass. Returns its step if it was not an ordinary one, or else infinity."""
        if not self.has_come():
            return math.inf
        assert self._kept is not None
        (ctx, late), self._kept = self._kept, None
        with torch.inference_mode(False), torch.enable_grad():
            again = self._again_at_low_scale(ctx)
        ctx.passes.note_skipped()
        first = late.read()[0] if late is not None else math.nan
        if self._comm.any(again is not None and math.isfinite(first) and again.loss != first):
            self._passes_repeat = False  # or else each overflow would cost a replay
        return ctx.step if again is None or not self._passes_repeat else math.inf
