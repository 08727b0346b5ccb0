"""`StepExecutor`, through which a session computes and applies one update."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from onward.guard.micro_batch import Chunk
from onward.state.handlers.optimizer import OptimizerHandler

BeforeBackward = Callable[[torch.Tensor], torch.Tensor]


class Abandoned(BaseException):
    """Leaves an executor's `compute` between the forward and the backward pass."""


class StepExecutor:
    """The arithmetic of one optimizer update. A driver supplies it, and the guard decides what is called when.

    `compute` may be called many times, also with other batches. `apply` is called at most once.
    """

    optimizer: OptimizerHandler
    scaler: torch.amp.GradScaler | None = None
    """The gradient scaler, if one is in use."""
    last = True
    """Whether the update follows this batch."""
    spoil = False
    """Whether a drill wants the next loss to be NaN."""
    waits = False
    """Whether the pass is judged at once even on a device, as when the script waits for that in any case."""

    def compute(self, batch: Any, share: float, before_backward: BeforeBackward) -> Any:
        """Makes the forward and the backward pass, and sends the unscaled loss through `before_backward` in between.

        `share` is how much of the whole this `batch` is. Returns whatever else the caller wants back.
        """
        raise NotImplementedError

    def zero_grad(self) -> None:
        """Clears the gradients."""
        raise NotImplementedError

    def divisors(self, chunks: list[Chunk]) -> list[float]:
        """Returns what each chunk's loss is divided by, so that the quotients add up to the batch's loss."""
        total = sum(chunk.size for chunk in chunks)
        return [total / chunk.size for chunk in chunks]

    def apply(self, parameters: list[torch.Tensor], norm: torch.Tensor, norm_value: float) -> None:
        """Clips the gradients of `parameters`, whose norm is given on the device and on the host, and updates."""

    @property
    def reduces(self) -> bool:
        """Whether the ranks average the gradients in this batch's backward pass."""
        return True

    def handles(self, error: Exception) -> bool:
        """Tells whether the script has asked to get this error."""
        return False

    def loss_of(self, batch: Any) -> float:
        """Makes only the forward pass."""
        losses = []

        def stop(loss: torch.Tensor) -> torch.Tensor:
            losses.append(float(loss))
            raise Abandoned

        with suppress(Abandoned):
            self.compute(batch, 1.0, stop)
        return losses[0]
