"""The trainer's output: passed on as it comes, and kept as plain text of bounded size."""

from __future__ import annotations

import fcntl
import os
import re
import select
import termios
import threading
from contextlib import suppress
from pathlib import Path

from onward.utils import log as messages
from onward.utils import urls
from onward.utils.origins import is_runtime

LOG_BYTES = 8 << 20
_TAIL_BYTES = 1 << 20
_FRAME = '  File "'
_ESCAPE = re.compile(rb"\x1b\[[0-?]*[ -/]*[@-~]")
_CONTROL = re.compile(rb"(\r?\n|\r|%s)" % _ESCAPE.pattern)
_UNFINISHED = re.compile(rb"(\r|\x1b(\[[0-?]{0,32})?)\Z")


def shortened(stacks: str) -> str:
    """Leaves out the list of extension modules, and Onward's own frames unless a thread stands in one."""
    lines = re.sub(r"\s*Extension modules: .*", "", stacks).splitlines()
    kept = (
        line
        for above, line in zip(["", *lines], lines, strict=False)
        if not (above.startswith(_FRAME) and is_runtime(line.removeprefix(_FRAME)))
    )
    return "\n".join(kept)


class Screen:
    """Keeps what a terminal would leave on show, so that a progress bar's frames do not fill the log."""

    def __init__(self) -> None:
        self._above: list[bytes] = []
        self._line = self._unparsed = b""
        self._returned = False

    def feed(self, data: bytes) -> bytes:
        data = self._unparsed + data
        cut = match.start() if (match := _UNFINISHED.search(data, max(0, len(data) - 40))) else len(data)
        data, self._unparsed = data[:cut], data[cut:]
        for token in filter(None, _CONTROL.split(data)):
            if token.endswith(b"\n"):
                self._above.append(self._line + b"\n")
                self._line = b""
            elif token == b"\r":
                self._returned = True
            elif token in (b"\x1b[A", b"\x1b[1A"):
                self._line = self._above.pop()[:-1] if self._above else b""
            elif token == b"\x1b[2K":
                self._line = b""
            elif not token.startswith(b"\x1b["):
                self._line, self._returned = (b"" if self._returned else self._line) + token, False
        if len(self._line) > _TAIL_BYTES:
            return self.rest()
        held = 1 if self._line or self._returned else 0  # a bar of two lines may yet go back up
        settled, self._above = self._above[: max(0, len(self._above) - held)], self._above[-1:] if held else []
        return b"".join(settled)

    def rest(self) -> bytes:
        text = b"".join(self._above) + (self._line + b"\n" if self._line else b"")
        self._above, self._line = [], b""
        return text


class Log:
    """Two files of at most LOG_BYTES each. What a full disk refuses is dropped."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._lock = threading.Lock()
        self._waiting = bytearray()
        self.tail = bytearray()

    def keep_at(self, path: Path) -> None:
        with self._lock:
            if self._path is not None and self._path != path:
                with suppress(OSError):
                    self._waiting[:0] = self._path.read_bytes()[-_TAIL_BYTES:]
            self._path = path
        self.write(b"")

    def write(self, text: bytes) -> None:
        if b":/" in text:
            text = urls.redact(text.decode("latin-1")).encode("latin-1")
        with self._lock:
            for kept in (self.tail, self._waiting):
                kept += text
                del kept[:-_TAIL_BYTES]
            if self._path is None or not self._waiting:
                return
            with suppress(OSError):
                if self._path.exists() and self._path.stat().st_size + len(self._waiting) > LOG_BYTES:
                    self._path.replace(self._path.with_name(self._path.name + ".1"))
                with open(self._path, "ab", buffering=0) as file:
                    del self._waiting[: file.write(self._waiting)]


class Relay:
    """Stands in for one of our own descriptors: a pseudo-terminal if that is a terminal, else a pipe."""

    def __init__(self, destination: int, log: Log, *, has_messages: bool = True) -> None:
        self._destination, self._log, self._has_messages = destination, log, has_messages
        self._is_terminal = os.isatty(destination)
        self._source, self.child_end = os.openpty() if self._is_terminal else os.pipe()
        if self._is_terminal:
            modes = termios.tcgetattr(self.child_end)
            modes[1] &= ~termios.OPOST  # the real terminal turns \n into \r\n
            termios.tcsetattr(self.child_end, termios.TCSANOW, modes)
            self.copy_size()
        self.byte_count = 0
        self.blocked = False
        """Whether the destination is holding the output up, as after Ctrl-S."""
        self._thread = threading.Thread(target=self._pump, daemon=True)

    def copy_size(self) -> None:
        if self._is_terminal:
            with suppress(OSError):
                fcntl.ioctl(
                    self._source, termios.TIOCSWINSZ, fcntl.ioctl(self._destination, termios.TIOCGWINSZ, bytes(8))
                )

    def start(self) -> None:
        os.close(self.child_end)
        self._thread.start()

    def _pump(self) -> None:
        screen = Screen()
        with suppress(OSError):  # a pseudo-terminal ends with EIO
            while data := os.read(self._source, 1 << 16):
                self.byte_count += len(data)
                self._log.write(screen.feed(data))
                self._pass_on(data)
                if self._has_messages and (text := _ESCAPE.sub(b"", data[-200:])):
                    messages.line_is_open = not text.endswith(b"\n")
        self._log.write(screen.rest())
        os.close(self._source)

    def _pass_on(self, data: bytes) -> None:
        self.blocked = True
        with suppress(OSError):  # a closed terminal or a full disk
            while data:
                try:
                    data = data[os.write(self._destination, data) :]
                except BlockingIOError:
                    select.select([], [self._destination], [])
        self.blocked = False

    def finish(self) -> None:
        self._thread.join(2)
        while self._thread.is_alive() and self.blocked:  # a pager is still reading
            self._thread.join(2)


def relays(log: Log) -> list[Relay]:
    """Returns relays for stdout and stderr. If those are one file they share one, which keeps their lines in order."""
    with suppress(OSError):
        if os.path.sameopenfile(1, 2):
            return [Relay(1, log)]
    return [Relay(1, log, has_messages=False), Relay(2, log)]
