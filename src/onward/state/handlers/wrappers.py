"""Seeing through torch.compile's, DDP's and activation checkpointing's wrappers around a module."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch import nn

# By class name, since importing the compiler takes seconds.
_WRAPPERS = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}


def _child_name(kind: type) -> str | None:
    ours = (base for base in kind.__mro__ if base.__module__.startswith("torch."))
    return next((_WRAPPERS[base.__name__] for base in ours if base.__name__ in _WRAPPERS), None)


_wrapped_child: Callable[[type], str | None] = functools.cache(_child_name)


def unwrapped(module: nn.Module) -> nn.Module:
    while (name := _wrapped_child(type(module))) and (inner := module._modules.get(name)) is not None:
        module = inner
    return module


def is_compiled(value: object, *, inside: bool = True) -> bool:
    """Tells whether it is a module or a function that torch.compile has been given."""
    if isinstance(value, nn.Module):
        layers = value.modules() if inside else [value]
        return any(_wrapped_child(type(one)) == "_orig_mod" or one._compiled_call_impl for one in layers)
    return type(value).__name__ == "function" and "_torchdynamo_orig_callable" in vars(value)


def plain_key(root: nn.Module, key: str) -> str:
    """Wrappers are told by type, because a user's own child may be called "module"."""
    if "module" not in key and "_orig_mod" not in key:
        return key
    module: nn.Module | None = root
    kept = []
    for segment in key.split("."):
        while module is not None and (inner := _wrapped_child(type(module))) and inner != segment:
            module = module._modules[inner]  # some wrappers already hide their prefix
        if _wrapped_child(type(module)) != segment:
            kept.append(segment)
        module = module._modules[segment] if module is not None and segment in module._modules else None
    return ".".join(kept)
