"""`Verdicts`: how all ranks learn whether a pass was sound, with no vote where the gradients can tell them."""

from __future__ import annotations

import math

import torch

from onward.distributed import step_sync
from onward.distributed.ranks import Ranks
from onward.distributed.step_sync import PassFlags
from onward.guard import gradients
from onward.guard.forward_backward import ForwardBackward, PassResult, RanksOutOfStep
from onward.guard.health_monitor import HealthMonitor
from onward.guard.micro_batch import Chunk
from onward.guard.recovery import StepContext
from onward.guard.verification import Verification
from onward.policy import Policy
from onward.rundir.quarantine import Quarantine
from onward.rundir.rollback_log import NO_LIMIT
from onward.state import sharding


class Verdicts:
    """Makes the guard's passes on all ranks together. The arguments are the `Guard`'s."""

    def __init__(
        self, policy: Policy, ranks: Ranks, quarantine: Quarantine, verification: Verification, health: HealthMonitor
    ) -> None:
        self._comm, self._parallel = ranks
        self._quarantine, self._verification, self._health = quarantine, verification, health
        self._acts_on_spikes = policy.spikes in ("skip", "rollback")
        self.must_vote = False
        """Whether the ranks must vote on this step's passes, even if the gradients could carry the verdict."""
        self._reducing: set[tuple[int, str]] = set()
        """The calls, each with its optimizer, that have been seen to give all ranks the same gradient norm."""

    def of_pass(self, ctx: StepContext, chunks: list[Chunk], *, first: bool) -> tuple[PassResult, PassFlags]:
        """Makes a pass, and returns the ranks' verdict. If the gradients carry that, only a failure is voted on."""
        passes, parallel = ctx.passes, self._parallel
        if self._comm.world == 1:
            result = passes.run(chunks)
            return result, self._flags_of(ctx, result, shared=False)
        kind, several = (ctx.call, passes.executor.optimizer.name), not ctx.own_batch
        replicated = several and self._shares_gradients(passes)
        sharded = several and self._shares_norm(passes.parameters)
        usual = first and kind in self._reducing
        # A rank that does not wait for its device cannot read a verdict in the gradients.
        votes = self.must_vote or self._acts_on_spikes or parallel.finds_unused or self._health.late.is_possible
        unvoted = usual and (replicated or sharded) and not votes
        passes.uneven = ctx.grouped or ctx.limit != NO_LIMIT or self._quarantine.has_entries_at(ctx.step)
        passes.through_gradients, passes.unvoted = usual and replicated, unvoted
        result = passes.run(chunks)
        passes.through_gradients, passes.unvoted, fault = False, False, result.fault
        # Under FSDP2 only a vote can tell all ranks that one has no part in the norm.
        shared = (replicated and parallel.has_reduced) or (sharded and (unvoted or passes.own_shard() is not None))
        own = self._flags_of(ctx, result, shared=shared)
        if unvoted and shared and math.isfinite(result.norm):
            if fault is not None:  # it came too late for the gradients, and the others are making the update
                raise RanksOutOfStep(fault)
            return result, own
        flags = step_sync.after_backward(self._comm, own)
        if not flags.failed:
            (self._reducing.discard if flags.unshared else self._reducing.add)(kind)
        return result, flags if self._acts_on_spikes else flags._replace(spike=own.spike)

    def _flags_of(self, ctx: StepContext, result: PassResult, *, shared: bool) -> PassFlags:
        if (fault := result.fault) is not None:
            return PassFlags(True, not fault.in_gradient, False, False, not shared)
        differs = ctx.call == 0 and self._verification.note_pass(result.loss, result.norm)
        return PassFlags(False, False, self._health.is_spike(ctx.call, result.loss), differs, not shared)

    def _shares_gradients(self, passes: ForwardBackward) -> bool:
        # A failure gives even unused parameters a gradient, which must not stay behind as zeros.
        return self._parallel.shares_gradients(passes.parameters) and (
            not self._parallel.finds_unused or gradients.are_cleared_to_none(passes.executor.optimizer.stepped)
        )

    def _shares_norm(self, parameters: list[torch.Tensor]) -> bool:
        return (
            self._parallel.sharded
            and not self._parallel.replicated_modules
            and all(sharding.is_spread_over(one, self._comm.world) for one in parameters if one.requires_grad)
        )
