"""The plain attributes that training changes on an object, which no `state_dict` holds.

Only those that differ from what the script set up are stored, so an edit to any other takes effect.
"""

from __future__ import annotations

import copy
import functools
import operator
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, MutableMapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from onward.state import rng
from onward.state.attribute_scan import Attribute, AttributeScan, ValueKind, attributes_of, spell
from onward.state.handlers.wrappers import unwrapped
from onward.state.serialization import revive
from onward.utils import digests, pytree
from onward.utils.pytree import Route

Changes = dict[Route, tuple[str, Any, str]]
"""For each place: how it changed, the new value, and that value's digest."""

SET, FILLED, DRAWN, DELETED = "set", "filled", "drawn", "deleted"
REORDERED, REPLACED, LEFT_OUT = "reordered", "replaced", "left out"
_COPIED = 1 << 24
"""The first value of a larger attribute is not kept, so a rollback to before its first change cannot be exact."""
_ABSENT: Any = object()
_OF_A_MODEL = (nn.Module, nn.Parameter)

# A notebook enters a second Run with the same objects. What the first one's training changed is still a change.
_CHANGED_BY_EARLIER_RUN: dict[int, dict[Route, tuple[Attribute | None, Any, str]]] = {}


class Attributes:
    """Watches one object, and all that it holds. `scan` says what to read and what to pass over."""

    def __init__(self, name: str, root: Any, scan: Callable[[], AttributeScan]) -> None:
        self.name, self.root, self._scan = name, root, scan
        self.ignored: set[Route] = set()
        """What is no state, such as a dataset's cache."""
        self.scratch: set[Route] = set()
        """Objects that have so far been made anew at every step."""
        self.inherited = id(root) in _CHANGED_BY_EARLIER_RUN
        self._first = self._last = (first_scan := scan()).of(root)
        self._originals = first_scan.entered
        self._copies = {route: copy_of(seen) for route, seen in self._first.items() if seen.size <= _COPIED}
        for route, (first, copied, left) in _CHANGED_BY_EARLIER_RUN.pop(id(root), {}).items():
            if route in self._last and self._last[route].digest == left:
                self._first = {key: seen for key, seen in (self._first | {route: first}).items() if seen is not None}
                self._copies[route] = copied

    def read(self, *, arrays: bool = True) -> dict[Route, Attribute]:
        """Reads the attributes as they are now. Without `arrays` it is quick, and data's digests mean nothing."""
        return replace(self._scan(), arrays=arrays).of(self.root)

    def _order(self, route: Route, seen: Attribute) -> np.ndarray | None:
        """Returns where each item of a list that was only shuffled first stood, or an empty array if it was not."""
        items = self._copies.get(route)
        if seen.kind is not ValueKind.OBJECT or type(seen.value) is not list or type(items) is not list:
            return None
        if len(items) != len(seen.value):
            return None
        if all(map(operator.is_, items, seen.value)):
            return np.empty(0, np.int64)
        places = {id(item): place for place, item in enumerate(items)}
        order = np.fromiter((places.get(id(item), -1) for item in seen.value), np.int64, len(items))
        return order if order.min() >= 0 else None

    def _shuffled(self, now: dict[Route, Attribute]) -> dict[Route, np.ndarray]:
        orders = ((route, self._order(route, seen)) for route, seen in now.items() if type(seen.value) is list)
        return {route: order for route, order in orders if order is not None and len(order)}

    def as_set_up(self) -> dict[Route, Attribute]:
        return self._first

    def declare_as(self, earlier: Attributes) -> None:
        """Counts as changed the plain values that differ from what `earlier` first saw of the same object."""
        for route, first in earlier._first.items():
            if route in self._first and first.kind is self._first[route].kind is ValueKind.DATA:
                self._first = self._first | {route: first} if first.digest != self._first[route].digest else self._first
                self._copies[route] = earlier._copies.get(route, _ABSENT)

    def accept_edits(self) -> None:
        """Takes what the script has set since the run was entered, and before its first loop, as set up."""
        self._first = dict(self._first)
        for route, seen in self.read().items():
            if _differs(self._last.get(route), seen) and not _differs(self._first.get(route), self._last.get(route)):
                self._first[route] = seen
                self._copies[route] = copy_of(seen) if seen.size <= _COPIED else _ABSENT

    def changes(self, *, copied: bool = False, largest: float = float("inf")) -> Changes:
        """Returns what differs from the script's set-up. Unless `copied`, the values are the live ones."""
        shuffled = self._shuffled(now := self.read())
        found: Changes = {route: (REORDERED, order, digests.of(order)) for route, order in shuffled.items()}
        for route, seen in now.items():
            first = self._first.get(route)
            if not _differs(first, seen) or self._is_ignored(route) or _is_within(route, shuffled):
                continue
            if seen.kind is ValueKind.OBJECT:
                found[route] = REPLACED, None, seen.digest
            elif seen.kind is ValueKind.GENERATOR:
                found[route] = DRAWN, rng.state_of(seen.value), seen.digest
            elif seen.size > largest:
                found[route] = LEFT_OUT, None, seen.digest
            else:
                how = FILLED if first is not None and first.value is seen.value else SET
                found[route] = how, pytree.clone(seen.value) if copied else seen.value, seen.digest
        gone = (route for route, seen in self._first.items() if route not in now and seen.kind is ValueKind.DATA)
        return found | {
            route: (DELETED, None, "") for route in gone if not _is_within(route, shuffled) and self._is_deleted(route)
        }

    def _is_ignored(self, route: Route) -> bool:
        return _is_within(route, self.ignored) or _is_within(route, self.scratch)

    def _is_deleted(self, route: Route) -> bool:
        holder = self._holder(route)
        return isinstance(holder, nn.Module | dict) and _get(holder, route[-1]) is _ABSENT

    def unstorable(self) -> dict[Route, Any]:
        """Returns the objects that have taken the place of others, where no checkpoint could bring them back."""
        found: dict[Route, Any] = {}
        shuffled = self._shuffled(now := self.read(arrays=False))
        for route, seen in now.items():
            if _is_within(route, shuffled):
                continue
            first = self._first.get(route)
            new = seen.kind is not ValueKind.DATA and (first is None or first.kind is not seen.kind)
            other = first is not None and seen.kind is ValueKind.OBJECT and first.digest != seen.digest
            if (new or other) and not _is_within(route, self.ignored) and not _is_within(route, found):
                found[route] = seen.value
        return found

    def restore(self, changes: Changes) -> list[str]:
        """Leaves the object as it was set up, but for these changes. Returns what could not be put back."""
        now, lost = self.read(), []
        if self._reorder(now, changes):
            now = self.read()
        done = {route for route, change in changes.items() if change[0] == REORDERED}
        for route in [*self._first, *(route for route in now if route not in self._first)]:
            if route in changes or _is_within(route, done) or self._is_ignored(route):
                continue
            if _differs(self._first.get(route), now.get(route)) and not self._revert(route, changes):
                lost.append(route)
        missing: set[Route] = set()  # objects that the script has yet to make, which `unstorable` has named
        for route, change in changes.items():
            if not _is_within(route, missing) and not self._apply(route, changes):
                missing.add(route) if change[0] in (REPLACED, DRAWN) else lost.append(route)
        self._last = self.read()
        return [spell(self.name, route) for route in lost]

    def _reorder(self, now: dict[Route, Attribute], changes: Changes) -> bool:
        """Returns whether a list was put in another order."""
        orders = dict.fromkeys(self._shuffled(now).keys() - changes.keys())
        orders |= {route: order for route, (how, order, _) in changes.items() if how == REORDERED and route in now}
        for route, order in orders.items():
            live, items = now[route].value, self._copies.get(route)
            if type(live) is list and type(items) is list and (order is None or len(order) == len(items)):
                live[:] = items if order is None else [items[place] for place in order.tolist()]
        return bool(orders)

    def _revert(self, route: Route, changes: Changes) -> bool:
        first, holder = self._first.get(route), self._holder(route)
        live = _ABSENT if holder is _ABSENT else _get(holder, route[-1])
        seen = None if live is _ABSENT else self._scan().read(live)  # putting its holder back may have done it
        if holder is _ABSENT or not _differs(first, seen):
            return True
        if first is None:
            at_home = self._originals.get(id(holder), (None, None))[1] == route[:-1] or isinstance(holder, _OF_A_MODEL)
            if (
                at_home
                and seen is not None
                and seen.kind is ValueKind.DATA
                and not isinstance(holder, list | tuple | deque)
            ):
                _remove(holder, route[-1])
            return True
        if seen is None and (live is not _ABSENT or _is_within(route[:-1], changes)):
            return True  # it has become a parameter, or its holder is of another kind
        _put(self._own_holder(route, changes), route[-1], first.value)
        again = self._scan().read(first.value)
        if again is None or again.digest == first.digest:
            return True
        copied = self._copies.get(route, _ABSENT)
        if first.kind is ValueKind.OBJECT:  # a list's items can be put back, and a table's new keys do no harm
            if type(copied) is list:
                first.value[:] = copied
            return True
        return copied is not _ABSENT and fill(first.value, pytree.clone(copied))

    def _apply(self, route: Route, changes: Changes) -> bool:
        (how, value, digest), holder, key = changes[route], self._holder(route), route[-1]
        if holder is _ABSENT or how == LEFT_OUT:
            return how == LEFT_OUT
        live, first = _get(holder, key), self._first.get(route)
        seen = None if live is _ABSENT else self._scan().read(live)
        if how == DELETED:
            _remove(self._own_holder(route, changes), key)
        elif how == REPLACED:
            return seen is not None and seen.digest == digest
        elif how == REORDERED:
            return seen is not None and np.array_equal(self._order(route, seen), value)  # type: ignore[arg-type]
        elif how == DRAWN:
            return seen is not None and seen.kind is ValueKind.GENERATOR and fill(live, revive(value))
        elif seen is None and live is not _ABSENT:  # it is still a parameter: the model has yet to be changed
            return False
        elif seen is None or seen.digest != digest:
            value = revive(value)
            filled = how == FILLED and first is not None and fill(first.value, value)
            return _put(self._own_holder(route, changes), key, first.value if filled and first else value)
        return True

    def _own_holder(self, route: Route, changes: Changes) -> Any:
        """Returns the holder, to write into.

        One of the script's first objects that only stands in for another is copied.
        """
        holder = self.root
        for length, key in enumerate(route[:-1], 1):
            child, place = _get(holder, key), route[:length]
            home = self._originals.get(id(child), (None, None))[1]
            # A container that has only grown is still the same object.
            first, change = self._first.get(place), changes.get(place, ("", None, ""))
            replaced = change[0] == REPLACED and first is not None and first.digest == change[2]
            if home is not None and (home != place or replaced) and not isinstance(child, _OF_A_MODEL):
                with suppress(Exception):
                    _put(holder, key, copy.copy(child))
            holder = _get(holder, key)
        return unwrapped(holder) if isinstance(holder, nn.Module) else holder

    def _holder(self, route: Route) -> Any:
        holder = self.root
        for key in route[:-1]:
            if (holder := _get(holder, key)) is _ABSENT:
                break
        return unwrapped(holder) if isinstance(holder, nn.Module) else holder

    def save_for_undo(self, routes: Iterable[Route]) -> Callable[[], None]:
        """Copies these attributes now, and returns a function that puts them back."""
        saved = []
        for route in routes:
            if (holder := self._holder(route)) is not _ABSENT:
                value = _get(holder, route[-1])
                drawn = isinstance(value, rng.GENERATOR_TYPES)
                saved.append((holder, route[-1], value, rng.state_of(value) if drawn else pytree.clone(value)))
        return functools.partial(_undo, saved)

    def undo_to(self, route: Route, seen: Attribute | None, copied: Any) -> Callable[[], None]:
        """Does as `save_for_undo`, for an attribute that was read, and copied by `copy_of`, before it changed."""
        value = _ABSENT if seen is None else seen.value
        copied = value if seen is None or seen.kind is ValueKind.OBJECT else copied
        return functools.partial(_undo, [(self._holder(route), route[-1], value, copied)])

    def close(self) -> None:
        left = {
            route: (self._first.get(route), self._copies.get(route, _ABSENT), digest)
            for route, (how, _, digest) in self.changes().items()
            if how in (SET, FILLED, DRAWN)
        }
        with suppress(TypeError):  # not every object can be referred to weakly
            if left:
                weakref.finalize(self.root, _CHANGED_BY_EARLIER_RUN.pop, id(self.root), None)
                _CHANGED_BY_EARLIER_RUN[id(self.root)] = left


