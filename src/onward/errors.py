"""The ways in which Onward ends a program, and their exit codes."""

from __future__ import annotations

import os
import re
import signal
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
"""The signals at which a run saves and stops."""
RESTART = signal.SIGVTALRM
"""A supervisor's request to save and exit, after which the supervisors of all machines start their ranks again."""
LOST_CONTACT = re.compile(
    r"Connection (closed|reset) by peer|Read error|Broken pipe|connectFullMesh|Dist(Backend|Network|Store)Error"
)
"""How torch's errors say that another rank is gone."""
STARTED = [time.time_ns()]
"""Holds when this process imported Onward, or was forked."""
os.register_at_fork(after_in_child=lambda: STARTED.__setitem__(0, time.time_ns()))


class Explained(Exception):
    """An error whose message says it all. Uncaught, it is printed without a traceback."""

    exit_code = 1


class Halt(Explained):
    """Going on would be wrong. The run keeps its state, and the message gives the cause and what to do.

    If it leaves a `Run` and is not caught, the program prints the message and exits with code 3.
    """

    exit_code = 3


class UsageError(Explained, ValueError):
    """An argument or an input file cannot be used. The message names it and the fix.

    If it leaves one of Onward's functions and is not caught, the program prints the message and exits with code 2.
    """

    exit_code = 2


class Stopped(SystemExit):
    """A signal asked the run to stop. The exit code is 128+N only if the state was saved."""

    def __init__(self, signal_number: int, *, saved: bool = True) -> None:
        super().__init__(128 + signal_number if saved else 1)
        self.signal_number = signal_number
        self.saved = saved


class Interrupted(Stopped, KeyboardInterrupt):
    """Ctrl-C in a notebook or an interactive session, where `except KeyboardInterrupt` must catch it."""


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel.kernelapp" in sys.modules


def as_interrupt(error: BaseException | None) -> None:
    """Raises a plain `KeyboardInterrupt` for Ctrl-C in a notebook, which takes a `SystemExit` for a mistake."""
    if isinstance(error, Stopped) and error.signal_number == signal.SIGINT and is_interactive():
        raise KeyboardInterrupt from None


class _PlainExit:
    """An exception hook that is in place only while an error that has left Onward is alive."""

    def __init__(self) -> None:
        self._previous, self._errors = sys.excepthook, 0

    def hold(self, error: BaseException) -> None:
        sys.excepthook, self._errors = self, self._errors + 1
        weakref.finalize(error, self._release)

    def _release(self) -> None:
        self._errors -= 1
        if not self._errors and sys.excepthook is self:
            sys.excepthook = self._previous

    def __call__(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not isinstance(error, Explained) or hasattr(sys, "ps1") or sys.flags.inspect:
            self._previous(kind, error, trace)
            return
        try:
            text = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(error))
            print("onward:", re.sub(r"\n(?=\S)", "\n  ", text), file=sys.stderr, flush=True)
        finally:
            raise SystemExit(error.exit_code)


def exit_plainly(error: BaseException | None) -> None:
    """Sees that an `Explained` error, if nobody catches it, ends the program with its message and its exit code."""
    if isinstance(error, Explained):
        (sys.excepthook if isinstance(sys.excepthook, _PlainExit) else _PlainExit()).hold(error)


@contextmanager
def entry_point() -> Iterator[None]:
    """Decorates a public function, so that its errors go through `exit_plainly`."""
    try:
        yield
    except Explained as error:
        exit_plainly(error)
        raise
    except Stopped as error:
        as_interrupt(error)
        raise


def one_line(error: BaseException) -> str:
    """Words an exception so that it fits into a message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
