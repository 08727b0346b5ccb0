"""Walking the nested containers that batches and state dicts are made of.

torch's own pytree enters only registered types, and registering a user's batch class would change torch's behaviour.
"""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

Route = tuple[Any, ...]
ATOMS: frozenset[type] = frozenset({int, float, str, bool, bytes, type(None)})
SCALARS: tuple[type, ...] = (*ATOMS, complex, bytearray, range, PurePath, np.generic, torch.dtype, torch.device)
"""The types that hold one value and that a checkpoint can store."""
_LEAVES, _SEQUENCES = ATOMS | {torch.Tensor, np.ndarray}, (list, tuple, deque)


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


class _Field(str):
    """The name of a dataclass's field, as a key in a route."""


def children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Returns a container's keys and items, or None for a leaf. Every walk in this module goes by it."""
    if type(value) in _LEAVES:
        return None
    if isinstance(value, _SEQUENCES):
        return enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if _is_record(value):
        return ((_Field(field.name), getattr(value, field.name)) for field in dataclasses.fields(value))
    return None


def is_data(value: Any) -> bool:
    """Tells whether the value is an array or a container."""
    return isinstance(value, torch.Tensor | np.ndarray) or children(value) is not None


def walk(value: Any, into: type = object, route: Route = ()) -> Iterator[tuple[Route, Any, bool]]:
    """Yields each node with its route and whether it is a leaf. Only containers of the type `into` are entered."""
    items = children(value) if isinstance(value, into) else None
    yield route, value, items is None
    for key, item in items or ():
        yield from walk(item, into, (*route, key))


def flatten(value: Any) -> list[Any]:
    """Returns the leaves in the order of `walk`, at a fraction of its cost."""
    if type(value) in (list, tuple, dict):
        items = list(value.values() if type(value) is dict else value)
    elif (found := children(value)) is not None:
        items = [item for _, item in found]
    else:
        return [value]
    return items if _LEAVES.issuperset(map(type, items)) else [leaf for item in items for leaf in flatten(item)]


def follow(value: Any, route: Route) -> Any:
    """Returns the node at the end of a route from `walk`."""
    for key in route:
        value = getattr(value, key) if type(key) is _Field else value[key]
    return value


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each leaf with its place, spelt as in Python."""
    for route, node, is_leaf in walk(value):
        if is_leaf:
            yield path + "".join([f".{key}" if type(key) is _Field else f"[{key!r}]" for key in route]), node


def arrays(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    return ((where, leaf) for where, leaf in leaves(value, path) if isinstance(leaf, torch.Tensor | np.ndarray))


def sequence_like(original: Any, items: list[Any]) -> Any:
    if isinstance(original, deque):
        return deque(items, original.maxlen)
    return type(original)(*items) if hasattr(original, "_fields") else type(original)(items)


def mapping_like(original: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    if type(original) is dict or not isinstance(original, MutableMapping):
        return items
    rebuilt = copy.copy(original)
    for key, item in items.items():
        rebuilt[key] = item
    return rebuilt


def map_children(function: Callable[[Any], Any], container: Any) -> Any:
    """Returns a container of the same type that holds `function` of each item."""
    items = {key: function(item) for key, item in children(container) or ()}
    if isinstance(container, list | tuple | deque):
        return sequence_like(container, list(items.values()))
    if isinstance(container, Mapping):
        return mapping_like(container, items)
    rebuilt = copy.copy(container)
    for name, item in items.items():
        object.__setattr__(rebuilt, str(name), item)
    return rebuilt


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Returns the same containers around `function` of each leaf."""
    return function(value) if children(value) is None else map_children(lambda item: map_leaves(function, item), value)


def is_wrapper(value: Any) -> bool:
    """Tells whether it is a tensor subclass that keeps its data in other tensors, as DTensor and torchao's types do."""
    return isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__")


def inner_tensors(wrapper: Any) -> dict[str, torch.Tensor]:
    parts = {name: getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]}
    return {name: part for name, part in parts.items() if isinstance(part, torch.Tensor)}


def plain_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns the ordinary tensors that hold this one's data on this rank."""
    if not is_wrapper(tensor):
        return [tensor]
    return [plain for part in inner_tensors(tensor).values() for plain in plain_tensors(part)]


def map_plain(function: Callable[[torch.Tensor], torch.Tensor], tensor: Any) -> torch.Tensor:
    """Applies `function` beneath any tensor subclass, since many of those support few operations."""
    if not is_wrapper(tensor):
        return function(tensor)
    names, context = tensor.__tensor_flatten__()
    parts = {name: getattr(tensor, name) for name in names}
    parts |= {name: map_plain(function, part) for name, part in inner_tensors(tensor).items()}
    rebuilt: torch.Tensor = type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())
    return rebuilt


def clone(value: Any) -> Any:
    """Returns a copy that later training cannot alter. Objects that are not data are shared."""
    if type(value) in ATOMS:
        return value
    if type(value) is torch.Tensor and not value.requires_grad:
        return value.clone()
    if isinstance(value, torch.Tensor):
        copied = map_plain(lambda plain: plain.detach().clone(), value)
        return copied.requires_grad_() if value.is_leaf and value.requires_grad else copied
    if isinstance(value, np.ndarray | set | bytearray):
        return value.copy()
    if isinstance(value, list | tuple | deque) and ATOMS.issuperset(map(type, value)):
        return sequence_like(value, list(value))
    return map_children(clone, value) if isinstance(value, Mapping | list | tuple | deque) else value


def same(left: Any, right: Any) -> bool:
    """Compares by value, with NaN equal to NaN."""
    if left is right:
        return True
    if isinstance(left, torch.Tensor) and isinstance(right, torch.Tensor):
        if left.shape != right.shape or left.dtype != right.dtype or left.layout != right.layout:
            return False
        if is_wrapper(left) or is_wrapper(right):
            return type(left) is type(right) and same(plain_tensors(left), plain_tensors(right))
        left, right = left.to_dense(), right.to_dense().to(left.device)
        return torch.equal(left, right) or bool(((left == right) | ((left != left) & (right != right))).all())
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        return left.shape == right.shape and np.array_equal(left, right, equal_nan=left.dtype.kind in "fc")
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        return left.keys() == right.keys() and all(same(left[key], right[key]) for key in left)
    if isinstance(left, list | tuple | deque) and isinstance(right, list | tuple | deque):
        return len(left) == len(right) and all(map(same, left, right))
    if isinstance(left, torch.Tensor | np.ndarray) or isinstance(right, torch.Tensor | np.ndarray):
        return False
    return bool(left == right or (left != left and right != right))
