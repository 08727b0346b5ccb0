"""The changes to a script's objects as data. In it a number or a text stands for itself, and `[n]` for the `n`th node.

Each of the `changes` is an object, a part of it, and a record. For `fields` and `entries` that has the keys that
changed, their values, the keys that are gone, and any new order. For `items` it has how many are kept, where others
have moved from, and the new ones. For `values` it has a generator's `state`, or an array's layout, digests and `bytes`.
`moments` lead back to earlier times, `small` and `blocks` hold the arrays' bytes, `began` and `contents` tell an edit,
and `counters` are those of `enumerate` and `islice`. A node begins with:

- `scope`, `root` or `named` for a function's or a module's variables, a start of the census, or a tracked part;
- `in` for what the script has set up at a key of another node;
- `object`, `tuple`, `array`, `generator`, `function` or `made` for what training has created;
- `code` for a class that is already imported, or one of torch's or `math`'s functions;
- `value`, `text`, `numpy`, `member`, `id` or `pid` for what cannot change;
- `replayed` for an iterator of a hand-written loop, `live` for what is left to the script, and `lost` for the rest.
"""

from __future__ import annotations

import enum
import functools
import itertools
import os
import re
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from onward.state import devices, rng
from onward.state.graph import arrays, code, kinds, liveness, scopes
from onward.state.graph.census import Census, Change
from onward.state.graph.kinds import Kind
from onward.state.graph.places import Place
from onward.state.graph.reader import (
    ENTRIES,
    FIELDS,
    ITEMS,
    VALUES,
    Reader,
    Replayed,
    cells_of,
    differing,
    factory_of,
    is_same,
    is_users_function,
)
from onward.state.graph.scopes import Scope
from onward.state.third_party import class_name
from onward.utils import pytree

_SHORT = 64
"""A list of no more items is stored whole."""
_PID = re.compile(r"(?i)(^|_)pid($|_)")
_LARGE = 1 << 20
LARGEST_IN_A_MOMENT = 1 << 24
_PLAIN_ARRAYS: set[type] = {torch.Tensor, nn.Parameter, np.ndarray, np.memmap}


class Unstorable(NamedTuple):
    """Something that training has made or changed, and that no checkpoint can bring back."""

    place: Place
    value: Any
    remade: bool
    """Whether it is enough that the script makes it again, on its way to the checkpoint's place."""


def place_in(censuses: Iterable[Census], node: Any) -> Place:
    steps = []
    while not isinstance(node, Scope) and (census := next((one for one in censuses if id(node) in one.found), None)):
        if (step := census.step_to(node)).holder is None:
            node = Scope(step.key)
        else:
            steps.append(step)
            node = step.holder
    root = Place(None, "", getattr(node, "name", "an object") if isinstance(node, Scope) else "an object")
    return functools.reduce(lambda outer, step: Place(outer, step.part, step.key), reversed(steps), root)


