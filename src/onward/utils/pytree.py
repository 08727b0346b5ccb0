"""Walking the nested containers that batches and state dicts are made of."""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

ATOMS: frozenset[type] = frozenset({int, float, str, bool, bytes, type(None)})
SCALARS: tuple[type, ...] = (*ATOMS, complex, bytearray, range, PurePath, np.generic, torch.dtype, torch.device)
"""The types that hold one value and that a checkpoint can store."""


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def is_data(value: Any) -> bool:
    """Whether it is an array, or a container that `leaves` looks into."""
    return isinstance(value, torch.Tensor | np.ndarray | Mapping | list | tuple | deque) or _is_record(value)


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, f"{path}[{key!r}]")
    elif isinstance(value, list | tuple | deque):
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]")
    elif _is_record(value):
        for field in dataclasses.fields(value):
            yield from leaves(getattr(value, field.name), f"{path}.{field.name}")
    else:
        yield path, value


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


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """The same containers around `function` of each leaf, in the order of `leaves`."""
    if isinstance(value, Mapping):
        return mapping_like(value, {key: map_leaves(function, item) for key, item in value.items()})
    if isinstance(value, list | tuple | deque):
        return sequence_like(value, [map_leaves(function, item) for item in value])
    if _is_record(value):
        rebuilt = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(rebuilt, field.name, map_leaves(function, getattr(value, field.name)))
        return rebuilt
    return function(value)


def is_wrapper(value: Any) -> bool:
    """Whether it is a tensor subclass that keeps its data in other tensors, as DTensor and torchao's types do."""
    return isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__")


def inner_tensors(wrapper: Any) -> dict[str, torch.Tensor]:
    parts = {name: getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]}
    return {name: part for name, part in parts.items() if isinstance(part, torch.Tensor)}


def plain_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The ordinary tensors that hold this one's data on this rank."""
    if not is_wrapper(tensor):
        return [tensor]
    return [plain for part in inner_tensors(tensor).values() for plain in plain_tensors(part)]


def map_plain(function: Callable[[torch.Tensor], torch.Tensor], tensor: Any) -> torch.Tensor:
    """`function` of a tensor, applied beneath any subclass, since many of those support few operations."""
    if not is_wrapper(tensor):
        return function(tensor)
    names, context = tensor.__tensor_flatten__()
    parts = {name: getattr(tensor, name) for name in names}
    parts |= {name: map_plain(function, part) for name, part in inner_tensors(tensor).items()}
    rebuilt: torch.Tensor = type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())
    return rebuilt


def clone(value: Any) -> Any:
    """A copy that later training cannot alter. Objects that are not data are shared."""
    if type(value) in ATOMS:
        return value
    if isinstance(value, torch.Tensor):
        copied = map_plain(lambda plain: plain.detach().clone(), value)
        return copied.requires_grad_() if value.is_leaf and value.requires_grad else copied
    if isinstance(value, np.ndarray | set | bytearray):
        return value.copy()
    if isinstance(value, Mapping):
        return mapping_like(value, {key: clone(item) for key, item in value.items()})
    if isinstance(value, list | tuple | deque):
        flat = ATOMS.issuperset(map(type, value))
        return sequence_like(value, list(value) if flat else [clone(item) for item in value])
    return value


def same(left: Any, right: Any) -> bool:
    """Equality by value, in which NaN equals NaN."""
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
