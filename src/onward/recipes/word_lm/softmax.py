"""The output layer and its loss as one operation, whose memory does not grow with tokens × vocabulary."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

SCORES_AT_ONCE = 1 << 25


def _log_probabilities(
    states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor
) -> Iterator[tuple[slice, torch.Tensor]]:
    """Some rows at a time, all in one buffer."""
    most = max(1, SCORES_AT_ONCE // len(weight))
    buffer = states.new_empty(min(most, len(states)), len(weight))
    for start in range(0, len(states), most):
        rows = slice(start, start + most)
        scores = torch.addmm(bias, states[rows], weight.t(), out=buffer[: len(states[rows])])
        yield rows, torch.log_softmax(scores, 1, out=scores) if scores.is_cpu else scores.log_softmax(1)


@torch.no_grad()
def losses(states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Each target's negative log-probability."""
    parts = _log_probabilities(states, weight, bias)
    return torch.cat([F.nll_loss(scores, targets[rows], reduction="none") for rows, scores in parts])


class _TotalLoss(torch.autograd.Function):
    """The gradient is made in the forward pass, while the scores are at hand."""

    @staticmethod
    def forward(
        ctx: Any, states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, targets: torch.Tensor, scale: float
    ) -> torch.Tensor:
        total = states.new_zeros(())
        by_states, by_weight, by_bias = torch.empty_like(states), torch.empty_like(weight), torch.zeros_like(bias)
        for rows, scores in _log_probabilities(states, weight, bias):
            total += F.nll_loss(scores, targets[rows], reduction="sum")
            errors = scores.exp_()
            errors[torch.arange(len(errors), device=errors.device), targets[rows]] -= 1
            by_states[rows].addmm_(errors, weight, beta=0, alpha=scale)
            by_weight.addmm_(errors.t(), states[rows], beta=int(rows.start > 0), alpha=scale)
            by_bias.add_(errors.sum(0), alpha=scale)
        ctx.gradients = by_states, by_weight, by_bias
        return total * scale

    @staticmethod
    def backward(ctx: Any, outer: torch.Tensor) -> Any:
        gradients, ctx.gradients = ctx.gradients, None  # with no other owner, autograd need not copy them
        if not outer.is_cpu or outer != 1:
            gradients = [gradient.mul_(outer) for gradient in gradients]
        return *gradients, None, None


def total_loss(
    states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, targets: torch.Tensor, scale: float
) -> torch.Tensor:
    """`scale` times the sum of `losses`."""
    loss: torch.Tensor = _TotalLoss.apply(states, weight, bias, targets, scale)  # type: ignore[no-untyped-call]
    return loss


def candidates(targets: torch.Tensor, vocabulary_size: int, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Words that give an unbiased estimate of the softmax's denominator, in order, and what to add to their scores.

    The targets and the commonest words count once. A random draw from the others stands for all of those.
    """
    certain = torch.zeros(vocabulary_size, dtype=torch.bool)
    certain[: count // 2] = certain[targets.cpu()] = True
    others = (~certain).nonzero()[:, 0]
    drawn = others[torch.randperm(len(others))[: count - count // 2]]
    chosen = certain.index_fill(0, drawn, True).nonzero()[:, 0]
    offsets = ~certain[chosen] * math.log(max(1, len(others)) / max(1, len(drawn)))
    return chosen.to(targets.device), offsets.to(targets.device)
