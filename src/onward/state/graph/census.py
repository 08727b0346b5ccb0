"""`Census`: how every object in reach stands now, so that what changes can be found later.

Objects of one class are read a thousand at a time into flat lists, and compared by identity. So the loops over a
dataset's million records run inside the interpreter's own functions.
"""

from __future__ import annotations

import bisect
import math
import operator
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, chain, compress
from typing import Any, NamedTuple

import numpy as np

from onward.state.graph import arrays, kinds, liveness
from onward.state.graph.kinds import Kind
from onward.state.graph.reader import (
    ENTRIES,
    FIELDS,
    IGNORED,
    ITEMS,
    VALUES,
    Read,
    Reader,
    differing,
    is_users_function,
    same,
)
from onward.state.graph.scopes import Globals, Scope
from onward.state.third_party import class_name
from onward.utils import pytree
from onward.utils.memory import collector_paused
from onward.utils.origins import is_users_file

KEYS = "keys"
_AT_ONCE = 1024
_values = operator.methodcaller("values")


@dataclass(frozen=True)
class Reach:
    """How far a census goes."""

    objects: int = 20_000_000
    widest: int | None = None
    """How many items of each container are looked into."""
    longest: float = math.inf
    """A longer container is not watched at all."""
    read: float = 16 << 30
    """How many bytes of arrays on the host are watched in all."""
    largest: float = math.inf
    """A larger array is not watched."""
    copied: int = 1 << 28
    """How many bytes of arrays are copied in all, so that they can be put back."""
    follows_code: bool = True
    """Whether functions, classes and modules lead to more than closures."""
    only_named: bool = False
    """Whether a function leads only to the globals that it mentions."""
    closed: tuple[type, ...] = ()


@dataclass
class Change:
    """One part of one object, and what it held earlier."""

    node: Any
    part: str
    before: Any

    def as_now(self, reader: Reader) -> Change:
        """Returns one that leads back to the present."""
        if self.part != VALUES:
            return Change(self.node, self.part, reader.read(self.node, self.part))
        if reader.kind(type(self.node)) is Kind.ARRAY and (own := arrays.own_part(self.node)) is not None:
            layout = arrays.Layout(own.dtype, tuple(own.shape))  # a digest would wait for the device
            return Change(self.node, VALUES, arrays.Reading(layout, (), arrays.flat(own).clone()))
        return Change(self.node, VALUES, reading_of(reader, self.node, copied=True))

    def holds(self, reader: Reader) -> bool:
        """Tells whether the object is as it was."""
        if self.part == FIELDS:
            return not self.names(reader)
        if self.part != VALUES:
            return same(reader.read(self.node, self.part), self.before)
        if isinstance(self.before, arrays.Reading) and not self.before.digests:
            return self.before.copy.equal(arrays.flat(arrays.own_part(self.node)))  # type: ignore[no-any-return]
        now = reading_of(reader, self.node, copied=False)
        return now.matches(self.before) if isinstance(now, arrays.Reading) else pytree.same(now, self.before)

    def names(self, reader: Reader) -> list[Any]:
        """Returns the attributes or keys that are not as they were."""
        return differing(self.before, reader.read(self.node, self.part))

    def undo(self, reader: Reader) -> bool:
        """Returns whether the object is as it was, afterwards."""
        if self.part != VALUES:
            return reader.write(self.node, self.part, self.before)
        if self.holds(reader):
            return True
        if isinstance(self.before, arrays.Reading):
            arrays.write(self.node, self.before.layout, arrays.blocks_of(self.node, self.before))
        elif reader.kind(type(self.node)) is Kind.GENERATOR:
            arrays.set_state_of(self.node, self.before)
        return self.holds(reader)


def reading_of(reader: Reader, node: Any, *, copied: bool) -> Any:
    if (kind := reader.kind(type(node))) is Kind.ARRAY:
        return arrays.read(node, copied=copied)
    return arrays.state_of(node) if kind is Kind.GENERATOR else arrays.progress_of(node)


class Step(NamedTuple):
    """How the census came to an object. With no `holder`, the `key` names one of its roots."""

    holder: Any
    part: str
    key: Any


