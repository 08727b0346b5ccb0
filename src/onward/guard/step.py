"""`Guard`: the one place that decides whether an update is applied."""

from __future__ import annotations

import functools
import math
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from onward.channel.heartbeat import Activity
from onward.channel.process import Process
from onward.data.cursor import DataCursor, LoadedBatch
from onward.distributed.ranks import Ranks
from onward.distributed.step_sync import PassFlags
from onward.distributed.stragglers import IN_A_STEP
from onward.errors import UsageError
from onward.guard import gradients, nan_trace, spikes
from onward.guard.audit import Audits, Outcome
from onward.guard.batch_undo import BatchUndo
from onward.guard.executor import StepExecutor
from onward.guard.faults import ON_ANOTHER_RANK
from onward.guard.forward_backward import ForwardBackward, PassResult, RanksOutOfStep
from onward.guard.health_monitor import HealthMonitor
from onward.guard.late import Readback
from onward.guard.micro_batch import Chunk, MicroBatch, Split, aux_by_micro_batch
from onward.guard.overflows import Overflows
from onward.guard.recovery import Recovery, StepContext
from onward.guard.reproduction import Replay
from onward.guard.undo import Undo
from onward.guard.verdicts import Verdicts
from onward.guard.verification import Verification
from onward.policy import Policy
from onward.rundir.quarantine import SampleId
from onward.rundir.records import Records
from onward.rundir.rollback_log import NO_LIMIT
from onward.state import devices
from onward.state.handlers.groups import parameters_in
from onward.state.handlers.optimizer import OptimizerHandler
from onward.state.tracked import Tracked
from onward.utils import digests, units


class Step(NamedTuple):
    """What `run.step` did.

    Attributes:
        loss: The batch's loss. It may be NaN if the step was not applied.
        aux: What `loss_fn` returned beside the loss. It may be None if the step was not applied.
        grad_norm: The norm of the gradients before clipping.
        applied: Whether the weights were updated.
    """

    loss: float
    aux: Any
    grad_norm: float
    applied: bool


NOT_APPLIED = Step(math.nan, None, math.nan, False)


