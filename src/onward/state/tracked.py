"""The user's tracked objects, as one state to capture, check and restore."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from onward.errors import UsageError
from onward.state import State, devices, pretrained, rng
from onward.state.edits import Edit
from onward.state.flaws import CheckedCopies, flaws_among
from onward.state.graph import arrays, nearby
from onward.state.graph.graph import Graph, Restored
from onward.state.handlers import wrapped_optimizers
from onward.state.handlers.base import (
    AcceleratorHandler,
    EditableHandler,
    Functions,
    GeneratorHandler,
    ScalerHandler,
    StateBagHandler,
    StateHandler,
    TensorHandler,
    misfit,
    restore_gradient,
)
from onward.state.handlers.groups import parameters_in
from onward.state.handlers.module import ModuleHandler
from onward.state.handlers.optimizer import OptimizerHandler
from onward.state.handlers.scheduler import SchedulerHandler, inner_scheduler, is_scheduler
from onward.state.layouts import Layouts
from onward.state.roots import Role, parts_of
from onward.state.structure import Structure
from onward.utils import pytree

_LARGE_BUFFER = 1 << 14
_ACCELERATOR = "accelerate.accelerator.Accelerator"
_SIMPLE: list[tuple[Any, type[StateHandler]]] = [
    (nn.Module, ModuleHandler),
    (torch.Tensor, TensorHandler),
    (State, StateBagHandler),
    (rng.GENERATOR_TYPES, GeneratorHandler),
    (torch.amp.GradScaler, ScalerHandler),
]


def address(tensor: torch.Tensor) -> int:
    """Returns where its data begins. It serves only to word a message, and never to decide what is stored."""
    plain = pytree.plain_tensors(tensor)[0]
    return id(plain) if plain.is_sparse or is_lazy(plain) else plain.data_ptr()


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, nn.Module | type)


def is_accelerator(value: Any) -> bool:
    return any(f"{kind.__module__}.{kind.__name__}" == _ACCELERATOR for kind in type(value).__mro__)


class _HeldMemory:
    """The memory that some state dicts have. They are asked for only if there is a large array to look up."""

    def __init__(self, handlers: list[StateHandler]) -> None:
        self._handlers = handlers

    @functools.cached_property
    def _keys(self) -> set[Any]:
        found = (arrays.memory_of(one) for _, one in pytree.arrays([one.state() for one in self._handlers]))
        return {one.key for one in found if one}

    def __contains__(self, key: object) -> bool:
        return key in self._keys


class Tracked:
    """The objects that are stored by their state dicts, and the `graph` of all else that the script holds."""

    def __init__(self, objects: Mapping[str, Any], graph: Graph | None = None) -> None:
        if not isinstance(objects, Mapping) or not all(isinstance(name, str) for name in objects):
            raise UsageError("Name the objects to track, as in Run(directory, dict(model=model, optimizer=optimizer)).")
        self.handlers: dict[str, StateHandler] = {}
        self.modules: list[ModuleHandler] = []
        self.optimizers: list[OptimizerHandler] = []
        self.excused: dict[str, str] = {}
        """Tensors that were not finite to begin with, such as masks of -inf, and how."""
        # Each kind is restored after those that it refers to.
        order = sorted(objects.items(), key=lambda item: (is_scheduler(item[1]), isinstance(item[1], Optimizer)))
        for name, target in order:
            if target is not None:
                handler = self.handlers[name] = self._adapt(name, target)
                self.modules += [handler] if isinstance(handler, ModuleHandler) else []
                self.optimizers += [handler] if isinstance(handler, OptimizerHandler) else []
        self.scaler = next((one.target for one in self.handlers.values() if one.kind == "scaler"), None)
        self._undoable = [a for a in self.handlers.values() if isinstance(a, StateBagHandler | GeneratorHandler)]
        devices.note(self.parameters().values())
        self.opaque = [one for one in self.handlers.values() if type(one) is StateHandler]
        """Those of unknown kind. Each has the last word on its own attributes."""
        self._roots: dict[str, Any] = {}
        self._layers = weakref.WeakValueDictionary[int, nn.Module]()
        self.graph = graph = graph or Graph()
        graph.named, graph.held = self._named, lambda: _HeldMemory(self.opaque)
        graph.add_scope("tracked", lambda: self._roots)
        graph.add_scope("objects", lambda: {one.name: one.target for one in self.opaque}, quiet=True)
        self._note_structure()
        self._known_weights = {name for name, _, _ in self.weights()}
        self.by_hand = True
        """Whether the loop has done without `run.step`, which clears the gradients before each use."""
        self._held_back: dict[str, Any] = {}

    def drop(self, name: str) -> None:
        """Leaves an object to the graph, before that has begun."""
        handler = self.handlers.pop(name)
        self.modules, self.opaque = ([one for one in own if one is not handler] for own in (self.modules, self.opaque))  # type: ignore[assignment]
        self._layers.clear()
        self._note_structure()

    def _note_structure(self) -> None:
        self.structure, self._layouts = Structure(self.modules, self.optimizers), Layouts(self.modules)

    def _adapt(self, name: str, target: Any) -> StateHandler:
        if isinstance(target, StateHandler):
            return target
        for kind, handler in _SIMPLE:
            if isinstance(target, kind):
                return handler(name, target)
        if isinstance(target, Optimizer):
            named = set(map(id, self.parameters().values()))
            all_named = named.issuperset(map(id, parameters_in(target)))
            return OptimizerHandler(name, target, self.parameters, {} if all_named else nearby.parameter_names())
        if is_scheduler(target):
            driven = getattr(inner_scheduler(target), "optimizer", None)
            families = ((one, wrapped_optimizers.family(one.target).values()) for one in self.optimizers)
            return SchedulerHandler(name, target, next((one for one, all_ in families if driven in all_), None))
        if is_accelerator(target):
            return AcceleratorHandler(name, target)
        if type(target) in (tuple, list) and len(target) == 2 and all(map(_is_function, target)):
            return StateHandler(name, Functions(*target))
        if callable(getattr(target, "state_dict", None)) and callable(getattr(target, "load_state_dict", None)):
            return StateHandler(name, target)
        raise UsageError(
            f"{name} is a {type(target).__name__}, which cannot be tracked: it has no state_dict and load_state_dict. "
            f"Keep plain values in a State, as in state = onward.State({name}=...), and track that. For any other "
            f"object, track two functions, as in dict({name}=(get_state, set_state)): the first returns its state as "
            "plain data, and the second puts that back."
        )

    def _named(self) -> dict[str, Any]:
        reader, named, roots, owned = self.graph.reader, dict[str, Any](), dict[str, Any](), set[int]()
        for role, parts in chain.from_iterable(map(parts_of, self.handlers.values())):
            if role is Role.CODE:
                parts = [part for part in parts if not reader.is_handle(part[1])]
            named.update(parts)
            objects = [one for _, one in parts]
            if role is Role.APART:
                reader.pass_over(*objects)
                continue
            if role is not Role.CODE:
                owned.update(map(id, objects))
            if role is not Role.PASSING:
                roots.update(parts)
            # A layer that has been replaced must be read as the census read it. A weak reference to a tensor would
            # upset swap_tensors.
            if role is Role.OWNED:
                layers = (one for one in objects if isinstance(one, nn.Module))
                self._layers.update({id(one): one for one in layers if id(one) not in self._layers})
        reader.owned, self._roots = owned.union(self._layers), roots
        return named

    @property
    def came_trained(self) -> bool:
        """Whether the script has handed over an optimizer or a schedule that had made steps."""
        return any(one.came_trained for one in self.handlers.values() if isinstance(one, EditableHandler))

    def hold_edits(self, stored: Mapping[str, Any], *, for_good: bool = False) -> None:
        """Keeps the script's edits of optimizers and schedules out of what is restored, until `release_edits`."""
        for name, handler in self.handlers.items():
            notes = stored["notes"].get(name, {})
            if isinstance(handler, EditableHandler) and notes.get("kind") == handler.kind:
                if not for_good:
                    self._held_back.setdefault(name, handler.declared)
                handler.declared = handler.declared_in(notes)

    def release_edits(self, *, apply: bool = True) -> list[Edit]:
        edits: list[Edit] = []
        held, self._held_back = self._held_back, {}
        handlers: dict[str, Any] = {name: self.handlers[name] for name in held}
        marks = {name: handler.mark() for name, handler in handlers.items() if apply}
        for name, handler in handlers.items():
            handler.declared = handler.declared | held[name] if isinstance(held[name], dict) else held[name]
            if apply:
                handler.return_to(marks[name], edits)
        return edits

    def declare_as(self, earlier: Tracked) -> None:
        """Takes the objects to have been set up as `earlier` saw them, before a framework loaded its own checkpoint."""
        for name in self.handlers.keys() & earlier.handlers.keys():
            self.handlers[name].declare_as(earlier.handlers[name])

    def layers(self) -> dict[str, nn.Module]:
        """Returns the modules' layers by their full names, without the wrappers."""
        return {name: layer for one in self.modules for name, layer in one.layers().named}

    def parameters(self) -> dict[str, torch.Tensor]:
        named: dict[str, torch.Tensor] = {}
        for module in self.modules:
            named |= {f"{module.name}.{key}": parameter for key, parameter in module.parameters().items()}
        return named | {name: one.target for name, one in self.handlers.items() if isinstance(one, TensorHandler)}

    def capture(self) -> dict[str, Any]:
        return {
            "tracked": {name: handler.state() for name, handler in self.handlers.items()},
            "notes": {name: {"kind": handler.kind, **handler.notes()} for name, handler in self.handlers.items()},
            "gradients": {
                name: one.grad for name, one in self._unheld().items() if self.by_hand and one.grad is not None
            },
            "pretrained": {one.name: found for one in self.modules if (found := pretrained.describe(one.target))},
            **self._changed_layers(),
            "layouts": self._layouts.changes(),
            "excused": self.excused,
            "random": rng.capture(),
        }

    def untrained(self) -> list[torch.Tensor]:
        """Returns the modules' parameters that get no gradient, and their large buffers, such as packed weights."""
        weights = ((one, learnt) for module in self.modules for _, one, learnt in module.weights() if not is_lazy(one))
        return [one for one, learnt in weights if not one.requires_grad and (learnt or one.numel() >= _LARGE_BUFFER)]

    def _held(self) -> list[torch.Tensor]:
        return parameters_in(*(one.target for one in self.optimizers))

    def _unheld(self) -> dict[str, torch.Tensor]:
        """Returns the parameters that no tracked optimizer has, whose gradients add up and may be used later."""
        held = set(map(id, self._held()))
        return {name: one for name, one in self.parameters().items() if id(one) not in held and not is_lazy(one)}

    def strays(self) -> list[str]:
        """Returns optimizers that train parameters which no tracked object holds."""
        if not any(optimizer.loose for optimizer in self.optimizers):
            return []
        states = [handler.state() for handler in self.handlers.values() if handler.kind in ("object", "state")]
        held = {address(leaf) for _, leaf in pytree.leaves(states) if isinstance(leaf, torch.Tensor)}
        return [one.name for one in self.optimizers if any(address(p) not in held for p in one.loose.values())]

    def trained_bytes(self) -> int:
        """Returns the size of this rank's part of the parameters that the optimizers train."""
        trained = (one for one in self._held() if one.requires_grad and not is_lazy(one))
        return sum(part.numel() * part.element_size() for one in trained for part in pytree.plain_tensors(one))

    def expected_optimizer_bytes(self) -> int:
        """Returns a guess at the state that optimizers make at their first step."""
        total = 0
        for optimizer in (handler.target for handler in self.optimizers if not handler.target.state):
            for group in optimizer.param_groups:
                copies = bool(group.get("momentum")) if isinstance(optimizer, torch.optim.SGD) else 2
                total += copies * sum(p.nbytes for p in group["params"] if p.requires_grad and not is_lazy(p))
        return total

    def differences(self, stored: Mapping[str, Any]) -> list[str]:
        found = [f"{name}: stored, but not tracked now" for name in stored["tracked"] if name not in self.handlers]
        for name, handler in self.handlers.items():
            notes = stored["notes"].get(name)
            if notes is None:
                found.append(f"{name}: tracked now, but not stored")
            elif notes["kind"] != handler.kind:
                found.append(f"{name}: stored a {notes['kind']}, now a {handler.kind}")
            else:
                found += handler.differences(stored["tracked"][name], notes)
        return found

    def restore(self, stored: Mapping[str, Any], *, entering: bool = False) -> list[Edit]:
        """Loads the state dicts. Unless the script is only `entering` the run, `restore_graph` must follow."""
        edits: list[Edit] = []
        reshaped, layouts = self._reshaped(stored), None if entering else stored.get("layouts")
        if layouts is not None:
            self._layouts.restore(layouts)
        facts = {"reshaped": reshaped, "restructured": bool(stored.get("structure"))}
        for name, handler in self.handlers.items():
            notes = stored["notes"].get(name, {})
            if notes.get("kind") == handler.kind and (entering or handler not in self.opaque):
                handler.restore(stored["tracked"][name], notes | facts, edits, entering=entering)
        if layouts:
            self._layouts.restore(layouts)  # loading may have made a buffer
        for name, parameter in self._unheld().items():
            restore_gradient(parameter, None if name in reshaped else stored.get("gradients", {}).get(name))
        torch.clear_autocast_cache()  # it holds casts of the weights that were just replaced
        self.excused = self.excused | stored["excused"]
        if not entering:
            rng.restore(stored["random"])
        return edits

    def drop_later_buffers(self, stored: Mapping[str, Any]) -> None:
        """Removes the buffers that training has registered since a checkpoint, for a rollback to it."""
        for module in self.modules:
            if (notes := stored["notes"].get(module.name, {})).get("kind") == module.kind:
                module.drop_later_buffers(stored["tracked"][module.name], notes)

    def restore_graph(self, stored: Mapping[str, Any], *, arriving: bool = True) -> Restored:
        found = self.graph.restore(stored.get("graph", {}), arriving=arriving)
        for handler in self.opaque:
            if (notes := stored["notes"].get(handler.name, {})).get("kind") == handler.kind:
                with rng.Preserved():
                    handler.restore(stored["tracked"][handler.name], notes, [], entering=not arriving)
        return found

    def not_arrived(self, stored: Mapping[str, Any]) -> list[str]:
        """Reads the weights and the optimizers' state again after a restore, and names what is not as it was stored."""
        found = [one for notes in stored["notes"].values() for one in notes.get("lost", ())]
        for name, handler in self.handlers.items():
            notes = stored["notes"].get(name, {})
            if notes.get("kind") != handler.kind or handler.kind not in ("module", "tensor", "optimizer"):
                continue
            then, now = stored["tracked"][name], handler.state()
            if isinstance(handler, OptimizerHandler):
                found += [f"the parameter groups of {name}"] if handler.lacks_groups_of(notes) else []
                if not handler.has_layout_of(notes):
                    continue
                then, now = then["state"], now["state"]
            before = dict(pytree.leaves(then))
            found += [name + place for place, one in pytree.leaves(now) if _differs(one, before.get(place))]
        return found

    def _reshaped(self, stored: Mapping[str, Any]) -> set[str]:
        """Returns parameters whose stored optimizer state is of no use, once the user has accepted a changed model."""
        before = dict(stored["tracked"])
        for module in self.modules:
            if stored["notes"].get(module.name, {}).get("kind") == module.kind:
                before |= {f"{module.name}.{key}": value for key, value in stored["tracked"][module.name].items()}
        return {name for name, now in self.parameters().items() if not is_lazy(now) and misfit(before.get(name), now)}

    def observe(self, *, outside_loops: bool = False) -> None:
        for optimizer in self.optimizers:
            optimizer.observe(outside_loops=outside_loops)

    def _mark(self, handlers: Iterable[StateHandler]) -> dict[str, Any]:
        marks = {handler.name: (handler.kind, handler.mark()) for handler in handlers}
        return {"random": rng.capture(), "marks": marks}

    def mark(self) -> dict[str, Any]:
        """Returns all but the weights: what code between two iterators saw, so that it can see it again."""
        return self._mark(self.handlers.values()) | self._changed_layers()

    def _changed_layers(self) -> dict[str, Any]:
        replaced = self.structure.replaced()
        return {"structure": self.structure.changed()} | ({"replaced": replaced} if replaced else {})

    def mark_step(self) -> dict[str, Any]:
        """Copies the `State`s and generators, which a forward pass may change."""
        return self._mark(self._undoable) if self._undoable else {"random": rng.capture(), "marks": {}}

    def return_to(self, mark: Mapping[str, Any]) -> None:
        for name, handler in self.handlers.items():
            kind, held = mark["marks"].get(name, (None, None))
            if kind == handler.kind and held is not None:
                handler.return_to(held, [])
        rng.restore(mark["random"])

    def weights(self) -> list[tuple[str, torch.Tensor, bool]]:
        return [weight for handler in self.handlers.values() for weight in handler.weights()]

    def flaws(self, copies: CheckedCopies | None = None) -> dict[str, str]:
        """Returns the weights, buffers and optimizer state that are not finite, by name."""
        self.excuse_new_buffers()
        found = flaws_among(((name, tensor) for name, tensor, _ in self.weights()), copies)
        return {name: flaw for name, flaw in found.items() if self.excused.get(name) not in (flaw, "NaN")}

    def excuse_new_buffers(self) -> None:
        """Allows a buffer that the loop has added to begin as infinite, as an observer's minimum does."""
        buffers = ((name, one) for module in self.modules for name, one, learnt in module.weights() if not learnt)
        new = [(name, one) for name, one in buffers if name not in self._known_weights]
        self._known_weights.update(name for name, _ in new)
        self.excused |= {name: flaw for name, flaw in flaws_among(new).items() if flaw != "NaN"}

    def excuse_present_flaws(self) -> None:
        learnt = {name for name, _, is_learnt in self.weights() if is_learnt}
        self.excused |= {name: flaw for name, flaw in self.flaws().items() if flaw != "NaN" or name not in learnt}

    def close(self) -> None:
        self.release_edits(apply=False)
        for handler in self.handlers.values():
            handler.close()


def _differs(live: Any, stored: Any) -> bool:
    if not all(type(one) is torch.Tensor and one.layout == torch.strided for one in (live, stored)):
        return False
    return not misfit(stored, live) and not pytree.same(live.detach(), stored.detach().to(live.device))
