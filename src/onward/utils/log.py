"""Onward's messages, which go through the logger "onward" and by default to stderr."""

from __future__ import annotations

import logging
import os
import re
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from onward.utils import units, urls

logger = logging.getLogger("onward")
line_is_open = False
"""Whether a child's output, which the supervisor passes on, has stopped in the middle of a line."""


def _clear_of_bars() -> AbstractContextManager[Any]:
    """On a terminal tqdm's bars make way for a message. In a log, it goes on a line of its own."""
    global line_is_open
    bars: Any = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    shown = [one for one in list(getattr(bars, "_instances", ())) if getattr(one, "fp", None) and not one.disable]
    if shown and sys.stderr.isatty():
        return bars.external_write_mode(sys.stderr, nolock=True)  # type: ignore[no-any-return]
    if shown or line_is_open:
        line_is_open = False
        _write("\n")
    return nullcontext()


def _write(text: str) -> None:
    if sys.stderr is sys.__stderr__ and sys.stderr is not None:
        # Unbuffered, since Python exits with 120 if text is stuck in the buffer.
        os.write(2, text.encode(sys.stderr.encoding, "backslashreplace"))
    else:
        sys.stderr.write(text)
        sys.stderr.flush()


def write_stderr(text: str) -> None:
    """Writes to stderr. A closed terminal or a full disk there neither ends training nor changes the exit code."""
    with suppress(OSError, ValueError, AttributeError, RuntimeError), _clear_of_bars():
        _write(text)


def _programs_own(level: int) -> list[logging.Handler]:
    """Returns the program's handlers that put a message on the terminal."""
    handlers = logger.handlers + logging.root.handlers * logger.propagate
    streams = sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__
    return [one for one in handlers if getattr(one, "stream", ()) in streams and one.level <= level]


class _Terminal(logging.Handler):
    """Shows each message, unless a handler of the program's own does."""

    def emit(self, record: logging.LogRecord) -> None:
        if not _programs_own(record.levelno):
            write_stderr(f"{'onward: ' * (record.name == logger.name)}{record.getMessage()}\n")


logger.addHandler(_Terminal())
logger.setLevel(logger.level or logging.INFO)


def say(message: str, level: int = logging.WARNING) -> None:
    """Logs one message, with its control characters spelt out."""
    formats = (str(getattr(one.formatter, "_fmt", "")) for one in _programs_own(level))
    is_unnamed = any(not re.search(r"\bname\b", one) for one in formats)
    logger.log(level, "onward: %s" if is_unnamed else "%s", units.as_message(urls.redact(message)))
