"""The collectives that a script makes inside its own forward pass, such as gathering a metric."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from onward.integrations.patching import Patches, nothing


def _into_list(tensor_list: list[torch.Tensor], tensor: torch.Tensor, *_: Any, **__: Any) -> None:
    for one in tensor_list:
        one.copy_(tensor.detach())


def _into_tensor(output_tensor: torch.Tensor, input_tensor: torch.Tensor, *_: Any, **__: Any) -> None:
    output_tensor.view(-1, max(1, input_tensor.numel())).copy_(input_tensor.detach().reshape(1, -1))


def _objects(object_list: list[Any], obj: Any, *_: Any, **__: Any) -> None:
    object_list[:] = [obj] * len(object_list)


_LOCAL: dict[str, Callable[..., None]] = {
    "all_reduce": nothing,
    "broadcast": nothing,
    "barrier": nothing,
    "all_gather": _into_list,
    "all_gather_into_tensor": _into_tensor,
    "all_gather_single": _into_tensor,
    "all_gather_object": _objects,
}


def local() -> Patches:
    """Returns a context in which they act as if every rank had this one's values, for a rank that probes alone."""
    patches = Patches()
    for name, stand_in in _LOCAL.items():
        patches.set(dist, name, stand_in)
    return patches


def noticed(notice: Callable[[], None]) -> Patches:
    """Returns a context in which `notice` is called before each."""

    def call(original: Callable[..., Any], *given: Any, **named: Any) -> Any:
        notice()
        return original(*given, **named)

    patches = Patches()
    for name in _LOCAL.keys() & vars(dist).keys():
        patches.wrap(dist, name, call)
    return patches
