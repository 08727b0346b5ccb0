"""Reading an object's plain attributes, and those of the objects that it holds, without running any of its code."""

from __future__ import annotations

import argparse
import enum
import functools
import marshal
import sys
import sysconfig
import types
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterator, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.sharedctypes import Synchronized
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from onward.state import State, rng
from onward.state.handlers.wrappers import unwrapped
from onward.state.third_party import package_of
from onward.utils import digests, pytree
from onward.utils.pytree import Route

SOURCES = (DataLoader, Dataset, Sampler)
_DEEPEST, _MOST_ITEMS, _MOST_ATOMS = 8, 10_000, 1_000_000
_CONTAINERS = (list, tuple, dict, set, frozenset, deque, OrderedDict, defaultdict, Counter, torch.Size)
_BAGS = (types.SimpleNamespace, argparse.Namespace, State, Synchronized)
_NOT_STATE = (type, types.ModuleType, weakref.ref, nn.Parameter)
_TORCH_OWN = frozenset({*vars(nn.Module()), "_compiled_call_impl", "_flat_weights", "_flat_weight_refs"})
_OPTIMIZER_OWN = frozenset({"state", "param_groups", "defaults", "_opt_called", "step", "add_param_group"})
_OF_A_LOADER = frozenset({"dataset", "sampler", "batch_sampler", "collate_fn", "base_dataloader"})
_CLOSED = ("torch", "onward", "accelerate")
"""Libraries whose helper objects hold nothing of the script's."""
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib"))


class ValueKind(enum.Enum):
    """Whether and how an attribute can be stored."""

    DATA = enum.auto()
    """Something that a checkpoint can hold."""
    GENERATOR = enum.auto()
    OBJECT = enum.auto()
    """Anything else, or data that is too large to read. Its digest is only a description."""


class Attribute(NamedTuple):
    """One attribute, as it was read."""

    kind: ValueKind
    value: Any
    digest: str
    size: int = 0
    """In bytes, roughly."""


class _NotData(Exception):
    pass


class _TooLarge(Exception):
    pass


def is_users_file(path: str | None) -> bool:
    return not path or not (path.startswith(_INSTALLED) or "site-packages" in path or "dist-packages" in path)


_cached: Callable[[Callable[[type], bool]], Callable[[type], bool]] = functools.cache


@_cached
def is_users_class(kind: type) -> bool:
    if package_of(kind) in sys.stdlib_module_names or kind.__module__.startswith("onward."):
        return False
    return is_users_file(getattr(sys.modules.get(kind.__module__), "__file__", None))


@_cached
def _is_torchs(kind: type) -> bool:
    return all(package_of(base) in ("torch", "builtins", "typing", "abc") for base in kind.__mro__)


def _is_accelerate_loader(kind: type) -> bool:
    return kind.__module__ == "accelerate.data_loader"


