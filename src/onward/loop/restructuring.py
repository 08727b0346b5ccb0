"""A model that the loop itself changes, by pruning, preparing for quantisation, or adding a layer or a hook.

No checkpoint can hold such a change. So the epochs that made one are noted, and a resume runs those again with no
batches before it loads the weights.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onward import units
from onward.checkpoint.tracked import Tracked
from onward.record.journal import Journal

Layers = Mapping[str, str | None]


class Restructuring:
    def __init__(self, tracked: Tracked, journal: Journal) -> None:
        self._tracked, self._journal = tracked, journal
        self._last: Layers = {}
        self.epochs: list[list[int]] = []
        """The loop and the epoch of each change that an epoch's head or tail made."""
        self.in_steps = False
        """Whether a step has made one."""

    def _moved(self) -> list[str]:
        before, self._last = self._last, self._tracked.restructured()
        return [key for key in {**before, **self._last} if before.get(key, "") != self._last.get(key, "")]

    def note_outside_loops(self) -> None:
        """The code between two loops runs again in any case."""
        self._moved()

    def note_epoch(self, loop: int, epoch: int, *, ended: bool) -> None:
        if self._moved() and [loop, epoch] not in self.epochs:
            self.epochs.append([loop, epoch])
        if ended and not self._last:
            self.epochs, self.in_steps = [], False

    def note_step(self, step: int) -> None:
        if not (moved := self._moved()):
            return
        self.in_steps = True
        if others := [key for key in moved if key in self._last and "_orig" not in str(self._last[key])]:
            message = (
                f"By step {step:,} the loop's body has changed the layers or hooks of {units.some(others, 3)}, which "
                "a resume cannot do again. Make that change at an epoch's head, or between two loops."
            )
            self._journal.once("restructured", "warning", message, step=step, untracked=others[0])

    def unlike(self, stored: Layers) -> list[str]:
        """The layers that had been changed when that was stored, and are not so now."""
        now = self._tracked.structure()
        return [key for key, layer in stored.items() if now.get(key) != layer]

    def state(self) -> dict[str, Any]:
        return {"epochs": self.epochs, "in_steps": self.in_steps}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.epochs, self.in_steps = list(map(list, state.get("epochs", ()))), state.get("in_steps", False)
        self._moved()
