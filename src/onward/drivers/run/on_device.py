"""What `run.step` returns for a model on a device, which it waits for only if the script would."""

from __future__ import annotations

import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from onward.guard.late import Readback
from onward.guard.step import Step


class StepOnDevice(SimpleNamespace):
    """Reads as a `Step` does. Its numbers come from the device when they are first needed.

    A checkpoint can store it, since by then they have come.
    """

    def __init__(self, step: Step, late: Readback | None) -> None:
        self._step, self._late, self.was_read = step, late, False
        if late is not None:
            late.on_read = self._take

    def _take(self, values: list[float]) -> None:
        applied = all(map(math.isfinite, values))  # or else the run is about to go back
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


class Readers:
    """Learns which calls of `run.step` the script reads in every step. To wait inside those costs nothing."""

    def __init__(self) -> None:
        self._latest: dict[int, tuple[bool, StepOnDevice]] = {}
        """For each call its last result, and whether the one before had been read by then."""

    def will_read(self, call: int) -> bool:
        return call in self._latest and self._latest[call][0] and self._latest[call][1].was_read

    def result(self, call: int, step: Step, late: Readback | None) -> Any:
        was_read = call in self._latest and self._latest[call][1].was_read
        self._latest[call] = was_read, (result := StepOnDevice(step, late))
        return result
