"""An optimizer's groups, by their parameters' names. Training may add, drop, move or swap those."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from onward.state.edits import Edit, carry_into_group
from onward.state.handlers.base import EditableHandler
from onward.state.serialization import revive
from onward.state.third_party import Packer
from onward.utils import digests, pytree

Group = dict[str, Any]
MEMBERSHIP = ("params", "param_names")


def parameters_in(*optimizers: Optimizer) -> list[torch.Tensor]:
    return [one for optimizer in optimizers for group in optimizer.param_groups for one in group["params"]]


class Members(NamedTuple):
    """A group, and the names of the parameters that it had at some time."""

    group: Group
    names: list[str]
    labels: list[str]
    """Its `param_names`, if the script has given any."""


class GroupsHandler(EditableHandler):
    """Follows which parameters an optimizer's groups have, and their settings."""

    target: Optimizer

    def __init__(
        self, name: str, target: Optimizer, named: Callable[[], dict[str, torch.Tensor]], variables: Mapping[int, str]
    ) -> None:
        """Takes from `variables`, by id, what the script calls the parameters that no tracked object names."""
        super().__init__(name, target)
        self._named, self._variables = named, variables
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

    def _name_parameters(self) -> None:
        before, held = self._names, parameters_in(self.target)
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
            if key not in MEMBERSHIP
        }

    def _members(self, group: Group) -> list[str]:
        return [self._names[id(parameter)] for parameter in group["params"]]

    def _grouping(self) -> list[list[str]]:
        return list(map(self._members, self.target.param_groups))

    def settings(self) -> dict[str, Group]:
        self._name_parameters()
        by_group = [(self._members(group), self._settings_of(group)) for group in self.target.param_groups]
        return {name: settings for members, settings in by_group for name in members}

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
                if names and names[0] in self.declared and any(group is one for one in self.target.param_groups):
                    now |= dict.fromkeys(self._members(group), self.declared[names[0]])
        self.declared = now | self.declared
        if outside_loops:
            self._scripted = set(self.declared)
            if not self._has_looped:
                self._note_first_groups()
            self._has_looped = True

    def _note_first_groups(self) -> None:
        each = self.target.param_groups
        self._first = [Members(one, self._members(one), list(one.get("param_names", ()))) for one in each]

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
            if not _only_grew(first, self._grouping()) and set().union(*first) <= self._parameters.keys():
                _arrange(self.target, self._first, self._parameters)
            self._drop_later_members(home)
            self._add_members(mark["groups"], set(mark["added"]))
            return
        if stored != self._grouping():
            origins = mark.get("origins", range(len(stored)))
            wanted = list(map(self._group_like, mark["groups"], origins))
            _arrange(self.target, wanted, self._parameters)
        self.declared = {name: one for name, one in self.declared.items() if name in home or name in self._scripted}

    def _group_like(self, stored: Group, origin: int | None) -> Members:
        """Finds or makes the group for a stored one, which was number `origin` of those that were set up."""
        names, declared = stored["members"], stored["declared"]
        if origin is not None:
            group, first, _ = self._first[origin]
            declared = self.declared.get(first[0], declared) if first else declared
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
                for key in group.keys() & MEMBERSHIP:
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

    def close(self) -> None:
        vars(self.target).pop("add_param_group", None)
        super().close()


def _only_grew(earlier: list[list[str]], later: list[list[str]]) -> bool:
    return len(later) >= len(earlier) and all(a == b[: len(a)] for a, b in zip(earlier, later, strict=False))


def _is_regrouped(mark: Any) -> bool:
    """Tells whether training had done more to the groups than add parameters."""
    return not _only_grew(mark["first"], [group["members"] for group in mark["groups"]])


def _arrange(optimizer: Optimizer, wanted: list[Members], parameters: Mapping[str, torch.Tensor]) -> None:
    """Gives an optimizer these groups. Its lists stay the same objects, since wrappers and scripts share them."""
    for group, names, labels in wanted:
        group["params"][:] = [parameters[name] for name in names]
        if labels:
            group["param_names"] = list(labels)
    optimizer.param_groups[:] = [one.group for one in wanted]


def _is_number(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1
