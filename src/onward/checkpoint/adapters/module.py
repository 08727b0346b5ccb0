"""Modules, under keys that do not depend on torch.compile or DDP wrappers."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from onward.checkpoint import shards
from onward.checkpoint.adapters.base import Editable, misfit
from onward.checkpoint.edits import Edit, carry
from onward.checkpoint.tree import revive

# By class name, since importing the compiler takes seconds.
_WRAPPERS = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}


def _wrapped_child(module: nn.Module | None) -> str | None:
    ours = (kind for kind in type(module).__mro__ if kind.__module__.startswith("torch."))
    return next((_WRAPPERS[kind.__name__] for kind in ours if kind.__name__ in _WRAPPERS), None)


def plain_key(root: nn.Module, key: str) -> str:
    """Wrappers are told by type, because a user's own child may be called "module"."""
    module: nn.Module | None = root
    kept = []
    for segment in key.split("."):
        while module is not None and (inner := _wrapped_child(module)) and inner != segment:
            module = module._modules[inner]  # some wrappers already hide their prefix
        if _wrapped_child(module) != segment:
            kept.append(segment)
        module = module._modules[segment] if module is not None and segment in module._modules else None
    return ".".join(kept)


class ModuleAdapter(Editable):
    kind = "module"
    target: nn.Module

    def __init__(self, name: str, target: nn.Module) -> None:
        super().__init__(name, target)
        self._keys: dict[str, str] = {}
        self._at_entry = {key: _stamp(owner._buffers[field]) for key, (owner, field) in self.buffer_slots().items()}
        self.declare()

    def key(self, live_key: str) -> str:
        if live_key not in self._keys:
            self._keys[live_key] = plain_key(self.target, live_key)
        return self._keys[live_key]

    def modules(self) -> dict[str, nn.Module]:
        return {self.key(key): module for key, module in self.target.named_modules()}

    def parameters(self) -> dict[str, nn.Parameter]:
        return {self.key(key): parameter for key, parameter in self.target.named_parameters()}

    def is_compiled(self) -> bool:
        return any(_wrapped_child(m) == "_orig_mod" or m._compiled_call_impl for m in self.target.modules())

    def buffer_slots(self) -> dict[str, tuple[nn.Module, str]]:
        return {
            f"{prefix}.{field}".lstrip("."): (module, field)
            for prefix, module in self.modules().items()
            for field in module._buffers.keys()  # noqa: SIM118 (a scripted module's is no dict)
        }

    def settings(self) -> dict[str, Any]:
        return {
            "training": {key: module.training for key, module in self.modules().items()},
            "requires_grad": {key: parameter.requires_grad for key, parameter in self.parameters().items()},
        }

    def state(self) -> Any:
        live = self.target.state_dict()
        return OrderedDict((self.key(key), value) for key, value in live.items() if not is_lazy(value))

    def notes(self) -> dict[str, Any]:
        live = self.target.state_dict()
        resized, scratch = [], {}
        for key, (owner, field) in self.buffer_slots().items():
            buffer, first = owner._buffers[field], self._at_entry.get(key)
            if buffer is None or is_lazy(buffer):
                continue
            if field in owner._non_persistent_buffers_set:
                if _stamp(buffer) != first:  # constant ones, such as masks, can be large
                    scratch[key] = buffer
            elif first is None or first[0] != buffer.shape:
                resized.append(key)
        return {
            "metadata": {self.key(key): value for key, value in getattr(live, "_metadata", {}).items()},
            "lazy": [self.key(key) for key, value in live.items() if is_lazy(value)],
            "resized": resized,
            "scratch": scratch,
            "flags": self.mark(),
        }

    def differences(self, state: Any, notes: dict[str, Any]) -> list[str]:
        live = {self.key(key): value for key, value in self.target.state_dict().items()}
        grown = set(notes["resized"]) & self.buffer_slots().keys()
        found = [f"{key}: stored, but not in the model now" for key in state if key not in live and key not in grown]
        for key, value in live.items():
            if key in grown or key in notes["lazy"] or is_lazy(value):
                continue
            if problem := misfit(state[key], value) if key in state else "in the model now, but not stored":
                found.append(f"{key}: {problem}")
        return [f"{self.name}.{problem}" for problem in found]

    def restore(self, state: Any, notes: dict[str, Any], edits: list[Edit], *, entering: bool) -> None:
        slots = self.buffer_slots()
        for key, stored in (notes["scratch"] | {key: state[key] for key in slots.keys() & state.keys()}).items():
            owner, field = slots.get(key, (None, ""))
            held: Any = owner._buffers[field] if owner is not None else None
            if owner is None or is_lazy(held):
                continue
            first = self._at_entry.get(key)
            back_to_first = first is not None and first[0] == stored.shape and misfit(stored, held)
            if key in notes["scratch"] or key in notes["resized"] or back_to_first:
                owner._buffers[field] = revive(stored) if held is None else revive(stored).to(held.device)
        live = self.target.state_dict()
        fitting = OrderedDict()
        for live_key, value in live.items():
            if (key := self.key(live_key)) not in state:
                continue
            stored = shards.laid_out_like(state[key], value)
            if not isinstance(value, torch.Tensor):
                fitting[live_key] = revive(stored)
            elif is_lazy(value) or value.shape == stored.shape:
                fitting[live_key] = stored
        versions = getattr(live, "_metadata", {})
        vars(fitting)["_metadata"] = {
            key: dict(notes["metadata"].get(self.key(key), now)) for key, now in versions.items()
        }
        self.target.load_state_dict(fitting, strict=False)
        if not entering:
            self.return_to(notes["flags"], edits)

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
        for key, parameter in self.parameters().items():
            yield f"{self.name}.{key}", parameter, True
        for key, (owner, field) in self.buffer_slots().items():
            if (buffer := owner._buffers[field]) is not None:
                yield f"{self.name}.{key}", buffer, False


def _off(flags: dict[str, bool]) -> list[str]:
    return [key for key, on in flags.items() if not on]


def _stamp(buffer: torch.Tensor | None) -> tuple[Any, ...] | None:
    if buffer is None or is_lazy(buffer):
        return None
    return buffer.shape, id(buffer), 0 if buffer.is_inference() else buffer._version
