"""What every handler does, and the handlers for simple objects."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from onward.state import rng, sharding
from onward.state.edits import Edit, carry
from onward.state.serialization import revive
from onward.state.third_party import Packer, has_code
from onward.utils import pytree, units

# A notebook enters a second Run with the same objects. What the first one's training changed is not an edit.
_LEFT_BY_EARLIER_RUN: weakref.WeakKeyDictionary[Any, tuple[Any, Any]] = weakref.WeakKeyDictionary()


class StateHandler:
    """Any object with `state_dict` and `load_state_dict`."""

    kind = "object"

    def __init__(self, name: str, target: Any) -> None:
        self.name = name
        self.target = target

    def state(self) -> Any:
        """Returns what `onward.load` gives for the object. It may refer to live tensors."""
        return Packer(type(self.target)).pack(self.target.state_dict())

    def notes(self) -> dict[str, Any]:
        """Returns what else an exact resume needs."""
        return {}

    def differences(self, state: Any, notes: dict[str, Any]) -> list[str]:
        """Returns why the stored state does not fit."""
        return []

    def restore(self, state: Any, notes: dict[str, Any], edits: list[Edit], *, entering: bool) -> None:
        """Loads the state, and appends to `edits`. On `entering` the run, the code up to its place has yet to run."""
        live = self.target.state_dict() if has_code(state) else None
        self.target.load_state_dict(Packer(type(self.target)).unpack(revive(state), live))

    def declare_as(self, earlier: Any) -> None:
        """Takes the object to have been set up as an `earlier` handler saw it."""

    def mark(self) -> Any:
        """Returns the small part of the state that the code at an epoch's head must see again.

        None if there is none.
        """
        return None

    def return_to(self, mark: Any, edits: list[Edit]) -> None:
        self.restore(mark, {}, edits, entering=False)

    def weights(self) -> Iterator[tuple[str, torch.Tensor, bool]]:
        """Yields the tensors that must stay finite, each with whether it is learnt and so may not begin as NaN."""
        return iter(())

    def close(self) -> None:
        pass


class Functions(NamedTuple):
    """The user's own two functions, for an object that has no `state_dict`."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], Any]


class AcceleratorHandler(StateHandler):
    """Accelerate's `Accelerator`, which counts the batches of an accumulation and may hold a `GradScaler`."""

    def state(self) -> Any:
        scaler = self.target.scaler
        return {"step": self.target.step, "sync": self.target.sync_gradients, "scaler": scaler and scaler.state_dict()}

    def restore(self, state: Any, notes: dict[str, Any], edits: list[Edit], *, entering: bool) -> None:
        self.target.step, self.target.sync_gradients = state["step"], state["sync"]
        if state["scaler"] and self.target.scaler is not None:
            self.target.scaler.load_state_dict(revive(state["scaler"]))


class EditableHandler(StateHandler):
    """An object with settings that the script declares and that training also changes."""

    declared: Any
    came_trained = False
    """Whether the script has handed it over with the state of some steps, which no run in this process has made."""

    def settings(self) -> Any:
        raise NotImplementedError

    def has_stepped(self) -> bool:
        return False

    def carry(self, before: Any, now: Any, stored: Any) -> Any:
        return carry(before, now, stored, [])

    def declare_as(self, earlier: Any) -> None:
        self.declared, self.came_trained = earlier.declared, earlier.came_trained

    def declared_in(self, notes: dict[str, Any]) -> Any:
        """Returns what the script declared when a checkpoint with these notes was taken."""
        return self.declared

    def declare(self) -> None:
        self.declared = self.settings()
        if self.target in _LEFT_BY_EARLIER_RUN:
            declared, left = _LEFT_BY_EARLIER_RUN[self.target]
            self.declared = self.carry(left, self.declared, declared)
        else:
            self.came_trained = self.has_stepped()

    def close(self) -> None:
        _LEFT_BY_EARLIER_RUN[self.target] = self.declared, self.settings()


