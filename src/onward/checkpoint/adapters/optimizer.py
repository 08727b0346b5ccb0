"""Optimizers, matched by parameter name, and the schedulers that go with them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from onward import nested
from onward.checkpoint import shards
from onward.checkpoint.adapters.base import Editable, misfit
from onward.checkpoint.edits import Edit, carry, carry_into_group
from onward.checkpoint.tree import revive

Group = dict[str, Any]
_MEMBERSHIP = ("params", "param_names")


def _settings_of(group: Group) -> Group:
    """A rate kept in a tensor is read as a number, and written back in place."""
    return {
        key: value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else nested.clone(value)
        for key, value in group.items()
        if key not in _MEMBERSHIP
    }


class OptimizerAdapter(Editable):
    kind = "optimizer"
    target: Optimizer

    def __init__(self, name: str, target: Optimizer, named: Callable[[], dict[str, torch.Tensor]]) -> None:
        super().__init__(name, target)
        self._named = named
        self.spent = False
        """Whether this step's gradients have been used. If not, they are being accumulated and must be stored."""
        self._hook = None
        if hasattr(target, "_optimizer_step_post_hooks"):  # wrappers often skip Optimizer.__init__
            self._hook = target.register_step_post_hook(lambda *_: setattr(self, "spent", True))
        self.order: list[int] = []
        """For each live group, the stored group that it was last restored from."""
        self.loose: dict[str, torch.Tensor] = {}
        """Parameters that no tracked object names. They are stored here."""
        self._name_parameters()
        self.declare()
        self._at_entry = self._scripted = set(self.declared)

    def _name_parameters(self) -> None:
        self._parameters = self._named() | self.loose
        self._names = {id(parameter): name for name, parameter in reversed(self._parameters.items())}
        for group in self.target.param_groups:
            for parameter in group["params"]:
                if id(parameter) not in self._names:
                    name = self._names[id(parameter)] = f"#{len(self.loose)}"
                    self._parameters[name] = self.loose[name] = parameter

    def _members(self, group: Group) -> list[str]:
        return [self._names[id(parameter)] for parameter in group["params"]]

    def settings(self) -> dict[str, Group]:
        self._name_parameters()
        by_group = [(self._members(group), _settings_of(group)) for group in self.target.param_groups]
        return {name: settings for members, settings in by_group for name in members}

    def carry(self, before: Any, now: Any, stored: Any) -> Any:
        known = before.keys() & now.keys()
        return {k: carry_into_group(before[k], now[k], v, [], "") for k, v in stored.items() if k in known}

    def observe(self, *, outside_loops: bool = False) -> None:
        """Takes the settings of groups that the script has added since as declared."""
        self.declared = self.settings() | self.declared
        if outside_loops:
            self._scripted = set(self.declared)

    def mark(self) -> Any:
        self.observe()
        groups = [
            {
                "members": (members := self._members(group)),
                "settings": _settings_of(group),
                "declared": self.declared[members[0]] if members else {},
                "param_names": list(group.get("param_names", ())),
            }
            for group in self.target.param_groups
        ]
        return {"groups": groups, "added": sorted(self.declared.keys() - self._at_entry)}

    def notes(self) -> dict[str, Any]:
        mark = self.mark()
        held = [] if self.spent else [name for group in mark["groups"] for name in group["members"]]
        gradients = {name: grad for name in held if (grad := self._parameters[name].grad) is not None}
        return {"mark": mark, "class": type(self.target).__name__, "gradients": gradients, "loose": self.loose}

    def differences(self, state: Any, notes: dict[str, Any]) -> list[str]:
        if notes["class"] != type(self.target).__name__:
            return [f"{self.name}: stored {notes['class']}, now {type(self.target).__name__}"]
        problems = {name: misfit(stored, self.loose.get(name)) for name, stored in notes["loose"].items()}
        return [f"{self.name}, parameter {name}: {problem}" for name, problem in problems.items() if problem]

    def return_to(self, mark: Any, edits: list[Edit], *, entering: bool = False) -> None:
        self.observe()
        stored_groups = mark["groups"]
        home = {name: number for number, group in enumerate(stored_groups) for name in group["members"]}
        if not entering:
            self._drop_later_members(home)
            self._add_members(stored_groups, set(mark["added"]))
        self.order = []
        for number, group in enumerate(self.target.param_groups):
            member = next((name for name in self._members(group) if name in home), None)
            self.order.append(number if member is None else home[member])
            if member is None:
                continue
            stored = stored_groups[home[member]]
            path = self.name if len(self.target.param_groups) == 1 else f"{self.name}[{number}]"
            merged = carry_into_group(stored["declared"], self.declared[member], stored["settings"], edits, path)
            for key, value in revive(merged).items():
                if isinstance(group.get(key), torch.Tensor) and isinstance(value, int | float):
                    group[key].fill_(value)
                else:
                    group[key] = value

    def _drop_later_members(self, stored: dict[str, int]) -> None:
        """After a rollback, the loop will add them again."""
        late = self.declared.keys() - stored.keys() - self._scripted
        emptied = []
        for group in self.target.param_groups:
            members = self._members(group)
            if late.intersection(members):
                for key in group.keys() & _MEMBERSHIP:
                    group[key] = [item for item, name in zip(group[key], members, strict=False) if name not in late]
                emptied += [] if group["params"] else [id(group)]
        self.target.param_groups[:] = [group for group in self.target.param_groups if id(group) not in emptied]
        self.declared = {name: settings for name, settings in self.declared.items() if name not in late}

    def _add_members(self, stored_groups: list[Group], added_mid_run: set[str]) -> None:
        """The epoch whose head unfroze them does not run again."""
        for stored in stored_groups:
            missing = [n for n in stored["members"] if n in added_mid_run and n not in self.declared]
            missing = [name for name in missing if name in self._parameters]
            if not missing:
                continue
            members = set(stored["members"])
            group = next((g for g in self.target.param_groups if members.intersection(self._members(g))), None)
            if group is None:
                group = {**revive(stored["settings"]), "params": []}
                self.target.param_groups.append(group)
                self._forgive_adding_again()
            declared = self.declared[self._members(group)[0]] if group["params"] else stored["declared"]
            group["params"].extend(self._parameters[name] for name in missing)
            if stored["param_names"]:
                group["param_names"] = list(stored["param_names"])
            self.declared |= dict.fromkeys(missing, declared)

    def _forgive_adding_again(self) -> None:
        """`if epoch >= 3 and not unfrozen:` adds the group once more after a resume, which torch refuses."""
        optimizer = self.target

        def add_param_group(group: Group) -> None:
            given = [group["params"]] if isinstance(group["params"], torch.Tensor) else list(group["params"])
            ids = {id(item[1] if isinstance(item, tuple) else item) for item in given}
            if not any(ids == set(map(id, held["params"])) for held in optimizer.param_groups):
                type(optimizer).add_param_group(optimizer, group | {"params": given})

        vars(optimizer)["add_param_group"] = add_param_group

    def restore(self, state: Any, notes: dict[str, Any], edits: list[Edit], *, entering: bool) -> None:
        if notes["class"] != type(self.target).__name__:
            return
        self.return_to(notes["mark"], edits, entering=entering)
        with torch.no_grad():
            for name, stored in notes["loose"].items():
                if name in self.loose and not misfit(stored, self.loose[name]):
                    self.loose[name].copy_(shards.laid_out_like(stored, self.loose[name]))
        stored_states = {
            name: state["state"][index]
            for group, packed in zip(notes["mark"]["groups"], state["param_groups"], strict=True)
            for name, index in zip(group["members"], packed["params"], strict=True)
            if index in state["state"] and name not in notes.get("reshaped", ())
        }
        self._load_states(stored_states, state)
        for name, parameter in self._parameters.items():
            if name in self.declared:
                gradient = notes["gradients"].get(name) if name not in notes.get("reshaped", ()) else None
                gradient = shards.laid_out_like(gradient, parameter)
                parameter.grad = None if gradient is None else gradient.to(parameter.device, copy=True)
        self.spent = False
        if stored_states:  # else a scheduler warns that it was stepped before its optimizer
            vars(self.target)["_opt_called"] = True

    def _load_states(self, stored_states: dict[str, Any], whole: dict[str, Any]) -> None:
        optimizer = self.target
        groups = list(optimizer.param_groups)
        packed_groups = optimizer.state_dict()["param_groups"]
        states, owners = {}, {}
        for group, packed in zip(groups, packed_groups, strict=True):
            for parameter, index in zip(group["params"], packed["params"], strict=True):
                if (stored := stored_states.get(self._names[id(parameter)])) is not None:
                    states[index], owners[index] = _laid_out(stored, parameter), parameter
        shared = {key: revive(value) for key, value in whole["state"].items() if not isinstance(key, int)}
        extras = {key: revive(value) for key, value in whole.items() if key not in ("state", "param_groups")}
        optimizer.state.clear()  # frees the device's memory before the copy arrives
        optimizer.load_state_dict({**extras, "state": states | shared, "param_groups": packed_groups})
        optimizer.param_groups = groups  # loading replaced the dicts that the user may hold
        for index, parameter in owners.items():
            # Loading picked the right devices, but also cast each tensor to the parameter's dtype.
            loaded = optimizer.state[parameter]
            for key, value in states.pop(index).items():
                loaded[key] = _uncast(value, loaded.get(key), parameter.device)

    def weights(self) -> Iterator[tuple[str, torch.Tensor, bool]]:
        for name, parameter in self.loose.items():
            yield f"{self.name}, parameter {name}", parameter, True
        for parameter, state in self.target.state.items():
            for key, value in state.items() if isinstance(state, dict) else ():
                if isinstance(value, torch.Tensor):
                    yield f"{self.name}'s {key} of {self._names.get(id(parameter), 'a parameter')}", value, True

    def close(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        vars(self.target).pop("add_param_group", None)
        super().close()


def _laid_out(state: Any, parameter: torch.Tensor) -> Any:
    return nested.map_leaves(lambda leaf: shards.laid_out_like(leaf, parameter), state)


def _uncast(stored: Any, loaded: Any, device: torch.device) -> Any:
    if not isinstance(stored, torch.Tensor):
        return nested.map_leaves(lambda x: x.to(device, copy=True) if isinstance(x, torch.Tensor) else x, stored)
    if not isinstance(loaded, torch.Tensor):
        return stored.clone()
    already_a_copy = loaded.dtype == stored.dtype and loaded.device != stored.device
    return loaded if already_a_copy else stored.to(loaded.device, copy=True)


_PER_GROUP = frozenset({"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"})
_LIVE = "<live object>"


class SchedulerAdapter(Editable):
    """A scheduler's state is its whole `__dict__`. The code in there is left out, and the live one's is kept."""

    kind = "scheduler"

    def __init__(self, name: str, target: Any, optimizer: OptimizerAdapter | None) -> None:
        super().__init__(name, target)
        self._optimizer = optimizer
        self.declare()

    def state(self) -> Any:
        return _without_code(self.target.state_dict())

    def settings(self) -> Any:
        return nested.clone(self.state())

    def notes(self) -> dict[str, Any]:
        return {"declared": self.declared, "class": type(self.target).__name__}

    def differences(self, state: Any, notes: dict[str, Any]) -> list[str]:
        now = type(self.target).__name__
        return [] if notes["class"] == now else [f"{self.name}: stored {notes['class']}, now {now}"]

    def mark(self) -> Any:
        return {"state": self.settings(), "notes": self.notes()}

    def return_to(self, mark: Any, edits: list[Edit]) -> None:
        self.restore(mark["state"], mark["notes"], edits, entering=False)

    def restore(self, state: Any, notes: dict[str, Any], edits: list[Edit], *, entering: bool) -> None:
        if self.differences(state, notes):
            return
        order = self._optimizer.order if self._optimizer else []
        found: list[Edit] = []
        merged = carry(_reordered(notes["declared"], order), self.declared, _reordered(state, order), found, self.name)
        rates_changed = [edit for edit in found if ".base_lrs" in edit.path or "._last_lr" in edit.path]
        edits.extend(edit for edit in found if edit not in rates_changed)  # the optimizer announces those
        if rates_changed and "_last_lr" in merged:
            merged["_last_lr"] = [group["lr"] for group in self.target.optimizer.param_groups]
        self.target.load_state_dict(_with_code(revive(merged), self.target.state_dict()))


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


def _without_code(state: Any) -> Any:
    def replace(leaf: Any) -> Any:
        if callable(leaf) or isinstance(leaf, Optimizer | nn.Module):
            return {_LIVE: None}
        if isinstance(leaf, torch.optim.lr_scheduler.LRScheduler):  # as a warm-up wrapper holds
            return {_LIVE: _without_code(leaf.state_dict())}
        return leaf

    return nested.map_leaves(replace, state)


def _with_code(state: Any, live: Any) -> Any:
    if type(state) is dict and _LIVE in state:
        if state[_LIVE] is not None and live is not None:
            live.load_state_dict(_with_code(state[_LIVE], live.state_dict()))
        return live
    if type(state) is dict and isinstance(live, dict):
        return {key: _with_code(value, live.get(key)) for key, value in state.items()}
    if type(state) is list and isinstance(live, list):
        return [_with_code(value, live[index] if index < len(live) else None) for index, value in enumerate(state)]
    return state
