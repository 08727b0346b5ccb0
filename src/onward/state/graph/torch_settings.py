"""torch's global settings that decide a result, as variables, since a loop may change them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch

from onward.state.graph.scopes import Scope

_Access = tuple[Callable[[], Any], Callable[[Any], Any]]


def _of_a_backend(path: str) -> _Access:
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, torch.backends)
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


# Each of the older precisions sets some of the newer ones, so those come last.
_BACKENDS = (
    "cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "mkldnn.enabled", "cudnn.allow_tf32", "fp32_precision",
    "cuda.matmul.fp32_precision", "cudnn.fp32_precision", "cudnn.conv.fp32_precision", "cudnn.rnn.fp32_precision",
    "mkldnn.matmul.fp32_precision", "mkldnn.conv.fp32_precision", "mkldnn.rnn.fp32_precision",
)  # fmt: skip
_SETTINGS: dict[str, _Access] = {
    "default_dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "deterministic_debug_mode": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "float32_matmul_precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    **{f"backends.{path}": _of_a_backend(path) for path in _BACKENDS},
}


class TorchSettings(Scope):
    """Those that the script only sets up are not stored, like any other variable."""

    def __init__(self) -> None:
        super().__init__("torch")

    def read(self) -> dict[Any, Any]:
        found = {}
        for name, (get, _) in _SETTINGS.items():
            with suppress(RuntimeError):  # an older precision cannot be read while a newer one contradicts it
                found[name] = get()
        return found

    def write(self, values: Mapping[str, Any]) -> bool:
        wanted = self.read() | dict(values)
        for name, (_, set_to) in _SETTINGS.items():
            if name in wanted and self.read().get(name) != wanted[name]:
                set_to(wanted[name])
        return True