class StateBagHandler(StateHandler):
    """Handles an `onward.State`."""

    kind = "state"

    def __init__(self, name: str, target: Any) -> None:
        super().__init__(name, target)
        self._declared = pytree.clone(target.state_dict())

    def state(self) -> Any:
        return self.target.state_dict()

    def notes(self) -> dict[str, Any]:
        return {"declared": list(self._declared)}

    def restore(self, state: Any, notes: dict[str, Any], edits: list[Edit], *, entering: bool) -> None:
        live, values = self.target.state_dict(), revive(state)
        for key, value in self._declared.items():
            if key not in values and key not in notes.get("declared", ()):  # added to the script since
                values[key] = pytree.clone(value)
        for key, held in live.items():
            # An optimizer may hold this very tensor.
            learnt = isinstance(held, torch.Tensor) and held.requires_grad and held.is_leaf
            if learnt and getattr(values.get(key), "shape", None) == held.shape:
                held.detach().copy_(values[key].detach())
                values[key] = held
        self.target.load_state_dict(values)

    def mark(self) -> Any:
        return pytree.clone(self.state())


class GeneratorHandler(StateHandler):
    """Handles a random generator of Python, NumPy or torch."""

    kind = "generator"

    def state(self) -> Any:
        return rng.state_of(self.target)

    def restore(self, state: Any, notes: dict[str, Any], edits: list[Edit], *, entering: bool) -> None:
        if isinstance(state, torch.Tensor) and state.shape != self.state().shape:
            return  # it was another kind of device's, and a change of device is reported by itself
        rng.set_state_of(self.target, revive(state))

    def mark(self) -> Any:
        return self.state()


class ScalerHandler(StateHandler):
    """Handles a `GradScaler`."""

    kind = "scaler"

    def restore(self, state: Any, notes: dict[str, Any], edits: list[Edit], *, entering: bool) -> None:
        if state:  # a disabled scaler's state is empty, which an enabled one refuses
            super().restore(state, notes, edits, entering=entering)


class TensorHandler(StateHandler):
    """Handles a bare tensor."""

    kind = "tensor"

    def state(self) -> Any:
        return self.target.detach()

    def differences(self, state: Any, notes: dict[str, Any]) -> list[str]:
        return [f"{self.name}: {problem}"] if (problem := misfit(state, self.target)) else []

    def restore(self, state: Any, notes: dict[str, Any], edits: list[Edit], *, entering: bool) -> None:
        if state.shape == self.target.shape:
            with torch.no_grad():
                self.target.copy_(sharding.laid_out_like(state, self.target))

    def weights(self) -> Iterator[tuple[str, torch.Tensor, bool]]:
        if self.target.requires_grad:
            yield self.name, self.target, True


def restore_gradient(parameter: torch.Tensor, stored: Any) -> None:
    gradient = sharding.laid_out_like(stored, parameter)
    if not copy_into(parameter.grad, gradient):
        parameter.grad = None if gradient is None else gradient.to(parameter.device, copy=True)


def copy_into(live: Any, value: Any) -> bool:
    """Copies a tensor's values if `live` can take them, since a captured CUDA graph goes on using its memory."""
    both = isinstance(live, torch.Tensor) and isinstance(value, torch.Tensor)
    if not both or any(one.layout != torch.strided or pytree.is_wrapper(one) for one in (live, value)):
        return False
    if (live.shape, live.stride(), live.dtype) != (value.shape, value.stride(), value.dtype) or live.requires_grad:
        return False
    live.copy_(value.detach())
    return True


def misfit(stored: Any, live: Any) -> str:
    if not isinstance(stored, torch.Tensor | sharding.Sharded) or not isinstance(live, torch.Tensor):
        return ""
    if stored.shape != live.shape:
        return f"stored {units.shape(stored.shape)}, now {units.shape(live.shape)}"
    return f"stored as {stored.dtype}, now {live.dtype}".replace("torch.", "") if stored.dtype != live.dtype else ""
