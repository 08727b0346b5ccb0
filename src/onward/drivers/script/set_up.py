"""The numbers with which a loop begins. They show an edit, and what a script's own resume has changed."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from onward.state.edits import is_typed
from onward.state.graph import kinds
from onward.state.graph.census import Reach
from onward.state.graph.encoding import place_in
from onward.state.graph.graph import Graph
from onward.state.graph.places import Place
from onward.state.graph.reader import ENTRIES, FIELDS, is_same
from onward.state.graph.scopes import Scope
from onward.state.graph.torch_settings import TorchSettings

_REACH = Reach(
    objects=500, widest=16, longest=500, largest=-1, follows_code=False,
    closed=(*kinds.SOURCES, nn.Module, Optimizer, LRScheduler),
)  # fmt: skip
_OF_A_PROCESS = re.compile(r"(?i)(.*_)?(port|p?id|time|rank|workers|gpus?|t\d?|elapsed)(_.*)?")
_NUMBERS = (int, float, bool, type(None))


class _Slot(NamedTuple):
    holder: Any
    part: str
    key: str


class SetUp:
    """Reads the script's variables, options and small objects as a training begins."""

    def __init__(self, graph: Graph) -> None:
        self._reader, census = graph.reader, graph.survey(_REACH)
        self._slots: dict[str, _Slot] = {}
        for node in (one for one in census.nodes() if type(one) not in (Scope, TorchSettings)):
            for part in self._reader.parts(node).keys() & {FIELDS, ENTRIES}:
                place = place_in([census], node)
                for key in (one for one in self._reader.read(node, part) if type(one) is str):
                    self._slots.setdefault(str(Place(place, part, key)), _Slot(node, part, key))
        self.values = self._read()
        """Each number by its place, and for a list its length in a list."""

    def _now(self) -> dict[str, Any]:
        holders = {(id(one.holder), one.part): one for one in self._slots.values()}
        tables = {key: self._reader.read(one.holder, one.part) for key, one in holders.items()}
        return {name: tables[id(one.holder), one.part].get(one.key) for name, one in self._slots.items()}

    def _read(self) -> dict[str, Any]:
        found = self._now().items()
        return {name: [len(one)] if type(one) is list else one for name, one in found if type(one) in (*_NUMBERS, list)}

    def settings(self, mentioned: set[str]) -> dict[str, Any]:
        """Returns those that somebody has typed, among the names that the loop mentions."""
        return {
            name: one
            for name, one in self.values.items()
            if type(one) is bool or is_typed(one)
            if (key := self._slots[name].key) in mentioned and not _OF_A_PROCESS.fullmatch(key)
        }

    def put_back(self, first: Mapping[str, Any], was_loaded: Callable[[str, Any], bool]) -> bool:
        """Undoes what loading the script's own checkpoint has done. Returns whether it had done anything."""
        found = False
        for name, now in self._now().items():
            slot, then = self._slots[name], first.get(name, now)
            if name in first and type(then) is list:
                if type(now) is list and len(now) > then[0] and (not then[0] or was_loaded(slot.key, now)):
                    del now[then[0] :]
            elif not is_same(then, now) and not isinstance(now, str) and was_loaded(slot.key, now):
                table = self._reader.read(slot.holder, slot.part) | {slot.key: then}
                found = self._reader.write(slot.holder, slot.part, table) or found
        self.values = self._read()
        return found

    def release(self) -> None:
        self._slots = {}
