"""A copy of the buffers from before the forward pass, and a check of them after it."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parameter import is_lazy

from onward import nested
from onward.checkpoint import shards
from onward.checkpoint.tracked import Tracked, flaw_of

_SMALL = 1 << 14


def _held_by(owner: Any, field: str) -> Any:
    return owner[field] if field in owner else None  # noqa: SIM401 (a scripted module's buffers have no `get`)


class Buffers:
    """Large buffers are mostly constant masks, and are copied only when their version counter moves.

    Small ones are always copied, since BatchNorm and `.data` change a buffer without moving it.
    """

    def __init__(self, tracked: Tracked) -> None:
        self._tracked = tracked
        self._slots: list[tuple[str, dict[str, Any], str, bool]] = []
        self._held: list[Any] | None = None
        self._copies: dict[int, torch.Tensor] = {}
        self._always: list[tuple[list[torch.Tensor], list[torch.Tensor]]] = []
        self._versions: dict[int, int] = {}
        self._checked: list[int] = []
        self.find()

    def find(self) -> None:
        """The code between two loops may have changed the model."""
        self._slots = [
            (f"{module.name}.{key}", owner._buffers, field, isinstance(owner, _NormBase))
            for module in self._tracked.modules
            for key, (owner, field) in module.buffer_slots().items()
        ]
        for name, adapter in self._tracked.adapters.items():
            if adapter.kind == "tensor" and not adapter.target.requires_grad:
                self._slots.append((name, {name: adapter.target}, name, False))
        self._held = None

    def _live(self) -> list[Any]:
        return [_held_by(owner, field) for _, owner, field, _ in self._slots]

    def save(self) -> None:
        if not self._slots and self._held is not None:
            return
        live = self._live()
        if self._held is None or not all(map(operator.is_, live, self._held)):
            self._copy_all(live)
            return
        try:
            for copies, buffers in self._always:
                torch._foreach_copy_(copies, buffers)
            for index, version in self._versions.items():
                if live[index]._version != version:
                    self._copies[index].copy_(live[index].detach())
                    self._versions[index] = live[index]._version
        except RuntimeError:  # one was resized in place
            self._copy_all(live)

    def _copy_all(self, live: list[Any]) -> None:
        usable = {
            index: buffer
            for index, buffer in enumerate(live)
            if buffer is not None and not is_lazy(buffer) and not buffer.is_sparse and not buffer.is_inference()
        }
        self._copies = {index: shards.local(buffer).detach().clone() for index, buffer in usable.items()}
        self._versions, self._checked = {}, []
        alike: dict[Any, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
        for index, buffer in usable.items():
            name, _, _, is_norm = self._slots[index]
            if is_norm or buffer.numel() <= _SMALL or shards.is_distributed(buffer):
                copies, buffers = alike.setdefault((buffer.device, buffer.dtype), ([], []))
                copies.append(self._copies[index])
                buffers.append(shards.local(buffer) if not buffer.requires_grad else buffer.detach())
            else:
                self._versions[index] = buffer._version
            if buffer.is_floating_point() and buffer.element_size() > 1 and name not in self._tracked.excused:
                self._checked.append(index)
        self._always = list(alike.values())
        self._held = [object() if is_lazy(buffer) else buffer for buffer in live]  # so that they are found once made

    def restore(self) -> None:
        assert self._held is not None
        for index, ((_, owner, field, _), held) in enumerate(zip(self._slots, self._held, strict=True)):
            if held is None or index in self._copies:
                owner[field] = held
            if index in self._copies and not nested.same(shards.local(held), copy := self._copies[index]):
                if not shards.is_distributed(held) and held.shape != copy.shape:
                    held.resize_(copy.shape)
                shards.local(held).detach().copy_(copy)

    def _changeable(self) -> dict[str, torch.Tensor]:
        assert self._held is not None
        found = {}
        for index in self._checked:
            name, owner, field, _ = self._slots[index]
            buffer = _held_by(owner, field)
            untouched = buffer is self._held[index] and self._versions.get(index, -1) == buffer._version
            if buffer is not None and not untouched:
                found[name] = shards.local(buffer)
        return found

    def magnitude(self, device: torch.device) -> torch.Tensor | None:
        """One number that is finite if they all are. It stays on the device."""
        if not self._checked or not (buffers := list(self._changeable().values())):
            return None
        return torch.stack([norm.to(device) for norm in torch._foreach_norm(buffers, 1)]).sum()

    def first_flaw(self) -> str:
        for name, buffer in self._changeable().items():
            if flaw := flaw_of(buffer):
                return f"makes the buffer {name} {flaw}"
        return ""
