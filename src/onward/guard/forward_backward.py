"""One try at a step: forward, backward and checks, with the means to undo it. It never updates a weight."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils.hooks import RemovableHandle

from onward.channel.heartbeat import Heartbeat
from onward.distributed import step_sync
from onward.distributed.comm import PeerLost
from onward.distributed.ranks import Ranks
from onward.errors import Explained
from onward.guard import gradients
from onward.guard.batch_undo import BatchUndo
from onward.guard.executor import Abandoned, StepExecutor
from onward.guard.faults import ON_ANOTHER_RANK, Fault, FaultKind
from onward.guard.index_checks import BoundsCheck
from onward.guard.late import Readback
from onward.guard.micro_batch import Chunk
from onward.guard.undo import Undo
from onward.policy import Policy
from onward.state import sharding
from onward.state.devices import ruins_device
from onward.state.tracked import Tracked


class RanksOutOfStep(RuntimeError):
    """This rank failed between two collectives, where it can neither go on nor tell the others."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(f"The batch {fault.text}, at a point where the other ranks cannot be told.")
        self.fault = fault


@dataclass
class PassResult:
    """What a forward and backward pass gave, or the fault that it met."""

    fault: Fault | None = None
    loss: float = math.nan
    norm: float = math.nan
    norm_tensor: torch.Tensor | None = None
    aux: list[Any] = field(default_factory=list)
    divisors: Sequence[float] = ()
    """What each chunk's loss was divided by."""
    late: Readback | None = None
    """The loss, the norm and the buffers' check, if they have not been waited for."""


@dataclass
class _Pass:
    """What the chunks of one pass share."""

    result: PassResult
    together: bool
    backward: bool
    factor: float
    """What turns the scaler's scale into the one to use."""
    total: torch.Tensor | None = None


