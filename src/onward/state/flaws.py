"""Finding the tensors that are not finite."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from onward.state.serialization import identity
from onward.utils import pytree

_LARGE = 1 << 18
_CACHED = 1 << 22
"""So many bytes are still in the processor's cache after their check."""
_SUMMED = (torch.float32, torch.float64, torch.bfloat16)
"""A sum of float16 overflows too soon."""


class CheckedCopies:
    """Checks large tensors on the host while it copies them, so that their memory is read once and not twice."""

    def __init__(self) -> None:
        self._finite: dict[tuple[Any, ...], torch.Tensor] = {}
        """Each is held, so that no other can take its address."""

    def copy(self, place: torch.Tensor, tensor: torch.Tensor) -> None:
        if not (tensor.is_cpu and tensor.dtype in _SUMMED and tensor.nbytes >= _LARGE and tensor.is_contiguous()):
            place.copy_(tensor)
            return
        total, count = 0.0, _CACHED // tensor.element_size()
        for target, part in zip(place.view(-1).split(count), tensor.view(-1).split(count), strict=True):
            total += part.sum().item()
            target.copy_(part)
        if math.isfinite(total):
            self._finite[identity(tensor)] = tensor

    def found_finite(self, tensor: torch.Tensor) -> bool:
        """The answer holds only until the script runs again."""
        plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
        return plain and identity(tensor) in self._finite


def _sums(tensors: Sequence[torch.Tensor]) -> list[float]:
    """Sums each tensor, with one wait for each device. A finite sum proves a tensor finite."""
    by_device: dict[torch.device, dict[int, torch.Tensor]] = {}
    for index, tensor in enumerate(tensors):
        values = _real_values(tensor)
        total = values.sum(dtype=torch.float32) if values.element_size() > 1 else values.float().sum()
        by_device.setdefault(total.device, {})[index] = total
    found: dict[int, float] = {}
    for totals in by_device.values():
        found.update(zip(totals, torch.stack(list(totals.values())).tolist(), strict=True))
    return [found[index] for index in range(len(tensors))]


def _real_values(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor.detach()
    values = values._values() if values.is_sparse else values
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def flaw_of(tensor: torch.Tensor) -> str:
    """Returns "NaN", "infinite" or nothing."""
    parts = [_real_values(part) for part in pytree.plain_tensors(tensor)]
    parts = [part.float() if part.element_size() == 1 else part for part in parts if part.is_floating_point()]
    return "NaN" if any(one.isnan().any() for one in parts) else "infinite" * any(one.isinf().any() for one in parts)


def flaws_among(named: Iterable[tuple[str, torch.Tensor]], copies: CheckedCopies | None = None) -> dict[str, str]:
    """Returns the tensors that are not finite, and how."""
    parts = [
        (name, part)
        for name, tensor in named
        if not is_lazy(tensor)
        for part in pytree.plain_tensors(tensor)
        if (part.is_floating_point() or part.is_complex()) and not (copies and copies.found_finite(part))
    ]
    totals = _sums([part for _, part in parts])
    suspects = (named_part for named_part, total in zip(parts, totals, strict=True) if not math.isfinite(total))
    return {name: flaw for name, part in suspects if (flaw := flaw_of(part))}
