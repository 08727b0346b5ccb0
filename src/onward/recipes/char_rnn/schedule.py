"""torch-rnn's learning-rate schedule, as a function of the iteration (from 1)."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    learning_rate: float
    factor: float
    every: int
    batches: int
    """In an epoch."""
    first: int = 0
    """Iterations that an earlier run made."""

    def _decays(self, iteration: int) -> int:
        """One comes before the last batch of epoch e whenever e + 1 is a multiple of `every`."""
        return (iteration // self.batches + 1) // self.every

    def period(self, iteration: int) -> int:
        return self._decays(iteration) - self._decays(self.first)

    def rate(self, iteration: int) -> float:
        return self.learning_rate * self.factor ** self.period(iteration)


def adam_epsilon(updates: int) -> float:
    """Torch7 adds epsilon before the bias correction and PyTorch after it. This one makes them agree."""
    return 1e-8 / math.sqrt(1 - 0.999**updates)