class Guard:
    """Runs each update until it passes its checks on all ranks, and hands a failure to `Recovery`.

    Args:
        health: What judges losses and weights over time.
        replay: The step to run without the guard, under `ONWARD_REPLAY`.
        compiled: Whether the script uses torch.compile.
    """

    only_observes = False
    """Whether the script's passes and updates are left as they are, with no check in them."""
    expects_calls = False
    """Whether every update goes through `step`, even one whose optimizer is entered first."""

    def __init__(
        self, policy: Policy, tracked: Tracked, ranks: Ranks, records: Records, process: Process,
        verification: Verification, health: HealthMonitor, replay: Replay | None, *, compiled: bool,
    ) -> None:  # fmt: skip
        self._policy, self._tracked, self._ranks, self._records = policy, tracked, ranks, records
        self._process, self._verification = process, verification
        self._health, self._undo = health, Undo(tracked)
        self._recovery = Recovery(policy, tracked, ranks, records, process, health, replay, compiled=compiled)
        self._audits = Audits(policy, ranks.comm, records.journal)
        self._overflows = Overflows(policy, tracked, ranks.comm, self._report_lost)
        health.late.failed_overflow = self._overflows.failed_step
        self._audits_first_try = False
        self._audited: set[int] = set()
        """The calls of `run.step` in the body whose effect on the model has been audited."""
        self._changes_batches = False
        """Whether a pass has been seen to change its batch in place, so that each batch is copied."""
        self._ordered: dict[str, tuple[list[int], list[torch.Tensor]]] = {}
        self._loaded_batches: list[LoadedBatch] = []
        self._position, self.grouped = (0, 0, 0), False
        self.calls = 0
        """How many times `step` has been called since `begin`."""
        self.latest: Step | None = None
        self.late: Readback | None = None
        """The numbers of the latest call, if they have not been waited for."""
        self.applied = False
        """Whether any call since `begin` was applied."""
        self.verdicts = Verdicts(policy, ranks, records.quarantine, verification, health)
        self._with_cudnn_dropout = devices.with_cudnn_dropout(one.target for one in tracked.modules)

    @property
    def loses_dropout(self) -> bool:
        """Whether cuDNN draws masks that no resume can draw again. Seeding it in each step costs a wait."""
        return bool(self._with_cudnn_dropout) and not devices.are_deterministic()

    def begin(self, position: tuple[int, int, int], loaded_batches: list[LoadedBatch], *, grouped: bool) -> None:
        """Notes the step, epoch and batch number, and the batches that the loop's body is about to get."""
        self._position, self._loaded_batches, self.grouped, self.calls = position, loaded_batches, grouped, 0
        self._audits.begin_step(position[0])
        self.applied = False
        for optimizer in self._tracked.optimizers:
            optimizer.spent = False
        for device in () if self.loses_dropout else self._with_cudnn_dropout:
            torch.cuda.set_rng_state(torch.cuda.get_rng_state(device), device)  # cuDNN then seeds itself from it

    def whole_batch(self) -> list[tuple[DataCursor, SampleId]]:
        """Returns the last step's first batch, with its cursor."""
        return [(loaded.cursor, loaded.label()) for loaded in self._loaded_batches[:1]]

    def last_samples(self) -> dict[str, Any]:
        """Describes a spike in a step that was made by hand."""
        batches = [MicroBatch(number, one.batch, one, None) for number, one in enumerate(self._loaded_batches)]
        return {"samples": spikes.samples_of(batches, self._position[0], None)}

    def nan_inputs(self, step: int) -> list[tuple[DataCursor, SampleId]]:
        """Returns the few samples that hold a NaN, if that step was the last one and was made by hand."""
        found = []
        for loaded in self._loaded_batches if step == self._position[0] and not self.calls else ():
            if nan_trace.in_input(loaded.batch):
                samples = loaded.samples() or []
                labels = [loaded.sample_id(slot) for slot, sample in enumerate(samples) if nan_trace.in_input(sample)]
                # If most have one, it is how this data marks a missing value.
                labels = labels if 0 < len(labels) <= max(1, len(samples) // 2) else [loaded.label()]
                found += [(loaded.cursor, label) for label in labels if label.key]
        return found

    def _parameters(self, optimizer: OptimizerHandler) -> list[torch.Tensor]:
        """Returns them in the model's order, as a plain loop has them, since the order decides the norm's last bits."""
        held = parameters_in(optimizer.target)
        if self._ordered.get(optimizer.name, (None,))[0] != (key := [self._undo.generation, *map(id, held)]):
            places = {id(p): place for place, p in enumerate(self._tracked.parameters().values())}
            self._ordered[optimizer.name] = key, sorted(held, key=lambda p: places.get(id(p), len(places)))
        return self._ordered[optimizer.name][1]

    def _micro_batches(self, batch: Any, split: Split | None) -> tuple[list[MicroBatch], bool]:
        loaded_batches = self._loaded_batches
        for loaded in loaded_batches:
            if loaded.batch is batch:
                return [MicroBatch(0, batch, loaded, split)], False
        if self.grouped and isinstance(batch, list) and len(batch) == len(loaded_batches):
            return [MicroBatch(n, one, loaded_batches[n], split) for n, one in enumerate(batch)], True
        return [MicroBatch(0, batch, None if self.grouped else loaded_batches[0], split)], False

    def _passes_of(self, kind: type[ForwardBackward], executor: StepExecutor) -> ForwardBackward:
        parameters = self._parameters(executor.optimizer)
        return kind(self._policy, self._tracked, self._ranks, self._process.heartbeat, executor, self._undo, parameters)

    def _step_context(self, executor: Any, batch: Any, split: Split | None, call: int) -> StepContext:
        passes = self._passes_of(ForwardBackward, executor)
        limit = self._records.rollback_log.limit_at(self._position[0])
        return StepContext(passes, *self._micro_batches(batch, split), *self._position, call, limit)

    def step(self, executor: StepExecutor, batch: Any, split: Split | None) -> Step:
        """Makes one checked update from `batch`, which `split` can cut into smaller ones."""
        if devices.is_capturing():
            raise UsageError("A CUDA graph cannot capture the checks of run.step. Capture a step that is made by hand.")
        optimizer, step = executor.optimizer, self._position[0]
        call, self.calls = self.calls, self.calls + 1
        if self._undo.refresh():
            self._tracked.excuse_new_buffers()
        ctx = self._step_context(executor, batch, split, call)
        ctx.passes.checks_late, self.late = self._health.late.allowed and self._can_check_late(ctx), None
        optimizer.spent, self._tracked.by_hand = True, False
        if optimizer.keeps_gradients is not False and gradients.are_cleared_to_none(optimizer.target):
            optimizer.keeps_gradients = False
        self._process.heartbeat.beat(Activity.STEPPING)
        comm, place = self._ranks.comm, self._ranks.comm.place
        if comm.world > 1:
            comm.place = f"{IN_A_STEP} in step {step:,}" + (f", call {call + 1}" if call else "")
        try:
            if first := (kind := 0 if ctx.own_batch else call) not in self._audited:
                self._audited.add(kind)
                self._undo.begin_audit()
            self._audits_first_try = first
            undo = ctx.passes.batch_undo = BatchUndo(batch, copies=first or self._changes_batches)
            self.latest = self._try_until_settled(ctx) if self._recovery.prepare(ctx) else NOT_APPLIED
            self._changes_batches = self._changes_batches or undo.arrays_changed()
            if undo.lost:
                reason = f"step {step:,} was run again on a batch that its first try had changed in place"
                self._records.journal.inexact(reason, step, own=True)
        except RanksOutOfStep as error:
            self._recovery.record_before_exit(ctx, error.fault)
            raise
        finally:
            comm.place = place
        self._process.heartbeat.beat(Activity.BODY)
        self.applied |= self.latest.applied
        return self.latest

    def _can_check_late(self, ctx: StepContext) -> bool:
        if ctx.passes.executor.waits or ctx.limit is not NO_LIMIT:
            return False
        if ctx.passes.executor.scaler is None:
            return True
        # A fused optimizer whose first update is skipped may be left with a state that was never written.
        has_updated = ctx.call in self._recovery.last_healthy
        return has_updated and not self._changes_batches and self._overflows.can_judge_late(ctx)

    def _try_until_settled(self, ctx: StepContext) -> Step:
        passes, comm, verification = ctx.passes, self._ranks.comm, self._verification
        # The first pass of a replayed step that is run twice, to see whether its kernels repeat.
        twice: Outcome | None = None
        # A framework's last micro-batch is repeated together with the earlier ones.
        audited, repeating = self._is_audited(ctx.step) and passes.executor.last, False
        made_way = False  # whether this pass was undone, so that an earlier overflow could be examined
        while True:
            chunks = ctx.chunks()
            if self._records.quarantine.has_entries_at(ctx.step) and comm.any(not chunks):
                return NOT_APPLIED
            again = repeating or made_way or ctx.first_fault is not None
            first = twice is None and not again
            if again:
                with self._audits.timed() if repeating else nullcontext():
                    result, flags = self._pass_again(ctx, chunks)
            else:
                result, flags = self.verdicts.of_pass(ctx, chunks, first=first)
            fault = result.fault
            if (again and self._goes_back(ctx)) or (audited and not self._weights_rested(ctx)):
                self._discard(passes)
                return NOT_APPLIED
            if passes.executor.scaler is not None and self._overflows.has_come():
                del result
                self._discard(passes)
                if not (made_way := self._health.late.settle()):
                    return NOT_APPLIED
            elif flags.failed:
                self._audits.forget_passes()
                if not flags.failed_forward and self._overflows.ends_step(ctx):
                    result.loss = result.loss if result.late is None else result.late.read()[0]
                    return Step(result.loss, self._aux(ctx, chunks, result), result.norm, False)
                del result
                self._discard(passes)
                if not self._recovery.recover(ctx, fault or ON_ANOTHER_RANK):
                    return NOT_APPLIED
            elif audited and not self._confirmed(ctx, result):
                repeating = True
            elif flags.differs and twice is None:
                twice, audited = _outcome(passes, result), False
                self._discard(passes)
            else:
                if ctx.call == 0 and (verification.is_compared or not first):
                    verification.judge_pass(twice and (twice, _outcome(passes, result)))
                if ctx.first_fault is not None:
                    self._recovery.passed(ctx, ctx.first_fault)
                return self._apply(ctx, chunks, result, spike=bool(flags.spike))

    def _confirmed(self, ctx: StepContext, result: PassResult) -> bool:
        """Tells whether an audited pass may be applied, and else undoes it."""
        with self._audits.timed():
            if not (confirmed := self._audits.confirms(ctx.step, _outcome(ctx.passes, result))):
                self._discard(ctx.passes)
        return confirmed

    def _is_audited(self, step: int) -> bool:
        return self._audits.is_due(step) or step == self._health.integrity.replays(by_replicas=False)

    def note_update(self, optimizer: OptimizerHandler) -> None:
        """Digests the weights if the next step is audited, to see whether they stay as they are until its update."""
        if self._is_audited(self._position[0] + 1):
            with self._audits.timed():
                self._health.integrity.note_update(optimizer, self._position[0])

    def _weights_rested(self, ctx: StepContext) -> bool:
        with self._audits.timed():  # an epoch's tail may well change them
            return not ctx.batch or self._health.integrity.rested(ctx.passes.executor.optimizer, ctx.step)

    def _examine_spike(self, ctx: StepContext) -> dict[str, Any]:
        self._recovery.leave_reproduction(ctx, spike=True)
        # Several ranks would all have to take part, and a framework's code cannot be run without its backward pass.
        worst, mean = None, self._health.loss_stats[ctx.call].mean
        if self._ranks.comm.world == 1 and not ctx.own_batch:
            worst = spikes.worst_sample(ctx.passes, ctx.micro_batches, mean, functools.partial(self._report_lost, ctx))
        return {
            "samples": spikes.samples_of(ctx.micro_batches, ctx.step, worst),
            "reproduction": ctx.reproduction and str(ctx.reproduction),
        }

    def _apply(self, ctx: StepContext, chunks: list[Chunk], result: PassResult, *, spike: bool) -> Step:
        examine = functools.partial(self._examine_spike, ctx)
        if result.late is not None:
            self._health.late.add(result.late, ctx.call, scaled=ctx.passes.executor.scaler is not None)
            self.late, applied = result.late, True
        else:
            applied = self._health.accepts(ctx.step, ctx.call, result.loss, result.norm, spike=spike, examine=examine)
        if applied:
            assert result.norm_tensor is not None
            ctx.passes.executor.apply(ctx.passes.parameters, result.norm_tensor, result.norm)
            torch.clear_autocast_cache()  # under an outer autocast block, the cast weights would go stale
            self._recovery.last_healthy[ctx.call] = [chunks[0].batch]
            if ctx.passes.executor.scaler is not None and self._health.late.is_possible:
                self._overflows.keep(ctx, result.late)
            if not self.expects_calls:
                self.note_update(ctx.passes.executor.optimizer)
        else:
            self._discard(ctx.passes)
        return Step(result.loss, self._aux(ctx, chunks, result), result.norm, applied)

    def _pass_again(self, ctx: StepContext, chunks: list[Chunk]) -> tuple[PassResult, PassFlags]:
        self._report_lost(ctx, self._undo.lost)
        self._undo.begin_audit()
        return self.verdicts.of_pass(ctx, chunks, first=False)

    def _goes_back(self, ctx: StepContext) -> bool:
        """If a pass that is made again changes what was not foreseen, so did the first. A checkpoint undoes that."""
        own = [] if self._audits_first_try else list(dict.fromkeys(self._undo.changed))
        if not (names := max(self._ranks.comm.all_gather(own))):
            return False
        what = f"a try that had to be undone had changed {units.some(names, 3)}"
        if not (goes_back := self._health.replays(ctx.step, what)):
            self._report_lost(ctx, own)
        return goes_back

    def _report_lost(self, ctx: StepContext, names: list[str]) -> None:
        if names:
            reason = (
                f"step {ctx.step:,} was run again, and what its first try did to {units.some(names, 3)} could not be "
                "undone. If that does not matter, give it to onward.ignore(…)"
            )
            self._records.journal.inexact(reason, ctx.step, own=True)

    @staticmethod
    def _discard(passes: ForwardBackward) -> None:
        if (scaler := passes.executor.scaler) is not None:
            scaler._per_optimizer_states.clear()  # it allows one unscaling for each update
        passes.undo()

    @staticmethod
    def _aux(ctx: StepContext, chunks: list[Chunk], result: PassResult) -> Any:
        if len(chunks) == 1 and not ctx.grouped:
            return result.aux[0]
        each = aux_by_micro_batch(len(ctx.micro_batches), chunks, result.aux, result.divisors)
        return each if ctx.grouped else each[0]


def _outcome(passes: ForwardBackward, result: PassResult) -> Outcome:
    """Digests the loss and the gradients. Two passes from one state differ only if a kernel is not deterministic."""
    each = digests.on_their_devices(dict(enumerate(parameter.grad for parameter in passes.parameters)))
    return Outcome(digests.of([result.loss, *each.values()]), result.loss, result.norm)
