"""`StepExecutor`, through which a session computes and applies one update."""

from __future__ import annotations

from typing import Any, Protocol

import torch

from onward.guard.micro_batch import Chunk
from onward.state.handlers.optimizer import OptimizerHandler


class StepExecutor(Protocol):
    """The arithmetic of one optimizer update. A driver supplies it, and the guard decides what is called when.

    `forward` and `backward` may be called many times, also with other batches. `apply` is called at most once.
    """

    optimizer: OptimizerHandler
    scaler: torch.amp.GradScaler | None
    """The gradient scaler, if one is in use."""

    def divisors(self, chunks: list[Chunk]) -> list[float]:
        """Returns what each chunk's loss is divided by, so that the quotients add up to the step's loss."""

    def zero_grad(self) -> None:
        """Clears the gradients."""

    def forward(self, batch: Any) -> tuple[torch.Tensor, Any]:
        """Returns the loss of a batch, and whatever else the caller wants back."""

    def backward(self, loss: torch.Tensor) -> None:
        """Adds the gradients of a loss, which the guard has scaled already if there is a scaler."""

    def apply(self, parameters: list[torch.Tensor], norm: torch.Tensor, norm_value: float) -> None:
        """Clips the gradients of `parameters`, whose norm is given on the device and on the host, and updates."""
