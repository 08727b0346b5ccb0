"""Reading and setting what one object holds, without running any of its code."""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from multiprocessing.sharedctypes import Synchronized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from onward.state import rng
from onward.state.graph import kinds
from onward.state.graph.kinds import CONTAINERS, Kind
from onward.state.graph.scopes import Frames, Globals, Locals, Scope
from onward.state.handlers.wrappers import unwrapped
from onward.state.third_party import package_of
from onward.utils import pytree
from onward.utils.origins import is_runtime, is_users_file

ITEMS, ENTRIES, FIELDS, VALUES = "items", "entries", "fields", "values"
"""The parts of an object: a sequence's items, a mapping's entries, attributes, and an array's or generator's values."""
ABSENT: Any = object()
Read = Callable[[Any], Any]

IGNORED: dict[int, Any] = {}
_EXACT = (*CONTAINERS, Counter)
_GRADIENT, _LEARNT = "<grad>", "<requires_grad>"
_OF_A_LAYER = frozenset(
    {*vars(nn.Module()), "_compiled_call_impl", "_flat_weights", "_flat_weight_refs", _GRADIENT, _LEARNT}
)
_OF_AN_OPTIMIZER = frozenset({"state", "param_groups", "defaults", "_opt_called", "add_param_group"})
_ZEROS_TABLE = "_external_params"
"""ZeRO 3 puts it on each of the script's layers. It is keyed by ids, and each process fills it anew."""
_OF_A_LOADER = ("dataset", "sampler", "batch_sampler", "collate_fn", "generator", "base_dataloader")
_OF_A_PASS = ("_iterator", "_get_iterator", "next_iter_state", "_initial_iter")
_ONLY = {
    "accelerate.Accelerator": ("step", "scaler", "gradient_state"),
    "accelerate.DataLoaderShard": (*_OF_A_LOADER, "iteration"),
    "accelerate.DataLoaderDispatcher": (*_OF_A_LOADER, "iteration"),
}
_OF_CODE = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinFunctionType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
}


class Replayed(NamedTuple):
    """How a checkpoint refers to an iterator that the driver follows."""

    number: int | None
    """That of the driver's record. None if it is part of another iterator."""
    recipe: Any
    """What the driver makes it from, unless the script does."""


def ignore(value: Any) -> Any:
    """Leaves an object, and what only it leads to, out of the script's state. Returns that object.

    It is not stored, not turned back by a resume, a rollback or a retry, and not warned about. Use it for a cache, or
    for a list that must outlast a rollback. Call it before the loop begins. The object is kept alive.

    Args:
        value: A container, an array, an iterator or any other object that can change.
    """
    IGNORED[id(value)] = value
    return value


def table_of(value: Any) -> dict[str, Any]:
    try:
        found = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return found if type(found) is dict else {}


@functools.lru_cache(256)
def _slots(kind: type) -> dict[str, Any]:
    declaring = (base for base in kind.__mro__ if "__slots__" in vars(base))
    members = (item for base in declaring for item in vars(base).items())
    found = {name: one for name, one in members if type(one) is types.MemberDescriptorType}
    return found | ({"value": vars(Synchronized)["value"]} if kind is Synchronized else {})


def _attributes(value: Any) -> dict[str, Any]:
    found = dict(table_of(value))
    for name, slot in _slots(type(value)).items():  # type: ignore[arg-type]
        with suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


def _of_a_cell(cell: types.CellType) -> dict[str, Any]:
    try:
        return {"": cell.cell_contents}
    except ValueError:  # it has not been assigned yet
        return {}


