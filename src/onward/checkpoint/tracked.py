"""The user's tracked objects, as one state to capture, check and restore."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from onward import nested, randomness
from onward.checkpoint import shards, tree
from onward.checkpoint.adapters.base import (
    Adapter,
    GeneratorAdapter,
    ScalerAdapter,
    StateAdapter,
    TensorAdapter,
    misfit,
)
from onward.checkpoint.adapters.module import ModuleAdapter
from onward.checkpoint.adapters.optimizer import OptimizerAdapter, SchedulerAdapter
from onward.checkpoint.edits import Edit
from onward.errors import UsageError
from onward.state import State

_SIMPLE: list[tuple[Any, type[Adapter]]] = [
    (nn.Module, ModuleAdapter),
    (torch.Tensor, TensorAdapter),
    (State, StateAdapter),
    (randomness.GENERATOR_TYPES, GeneratorAdapter),
    (torch.amp.GradScaler, ScalerAdapter),
]


def sums(tensors: Sequence[torch.Tensor]) -> list[float]:
    """One pass over each tensor and one wait for each device. A finite sum proves a tensor finite."""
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
    values = shards.local(tensor).detach()
    values = values._values() if values.is_sparse else values
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def flaw_of(tensor: torch.Tensor) -> str:
    """Returns "NaN", "infinite" or nothing."""
    values = _real_values(tensor)
    if not values.is_floating_point():
        return ""
    values = values.float() if values.element_size() == 1 else values
    return "NaN" if values.isnan().any() else "infinite" if values.isinf().any() else ""


def _is_among(tensor: torch.Tensor, identities: Collection[Any]) -> bool:
    ordinary = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    return ordinary and tree.identity(tensor) in identities


class Tracked:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        if not isinstance(objects, Mapping) or not all(isinstance(name, str) for name in objects):
            raise UsageError("Name the objects to track, as in Run(directory, dict(model=model, optimizer=optimizer)).")
        self.adapters: dict[str, Adapter] = {}
        self.modules: list[ModuleAdapter] = []
        self.optimizers: list[OptimizerAdapter] = []
        self.excused: dict[str, str] = {}
        """Tensors that were not finite to begin with, such as masks of -inf, and how."""
        # Each kind is restored after those that it refers to.
        later = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
        for name, target in sorted(objects.items(), key=lambda item: [isinstance(item[1], k) for k in later[::-1]]):
            if target is not None:
                adapter = self.adapters[name] = self._adapt(name, target)
                self.modules += [adapter] if isinstance(adapter, ModuleAdapter) else []
                self.optimizers += [adapter] if isinstance(adapter, OptimizerAdapter) else []
        self._undoable = [a for a in self.adapters.values() if isinstance(a, StateAdapter | GeneratorAdapter)]
        randomness.note_devices(list(self.parameters().values()))

    def _adapt(self, name: str, target: Any) -> Adapter:
        for kind, adapter in _SIMPLE:
            if isinstance(target, kind):
                return adapter(name, target)
        if isinstance(target, torch.optim.Optimizer):
            return OptimizerAdapter(name, target, self.parameters)
        if isinstance(target, torch.optim.lr_scheduler.LRScheduler):
            owner = next((one for one in self.optimizers if one.target is getattr(target, "optimizer", None)), None)
            return SchedulerAdapter(name, target, owner)
        if callable(getattr(target, "state_dict", None)) and callable(getattr(target, "load_state_dict", None)):
            return Adapter(name, target)
        raise UsageError(
            f"{name} is a {type(target).__name__}, which cannot be tracked: it has no state_dict and load_state_dict. "
            f"Keep loose values in a State, as in state = onward.State({name}=...), and track that."
        )

    def of_kind(self, kind: str) -> list[Any]:
        return [adapter.target for adapter in self.adapters.values() if adapter.kind == kind]

    def parameters(self) -> dict[str, torch.Tensor]:
        named: dict[str, torch.Tensor] = {}
        for module in self.modules:
            named |= {f"{module.name}.{key}": parameter for key, parameter in module.parameters().items()}
        return named | {name: one.target for name, one in self.adapters.items() if isinstance(one, TensorAdapter)}

    def capture(self) -> dict[str, Any]:
        return {
            "tracked": {name: adapter.state() for name, adapter in self.adapters.items()},
            "notes": {name: {"kind": adapter.kind, **adapter.notes()} for name, adapter in self.adapters.items()},
            "excused": self.excused,
            "random": randomness.capture(),
        }

    def strays(self) -> list[str]:
        """Optimizers that train parameters which no tracked object holds."""
        if not any(optimizer.loose for optimizer in self.optimizers):
            return []
        states = [adapter.state() for adapter in self.adapters.values() if adapter.kind in ("object", "state")]
        held = {leaf.data_ptr() for _, leaf in nested.leaves(states) if isinstance(leaf, torch.Tensor)}
        return [one.name for one in self.optimizers if any(p.data_ptr() not in held for p in one.loose.values())]

    def expected_optimizer_bytes(self) -> int:
        """A guess at the state that optimizers make at their first step."""
        total = 0
        for optimizer in (adapter.target for adapter in self.optimizers if not adapter.target.state):
            for group in optimizer.param_groups:
                copies = bool(group.get("momentum")) if isinstance(optimizer, torch.optim.SGD) else 2
                total += copies * sum(p.nbytes for p in group["params"] if p.requires_grad and not is_lazy(p))
        return total

    def differences(self, stored: Mapping[str, Any]) -> list[str]:
        found = [f"{name}: stored, but not tracked now" for name in stored["tracked"] if name not in self.adapters]
        for name, adapter in self.adapters.items():
            notes = stored["notes"].get(name)
            if notes is None:
                found.append(f"{name}: tracked now, but not stored")
            elif notes["kind"] != adapter.kind:
                found.append(f"{name}: stored a {notes['kind']}, now a {adapter.kind}")
            else:
                found += adapter.differences(stored["tracked"][name], notes)
        return found

    def restore(self, stored: Mapping[str, Any], *, entering: bool = False) -> list[Edit]:
        edits: list[Edit] = []
        reshaped = self._reshaped(stored)
        for name, adapter in self.adapters.items():
            if (notes := stored["notes"].get(name)) and notes["kind"] == adapter.kind:
                adapter.restore(stored["tracked"][name], notes | {"reshaped": reshaped}, edits, entering=entering)
        self.excused = self.excused | stored["excused"]
        if not entering:
            randomness.restore(stored["random"])
        return edits

    def _reshaped(self, stored: Mapping[str, Any]) -> set[str]:
        """Parameters whose stored optimizer state is of no use, once the user has accepted a changed model."""
        before = dict(stored["tracked"])
        for module in self.modules:
            if stored["notes"].get(module.name, {}).get("kind") == module.kind:
                before |= {f"{module.name}.{key}": value for key, value in stored["tracked"][module.name].items()}
        return {name for name, now in self.parameters().items() if not is_lazy(now) and misfit(before.get(name), now)}

    def observe(self, *, outside_loops: bool = False) -> None:
        for optimizer in self.optimizers:
            optimizer.observe(outside_loops=outside_loops)

    def mark(self, adapters: Iterable[Adapter] | None = None) -> dict[str, Any]:
        """Everything but the weights: what code between two iterators saw, so that it can see it again."""
        chosen = self.adapters.values() if adapters is None else adapters
        marks = {adapter.name: (adapter.kind, adapter.mark()) for adapter in chosen}
        return {"random": randomness.capture(), "marks": marks}

    def mark_step(self) -> dict[str, Any]:
        """What a forward pass may change, other than buffers."""
        return self.mark(self._undoable)

    def return_to(self, mark: Mapping[str, Any]) -> None:
        for name, adapter in self.adapters.items():
            kind, held = mark["marks"].get(name, (None, None))
            if kind == adapter.kind and held is not None:
                adapter.return_to(held, [])
        randomness.restore(mark["random"])

    def _weights(self) -> list[tuple[str, torch.Tensor, bool]]:
        return [
            (name, tensor, replicable)
            for adapter in self.adapters.values()
            for name, tensor, replicable in adapter.weights()
            if not is_lazy(tensor) and (tensor.is_floating_point() or tensor.is_complex())
        ]

    def flaws(self, finite: Collection[Any] = ()) -> dict[str, str]:
        """Weights, buffers and optimizer state that are not finite, by name. `finite` has identities to pass over."""
        weights = [one for one in self._weights() if not (finite and _is_among(one[1], finite))]
        totals = sums([tensor for _, tensor, _ in weights])
        found = {
            name: flaw_of(tensor) for (name, tensor, _), t in zip(weights, totals, strict=True) if not math.isfinite(t)
        }
        return {name: flaw for name, flaw in found.items() if flaw and self.excused.get(name) not in (flaw, "NaN")}

    def excuse_present_flaws(self) -> None:
        learnt = {name for name, _, replicable in self._weights() if replicable}
        self.excused |= {name: flaw for name, flaw in self.flaws().items() if flaw != "NaN" or name not in learnt}

    def replicas(self) -> dict[str, tuple[tuple[Any, ...], tuple[float, float]]]:
        """Each tensor that other ranks may hold too: its identity, and a signature to compare with theirs."""
        weights = [
            (name, tensor.detach())
            for name, tensor, replicable in self._weights()
            if replicable and not shards.is_distributed(tensor) and not tensor.is_sparse and tensor.numel() > 64
        ]
        whole = sums([tensor for _, tensor in weights])
        sampled = sums([tensor.flatten()[::7] for _, tensor in weights])
        return {
            name: (tree.identity(tensor), (a, b)) for (name, tensor), a, b in zip(weights, whole, sampled, strict=True)
        }

    def close(self) -> None:
        for adapter in self.adapters.values():
            adapter.close()
