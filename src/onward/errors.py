"""The ways in which Onward ends a program, and their exit codes."""

from __future__ import annotations

import sys
from types import TracebackType


class Explained(Exception):
    """An error whose message says it all. Uncaught, it is printed without a traceback."""

    exit_code = 1

    def __init__(self, message: str) -> None:
        super().__init__(message)
        if not isinstance(sys.excepthook, _PlainExit):
            sys.excepthook = _PlainExit()


class Halt(Explained):
    """Going on would be wrong. The run keeps its state; the message gives the cause and what to do. Exit code 3."""

    exit_code = 3


class UsageError(Explained, ValueError):
    """An argument or an input file cannot be used. The message names it and the fix. Exit code 2."""

    exit_code = 2


class Stopped(SystemExit):
    """A signal asked the run to stop. The exit code is 128+N only if the state was saved."""

    def __init__(self, signal_number: int, *, saved: bool = True) -> None:
        super().__init__(128 + signal_number if saved else 1)
        self.signal_number = signal_number
        self.saved = saved


class _PlainExit:
    def __init__(self) -> None:
        self._previous = sys.excepthook

    def __call__(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not isinstance(error, Explained) or hasattr(sys, "ps1") or sys.flags.inspect:
            self._previous(kind, error, trace)
            return
        try:
            print(f"onward: {error}", file=sys.stderr, flush=True)
        finally:
            raise SystemExit(error.exit_code)


def one_line(error: BaseException) -> str:
    """An exception as it fits into a message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