def cells_of(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def is_users_function(value: Any) -> bool:
    return (
        type(value) is types.FunctionType
        and is_users_file(value.__globals__.get("__file__"))
        and (is_users_file(value.__code__.co_filename))
    )


def _of_a_function(function: Any) -> dict[str, Any]:
    if is_users_function(function):
        cells = {f"<{name}>": cell for name, cell in cells_of(function).items() if name != "__class__"}
        defaults = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
        return {**cells, **vars(function), **defaults}
    held = [one for cell in function.__closure__ or () for one in _of_a_cell(cell).values()]
    wrapped = [one for one in [*held, vars(function).get("__wrapped__")] if is_users_function(one)]
    return {f"<{one.__name__}>": one for one in wrapped}  # as under a decorator


def _of_a_class(kind: type) -> dict[str, Any]:
    if not kinds.is_users_class(kind):
        return {}
    named = vars(kind).items()
    return {name: one for name, one in named if not name.startswith(("__", "_abc_")) or type(one) is types.FunctionType}


def _of_a_tensor(tensor: Any) -> dict[str, Any]:
    found = {name: one for name, one in vars(tensor).items() if not name.startswith(("_", "ds_"))}
    if is_lazy(tensor) or not tensor.is_leaf:
        return found
    return found | {_LEARNT: tensor.requires_grad, _GRADIENT: tensor.grad}


def _itself(value: Any) -> Any:
    return value


class Reader:
    """Knows which objects are the script's state, and which parts of them."""

    def __init__(self, frames: Frames | None) -> None:
        self.frames = frames
        self.apart: dict[int, Any] = {id(one): one for one in rng.global_generators()}
        """Objects that are stored in another way or not at all, by id. They are referred to, and not looked into."""
        self.only: dict[int, tuple[Any, Callable[[str], bool]]] = {}
        """Objects of which only some attributes count."""
        self.owned: set[int] = set()
        """The layers, optimizers and tensors of which a state dict holds all but the plain attributes, by id."""
        self.iterated: set[int] = set()
        """The iterables in the sources that have been read. A replay makes the iterators that they hold again."""
        self.to_replay: Callable[[Any], Replayed | None] = lambda _: None
        """Tells whether the driver can find an iterator's place again."""
        self.replayed: Callable[[int, Any, Any], Any] = lambda number, recipe, live: None
        """Returns the iterator for what that has told, given also what the script now has in its place."""
        self.scopes: dict[str, Scope] = {}
        self._kinds: dict[type, Kind] = {}
        self._parts: dict[type, dict[str, Read]] = {}

    def kind(self, kind: type) -> Kind:
        if (known := self._kinds.get(kind)) is None:
            known = self._kinds[kind] = Kind.OBJECT if issubclass(kind, Scope) else kinds.kind_of(kind)
        return known

    def is_apart(self, value: Any) -> bool:
        return id(value) in self.apart or id(value) in IGNORED

    def is_handle(self, value: Any) -> bool:
        if type(value) is types.MethodType:
            return self.is_handle(value.__func__) or self.is_handle(value.__self__)
        if type(value) is functools.partial:
            return self.is_handle(value.func)
        if type(value) in (types.FunctionType, types.GeneratorType):
            return is_runtime((value.__code__ if callable(value) else value.gi_code).co_filename)
        if type(value) is enumerate:
            return self.is_handle(value.__reduce__()[1][0])
        self.parts(value)
        return self.kind(type(value)) is Kind.HANDLE

    def has_values(self, value: Any) -> bool:
        return self.kind(type(value)) in (Kind.ARRAY, Kind.GENERATOR, Kind.ITERATOR)

    def pass_over(self, *values: Any) -> None:
        self.apart.update({id(one): one for one in values if type(one) not in pytree.ATOMS})

    def restrict(self, value: Any, chosen: Callable[[str], bool]) -> None:
        earlier = self.only.get(id(value), (None, bool))[1]
        self.only[id(value)] = value, lambda name: bool(earlier(name) and chosen(name))

    def leave_out(self, value: Any, names: Container[str]) -> None:
        self.restrict(value, lambda name: name not in names)

    def globals_of(self, table: dict[str, Any]) -> Scope:
        name = str(table.get("__name__"))
        name = "script" if name in ("__main__", "__mp_main__") else f"module {name}"
        while getattr(self.scopes.get(name), "table", table) is not table:
            name += "'"
        return self.scopes.setdefault(name, Globals(name, table))

    def scope(self, name: str) -> Scope | None:
        if name not in self.scopes and self.frames is not None and name.rstrip("'").endswith("()"):
            self.scopes[name] = Locals(name, self.frames)
        if name not in self.scopes and (module := sys.modules.get(name.removeprefix("module "))) is not None:
            self.globals_of(vars(module))
        return self.scopes.get(name)

    def parts(self, value: Any) -> dict[str, Read]:
        """Returns how to read each part of the objects of this one's class, apart from their values."""
        if (kind := type(value)) not in self._parts:
            self._parts[kind] = self._choose(value, kind)
        return self._parts[kind]

    def _choose(self, value: Any, kind: type) -> dict[str, Read]:
        if self.kind(kind) is Kind.ARRAY:
            return {FIELDS: self.fields} if issubclass(kind, torch.Tensor) else {}
        if self.kind(kind) is Kind.CODE:
            return {FIELDS: self.fields}
        if self.kind(kind) is not Kind.OBJECT:
            return {}
        found: dict[str, Read] = {}
        if base := next((one for one in CONTAINERS if issubclass(kind, one)), None):
            plain: Any = base
            if issubclass(base, dict):
                found[ENTRIES] = _itself if kind in _EXACT else lambda one: dict(plain.items(one))
            else:
                found[ITEMS] = _itself if kind in _EXACT else lambda one: list(plain.__iter__(one))
            if kind in _EXACT and kind is not OrderedDict:
                return found
        trains = issubclass(kind, (nn.Module, Optimizer, Scope, Synchronized, *kinds.SOURCES))
        if not (trains or kinds.is_users_class(kind)) and any(
            issubclass(type(one), kinds.RESOURCES) for one in table_of(value).values()
        ):
            self._kinds[kind] = Kind.HANDLE  # such as a library's client
            return {}
        is_plain = not (trains or base or _slots(kind)) and kinds.is_users_class(kind) and kind.__dictoffset__
        lookup: Any = kind.__getattribute__
        own_lookup = lookup is not object.__getattribute__ or any(
            type(vars(one).get("__dict__")) is property for one in kind.__mro__
        )
        return found | {FIELDS: operator.attrgetter("__dict__") if is_plain and not own_lookup else self.fields}

    def fields(self, value: Any) -> dict[Any, Any]:
        kind = type(value)
        if kind is nn.Parameter and id(value) in self.owned and not vars(value):
            return {}
        if issubclass(kind, Scope):
            return dict(value.read())
        if kind is types.CellType:
            return _of_a_cell(value)
        if kind is types.FunctionType:
            return {} if self.is_handle(value) else _of_a_function(value)
        if issubclass(kind, type):
            return _of_a_class(value)
        if self.kind(kind) is Kind.CODE:
            return {name: getattr(value, name) for name in _OF_CODE.get(kind, ())}
        if issubclass(kind, nn.Module) and (inner := unwrapped(value)) is not value:
            return {"<module>": inner}
        return self.counted(value, _of_a_tensor(value) if issubclass(kind, torch.Tensor) else _attributes(value))

    def counted(self, value: Any, table: dict[Any, Any]) -> dict[Any, Any]:
        """Leaves out the attributes that are no state, or that a state dict has."""
        kind, names = type(value), list(table)
        if issubclass(kind, Scope) or self.kind(kind) is Kind.CODE:
            return table
        if issubclass(kind, Optimizer):  # a scheduler wraps `step`
            names = [name for name in names if name != "step" or not callable(table[name])]
        if id(value) in self.owned or kinds.is_sharded_in_place(kind):  # type: ignore[arg-type]
            names = _plain_attributes(kind, tuple(names), _ZEROS_TABLE in table_of(value))  # type: ignore[arg-type]
        elif (only := _ONLY.get(f"{package_of(kind)}.{kind.__name__}")) is not None:
            names = [name for name in names if name in only]
        elif issubclass(kind, DataLoader):
            names = [name for name in names if not name.startswith(_OF_A_PASS)]
        elif _is_a_helper(kind):  # type: ignore[arg-type]
            names = [name for name in names if "cache" not in name]
        if id(value) in self.only:
            names = list(filter(self.only[id(value)][1], names))
        return table if len(names) == len(table) else {name: table[name] for name in names}

    def read(self, value: Any, part: str) -> Any:
        """Returns a copy of one part, as a list or a dict, which is empty if the object has no such part."""
        if isinstance(value, np.ndarray):
            return list(value.flat) if part == ITEMS and value.dtype == object else []
        if part not in (parts := self.parts(value)):
            return [] if part == ITEMS else {}
        if part == FIELDS:
            return dict(self.fields(value))
        return list(parts[part](value)) if part == ITEMS else dict(parts[part](value))

    def write(self, value: Any, part: str, contents: Any) -> bool:
        """Makes one part of the object hold `contents`, and returns whether it now does."""
        if same(now := self.read(value, part), contents):
            return True
        if part == FIELDS:
            return self._write_fields(value, now, contents)
        base: Any = next((one for one in CONTAINERS if isinstance(value, one)), None)
        if base in (tuple, frozenset) or (base is None and len(contents) != len(now)):
            return False
        if base is None:
            for number, item in enumerate(contents):
                value[np.unravel_index(number, value.shape)] = item
            return True
        base.clear(value)
        if part == ITEMS:
            (base.update if base is set else base.extend)(value, contents)
        for key, item in contents.items() if part == ENTRIES else ():
            base.__setitem__(value, key, item)
        return True

    def _write_fields(self, value: Any, now: Mapping[Any, Any], wanted: Mapping[Any, Any]) -> bool:
        changed = {name: wanted.get(name, ABSENT) for name in differing(now, wanted)}
        # What has been opened or patched since stays, and so does every variable, which an edit may have added.
        changed = {
            name: one
            for name, one in changed.items()
            if not (name in now and self.is_handle(now[name]) and one is ABSENT)
        }
        if isinstance(value, Scope):
            return value.write({name: one for name, one in changed.items() if one is not ABSENT})
        try:
            for name, one in changed.items():
                _set(value, name, one)
        except (AttributeError, TypeError, RuntimeError, KeyError):
            return False
        return True


@functools.lru_cache(1024)
def _plain_attributes(kind: type, names: tuple[str, ...], under_zero: bool) -> list[str]:
    """Returns those of a layer, an optimizer or a tensor that are neither torch's own nor in its state dict."""
    is_torchs = all(package_of(base) in ("torch", "builtins", "typing", "abc") for base in kind.__mro__)
    hidden = "_" if is_torchs else ("_optimizer_", *(("ds_", _ZEROS_TABLE) if under_zero else ()))
    own = _OF_AN_OPTIMIZER if issubclass(kind, Optimizer) else _OF_A_LAYER
    return [name for name in names if name not in own and not name.startswith(hidden)]


@functools.lru_cache(256)
def _is_a_helper(kind: type) -> bool:
    """Tells whether it is a library's and no layer, so that what it calls a cache is one."""
    return not (
        issubclass(kind, (nn.Module, dict)) or package_of(kind) in sys.stdlib_module_names or kinds.is_users_class(kind)
    )


def _set(value: Any, name: str, item: Any) -> None:
    kind: Any = type(value)
    if kind is types.CellType:
        delattr(value, "cell_contents") if item is ABSENT else setattr(value, "cell_contents", item)
    elif name in (_GRADIENT, _LEARNT, "__defaults__", "__kwdefaults__"):
        setattr(value, name.strip("<>"), None if item is ABSENT else item)
    elif name.startswith("<"):
        return
    elif issubclass(kind, type):
        type.__delattr__(value, name) if item is ABSENT else type.__setattr__(value, name, item)
    elif name in _slots(kind):
        _slots(kind)[name].__delete__(value) if item is ABSENT else _slots(kind)[name].__set__(value, item)
    elif item is ABSENT:
        del table_of(value)[name]
    else:
        table_of(value)[name] = item


def is_same(left: Any, right: Any) -> bool:
    """Tells whether two are one object, or equal numbers or texts."""
    if left is right or type(left) is not type(right):
        return left is right
    return repr(left) == repr(right) if type(left) is float else type(left) in (int, str, bytes) and left == right


def all_same(left: Iterable[Any], right: Iterable[Any]) -> bool:
    return all(map(is_same, left, right))


def differing(before: Mapping[Any, Any], now: Mapping[Any, Any]) -> list[Any]:
    """Returns the keys that were added, removed or given another value."""
    changed = [key for key, one in now.items() if not is_same(before.get(key, ABSENT), one)]
    return changed + [key for key in before if key not in now]


def same(left: Any, right: Any) -> bool:
    """Compares two readings of a part, with their order."""
    if len(left) != len(right) or not (all(map(operator.is_, left, right)) or all_same(left, right)):
        return False
    return not isinstance(left, dict) or all_same(left.values(), right.values())


def factory_of(value: Any) -> Any:
    """Returns what a container was made with, besides its contents."""
    return (
        value.maxlen if isinstance(value, deque) else value.default_factory if isinstance(value, defaultdict) else None
    )
