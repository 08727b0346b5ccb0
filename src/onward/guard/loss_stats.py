"""Recent losses and gradient norms. They are stored in checkpoints, so a replay judges alike."""

from __future__ import annotations

import math
import statistics
from collections import deque
from dataclasses import dataclass
from typing import Any

from onward.utils.schema import Schema, stored_as

_WINDOW = 200
_WARM_UP = 20
_SMOOTHING = 0.02
_FLAT_STEPS = 10


@dataclass
class LossStats(Schema):
    """Running statistics of one loss and its gradient norm."""

    seen: int = stored_as("seen", 0)
    mean: float = stored_as("mean", 0.0)
    deviation: float = stored_as("deviation", 0.0)
    first_level: float = stored_as("first_level", 0.0)
    reported_at: int | None = stored_as("reported_at", None)
    recent: deque[tuple[int, float, float, bool]] = stored_as("recent", ())
    """Step, loss, norm, and whether it was a spike."""

    def __post_init__(self) -> None:
        self.recent = deque(((step, loss, norm, spike) for step, loss, norm, spike in self.recent), _WINDOW)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"recent": [list(entry) for entry in self.recent]}

    def is_spike(self, loss: float, deviations: float) -> bool:
        # Late in training the loss is so near zero that any hard batch would pass the first test.
        margin = max(deviations * self.deviation, 0.5 * abs(self.mean), 0.5 * self.first_level)
        return self.seen >= _WARM_UP and loss > self.mean + margin

    def add(self, step: int, loss: float, norm: float, spike: bool) -> None:
        self.recent.append((step, loss, norm, spike))
        self.seen += 1
        if spike:  # it must not hide the next, yet a lasting change of level has to be learnt
            loss = min(loss, self.mean + 3 * self.deviation + 0.1 * abs(self.mean))
        rate = max(_SMOOTHING, 1 / self.seen)
        self.deviation += rate * (abs(loss - self.mean) - self.deviation) if self.seen > 1 else 0.0
        self.mean += rate * (loss - self.mean)
        if self.seen == _WARM_UP:
            self.first_level = abs(statistics.median(entry[1] for entry in self.recent))

    def flat_start(self) -> float | None:
        """Returns the loss, at the one moment when it becomes clear that it has been the same from the start."""
        if self.seen > _FLAT_STEPS:
            return None
        losses = {entry[1] for entry in self.recent}
        return losses.pop() if len(losses) == 1 and self.seen == (3 if losses == {0} else _FLAT_STEPS) else None

    def usual_norm(self) -> float | None:
        norms = sorted(entry[2] for entry in self.recent if not math.isnan(entry[2]))
        return norms[len(norms) // 4] if norms else None

    def sick_norm(self) -> float:
        usual = self.usual_norm()
        return min(1e10, 1e4 * usual) if usual else 1e10

    def onset(self, step: int) -> int:
        """Returns the update that began the trouble which came to a head at `step`."""
        usual = self.usual_norm() or math.inf
        first = step
        for at, _, norm, spike in reversed(self.recent):
            if not spike and not norm > 10 * usual:
                break
            first = min(first, at)
        return max(0, first - 1)

    def describe(self) -> str:
        if len(self.recent) < 2:
            return ""
        entries = list(self.recent)[-60:]
        shown = [entries[(len(entries) - 1) * n // 5] for n in range(6)] if len(entries) > 6 else entries
        rows = [("step", [f"{entry[0]:,}" for entry in shown]), ("loss", [f"{entry[1]:.4g}" for entry in shown])]
        if not math.isnan(shown[0][2]):
            rows.append(("gradient norm", [f"{entry[2]:.4g}" for entry in shown]))
        return "\n".join(f"  {title:<14}" + "".join(f"{cell:>12}" for cell in cells) for title, cells in rows)
