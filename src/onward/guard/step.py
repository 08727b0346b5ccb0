"""`run.step`: the one place that decides whether an update is applied."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from onward import digests, units
from onward.checkpoint.adapters.optimizer import OptimizerAdapter
from onward.errors import UsageError
from onward.feed.base import Delivery, Feed, Label
from onward.guard import gradients, origin
from onward.guard.faults import Fault, Kind
from onward.guard.parts import Member, Part, Split, joined_aux
from onward.guard.recovery import Case, Recovery
from onward.guard.trial import Bench, Outcome, RanksOutOfStep, Reduction, Trial
from onward.guard.verification import Verification
from onward.guard.watch import Watch
from onward.record.journal import Journal
from onward.record.pulse import Phase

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
        self, bench: Bench, watch: Watch, recovery: Recovery, verification: Verification, journal: Journal
    ) -> None:
        self._bench, self._watch, self._recovery = bench, watch, recovery
        self._verification, self._journal = verification, journal
        self._audited: set[int] = set()
        """The calls of `run.step` in the body whose effect on the model has been audited."""
        self._scaler = next(iter(bench.tracked.of_kind("scaler")), None)
        self._ordered: dict[str, tuple[list[int], list[torch.Tensor]]] = {}
        self._deliveries: list[Delivery] = []
        self._step = self._calls = 0
        self._grouped = False
        self.latest: Step | None = None
        # cuDNN's dropout has a state that no checkpoint can hold. Setting the generator's makes it start afresh.
        self._resets_dropout = any(
            isinstance(module, torch.nn.RNNBase) and module.dropout and next(module.parameters()).is_cuda
            for adapter in bench.tracked.modules
            for module in adapter.target.modules()
        )

    def begin(self, step: int, deliveries: list[Delivery], *, grouped: bool) -> None:
        """The loop's body is about to get these batches."""
        self._step, self._deliveries, self._grouped, self._calls = step, deliveries, grouped, 0
        for optimizer in self._bench.tracked.optimizers:
            optimizer.spent = False
        if self._resets_dropout:
            torch.cuda.set_rng_state(torch.cuda.get_rng_state())

    @property
    def was_called(self) -> bool:
        """In the present step."""
        return self._calls > 0

    def nan_inputs(self, step: int) -> list[tuple[Feed, Label]]:
        """For a step by hand that spoilt the weights: its few samples that hold a NaN, if they can be known again."""
        found = []
        for delivery in self._deliveries if step == self._step and not self.was_called else ():
            if origin.in_input(delivery.batch):
                samples = delivery.samples() or []
                labels = [delivery.sample_label(slot) for slot, sample in enumerate(samples) if origin.in_input(sample)]
                # If most have one, it is how this data marks a missing value.
                labels = labels if 0 < len(labels) <= max(1, len(samples) // 2) else [delivery.label()]
                found += [(delivery.feed, label) for label in labels if label.key]
        return found

    def _optimizer(self, chosen: Any) -> OptimizerAdapter:
        tracked = self._bench.tracked.optimizers
        if chosen is None and len(tracked) == 1:
            return tracked[0]
        for adapter in tracked:
            if adapter.target is chosen or adapter.name == chosen:
                return adapter
        if chosen is not None or not tracked:
            raise UsageError(
                "run.step needs a tracked optimizer, as in Run(directory, dict(model=model, optimizer=optimizer))."
            )
        names = " and ".join(adapter.name for adapter in tracked)
        raise UsageError(f"{names} are all tracked. Say which to step, as in run.step(loss_fn, batch, optimizer=...).")

    def _parameters(self, optimizer: OptimizerAdapter) -> list[torch.Tensor]:
        """In the model's order, as a plain loop has them: the order of the sum decides the norm's last bits."""
        sizes = [self._bench.undo.generation, *(len(group["params"]) for group in optimizer.target.param_groups)]
        if self._ordered.get(optimizer.name, (None,))[0] != sizes:
            places = {id(p): place for place, p in enumerate(self._bench.tracked.parameters().values())}
            held = [parameter for group in optimizer.target.param_groups for parameter in group["params"]]
            self._ordered[optimizer.name] = sizes, sorted(held, key=lambda p: places.get(id(p), len(places)))
        return self._ordered[optimizer.name][1]

    def _members(self, batch: Any, split: Split | None) -> tuple[list[Member], bool]:
        deliveries = self._deliveries
        own = next((delivery for delivery in deliveries if delivery.batch is batch), None)
        if own is None and self._grouped and isinstance(batch, list) and len(batch) == len(deliveries):
            return [Member(n, one, deliveries[n], split) for n, one in enumerate(batch)], True
        return [Member(0, batch, own or (None if self._grouped else deliveries[0]), split)], False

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
        if self._watch.trouble is not None:
            return _NOT_APPLIED
        scaler = self._scaler if self._scaler is not None and self._scaler.is_enabled() else None
        if self._bench.undo.refresh():
            self._bench.tracked.excuse_new_buffers()
        trial = Trial(self._bench, loss_fn, reduction, optimizer.target, self._parameters(optimizer), scaler)
        case = Case(trial, *self._members(batch, split), self._step, call, self._watch.course.limit_at(self._step))
        optimizer.spent, self._bench.tracked.by_hand = True, False
        if gradients.are_cleared_to_none(optimizer.target):
            optimizer.keeps_gradients = False
        self._bench.pulse.beat(Phase.STEPPING)
        ranks, place = self._bench.ranks, self._bench.ranks.place
        ranks.place = f"inside run.step in step {self._step:,}" + (f", call {call + 1}" if call else "")
        try:
            if call not in self._audited:
                self._audited.add(call)
                self._bench.undo.begin_audit()
            self.latest = self._settle(case, clip) if self._recovery.prepare(case, loss_fn) else _NOT_APPLIED
        except RanksOutOfStep as error:
            self._recovery.leave_word(case, error.fault)
            raise
        finally:
            ranks.place = place
        self._bench.pulse.beat(Phase.BODY)
        return self.latest

    def _run_again(self, case: Case, parts: list[Part], *, low_scale: bool = False) -> Outcome:
        """A pass after one that was undone. If it changes what was not foreseen, so did that one, for good."""
        undo = self._bench.undo
        lost = undo.lost
        undo.begin_audit()
        outcome = case.trial.run(parts, low_scale=low_scale)
        if names := [*lost, *undo.changed]:
            reason = (
                f"step {case.step:,} was run again, and what its first try did to {units.some(names, 3)} could not be "
                "undone. Register what the forward pass changes as a buffer"
            )
            self._journal.inexact(reason, case.step, own=True)
        return outcome

    def _settle(self, case: Case, clip: Clip) -> Step:
        trial, ranks = case.trial, self._bench.ranks
        while True:
            parts = case.parts()
            if self._recovery.has_set_aside(case) and ranks.any(not parts):
                return _NOT_APPLIED
            outcome = trial.run(parts) if case.first_fault is None else self._run_again(case, parts)
            passed, checked = outcome.fault is None, case.call == 0
            spike = passed and self._watch.is_spike(case.call, outcome.loss)
            differs = passed and checked and self._verification.note_pass(outcome.loss, outcome.norm)
            forward_fault = outcome.fault is not None and not outcome.fault.in_gradient
            failed, failed_forward, spiked, differed = ranks.highest([not passed, forward_fault, spike, differs])
            if not failed:
                repeats = None
                if differed and case.repeated is None:
                    case.repeated = self._gradient_digest(trial, outcome)
                    self._undo(trial)
                    continue
                if case.repeated is not None:
                    repeats = case.repeated == self._gradient_digest(trial, outcome)
                if checked:
                    self._verification.judge_pass(repeats=repeats)
                self._recovery.passed(case)
                return self._apply(case, parts, outcome, clip, spike=bool(spiked))
            if trial.scaler is not None and not failed_forward and self._overflowed(case, parts):
                return Step(outcome.loss, self._aux(case, parts, outcome), outcome.norm, False)
            fault = outcome.fault or Fault(Kind.ELSEWHERE, "fails on another rank")
            del outcome
            self._undo(trial)
            if not self._recovery.recover(case, fault):
                return _NOT_APPLIED

    @staticmethod
    def _undo(trial: Trial) -> None:
        if trial.scaler is not None:
            trial.scaler._per_optimizer_states.clear()  # it allows one unscaling for each update
        trial.undo()

    @staticmethod
    def _gradient_digest(trial: Trial, outcome: Outcome) -> str:
        """Two passes from one state have different digests only if a kernel is not deterministic."""
        return digests.of([outcome.loss, *(parameter.grad for parameter in trial.parameters)])

    def _overflowed(self, case: Case, parts: list[Part]) -> bool:
        """A scaler's ordinary overflow goes away at a low scale. It then ends as in a plain loop."""
        trial = case.trial
        assert trial.scaler is not None
        if trial.scaler.get_scale() <= self._bench.min_scale:
            return False
        trial.undo()
        if self._bench.ranks.any(self._run_again(case, parts, low_scale=True).fault is not None):
            return False
        trial.scaler.update()
        trial.optimizer.zero_grad()
        return True

    def _apply(self, case: Case, parts: list[Part], outcome: Outcome, clip: Clip, *, spike: bool) -> Step:
        trial = case.trial
        applied = self._watch.accepts(case.step, case.call, outcome.loss, outcome.norm, spike=spike)
        if not applied:
            self._undo(trial)
            return Step(outcome.loss, self._aux(case, parts, outcome), outcome.norm, False)
        if callable(clip):
            clip(trial.parameters)
        elif clip and outcome.norm_tensor is not None:
            gradients.clip(trial.parameters, clip, outcome.norm_tensor, outcome.norm)
        if trial.scaler is None:
            trial.optimizer.step()
        else:
            trial.scaler.step(trial.optimizer)
            trial.scaler.update()
        torch.clear_autocast_cache()  # under an outer autocast block, the cast weights would go stale
        self._recovery.last_healthy[case.call] = [parts[0].batch]
        return Step(outcome.loss, self._aux(case, parts, outcome), outcome.norm, True)

    @staticmethod
    def _aux(case: Case, parts: list[Part], outcome: Outcome) -> Any:
        if len(parts) == 1 and not case.grouped:
            return outcome.aux[0]
        by_member: list[Any] = [None] * len(case.members)
        triples = zip(parts, outcome.aux, outcome.weights, strict=False)
        for member, found in itertools.groupby(triples, key=lambda triple: triple[0].member):
            if made := [triple for triple in found if triple[1] is not None]:
                own_parts, values, weights = map(list, zip(*made, strict=True))
                summed = all(weight == 1 for weight in weights)
                shares = weights if summed else [weight / (sum(weights) or 1) for weight in weights]
                by_member[member] = joined_aux(values, own_parts, shares)
        return by_member if case.grouped else by_member[0]
