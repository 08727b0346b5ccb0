"""What a training began with: its settings, its data and its weights."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from onward.data import inspection
from onward.state import sharding
from onward.state.edits import is_typed
from onward.state.tracked import Tracked
from onward.utils import digests, pytree
from onward.utils.schema import Schema, stored_as

_SAMPLED = 1024
_RECORDS = 64
_WORDS = re.compile(r"[A-Za-z_ -]{1,32}")


def sample(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Digests a thousand elements of each, which tells two models apart at no cost."""
    found = {}
    for name, one in tensors.items():
        with suppress(RuntimeError):
            if not (is_lazy(one) or one.is_meta):
                parts = pytree.plain_tensors(sharding.local(one) if sharding.is_distributed(one) else one)
                flat = [part.detach().reshape(-1) for part in parts]
                found[name] = digests.of([part[:: part.numel() // _SAMPLED | 1] for part in flat])[:8]
    return found


def _is_a_setting(value: Any) -> bool:
    """Tells whether someone may have typed it. An id or a time is tracked so that it stays."""
    if type(value) is str:
        return bool(_WORDS.fullmatch(value))
    return value is None or type(value) is bool or is_typed(value)


def constants_of(tracked: Tracked) -> dict[str, Any]:
    """Returns what loading overwrites though it may be a setting. For a tensor that is a digest, in a list."""
    buffers = {name: one for module in tracked.modules for name, one, learnt in module.weights() if not learnt}
    found: dict[str, Any] = {}
    for handler in tracked.handlers.values():
        if handler in tracked.opaque or handler.kind in ("state", "scaler"):
            for place, one in itertools.islice(pytree.leaves(handler.state(), handler.name), _RECORDS):
                found |= {place: one} if _is_a_setting(one) else {}
                buffers |= {place: one} if isinstance(one, torch.Tensor) and not one.requires_grad else {}
    return {name: [digest] for name, digest in sample(buffers).items()} | found


def describe_data(dataset: Any) -> dict[str, Any]:
    """Returns a dataset's fingerprint, and a digest of a sample of what it holds in memory."""
    base = inspection.unwrap(dataset)[0]
    if type(base) in (list, tuple):
        leaves = [leaf for _, leaf in pytree.leaves(base[:: len(base) // _RECORDS | 1])]
        held = [os.path.basename(leaf) if isinstance(leaf, str) else leaf for leaf in leaves]
    else:
        values = getattr(base, "__dict__", {}).values()
        flat = [one for value in values for one in (value[:_RECORDS] if type(value) in (list, tuple) else [value])]
        held = [digests.sampled([one]) for one in flat if isinstance(one, torch.Tensor | np.ndarray)]
    return {**inspection.fingerprint(dataset), "contents": digests.of(held)}


@dataclass(frozen=True)
class Origin(Schema):
    """The key "origin" of a checkpoint."""

    settings: dict[str, Any] = stored_as("settings", default_factory=dict)
    """A framework's, as far as they decide the weights."""
    data: list[dict[str, Any]] = stored_as("data", default_factory=list)
    weights: dict[str, str] = stored_as("weights", default_factory=dict)
    bases: list[str] = stored_as("bases", default_factory=list)
    """The names under which pretrained models were loaded."""
    draws: str = stored_as("draws", "")
    """A digest of torch's random state. If two starts agree in it, weights that differ were not drawn at random."""
    constants: dict[str, Any] = stored_as("constants", default_factory=dict)

    @classmethod
    def of(cls, tracked: Tracked, settings: Mapping[str, Any], datasets: list[Any], *, weights: bool = True) -> Origin:
        layers = (layer for module in tracked.modules for layer in module.target.modules())
        names = {name for layer in layers if isinstance(name := vars(layer).get("name_or_path"), str) and name}
        return cls(
            dict(settings), list(map(describe_data, datasets)), sample(tracked.parameters()) if weights else {},
            sorted(names), digests.of(torch.get_rng_state()), constants_of(tracked) if weights else {},
        )  # fmt: skip

    def mostly_unlike(self, other: Mapping[str, str], sizes: Mapping[str, int]) -> bool:
        """Tells whether most of these weights differ. A few do when a new head is drawn with no seed."""
        shared = sizes.keys() & self.weights.keys() & other.keys()
        unlike = sum(sizes[name] for name in shared if self.weights[name] != other[name])
        return 2 * unlike > sum(sizes[name] for name in shared)
