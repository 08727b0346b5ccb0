"""`run.step`: the one place that decides whether an update is applied."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from onward.data.cursor import DataCursor, LoadedBatch, SampleId
from onward.errors import UsageError
from onward.guard import gradients, nan_trace
from onward.guard.faults import Fault, FaultKind
from onward.guard.forward_backward import Bench, ForwardBackward, PassResult, RanksOutOfStep, Reduction
from onward.guard.health_monitor import HealthMonitor
from onward.guard.micro_batch import Chunk, MicroBatch, Split, joined_aux
from onward.guard.recovery import Recovery, StepContext
from onward.guard.verification import Verification
from onward.rundir.heartbeat import Activity
from onward.rundir.journal import Journal
from onward.state.handlers.optimizer import OptimizerHandler
from onward.utils import digests, units

Clip = float | Callable[[list[torch.Tensor]], Any] | None


class Step(NamedTuple):
    """If `applied` is false, no weight has changed, and `loss` may be NaN and `aux` None."""

    loss: float
    aux: Any
    grad_norm: float
    """Before clipping."""
    applied: bool


_NOT_APPLIED = Step(math.nan, None, math.nan, False)


class Guard:
    def __init__(
        self, bench: Bench, health: HealthMonitor, recovery: Recovery, verification: Verification, journal: Journal
    ) -> None:
        self._bench, self._health, self._recovery = bench, health, recovery
        self._verification, self._journal = verification, journal
        self._audited: set[int] = set()
        """The calls of `run.step` in the body whose effect on the model has been audited."""
        self._scaler = next(iter(bench.tracked.of_kind("scaler")), None)
        self._ordered: dict[str, tuple[list[int], list[torch.Tensor]]] = {}
        self._loaded_batches: list[LoadedBatch] = []
        self._step = self._calls = 0
        self._grouped = False
        self.latest: Step | None = None
        # cuDNN's dropout has a state that no checkpoint can hold. Setting the generator's makes it start afresh.
        self._resets_dropout = any(
            isinstance(module, torch.nn.RNNBase) and module.dropout and next(module.parameters()).is_cuda
            for handler in bench.tracked.modules
            for module in handler.target.modules()
        )

    def begin(self, step: int, loaded_batches: list[LoadedBatch], *, grouped: bool) -> None:
        """The loop's body is about to get these batches."""
        self._step, self._loaded_batches, self._grouped, self._calls = step, loaded_batches, grouped, 0
        for optimizer in self._bench.tracked.optimizers:
            optimizer.spent = False
        if self._resets_dropout:
            torch.cuda.set_rng_state(torch.cuda.get_rng_state())

    @property
    def was_called(self) -> bool:
        """In the present step."""
        return self._calls > 0

    def nan_inputs(self, step: int) -> list[tuple[DataCursor, SampleId]]:
        """For a step by hand that spoilt the weights: its few samples that hold a NaN, if they can be known again."""
        found = []
        for loaded in self._loaded_batches if step == self._step and not self.was_called else ():
            if nan_trace.in_input(loaded.batch):
                samples = loaded.samples() or []
                labels = [loaded.sample_id(slot) for slot, sample in enumerate(samples) if nan_trace.in_input(sample)]
                # If most have one, it is how this data marks a missing value.
                labels = labels if 0 < len(labels) <= max(1, len(samples) // 2) else [loaded.label()]
                found += [(loaded.cursor, label) for label in labels if label.key]
        return found

    def _optimizer(self, chosen: Any) -> OptimizerHandler:
        tracked = self._bench.tracked.optimizers
        if chosen is None and len(tracked) == 1:
            return tracked[0]
        for handler in tracked:
            if handler.target is chosen or handler.name == chosen:
                return handler
        if chosen is not None or not tracked:
            raise UsageError(
                "run.step needs a tracked optimizer, as in Run(directory, dict(model=model, optimizer=optimizer))."
            )
        names = " and ".join(handler.name for handler in tracked)
        raise UsageError(f"{names} are all tracked. Say which to step, as in run.step(loss_fn, batch, optimizer=...).")

    def _parameters(self, optimizer: OptimizerHandler) -> list[torch.Tensor]:
        """In the model's order, as a plain loop has them: the order of the sum decides the norm's last bits."""
        sizes = [self._bench.undo.generation, *(len(group["params"]) for group in optimizer.target.param_groups)]
        if self._ordered.get(optimizer.name, (None,))[0] != sizes:
            places = {id(p): place for place, p in enumerate(self._bench.tracked.parameters().values())}
            held = [parameter for group in optimizer.target.param_groups for parameter in group["params"]]
            self._ordered[optimizer.name] = sizes, sorted(held, key=lambda p: places.get(id(p), len(places)))
        return self._ordered[optimizer.name][1]

    def _micro_batches(self, batch: Any, split: Split | None) -> tuple[list[MicroBatch], bool]:
        loaded_batches = self._loaded_batches
        own = next((loaded for loaded in loaded_batches if loaded.batch is batch), None)
        if own is None and self._grouped and isinstance(batch, list) and len(batch) == len(loaded_batches):
            return [MicroBatch(n, one, loaded_batches[n], split) for n, one in enumerate(batch)], True
        return [MicroBatch(0, batch, own or (None if self._grouped else loaded_batches[0]), split)], False

    def step(
        self,
        loss_fn: Callable[[Any], Any],
        batch: Any,
        clip: Clip,
        reduction: Reduction,
        split: Split | None,
        chosen: Any,
    ) -> Step:
        if reduction not in ("mean", "sum") and not callable(reduction):
            raise UsageError(f"reduction={reduction!r}: choose 'mean', 'sum', or a function that weighs a part.")
        optimizer = self._optimizer(chosen)
        if isinstance(optimizer.target, torch.optim.LBFGS):
            raise UsageError("LBFGS calls the loss by itself. Step it by hand inside run.batches, not with run.step.")
        call, self._calls = self._calls, self._calls + 1
        if self._health.divergence is not None:
            return _NOT_APPLIED
        scaler = self._scaler if self._scaler is not None and self._scaler.is_enabled() else None
        if self._bench.undo.refresh():
            self._bench.tracked.excuse_new_buffers()
        passes = ForwardBackward(self._bench, loss_fn, reduction, optimizer.target, self._parameters(optimizer), scaler)
        ctx = StepContext(
            passes, *self._micro_batches(batch, split), self._step, call, self._health.rollback_log.limit_at(self._step)
        )
        optimizer.spent, self._bench.tracked.by_hand = True, False
        if gradients.are_cleared_to_none(optimizer.target):
            optimizer.keeps_gradients = False
        self._bench.heartbeat.beat(Activity.STEPPING)
        comm, place = self._bench.comm, self._bench.comm.place
        comm.place = f"inside run.step in step {self._step:,}" + (f", call {call + 1}" if call else "")
        try:
            if call not in self._audited:
                self._audited.add(call)
                self._bench.undo.begin_audit()
            self.latest = self._settle(ctx, clip) if self._recovery.prepare(ctx, loss_fn) else _NOT_APPLIED
        except RanksOutOfStep as error:
            self._recovery.record_before_exit(ctx, error.fault)
            raise
        finally:
            comm.place = place
        self._bench.heartbeat.beat(Activity.BODY)
        return self.latest

    def _run_again(self, ctx: StepContext, chunks: list[Chunk], *, low_scale: bool = False) -> PassResult:
        """A pass after one that was undone. If it changes what was not foreseen, so did that one, for good."""
        undo = self._bench.undo
        lost = undo.lost
        undo.begin_audit()
        result = ctx.passes.run(chunks, low_scale=low_scale)
        if names := [*lost, *undo.changed]:
            reason = (
                f"step {ctx.step:,} was run again, and what its first try did to {units.some(names, 3)} could not be "
                "undone. Register what the forward pass changes as a buffer"
            )
            self._journal.inexact(reason, ctx.step, own=True)
        return result

    def _settle(self, ctx: StepContext, clip: Clip) -> Step:
        passes, comm = ctx.passes, self._bench.comm
        while True:
            chunks = ctx.chunks()
            if self._recovery.has_set_aside(ctx) and comm.any(not chunks):
                return _NOT_APPLIED
            result = passes.run(chunks) if ctx.first_fault is None else self._run_again(ctx, chunks)
            passed, checked = result.fault is None, ctx.call == 0
            spike = passed and self._health.is_spike(ctx.call, result.loss)
            differs = passed and checked and self._verification.note_pass(result.loss, result.norm)
            forward_fault = result.fault is not None and not result.fault.in_gradient
            failed, failed_forward, spiked, differed = comm.all_reduce_max([not passed, forward_fault, spike, differs])
            if not failed:
                repeats = None
                if differed and ctx.repeated is None:
                    ctx.repeated = self._gradient_digest(passes, result)
                    self._undo(passes)
                    continue
                if ctx.repeated is not None:
                    repeats = ctx.repeated == self._gradient_digest(passes, result)
                if checked:
                    self._verification.judge_pass(repeats=repeats)
                self._recovery.passed(ctx)
                return self._apply(ctx, chunks, result, clip, spike=bool(spiked))
            if passes.scaler is not None and not failed_forward and self._overflowed(ctx, chunks):
                return Step(result.loss, self._aux(ctx, chunks, result), result.norm, False)
            fault = result.fault or Fault(FaultKind.ELSEWHERE, "fails on another rank")
            del result
            self._undo(passes)
            if not self._recovery.recover(ctx, fault):
                return _NOT_APPLIED

    @staticmethod
    def _undo(passes: ForwardBackward) -> None:
        if passes.scaler is not None:
            passes.scaler._per_optimizer_states.clear()  # it allows one unscaling for each update
        passes.undo()

    @staticmethod
    def _gradient_digest(passes: ForwardBackward, result: PassResult) -> str:
        """Two passes from one state have different digests only if a kernel is not deterministic."""
        return digests.of([result.loss, *(parameter.grad for parameter in passes.parameters)])

    def _overflowed(self, ctx: StepContext, chunks: list[Chunk]) -> bool:
        """A scaler's ordinary overflow goes away at a low scale. It then ends as in a plain loop."""
        passes = ctx.passes
        assert passes.scaler is not None
        if passes.scaler.get_scale() <= self._bench.min_scale:
            return False
        passes.undo()
        if self._bench.comm.any(self._run_again(ctx, chunks, low_scale=True).fault is not None):
            return False
        passes.scaler.update()
        passes.optimizer.zero_grad()
        return True

    def _apply(self, ctx: StepContext, chunks: list[Chunk], result: PassResult, clip: Clip, *, spike: bool) -> Step:
        passes = ctx.passes
        applied = self._health.accepts(ctx.step, ctx.call, result.loss, result.norm, spike=spike)
        if not applied:
            self._undo(passes)
            return Step(result.loss, self._aux(ctx, chunks, result), result.norm, False)
        if callable(clip):
            clip(passes.parameters)
        elif clip and result.norm_tensor is not None:
            gradients.clip(passes.parameters, clip, result.norm_tensor, result.norm)
        if passes.scaler is None:
            passes.optimizer.step()
        else:
            passes.scaler.step(passes.optimizer)
            passes.scaler.update()
        torch.clear_autocast_cache()  # under an outer autocast block, the cast weights would go stale
        self._recovery.last_healthy[ctx.call] = [chunks[0].batch]
        return Step(result.loss, self._aux(ctx, chunks, result), result.norm, True)

    @staticmethod
    def _aux(ctx: StepContext, chunks: list[Chunk], result: PassResult) -> Any:
        if len(chunks) == 1 and not ctx.grouped:
            return result.aux[0]
        by_micro_batch: list[Any] = [None] * len(ctx.micro_batches)
        triples = zip(chunks, result.aux, result.weights, strict=False)
        for micro_batch, found in itertools.groupby(triples, key=lambda triple: triple[0].micro_batch):
            if made := [triple for triple in found if triple[1] is not None]:
                own_chunks, values, weights = map(list, zip(*made, strict=True))
                summed = all(weight == 1 for weight in weights)
                shares = weights if summed else [weight / (sum(weights) or 1) for weight in weights]
                by_micro_batch[micro_batch] = joined_aux(values, own_chunks, shares)
        return by_micro_batch if ctx.grouped else by_micro_batch[0]