@contextmanager
def uncompiled() -> Iterator[None]:
    """Turns torch.compile off for a block, since hooks and checks do not reach into compiled code."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


class ForwardBackward:
    """Makes the passes over one batch, and can put back all that they change.

    Args:
        executor: What computes the loss and the gradients.
        undo: What copies the model's buffers. It takes its copy here.
        parameters: The parameters whose gradients are checked.
    """

    uneven = True
    """Whether the ranks may have different numbers of chunks."""
    through_gradients = False
    """Whether a rank that fails in the present pass makes all DDP's gradients NaN, instead of voting in mid-pass."""
    unvoted = False
    """Whether a rank whose loss or buffers are not finite makes the gradients' norm NaN on all ranks, as its vote."""
    checks_late = False
    """Whether the first pass need not wait for its device."""
    batch_undo = BatchUndo(None, copies=False)

    def __init__(
        self, policy: Policy, tracked: Tracked, ranks: Ranks, heartbeat: Heartbeat, executor: StepExecutor, undo: Undo,
        parameters: list[torch.Tensor],
    ) -> None:  # fmt: skip
        self._policy, self._tracked, self._ranks, self._heartbeat = policy, tracked, ranks, heartbeat
        self.copies, self.executor, self.parameters = undo, executor, parameters
        undo.save()
        self.mark = tracked.mark_step()
        self._flags = ranks.parallel.flags()

    def from_here(self) -> ForwardBackward:
        """Returns another, which puts things back as they are now."""
        undo = self.copies.fork()
        return type(self)(self._policy, self._tracked, self._ranks, self._heartbeat, self.executor, undo, [])

    def undo(self) -> None:
        """Puts the gradients, buffers, generators and `State`s back as they were before the first pass."""
        self.executor.zero_grad()
        self.restore()

    def restore(self) -> None:
        """Does as `undo`, but keeps the gradients."""
        self.checks_late = False
        self.copies.restore()
        self.batch_undo.restore()
        self._tracked.return_to(self.mark)
        self._ranks.parallel.set_flags(self._flags)

    def run(self, chunks: list[Chunk], *, low_scale: bool = False) -> PassResult:
        """Makes a pass on all ranks together. With `low_scale`, a scaler's scale is the policy's lowest."""
        return self._checked(*self._passes(chunks, low_scale=low_scale), low_scale=low_scale)

    def end_in_overflow(self) -> None:
        """Lets the scaler lower its scale, in place of the update."""
        assert self.executor.scaler is not None
        self.executor.scaler.update()

    def note_skipped(self) -> None:
        """Is called if the overflow is found later, when the scaler may have had its turn."""

    def probe(self, chunks: list[Chunk], *, backward: bool = True) -> PassResult:
        """Makes a pass on this rank alone, with its ids checked, and undoes it. It belongs in `Parallel.probing`."""
        backward = backward and not self._ranks.parallel.sharded
        with uncompiled(), BoundsCheck(self._tracked):
            result, total = self._passes(chunks, low_scale=True, probing=True, backward=backward)
        result = self._checked(result, total, low_scale=True)
        self.undo()
        return result

    def _passes(
        self, chunks: list[Chunk], *, low_scale: bool, probing: bool = False, backward: bool = True
    ) -> tuple[PassResult, torch.Tensor | None]:
        """Adds up the chunks' gradients. Returns the total loss beside the result, which is not yet checked."""
        comm, parallel = self._ranks.comm, self._ranks.parallel
        together, divisors = comm.world > 1 and not probing, self.executor.divisors(chunks)
        if together and parallel.sharded and self.uneven:
            idle = step_sync.chunk_count(comm, len(chunks)) - len(chunks)
            chunks, divisors = chunks + chunks[:1] * idle, divisors + [math.inf] * idle
        self._prepare_gradients(low_scale=low_scale)
        result, scaler = PassResult(divisors=divisors), self.executor.scaler
        factor = self._policy.min_scale / scaler.get_scale() if low_scale and scaler is not None else 1.0
        one = _Pass(result, together, backward, factor)
        for number, (chunk, divisor) in enumerate(zip(chunks, divisors, strict=True), 1):
            last = number == len(chunks)
            weightless = divisor == math.inf and (probing or one.total is not None or not last)  # its mean may be 0/0
            result.aux.append(None)
            if not together and (weightless or result.fault):
                continue
            self._heartbeat.beat()
            if comm.world == 1:
                goes_on = self._compute(one, chunk.batch, divisor, last=last)
            else:
                with parallel.probe_round() if probing else parallel.forward(last=last):
                    goes_on = self._compute(one, chunk.batch, divisor, last=last)
            if not goes_on:
                return PassResult(result.fault or ON_ANOTHER_RANK), None
        return result, one.total

    def _prepare_gradients(self, *, low_scale: bool) -> None:
        self.executor.zero_grad()

    def _before_forward(self, around: ExitStack) -> None:
        """Is called if several ranks make the pass together. They leave `around` before the backward pass."""

    def _compute(self, one: _Pass, batch: Any, divisor: float, *, last: bool) -> bool:
        """Adds one chunk's gradients. Returns False if the ranks have agreed to give the pass up."""
        executor, parallel, result, reached = self.executor, self._ranks.parallel, one.result, False
        votes, around = one.together and (last or parallel.sharded), ExitStack() if one.together else None

        def before_backward(loss: torch.Tensor) -> torch.Tensor:
            nonlocal reached
            if around is not None:
                around.close()
            first, reached = not reached, True
            if executor.spoil:
                executor.spoil, loss = False, loss * math.nan
            if first and one.together and self._any_rank_failed(result, loss, reduces=votes):
                raise Abandoned
            loss = loss if divisor == 1 else loss / divisor
            one.total = loss.detach() if one.total is None else one.total + loss.detach()
            if not one.backward:
                raise Abandoned
            if around is not None and last and self.unvoted and self.through_gradients and self._is_bad(one.total):
                around.enter_context(self._nan_in_a_gradient())
            return loss if one.factor == 1 else loss.float() * one.factor

        try:
            if around is None:
                result.aux[-1] = executor.compute(batch, 1 / divisor or 1.0, before_backward)
            elif result.fault is None:
                with around:
                    self._before_forward(around)
                    result.aux[-1] = executor.compute(batch, 1 / divisor or 1.0, before_backward)
        except Abandoned:
            return reached and not one.backward
        except Exception as error:
            if executor.handles(error):
                raise
            reduces, survives = votes and (executor.reduces or parallel.sharded), parallel.survives_forward_error
            result.fault = fault_of(error, strands=reduces if reached else one.together and not survives)
        if one.total is None and result.fault is None:  # a framework skips a step that returns no loss
            one.total = torch.zeros(())
        return reached or not one.together or not self._any_rank_failed(result, None, reduces=votes)

    def _is_bad(self, loss: torch.Tensor) -> bool:
        """Tells whether the loss or a buffer is not finite. Ranks with a device vote instead, since this would wait."""
        if not math.isfinite(loss.item()):
            return True
        buffers = self.copies.magnitude(loss.device)
        return buffers is not None and not math.isfinite(buffers.item()) and bool(self.copies.first_flaw())

    def own_shard(self) -> torch.Tensor | None:
        """Returns this rank's part of some gradient, unless all its parts are empty."""
        shards = (sharding.local(one.grad) for one in self.parameters if one.grad is not None)
        return next((shard for shard in shards if shard.numel()), None)

    def _nan_in_a_gradient(self) -> RemovableHandle:
        """Spoils one gradient, before DDP reduces it."""
        smallest = min((one for one in self.parameters if one.requires_grad), key=torch.Tensor.numel)
        handle: RemovableHandle = smallest.register_hook(lambda one: one if one is None else one * math.nan)
        return handle

    def _any_rank_failed(self, result: PassResult, loss: torch.Tensor | None, *, reduces: bool) -> bool:
        """Keeps the ranks' collectives matched after a forward pass, and tells whether the backward pass is off."""
        parallel = self._ranks.parallel
        if loss is None:
            parallel.stand_in()
        else:
            parallel.finished_forward()
            if reduces and not _reaches_a_parameter(loss, self.parameters):
                # This rank's backward pass would join no reduction, and the others would wait for good.
                result.fault = Fault(FaultKind.ERROR, "gives a loss that depends on no parameter")
        if self.through_gradients:
            if reduces and result.fault is not None:
                result.fault.release()
                parallel.fail_reduction()
            return reduces and result.fault is not None
        if failed := reduces and step_sync.before_backward(self._ranks.comm, failed=result.fault is not None):
            parallel.abandon_step()
        return failed

    def _checked(self, result: PassResult, total: torch.Tensor | None, *, low_scale: bool) -> PassResult:
        if result.fault is None and total is not None:
            self._judge(result, total, low_scale)
        elif result.fault is not None and result.fault.error is not None:
            result.fault.release()  # or a retry would need room for this pass's activations beside its own
            result.aux = []
        self.copies.end_audit()
        return result

    def _norm(self, *, unscaled: bool) -> torch.Tensor:
        if unscaled and self.executor.scaler is not None:
            self.executor.scaler.unscale_(self.executor.optimizer.stepped)
        return gradients.norm_of(self.parameters)

    def _judge(self, result: PassResult, loss: torch.Tensor, low_scale: bool) -> None:
        scaler = self.executor.scaler
        sharded = self.unvoted and not self.through_gradients
        if sharded and self._is_bad(sharding.local(loss)) and (shard := self.own_shard()) is not None:
            shard[(0,) * shard.ndim] = math.nan
        # The norm overflows before an optimizer's squares do, so it also catches gradients that are merely huge.
        norm = result.norm_tensor = self._norm(unscaled=not low_scale)
        norm = _whole(norm)
        if scaler is not None and low_scale:
            norm = (norm / self._policy.min_scale).square().sqrt()
        loss = _whole(loss)
        checks = [loss, norm]
        if (buffers := self.copies.magnitude(loss.device)) is not None:
            checks.append(buffers)
        if loss.is_cpu:
            values = list(map(torch.Tensor.item, checks))
        else:
            together = torch.stack([check.reshape(()).to(loss.device, torch.float32) for check in checks])
            if self.checks_late and not low_scale:
                result.late = Readback(together)
                return
            values = together.tolist()  # the step's one wait for the device
        result.loss, result.norm = values[:2]
        if not math.isfinite(result.loss):
            result.fault = Fault(FaultKind.NON_FINITE, f"gives {_a(result.loss)} loss")
        elif not math.isfinite(values[-1]) and (flaw := self.copies.first_flaw()):
            result.fault = Fault(FaultKind.NON_FINITE, flaw)
        elif not math.isfinite(result.norm):
            result.fault = Fault(FaultKind.NON_FINITE, f"gives {_a(result.norm)} gradient", in_gradient=True)


def _whole(tensor: Any) -> torch.Tensor:
    whole: torch.Tensor = tensor.full_tensor() if sharding.is_distributed(tensor) else tensor
    return whole


def _reaches_a_parameter(loss: torch.Tensor, parameters: list[torch.Tensor]) -> bool:
    nodes, seen = [loss.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        if isinstance(node, BackwardCFunction):  # such as reentrant checkpointing, which hides its parameters
            return True
        leaf = getattr(node, "variable", None)
        if leaf is not None and (isinstance(leaf, torch.nn.Parameter) or id(leaf) in map(id, parameters)):
            return True
        seen.add(node)
        nodes += [earlier for earlier, _ in node.next_functions]
    return False


def fault_of(error: Exception, *, strands: bool) -> Fault:
    """Classifies an error, or raises if it is beyond recovery, as when it `strands` other ranks in a collective."""
    if isinstance(error, Explained | PeerLost) or ruins_device(error):
        raise error
    if strands:
        raise RanksOutOfStep(Fault.of(error)) from error
    return Fault.of(error)


def _a(value: float) -> str:
    return "a NaN" if math.isnan(value) else "an infinite"
