"""Learning-rate schedulers, and what an edit to one means in mid-run."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from onward.state import rng
from onward.state.edits import Edit, carry
from onward.state.handlers.base import EditableHandler
from onward.state.handlers.optimizer import OptimizerHandler
from onward.state.serialization import revive
from onward.state.third_party import Packer
from onward.utils import pytree

_PER_GROUP = frozenset(
    {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums", "base_values"}
)
_LENGTHS = (".T_max", ".total_iters", ".total_steps", ".T_0", "._milestones")


def inner_scheduler(target: Any) -> Any:
    """Returns the scheduler inside Accelerate's wrapper, which is not one."""
    inner = getattr(target, "__dict__", {}).get("scheduler")
    return inner if isinstance(inner, LRScheduler) and not isinstance(target, LRScheduler) else target


def is_scheduler(target: Any) -> bool:
    """Tells whether it acts as one, as timm's do: it holds an optimizer and no model, and has a `step`."""
    held = getattr(inner_scheduler(target), "__dict__", {})
    drives = isinstance(held.get("optimizer"), Optimizer) and hasattr(target, "step")
    alone = not hasattr(target, "param_groups") and not any(isinstance(one, torch.nn.Module) for one in held.values())
    return isinstance(target, LRScheduler) or (drives and alone and hasattr(target, "load_state_dict"))


class SchedulerHandler(EditableHandler):
    """A scheduler's state is mostly its whole `__dict__`. The code in there is left out, and the live one's is kept."""

    def __init__(self, name: str, target: Any, optimizer: OptimizerHandler | None) -> None:
        super().__init__(name, target)
        self.kind = "scheduler" if isinstance(target, LRScheduler) else "object"
        self._optimizer, self._packer = optimizer, Packer(type(target))
        self._first_rates = [pytree.clone(group["lr"]) for group in self._groups() if "lr" in group]
        self.declare()

    def _groups(self) -> list[dict[str, Any]]:
        optimizer = getattr(inner_scheduler(self.target), "optimizer", None)
        return list(getattr(optimizer, "param_groups", ()))

    def settings(self) -> Any:
        return pytree.clone(self.state())

    def declare_as(self, earlier: Any) -> None:
        super().declare_as(earlier)
        self._first_rates = earlier._first_rates

    def has_stepped(self) -> bool:
        steps = getattr(inner_scheduler(self.target), "last_epoch", None)
        return type(steps) is int and steps > 0

    def declared_in(self, notes: dict[str, Any]) -> Any:
        return revive(notes["declared"]) if "declared" in notes and not self.differences(None, notes) else self.declared

    def notes(self) -> dict[str, Any]:
        return {"declared": self.declared, "class": type(self.target).__name__}

    def differences(self, state: Any, notes: dict[str, Any]) -> list[str]:
        now = type(self.target).__name__
        return [] if notes.get("class", now) == now else [f"{self.name}: stored {notes['class']}, now {now}"]

    def mark(self) -> Any:
        return {"state": self.settings(), "notes": self.notes()}

    def return_to(self, mark: Any, edits: list[Edit]) -> None:
        self.restore(mark["state"], mark["notes"], edits, entering=False)

    def restore(self, state: Any, notes: dict[str, Any], edits: list[Edit], *, entering: bool) -> None:
        if self.differences(state, notes):
            return
        order = self._optimizer.order if self._optimizer else []
        found: list[Edit] = []
        before = _reordered(notes["declared"], order) if "declared" in notes else self.declared
        merged = carry(before, self.declared, _reordered(state, order), found, self.name)
        rates = [edit for edit in found if any(key in edit.path for key in (".base_lrs", "._last_lr", ".base_values"))]
        edits.extend(edit for edit in found if edit not in rates)  # the optimizer announces those
        if rates and "_last_lr" in merged:
            merged["_last_lr"] = [pytree.clone(group["lr"]) for group in self._groups()]
        scheduler = inner_scheduler(self.target)
        stretched = any(length in edit.path for edit in found for length in _LENGTHS)
        if stretched and isinstance(scheduler, LRScheduler) and len(self._first_rates) == len(self._groups()):
            self._follow_anew(scheduler, merged["last_epoch"])
            return
        self._load(merged)
        if type(scheduler) is LambdaLR and not rates:
            self._follow_function(scheduler, edits)

    def _load(self, state: Any) -> None:
        self.target.load_state_dict(self._packer.unpack(revive(state), self.target.state_dict()))

    def _follow_anew(self, scheduler: LRScheduler, steps: int) -> None:
        """Works the rate out again from the first step, since a schedule that has reached 0 would stay there."""
        self._load(self.declared)
        self._set_rates(self._first_rates)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for _ in range(min(steps, getattr(scheduler, "total_steps", steps)) - scheduler.last_epoch):
                scheduler.step()

    def _follow_function(self, scheduler: Any, edits: list[Edit]) -> None:
        """Takes a LambdaLR's rate from its function, where an edit shows only in the rate that it gives."""
        stored, groups = scheduler.get_last_lr(), self._groups()
        if len(groups) != len(scheduler.lr_lambdas) or any(float(rate) for rate in stored):
            return
        with rng.Preserved():
            pairs = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
            rates = [base * function(scheduler.last_epoch) for base, function in pairs]
        if any(map(float, rates)) and pytree.same([group["lr"] for group in groups], stored):
            edits.append(Edit(f"{self.name}'s rate", float(stored[0]), float(rates[0])))
            self._set_rates(rates)
            scheduler._last_lr = rates

    def _set_rates(self, rates: list[Any]) -> None:
        for group, rate in zip(self._groups(), rates, strict=True):
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(float(rate))
            else:
                group["lr"] = rate


def _reordered(state: Any, order: list[int]) -> Any:
    if isinstance(state, list):
        return [_reordered(item, order) for item in state]
    if type(state) is not dict:
        return state
    reordered = {key: _reordered(value, order) for key, value in state.items()}
    for key in _PER_GROUP & state.keys():
        if isinstance(values := state[key], list) and values:
            reordered[key] = [values[number] for number in order if number < len(values)]
            reordered[key] += [value for number, value in enumerate(values) if number not in order]
    return reordered
