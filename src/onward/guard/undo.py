"""What a forward pass changes: a copy from before it, and a check of the buffers after it."""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy as shallow_copy
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from onward.guard.slots import Pack, Slot, SlotCopy, can_overflow, held_by, packs_of, parts_of
from onward.state.flaws import flaw_of
from onward.state.graph.census import Census
from onward.state.graph.changing import Changing, Copy
from onward.state.graph.graph import AUDIT
from onward.state.graph.scopes import Scope
from onward.state.handlers.layers import Tables
from onward.state.handlers.lazy import LazyLayer
from onward.state.tracked import Tracked
from onward.utils import digests

_COPIED_IN_AN_AUDIT = 1 << 30
"""Beyond so many bytes, an audit takes a parameter's digest, which shows a change but cannot undo it."""


class Undo:
    """Every buffer is copied before every step: `.data` and BatchNorm change one without moving its version.

    Parameters and the script's other objects are too many for that. Audits find those that a pass changes, such as a
    momentum encoder or a counter, and from then on they are copied too.
    """

    def __init__(self, tracked: Tracked) -> None:
        self._tracked = tracked
        self._changing: set[str] = set()
        """Parameters that a pass has been seen to change."""
        self._objects = Changing(tracked.graph.reader)
        self._tables: Tables | None = None
        self._buffers: dict[str, Slot] = {}
        self._parameters: dict[str, Slot] = {}
        self._copies: dict[str, SlotCopy] = {}
        self._packs: tuple[list[Pack], list[Pack]] = [], []
        """All of them, and those that are checked."""
        self._loose: dict[str, Slot] = {}
        """What is in none of the packs."""
        self._packed_for: tuple[int, ...] = ()
        self._packed: list[tuple[Pack, list[torch.Tensor], torch.Tensor]] = []
        self._object_copies: dict[tuple[int, str], Copy] = {}
        self._lazy_layers: list[Any] = []
        self._lazy: list[LazyLayer] = []
        self._audit: tuple[dict[str, SlotCopy | str], Census] | None = None
        self.changed: list[str] = []
        """What the last audit found."""
        self.lost: list[str] = []
        """What was too large to copy, or could not be set."""
        self.generation = 0
        """Goes up whenever a module, a parameter or a buffer has been added, removed or replaced."""

    def fork(self) -> Undo:
        """Returns another that takes copies of its own. What its audits find is copied by this one too."""
        other = shallow_copy(self)
        other._copies, other._packed = {}, []
        other.refresh()
        return other

    def hand_over(self) -> Undo:
        """Returns another that has the present copies, whose memory this one then leaves alone."""
        other, self._copies = shallow_copy(self), {}
        return other

    def changes_attributes_of(self, name: str) -> bool:
        return any(one.startswith(f"{name}.") for one in self._objects.names)

    def refresh(self) -> bool:
        """Returns whether the model's layout has changed."""
        if changed := self._tables is None or not self._tables.is_current():
            self._find()
        return changed

    def _find(self) -> None:
        tracked = self._tracked
        layers = tracked.layers()
        ordinary = [layer for layer in layers.values() if not isinstance(layer, torch.jit.ScriptModule)]
        self._lazy_layers = [layer for layer in ordinary if isinstance(layer, LazyModuleMixin)]
        self._buffers, self._parameters = _slots(layers, "_buffers"), _slots(layers, "_parameters")
        for name, handler in tracked.handlers.items():
            if handler.kind == "tensor":
                slots = self._parameters if handler.target.requires_grad else self._buffers
                slots[name] = {name: handler.target}, name
        self._tables, self.generation = Tables(ordinary), self.generation + 1

    def _present_packs(self, *, checked: bool = False) -> list[Pack]:
        """Returns them all, or those that are `checked`."""
        packed_for = self.generation, len(self._changing), len(self._tracked.excused)
        if packed_for != self._packed_for or not all(map(Pack.refresh, self._packs[checked])):
            slots = self._buffers | {name: self._parameters[name] for name in self._changing & self._parameters.keys()}
            packs, self._loose = packs_of(slots, self._buffers.keys() - self._tracked.excused.keys())
            self._packs, self._packed_for = (packs, [one for one in packs if one.is_checked]), packed_for
        return self._packs[checked]

    def save(self) -> None:
        self._packed = [(pack, pack.tensors, pack.joined()) for pack in self._present_packs()]
        if self._loose or self._copies:
            self._copies = {name: SlotCopy.of(slot, self._copies.get(name)) for name, slot in self._loose.items()}
        self._audit, self.lost = None, []
        if self._lazy_layers or self._lazy:
            self._lazy = [LazyLayer(layer) for layer in self._lazy_layers if "_initialize_hook" in vars(layer)]
        self._object_copies = self._objects.copies()

    def restore(self) -> None:
        self.refresh()
        for pack, tensors, values in self._packed:
            self._copies = pack.copies(tensors, values) | self._copies
        for name in self._buffers.keys() - self._copies.keys():  # the pass has registered it
            table, field = self._buffers[name]
            del table[field]
        for copy in self._copies.values():
            copy.restore()
        self.lost += [name for name, undo in self._object_copies.values() if not undo() and name not in self.lost]
        for layer in self._lazy:
            layer.restore()
        self.refresh()
        torch.clear_autocast_cache()

    def begin_audit(self) -> None:
        """Notes all that is not being copied, just before a pass."""
        parameters: dict[str, SlotCopy | str] = {}
        room = _COPIED_IN_AN_AUDIT
        for name, slot in self._parameters.items():
            if name not in self._changing and (parts := parts_of(held_by(slot))):
                stays = not (parts[0].is_cpu or held_by(slot).requires_grad)  # a frozen base is not fetched
                room -= 0 if stays else sum(part.numel() * part.element_size() for part in parts)
                parameters[name] = SlotCopy.of(slot, device="cpu") if room >= 0 and not stays else ""
        self._audit = parameters | self._digests(parameters), self._tracked.graph.survey(AUDIT)

    def _digests(self, parameters: dict[str, SlotCopy | str]) -> dict[str, str]:
        slots = {name: self._parameters.get(name) for name, one in parameters.items() if isinstance(one, str)}
        return digests.on_their_devices({name: slot and held_by(slot) for name, slot in slots.items()})

    def end_audit(self) -> None:
        """Notes what a pass has changed unforeseen, so that `restore` puts it back, now and in later steps."""
        if self._audit is None:
            return
        (parameters, census), self._audit = self._audit, None
        changed, lost = self.changed, self.lost = list[str](), list[str]()
        now = self._digests(parameters)
        for name, before in parameters.items():
            if not (before.is_current() if isinstance(before, SlotCopy) else before == now[name]):
                self._changing.add(name)
                changed.append(name)
                if isinstance(before, SlotCopy):
                    self._copies[name] = before
                else:
                    lost.append(name)
        for change in census.changes():
            if (key := (id(change.node), change.part)) not in self._object_copies and type(change.node) is not Scope:
                self._object_copies[key] = self._objects.add(census, change)
                changed.append(self._object_copies[key].name)

    def _checked(self, slots: dict[str, Slot]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, slot in slots.items():
            if name in self._buffers and name not in self._tracked.excused:
                yield from ((name, part) for part in parts_of(held_by(slot)) if can_overflow(part))

    def magnitude(self, device: torch.device) -> torch.Tensor | None:
        """Returns one number that is finite if all the buffers are, unless it overflows. It stays on the device."""
        buffers = [pack.joined() for pack in self._present_packs(checked=True)]
        buffers += [part for _, part in self._checked(self._loose)] if self._loose else []
        if len(buffers) <= 1:
            return buffers[0].sum().to(device) if buffers else None
        return torch.stack([one.to(device) for one in torch._foreach_norm(buffers, 1)]).sum()

    def first_flaw(self) -> str:
        for name, buffer in self._checked(self._buffers):
            if flaw := flaw_of(buffer):
                return f"makes the buffer {name} {flaw}"
        return ""


def _slots(layers: dict[str, nn.Module], kind: str) -> dict[str, Slot]:
    tables = {prefix: getattr(layer, kind) for prefix, layer in layers.items()}
    return {f"{prefix}.{field}": (table, field) for prefix, table in tables.items() for field in table.keys()}  # noqa: SIM118
