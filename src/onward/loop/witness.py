"""Checksums of what each step saw and left, so that a drill can tell where two runs part."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import psutil
import torch
import xxhash

from onward import randomness
from onward.checkpoint import shards, tree
from onward.checkpoint.tracked import Tracked
from onward.loop import untracked

_PLAIN = (bool, int, float, complex, str, bytes, type(None))


def _leaves(value: Any, route: tree.Route = ()) -> Iterator[tuple[tree.Route, Any]]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = getattr(value, "__dict__", {})
    if len(route) < tree.DEEPEST and isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _leaves(value[key], (*route, key))
    elif (
        len(route) < tree.DEEPEST and isinstance(value, list | tuple) and not all(type(one) in _PLAIN for one in value)
    ):
        for number, item in enumerate(value):
            yield from _leaves(item, (*route, number))
    else:
        yield route, value


def _bytes_of(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor) and not torch.nn.parameter.is_lazy(leaf) and not leaf.is_nested:
        values = shards.local(leaf).detach().to_dense().cpu().resolve_conj().reshape(-1)
        return values.contiguous().view(torch.uint8).numpy().data if values.numel() else b""
    if isinstance(leaf, np.ndarray | np.generic) and not leaf.dtype.hasobject:
        return leaf.tobytes()
    if isinstance(leaf, set | frozenset):
        leaf = sorted(map(str, leaf))
    return (
        ascii(list(leaf) if isinstance(leaf, tuple) else leaf).encode()
        if isinstance(leaf, (*_PLAIN, list, tuple))
        else b""
    )


def checksum(value: Any) -> str:
    digest = xxhash.xxh3_64()
    for _, leaf in _leaves(value):
        digest.update(_bytes_of(leaf))
    return digest.hexdigest()[:12]


class Witness:
    def __init__(self, tracked: Tracked) -> None:
        self._tracked = tracked
        self._others: dict[str, Any] | None = None

    def before(self, batches: list[Any]) -> dict[str, Any]:
        if self._others is None:
            self._others = untracked.everything(self._tracked)
        return {
            "batch": checksum(batches),
            "random": {name: checksum(state) for name, state in randomness.capture().items()},
            "rates": [],
        }

    def after(self) -> dict[str, Any]:
        states = {name: adapter.state() for name, adapter in self._tracked.adapters.items()}
        leaves = [leaf for name, state in states.items() for leaf in _leaves(state, (name,))]
        return {
            "tracked": {tree.spell(route): checksum(leaf) for route, leaf in leaves},
            "untracked": {name: self._own_state(one) for name, one in (self._others or {}).items()},
            "time": time.time(),
            "descriptors": psutil.Process().num_fds(),
        }

    def _own_state(self, other: Any) -> str:
        if isinstance(other, randomness.GENERATOR_TYPES):
            return checksum(randomness.state_of(other))
        try:
            state = other if isinstance(other, dict | list) else other.state_dict()
        except Exception:  # some have a state only while they run
            return ""
        held = [tensor for adapter in self._tracked.adapters.values() for _, tensor, _ in adapter.weights()]
        shared = {
            shards.local(one).data_ptr() for one in held if not one.is_sparse and not torch.nn.parameter.is_lazy(one)
        }
        leaves = [leaf for _, leaf in _leaves(state)]
        return checksum(
            [one for one in leaves if type(one) is not torch.Tensor or one.is_sparse or one.data_ptr() not in shared]
        )
