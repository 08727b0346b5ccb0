"""The guard under a framework, which calls `backward` and the optimizer itself. Each micro-batch is one call."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch

from onward.data.cursor import LoadedBatch
from onward.distributed import collectives, step_sync
from onward.distributed.parallel import Parallel
from onward.errors import Halt
from onward.guard import gradients
from onward.guard.executor import Abandoned, BeforeBackward, StepExecutor
from onward.guard.forward_backward import ForwardBackward, PassResult
from onward.guard.micro_batch import Chunk, MicroBatch, Split
from onward.guard.recovery import StepContext
from onward.guard.step import NOT_APPLIED, Guard, Step
from onward.guard.undo import Undo
from onward.state import sharding
from onward.state.tracked import Tracked
from onward.utils import pytree
from onward.utils.patching import Patches


class FrameworkExecutor(StepExecutor):
    """Computes one micro-batch through the framework's own code, which also clips and updates.

    Args:
        tracked: Its first optimizer is the one that the framework steps.
        parallel: How the model is spread over the ranks.
        last: Whether the update follows this micro-batch.
    """

    may_count_calls = ""
    """The trainer's class, if it has its own code for taking a micro-batch in."""

    def __init__(self, tracked: Tracked, parallel: Parallel, *, last: bool) -> None:
        self.optimizer, self.last = tracked.optimizers[0], last
        self.scaler = tracked.scaler if tracked.scaler is not None and tracked.scaler.is_enabled() else None
        self.fsdp_groups = sharding.fsdp_groups(parallel.sharded_modules)
        self._switches = [(one, name) for one in self.fsdp_groups for name in ("reduce_grads", "all_reduce_grads")]
        self._switches += [(one, "require_backward_grad_sync") for one in parallel.replicated_modules]
        self._sync: list[bool] = []
        self.result: Any = None
        """What the framework's code returned in the last pass."""
        self.passes = 0
        """How many there have been. After more than one, `result` may be that of a part of the batch."""

    def compute(self, batch: Any, share: float, before_backward: BeforeBackward) -> None:
        self.passes += 1
        # It gets new containers round the same tensors, since many steps pop their labels from the batch.
        self.result = self.train_on(pytree.map_leaves(lambda leaf: leaf, batch), share, before_backward)

    def train_on(self, batch: Any, share: float, before_backward: BeforeBackward) -> Any:
        """Calls the framework's code as `compute` says, and returns its result."""
        raise NotImplementedError

    def mark(self) -> Callable[[], None]:
        """Returns a function that puts back what a pass changes in the framework's own objects."""
        raise NotImplementedError

    def zero_grad(self) -> None:
        """Clears the gradients, also those of earlier micro-batches."""
        sharding.drop_unreduced_gradients(self.fsdp_groups)

    def note_syncing(self) -> None:
        """Is called before the first pass, when the framework has decided whether this micro-batch is reduced."""
        self._sync = [getattr(owner, name) for owner, name in self._switches]

    @property
    def reduces(self) -> bool:
        return self.last or any(self._sync)

    def syncing_as_at_first(self) -> Patches:
        """Returns a context in which the ranks reduce gradients if, and only if, they did for this micro-batch."""
        patches = Patches()
        for (owner, name), value in zip(self._switches, self._sync, strict=True):
            patches.set(owner, name, value)
        return patches


class Accumulation:
    """What the micro-batches of one step share."""

    def __init__(self) -> None:
        self.earlier: list[tuple[MicroBatchPasses, list[Chunk]]] = []
        self.cleared = False
        """Whether their gradients have been thrown away with those of a pass that failed."""
        self.overflowed = False
        """Whether the scaler is going to skip this step, as it would without Onward."""


