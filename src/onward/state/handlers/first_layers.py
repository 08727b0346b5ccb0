"""`FirstLayers`: changes to a model that leave every class and shape as it was, and so show only by identity."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import nn

from onward.state import sharding
from onward.state.handlers.module import ModuleHandler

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

    def __init__(self, modules: list[ModuleHandler]) -> None:
        self._walks = [module.layers() for module in modules]
        self._layers = {name: layer for walk in self._walks for name, layer in walk.named}
        self._parameters = _parameters_by_place(modules)
        self._places = _first_places(self._parameters)

    def replaced(self, layers: Mapping[str, nn.Module]) -> list[str]:
        return [name for name, layer in layers.items() if self._layers.get(name, layer) is not layer]

    def rewired(self, modules: list[ModuleHandler], held: Callable[[], list[torch.Tensor]]) -> dict[str, str]:
        """Describes, by layer, the parameters that have been moved, tied or untied, or replaced while still in use.

        One that has simply taken another's place is left out, since loading by name does for it.
        """
        if all(module.layers() is walk for module, walk in zip(modules, self._walks, strict=True)):
            return {}
        places, found = _first_places(now := _parameters_by_place(modules)), dict[str, str]()
        in_use = places.keys() | {id(one) for one in held() if one.requires_grad}
        for (layer, field), one in now.items():
            # FSDP2 puts its gathered parameters in the place of the shards.
            if (old := self._parameters.get((layer, field), one)) is one or sharding.is_distributed(old):
                continue
            if id(one) in self._places or id(old) in in_use or places[id(one)] != self._places[id(old)]:
                source = ".".join(self._places.get(id(one)) or ("new", *places[id(one)]))
                found[layer] = f"{found.get(layer, '')}, {field} from {source}"
        return found
