"""The session's own state, as a checkpoint holds it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from onward.checkpoint.loading import LoadedCheckpoint
from onward.utils.schema import Schema, stored_as


class Position(NamedTuple):
    """A place in a run. Each number counts from 0, so in the loop's body it is also the number done before.

    Attributes:
        step: The step, over the whole run.
        epoch: The epoch.
        batch: The step within the present call of `run.batches`.
    """

    step: int
    epoch: int
    batch: int


@dataclass(frozen=True)
class LoopPosition(Schema):
    """A place in the script's loops, exact enough to lead the script back to."""

    step: int = stored_as("step", 0)
    epoch: int = stored_as("epoch", 0)
    batch: int = stored_as("batch", 0)
    loop: int = stored_as("loop", 0)
    """Which of the script's outermost loops, in the order in which it enters them."""
    kind: str = stored_as("kind", "")
    """One of "epochs", "steps" and "batches"."""
    part: int | None = stored_as("part", None)
    """Which of the epoch's passes over a source. None between two epochs."""
    data: dict[str, Any] | None = stored_as("bookmark", None)
    """The state of that pass's `DataCursor`, once it has given a batch."""
    left_at: int | None = stored_as("left_at", None)
    """If the loop is over though its count was not reached, that count."""

    @property
    def public(self) -> Position:
        return Position(self.step, self.epoch, self.batch)

    def next_step(self, data: dict[str, Any] | None) -> LoopPosition:
        return LoopPosition(
            self.step + 1, self.epoch, self.batch + 1, self.loop, self.kind, self.part, data, self.left_at
        )

    def next_epoch(self) -> LoopPosition:
        return replace(self, epoch=self.epoch + 1, batch=0, part=None, data=None)


@dataclass(frozen=True)
class RunState(Schema):
    """The keys under "run" in a checkpoint that belong to the session."""

    position: dict[str, Any] = stored_as("cursor")
    metrics: dict[str, Any] = stored_as("metrics")
    health: dict[str, Any] = stored_as("watch", default_factory=dict)
    ddp_flags: list[bool] = stored_as("ddp", default_factory=list)
    unwritten: dict[str, list[Any]] = stored_as("unwritten", default_factory=dict)
    """The lines of each decision log that a full disk has held up, by the file's stem."""
    decisions: dict[str, int] = stored_as("decisions", default_factory=dict)
    """How many lines each decision log had, by the file's name."""

    @classmethod
    def of(cls, stored: LoadedCheckpoint) -> RunState:
        return cls.from_dict(stored.state["run"])


@dataclass(frozen=True)
class PendingRestore:
    """A checkpoint whose place the script has yet to reach."""

    stored: LoadedCheckpoint
    position: LoopPosition
    rolled_back: bool = False

    @classmethod
    def of(cls, stored: LoadedCheckpoint, *, rolled_back: bool = False) -> PendingRestore:
        return cls(stored, LoopPosition.from_dict(RunState.of(stored).position), rolled_back)
