"""The recovery budgets."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Literal

from onward.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Policy:
    """How much trouble a run absorbs before it halts. Times are in seconds."""

    strict: bool = False
    """Halt at the first bad step, bad load or divergence, after finding its cause."""
    quarantine_share: float = 0.01
    """The share of a dataset that may be set aside..."""
    quarantine_min: int = 10
    """...and the number that may be, however small the dataset."""
    transients: int = 20
    """Faults that went away on a retry, within `calm_steps`."""
    skips: int = 5
    """Steps in a row that may go unapplied before the model counts as diverged."""
    rollbacks: int = 3
    """Rollbacks that may follow one another with fewer than `calm_steps` between them."""
    calm_steps: int = 1000
    """Healthy steps after which earlier trouble no longer counts."""
    spikes: Literal["report", "skip", "rollback", "ignore"] = "report"
    """What a finite loss spike leads to."""
    spike_deviations: float = 12.0
    """How many mean deviations above its running mean a loss must be to count as a spike."""
    min_scale: float = 2.0**-8
    """Gradients that overflow even at this loss scale are a fault, not a `GradScaler`'s ordinary overflow."""
    load_timeout: float | None = None
    """When a loader worker counts as hung. By default the loader's `timeout`, else learned from its pace."""
    outage_wait: float = 1800.0
    """How long to wait while no sample loads."""
    disk_wait: float = 86400.0
    """How long a finished run waits for room for its last checkpoint."""
    stop_wait: float = 20.0
    """How long a run that a signal stopped waits for room."""
    rank_wait: float = 1800.0
    """How long the ranks wait for one that is idle or does not answer. One that computes may take any time."""

    def __post_init__(self) -> None:
        if self.spikes not in ("report", "skip", "rollback", "ignore"):
            raise UsageError(f"Policy(spikes={self.spikes!r}): choose 'report', 'skip', 'rollback' or 'ignore'.")
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name == "spikes" or (field.name == "load_timeout" and value is None):
                continue
            if not isinstance(value, int | float) or not value >= 0:
                raise UsageError(f"Policy({field.name}={value!r}): give a number that is 0 or more.")

    def quarantine_budget(self, dataset_size: int) -> int:
        return max(self.quarantine_min, int(self.quarantine_share * dataset_size))