class Encoder:
    """Encodes the changes of one capture.

    Args:
        reader: What reads an object.
        censuses: What the script has set up, by name. Those objects are referred to by the way to them.
        named: What a handler stores, by name.
        held: The memory that another object's state dict has.
        copied: Whether the result must not refer to live memory.
    """

    def __init__(
        self,
        reader: Reader,
        censuses: Mapping[str, Census],
        named: Mapping[str, Any],
        held: Container[Any],
        copied: bool,
    ) -> None:
        self._reader, self._censuses, self._named, self._held, self._copied = reader, censuses, named, held, copied
        self._names = {id(one): name for name, one in reversed(list(named.items()))}
        self._pid = os.getpid()
        self.nodes: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._alive: list[Any] = []
        self._waiting: deque[Callable[[], None]] = deque()
        self._arrays: list[tuple[list[Any], Any]] = []
        self.small = bytearray()
        self.blocks: dict[str, torch.Tensor] = {}
        self.made: dict[int, tuple[Place, int]] = {}
        """The bytes of the new arrays in each variable or attribute."""
        self.unstorable: list[Unstorable] = []
        self.for_a_moment = False
        """Whether the values are of an earlier time, which is worth no dataset and no warning."""

    def knows(self, node: Any) -> bool:
        return (
            isinstance(node, Scope)
            or id(node) in self._numbers
            or any(id(node) in one.found for one in self._censuses.values())
        )

    def finish(self) -> None:
        """Encodes what the objects so far hold. It is a loop, since a chain of objects may be of any length."""
        while self._waiting:
            self._waiting.popleft()()

    # One part of one object

    def change(self, change: Change, forced: Collection[Any] = ()) -> list[Any] | None:
        """Encodes how an object differs from what it was, and the `forced` keys or blocks even if they do not."""
        node, part, place = change.node, change.part, place_in(self._censuses.values(), change.node)
        if id(node) in self._names and place.outer is None:
            place = Place(Place(None, "", "tracked"), FIELDS, self._names[id(node)])
        if part == VALUES:
            return [self.value(node, place), part, self._values(node, change.before, forced, place)]
        record = self._difference(node, part, change.before, self._reader.read(node, part), forced, place)
        return [self.value(node, place), part, record] if part == ITEMS or any(record) else None

    def earlier(self, change: Change, since_set_up: Change | None) -> list[Any] | None:
        """Encodes the way from the present back to what the object was.

        A variable that is no longer in use, and then was as it had been set up, is left out, since it may be edited.
        """
        node, part, before, place = change.node, change.part, change.before, Place(None, "", "")
        if part != VALUES:
            now = self._reader.read(node, part)
            base = since_set_up.before | now if since_set_up and isinstance(node, Scope) else now
            record = self._difference(node, part, base, before, (), place)
        elif isinstance(before, arrays.Reading) and before.copy is not None and before.layout.dtype is not None:
            data = arrays.from_bytes(before.copy) if isinstance(before.copy, bytes) else before.copy
            record = self._array_values(arrays.shaped(data, before.layout), None, ())
        elif self._reader.kind(type(node)) is Kind.GENERATOR:
            record = ["state", before]
        else:
            return None
        return [self.value(node, place), part, record]

    def _difference(
        self, node: Any, part: str, base: Any, now: Any, forced: Collection[Any], place: Place
    ) -> list[Any]:
        if part == ITEMS:
            return self._items(base, now, place)
        keys = [key for key in dict.fromkeys([*differing(base, now), *forced]) if key in now]
        # An object that notes its process makes its parts anew in another: rightly a file, and wrongly a generator.
        pids = [key for key in keys if type(now[key]) is int and now[key] == self._pid and _PID.search(str(key))]
        if pids and not self._only_draws(now.values()):
            keys = [key for key in keys if key not in pids]
        gone = [] if isinstance(node, Scope) else [key for key in {**base, **dict.fromkeys(forced)} if key not in now]
        usual = [*(key for key in base if key in now), *(key for key in keys if key not in base)]
        order = list(now) if part == ENTRIES and not all(map(is_same, usual, now)) else []
        replayed = part == FIELDS and id(node) in self._reader.iterated and hasattr(type(node), "__iter__")
        values = [
            self._add(["pid" if key in pids else "live"])
            if key in pids or (replayed and self._is_iterator(now[key]) and not self._to_replay(now[key]))
            else self.value(now[key], Place(place, part, key))
            for key in keys
        ]
        return [self._all(keys, place), values, self._all(gone, place), self._all(order, place)]

    def _is_iterator(self, value: Any) -> bool:
        return self._reader.kind(type(value)) is Kind.ITERATOR

    def _to_replay(self, value: Any) -> Replayed | None:
        return self._reader.to_replay(value) if self._is_iterator(value) and not self.for_a_moment else None

    def _only_draws(self, held: Collection[Any]) -> bool:
        draws = any(self._reader.kind(type(one)) is Kind.GENERATOR for one in held)
        return draws and not any(map(self._reader.is_handle, held))

    def _items(self, base: Sequence[Any], now: Sequence[Any], place: Place) -> list[Any]:
        """A long list that has grown or been shuffled is stored by where its items were."""
        if len(base) <= _SHORT:
            return [0, None, self._all(now, place)]
        kept = sum(1 for _ in itertools.takewhile(bool, map(is_same, base, now)))
        rest, where = now[kept:], dict(zip(map(id, base), itertools.count()))
        places = np.fromiter(map(where.get, map(id, rest), itertools.repeat(-1)), np.int64, len(rest))
        if (places >= 0).sum() <= _SHORT:
            return [kept, None, self._all(rest, place)]
        return [kept, [len(base), places], self._all(list(itertools.compress(rest, places < 0)), place)]

    def _all(self, values: Sequence[Any], place: Place) -> list[Any]:
        if pytree.ATOMS.issuperset(map(type, values)) and self._names.keys().isdisjoint(values):
            return list(values)
        return [self.value(one, Place(place, ITEMS, number)) for number, one in enumerate(values)]

    def _values(self, node: Any, before: Any, forced: Collection[int], place: Place) -> list[Any]:
        if (kind := self._reader.kind(type(node))) is Kind.GENERATOR:
            return ["state", arrays.state_of(node)]
        if kind is Kind.ARRAY and self._is_held(node):
            return ["kept"]
        if kind is Kind.ARRAY and (part := arrays.own_part(node)) is not None:
            return self._array_values(part, before, forced)
        if replayed := self._to_replay(node):
            return ["kept"] if replayed.number is None else ["replayed", replayed.number]
        self._note(place, node, remade=False)
        return ["lost"]

    def _array_values(self, array: Any, before: arrays.Reading | None, forced: Collection[int]) -> list[Any]:
        now = arrays.read(array)
        dtype = now.layout.dtype
        record = [
            "bytes",
            dtype if isinstance(dtype, torch.dtype) else np.lib.format.dtype_to_descr(dtype),
            list(now.layout.shape),
            list(now.digests),
        ]
        if now.copy is not None:
            self.small += now.copy
            return [*record, len(self.small) - len(now.copy), len(now.copy)]
        first = before.digests if before is not None and before.layout == now.layout else [None] * len(now.digests)
        numbers = [number for number, one in enumerate(now.digests) if one != first[number] or number in forced]
        blocks = arrays.flat(array).split(arrays.BLOCK)
        self.blocks |= {now.digests[n]: blocks[n].clone() if self._copied else blocks[n] for n in numbers}
        return [*record, numbers, None]

    def _is_held(self, array: Any) -> bool:
        return (
            arrays.size_of(array) >= _LARGE
            and (memory := arrays.memory_of(array)) is not None
            and memory.key in self._held
        )

    def _note(self, place: Place, value: Any, *, remade: bool) -> None:
        if not self.for_a_moment:
            self.unstorable.append(Unstorable(place, value, remade))

    # One value

    def value(self, value: Any, place: Place) -> Any:
        if type(value) in pytree.ATOMS:  # a table may be keyed by its parameters' ids
            return self._add(["id", self._names[value]]) if type(value) is int and value in self._names else value
        if id(value) not in self._numbers:
            self._numbers[id(value)] = number = self._add(None)[0]
            self._alive.append(value)
            self._waiting.append(lambda: self.nodes.__setitem__(number, self._node(value, place)))
        return [self._numbers[id(value)]]

    def _add(self, node: Any) -> list[int]:
        self.nodes.append(node)
        return [len(self.nodes) - 1]

    def _node(self, value: Any, place: Place) -> list[Any]:
        kind, reader = type(value), self._reader
        if isinstance(value, Scope):
            return ["scope", value.name]
        if reader.kind(kind) is Kind.VALUE:
            return self._plain(value, place)
        if id(value) in self._names:
            return ["named", self._names[id(value)]]
        is_short = kind is tuple and len(value) <= 16 and pytree.ATOMS.issuperset(map(type, value))
        for name, census in self._censuses.items():
            if id(value) in census.found and not is_short:
                holder, part, key = census.step_to(value)
                if holder is None:
                    return ["root", name, key]
                return ["in", self.value(holder, place), part, self.value(key, place)]
        if (
            reader.is_apart(value)
            or reader.is_handle(value)
            or (reader.kind(kind) is Kind.ARRAY and self._is_held(value))
        ):
            return ["live"]
        if self.for_a_moment and (is_heavy(value) or self._is_iterator(value)):
            return ["live"]
        if replayed := self._to_replay(value):
            return (
                ["live"]
                if replayed.number is None
                else ["replayed", replayed.number, self.value(replayed.recipe, place)]
            )
        makers = {
            Kind.OBJECT: self._object,
            Kind.CODE: self._code,
            Kind.ARRAY: self._array,
            Kind.GENERATOR: self._generator,
        }
        return makers.get(reader.kind(kind), self._lost)(value, place)

    def _lost(self, value: Any, place: Place) -> list[Any]:
        sort = self._reader.kind(type(value))
        remade = (
            sort is Kind.CODE or arrays.is_constant(value) or (sort is Kind.OPAQUE and kinds.is_only_read(type(value)))
        )
        self._note(place, value, remade=remade)
        return ["lost", code.describe(value), remade]

    def _plain(self, value: Any, place: Place) -> list[Any]:
        if isinstance(value, enum.Enum):
            return ["member", self.value(type(value), place), value.name]
        if isinstance(value, np.generic | np.dtype):
            dtype = np.lib.format.dtype_to_descr(value if isinstance(value, np.dtype) else value.dtype)
            return ["numpy", dtype, value.tobytes() if isinstance(value, np.generic) else None]
        if type(value) in kinds.AS_TEXT:
            return ["text", type(value).__name__, kinds.AS_TEXT[type(value)][0](value)]
        storable = isinstance(value, PurePath) or type(value) in (complex, range, torch.dtype, torch.device, torch.Size)
        return ["value", value] if storable else self._lost(value, place)

    def _parts(self, value: Any, place: Place) -> dict[str, Any]:
        parts = self._reader.parts(value)
        return {part: self._difference(value, part, {}, self._reader.read(value, part), (), place) for part in parts}

    def _object(self, value: Any, place: Place) -> list[Any]:
        kind = type(value)
        is_known = self.knows(kind) or code.name_of(kind) is not None or kind is types.CellType
        if isinstance(value, tuple | frozenset):
            fields = None if is_known else getattr(kind, "_fields", None)
            made_by = self.value(kind, place) if is_known else None
            return ["tuple", made_by, fields, self._all(self._reader.read(value, ITEMS), place)]
        if not (builds := is_known and code.can_build(kind) and id(value) not in self._reader.owned):
            self._note(place, value, remade=True)
        made_by = self.value(kind, place) if builds and kind is not types.CellType else builds
        return ["object", class_name(kind), made_by, self.value(factory_of(value), place), self._parts(value, place)]

    def _code(self, value: Any, place: Place) -> list[Any]:
        kind = type(value)
        if is_users_function(value):
            return self._function(value, place)
        if name := code.name_of(value):
            return ["code", name]
        if kind is types.ModuleType or (kind is weakref.ref and value() is None):
            return ["live"]
        if kind is types.MethodType and (is_users_function(value.__func__) or code.computes(value.__func__)):
            return ["made", "method", self._all([value.__func__, value.__self__], place)]
        if kind is functools.partial:
            return ["made", "partial", self._all([value.func, value.args, value.keywords], place)]
        if kind is slice:
            return ["made", "slice", self._all([value.start, value.stop, value.step], place)]
        return ["made", "weak", self._all([value()], place)] if kind is weakref.ref else self._lost(value, place)

    def _function(self, function: types.FunctionType, place: Place) -> list[Any]:
        """A closure cannot be given the cell of a running function, so a copy must do, if that is never assigned."""
        new = {
            name
            for name, cell in cells_of(function).items()
            if not any(id(cell) in one.found for one in self._censuses.values())
        }
        frames = self._reader.frames.all() if self._reader.frames and new else []
        around = (one for one in frames if function.__code__ in liveness.nested_in(one.f_code))
        shares = "__class__" in new or any(new & scopes.future_of(one).assigns for one in around)
        if shares:
            self._note(place, function, remade=True)
        digest = None if shares else code.digest_of(function.__code__)
        home = self._reader.globals_of(function.__globals__).name
        return ["function", function.__qualname__, home, digest, self._parts(function, place)]

    def _generator(self, value: Any, place: Place) -> list[Any]:
        if type(value) is bytearray:
            return ["generator", "bytearray", None, bytes(value)]
        if type(value) not in rng.GENERATOR_TYPES:
            return self._lost(value, place)
        device = str(value.device) if isinstance(value, torch.Generator) else None
        return ["generator", rng.GENERATOR_TYPES.index(type(value)), device, arrays.state_of(value)]

    def _array(self, value: Any, place: Place) -> list[Any]:
        if type(value) not in _PLAIN_ARRAYS or arrays.own_part(value) is None:
            if type(value) is torch.Tensor and value.is_sparse:
                return ["value", value.detach()]
            return self._lost(value, place)
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject or (type(value) is np.memmap and arrays.is_constant(value)):
                return self._lost(value, place)
            node: list[Any] = ["array", None, None, {}]
        else:
            facts = ["parameter"] * isinstance(value, nn.Parameter) + ["linked"] * (value.grad_fn is not None)
            facts.append("cpu" if value.is_cpu else devices.name_of(value.device))
            plain = not (vars(value) or (value.is_leaf and value.requires_grad))
            node = ["array", None, facts, {} if plain else self._parts(value, place)]
        self._arrays.append((node, value))
        while place.outer is not None and place.part != FIELDS:
            place = place.outer
        self.made[id(place)] = place, self.made.get(id(place), (place, 0))[1] + value.nbytes
        return node

    def fill_arrays(self) -> None:
        """Stores the new arrays' values, last of all. Those that view the same memory will do so again."""
        by_memory: defaultdict[Any, list[tuple[list[Any], Any, Any]]] = defaultdict(list)
        for node, value in self._arrays:
            memory = arrays.memory_of(value)
            by_memory[memory.key if memory else id(value)].append((node, value, memory))
        known = (one.node for census in self._censuses.values() for one in census.values.values())
        owners = {
            memory.key: one
            for one in (itertools.chain(known, self._named.values()) if by_memory else ())
            if isinstance(one, torch.Tensor | np.ndarray) and (memory := arrays.memory_of(one))
            if memory.key in by_memory and memory.size == one.nbytes and not self._reader.is_apart(one)
        }
        for key, views in by_memory.items():
            _, first, memory = views[0]
            if key in owners:
                base = self.value(owners[key], Place(None, "", ""))
            elif memory and sum(one.nbytes for _, one, _ in views) >= memory.size / 4 and views[1:]:
                device = "cpu" if key[0] == "cpu" else devices.name_of(first.device)
                base = self._add(
                    ["array", ["own", self._array_values(arrays.whole_memory(first), None, ()), None], [device], {}]
                )
            else:
                base = None
            for node, value, memory in views:
                is_tensor = isinstance(value, torch.Tensor)
                strides = list(value.stride() if is_tensor else value.strides)
                if base is not None:
                    dtype = value.dtype if is_tensor else np.lib.format.dtype_to_descr(value.dtype)
                    node[1] = ["view", base, dtype, list(value.shape), strides, memory.offset]
                else:
                    is_plain = value.is_contiguous() if is_tensor else value.flags.c_contiguous
                    node[1] = ["own", self._array_values(value, None, ()), None if is_plain else strides]
        self.finish()


def is_heavy(value: Any) -> bool:
    is_array = isinstance(value, torch.Tensor | np.ndarray)
    return isinstance(value, kinds.SOURCES) or (is_array and arrays.size_of(value) > LARGEST_IN_A_MOMENT)
