"""Giving a retry the batch that the first try saw, though that has changed it in place."""

from __future__ import annotations

from collections import UserDict
from typing import Any

import numpy as np
import torch

from onward.utils import digests, pytree

_ALWAYS_COPIED = 1 << 16


def _version(array: Any) -> int:
    return digests.sampled(array) if isinstance(array, np.ndarray) or array.is_inference() else int(array._version)


class BatchUndo:
    """Notes how a batch stands before a pass.

    Args:
        batch: What the pass gets.
        copies: Whether to copy its large arrays too. Without that, a change to one is seen but cannot be undone.
    """

    def __init__(self, batch: Any, *, copies: bool) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._arrays: list[tuple[Any, int | None, Any]] = []
        self.lost = False
        """Whether `restore` has met a change that it could not undo."""
        self._note(batch, copies)

    def _note(self, node: Any, copies: bool, depth: int = 0) -> None:
        if isinstance(node, torch.Tensor | np.ndarray):
            small = type(node) in (torch.Tensor, np.ndarray) and getattr(node, "layout", torch.strided) == torch.strided
            small = small and getattr(node, "is_cpu", True) and node.nbytes <= _ALWAYS_COPIED
            self._arrays.append(
                (node, None if small else _version(node), pytree.clone(node) if small or copies else None)
            )
        elif depth < 8 and (children := pytree.children(node)) is not None:
            items = list(node) if isinstance(node, list | tuple) else [item for _, item in children]
            if isinstance(node, list | dict | UserDict):
                self._containers.append((node, items if isinstance(node, list) else dict(node)))
            for item in () if pytree.ATOMS.issuperset(map(type, items)) else items:
                self._note(item, copies, depth + 1)

    def arrays_changed(self) -> bool:
        for array, version, copy in self._arrays:
            if version is not None and (_version(array) != version if copy is None else not pytree.same(array, copy)):
                return True
        return False

    def restore(self) -> None:
        for container, items in self._containers:
            if isinstance(container, list):
                container[:] = items
            elif list(container) != list(items) or any(container[key] is not one for key, one in items.items()):
                container.clear()
                container.update(items)
        for array, version, copy in self._arrays:
            if copy is None:
                self.lost |= _version(array) != version
            elif isinstance(array, np.ndarray):
                if not pytree.same(array, copy):
                    array[...] = copy
            elif array.shape != copy.shape:
                array.data = copy.clone()
            elif not pytree.same(array, copy):
                array.detach().copy_(copy.detach())