class _Batch:
    """One part of some objects of one class."""

    def __init__(self, nodes: list[Any], part: str, read: Read) -> None:
        self.nodes, self.part, self.read = nodes, part, read
        while True:
            tables = list(map(read, nodes))
            self.sizes = list(map(len, tables))
            self.keys = [] if part == ITEMS else list(chain.from_iterable(tables))
            self.values = list(self._values_in(tables))
            if sum(self.sizes) == len(self.values) and len(self.keys) in (0, len(self.values)):
                break  # or else another thread has come in between

    def _values_in(self, tables: list[Any]) -> Iterator[Any]:
        return chain.from_iterable(tables if self.part == ITEMS else map(_values, tables))

    def is_current(self) -> bool:
        tables = list(map(self.read, self.nodes))
        return (
            list(map(len, tables)) == self.sizes
            and all(map(operator.is_, self._values_in(tables), self.values))
            and all(map(operator.is_, chain.from_iterable(tables), self.keys))
        )

    @cached_property
    def starts(self) -> list[int]:
        return list(accumulate(self.sizes, initial=0))

    def first(self, number: int) -> Any:
        span = slice(self.starts[number], self.starts[number + 1])
        return self.values[span] if self.part == ITEMS else dict(zip(self.keys[span], self.values[span], strict=True))

    @cached_property
    def _places(self) -> dict[int, int]:
        held = self.values + self.keys
        return dict(zip(map(id, reversed(held)), range(len(held) - 1, -1, -1), strict=True))

    def step_to(self, value: Any) -> Step:
        is_key, place = divmod(self._places[id(value)], len(self.values))
        number = bisect.bisect_right(self.starts, place) - 1
        if is_key or self.part == ITEMS:
            return Step(self.nodes[number], KEYS if is_key else ITEMS, place - self.starts[number])
        return Step(self.nodes[number], self.part, self.keys[place])


