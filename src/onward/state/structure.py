"""`Structure`: what no checkpoint can put back of a model, and how that has changed since the run was entered."""

from __future__ import annotations

import operator
import types
from collections.abc import Mapping

import torch
from torch.optim import Optimizer

from onward.state import sharding
from onward.state.graph.reader import is_users_function
from onward.state.handlers.groups import parameters_in
from onward.state.handlers.layers import Description, Layers, code_of
from onward.state.handlers.module import ModuleHandler
from onward.state.handlers.optimizer import OptimizerHandler

Place = tuple[str, str]
"""A layer's name, and a parameter's in it."""


def _layers_in(walks: list[Layers]) -> dict[str, torch.nn.Module]:
    return {name: layer for walk in walks for name, layer in walk.named}


def _parameters_by_place(walks: list[Layers]) -> dict[Place, torch.Tensor]:
    named = (item for walk in walks for item in walk.named)
    return {(name, field): one for name, layer in named for field, one in layer._parameters.items() if one is not None}


def _first_places(parameters: Mapping[Place, torch.Tensor]) -> dict[int, Place]:
    return {id(one): place for place, one in reversed(list(parameters.items()))}


def _describe(optimizer: Optimizer) -> Description:
    tables = (vars(optimizer).get(f"_optimizer_step_{when}_hooks", ()) for when in ("pre", "post"))
    step = vars(optimizer).get("step")  # torch's schedulers wrap it too, to no effect
    own = [code_of(step)] if type(step) is types.FunctionType and is_users_function(step) else []
    return Description(f"{sum(map(len, tables))} hooks", [type(optimizer).__name__, *own])


class Structure:
    """The layers, hooks and parameters of the tracked modules, and the hooks of the optimizers."""

    def __init__(self, modules: list[ModuleHandler], optimizers: list[OptimizerHandler]) -> None:
        self._modules, self._optimizers = modules, optimizers
        self._walks = self._walk()
        self._first = self._read(self._walks)
        self._layers = _layers_in(self._walks)
        self._parameters = _parameters_by_place(self._walks)
        self._places = _first_places(self._parameters)

    def _walk(self) -> list[Layers]:
        return [module.layers() for module in self._modules]

    def _read(self, walks: list[Layers]) -> dict[str, Description]:
        found: dict[str, Description] = {}
        for walk in walks:
            found |= walk.structure()
        return found | {one.name: _describe(one.target) for one in self._optimizers}

    def now(self) -> dict[str, str]:
        """Describes each layer and optimizer. To a text that is as at first, it adds what else has changed."""
        found, rewired = {}, self._rewired(walks := self._walk())
        for key, (text, code) in self._read(walks).items():
            if (first := self._first.get(key)) is not None and first.text == text:
                if key in rewired:
                    text += rewired[key]
                elif code != first.code:
                    text += f", with {[getattr(one, 'co_name', str(one)) for one in code]}"
            found[key] = text
        return found

    def changed(self) -> dict[str, str | None]:
        """Returns those that are not as at first, as they are now. One that was lazy is left out."""
        now, first = self.now(), {key: one.text for key, one in self._first.items()}
        return {key: now.get(key) for key in first | now if "" != first.get(key) != now.get(key)}

    def replaced(self) -> list[str]:
        """Returns the layers that are other objects than at first."""
        layers = _layers_in(self._walk())
        return [name for name, layer in layers.items() if self._layers.get(name, layer) is not layer]

    def _rewired(self, walks: list[Layers]) -> dict[str, str]:
        """Describes, by layer, the parameters that have been moved, tied or untied, or replaced while still in use.

        One that has simply taken another's place is left out, since loading by name does for it.
        """
        if all(map(operator.is_, walks, self._walks)):
            return {}
        places, found = _first_places(now := _parameters_by_place(walks)), dict[str, str]()
        held = parameters_in(*(one.target for one in self._optimizers))
        in_use = places.keys() | {id(one) for one in held if one.requires_grad}
        for (layer, field), one in now.items():
            # FSDP2 puts its gathered parameters in the place of the shards.
            if (old := self._parameters.get((layer, field), one)) is one or sharding.is_distributed(old):
                continue
            if id(one) in self._places or id(old) in in_use or places[id(one)] != self._places[id(old)]:
                source = ".".join(self._places.get(id(one)) or ("new", *places[id(one)]))
                found[layer] = f"{found.get(layer, '')}, {field} from {source}"
        return found