def _undo(saved: list[tuple[Any, Any, Any, Any]]) -> None:
    for holder, key, value, copied in saved:
        if value is _ABSENT:
            _remove(holder, key)
            continue
        _put(holder, key, value)
        if isinstance(value, rng.GENERATOR_TYPES) or not pytree.same(value, copied):
            fill(value, pytree.clone(copied))


def _is_within(route: Route, others: Collection[Route]) -> bool:
    return bool(others) and any(route[:length] in others for length in range(1, len(route) + 1))


def _differs(first: Attribute | None, now: Attribute | None) -> bool:
    if first is None or now is None:
        return first is not now
    return first.digest != now.digest or (now.kind is ValueKind.OBJECT and first.value is not now.value)


def copy_of(seen: Attribute) -> Any:
    if seen.kind is ValueKind.GENERATOR:
        return rng.state_of(seen.value)
    if seen.kind is ValueKind.OBJECT:
        return list(seen.value) if type(seen.value) is list else None
    return pytree.clone(seen.value)


def fill(target: Any, value: Any) -> bool:
    """Makes `target` itself equal to `value`, since other objects may hold it too. Returns whether that can be done."""
    if isinstance(target, rng.GENERATOR_TYPES):
        rng.set_state_of(target, value)
        return True
    if type(target) is not type(value):
        return False
    if isinstance(target, torch.Tensor | np.ndarray):
        if target.shape != value.shape or target.dtype != value.dtype:
            return False
        if isinstance(target, torch.Tensor):
            with torch.inference_mode(target.is_inference()):
                target.detach().copy_(value.detach())
        else:
            target[...] = value
    elif isinstance(target, dict):
        items = {key: target[key] if key in target and fill(target[key], item) else item for key, item in value.items()}
        target.clear()
        for key, item in items.items():
            target[key] = item
    elif isinstance(target, list | tuple) and len(target) == len(value) and _holds_arrays(target):
        kept = [old if pytree.same(old, new) or fill(old, new) else new for old, new in zip(target, value, strict=True)]
        if isinstance(target, tuple):
            return all(old is new for old, new in zip(target, kept, strict=True))
        target[:] = kept
    elif isinstance(target, list | deque | set | bytearray):
        target.clear()
        target.update(value) if isinstance(target, set) else target.extend(value)
    else:
        return False
    return True


