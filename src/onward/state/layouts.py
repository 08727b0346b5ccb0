"""How weights lie in memory, which `load_state_dict` leaves as it finds it and `.data =` can change.

A weight that shares another's memory follows its updates, and the order of its dimensions decides a sum's last bits.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from onward.state.handlers.module import ModuleHandler

Layout = tuple[str, tuple[int, ...]]
"""The first weight that has this memory, and the order of its dimensions unless that is the usual one."""


def _plain_weights(modules: Iterable[ModuleHandler]) -> dict[str, torch.Tensor]:
    return {
        name: one
        for module in modules
        for name, one, _ in module.weights()
        if type(one) in (torch.Tensor, nn.Parameter) and one.layout == torch.strided and not one.is_nested
        if not (one.is_meta or one.is_quantized or one.is_inference()) and one.numel() and one.data_ptr()
    }


def _order_of(tensor: torch.Tensor) -> tuple[int, ...]:
    return () if tensor.is_contiguous() or 0 in tensor.stride() else tuple(tensor.dim_order())


def _memory_of(tensor: torch.Tensor) -> Any:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _layouts(weights: Mapping[str, torch.Tensor]) -> dict[str, Layout]:
    owners: dict[Any, str] = {}
    return {name: (owners.setdefault(_memory_of(one), name), _order_of(one)) for name, one in weights.items()}


class Layouts:
    """Notes how the modules' weights lie on entering the run."""

    def __init__(self, modules: list[ModuleHandler]) -> None:
        self._modules, self._first = modules, _layouts(_plain_weights(modules))

    def changes(self) -> dict[str, Layout]:
        now = _layouts(_plain_weights(self._modules))
        return {name: one for name, one in now.items() if one != self._first.get(name, (name, ()))}

    def restore(self, changes: Mapping[str, Any]) -> None:
        """Lays the weights out as they were when `changes` was called. Those that come to share memory need loading."""
        weights = _plain_weights(self._modules)
        for name, now in _layouts(weights).items():
            owner, order = changes.get(name) or self._first.get(name, (name, ()))
            one, other = weights[name], weights.get(owner, weights[name])
            if owner != name:
                fits = (other.shape, other.dtype, other.device) == (one.shape, one.dtype, one.device)
                if fits and _memory_of(other) != _memory_of(one):
                    one.data = other.data
            elif now != (name, tuple(order)) and len(order) in (0, one.dim()):
                own = torch.empty_permuted(one.shape, order or [*range(one.dim())], dtype=one.dtype, device=one.device)
                one.data = own.copy_(one.detach())
