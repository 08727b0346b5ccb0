"""Finding where a NaN or an infinity first appears."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from onward.state.flaws import flaw_of
from onward.state.tracked import Tracked
from onward.utils import pytree

IN_THE_INPUT = "in the input"


def _is_bad(array: Any) -> bool:
    """Masks and log-probabilities hold -inf by design."""
    if isinstance(array, np.ndarray):
        return array.dtype.kind == "f" and bool((np.isnan(array) | np.isposinf(array)).any())
    return bool(flaw_of(array)) and (array.is_sparse or array.is_complex() or not bool((array < torch.inf).all()))


def in_input(batch: Any, *, any_infinity: bool = False) -> str:
    # A batch may be an object of the user's own class.
    fields = batch if isinstance(batch, torch.Tensor | Mapping) else getattr(batch, "__dict__", None) or batch
    for path, array in pytree.arrays(fields):
        if _is_bad(array) or (any_infinity and isinstance(array, torch.Tensor) and flaw_of(array)):
            return f"{IN_THE_INPUT} (batch{path})"
    return ""


class _Watcher:
    def __init__(self, tracked: Tracked) -> None:
        self.forward = self.backward = ""
        self._stack: list[str] = []
        self._readers: dict[int, list[str]] = {}
        self._cleared: set[str] = set()
        """Modules whose output got a finite gradient."""
        self._held: list[torch.Tensor] = []
        self.hooks: list[Any] = []
        for name, module in tracked.layers().items():
            if not isinstance(module, torch.jit.ScriptModule):
                self._health(f"{name} ({type(module).__name__})", module)

    def _health(self, name: str, module: nn.Module) -> None:
        def enter(_: nn.Module, inputs: Any) -> None:
            for tensor in self._tensors(inputs):
                self._readers.setdefault(id(tensor), []).append(name)
                if not self.forward and _is_bad(tensor):
                    self.forward = (
                        f"inside {self._stack[-1]}, before {name}" if self._stack else f"in loss_fn, before {name}"
                    )
            self._stack.append(name)

        def leave(_: nn.Module, inputs: Any, output: Any) -> None:
            self._stack.pop()
            for tensor in self._tensors(output):
                if not self.forward and _is_bad(tensor):
                    self.forward = f"in the output of {name}"
                if tensor.requires_grad:
                    self.hooks.append(tensor.register_hook(self._on_gradient(id(tensor), name)))

        def on_own_gradient(gradient: torch.Tensor) -> None:
            if not self.backward and flaw_of(gradient):
                self.backward = f"in the backward pass of {name}"

        self.hooks += [module.register_forward_pre_hook(enter), module.register_forward_hook(leave)]
        self.hooks += [p.register_hook(on_own_gradient) for p in module.parameters(recurse=False) if p.requires_grad]

    def _tensors(self, value: Any) -> list[torch.Tensor]:
        tensors = [array for _, array in pytree.arrays(value) if isinstance(array, torch.Tensor)]
        self._held += tensors  # keeps their ids apart
        return tensors

    def _on_gradient(self, tensor: int, maker: str) -> Callable[[torch.Tensor], None]:
        parent = self._stack[-1] if self._stack else ""

        def look(gradient: torch.Tensor) -> None:
            if gradient is None or not flaw_of(gradient):
                self._cleared.add(maker)
            elif not self.backward:
                # What reads the tensor made its gradient: the innermost module to do so, else its parent's own code.
                readers = [name for name in self._readers.get(tensor, ()) if name in self._cleared]
                culprit = readers[-1] if readers else parent if parent in self._cleared else "the loss"
                self.backward = f"in the backward pass of {culprit}"

        return look


def locate(tracked: Tracked, batch: Any, run: Callable[[], Any], *, in_gradient: bool) -> str:
    """Returns where the first NaN appears while `run` makes the failing pass again."""
    if where := in_input(batch):
        return where
    watcher = _Watcher(tracked)
    try:
        run()
    finally:
        for hook in watcher.hooks:
            hook.remove()
    if watcher.forward:
        return in_input(batch, any_infinity=True) or watcher.forward
    return watcher.backward if in_gradient else "in the loss"
