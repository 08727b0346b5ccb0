"""Optimizers, matched by parameter name.

Another library's optimizer is loaded by its own `load_state_dict`. What that leaves out, or casts, is then put back.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from onward.state import sharding
from onward.state.edits import Edit
from onward.state.handlers import idle_states, wrapped_optimizers
from onward.state.handlers.base import copy_into, misfit, restore_gradient
from onward.state.handlers.groups import MEMBERSHIP, GroupsHandler
from onward.state.serialization import revive
from onward.state.third_party import has_code


class OptimizerHandler(GroupsHandler):
    """Handles an optimizer, whose state it matches to parameters by their names."""

    kind = "optimizer"

    def __init__(
        self, name: str, target: Optimizer, named: Callable[[], dict[str, torch.Tensor]], variables: Mapping[int, str]
    ) -> None:
        self.stepped: Optimizer = wrapped_optimizers.without_accelerate(target)
        """The optimizer whose `step` makes the update."""
        self.spent = False
        """Whether this step's gradients have been used. If not, they are being accumulated and must be stored."""
        self.keeps_gradients: bool | None = None
        """Whether the loop has been seen to carry a gradient's tensor from one update to the next."""
        self._last_gradient: weakref.ref[torch.Tensor] | None = None
        self._hook = None
        if hasattr(self.stepped, "_optimizer_step_post_hooks"):  # wrappers often skip Optimizer.__init__
            self._hook = self.stepped.register_step_post_hook(self._after_update)
        super().__init__(name, target, named, variables)

    @property
    def has_hooks(self) -> bool:
        """Whether the script has registered hooks on its `step`."""
        hooks = [*self.stepped._optimizer_step_pre_hooks.values(), *self.stepped._optimizer_step_post_hooks.values()]
        return any(hook != self._after_update for hook in hooks)

    def _after_update(self, *_: Any) -> None:
        self.spent = True
        if self.keeps_gradients:
            return
        for group in self.target.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    if self._last_gradient is not None:
                        self.keeps_gradients = self._last_gradient() is gradient
                    self._last_gradient = weakref.ref(gradient)
                    return

    def has_stepped(self) -> bool:
        return bool(getattr(self.stepped, "state", None))

    def state(self) -> Any:
        self._name_parameters()
        with idle_states.hidden(own := wrapped_optimizers.own_part(self.target)):
            return self._packer.pack(own.state_dict())

    def notes(self) -> dict[str, Any]:
        mark = self.mark()
        needed = not self.spent or self.keeps_gradients is not False
        held = [name for group in mark["groups"] for name in group["members"]] if needed else []
        idle = {self._names.get(id(key)): one for key, one in idle_states.of(self.stepped).items()}
        idle = {name: idle_states.with_devices(self._packer.pack(one)) for name, one in idle.items() if name}
        return {
            **({"idle": idle} if idle else {}),
            "mark": mark,
            "class": type(self.target).__name__,
            "gradients": {name: grad for name in held if (grad := self._parameters[name].grad) is not None},
            "loose": self.loose,
            "known_by": self._known_by,
            "inside": self._packer.pack(wrapped_optimizers.capture(self.target, self._names)),
            "partitions": wrapped_optimizers.partitions(self.target),
            "overflowed": self.stepped is not self.target and vars(self.target)["_is_overflow"],
        }

    def differences(self, state: Any, notes: dict[str, Any]) -> list[str]:
        if notes["class"] != type(self.target).__name__:
            return [f"{self.name}: stored {notes['class']}, now {type(self.target).__name__}"]
        if (before := notes.get("partitions")) != (now := wrapped_optimizers.partitions(self.target)):
            return [f"{self.name}: its state was shared out among {before} ranks, and there are now {now}"]
        self._match_loose(notes.get("known_by", {}))
        problems = {name: misfit(stored, self.loose.get(name)) for name, stored in notes["loose"].items()}
        return [f"{self.name}, parameter {name}: {problem}" for name, problem in problems.items() if problem]

    def has_layout_of(self, notes: dict[str, Any]) -> bool:
        """Tells whether its state dict is torch's own, and numbers the parameters as the stored one does."""
        members = [group["members"] for group in notes["mark"]["groups"]]
        same = notes["class"] == type(self.target).__name__ and wrapped_optimizers.is_stock(self.target)
        return same and members == self._grouping()

    def restore(self, state: Any, notes: dict[str, Any], edits: list[Edit], *, entering: bool) -> None:
        if notes["class"] != type(self.target).__name__:
            return
        self.return_to(notes["mark"], edits, entering=entering)
        members = {name for group in notes["mark"]["groups"] for name in group["members"]}
        if entering and notes["restructured"] and not members <= self._parameters.keys():
            return  # the script has yet to change its model
        with torch.no_grad():
            for name, stored in notes["loose"].items():
                if name in self.loose and not misfit(stored, self.loose[name]):
                    self.loose[name].copy_(sharding.laid_out_like(stored, self.loose[name]))
        captured = self._state_that_a_graph_may_use()
        self._load(state, notes)
        for name, idle in notes.get("idle", {}).items():
            if (one := self._parameters.get(name)) is not None and name not in notes["reshaped"]:
                self.stepped.state[one] = self._packer.unpack(idle_states.placed(idle, one), None)
        for parameter, earlier in captured.items():
            loaded = self.stepped.state.get(parameter, {})
            loaded.update({key: one for key, one in earlier.items() if copy_into(one, loaded.get(key))})
        self.return_to(notes["mark"], [], entering=entering)  # loading has overwritten the script's edits
        for name, parameter in self._parameters.items():
            if name in self.declared:
                restore_gradient(parameter, None if name in notes["reshaped"] else notes["gradients"].get(name))
        self.spent = False
        if self.stepped is not self.target:  # a prepared scheduler asks this before it steps
            vars(self.target)["_is_overflow"] = notes.get("overflowed", False)
        vars(self.stepped)["_opt_called"] = True  # else a scheduler warns that it was stepped before its optimizer

    def _state_that_a_graph_may_use(self) -> dict[torch.Tensor, dict[str, Any]]:
        """Returns the state that must stay where it is. Any other is freed before its copy arrives."""
        optimizer = self.stepped
        always = isinstance(optimizer, torch.optim.SGD)  # it can be captured, and has no such option
        held = (one for group in optimizer.param_groups if group.get("capturable", always) for one in group["params"])
        return {one: dict(optimizer.state[one]) for one in held if one in optimizer.state}

    def _load(self, state: Any, notes: dict[str, Any]) -> None:
        optimizer, stock = self.target, wrapped_optimizers.is_stock(self.target)
        stored_members = [group["members"] for group in notes["mark"]["groups"]]
        unfit, same_order = notes.get("reshaped", ()), stored_members == self._grouping()
        by_name = _states_by_name(state, stored_members) if not notes.get("partitions") else None
        with wrapped_optimizers.keeping_identities(optimizer, self.declared.values()):
            if stock:
                optimizer.state.clear()  # frees the device's memory before the copy arrives
            if by_name is not None:
                by_name = {name: one for name, one in by_name.items() if name not in unfit}
                self._load_own(self._rearranged(state, by_name, stored_members), copy=not stock)
            elif same_order and not unfit and not notes.get("partitions"):
                self._load_own(state, copy=True)
        inside = notes.get("inside") or {"": {"state": by_name or {}, "partial": not stock}}
        wrapped_optimizers.restore(optimizer, inside, self._parameters, unfit, self._packer)

    def _load_own(self, state: Any, *, copy: bool) -> None:
        """Loads a state dict. Without `copy` the optimizer gets views of the checkpoint's file, to be replaced."""
        with idle_states.hidden(self.target):
            live = self.target.state_dict() if has_code(state) else None
        self.target.load_state_dict(self._packer.unpack(revive(state) if copy else state, live))

    def _rearranged(self, state: Any, by_name: dict[str, Any], members: list[list[str]]) -> Any:
        """Returns a state in torch's layout, for the groups that the optimizer has now."""
        states, arranged = {key: one for key, one in state["state"].items() if not isinstance(key, int)}, []
        count = itertools.count()
        for group, number in zip(self.target.param_groups, self.order, strict=True):
            indices = [next(count) for _ in group["params"]]
            known = number < len(members) and not set(members[number]).isdisjoint(self._members(group))
            settings = self._packer.pack(group)
            if known:  # what training has added since, such as a count of steps, goes
                declared = self.declared[self._members(group)[0]]
                settings = {key: settings[key] for key in settings if key in declared} | state["param_groups"][number]
            arranged.append(settings | {key: group[key] for key in group.keys() & MEMBERSHIP} | {"params": indices})
            for index, parameter, name in zip(indices, group["params"], self._members(group), strict=True):
                if name in by_name:
                    states[index] = wrapped_optimizers.laid_out(by_name[name], parameter)
        return {**state, "state": states, "param_groups": arranged}

    def weights(self) -> Iterator[tuple[str, torch.Tensor, bool]]:
        for name, parameter in self.loose.items():
            yield f"{self.name}, parameter {name}", parameter, True
        for optimizer in wrapped_optimizers.family(self.target).values():
            for parameter, state in vars(optimizer).get("state", {}).items():
                for key, value in state.items() if isinstance(state, dict) else ():
                    if isinstance(value, torch.Tensor):
                        yield f"{self.name}'s {key} of {self._names.get(id(parameter), 'a parameter')}", value, True

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        super().close()


def _states_by_name(state: Any, members: list[list[str]]) -> dict[str, Any] | None:
    """Returns each parameter's state, or None if the state dict is not in torch's layout."""
    groups = state.get("param_groups") if isinstance(state, dict) and isinstance(state.get("state"), dict) else None
    if not isinstance(groups, list) or [len(group.get("params", ())) for group in groups] != list(map(len, members)):
        return None
    indices = [index for group in groups for index in group["params"]]
    if not all(isinstance(index, int) for index in indices):
        return None
    names = itertools.chain.from_iterable(members)
    return {name: state["state"][index] for name, index in zip(names, indices, strict=True) if index in state["state"]}