class Census:
    """It keeps every object that it has met alive, so that no id passes to another.

    Args:
        reader: What reads an object.
        reach: How far to go.
        roots: Objects by name. Each is walked to its end before the next, which decides what an object is called.
        known: Other censuses, whose objects this one leaves to them.
    """

    @collector_paused()
    def __init__(self, reader: Reader, reach: Reach, roots: Mapping[str, Any], known: Sequence[Census] = ()) -> None:
        self._reader, self._reach, self._known = reader, reach, [one.found for one in known]
        self.roots: dict[str, Any] = {}
        self.found: dict[int, _Batch | str] = {}
        """By id, where each object was first seen."""
        self._batches: list[_Batch] = []
        self.values: dict[int, Change] = {}
        """The arrays, generators and iterators, by id."""
        self.functions: list[types.FunctionType] = []
        self.unwatched: list[Any] = []
        """What is opaque, too large, or the first of what lies beyond the reach."""
        self._left, self._to_read, self._to_copy = reach.objects, reach.read, reach.copied
        self._waiting: list[tuple[str, Any]] = list(roots.items())
        self._mentioned: defaultdict[Scope, set[str]] = defaultdict(set)
        self._seen_kinds: set[type] = set()
        while self._waiting:
            name, root = self._waiting.pop(0)
            if not any(id(root) in one for one in (self.found, *self._known)):
                while name in self.roots:
                    name += "'"
                self.roots[name], self.found[id(root)] = root, name
                self._walk([root])
            while not self._waiting and self._mentioned:
                self._walk_mentioned(*self._mentioned.popitem())
        del self._known

    def _walk_mentioned(self, scope: Scope, names: set[str]) -> None:
        names -= {key for batch in self._batches if batch.nodes[0] is scope for key in batch.keys}
        self.found.setdefault(id(scope), scope.name)
        self._walk(self._add([scope], FIELDS, partial(_some_of, names)) if names else [])

    def _walk(self, level: list[Any]) -> None:
        reader = self._reader
        while level:
            if shut := {*reader.apart, *IGNORED}.intersection(map(id, level)):
                level = [one for one in level if id(one) not in shut]
            self.unwatched += level[self._left :][:1]
            level = level[: self._left]
            self._left -= len(level)
            groups = defaultdict(list)
            for node in level:
                groups[type(node)].append(node)
            level = [child for kind, nodes in groups.items() for child in self._open(kind, nodes)]

    def _open(self, kind: type, nodes: list[Any]) -> list[Any]:
        """Takes note of objects of one class, and returns the new ones that they hold."""
        reader, reach, children = self._reader, self._reach, []
        parts = {} if issubclass(kind, reach.closed) else reader.parts(nodes[0])
        if (sort := reader.kind(kind)) is Kind.OPAQUE and not kinds.is_only_read(kind):
            self.unwatched += nodes
        elif sort is Kind.ARRAY and issubclass(kind, np.ndarray):
            boxes = [one for one in nodes if one.dtype == object]
            children = self._add(boxes, ITEMS, partial(reader.read, part=ITEMS)) if boxes else []
            self._note_values([one for one in nodes if not one.dtype.hasobject and not arrays.is_constant(one)], sort)
        elif sort in (Kind.ARRAY, Kind.GENERATOR, Kind.ITERATOR):
            self._note_values([one for one in nodes if id(one) not in reader.owned and not reader.is_handle(one)], sort)
        elif kinds.is_sharded_in_place(kind):
            self.unwatched += [one for one in nodes if id(one) not in reader.owned]
        if reach.follows_code:
            self._follow_code(kind, nodes)
        elif sort is Kind.CODE:
            nodes = [one for one in nodes if getattr(one, "__closure__", None)] if kind is types.FunctionType else []
        for part, read in parts.items():
            if part == FIELDS and not reader.only.keys().isdisjoint(map(id, nodes)):
                read = reader.fields
            all_count = part == FIELDS or reach.longest == math.inf
            short = nodes if all_count else [one for one in nodes if len(read(one)) <= reach.longest]
            for start in range(0, len(short), _AT_ONCE):
                children += self._add(short[start : start + _AT_ONCE], part, read)
        return children

    def _add(self, nodes: list[Any], part: str, read: Read) -> list[Any]:
        batch, widest = _Batch(nodes, part, read), self._reach.widest
        held: Iterable[list[Any]] = (batch.values, batch.keys) if part == ENTRIES else (batch.values,)
        if widest is not None and part != FIELDS and max(batch.sizes) > widest:
            spans = zip(batch.starts, batch.sizes, strict=False)
            held = [[one for start, size in spans for one in batch.values[start : start + min(size, widest)]]]
        new: dict[int, Any] = {}
        for values in held:
            present = set(map(type, values))
            if others := {kind for kind in present if self._reader.kind(kind) is not Kind.VALUE}:
                values = (
                    values if others == present else list(compress(values, map(others.__contains__, map(type, values))))
                )
                new.update(zip(map(id, values), values, strict=True))
        if new or not isinstance(nodes[0], tuple | frozenset) or part != ITEMS:
            self._batches.append(batch)
        for known in (self.found, *self._known):
            for identity in new.keys() & known.keys():
                del new[identity]
        self.found.update(dict.fromkeys(new, batch))
        return list(new.values())

    def _note_values(self, nodes: list[Any], sort: Kind) -> None:
        for node in nodes:
            size = arrays.size_of(node) if sort is Kind.ARRAY else 0
            on_host = size * getattr(node, "is_cpu", True)
            if size > self._reach.largest or on_host > self._to_read:
                self.unwatched.append(node)
                continue
            copied = size <= min(self._to_copy, self._reach.copied // 16)
            self._to_read, self._to_copy = self._to_read - on_host, self._to_copy - size * copied
            self.values[id(node)] = Change(node, VALUES, reading_of(self._reader, node, copied=copied))

    def _follow_code(self, kind: type, nodes: list[Any]) -> None:
        """Adds the script's own classes and modules that these objects use to the roots."""
        for one in [kind, *(nodes if issubclass(kind, type) else ())]:
            if one not in self._seen_kinds and self._reader.kind(one) is not Kind.HANDLE:
                self._seen_kinds.add(one)
                bases = filter(kinds.is_users_class, one.__mro__)
                self._waiting += [(f"class {class_name(base)}", base) for base in bases]
        tables = []
        if kind is types.FunctionType:
            self.functions += (own := list(filter(is_users_function, nodes)))
            tables = [(one.__globals__, [one.__code__, *liveness.nested_in(one.__code__)]) for one in own]
        elif kind is types.ModuleType:
            tables = [(vars(one), []) for one in nodes if is_users_file(vars(one).get("__file__") or "<frozen")]
        for table, codes in tables:
            scope = self._reader.globals_of(table)
            if self._reach.only_named:
                self._mentioned[scope].update(*(code.co_names for code in codes))
            elif id(scope) not in self.found:
                self._waiting.append((scope.name, scope))

    @collector_paused()
    def changes(self) -> list[Change]:
        """Returns every part of every object that is not as it was."""
        reader, found = self._reader, []
        for batch in self._batches:
            if (batch.part == ITEMS and isinstance(batch.nodes[0], tuple | frozenset)) or batch.is_current():
                continue
            for number, node in enumerate(batch.nodes):
                before, now = batch.first(number), batch.read(node)
                if same(now, before):
                    continue
                if batch.part == FIELDS:
                    before = reader.counted(node, before)
                    if not differing(before, reader.counted(node, now)):
                        continue
                found.append(Change(node, batch.part, before))
        found += [one for key, one in self.values.items() if key not in reader.owned and not one.holds(reader)]
        return [one for one in found if not reader.is_apart(one.node)]

    def step_to(self, value: Any) -> Step:
        where = self.found[id(value)]
        return Step(None, "", where) if isinstance(where, str) else where.step_to(value)

    def nodes(self, wanted: Callable[[Any], bool] = lambda _: True) -> Iterator[Any]:
        """Yields the objects that it has looked into. `wanted` is asked about one of each class."""
        for batch in self._batches:
            yield from batch.nodes if wanted(batch.nodes[0]) else ()
        yield from (one.node for one in self.values.values() if wanted(one.node))


def _some_of(names: set[str], scope: Globals) -> dict[str, Any]:
    return {name: scope.table[name] for name in sorted(names) if name in scope.table}


class Moment:
    """How some objects stood at an earlier time, such as the start of an epoch, so that code can see them so again.

    Args:
        census: One that was taken at that time, or at a later one.
        earlier: For the second case, what leads from the census back to that time.
    """

    def __init__(self, census: Census, earlier: Sequence[Change] = ()) -> None:
        self.census, self._earlier = census, {(id(one.node), one.part): one for one in earlier}

    def changes(self) -> list[Change]:
        found: dict[tuple[int, str], Change] = {}
        for change in self.census.changes():
            if (other := found.setdefault((id(change.node), change.part), change)) is not change:
                other.before = other.before | change.before  # a module's variables, as they came to be mentioned
        return list((found | self._earlier).values())
