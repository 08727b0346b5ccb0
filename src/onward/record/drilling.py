"""What a drill asks of a trainer, and the trace that the trainer leaves for it."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

PLAN = "ONWARD_DRILL"
"""Names the plan's file."""
NEVER = 1 << 62


@dataclass(frozen=True)
class Blow:
    fault: str
    step: int
    saved_at: int | None = None
    """A checkpoint is made sure of at this step first."""
    rank: int = 0


@dataclass(frozen=True)
class Plan:
    steps: int
    blows: list[Blow] = field(default_factory=list)
    longest_epoch: int = NEVER
    save_every: int = NEVER
    keep: int = 4

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def in_force(cls) -> Plan | None:
        if not (path := os.environ.get(PLAN)):
            return None
        fields = json.loads(Path(path).read_bytes())
        return cls(**fields | {"blows": [Blow(**blow) for blow in fields["blows"]]})


def trace_of(folder: Path, rank: int) -> Path:
    return folder / f"trace-{rank}.jsonl"


def marker_of(folder: Path, number: int) -> Path:
    """It exists once that blow has been struck, so that a replay is left in peace."""
    return folder / f"struck-{number}"
