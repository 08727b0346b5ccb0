"""JSON Lines files that tolerate a full disk when written, and torn lines when read."""

from __future__ import annotations

import json
import math
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from onward.utils.files import is_replaced, sync_file, sync_folder

Record = dict[str, Any]

_BACKLOG = 100_000
_BLOCK = 1 << 16
LONGEST_LINE = 1 << 24
_encode = json.JSONEncoder(default=str, skipkeys=True).encode


def number(value: float) -> float | str:
    """Spells NaN and the infinities, which JSON lacks, as "nan", "inf" and "-inf"."""
    return value if math.isfinite(value) else str(value)


class AppendLog:
    """Appending never raises. What the disk refuses waits in memory, and goes out with the next record.

    A `durable` log counts a record as written only once it is synced, since NFS reports a full disk no sooner. After
    a failed sync it writes those records again, so its readers must put up with a repeated run of lines.
    """

    def __init__(self, path: Path, *, durable: bool = False, makes_folder: bool = False) -> None:
        self._path, self._makes_folder = path, makes_folder
        self._durable = durable
        self._descriptor: int | None = None
        self._backlog: deque[Record] = deque()
        self._written_of_first = 0
        self._checked_at = 0.0
        self._lock = threading.RLock()

    def append(self, *records: Record) -> None:
        with self._lock:
            self._backlog.extend(records)
            while len(self._backlog) > _BACKLOG:
                del self._backlog[1]  # the first may be half written
            self.flush()

    def prepend(self, lines: bytes) -> None:
        """Puts whole lines before those that the file has."""
        with self._lock:
            self.close()
            own = self._path.read_bytes() if self._path.exists() else b""
            draft = self._path.with_name(f".{self._path.name}.partial")
            draft.write_bytes(lines[: lines.rfind(b"\n") + 1] + own)
            draft.replace(self._path)

    def unwritten(self) -> list[Record]:
        with self._lock:
            return list(self._backlog)

    def flush(self) -> bool:
        with self._lock:
            try:
                if self._backlog:
                    self._drain()
            except OSError:
                self._close_descriptor()  # a network filesystem's handle may have gone stale
            return not self._backlog

    def sync(self) -> OSError | None:
        """Returns the error if what was written may not have reached the disk."""
        with self._lock:
            try:
                if self.flush() and self._descriptor is not None:
                    sync_file(self._descriptor)
            except OSError as error:
                self._close_descriptor()
                return error
            return None

    def close(self) -> None:
        with self._lock:
            self.sync()
            self._close_descriptor()

    def _drain(self) -> None:
        if self._descriptor is not None and (now := time.monotonic()) - self._checked_at > 1:
            self._checked_at = now
            if is_replaced(self._path, self._descriptor):
                self._close_descriptor()
                self._written_of_first = 0
        if self._durable:
            self._written_of_first = 0
        descriptor = self._descriptor = self._descriptor or self._open()
        for record in list(self._backlog):
            line = _encode(record).encode() + b"\n"
            while self._written_of_first < len(line):
                self._written_of_first += os.write(descriptor, line[self._written_of_first :])
            self._written_of_first = 0
            if not self._durable:
                self._backlog.popleft()
        if self._durable:
            sync_file(descriptor)
            self._backlog.clear()

    def _open(self) -> int:
        if self._makes_folder:
            self._path.parent.mkdir(exist_ok=True)
        descriptor = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
        try:
            length = os.fstat(descriptor).st_size
            if not length:
                sync_folder(self._path.parent)
            elif not self._written_of_first and os.pread(descriptor, 1, length - 1) != b"\n":
                os.write(descriptor, b"\n")  # ends the line that a killed writer tore
        except OSError:
            os.close(descriptor)
            raise
        return descriptor

    def _close_descriptor(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                os.close(self._descriptor)
            self._descriptor = None


def parse(line: bytes) -> Record | None:
    try:
        record = json.loads(line.strip(b"\0"))  # a power cut can leave zeros where a line was to go
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def read(path: Path, start: int = 0) -> Iterator[Record]:
    with suppress(FileNotFoundError, NotADirectoryError), open(path, "rb") as file:
        file.seek(start)
        while line := file.readline(LONGEST_LINE):
            if (record := parse(line)) is not None:
                yield record


def read_backward(path: Path) -> Iterator[tuple[int, Record]]:
    """Records from the last to the first, each with the offset at which it starts."""
    with suppress(FileNotFoundError, NotADirectoryError), open(path, "rb") as file:
        start, head = file.seek(0, os.SEEK_END), b""
        while start:
            length = min(start, max(_BLOCK, len(head)))
            start -= length
            file.seek(start)
            block = file.read(length) + head[:LONGEST_LINE]
            end = start + len(block)
            lines = block.split(b"\n")
            head = lines.pop(0) if start else b""
            for line in reversed(lines):
                if (record := parse(line)) is not None:
                    yield end - len(line), record
                end -= len(line) + 1
