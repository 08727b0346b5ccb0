"""The step executor behind `run.step`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from onward.errors import UsageError
from onward.guard import gradients
from onward.guard.executor import BeforeBackward, StepExecutor
from onward.guard.micro_batch import Chunk
from onward.guard.step import Step
from onward.state.handlers import wrapped_optimizers
from onward.state.handlers.optimizer import OptimizerHandler
from onward.state.tracked import Tracked

Clip = float | Callable[[list[torch.Tensor]], Any] | None
Reduction = str | Callable[[Any], Any]


class LossFunctionExecutor(StepExecutor):
    """Calls the user's `loss_fn` and steps a tracked optimizer. `Run.step` has the arguments."""

    def __init__(
        self, tracked: Tracked, loss_fn: Callable[[Any], Any], clip: Clip, reduction: Reduction, optimizer: Any
    ) -> None:
        if reduction not in ("mean", "sum") and not callable(reduction):
            raise UsageError(f"reduction={reduction!r}: choose 'mean', 'sum', or a function that weighs a part.")
        self._loss_fn, self._clip, self._reduction = loss_fn, clip, reduction
        self.optimizer = _chosen(tracked.optimizers, optimizer)
        self._is_prepared = self.optimizer.stepped is not self.optimizer.target
        scaler = tracked.scaler or (vars(self.optimizer.target).get("scaler") if self._is_prepared else None)
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        if isinstance(self.optimizer.stepped, torch.optim.LBFGS):
            raise UsageError("LBFGS calls the loss by itself. Step it by hand inside run.batches, not with run.step.")

    @property
    def accumulation(self) -> int:
        """Over how many batches Accelerate has been asked to accumulate."""
        return int(vars(self.optimizer.target)["gradient_state"].num_steps) if self._is_prepared else 1

    @property
    def is_fused(self) -> bool:
        """Whether the optimizer skips an overflow by itself, so that a scaler need not wait for the device."""
        return bool(getattr(self.optimizer.stepped, "_step_supports_amp_scaling", False))

    @property
    def takes_any_gradient(self) -> bool:
        """Whether the update can be left to meet one that is not finite. Hooks must not see a skipped update."""
        is_plain = wrapped_optimizers.is_stock(self.optimizer.stepped) and not callable(self._clip)
        return is_plain and (self.scaler is None or (self.is_fused and not self.optimizer.has_hooks))

    def finish(self, step: Step) -> None:
        """Tells a scheduler that Accelerate has prepared whether the scaler skipped the optimizer's call."""
        if self._is_prepared and self.scaler is not None:
            vars(self.optimizer.target)["_is_overflow"] = not (self.is_fused or step.applied)

    def divisors(self, chunks: list[Chunk]) -> list[float]:
        # Divided, not multiplied: `loss / n` is what a plain loop does, and has other bits.
        if len(chunks) == 1 or self._reduction == "sum":
            return [1.0] * len(chunks)
        sizes = [float(self._reduction(chunk.batch)) if callable(self._reduction) else chunk.size for chunk in chunks]
        total = sum(sizes)
        return [total / size if size else math.inf for size in sizes]

    def zero_grad(self) -> None:
        gradients.clear(self.optimizer.stepped)

    def compute(self, batch: Any, share: float, before_backward: BeforeBackward) -> Any:
        result = self._loss_fn(batch)
        loss, aux = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = f"tensor of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise UsageError(
                f"loss_fn returned a {found}. It must return the loss as a tensor of one element, or (loss, aux)."
            )
        loss = before_backward(loss)
        (loss if self.scaler is None else self.scaler.scale(loss)).backward()
        return aux

    def apply(self, parameters: list[torch.Tensor], norm: torch.Tensor, norm_value: float) -> None:
        if callable(self._clip):
            self._clip(parameters)
        elif self._clip:
            gradients.clip(parameters, self._clip, norm, norm_value)
        if self.scaler is None:
            self.optimizer.stepped.step()
            return
        if self.is_fused:
            self.scaler.step(self.optimizer.stepped)
        else:  # the scaler would wait for the device, to learn what the norm has shown
            self.optimizer.stepped.step()
        self.scaler.update()


def _chosen(tracked: list[OptimizerHandler], chosen: Any) -> OptimizerHandler:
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
