"""Optimizers, matched by parameter name.

Another library's optimizer is loaded by its own `load_state_dict`. What that leaves out, or casts, is then put back.
"""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from onward.state import sharding
from onward.state.edits import Edit, carry_into_group
from onward.state.handlers import groups, wrapped_optimizers
from onward.state.handlers.base import EditableHandler, copy_into, misfit, restore_gradient
from onward.state.handlers.groups import Group, Members
from onward.state.serialization import revive
from onward.state.third_party import Packer, has_code
from onward.utils import digests, pytree

_MEMBERSHIP = ("params", "param_names")


class OptimizerHandler(EditableHandler):
    """Handles an optimizer, whose state it matches to parameters by their names."""

    kind = "optimizer"
    target: Optimizer

    def __init__(
        self, name: str, target: Optimizer, named: Callable[[], dict[str, torch.Tensor]], variables: Mapping[int, str]
    ) -> None:
        """Takes from `variables`, by id, what the script calls the parameters that no tracked object names."""
        super().__init__(name, target)
        self._named, self._variables = named, variables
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
        self.order: list[int] = []
        """For each live group, the stored group that it was last restored from."""
        self.loose: dict[str, torch.Tensor] = {}
        """Parameters that no tracked object names. They are stored here."""
        self._known_by: dict[str, tuple[str, str]] = {}
        """For each of those, its variable in the script and a digest of its first value."""
        self._parameters: dict[str, torch.Tensor] = {}
        self._names: dict[int, str] = {}
        self.declared, self._at_entry, self._scripted = {}, set[str](), set[str]()
        self._declared_empty: dict[int, Group] = {}
        """The declared settings of the groups without a parameter, by their place."""
        self._first: list[Members] = []
        """The groups as the script has set them up, before its first loop."""
        self._has_looped = False
        self.declare()
        self._at_entry = self._scripted = set(self.declared)
        self._note_first_groups()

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

    def _name_parameters(self) -> None:
        before, held = self._names, [one for group in self.target.param_groups for one in group["params"]]
        named = self._named() | self.loose
        names = {id(parameter): name for name, parameter in reversed(named.items())}
        for parameter in held:
            if id(parameter) not in names:
                name = names[id(parameter)] = f"#{len(self.loose)}"
                named[name] = self.loose[name] = parameter
                self._known_by[name] = self._variables.get(id(parameter), ""), digests.of(parameter)
        self._parameters, self._names, self._packer = named, names, Packer(type(self.target), named)
        self._rename({before[id(one)]: names[id(one)] for one in held if id(one) in before})

    def _rename(self, new_names: Mapping[str, str]) -> None:
        """Follows a parameter to which pruning or a parametrization has given another name."""
        self.declared = {new_names.get(name, name): settings for name, settings in self.declared.items()}
        self._at_entry = {new_names.get(name, name) for name in self._at_entry}
        self._scripted = {new_names.get(name, name) for name in self._scripted}
        for one in self._first:
            one.names[:] = [new_names.get(name, name) for name in one.names]

    def _match_loose(self, stored: Mapping[str, tuple[str, str]]) -> None:
        """Gives the loose parameters their stored names: by variable, else by first value, else by their order."""
        self._name_parameters()
        new_names: dict[str, str] = {}
        for clue in (0, 1):
            counts = Counter(clues[clue] for clues in [*stored.values(), *self._known_by.values()])
            by_clue = {clues[clue]: name for name, clues in stored.items() if name not in new_names.values()}
            for name, clues in self._known_by.items():
                if name not in new_names and clues[clue] and counts[clues[clue]] == 2 and clues[clue] in by_clue:
                    new_names[name] = by_clue[clues[clue]]
        new_names = {name: new for name, new in new_names.items() if new in self.loose}
        free = (name for name in self.loose if name not in new_names.values())
        new_names |= {name: next(free) for name in self.loose if name not in new_names}
        self.loose = {new_names[name]: parameter for name, parameter in self.loose.items()}
        self._known_by = {new_names[name]: clues for name, clues in self._known_by.items()}
        self._name_parameters()

    def _settings_of(self, group: Group) -> Group:
        """Returns a group's settings. A rate kept in a tensor is read as a number, and written back in place."""
        return {
            key: value.item() if _is_number(value) else self._packer.pack(pytree.clone(value))
            for key, value in group.items()
            if key not in _MEMBERSHIP
        }

    def _members(self, group: Group) -> list[str]:
        return [self._names[id(parameter)] for parameter in group["params"]]

    def _grouping(self) -> list[list[str]]:
        return list(map(self._members, self.target.param_groups))

    def settings(self) -> dict[str, Group]:
        self._name_parameters()
        by_group = [(self._members(group), self._settings_of(group)) for group in self.target.param_groups]
        return {name: settings for members, settings in by_group for name in members}

    def has_stepped(self) -> bool:
        return bool(getattr(self.stepped, "state", None))

    def declare(self) -> None:
        super().declare()
        each = enumerate(self.target.param_groups)
        self._declared_empty = {number: self._settings_of(group) for number, group in each if not group["params"]}

    def declare_as(self, earlier: Any) -> None:
        super().declare_as(earlier)
        self._declared_empty = earlier._declared_empty

    def carry(self, before: Any, now: Any, stored: Any) -> Any:
        known = before.keys() & now.keys()
        return {k: carry_into_group(before[k], now[k], v, [], "") for k, v in stored.items() if k in known}

    def observe(self, *, outside_loops: bool = False) -> None:
        """Takes the settings of groups that the script has added since as declared."""
        now = self.settings()
        if now.keys() - self.declared.keys():
            for group, names, _ in self._first:  # an edit of its settings must reach a group's later members too
                now |= dict.fromkeys(self._held_in(group), self.declared[names[0]]) if names else {}
        self.declared = now | self.declared
        if outside_loops:
            self._scripted = set(self.declared)
            if not self._has_looped:
                self._note_first_groups()
            self._has_looped = True

    def _note_first_groups(self) -> None:
        each = self.target.param_groups
        self._first = [Members(one, self._members(one), list(one.get("param_names", ()))) for one in each]

    def _held_in(self, group: Group) -> list[str]:
        return self._members(group) if any(group is one for one in self.target.param_groups) else []

    def mark(self) -> Any:
        self.observe()
        each: list[Group] = [
            {
                "members": (members := self._members(group)),
                "settings": self._settings_of(group),
                "declared": self.declared[members[0]] if members else self._declared_empty.get(number, {}),
                "param_names": list(group.get("param_names", ())),
            }
            for number, group in enumerate(self.target.param_groups)
        ]
        mark: dict[str, Any] = {"groups": each, "added": sorted(self.declared.keys() - self._at_entry)}
        if [one.names for one in self._first] != [one["members"] for one in each]:
            origins = {id(one.group): number for number, one in enumerate(self._first)}
            mark["first"] = [list(one.names) for one in self._first]
            mark["origins"] = [origins.get(id(one)) for one in self.target.param_groups]
        return mark

    def state(self) -> Any:
        self._name_parameters()
        with groups.without_idle_states(own := wrapped_optimizers.own_part(self.target)):
            return self._packer.pack(own.state_dict())

    def notes(self) -> dict[str, Any]:
        mark = self.mark()
        needed = not self.spent or self.keeps_gradients is not False
        held = [name for group in mark["groups"] for name in group["members"]] if needed else []
        idle = {self._names.get(id(key)): one for key, one in groups.idle_states(self.stepped).items()}
        idle = {name: groups.with_devices(self._packer.pack(one)) for name, one in idle.items() if name}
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

    def lacks_groups_of(self, notes: dict[str, Any]) -> bool:
        """Tells whether a restore has failed to make a change of the groups that training had made."""
        mark, now = notes["mark"], self._grouping()
        if (stored := [group["members"] for group in mark["groups"]]) == now or "first" not in mark:
            return False
        missing = set(itertools.chain(*stored)).difference(*now).intersection(mark["added"])
        return bool(missing) or _is_regrouped(mark)

    def declared_in(self, notes: dict[str, Any]) -> Any:
        known = [group for group in notes["mark"]["groups"] if group["declared"]]
        then = {name: revive(group["declared"]) for group in known for name in group["members"]}
        return {name: then.get(name, declared) for name, declared in self.declared.items()}

    def return_to(self, mark: Any, edits: list[Edit], *, entering: bool = False) -> None:
        self.observe()
        stored_groups = mark["groups"]
        home = {name: number for number, group in enumerate(stored_groups) for name in group["members"]}
        if not entering:
            self._regroup(mark, home)
        elif "first" in mark and (_is_regrouped(mark) or not set().union(*mark["first"]) <= self._parameters.keys()):
            self.order = list(range(len(self.target.param_groups)))
            return  # until the groups are as stored, their other settings would pass for edits
        self.order = []
        for number, group in enumerate(self.target.param_groups):
            member = next((name for name in self._members(group) if name in home), None)
            self.order.append(number if member is None else home[member])
            if member is not None:
                stored, declared = stored_groups[home[member]], self.declared[member]
            elif not group["params"] and number < len(stored_groups) and not stored_groups[number]["members"]:
                stored, declared = stored_groups[number], self._declared_empty.get(number, {})
            else:
                continue
            path = self.name if len(self.target.param_groups) == 1 else f"{self.name}[{number}]"
            merged = carry_into_group(stored["declared"] or declared, declared, stored["settings"], edits, path)
            for key, value in self._packer.unpack(revive(merged), group).items():
                if _is_number(group.get(key)) and isinstance(value, int | float):
                    group[key].detach().fill_(value)
                else:
                    group[key] = value

    def _regroup(self, mark: Any, home: dict[str, int]) -> None:
        """Makes the groups as they were. If the script now sets up others, only additions can be made or undone."""
        first, stored = [one.names for one in self._first], [group["members"] for group in mark["groups"]]
        is_edited = mark.get("first", stored) != first or not self._scripted <= self._at_entry.union(mark["added"])
        if is_edited or not home.keys() <= self._parameters.keys():
            if not groups.only_grew(first, self._grouping()) and set().union(*first) <= self._parameters.keys():
                groups.arrange(self.target, self._first, self._parameters)
            self._drop_later_members(home)
            self._add_members(mark["groups"], set(mark["added"]))
            return
        if stored != self._grouping():
            origins = mark.get("origins", range(len(stored)))
            wanted = list(map(self._group_like, mark["groups"], origins))
            groups.arrange(self.target, wanted, self._parameters)
        self.declared = {name: one for name, one in self.declared.items() if name in home or name in self._scripted}

    def _group_like(self, stored: Group, origin: int | None) -> Members:
        """Finds or makes the group for a stored one, which was number `origin` of those that were set up."""
        names, declared = stored["members"], stored["declared"]
        if origin is not None:
            group, first, _ = self._first[origin]
            declared = self.declared[first[0]] if first else declared
        else:
            taken = {id(one.group) for one in self._first}
            later = [one for one in self.target.param_groups if id(one) not in taken and self._members(one) == names]
            group = later[0] if later and names else self._new_group(stored)
        self.declared = dict.fromkeys(names, declared) | self.declared
        return Members(group, names, stored["param_names"])

    def _new_group(self, stored: Group) -> Group:
        self._forgive_adding_again()
        return {**self._packer.unpack(revive(stored["settings"]), self.target.defaults), "params": []}

    def _drop_later_members(self, stored: dict[str, int]) -> None:
        """Removes the parameters that were added after the checkpoint, since the loop will add them again."""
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
        """Adds the parameters that an earlier epoch's head unfroze, since that does not run again."""
        unheld = added_mid_run.difference(*self._grouping())
        for stored in stored_groups:
            missing = [name for name in stored["members"] if name in unheld]
            missing = [name for name in missing if name in self._parameters]
            if not missing:
                continue
            members = set(stored["members"])
            group = next((g for g in self.target.param_groups if members.intersection(self._members(g))), None)
            if group is None:
                self.target.param_groups.append(group := self._new_group(stored))
            declared = self.declared[self._members(group)[0]] if group["params"] else stored["declared"]
            group["params"].extend(self._parameters[name] for name in missing)
            if stored["param_names"]:
                group["param_names"] = list(stored["param_names"])
            self.declared |= dict.fromkeys(missing, declared)

    def _forgive_adding_again(self) -> None:
        """Lets `if epoch >= 3 and not unfrozen:` add its group once more after a resume, which torch refuses."""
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
                self.stepped.state[one] = self._packer.unpack(groups.placed(idle, one), None)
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
        with groups.without_idle_states(self.target):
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
            arranged.append(settings | {key: group[key] for key in group.keys() & _MEMBERSHIP} | {"params": indices})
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
        vars(self.target).pop("add_param_group", None)
        super().close()


def _is_regrouped(mark: Any) -> bool:
    """Tells whether training had done more to the groups than add parameters."""
    return not groups.only_grew(mark["first"], [group["members"] for group in mark["groups"]])


def _is_number(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1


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
