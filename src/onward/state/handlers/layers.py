"""`Layers`: one walk through a module. Each epoch needs that a dozen times, and its result seldom changes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

_tables_of = operator.attrgetter("_modules", "_parameters", "_buffers")
_hooks_of = operator.attrgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
_values_of = operator.methodcaller("values")
_shape_of, _gradient_hooks_of = operator.attrgetter("shape"), operator.attrgetter("_backward_hooks")


class Layers:
    """A module's layers, parameters and places for buffers, by their keys in a checkpoint.

    Args:
        name: The module's name.
        root: The module.
        key: Turns one of its own keys into the checkpoint's.
    """

    def __init__(self, name: str, root: nn.Module, key: Callable[[str], str]) -> None:
        self._name, walked = name, [(key(path), layer) for path, layer in root.named_modules()]
        self.named = [(f"{name}.{path}".rstrip("."), layer) for path, layer in walked]
        """The layers under their full names. A wrapper has the name of what it wraps, which comes after it."""
        self.modules: Mapping[str, nn.Module] = dict(walked)
        self.parameters: Mapping[str, nn.Parameter] = {key(path): one for path, one in root.named_parameters()}
        self.buffer_slots: Mapping[str, tuple[nn.Module, str]] = {
            f"{prefix}.{field}".lstrip("."): (layer, field)
            for prefix, layer in self.modules.items()
            for field in layer._buffers.keys()  # noqa: SIM118 (a scripted module's is no dict)
        }
        self._layers = [layer for _, layer in walked]
        self._tables = self._read_tables() if all(map(_is_walked_as_usual, self._layers)) else None
        self._held = [one for layer in self._layers for _, one in layer._parameters.items() if one is not None]
        """Each parameter under any name, so that nothing else can take its id."""
        self._structure: tuple[list[Any] | None, dict[str, str]] = None, {}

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
            described = {f"{self._name}.{key}".rstrip("."): _describe(one) for key, one in self.modules.items()}
            self._structure = facts, described
        return self._structure[1]

    def _read_structure(self) -> list[Any]:
        """Returns all that `_describe` goes by."""
        hooks = map(len, chain.from_iterable(map(_hooks_of, self._layers)))
        on_gradients = [len(one or ()) for one in map(_gradient_hooks_of, self._held)]
        return [*map(type, self._layers), *hooks, *map(_shape_of, self._held), *on_gradients]


def _is_walked_as_usual(layer: nn.Module) -> bool:
    """Tells whether a walk through it goes by nothing but its three tables."""
    return not isinstance(layer, torch.jit.ScriptModule) and all(
        getattr(getattr(layer, method), "__func__", None) is getattr(nn.Module, method)
        for method in ("named_modules", "named_parameters")
    )


def _describe(layer: nn.Module) -> str:
    parameters = [(name, one) for name, one in layer._parameters.items() if one is not None]
    if isinstance(layer, nn.modules.lazy.LazyModuleMixin) or any(is_lazy(one) for _, one in parameters):
        return ""
    hooks = sum(map(len, _hooks_of(layer))) + sum(len(one._backward_hooks or ()) for _, one in parameters)
    return f"{type(layer).__name__} {[f'{name} {tuple(one.shape)}' for name, one in parameters]} {hooks}"
