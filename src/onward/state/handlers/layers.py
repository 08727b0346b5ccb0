"""`Layers`: one walk through a module. Each epoch needs that a dozen times, and its result seldom changes."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from onward.state.handlers.wrappers import plain_key

_tables_of = operator.attrgetter("_modules", "_parameters", "_buffers")
_hooks_of = operator.attrgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
_values_of = operator.methodcaller("values")
_shape_of = operator.attrgetter("shape")
_gradient_hooks_of = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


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
        """The parameters, held so that nothing else can take the id of one."""
        usual = _is_torchs(root, "named_parameters") and all(_is_torchs(one, "named_modules") for one in self._layers)
        self._tables = self._read_tables() if usual else None
        self._structure: tuple[list[Any] | None, dict[str, str]] = None, {}
        self._code: dict[str, list[Any]] = {}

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

    def _read_tables(self) -> list[Any]:
        tables = list(chain.from_iterable(map(_tables_of, self._layers)))
        holding = chain.from_iterable(map(_values_of, tables[::3] + tables[1::3]))
        return [*map(len, tables), *chain.from_iterable(tables), *map(id, holding)]

    def is_current(self) -> bool:
        """Tells whether another walk would find the same."""
        return self._tables is not None and self._tables == self._read_tables()

    def structure(self) -> Mapping[str, str]:
        """Returns what a checkpoint cannot put back of each layer: its class, its parameters' shapes and its hooks."""
        facts = None if any(map(is_lazy, self._held)) else self._read_structure()
        if facts is None or facts != self._structure[0]:
            self._structure = facts, {name: _describe(layer) for name, layer in self.named}
            self._code = {name: _code_in(layer) for name, layer in self.named}
        return self._structure[1]

    def code(self) -> Mapping[str, list[Any]]:
        """Returns the order of each layer's own layers, and the code of its hooks."""
        self.structure()
        return self._code

    def _read_structure(self) -> list[Any]:
        """Returns all that `_describe` and `_code_in` go by. No two hooks have the same key."""
        hooks = chain.from_iterable(chain.from_iterable(map(_hooks_of, self._layers)))
        on_gradients = chain.from_iterable(filter(None, chain.from_iterable(map(_gradient_hooks_of, self._held))))
        return [*map(type, self._layers), *hooks, *map(_shape_of, self._held), *on_gradients]


def _is_torchs(layer: nn.Module, method: str) -> bool:
    """Tells whether that method goes by nothing but the layer's three tables."""
    own = getattr(getattr(layer, method), "__func__", None)
    return own is getattr(nn.Module, method) and not isinstance(layer, torch.jit.ScriptModule)


def code_of(hook: Any) -> Any:
    return getattr(hook, "__code__", None) or type(hook).__name__


def _code_in(layer: nn.Module) -> list[Any]:
    parameters = [one for _, one in layer._parameters.items() if one is not None]
    if isinstance(layer, nn.modules.lazy.LazyModuleMixin) or any(map(is_lazy, parameters)):
        return []
    tables = filter(None, [*_hooks_of(layer), *chain.from_iterable(map(_gradient_hooks_of, parameters))])
    return [*layer._modules.keys(), *(code_of(hook) for table in tables for hook in table.values())]


def _describe(layer: nn.Module) -> str:
    parameters = [(name, one) for name, one in layer._parameters.items() if one is not None]
    if isinstance(layer, nn.modules.lazy.LazyModuleMixin) or any(is_lazy(one) for _, one in parameters):
        return ""
    hooks = sum(map(len, _hooks_of(layer))) + sum(len(one._backward_hooks or ()) for _, one in parameters)
    return f"{type(layer).__name__} {[f'{name} {tuple(one.shape)}' for name, one in parameters]} {hooks}"
