"""`Layers`: one walk through a module. Each epoch needs that a dozen times, and its result seldom changes."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from onward.state.handlers.wrappers import plain_key

_tables_of = operator.attrgetter("_modules", "_parameters", "_buffers")
_hooks_of = operator.attrgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
_shape_of = operator.attrgetter("shape")
_gradient_hooks_of = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


class Tables:
    """Which layers, parameters and places for buffers some layers hold, and in which order."""

    def __init__(self, layers: list[nn.Module]) -> None:
        self._layers = layers
        self._tables = tables = list(chain.from_iterable(map(_tables_of, layers)))
        self._empty, self._filled = [one for one in tables if not one], list(filter(None, tables))
        self._keys = list(map(tuple, self._filled))
        self._views = [one.values() for one in tables[::3] + tables[1::3] if one]  # a pass may replace a buffer
        self._held = list(chain.from_iterable(self._views))

    def is_current(self) -> bool:
        return (
            all(map(operator.is_, chain.from_iterable(map(_tables_of, self._layers)), self._tables))
            and not any(self._empty)
            and list(map(tuple, self._filled)) == self._keys
            and all(map(operator.is_, chain.from_iterable(self._views), self._held))
        )


class Description(NamedTuple):
    """What no checkpoint can put back of a layer or an optimizer."""

    text: str
    """Its class, its parameters' shapes and its number of hooks."""
    code: list[Any]
    """The order of its own layers, and the code of its hooks."""


class Layers:
    """The layers, parameters and places for buffers of the module `root`, by their keys in a checkpoint."""

    def __init__(self, name: str, root: nn.Module) -> None:
        self._root = root
        walked = [(plain_key(root, key), layer) for key, layer in root.named_modules()]
        self.named = [(f"{name}.{key}".rstrip("."), layer) for key, layer in walked]
        """The layers under their full names. A wrapper has the name of what it wraps, which comes after it."""
        self.modules: Mapping[str, nn.Module] = dict(walked)
        self._layers = [layer for _, layer in walked]
        self._held = [one for layer in self._layers for _, one in layer._parameters.items() if one is not None]
        usual = _is_torchs(root, "named_parameters") and all(_is_torchs(one, "named_modules") for one in self._layers)
        self._tables = Tables(self._layers) if usual else None
        self._structure: tuple[list[Any] | None, dict[str, Description]] = None, {}

    @cached_property
    def parameters(self) -> Mapping[str, nn.Parameter]:
        return {plain_key(self._root, key): one for key, one in self._root.named_parameters()}

    @cached_property
    def buffer_slots(self) -> Mapping[str, tuple[nn.Module, str]]:
        return {
            f"{prefix}.{field}".lstrip("."): (layer, field)
            for prefix, layer in self.modules.items()
            for field in layer._buffers.keys()  # noqa: SIM118 (a scripted module's is no dict)
        }

    def is_current(self) -> bool:
        """Tells whether another walk would find the same."""
        return self._tables is not None and self._tables.is_current()

    def structure(self) -> Mapping[str, Description]:
        """Returns each layer's, in the same object for as long as nothing changes."""
        facts = None if any(map(is_lazy, self._held)) else self._read_structure()
        if facts is None or facts != self._structure[0]:
            self._structure = facts, {name: _describe(layer) for name, layer in self.named}
        return self._structure[1]

    def _read_structure(self) -> list[Any]:
        """Returns all that `_describe` goes by. No two hooks have the same key."""
        hooks = chain.from_iterable(chain.from_iterable(map(_hooks_of, self._layers)))
        on_gradients = chain.from_iterable(filter(None, chain.from_iterable(map(_gradient_hooks_of, self._held))))
        return [*map(type, self._layers), *hooks, *map(_shape_of, self._held), *on_gradients]


def _is_torchs(layer: nn.Module, method: str) -> bool:
    """Tells whether that method goes by nothing but the layer's three tables."""
    own = getattr(getattr(layer, method), "__func__", None)
    return own is getattr(nn.Module, method) and not isinstance(layer, torch.jit.ScriptModule)


def code_of(hook: Any) -> Any:
    return getattr(hook, "__code__", None) or type(hook).__name__


def _describe(layer: nn.Module) -> Description:
    parameters = {name: one for name, one in layer._parameters.items() if one is not None}
    if isinstance(layer, nn.modules.lazy.LazyModuleMixin) or any(map(is_lazy, parameters.values())):
        return Description("", [])
    count = sum(map(len, _hooks_of(layer))) + sum(len(one._backward_hooks or ()) for one in parameters.values())
    shapes = [f"{name} {tuple(one.shape)}" for name, one in parameters.items()]
    tables = filter(None, [*_hooks_of(layer), *chain.from_iterable(map(_gradient_hooks_of, parameters.values()))])
    code = [*layer._modules.keys(), *(code_of(hook) for table in tables for hook in table.values())]
    return Description(f"{type(layer).__name__} {shapes} {count}", code)
