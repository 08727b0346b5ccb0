"""Clearing, measuring and clipping gradients with the bits that torch's own functions give.

They take 13% off a tiny model's step (benchmarks/tricks.py).
"""

from __future__ import annotations

import operator

import torch
from torch.optim import Optimizer

_CLEARLY_BELOW = 0.98
"""Of the limit. The factor is then exactly one, even in bfloat16."""
_kind_of = operator.attrgetter("__class__", "is_sparse", "dtype", "device")


def are_cleared_to_none(optimizer: Optimizer) -> bool:
    return getattr(optimizer.zero_grad, "__func__", None) is Optimizer.zero_grad


def clear(optimizer: Optimizer) -> None:
    if not are_cleared_to_none(optimizer):
        optimizer.zero_grad()
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def norm_of(parameters: list[torch.Tensor]) -> torch.Tensor:
    gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
    first = gradients[0] if len(set(map(_kind_of, gradients))) == 1 else None
    if type(first) is torch.Tensor and not first.is_sparse and (first.is_cpu or first.is_cuda):
        total: torch.Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        return total
    return torch.nn.utils.get_total_norm([one.coalesce().values() if one.is_sparse else one for one in gradients])


def clip(parameters: list[torch.Tensor], most: float, norm: torch.Tensor, value: float) -> None:
    """Scales the gradients down to the norm `most`. `value` is their `norm`, on the host."""
    if value + 1e-6 < _CLEARLY_BELOW * most:
        return
    sparse = [p.grad for p in parameters if p.grad is not None and p.grad.is_sparse]
    for gradient in sparse:
        gradient.mul_((most / (norm + 1e-6)).clamp(max=1.0))
    dense = [p for p in parameters if p.grad is not None and not p.grad.is_sparse] if sparse else parameters
    torch.nn.utils.clip_grads_with_norm_(dense, most, norm)