class _Slots(MutableMapping[str, Any]):
    """The attributes in `__slots__`, or a `multiprocessing.Value`'s value, as a `__dict__` would hold them."""

    def __init__(self, owner: Any, others: dict[str, Any]) -> None:
        self._owner, self._others = owner, others
        members = (item for kind in type(owner).__mro__ for item in vars(kind).items())
        self._slots = {name: one for name, one in members if type(one) is types.MemberDescriptorType}
        self._slots |= {"value": vars(Synchronized)["value"]} if type(owner) is Synchronized else {}

    def __getitem__(self, name: str) -> Any:
        with suppress(KeyError, AttributeError):
            return self._slots[name].__get__(self._owner)
        return self._others[name]

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        return (name for name in [*self._slots, *self._others] if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Cells(MutableMapping[str, Any]):
    """Variables that closures share, by name. They are read and written where the closures have them."""

    def __init__(self, cells: dict[str, types.CellType]) -> None:
        self._cells = cells

    def __getitem__(self, name: str) -> Any:
        try:
            return self._cells[name].cell_contents
        except ValueError:  # it has not been assigned yet
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        self._cells[name].cell_contents = value

    def __delitem__(self, name: str) -> None:
        del self._cells[name].cell_contents

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._cells if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def cells_of(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


@_cached
def _has_slots(kind: type) -> bool:
    return kind is Synchronized or any(vars(base).get("__slots__") and is_users_class(base) for base in kind.__mro__)


def attributes_of(value: Any) -> MutableMapping[str, Any]:
    if type(value) is Cells:
        return value
    try:
        found = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        found = {}
    found = found if type(found) is dict else {}
    return _Slots(value, found) if _has_slots(type(value)) else found


def describe(value: Any) -> str:
    """Returns what tells one object from another in a later process: its type, or a function's name and constants."""
    if isinstance(value, functools.partial):
        return f"{describe(value.func)} {digests.of([value.args, value.keywords])[:8]}"
    if isinstance(value, types.FunctionType):
        held = [*(value.__defaults__ or ()), *closure_of(value).values()]
        constants = [one for one in [*value.__code__.co_consts, *held] if isinstance(one, pytree.SCALARS)]
        return f"{value.__qualname__} {digests.of([value.__code__.co_names, constants])[:8]}"
    if isinstance(value, types.MethodType) and not hasattr(value, "__name__"):  # torchao binds a partial
        return describe(value.__func__)
    if isinstance(value, types.BuiltinFunctionType | types.MethodType):
        return str(value.__name__)
    sized = type(value) in _CONTAINERS or (isinstance(value, np.ndarray | torch.Tensor) and value.ndim)
    return type(value).__name__ + (f" of {len(value):,}" if sized else "")


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    return dict(Cells(cells_of(function)))


@dataclass
class AttributeScan:
    """One reading of one object."""

    elsewhere: Container[int]
    """The ids of objects that are stored in another way, and so are skipped."""
    budget: float = float("inf")
    """How many bytes of arrays may be read. Larger ones are known only by their identity and length."""
    generators: bool = True
    any_object: bool = False
    """Whether to look into other libraries' objects too, which is safe only where nothing is written back."""
    arrays: bool = True
    """Whether a digest covers the arrays' values, which takes a pass over each."""
    widest: float = 256
    """The objects in a longer container are not looked into. A dataset may have millions."""
    chosen: Callable[[str], bool] | None = None
    """Tells which of the root's own attributes to read, if not all."""
    found: dict[Route, Attribute] = field(default_factory=dict)
    entered: dict[int, tuple[Any, Route]] = field(default_factory=dict)
    """The objects that were looked into, by id, each with the first route that led to it."""
    _packages: set[str] = field(default_factory=set)

    def of(self, root: Any) -> dict[Route, Attribute]:
        """Returns what `root` holds, by the attribute names and keys that lead to it."""
        self._packages.add(package_of(type(root)))
        self._enter(root, (), 0)
        return self.found

    def _enter(self, holder: Any, route: Route, depth: int) -> None:
        if id(holder) in self.entered or depth > _DEEPEST:
            return
        self.entered[id(holder)] = holder, route
        if isinstance(holder, SOURCES):  # a library's dataset is made of that library's parts
            self._packages |= {package_of(kind) for kind in type(holder).__mro__}
        if isinstance(holder, nn.Module):
            holder = unwrapped(holder)
            for name, child in holder._modules.items():
                if child is not None and id(child) not in self.elsewhere:
                    self._enter(child, (*route, name), depth)
            for name, parameter in holder._parameters.items():
                if attributes_of(parameter):  # such as a binary network's real-valued weights
                    self._enter(parameter, (*route, name), depth)
        for key, value in _items_of(holder):
            if not route and self.chosen is not None and not self.chosen(key):
                continue
            if (seen := self.read(value)) is not None:
                self.found[(*route, key)] = seen
                if seen.kind is ValueKind.OBJECT and self.is_open(value):
                    self._enter(value, (*route, key), depth + 1)

    def is_open(self, value: Any) -> bool:
        """Tells whether what the object holds is read too."""
        kind = type(value)
        if kind in _CONTAINERS:
            return len(value) <= self.widest
        if (
            issubclass(kind, (nn.Module, Optimizer, *SOURCES, *_BAGS))
            or is_users_class(kind)
            or _is_accelerate_loader(kind)
        ):
            return True
        if (package := package_of(kind)) in sys.stdlib_module_names or package in _CLOSED:
            return False
        return self.any_object or callable(value) or package in self._packages

    def read(self, value: Any) -> Attribute | None:
        """Returns one value, or None if it is no state of this object's."""
        if type(value) in pytree.ATOMS:
            return Attribute(ValueKind.DATA, value, repr(value))
        if id(value) in self.elsewhere or isinstance(value, _NOT_STATE):
            return None
        if isinstance(value, rng.GENERATOR_TYPES):
            usable = self.generators and not rng.is_global(value)
            return Attribute(ValueKind.GENERATOR, value, digests.of(rng.state_of(value))) if usable else None
        digest = xxhash.xxh3_128()
        try:
            size = self._add(digest, value, [_MOST_ITEMS], 0)
        except (_NotData, _TooLarge):
            return Attribute(ValueKind.OBJECT, value, describe(value))
        return Attribute(ValueKind.DATA, value, digest.hexdigest(), size)

    def _add(self, digest: Any, value: Any, items_left: list[int], depth: int) -> int:
        if isinstance(value, torch.Tensor | np.ndarray):
            if id(value) in self.elsewhere or not _is_storable(value):
                raise _NotData
            if value.nbytes > self.budget:
                raise _TooLarge
            self.budget -= value.nbytes
            digests.update(digest, value if self.arrays else None)
            return int(value.nbytes)
        if isinstance(value, pytree.SCALARS) and not isinstance(value, enum.Enum):
            if (
                type(value) not in pytree.ATOMS
                and isinstance(value, tuple(pytree.ATOMS))
                and not hasattr(value, "dtype")
            ):
                raise _NotData  # a subclass would come back as its base
            digests.update(digest, value)
            return 8
        if type(value) not in _CONTAINERS or depth > _DEEPEST:
            raise _NotData
        if len(value) > _MOST_ATOMS:
            raise _TooLarge
        digest.update(f"{type(value).__name__} {len(value)}".encode())
        items = value
        if isinstance(value, dict):  # an optimizer may keep a table by parameter
            keys = [None if isinstance(key, nn.Parameter) else key for key in value]
            items = [*keys, *value.values()]
        elif isinstance(value, set | frozenset):
            items = sorted(value, key=repr)
        if pytree.ATOMS.issuperset(map(type, items)):
            digest.update(data := marshal.dumps(list(items), 2))  # this version writes equal values alike
            return len(data)
        items_left[0] -= len(items)
        if items_left[0] < 0:
            raise _TooLarge
        return sum(self._add(digest, item, items_left, depth + 1) for item in items)


def _is_storable(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return type(array) is np.ndarray and not array.dtype.hasobject and not array.dtype.names
    odd = array.is_quantized or array.is_meta or array.is_nested or array.layout != torch.strided
    return type(array) is torch.Tensor and not odd and not torch._C._functorch.is_functorch_wrapped_tensor(array)


def _items_of(holder: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(holder, dict) and type(holder) in _CONTAINERS:
        yield from ((key, value) for key, value in list(holder.items()) if type(key) in pytree.ATOMS)
    elif type(holder) in (list, tuple, deque):
        yield from enumerate(list(holder))
    elif isinstance(holder, DataLoader) and not is_users_class(type(holder)):  # the rest is its iterator's business
        yield from ((name, value) for name, value in list(attributes_of(holder).items()) if name in _OF_A_LOADER)
    elif not isinstance(holder, torch.jit.ScriptModule):
        hidden = "_" if _is_torchs(type(holder)) else ("__", "_optimizer_")
        own = _TORCH_OWN if isinstance(holder, nn.Module) else _OPTIMIZER_OWN if isinstance(holder, Optimizer) else ()
        for name, value in list(attributes_of(holder).items()):
            if name not in own and not name.startswith(hidden):
                yield name, value


def spell(name: str, route: Route) -> str:
    """Spells a place about as the script would write it."""
    return name + "".join(f".{key}" if isinstance(key, str) and key.isascii() else f"[{key!r}]" for key in route)
