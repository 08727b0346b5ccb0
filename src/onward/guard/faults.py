"""The kinds of thing that go wrong in a step."""

from __future__ import annotations

import enum
import traceback
from dataclasses import dataclass

from onward.errors import one_line
from onward.guard.index_checks import OutOfRange
from onward.state.devices import is_out_of_memory


class FaultKind(enum.Enum):
    """How a pass can fail."""

    NON_FINITE = enum.auto()
    ERROR = enum.auto()
    MEMORY = enum.auto()
    ELSEWHERE = enum.auto()
    """Another rank failed."""


@dataclass(frozen=True)
class Fault:
    """Why a pass failed."""

    kind: FaultKind
    text: str
    """Completes "sample 12 ..."."""
    error: Exception | None = None
    in_gradient: bool = False

    @classmethod
    def of(cls, error: Exception) -> Fault:
        if is_out_of_memory(error):
            return cls(FaultKind.MEMORY, f"runs out of memory ({one_line(error)[:160]})", error)
        return cls(
            FaultKind.ERROR,
            error.predicate if isinstance(error, OutOfRange) else f"raises {one_line(error).rstrip('.')}",
            error,
        )

    def release(self) -> None:
        """Empties the failed pass's frames, which hold its activations. The traceback can still be printed."""
        errors: list[BaseException | None] = [self.error]
        for error in errors:
            if error is not None:
                traceback.clear_frames(error.__traceback__)
                errors += [one for one in (error.__cause__, error.__context__) if one not in errors]

    def resembles(self, other: Fault) -> bool:
        if isinstance(self.error, OutOfRange) or isinstance(other.error, OutOfRange):
            return isinstance(self.error, IndexError | RuntimeError) and isinstance(
                other.error, IndexError | RuntimeError
            )
        return self.kind is other.kind and type(self.error) is type(other.error)


ON_ANOTHER_RANK = Fault(FaultKind.ELSEWHERE, "fails on another rank")