class MicroBatchPasses(ForwardBackward):
    """Adds one micro-batch's gradients to the earlier ones'. After a failure those are computed again.

    That costs a healthy step nothing, where a copy of the gradients would double their memory.
    """

    executor: Any
    accumulation: Accumulation

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self.executor.note_syncing()
        self._restore_framework = self.executor.mark()
        self.accumulation = self.executor.accumulation

    def undo(self) -> None:
        super().undo()
        self.accumulation.cleared = True

    def restore(self) -> None:
        super().restore()
        self._restore_framework()

    def run(self, chunks: list[Chunk], *, low_scale: bool = False) -> PassResult:
        result = super().run(chunks, low_scale=low_scale)
        if len(chunks) > 1 and self.executor.may_count_calls and self.copies.changes_attributes_of("trainer"):
            raise Halt(
                f"The batch does not fit into memory, and cannot be trained in parts: {self.executor.may_count_calls} "
                "keeps a state from one call of training_step to the next, and might leave a part out. Lower the batch "
                "size, and raise gradient_accumulation_steps to match."
            )
        return result

    def end_in_overflow(self) -> None:
        self.accumulation.overflowed = True

    note_skipped = end_in_overflow

    def _norm(self, *, unscaled: bool) -> torch.Tensor:
        if self.accumulation.overflowed and unscaled:
            return torch.zeros(())
        norm, scaler = gradients.norm_of(self.parameters), self.executor.scaler
        if unreduced := sharding.unreduced_gradients(self.executor.fsdp_groups):
            norm = torch.nn.utils.get_total_norm(unreduced)
        return norm / scaler._scale if unscaled and scaler is not None and scaler._scale is not None else norm

    def recompute_earlier(self, *, reduce: bool = False) -> None:
        """Brings back the gradients of the earlier micro-batches. With `reduce`, the ranks then average them."""
        earlier = self.accumulation.earlier
        self.executor.zero_grad()
        for passes, chunks in earlier:
            passes.restore()
            for chunk, divisor in zip(chunks, passes.executor.divisors(chunks), strict=True):
                syncing = self.executor if reduce and passes is earlier[-1][0] else passes.executor
                with syncing.syncing_as_at_first(), self._ranks.parallel.forward(last=chunk is chunks[-1]):
                    passes.executor.compute(chunk.batch, 1 / divisor, lambda loss: loss / divisor)  # noqa: B023
        self.restore()
        self.accumulation.cleared = False

    def _prepare_gradients(self, *, low_scale: bool) -> None:
        if low_scale:  # it is judged by itself, and undone
            self.executor.zero_grad()
            self.accumulation.cleared = True
        elif self.accumulation.cleared and not self.accumulation.overflowed:
            self.recompute_earlier()

    def probe(self, chunks: list[Chunk], *, backward: bool = True) -> PassResult:
        alone = self._ranks.comm.world > 1 and not self._ranks.parallel.sharded
        with collectives.local() if alone else nullcontext():
            return super().probe(chunks, backward=backward)

    def _before_forward(self, around: ExitStack) -> None:
        if self._ranks.parallel.survives_forward_error:
            around.enter_context(collectives.noticed(self._before_collective))

    def _before_collective(self) -> None:
        """Votes before the script's own collective, which a rank that has failed would never join."""
        if step_sync.before_backward(self._ranks.comm, failed=False):
            self._ranks.parallel.abandon_step()
            raise Abandoned


class FrameworkGuard(Guard):
    """A `Guard` whose calls add up to one update."""

    expects_calls = True

    def __init__(self, *given: Any, **named: Any) -> None:
        super().__init__(*given, **named)
        self._accumulation = Accumulation()
        self._undos: list[Undo] = [self._undo]
        self._ctx: StepContext | None = None
        self.loaded: LoadedBatch | None = None
        """The micro-batch of the next call, or None if it is set aside whole."""

    def begin(self, position: tuple[int, int, int], loaded_batches: list[LoadedBatch], *, grouped: bool) -> None:
        super().begin(position, loaded_batches, grouped=grouped)
        self._accumulation, self._undo = Accumulation(), self._undos[0]

    def _step_context(self, executor: Any, batch: Any, split: Split | None, call: int) -> StepContext:
        if call == len(self._undos):  # each micro-batch must be able to go back to its own beginning
            self._undos.append(self._undos[0].fork())
        self._undo, executor.accumulation = self._undos[call], self._accumulation
        self._undo.refresh()
        passes = self._passes_of(MicroBatchPasses, executor)
        micro_batch = MicroBatch(0, batch, self.loaded, split)
        if self.loaded is None:
            micro_batch.dropped_pieces.add("0")
        limit = self._records.rollback_log.limit_at(self._position[0])
        self._ctx = StepContext(passes, [micro_batch], False, *self._position, call, limit, own_batch=True)
        return self._ctx

    def _try_until_settled(self, ctx: StepContext) -> Step:
        return NOT_APPLIED if self.loaded is None else super()._try_until_settled(ctx)

    def step(self, executor: Any, batch: Any, split: Split | None) -> Step:
        """Leaves the gradients of the step's sound micro-batches so far. `applied` tells whether this is one."""
        step, accumulation = super().step(executor, batch, split), self._accumulation
        ctx, self._ctx = self._ctx, None
        assert ctx is not None and isinstance(ctx.passes, MicroBatchPasses)
        passes, incomplete = ctx.passes, accumulation.cleared or self._ranks.comm.world > 1
        if step.applied and not executor.last:
            accumulation.earlier.append((passes, ctx.chunks()))
        elif not step.applied and executor.last and incomplete and not accumulation.overflowed:
            passes.recompute_earlier(reduce=True)
        if executor.last:
            if executor.scaler is not None and (accumulation.overflowed or not (step.applied or accumulation.earlier)):
                _make_scaler_skip(executor.scaler, passes.parameters)
            accumulation.earlier = []
        return step._replace(applied=step.applied or (accumulation.overflowed and math.isfinite(step.loss)))


def _make_scaler_skip(scaler: torch.amp.GradScaler, parameters: list[torch.Tensor]) -> None:
    """Gives a parameter an infinite gradient. A scaler also refuses to step where there is no gradient at all."""
    parameter = next(one for one in parameters if one.requires_grad)
    parameter.grad = scaler.scale(torch.full_like(parameter, math.inf)).to(parameter.dtype)
