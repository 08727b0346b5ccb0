"""A place in the user's loop."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple


class Position(NamedTuple):
    """Each counts from 0, so in the loop's body it is also the number done before."""

    step: int
    epoch: int
    batch: int


@dataclass
class Cursor:
    step: int = 0
    epoch: int = 0
    batch: int = 0
    loop: int = 0
    """Which of the script's outermost loops, in the order in which it enters them."""
    kind: str = ""
    """One of "epochs", "steps" and "batches"."""
    part: int | None = None
    """Which of the epoch's calls of `run.batches`. None between two epochs."""
    bookmark: dict[str, Any] | None = None
    left_at: int | None = None
    """If the loop is over though its count was not reached, that count."""

    @property
    def position(self) -> Position:
        return Position(self.step, self.epoch, self.batch)

    def next_epoch(self) -> None:
        self.epoch += 1
        self.batch, self.part, self.bookmark = 0, None, None
