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

from onward.distributed.comm import Communicator, PeerLost
from onward.distributed.parallel import Parallel
from onward.errors import Explained, UsageError
from onward.guard import gradients
from onward.guard.faults import Fault, FaultKind, ruins_device
from onward.guard.index_checks import BoundsCheck
from onward.guard.micro_batch import Chunk
from onward.guard.undo import Undo
from onward.rundir.heartbeat import Heartbeat
from onward.state import sharding
from onward.state.tracked import Tracked

Reduction = str | Callable[[Any], Any]


class RanksOutOfStep(RuntimeError):
    """This rank failed between two collectives, where it can neither go on nor tell the others."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(f"The batch {fault.text}, at a point where the other ranks cannot be told.")
        self.fault = fault


@dataclass
class PassResult:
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
    comm: Communicator
    heartbeat: Heartbeat
    min_scale: float


@contextmanager
def uncompiled() -> Iterator[None]:
    """Hooks and checks do not reach into compiled code."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


class ForwardBackward:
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

    def _divisors(self, chunks: list[Chunk]) -> list[float]:
        """Divided, not multiplied: `loss / n` is what a plain loop does, and has other bits."""
        if len(chunks) == 1 or self._reduction == "sum":
            return [1.0] * len(chunks)
        sizes = [float(self._reduction(chunk.batch)) if callable(self._reduction) else chunk.size for chunk in chunks]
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

    def run(self, chunks: list[Chunk], *, low_scale: bool = False) -> PassResult:
        """For all ranks together. If one rank fails, all get a fault."""
        result = _released(self._run(chunks, low_scale))
        self._bench.undo.end_audit()
        return result

    def _run(self, chunks: list[Chunk], low_scale: bool) -> PassResult:
        bench, comm = self._bench, self._bench.comm
        if comm.world == 1 and len(chunks) == 1:
            return self._run_alone(chunks[0], low_scale)
        divisors = self._divisors(chunks)
        if bench.parallel.sharded:  # each pass is a collective, so all ranks make as many
            idle = comm.all_reduce_max([len(chunks)])[0] - len(chunks)
            chunks, divisors = chunks + chunks[:1] * idle, divisors + [math.inf] * idle
        result, total = PassResult(weights=[1 / divisor for divisor in divisors]), None
        gradients.clear(self.optimizer)
        for number, (chunk, divisor) in enumerate(zip(chunks, divisors, strict=True), 1):
            last = number == len(chunks)
            collective = comm.world > 1 and (last or bench.parallel.sharded)
            if divisor == math.inf and comm.world == 1 and (total is not None or not last):
                result.aux.append(None)  # it weighs nothing, and its mean loss may well be 0/0
                continue
            with bench.parallel.forward(last=last):
                loss = None
                if result.fault is None:
                    with self._catching(
                        result, collective=comm.world > 1 and not bench.parallel.survives_forward_error
                    ):
                        loss, aux = self._forward(chunk.batch)
                        result.aux.append(aux)
                        bench.parallel.finished_forward()
                if loss is not None and collective and not _reaches_a_parameter(loss, self.parameters):
                    # This rank's backward pass would join no reduction, and the others would wait for good.
                    result.fault = Fault(FaultKind.ERROR, "gives a loss that depends on no parameter")
                if loss is None:
                    bench.parallel.stand_in()
                if collective and comm.any(result.fault is not None):
                    bench.parallel.abandon_step()
                    return PassResult(result.fault or Fault(FaultKind.ELSEWHERE, "fails on another rank"))
                if loss is not None:
                    with self._catching(result, collective=collective):
                        loss = loss if divisor == 1 else loss / divisor
                        self._backward(loss, low_scale)
                        total = loss.detach() if total is None else total + loss.detach()
        if result.fault is None and total is not None:
            self._judge(result, total, low_scale)
        return result

    def _run_alone(self, chunk: Chunk, low_scale: bool) -> PassResult:
        """The usual case, without the cost of the others."""
        gradients.clear(self.optimizer)
        try:
            loss, aux = self._forward(chunk.batch)
            self._backward(loss, low_scale)
        except Exception as error:
            return PassResult(_fault_of(error))
        result = PassResult(aux=[aux], weights=[1.0])
        self._judge(result, loss.detach(), low_scale)
        return result

    def probe(self, chunks: list[Chunk], *, backward: bool = True) -> PassResult:
        """For this rank alone, inside `Parallel.probing`. It is undone afterwards."""
        result = _released(self._probe(chunks, backward))
        self._bench.undo.end_audit()
        self.undo()
        return result

    def _probe(self, chunks: list[Chunk], backward: bool) -> PassResult:
        bench = self._bench
        backward = backward and not bench.parallel.sharded
        result, total = PassResult(), None
        with uncompiled():
            for chunk, divisor in zip(chunks, self._divisors(chunks), strict=True):
                if result.fault is not None or (divisor == math.inf and len(chunks) > 1):
                    continue
                bench.heartbeat.beat()
                bench.parallel.call_round()
                with bench.parallel.forward(last=True):
                    with self._catching(result), BoundsCheck(bench.tracked):
                        loss = self._forward(chunk.batch)[0] / divisor
                        total = loss.detach() if total is None else total + loss.detach()
                        if backward:
                            self._backward(loss, low_scale=True)
                    if bench.parallel.sharded:
                        bench.parallel.stand_in()
                        bench.parallel.abandon_forward()
        if result.fault is None and total is not None:
            self._judge(result, total, low_scale=True)
        return result

    @contextmanager
    def _catching(self, result: PassResult, *, collective: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            result.fault = _fault_of(error)
            if collective:
                raise RanksOutOfStep(result.fault) from error

    def _backward(self, loss: torch.Tensor, low_scale: bool) -> None:
        if self.scaler is not None:
            loss = loss * self._bench.min_scale if low_scale else self.scaler.scale(loss)
        loss.backward()

    def _judge(self, result: PassResult, loss: torch.Tensor, low_scale: bool) -> None:
        if self.scaler is not None and not low_scale:
            self.scaler.unscale_(self.optimizer)
        # The norm overflows before an optimizer's squares do, so it also catches gradients that are merely huge.
        norm = result.norm_tensor = gradients.norm_of(self.parameters)
        norm = norm.full_tensor() if sharding.is_distributed(norm) else norm  # type: ignore[attr-defined]
        if self.scaler is not None and low_scale:
            norm = (norm / self._bench.min_scale).square().sqrt()
        loss = loss.full_tensor() if sharding.is_distributed(loss) else loss  # type: ignore[attr-defined]
        checks = [loss, norm]
        if (buffers := self._bench.undo.magnitude(loss.device)) is not None:
            checks.append(buffers)
        if loss.is_cpu:
            values = [check.item() for check in checks]
        else:  # the step's one wait for the device
            values = torch.stack([check.reshape(()).to(loss.device, torch.float32) for check in checks]).tolist()
        result.loss, result.norm = values[:2]
        if not math.isfinite(result.loss):
            result.fault = Fault(FaultKind.NON_FINITE, f"gives {_a(result.loss)} loss")
        elif not math.isfinite(values[-1]) and (flaw := self._bench.undo.first_flaw()):
            result.fault = Fault(FaultKind.NON_FINITE, flaw)
        elif not math.isfinite(result.norm):
            result.fault = Fault(FaultKind.NON_FINITE, f"gives {_a(result.norm)} gradient", in_gradient=True)


def _released(result: PassResult) -> PassResult:
    """Without this, a retry would need room for the failed pass's activations beside its own."""
    if result.fault is not None and result.fault.error is not None:
        result.fault.release()
        result.aux = []
    return result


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
