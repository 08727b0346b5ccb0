"""What a checkpoint holds of a framework's loop, and what the framework leaves out of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from onward.checkpoint.loading import LoadedCheckpoint
from onward.context.run_context import RunContext
from onward.core.run_state import LoopPosition, TrainingState
from onward.errors import Halt, UsageError
from onward.state.attribute_scan import AttributeScan, spell
from onward.state.attributes import Attributes
from onward.state.serialization import revive
from onward.state.tracked import flaws_among
from onward.utils import digests, pytree, units


class FrameworkState(TrainingState):
    """The `TrainingState` of Lightning or the `Trainer`. The ranks must hold the same weights.

    The arguments are those of `FrameworkDriver`.
    """

    replicated, compiled = True, False

    def __init__(self, context: RunContext, capture: Callable[[RunContext], dict[str, Any]]) -> None:
        self._context, self._journal, self._capture = context, context.journal, capture
        self.framework = (context.settings.config or {})["trainer"]
        self.loaded: dict[str, Any] | None = None
        """The state to resume from, until the framework has taken it."""
        self.doubts: list[str] = []
        """Why this resume is not exact. A finished run that is only loaded stays exact, so they wait for a step."""
        self._first_step = 0
        self._watched: tuple[torch.nn.Module, Attributes, dict[str, str]] | None = None
        self._excused: dict[str, str] = {}
        self._unstored: list[str] = []
        self._rates: list[float] = []

    def check(self, stored: LoadedCheckpoint) -> bool:
        if (stored.state["config"] or {}).get("trainer") != self.framework:
            raise UsageError(
                f"{self._context.folder.path} was not written under {self.framework}. Choose another folder."
            )
        return False

    def load(self, stored: LoadedCheckpoint) -> None:
        state, world, self._first_step = stored.state, self._context.comm.world, stored.checkpoint.step
        self._unstored, self._rates = list(state.get("unstored", ())), list(state.get("rates", ()))
        if self._unstored:
            self.doubts.append(
                f"{self.framework} does not store {units.some(self._unstored, 3)}, which training had changed"
            )
        if state.get("world", world) != world:
            self.doubts.append(f"the number of ranks was {state['world']} and is now {world}")

    def restore(self, stored: LoadedCheckpoint) -> bool:
        self.loaded = revive(stored.state["tracked"])
        return False

    def capture(self, position: LoopPosition) -> dict[str, Any]:
        state, comm = self._capture(self._context), self._context.comm
        # A scheduler's best loss begins as infinite, so only the weights and the optimizers' state are checked.
        optimizers = state.get("optimizer") or state.get("trainer", {}).get("optimizer_states")
        leaves = [*state["model"].items(), *pytree.leaves(optimizers, "optimizer")]
        flaws = flaws_among((name, one) for name, one in leaves if isinstance(one, torch.Tensor))
        self._look_for_unstored(position.step)
        if bad := max(
            comm.all_gather([f"{name} is {flaw}" for name, flaw in flaws.items() if self._excused.get(name) != flaw])
        ):
            raise Halt(
                f"Halted at step {position.step:,}: {units.some(bad, 3)}, so nothing was saved. Lower the learning "
                "rate or mend the data, and run again to go on from the last checkpoint."
            )
        notes: dict[str, Any] = {name: {"kind": "object"} for name in state}
        notes["model"] = {"kind": "module", "metadata": dict(getattr(state["model"], "_metadata", {}))}
        return {"tracked": state, "notes": notes, "world": comm.world, "unstored": self._unstored, "rates": self._rates}

    def announce_doubts(self) -> None:
        """Records each reason why this resume is not exact."""
        while self.doubts:
            self._journal.inexact(self.doubts.pop(0), self._first_step)

    def declare_rates(self, declared: list[float]) -> None:
        """Takes the learning rates that the script has set, before the stored ones are loaded over them."""
        before = self._rates = self._rates or declared
        if before != declared:
            now, first = (units.some([f"{rate:g}" for rate in rates]) for rates in (declared, before))
            message = (
                f"The script's learning rate is now {now}, but {self.framework} goes on with the stored schedule, "
                f"which began at {first}. To use the new rate, choose another folder."
            )
            self._journal.record("warning", message, step=self._first_step)

    def watch(self, model: torch.nn.Module) -> None:
        """Notes how the model stands before training, to tell what becomes non-finite and what is not stored."""
        held = {id(one): one for one in [*model.parameters(), *model.buffers()]}
        self._watched = model, Attributes("model", model, lambda: AttributeScan(held)), _unsaved_buffers(model)
        flaws = flaws_among(item for item in model.state_dict().items() if isinstance(item[1], torch.Tensor))
        self._excused = {name: flaw for name, flaw in flaws.items() if flaw != "NaN"}

    def _look_for_unstored(self, step: int) -> None:
        if self._watched is None:
            return
        model, attributes, buffers = self._watched
        routes = [route for route, change in attributes.changes().items() if change[0] != "replaced"]
        # A framework keeps its own business in attributes whose names begin with an underscore.
        names = [spell("model", route) for route in routes if not any(str(key).startswith("_") for key in route)]
        names += [f"model.{name}" for name, digest in _unsaved_buffers(model).items() if digest != buffers.get(name)]
        if new := [name for name in names if name not in self._unstored]:
            self._unstored += new
            message = (
                f"Training changes {units.some(new, 3)}, which {self.framework} does not store, so a resume would "
                "start it afresh. If the weights depend on it, register it as a persistent buffer."
            )
            self._journal.record("warning", message, step=step, untracked=", ".join(new))


def _unsaved_buffers(model: torch.nn.Module) -> dict[str, str]:
    """Returns a digest of each buffer that the model's state dict leaves out."""
    saved = model.state_dict().keys()
    return {name: digests.of(one) for name, one in model.named_buffers() if name not in saved}
