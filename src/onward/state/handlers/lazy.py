"""Making a lazy layer lazy again."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy


class LazyLayer:
    """A lazy layer before its first pass, which draws its weights. A retry or a rollback must draw them again."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer, self._kind, self._attributes = layer, type(layer), dict(vars(layer))
        self._tables = [(table, dict(table)) for table in self._attributes.values() if isinstance(table, dict)]
        tensors: list[Any] = [*layer._parameters.values(), *layer._buffers.values()]
        self._tensors: list[tuple[Any, type]] = [(one, type(one)) for one in tensors if is_lazy(one)]

    def restore(self) -> None:
        self._layer.__class__ = self._kind
        for table, items in [(vars(self._layer), self._attributes), *self._tables]:
            table.clear()
            table.update(items)
        for tensor, kind in self._tensors:
            if not is_lazy(tensor):
                tensor.grad, tensor.data, tensor.__class__ = None, tensor.data.new_empty(0), kind
