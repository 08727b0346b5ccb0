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
_address_of, _shape_of = torch.Tensor.data_ptr, operator.attrgetter("shape")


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
        tensors = list(map(held_by, slots.values()))
        self._layouts = list(map(_layout_of, tensors))
        self._take(tensors)

    def _take(self, tensors: list[torch.Tensor]) -> None:
        self.tensors, self._places = tensors, _places_of(tensors)
        self._flat = [one.detach().view(-1) for one in tensors]

    def refresh(self) -> bool:
        """Follows the slots to their present tensors. Returns False if one is no longer of the same kind."""
        try:
            tensors: list[Any] = list(map(operator.getitem, self._tables, self._fields))
            if all(map(operator.is_, tensors, self.tensors)) and _places_of(tensors) == self._places:
                return True
            if fits := list(map(_layout_of, tensors)) == self._layouts and all(map(_fits_a_pack, tensors)):
                self._take(tensors)
        except (LookupError, AttributeError, RuntimeError):
            return False
        return fits

    def joined(self) -> torch.Tensor:
        return torch.cat(self._flat)

    def copies(self, tensors: list[torch.Tensor], joined: torch.Tensor) -> dict[str, SlotCopy]:
        shapes = [layout[1] for layout in self._layouts]
        each = zip(self._slots.items(), tensors, joined.split([one.numel() for one in shapes]), shapes, strict=True)
        return {name: SlotCopy(slot, tensor, [values.view(shape)]) for (name, slot), tensor, values, shape in each}


def _places_of(tensors: list[torch.Tensor]) -> list[Any]:
    """Returns what shows that a tensor has left its memory or reads it otherwise, as after `.data =` or `resize_`."""
    return [*map(_address_of, tensors), *map(_shape_of, tensors), *map(torch.Tensor.is_contiguous, tensors)]


def _fits_a_pack(one: Any) -> bool:
    plain = type(one) in (torch.Tensor, torch.nn.Parameter) and one.layout == torch.strided
    plain = plain and not (one.is_meta or one.is_quantized or one.is_nested or one.requires_grad)
    return plain and 0 < one.nbytes <= _LARGEST_PACKED and one.is_contiguous() and one.untyped_storage().nbytes() > 0


def packs_of(slots: Mapping[str, Slot], checked: Container[str]) -> tuple[list[Pack], dict[str, Slot]]:
    """Returns the packs, and the slots that fit none. Those that are `checked` must stay finite."""
    alike, loose = defaultdict[Any, dict[str, Slot]](dict), {}
    for name, slot in slots.items():
        if _fits_a_pack(one := held_by(slot)):
            alike[one.device, one.dtype, name in checked and can_overflow(one)][name] = slot
        else:
            loose[name] = slot
    return [Pack(own, is_checked=key[2]) for key, own in alike.items()], loose
