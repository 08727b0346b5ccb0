"""Modules, under keys that do not depend on torch.compile or DDP wrappers."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from onward.state import sharding
from onward.state.edits import Edit, carry
from onward.state.handlers.base import EditableHandler, misfit
from onward.state.handlers.layers import Layers
from onward.state.handlers.lazy import LazyLayer
from onward.state.handlers.wrappers import plain_key
from onward.state.serialization import revive
from onward.utils import digests, pytree


class ModuleHandler(EditableHandler):
    """Handles an `nn.Module`, with the flags and buffers that its state dict leaves out."""

    kind = "module"
    target: nn.Module

    def __init__(self, name: str, target: nn.Module) -> None:
        super().__init__(name, target)
        self._layers = Layers(name, target)
        buffers, self._first_slots = self._buffers(), set(self._layers.buffer_slots)
        self._shapes = {key: buffer.shape for key, (buffer, _) in buffers.items()}
        self._scripted = {key: digests.of(buffer) for key, (buffer, stored) in buffers.items() if not stored}
        """What the script made of each buffer that the state dict leaves out."""
        self._lazy = {key: LazyLayer(layer) for key, layer in self._never_called().items()}
        self.declare()

    def key(self, live_key: str) -> str:
        return plain_key(self.target, live_key)

    def layers(self) -> Layers:
        if not self._layers.is_current():
            self._layers = Layers(self.name, self.target)
        return self._layers

    def modules(self) -> Mapping[str, nn.Module]:
        return self.layers().modules

    def parameters(self) -> Mapping[str, nn.Parameter]:
        return self.layers().parameters

    def _buffers(self) -> dict[str, tuple[torch.Tensor, bool]]:
        """Returns each buffer that has a value, and whether the state dict holds it."""
        return {
            key: (buffer, field not in owner._non_persistent_buffers_set)
            for key, (owner, field) in self.layers().buffer_slots.items()
            if (buffer := owner._buffers[field]) is not None and not is_lazy(buffer)
        }

    def settings(self) -> dict[str, Any]:
        layers = self.layers()
        return {
            "training": {key: module.training for key, module in layers.modules.items()},
            "requires_grad": {key: parameter.requires_grad for key, parameter in layers.parameters.items()},
        }

    def state(self) -> Any:
        live = self.target.state_dict()
        return OrderedDict((self.key(key), value) for key, value in live.items() if not is_lazy(value))

    def notes(self) -> dict[str, Any]:
        live = self.target.state_dict()
        buffers = self._buffers()
        unreduced = sharding.unreduced_gradients(sharding.fsdp_groups(self.target.modules()))
        return {
            **({"lost": [f"the gradients that FSDP2 had not yet reduced in {self.name}"]} if unreduced else {}),
            "metadata": {self.key(key): value for key, value in getattr(live, "_metadata", {}).items()},
            "lazy": [self.key(key) for key, value in live.items() if is_lazy(value)],
            "never_called": list(self._never_called()),
            "resized": [key for key, (one, stored) in buffers.items() if stored and self._shapes.get(key) != one.shape],
            "scratch": {key: buffer for key, (buffer, stored) in buffers.items() if not stored},
            "scripted": self._scripted,
            "empty": [
                key for key, (owner, field) in self.layers().buffer_slots.items() if owner._buffers[field] is None
            ],
            "flags": self.mark(),
        }

    def differences(self, state: Any, notes: dict[str, Any]) -> list[str]:
        live = {self.key(key): value for key, value in self.target.state_dict().items()}
        modules = self.modules()
        grown = {key for key in notes["resized"] if key.rpartition(".")[0] in modules}
        found = [f"{key}: stored, but not in the model now" for key in state if key not in live and key not in grown]
        for key, value in live.items():
            if key in grown or key in notes["lazy"] or is_lazy(value) or key.endswith("_extra_state"):
                continue
            if problem := misfit(state[key], value) if key in state else "in the model now, but not stored":
                found.append(f"{key}: {problem}")
        return [f"{self.name}.{problem}" for problem in found]

    def restore(self, state: Any, notes: dict[str, Any], edits: list[Edit], *, entering: bool) -> None:
        uncalled = {*notes.get("never_called", ()), *(key.rpartition(".")[0] for key in notes["lazy"])}
        for key in self._lazy.keys() & uncalled - self._never_called().keys():
            self._lazy[key].restore()
        self._restore_buffers(state, notes, edits)
        sharding.drop_unreduced_gradients(sharding.fsdp_groups(self.target.modules()))
        live = self.target.state_dict()
        fitting = OrderedDict()
        for live_key, value in live.items():
            if (key := self.key(live_key)) not in state:
                continue
            stored = sharding.laid_out_like(state[key], value)
            if not isinstance(value, torch.Tensor) or key.endswith("_extra_state"):
                fitting[live_key] = revive(stored)
            elif is_lazy(value) or value.shape == stored.shape:
                fitting[live_key] = stored
        for prefix in self._quantized():  # such a layer may refuse even its own state dict, once it has been called
            own = [key for key in fitting if key.startswith(prefix)]
            if all(pytree.same(fitting[key], live[key]) for key in own):
                for key in own:
                    del fitting[key]
        versions = getattr(live, "_metadata", {})
        vars(fitting)["_metadata"] = {
            key: dict(notes["metadata"].get(self.key(key), now)) for key, now in versions.items()
        }
        self.target.load_state_dict(fitting, strict=False)
        self._finish_lazy_layers(notes)
        if not entering:
            self.return_to(notes["flags"], edits)

    def drop_later_buffers(self, state: Any, notes: dict[str, Any]) -> None:
        known = self._first_slots.union(state, notes["scratch"], notes.get("empty", ()), notes["lazy"])
        slots = self.layers().buffer_slots
        live = self.state() if (later := slots.keys() - known) else {}
        for key in later:
            owner, field = slots[key]
            # A hook may store it under another key.
            if key in live or field in owner._non_persistent_buffers_set or owner._buffers[field] is None:
                delattr(owner, field)

    def _quantized(self) -> list[str]:
        """Returns how the keys of each layer with an 8-bit parameter begin."""
        packed = (key for key, one in self.target.named_parameters() if not is_lazy(one) and one.dtype == torch.int8)
        return list(dict.fromkeys(key[: key.rfind(".") + 1] for key in packed))

    def _never_called(self) -> dict[str, Any]:
        return {key: layer for key, layer in self.modules().items() if "_initialize_hook" in vars(layer)}

    def _finish_lazy_layers(self, notes: dict[str, Any]) -> None:
        """Gives a loaded lazy layer the real class that its first call would have given it."""
        for key, layer in self._never_called().items():
            if key not in notes.get("never_called", [key]) and not layer.has_uninitialized_params():
                for hook in ("_initialize_hook", "_load_hook"):
                    vars(layer).pop(hook).remove()
                layer.__class__ = layer.cls_to_become or type(layer)

    def _restore_buffers(self, state: Any, notes: dict[str, Any], edits: list[Edit]) -> None:
        """Restores the buffers that `load_state_dict` would miss or refuse: not persistent, resized, or new."""
        modules, slots = self.modules(), self.layers().buffer_slots
        for key in slots.keys() & notes.get("empty", ()):
            if key not in self._shapes:
                slots[key][0]._buffers[slots[key][1]] = None
        keys = [*notes["resized"], *((slots.keys() | self._first_slots) & state.keys())]
        for key, stored in (notes["scratch"] | {key: state[key] for key in keys}).items():
            prefix, _, field = key.rpartition(".")
            owner, scratch = modules.get(prefix), key in notes["scratch"]
            held: Any = slots[key][0]._buffers[field] if key in slots else None
            if owner is None or is_lazy(held) or (key not in slots and hasattr(owner, field)):
                continue
            before = notes.get("scripted", {}).get(key)
            if before is not None and before != self._scripted.get(key) and before == digests.of(stored):
                edits.append(Edit(f"{self.name}.{key}", _Words("as stored"), _Words("what the script makes it")))
            elif held is None:
                owner.register_buffer(field, revive(stored), persistent=not scratch)
            elif misfit(stored, held):
                if scratch or key in notes["resized"] or self._shapes.get(key) == stored.shape:
                    owner._buffers[field] = revive(stored).to(held.device)
            elif scratch and not pytree.same(held, stored := sharding.laid_out_like(stored, held)):
                if held.is_inference() or 0 in held.stride():
                    owner._buffers[field] = revive(stored).to(held.device)
                else:
                    held.detach().copy_(stored.detach())

    def mark(self) -> Any:
        now = self.settings()
        return {kind: {"declared": _off(self.declared[kind]), "now": _off(now[kind])} for kind in now}

    def return_to(self, mark: Any, edits: list[Edit]) -> None:
        flags = {}
        for kind, declared in self.declared.items():
            before, stored = ({key: key not in off for key in declared} for off in map(set, mark[kind].values()))
            found: list[Edit] = []
            flags[kind] = carry(before, declared, stored, found, self.name)
            edits.extend(Edit(f"{edit.path.rstrip('.')}.{kind}", edit.before, edit.now) for edit in found)
        for key, module in self.modules().items():
            module.training = flags["training"].get(key, module.training)
        for key, parameter in self.parameters().items():
            if parameter.requires_grad != flags["requires_grad"].get(key, parameter.requires_grad):
                parameter.requires_grad_(not parameter.requires_grad)

    def weights(self) -> Iterator[tuple[str, torch.Tensor, bool]]:
        layers = self.layers()
        for key, parameter in layers.parameters.items():
            yield f"{self.name}.{key}", parameter, True
        for key, (owner, field) in layers.buffer_slots.items():
            if (buffer := owner._buffers[field]) is not None:
                yield f"{self.name}.{key}", buffer, False


def _off(flags: dict[str, bool]) -> list[str]:
    return [key for key, on in flags.items() if not on]


class _Words(str):
    __repr__ = str.__str__
