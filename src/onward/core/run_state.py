"""A place in the user's loop."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from onward.utils.schema import Schema, stored_as


class Position(NamedTuple):
    """Each counts from 0, so in the loop's body it is also the number done before."""

    step: int
    epoch: int
    batch: int


@dataclass
class LoopPosition(Schema):
    step: int = stored_as("step", 0)
    epoch: int = stored_as("epoch", 0)
    batch: int = stored_as("batch", 0)
    loop: int = stored_as("loop", 0)
    """Which of the script's outermost loops, in the order in which it enters them."""
    kind: str = stored_as("kind", "")
    """One of "epochs", "steps" and "batches"."""
    part: int | None = stored_as("part", None)
    """Which of the epoch's calls of `run.batches`. None between two epochs."""
    bookmark: dict[str, Any] | None = stored_as("bookmark", None)
    left_at: int | None = stored_as("left_at", None)
    """If the loop is over though its count was not reached, that count."""

    @property
    def position(self) -> Position:
        return Position(self.step, self.epoch, self.batch)

    def next_epoch(self) -> None:
        self.epoch += 1
        self.batch, self.part, self.bookmark = 0, None, None
