"""Walking the nested containers that batches and state dicts are made of."""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

ATOMS = frozenset({int, float, str, bool, bytes, type(None)})


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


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


def clone(value: Any) -> Any:
    """A copy that later training cannot alter. Objects that are not data are shared."""
    if type(value) in ATOMS:
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().clone().requires_grad_(value.is_leaf and value.requires_grad)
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
        if left.shape != right.shape or left.dtype != right.dtype or left.layout != torch.strided:
            return False
        left, right = left.cpu(), right.cpu()
        return bool(((left == right) | ((left != left) & (right != right))).all())
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        return left.shape == right.shape and np.array_equal(left, right, equal_nan=left.dtype.kind in "fc")
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        return left.keys() == right.keys() and all(same(left[key], right[key]) for key in left)
    if isinstance(left, list | tuple | deque) and isinstance(right, list | tuple | deque):
        return len(left) == len(right) and all(map(same, left, right))
    if isinstance(left, torch.Tensor | np.ndarray) or isinstance(right, torch.Tensor | np.ndarray):
        return False
    return bool(left == right or (left != left and right != right))
