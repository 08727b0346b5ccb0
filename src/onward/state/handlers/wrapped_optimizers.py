"""Optimizers inside optimizers, as in SAM, Lookahead, ZeRO and Accelerate's wrapper.

Their state dicts have layouts of their own, and often leave the inner optimizer out. So the state of each is also
stored as it stands, by parameter name. A tensor that both hold is written once.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from onward.state import sharding
from onward.state.serialization import revive
from onward.state.third_party import Packer
from onward.utils import pytree


def family(optimizer: Optimizer) -> dict[str, Optimizer]:
    """Returns the optimizer, under "", and all that it wraps, by the attributes that lead to them."""
    found, queue = {"": optimizer}, [("", optimizer)]
    for path, outer in queue:
        for name, value in vars(outer).items():
            for number, inner in enumerate(value[:100] if type(value) in (list, tuple) else [value]):
                if isinstance(inner, Optimizer) and all(inner is not one for one in found.values()):
                    queue.append((f"{path}.{name}.{number}", inner))
                    found.update(queue[-1:])
    return found


def without_accelerate(optimizer: Any) -> Any:
    """Returns the optimizer inside Accelerate's wrapper, whose `step` would scale and skip on its own."""
    while type(optimizer).__name__ == "AcceleratedOptimizer":
        optimizer = optimizer.optimizer
    return optimizer


def is_stock(optimizer: Optimizer) -> bool:
    """Tells whether it is one of torch's own, whose state dict is known to hold everything."""
    return type(optimizer).__module__.startswith("torch.optim.")


def partitions(optimizer: Any) -> int | None:
    """Returns among how many ranks a ZeroRedundancyOptimizer shares out its state."""
    module = sys.modules.get("torch.distributed.optim")
    return int(optimizer.world_size) if module and isinstance(optimizer, module.ZeroRedundancyOptimizer) else None


def own_part(optimizer: Any) -> Any:
    """Returns this rank's own optimizer under ZeRO, whose state dict would need all ranks' states on one."""
    return optimizer.optim if partitions(optimizer) else optimizer


def capture(optimizer: Optimizer, names: Mapping[int, str]) -> dict[str, Any] | None:
    if is_stock(optimizer):
        return None
    found: dict[str, Any] = {}
    for path, one in family(optimizer).items():
        state = vars(one).get("state", {})
        own_groups = [group for group in one.param_groups if not _is_among(group, optimizer.param_groups)]
        found[path] = {
            "state": {names[id(key)]: value for key, value in state.items() if id(key) in names},
            "shared": {key: value for key, value in state.items() if type(key) in pytree.ATOMS},
            "groups": {
                names[id(group["params"][0])]: {key: value for key, value in group.items() if key != "params"}
                for group in own_groups
                if group["params"] and id(group["params"][0]) in names
            },
        }
    return found


def restore(
    optimizer: Optimizer,
    stored: Mapping[str, Any],
    parameters: Mapping[str, torch.Tensor],
    unfit: Collection[str],
    packer: Packer,
) -> None:
    """Makes each optimizer's state what was stored, and leaves alone what already is."""
    names = {id(parameter): name for name, parameter in reversed(list(parameters.items()))}
    for path, one in family(optimizer).items():
        if path not in stored or (state := vars(one).get("state")) is None:
            continue
        record, partial = stored[path], stored[path].get("partial", False)
        wanted = {name: value for name, value in record["state"].items() if name in parameters and name not in unfit}
        for key in [key for key in state if id(key) in names and names[id(key)] not in wanted and not partial]:
            del state[key]
        for name, value in wanted.items():
            if not partial or parameters[name] in state:
                parameter = parameters[name]
                state[parameter] = _exact(laid_out(value, parameter), state.get(parameter), parameter.device, packer)
        shared = {key: value for key, value in state.items() if type(key) in pytree.ATOMS}
        for key in shared:
            del state[key]
        state.update(packer.unpack(revive(record.get("shared", shared)), shared))
        for group in one.param_groups:
            settings = record.get("groups", {}).get(names.get(id(group["params"][0]))) if group["params"] else None
            if settings is not None and not partitions(optimizer):  # ZeRO copies them from the outer groups
                for key in group.keys() - settings.keys() - {"params"}:
                    del group[key]
                _update(group, packer.unpack(revive(settings), group))


def laid_out(state: Any, parameter: torch.Tensor) -> Any:
    return pytree.map_leaves(lambda leaf: sharding.laid_out_like(leaf, parameter), state)


def _exact(stored: Any, loaded: Any, device: torch.device, packer: Packer) -> Any:
    """Returns the stored value on the loaded one's device, since loading casts tensors and garbles strings."""
    if isinstance(stored, dict) and isinstance(loaded, dict) and not any(str(key)[:1] == "<" for key in stored):
        for key in loaded.keys() - stored.keys():
            del loaded[key]
        loaded.update({key: _exact(value, loaded.get(key), device, packer) for key, value in stored.items()})
        return loaded
    if not isinstance(stored, torch.Tensor):
        return packer.unpack(revive(stored), loaded)
    if not isinstance(loaded, torch.Tensor):
        return revive(stored)
    if sharding.is_distributed(stored) and loaded.dtype == stored.dtype and loaded.device == stored.device:
        return stored  # laying it out has made a copy
    own_memory = {one.data_ptr() for one in pytree.plain_tensors(loaded) if not one.is_sparse}.isdisjoint(
        one.data_ptr() for one in pytree.plain_tensors(stored) if not one.is_sparse
    )
    if own_memory and loaded is not stored and pytree.same(loaded, stored):
        return loaded
    return pytree.map_plain(lambda one: one.detach().to(loaded.device, copy=True), stored)


@contextmanager
def keeping_identities(optimizer: Optimizer, declared: Iterable[Mapping[str, Any]]) -> Iterator[None]:
    """Keeps the optimizer's lists and dicts through a load, since wrappers and scripts share them."""
    members = list(family(optimizer).values())
    before = [(vars(one).get("param_groups"), list(one.param_groups), vars(one).get("state")) for one in members]
    yield
    kept = {key for settings in declared for key in settings}
    for one, (listing, groups, state) in zip(members, before, strict=True):
        if listing is not None and len(one.param_groups) == len(groups):
            for group, loaded in zip(groups, one.param_groups, strict=True):
                if loaded is not group:
                    for key in group.keys() - loaded.keys() - kept - {"param_names"}:
                        del group[key]
                    _update(group, {key: value for key, value in loaded.items() if key != "params"})
            listing[:] = groups
            vars(one)["param_groups"] = listing
        if state is not None and one.state is not state:
            state.clear()
            state.update(one.state)
            vars(one)["state"] = state


def _update(group: dict[str, Any], settings: Mapping[str, Any]) -> None:
    for key, value in settings.items():
        held = group.get(key)
        alike = isinstance(held, torch.Tensor) and isinstance(value, torch.Tensor) and held.dtype == value.dtype
        if alike and held is not None and held.shape == value.shape:
            held.detach().copy_(value)  # a compiled step refers to this very tensor
        else:
            group[key] = value


def _is_among(group: Any, groups: Iterable[Any]) -> bool:
    return any(group is one for one in groups)
