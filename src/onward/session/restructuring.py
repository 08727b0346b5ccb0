"""A model that the loop itself changes, by pruning, preparing for quantisation, or adding a layer or a hook.

No checkpoint can hold such a change. So the epochs that made one are noted, and a resume runs those again with no
batches before it loads the weights.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.nn.utils import prune

from onward.rundir.journal import Journal
from onward.state.tracked import Tracked
from onward.utils import units

Layers = Mapping[str, str | None]


def _pruned_in(layer: Any) -> list[str]:
    hooks = layer._forward_pre_hooks.values()
    return [hook._tensor_name for hook in hooks if isinstance(hook, prune.BasePruningMethod)]


class Restructuring:
    """Notes which epochs and steps change the model's layers."""

    def __init__(self, tracked: Tracked, journal: Journal) -> None:
        self._tracked, self._journal = tracked, journal
        self._last: Layers = {}
        self.epochs: list[list[int]] = []
        """The loop and the epoch of each change that an epoch's head or tail made."""
        self.pruned: list[list[str]] = []
        """The layers and parameters that a step has pruned with torch.nn.utils.prune, which Onward can do itself."""

    def _moved(self) -> list[str]:
        before, self._last = self._last, self._tracked.structure.changed()
        return [key for key in {**before, **self._last} if before.get(key, "") != self._last.get(key, "")]

    def note_outside_loops(self) -> None:
        """Forgets a change made between two loops, since that code runs again in any case."""
        self._moved()

    def note_epoch(self, loop: int, epoch: int, *, ended: bool) -> None:
        if self._moved() and [loop, epoch] not in self.epochs:
            self.epochs.append([loop, epoch])
        if ended and not self._last:
            self.epochs, self.pruned = [], []

    def note_step(self, step: int) -> None:
        if not (moved := self._moved()):
            return
        layers = self._tracked.layers()
        masked = [[key, name] for key in moved if key in layers for name in _pruned_in(layers[key])]
        self.pruned = [one for one in self.pruned if one[0] not in moved] + masked
        if others := [key for key in moved if key in self._last and all(key != one[0] for one in masked)]:
            message = (
                f"By step {step:,} the loop's body has changed the layers or hooks of {units.some(others, 3)}, which "
                "a resume cannot do again. Make that change at an epoch's head, or between two loops."
            )
            self._journal.once("restructured", "warning", message, step=step, untracked=others[0])

    def is_near(self, place: str) -> bool:
        """Tells whether an attribute is on a model whose layers have been changed, as a resume will do again."""
        return bool(self.epochs or self.pruned) and any(
            key.partition(".")[0] == place.partition(".")[0] for key in self._last
        )

    def prune_again(self, state: Mapping[str, Any]) -> None:
        """Gives the layers that a step had pruned a mask, for the stored one to be loaded into."""
        layers = self._tracked.layers()
        for key, name in state.get("pruned", ()):
            if key in layers and name in layers[key]._parameters:
                prune.identity(layers[key], name)

    def unlike(self, stored: Layers) -> list[str]:
        """Returns the layers that had been changed when that was stored, and are not so now."""
        now = self._tracked.structure.now()
        return [key for key, layer in stored.items() if now.get(key) != layer]

    def state(self) -> dict[str, Any]:
        return {"epochs": self.epochs, "pruned": self.pruned}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.epochs, self.pruned = (list(map(list, state.get(key, ()))) for key in ("epochs", "pruned"))
        self._moved()
