"""Copies of a model's buffers and parameters, by the place where a module holds each."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from onward.utils import pytree

Slot = tuple[Any, str]
"""A module's table of buffers or of parameters, and a name in it."""
_LARGEST_PACKED = 1 << 16
_layout_of = operator.attrgetter("__class__", "shape", "dtype", "device", "layout", "requires_grad")


def held_by(slot: Slot) -> Any:
    table, field = slot
    return table[field] if field in table else None  # noqa: SIM401 (a scripted module's tables are no dicts)


def parts_of(tensor: Any) -> list[torch.Tensor]:
    if type(tensor) is torch.Tensor:
        return [] if tensor.is_inference() or tensor.is_meta else [tensor]
    return [] if tensor is None or is_lazy(tensor) else pytree.plain_tensors(tensor)


def can_overflow(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1 and not tensor.is_sparse and tensor.numel() > 0


class SlotCopy(NamedTuple):
    """A slot's tensor, and the values that it had."""

    slot: Slot
    tensor: Any
    values: list[torch.Tensor]

    @classmethod
    def of(cls, slot: Slot, earlier: SlotCopy | None = None, device: str | None = None) -> SlotCopy:
        """It takes over the memory of an `earlier` copy, if that fits."""
        tensor = held_by(slot)
        parts = [part.detach() for part in parts_of(tensor)]
        fits = earlier and list(map(_layout_of, parts)) == list(map(_layout_of, earlier.values))
        if earlier and fits and all(part.layout == torch.strided for part in parts):
            return cls(slot, tensor, list(map(torch.Tensor.copy_, earlier.values, parts)))
        return cls(slot, tensor, [part.to(device or part.device, copy=True) for part in parts])

    def is_current(self) -> bool:
        return held_by(self.slot) is self.tensor and pytree.same(parts_of(self.tensor), self.values)

    def restore(self) -> None:
        self.slot[0][self.slot[1]] = self.tensor
        for part, value in zip(parts_of(self.tensor), self.values, strict=False):
            if not pytree.same(part, value):
                if part.shape == value.shape and part.dtype == value.dtype and not part.is_sparse:
                    part.detach().copy_(value)
                else:
                    part.data = value.to(part.device, copy=True)


class Pack:
    """Small tensors of one type and device, which one call copies. A call for each would cost more than its copy."""

    def __init__(self, slots: Mapping[str, Slot], *, is_checked: bool) -> None:
        self._slots, self.is_checked = slots, is_checked
        self._tables, self._fields = zip(*slots.values(), strict=True)
        self._layouts = [_layout_of(held_by(slot)) for slot in slots.values()]

    def read(self) -> list[torch.Tensor]:
        """Returns the tensors, or none if one is no longer of the same kind."""
        try:
            tensors: list[Any] = list(map(operator.getitem, self._tables, self._fields))
            return tensors if list(map(_layout_of, tensors)) == self._layouts else []
        except (LookupError, AttributeError, RuntimeError):
            return []

    @staticmethod
    def joined(tensors: list[torch.Tensor]) -> torch.Tensor:
        flat: torch.Tensor = torch._utils._flatten_dense_tensors(tensors)
        return flat if len(tensors) > 1 else flat.clone()

    def copies(self, tensors: list[torch.Tensor], joined: torch.Tensor) -> dict[str, SlotCopy]:
        shapes = [layout[1] for layout in self._layouts]
        each = zip(self._slots.items(), tensors, joined.split([one.numel() for one in shapes]), shapes, strict=True)
        return {name: SlotCopy(slot, tensor, [values.view(shape)]) for (name, slot), tensor, values, shape in each}


def packs_of(slots: Mapping[str, Slot], checked: Container[str]) -> tuple[list[Pack], dict[str, Slot]]:
    """Returns the packs, and the slots that fit none. Those that are `checked` must stay finite."""
    alike, loose = defaultdict[Any, dict[str, Slot]](dict), {}
    for name, slot in slots.items():
        plain = type(one := held_by(slot)) in (torch.Tensor, torch.nn.Parameter) and one.layout == torch.strided
        plain = plain and not (one.is_meta or one.is_quantized or one.is_nested or one.requires_grad)
        if plain and 0 < one.nbytes <= _LARGEST_PACKED and one.untyped_storage().nbytes():
            alike[one.device, one.dtype, name in checked and can_overflow(one)][name] = slot
        else:
            loose[name] = slot
    return [Pack(own, is_checked=key[2]) for key, own in alike.items()], loose
