"""What `run.step` returns for a model on a device, which it waits for only if the script would."""

from __future__ import annotations

import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from onward.drivers.run.executor import LossFunctionExecutor
from onward.guard.late import Readback
from onward.guard.micro_batch import Split
from onward.guard.step import Step
from onward.session.session import Session


class StepOnDevice(SimpleNamespace):
    """Reads as a `Step` does. Its numbers come from the device when they are first needed.

    A checkpoint can store it, since by then they have come.
    """

    def __init__(self, step: Step, late: Readback | None) -> None:
        self._step, self._late, self.was_read = step, late, False
        if late is not None:
            late.on_read = self._take

    def _take(self, values: list[float]) -> None:
        applied = all(map(math.isfinite, values))  # or else a scaler has skipped it, or the run will go back
        self._step, self._late = Step(values[0], self._step.aux, values[1], applied), None

    def _known(self) -> Step:
        self.was_read = True
        if self._late is not None:
            self._take(self._late.read())
        return self._step

    def __getattr__(self, name: str) -> Any:
        if name not in (*Step._fields, "_asdict", "_replace"):
            raise AttributeError(f"'Step' object has no attribute {name!r}")
        return getattr(self._step if name == "aux" else self._known(), name)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._known())

    def __len__(self) -> int:
        return len(Step._fields)

    def __getitem__(self, index: Any) -> Any:
        return self._known()[index]

    def __repr__(self) -> str:
        return repr(self._known())

    def __reduce__(self) -> tuple[Any, ...]:
        return Step, tuple(self)


class LateSteps:
    """Learns which calls of `run.step` the script reads in every step. To wait inside those costs nothing."""

    def __init__(self, session: Session[Any]) -> None:
        self._session = session
        self._latest: dict[int, tuple[bool, StepOnDevice]] = {}
        """For each call its last result, and whether the one before had been read by then."""

    def step(self, executor: LossFunctionExecutor, batch: Any, split: Split | None) -> Any:
        session, guard = self._session, self._session.guard
        was_read_before, last = self._latest.get(call := guard.calls, (False, None))
        was_read = last is not None and last.was_read
        replays = not (session.tracked.graph.unstorable or guard.loses_dropout)
        executor.waits = (was_read and was_read_before) or not (replays and executor.takes_any_gradient)
        step = session.step(executor, batch, split)
        self._latest[call] = was_read, (result := StepOnDevice(step, guard.late if step.applied else None))
        return result
