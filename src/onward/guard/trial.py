"""One try at a step: forward, backward and checks, with the means to undo it. It never updates a weight."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from onward.checkpoint import shards
from onward.checkpoint.tracked import Tracked
from onward.errors import Explained, UsageError
from onward.guard import gradients
from onward.guard.bounds import BoundsCheck
from onward.guard.faults import Fault, Kind, ruins_device
from onward.guard.parallel import Parallel
from onward.guard.parts import Part
from onward.guard.undo import Undo
from onward.ranks import PeerLost, Ranks
from onward.record.pulse import Pulse

Reduction = str | Callable[[Any], Any]


class RanksOutOfStep(RuntimeError):
    """This rank failed between two collectives, where it can neither go on nor tell the others."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(f"The batch {fault.text}, at a point where the other ranks cannot be told.")
        self.fault = fault


@dataclass
class Outcome:
    fault: Fault | None = None
    loss: float = math.nan
    norm: float = math.nan
    norm_tensor: torch.Tensor | None = None
    aux: list[Any] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)


@dataclass
class Bench:
    """What the trials of all steps share."""

    tracked: Tracked
    undo: Undo
    parallel: Parallel
    ranks: Ranks
    pulse: Pulse
    min_scale: float


@contextmanager
def uncompiled() -> Iterator[None]:
    """Hooks and checks do not reach into compiled code."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


class Trial:
    def __init__(
        self,
        bench: Bench,
        loss_fn: Callable[[Any], Any],
        reduction: Reduction,
        optimizer: torch.optim.Optimizer,
        parameters: list[torch.Tensor],
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        self._bench, self._loss_fn, self._reduction = bench, loss_fn, reduction
        self.optimizer, self.parameters, self.scaler = optimizer, parameters, scaler
        bench.undo.save()
        self.mark = bench.tracked.mark_step()
        self._flags = bench.parallel.flags()

    def undo(self) -> None:
        self.optimizer.zero_grad()
        self._bench.undo.restore()
        self._bench.tracked.return_to(self.mark)
        self._bench.parallel.set_flags(self._flags)

    def _divisors(self, parts: list[Part]) -> list[float]:
        """Divided, not multiplied: `loss / n` is what a plain loop does, and has other bits."""
        if len(parts) == 1 or self._reduction == "sum":
            return [1.0] * len(parts)
        sizes = [float(self._reduction(part.batch)) if callable(self._reduction) else part.size for part in parts]
        total = sum(sizes)
        return [total / size if size else math.inf for size in sizes]

    def _forward(self, batch: Any) -> tuple[torch.Tensor, Any]:
        result = self._loss_fn(batch)
        loss, aux = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = (
                f"a tensor of shape {tuple(loss.shape)}"
                if isinstance(loss, torch.Tensor)
                else f"a {type(loss).__name__}"
            )
            raise UsageError(
                f"loss_fn returned {found}. It must return the loss as a tensor of one element, or (loss, aux)."
            )
        return loss, aux

    def run(self, parts: list[Part], *, low_scale: bool = False) -> Outcome:
        """For all ranks together. If one rank fails, all get a fault."""
        outcome = _released(self._run(parts, low_scale))
        self._bench.undo.end_audit()
        return outcome

    def _run(self, parts: list[Part], low_scale: bool) -> Outcome:
        bench, ranks = self._bench, self._bench.ranks
        if ranks.world == 1 and len(parts) == 1:
            return self._run_alone(parts[0], low_scale)
        divisors = self._divisors(parts)
        if bench.parallel.sharded:  # each pass is a collective, so all ranks make as many
            idle = ranks.highest([len(parts)])[0] - len(parts)
            parts, divisors = parts + parts[:1] * idle, divisors + [math.inf] * idle
        outcome, total = Outcome(weights=[1 / divisor for divisor in divisors]), None
        gradients.clear(self.optimizer)
        for number, (part, divisor) in enumerate(zip(parts, divisors, strict=True), 1):
            last = number == len(parts)
            collective = ranks.world > 1 and (last or bench.parallel.sharded)
            if divisor == math.inf and ranks.world == 1 and (total is not None or not last):
                outcome.aux.append(None)  # it weighs nothing, and its mean loss may well be 0/0
                continue
            with bench.parallel.forward(last=last):
                loss = None
                if outcome.fault is None:
                    with self._catching(
                        outcome, collective=ranks.world > 1 and not bench.parallel.survives_forward_error
                    ):
                        loss, aux = self._forward(part.batch)
                        outcome.aux.append(aux)
                        bench.parallel.finished_forward()
                if loss is not None and collective and not _reaches_a_parameter(loss, self.parameters):
                    # This rank's backward pass would join no reduction, and the others would wait for good.
                    outcome.fault = Fault(Kind.ERROR, "gives a loss that depends on no parameter")
                if loss is None:
                    bench.parallel.stand_in()
                if collective and ranks.any(outcome.fault is not None):
                    bench.parallel.abandon_step()
                    return Outcome(outcome.fault or Fault(Kind.ELSEWHERE, "fails on another rank"))
                if loss is not None:
                    with self._catching(outcome, collective=collective):
                        loss = loss if divisor == 1 else loss / divisor
                        self._backward(loss, low_scale)
                        total = loss.detach() if total is None else total + loss.detach()
        if outcome.fault is None and total is not None:
            self._judge(outcome, total, low_scale)
        return outcome

    def _run_alone(self, part: Part, low_scale: bool) -> Outcome:
        """The usual case, without the cost of the others."""
        gradients.clear(self.optimizer)
        try:
            loss, aux = self._forward(part.batch)
            self._backward(loss, low_scale)
        except Exception as error:
            return Outcome(_fault_of(error))
        outcome = Outcome(aux=[aux], weights=[1.0])
        self._judge(outcome, loss.detach(), low_scale)
        return outcome

    def probe(self, parts: list[Part], *, backward: bool = True) -> Outcome:
        """For this rank alone, inside `Parallel.probing`. It is undone afterwards."""
        outcome = _released(self._probe(parts, backward))
        self._bench.undo.end_audit()
        self.undo()
        return outcome

    def _probe(self, parts: list[Part], backward: bool) -> Outcome:
        bench = self._bench
        backward = backward and not bench.parallel.sharded
        outcome, total = Outcome(), None
        with uncompiled():
            for part, divisor in zip(parts, self._divisors(parts), strict=True):
                if outcome.fault is not None or (divisor == math.inf and len(parts) > 1):
                    continue
                bench.pulse.beat()
                bench.parallel.call_round()
                with bench.parallel.forward(last=True):
                    with self._catching(outcome), BoundsCheck(bench.tracked):
                        loss = self._forward(part.batch)[0] / divisor
                        total = loss.detach() if total is None else total + loss.detach()
                        if backward:
                            self._backward(loss, low_scale=True)
                    if bench.parallel.sharded:
                        bench.parallel.stand_in()
                        bench.parallel.abandon_forward()
        if outcome.fault is None and total is not None:
            self._judge(outcome, total, low_scale=True)
        return outcome

    @contextmanager
    def _catching(self, outcome: Outcome, *, collective: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            outcome.fault = _fault_of(error)
            if collective:
                raise RanksOutOfStep(outcome.fault) from error

    def _backward(self, loss: torch.Tensor, low_scale: bool) -> None:
        if self.scaler is not None:
            loss = loss * self._bench.min_scale if low_scale else self.scaler.scale(loss)
        loss.backward()

    def _judge(self, outcome: Outcome, loss: torch.Tensor, low_scale: bool) -> None:
        if self.scaler is not None and not low_scale:
            self.scaler.unscale_(self.optimizer)
        # The norm overflows before an optimizer's squares do, so it also catches gradients that are merely huge.
        norm = outcome.norm_tensor = gradients.norm_of(self.parameters)
        norm = norm.full_tensor() if shards.is_distributed(norm) else norm  # type: ignore[attr-defined]
        if self.scaler is not None and low_scale:
            norm = (norm / self._bench.min_scale).square().sqrt()
        loss = loss.full_tensor() if shards.is_distributed(loss) else loss  # type: ignore[attr-defined]
        checks = [loss, norm]
        if (buffers := self._bench.undo.magnitude(loss.device)) is not None:
            checks.append(buffers)
        if loss.is_cpu:
            values = [check.item() for check in checks]
        else:  # the step's one wait for the device
            values = torch.stack([check.reshape(()).to(loss.device, torch.float32) for check in checks]).tolist()
        outcome.loss, outcome.norm = values[:2]
        if not math.isfinite(outcome.loss):
            outcome.fault = Fault(Kind.NON_FINITE, f"gives {_a(outcome.loss)} loss")
        elif not math.isfinite(values[-1]) and (flaw := self._bench.undo.first_flaw()):
            outcome.fault = Fault(Kind.NON_FINITE, flaw)
        elif not math.isfinite(outcome.norm):
            outcome.fault = Fault(Kind.NON_FINITE, f"gives {_a(outcome.norm)} gradient", in_gradient=True)


def _released(outcome: Outcome) -> Outcome:
    """Without this, a retry would need room for the failed pass's activations beside its own."""
    if outcome.fault is not None and outcome.fault.error is not None:
        outcome.fault.release()
        outcome.aux = []
    return outcome


def _reaches_a_parameter(loss: torch.Tensor, parameters: list[torch.Tensor]) -> bool:
    nodes, seen, held = [loss.grad_fn], set(), None
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        if isinstance(node, BackwardCFunction):  # such as reentrant checkpointing, which hides its parameters
            return True
        if (leaf := getattr(node, "variable", None)) is not None:
            held = held or set(map(id, parameters))
            if isinstance(leaf, torch.nn.Parameter) or id(leaf) in held:
                return True
        seen.add(node)
        nodes += [earlier for earlier, _ in node.next_functions]
    return False


def _fault_of(error: Exception) -> Fault:
    if isinstance(error, Explained | PeerLost) or ruins_device(error):
        raise error
    return Fault.of(error)


def _a(value: float) -> str:
    return "a NaN" if math.isnan(value) else "an infinite"
