"""The record of what a script has written, by which its files and bytes are told from anybody else's."""

from __future__ import annotations

import enum
import json
import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onward.rundir.layout import MARK
from onward.utils import jsonl

Stamp = tuple[int, int]
"""A file's size, and the time of its last change in nanoseconds."""
NOT_KEPT: Stamp = (-1, -1)
"""No file has this stamp, so one that is noted with it is left alone."""
Span = tuple[int, int]
_MOST_SPANS = 10_000
_MOST_LINES = 20_000


class When(enum.IntEnum):
    """When a file was written, as seen from a training."""

    BEFORE = 0
    DURING = 1
    AFTER = 2


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns


def joined(spans: Iterable[Span]) -> list[Span]:
    found: list[Span] = []
    for start, end in sorted(spans):
        if found and start <= found[-1][1]:
            found[-1] = found[-1][0], max(end, found[-1][1])
        else:
            found.append((start, end))
    return found[-_MOST_SPANS:]


@dataclass
class Entry:
    """What the script has done to one file or folder."""

    made: bool = False
    """It did not exist before."""
    folder: bool = False
    log: bool = False
    """It grows by rows: it was opened for appending, or stays open."""
    when: int = When.BEFORE
    stamp: Stamp | None = None
    """How the script left it. None while it is being written from its start."""
    spans: list[Span] = field(default_factory=list)
    """The bytes that the script wrote."""
    base: int | None = None
    """A log's size before training first added to it."""
    saves: int = 0
    """How often it was written from its start."""
    reset: float = 0.0
    """When that last was, or when Onward last turned it back. Older spans are void."""
    time: float = 0.0

    def owns_bytes(self, start: int, end: int) -> bool:
        return start >= end or any(low <= start and end <= high for low, high in self.spans)

    def owns(self, status: os.stat_result) -> bool:
        """Tells whether the file is wholly the script's, and as the script left it."""
        if self.stamp is None:
            return self.saves > 0
        return self.stamp == stamp_of(status) and self.owns_bytes(0, status.st_size)

    def add_span(self, start: int, end: int) -> None:
        if self.spans and self.spans[-1][1] == start:
            self.spans[-1] = self.spans[-1][0], end
        else:
            self.spans.append((start, end))
            del self.spans[:-_MOST_SPANS]


def _followed_by(earlier: Entry, later: Entry) -> Entry:
    voids = later.reset > earlier.time
    bases = [one for one in (later.base, None if voids else earlier.base) if one is not None]
    return Entry(
        earlier.made or later.made, later.folder, later.log or (earlier.log and not voids), later.when or earlier.when,
        later.stamp, joined(later.spans if voids else earlier.spans + later.spans), min(bases, default=None),
        earlier.saves + later.saves, max(earlier.reset, later.reset), later.time,
    )  # fmt: skip


def _entry_of(record: jsonl.Record, before: Entry | None) -> Entry:
    numbers = {name: float(record[name]) for name in ("reset", "time")}
    spans = [(int(start), int(end)) for start, end in record["spans"]]
    entry = Entry(
        bool(record["made"]), bool(record["folder"]), bool(record["log"]), int(record["when"]),
        record["stamp"] and (int(record["stamp"][0]), int(record["stamp"][1])),
        before.spans if before and before.reset == numbers["reset"] else [],
        None if record["base"] is None else int(record["base"]), int(record["saves"]), **numbers,
    )  # fmt: skip
    entry.spans += spans
    return entry


def read(folder: Path) -> dict[str, Entry]:
    """Returns what all processes have written, by real path."""
    found: list[tuple[str, Entry]] = []
    for file in folder.glob("*.jsonl"):
        own: dict[str, Entry] = {}
        with suppress(OSError):
            for record in jsonl.read(file):
                with suppress(LookupError, TypeError, ValueError, OverflowError):
                    own[record["path"]] = _entry_of(record, own.get(record["path"] + ""))
        found += own.items()
    entries: dict[str, Entry] = {}
    root = os.path.realpath(folder)
    for name, entry in sorted(found, key=lambda one: one[1].time):
        path = os.path.normpath(os.path.join(root, name))
        entries[path] = _followed_by(entries.get(path, Entry()), entry)
    return entries


class Ledger:
    """One process's file in such a folder. It is not synced, since a lost line only makes Onward leave a file alone.

    Paths are relative to the folder, so that a project can be moved as a whole.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = Path(os.path.realpath(folder))
        self._path = self.folder / f"{secrets.token_hex(8)}.jsonl"
        self._entries: dict[str, tuple[str, Entry]] = {}
        self._lines = 0

    def note(self, path: str, entry: Entry, *, whole: bool = True) -> None:
        """Records the entry as it now is. Unless `whole`, only its last span is new."""
        if path not in self._entries or self._entries[path][1] is not entry:
            self._entries[path], whole = (os.path.relpath(path, self.folder), entry), True
        self._lines += 1
        with suppress(OSError):
            if self._lines > _MOST_LINES + 2 * len(self._entries):
                self._lines = 0
                self._rewrite()
            else:
                self._append(_line(self._entries[path][0], entry, entry.spans if whole else entry.spans[-1:]))

    def _append(self, line: bytes) -> None:
        try:
            descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        except FileNotFoundError:
            self.folder.mkdir(exist_ok=True)
            (self.folder / MARK).touch()
            return self._rewrite()
        try:
            os.write(descriptor, line)
        finally:
            os.close(descriptor)

    def _rewrite(self) -> None:
        self._entries = {path: one for path, one in self._entries.items() if os.path.lexists(path) or not one[1].stamp}
        draft = self._path.with_suffix(".partial")
        draft.write_bytes(b"".join(_line(name, entry, entry.spans) for name, entry in self._entries.values()))
        draft.replace(self._path)


def _line(name: str, entry: Entry, spans: list[Span]) -> bytes:
    record: dict[str, Any] = {"path": name, **vars(entry), "spans": spans}
    return b"\n" + json.dumps(record, separators=(",", ":")).encode()  # a line that a full disk has torn ends here
