"""The kinds of thing that go wrong in a step."""

from __future__ import annotations

import enum
import traceback
from dataclasses import dataclass

import torch

from onward.errors import one_line
from onward.guard.index_checks import OutOfRange

_OUT_OF_MEMORY = ("out of memory", "DefaultCPUAllocator", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED")
_RUINED_DEVICE = (
    "CUDA error",
    "HIP error",
    "device-side assert",
    "illegal memory access",
    "CUBLAS_STATUS_EXECUTION_FAILED",
    "CUDNN_STATUS_EXECUTION_FAILED",
    "CUDNN_STATUS_INTERNAL_ERROR",
    "uncorrectable ECC",
    "NCCL error",
    "NCCL communicator was aborted",
)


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


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(mark in str(error) for mark in _OUT_OF_MEMORY)


def ruins_device(error: BaseException) -> bool:
    """Tells whether the device can be neither examined nor saved from after this error."""
    if not isinstance(error, RuntimeError) or is_out_of_memory(error):
        return False
    return isinstance(error, torch.AcceleratorError) or any(mark in str(error) for mark in _RUINED_DEVICE)