def _holds_arrays(items: Any) -> bool:
    """Tells whether it is a fixed list of distinct arrays. In `[zeros] * n`, filling one would fill them all."""
    arrays = [id(item) for item in items if isinstance(item, torch.Tensor | np.ndarray)]
    return 0 < len(arrays) == len(set(arrays))


def _get(holder: Any, key: Any) -> Any:
    if isinstance(holder, nn.Module):
        holder = unwrapped(holder)
        places = (vars(holder), holder._modules, holder._parameters, holder._buffers)
        return next((place[key] for place in places if key in place), _ABSENT)
    if isinstance(holder, list | tuple | deque) and isinstance(key, int):
        return holder[key] if key < len(holder) else _ABSENT
    return _table_of(holder, key).get(key, _ABSENT)


def _table_of(holder: Any, key: Any) -> MutableMapping[Any, Any]:
    attributes = attributes_of(holder)
    return holder if isinstance(holder, dict) and key not in attributes else attributes


def _put(holder: Any, key: Any, value: Any) -> bool:
    if _get(holder, key) is value:
        return True
    if isinstance(holder, list | tuple | deque) and isinstance(key, int):
        if isinstance(holder, tuple) or key >= len(holder):
            return False
        holder[key] = value
    else:
        _table_of(holder, key)[key] = value
    now = _get(holder, key)
    return now is value or (type(value) in pytree.ATOMS and pytree.same(now, value))  # shared memory gives a copy


def _remove(holder: Any, key: Any) -> None:
    _table_of(holder, key).pop(key, None)
