"""`FirstLayers`: changes to a model that leave its classes, shapes and numbers of hooks as they were."""

from __future__ import annotations

import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from onward.state import sharding
from onward.state.graph.reader import is_users_function
from onward.state.handlers.layers import code_of
from onward.state.handlers.module import ModuleHandler
from onward.state.handlers.optimizer import OptimizerHandler

Place = tuple[str, str]
"""A layer's name, and a parameter's in it."""


def _parameters_by_place(modules: list[ModuleHandler]) -> dict[Place, torch.Tensor]:
    return {
        (name, field): one
        for module in modules
        for name, layer in module.layers().named
        for field, one in layer._parameters.items()
        if one is not None
    }


def _first_places(parameters: Mapping[Place, torch.Tensor]) -> dict[int, Place]:
    return {id(one): place for place, one in reversed(list(parameters.items()))}


class FirstLayers:
    """The layers and parameters that the tracked modules had on entering the run."""

    def __init__(self, modules: list[ModuleHandler], optimizers: list[OptimizerHandler]) -> None:
        self._modules, self._optimizers = modules, optimizers
        self._code = self._read_code()
        self._walks = [module.layers() for module in modules]
        self._layers = {name: layer for walk in self._walks for name, layer in walk.named}
        self._parameters = _parameters_by_place(modules)
        self._places = _first_places(self._parameters)

    def replaced(self, layers: Mapping[str, nn.Module]) -> list[str]:
        return [name for name, layer in layers.items() if self._layers.get(name, layer) is not layer]

    def changes(self, held: Callable[[], list[torch.Tensor]]) -> dict[str, str]:
        """Describes what has changed, by layer or optimizer. `held` gives the optimizers' parameters."""
        code = {key: now for key, now in self._read_code().items() if now != self._code.get(key, now)}
        names = {key: [getattr(one, "co_name", str(one)) for one in now] for key, now in code.items()}
        return {key: f", with {now}" for key, now in names.items()} | self._rewired(held)

    def _read_code(self) -> dict[str, list[Any]]:
        found = {key: one for module in self._modules for key, one in module.layers().code().items()}
        for one in self._optimizers:
            step = vars(one.target).get("step")  # torch's schedulers wrap it too, to no effect
            is_own = type(step) is types.FunctionType and is_users_function(step)
            found[one.name] = [type(one.target).__name__, *([code_of(step)] if is_own else [])]
        return found

    def _rewired(self, held: Callable[[], list[torch.Tensor]]) -> dict[str, str]:
        """Describes, by layer, the parameters that have been moved, tied or untied, or replaced while still in use.

        One that has simply taken another's place is left out, since loading by name does for it.
        """
        if all(module.layers() is walk for module, walk in zip(self._modules, self._walks, strict=True)):
            return {}
        places, found = _first_places(now := _parameters_by_place(self._modules)), dict[str, str]()
        in_use = places.keys() | {id(one) for one in held() if one.requires_grad}
        for (layer, field), one in now.items():
            # FSDP2 puts its gathered parameters in the place of the shards.
            if (old := self._parameters.get((layer, field), one)) is one or sharding.is_distributed(old):
                continue
            if id(one) in self._places or id(old) in in_use or places[id(one)] != self._places[id(old)]:
                source = ".".join(self._places.get(id(one)) or ("new", *places[id(one)]))
                found[layer] = f"{found.get(layer, '')}, {field} from {source}"
        return found
