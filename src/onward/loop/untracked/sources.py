"""The state of the script's datasets, samplers and transforms, as a pass began and as it is now."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from onward.loop.untracked import script
from onward.rundir.journal import Journal
from onward.state.attribute_scan import SOURCES, AttributeScan, ValueKind, attributes_of, is_users_class, spell
from onward.state.attributes import Attributes
from onward.state.handlers.base import StateHandler
from onward.state.serialization import revive
from onward.state.tracked import Tracked
from onward.utils import pytree

_UNNAMED = "the source"


def _may_be_a_source(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, SOURCES):
        return True
    iterable = hasattr(kind, "__iter__") or hasattr(kind, "__getitem__")
    wraps = any(isinstance(one, SOURCES) for one in list(attributes_of(value).values())[:100]) if iterable else False
    return iterable and (wraps or is_users_class(kind)) and not issubclass(kind, nn.Module | tuple | dict | list)


class Sources:
    """A source is known by the variable that holds it when a loop begins, since an epoch's head may change it."""

    def __init__(self, tracked: Tracked, journal: Journal) -> None:
        self._tracked, self._journal = tracked, journal
        self._by_id: dict[int, Attributes] = {}
        self._in_pass: list[str] = []
        self._iterated: list[StateHandler] = []
        self._last_unnamed: Any = None
        self._audited = self.is_kept = False
        self.opening: dict[str, Any] | None = None
        """How the present pass found its source."""

    def discover(self, source: Any = None) -> None:
        """Finds the script's sources as an outermost loop starts. `source` is that loop's argument, if it has one."""
        tracked, stored = self._tracked, self._tracked.stored_ids()
        found = [
            (name, one) for name, one in script.reachable(script.variables(), libraries=False) if _may_be_a_source(one)
        ]
        if _may_be_a_source(source) and all(source is not one for _, one in found):
            found.append(("the loop's source", source))
        known, self._by_id, tracked.sources = self._by_id, {}, {}
        for name, value in found:
            name += "'" * (name in tracked.handlers)
            if id(value) not in stored and name not in tracked.sources:
                watched = self._by_id.get(id(value)) or known.get(id(value)) or tracked.watch_source(name, value)
                tracked.sources[name] = self._by_id[id(value)] = watched
                if watched.inherited and watched.name == name:
                    tracked.attributes[name] = watched
        for name in tracked.attributes.keys() - tracked.handlers.keys():
            if tracked.sources.get(name) is not tracked.attributes[name]:
                del tracked.attributes[name]

    def use(self, source: Any) -> None:
        """Begins to store the changes to what a pass over `source` reads from."""
        tracked = self._tracked
        opaque = {id(one.target): one for one in tracked.handlers.values() if type(one) is StateHandler}
        scan = AttributeScan((), 0, generators=False)
        inside: dict[Any, Any] = {}
        if _may_be_a_source(source) or id(source) in opaque:
            inside = {(): source} | {route: seen.value for route, seen in scan.of(source).items()}
        named = {route: self._by_id[id(one)] for route, one in inside.items() if id(one) in self._by_id}
        outermost = [one for route, one in named.items() if not any(route[:n] in named for n in range(len(route)))]
        tracked.attributes |= {one.name: one for one in outermost}
        handlers = [opaque[id(one)] for one in inside.values() if id(one) in opaque]
        self._iterated = [one for one in handlers if hasattr(one.target, "__iter__")]
        self._in_pass = [one.name for one in outermost] + [one.name for one in handlers]
        self.is_kept = () in named or id(source) in opaque
        if inside and not self.is_kept:
            tracked.attributes[_UNNAMED] = tracked.watch_source(_UNNAMED, source, [one.root for one in outermost])
            self._in_pass.append(_UNNAMED)
            if source is self._last_unnamed:
                message = (
                    f"The {type(source).__name__} given to run.batches changes from one epoch to the next, and a "
                    "resume would start it afresh. Keep it in a variable from before the loop, so that it is stored."
                )
                self._journal.once(_UNNAMED, "warning", message, untracked=_UNNAMED)

    def _changes(self) -> dict[str, Any]:
        return self._tracked.changes(self._in_pass, copied=True) if self._in_pass else {}

    def open(self) -> None:
        """Notes how the source stands, just before its first batch is asked for."""
        states = {handler.name: pytree.clone(handler.state()) for handler in self._iterated}
        self.opening = {"attributes": self._changes(), "states": states}

    def close(self, *, exhausted: bool) -> None:
        self._last_unnamed = None
        if (unnamed := self._tracked.attributes.get(_UNNAMED)) is not None:
            self._last_unnamed = unnamed.root if exhausted and unnamed.changes() else None
            del self._tracked.attributes[_UNNAMED]

    @contextmanager
    def as_opened(self, *, reload: bool = False) -> Iterator[None]:
        if self.opening is None:
            yield
            return
        tracked, now = self._tracked, self._changes()
        then = {name: self.opening["attributes"].get(name, {}) for name in now}
        if any(now.values()) or any(then.values()):
            tracked.restore_changes(then, others=False)
        for handler in self._iterated if reload else ():
            if handler.name in self.opening["states"]:
                handler.restore(self.opening["states"][handler.name], {}, [], entering=False)
        try:
            yield
        finally:
            if not pytree.same(_digests(now), _digests(then)):
                after = self._changes()
                tracked.restore_changes(
                    {name: _merged(then[name], after[name], now[name]) for name in now}, others=False
                )

    @contextmanager
    def loading(self) -> Iterator[None]:
        watched = [] if self._audited else [self._tracked.attributes[name] for name in self._in_pass]
        before, self._audited = [one.read() for one in watched], True
        try:
            yield
        finally:
            for attributes, earlier in zip(watched, before, strict=True):
                for route, seen in attributes.read().items():
                    changed = route not in earlier or earlier[route].digest != seen.digest
                    if changed and type(seen.value) not in pytree.ATOMS:
                        attributes.ignored.add(route)

    def restore(self, opening: dict[str, Any] | None) -> None:
        self.opening = revive(opening)

    def contents(self, names: Any = None) -> dict[str, dict[str, str]]:
        """Returns digests of the arrays and the lists of indices that the sources in use began with."""
        tracked, found = self._tracked, {}
        for name in tracked.sources.keys() & (tracked.attributes if names is None else names):
            found[name] = {
                spell(name, route): seen.digest
                for route, seen in tracked.sources[name].as_set_up().items()
                if seen.kind is ValueKind.DATA
                and route not in tracked.sources[name].ignored
                and (route[-1] == "indices" or _holds_an_array(seen.value))
            }
        return found

    def unlike(self, stored: dict[str, dict[str, str]]) -> list[str]:
        """Returns the places whose `contents` are not what a checkpoint's were."""
        now = self.contents(stored)
        return [
            place for name in now for place, digest in now[name].items() if stored[name].get(place, digest) != digest
        ]


def _holds_an_array(value: Any) -> bool:
    first = next((leaf for _, leaf in pytree.leaves(value)), None)
    return isinstance(first, torch.Tensor | np.ndarray) and first.ndim > 0


def _digests(changes: dict[str, Any]) -> dict[str, dict[Any, str]]:
    return {name: {route: change[2] for route, change in own.items()} for name, own in changes.items()}


def _merged(before: dict[Any, Any], after: dict[Any, Any], now: dict[Any, Any]) -> dict[Any, Any]:
    """Returns `now` with what has changed from `before` to `after`, on which a running iterator depends."""
    unchanged = (None, None, None)
    moved = {route for route in before | after if before.get(route, unchanged)[2] != after.get(route, unchanged)[2]}
    kept = {route: change for route, change in now.items() if route not in moved}
    return kept | {route: change for route, change in after.items() if route in moved}
