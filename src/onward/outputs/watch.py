"""`Watch`: what this process knows of the files that its script writes."""

from __future__ import annotations

import io
import math
import os
import shutil
import stat
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from onward.channel.heartbeat import CHANNEL
from onward.errors import STARTED
from onward.outputs import diversion
from onward.outputs.reads import Reads
from onward.outputs.scope import Scope, is_model, is_private
from onward.rundir.ledger import NOT_KEPT, Entry, Ledger, When, stamp_of
from onward.rundir.set_aside import LINKED_FROM

MOST_FILES = 10_000
"""Beyond so many of the script's files, only models and logs are kept."""


class Watch:
    """Keeps the ledger. `stand_ins` tells it of each write, with the real path of the file on the disk."""

    def __init__(self) -> None:
        self.started, self.began = STARTED[0], time.time_ns()
        """When the script started, and when its writes began to be seen."""
        self.when, self.scope = When.BEFORE, Scope.now()
        self.entries: dict[str, Entry] = {}
        self.kept: set[str] = set()
        """The files and folders that belong in a checkpoint."""
        self.outside: list[str] = []
        """Models that training has saved where Onward does not look."""
        self.overflowed = self.has_trained = False
        self.reads = Reads()
        self.links: dict[str, str] = {}
        """Those that `dated_folders` has made."""
        self._moved: dict[str, str] = {}
        self.preambles: dict[str, int] = {}
        """The size of each log that was last written while the script was starting, unseen."""
        self.held: Counter[int] = Counter()
        """The inodes whose present bytes a checkpoint is waiting to store."""
        self.before_model: Callable[[], None] = lambda: None
        self.place_instead: Callable[[str], str | None] = lambda _: None
        """Returns where a model must go that is not fit to be saved at that path."""
        self.placeholders: set[str] = set()
        """The empty files that stand for those."""
        self.saved_model_at = -math.inf
        """When the script last saved what may be a checkpoint of its own, by the monotonic clock."""
        self.least_checkpoint = 0
        """Fewer bytes cannot hold the weights that are being trained."""
        self._saved_in_step, self._last_saved = 0, (0, 0)
        self.before_replacing: Callable[[str], None] = lambda _: None
        self.after_writing: Callable[[str], None] = lambda _: None
        self.before_reading: Callable[[str], None] = lambda _: None
        self.unwritten: dict[str, bytes] = {}
        """What the script has saved to each path, and a full disk has held up."""
        self.streams: weakref.WeakKeyDictionary[IO[Any], str] = weakref.WeakKeyDictionary()
        self._ledger: Ledger | None = None
        self._in_scope: dict[str, bool] = {}
        self._lock = threading.RLock()

    def turn_to(self, ledger: Ledger, scope: Scope) -> None:
        """Goes on in a run's ledger. That gets what led up to the run, unless an earlier one has trained since."""
        with self._lock:
            self._ledger, self.scope, self.when, self._in_scope, self.outside = ledger, scope, When.BEFORE, {}, []
            self.kept = {path for path in self.kept if path in self.entries and self.entries[path].log}
            earlier, self.entries, self.links = self.entries, {}, {}
            for path, entry in earlier.items():
                if not (self.has_trained and entry.when) and os.path.lexists(path):
                    self._note(path, replace(entry, when=When.BEFORE, base=None, spans=list(entry.spans)))
                elif path in self.kept:
                    self.entries[path] = Entry(log=True, stamp=entry.stamp)

    def counts(self, path: str, *, folder: bool = False) -> bool:
        if (known := self._in_scope.get(path)) is None:
            seen = diversion.as_seen(path)
            known = self.scope.has_folder(seen) if folder else self.scope.has_file(seen)
            if len(self._in_scope) < 10 * MOST_FILES:
                self._in_scope[path] = known
        return known

    def _note(self, path: str, entry: Entry, *, whole: bool = True) -> None:
        with self._lock:
            if path not in self.entries and len(self.entries) >= MOST_FILES:
                self._forget_the_deleted()
                if len(self.entries) >= MOST_FILES * (2 if entry.log or is_model(path) else 1):
                    self.overflowed |= self.when == When.DURING and self.counts(path, folder=entry.folder)
                    return
            self.entries[path], entry.time = entry, time.time()
            if not self.counts(path, folder=entry.folder):
                seen = diversion.as_seen(path)
                if self.when == When.DURING and is_model(path) and not self.scope.root_of(seen):
                    self.outside = self.outside if self.scope.excludes(seen) else [*self.outside[:5], path]
                return
            if entry.when == When.DURING or (entry.when and entry.log):
                self.kept.add(path)
            if self._ledger is None and (channel := os.environ.get(CHANNEL)):
                self._ledger = Ledger(Path(channel))
            if self._ledger is not None:
                self._ledger.note(path, entry, whole=whole)

    _swept_at = 0.0

    def _forget_the_deleted(self) -> None:
        if time.monotonic() - self._swept_at > 60:
            self._swept_at = time.monotonic()
            for path, entry in list(self.entries.items()):
                downloaded = self.when and not (entry.when or entry.log or entry.folder or path in self.kept)
                if downloaded or not os.path.lexists(path):
                    self.kept.discard(path)
                    del self.entries[path]

    def entry_for(self, path: str, *, existed: bool = True) -> Entry:
        entry = self.entries.get(path) or Entry()
        entry.made, entry.when = entry.made or not existed, self.when or entry.when
        return entry

    # What the script does

    def before_write(self, path: str, *, keeps_bytes: bool) -> bool:
        """Parts the file from a checkpoint's link to it. Returns whether it existed."""
        if is_model(path):
            self.before_model()
            self.before_replacing(path) if not keeps_bytes else None
        try:
            status = os.stat(path)
        except OSError:
            return False
        linked = status.st_nlink > 1 and status.st_size >= LINKED_FROM
        is_shared = linked or (
            self.held[status.st_ino] and not (keeps_bytes and path in self.entries and self.entries[path].log)
        )
        if is_shared and stat.S_ISREG(status.st_mode) and self._may_be_linked(path):
            draft = f"{path}.{os.getpid()}.partial"
            try:
                shutil.copy2(path, draft) if keeps_bytes else Path(draft).touch()
                shutil.copymode(path, draft)
                os.replace(draft, path)
            finally:
                Path(draft).unlink(missing_ok=True)
        return True

    def _may_be_linked(self, path: str) -> bool:
        return os.access(path, os.W_OK) and (self.when == When.BEFORE or self.counts(path))

    def began_anew(self, path: str, *, existed: bool) -> None:
        entry = self.entry_for(path, existed=existed)
        entry.stamp, entry.spans, entry.reset, entry.log = None, [], time.time(), False
        entry.base, entry.saves = 0 if self.when else None, entry.saves + 1
        self._note(path, entry)

    def wrote(self, path: str, *, by_torch: bool = False) -> None:
        """Notes that the file is whole, and wholly the script's. What torch saves may be a model under any name."""
        self.after_writing(path)
        with suppress(OSError):
            if stat.S_ISREG((status := os.stat(path)).st_mode):
                entry = self.entry_for(path)
                entry.stamp, entry.spans = stamp_of(status), [(0, status.st_size)]
                self._note(path, entry)
                if self.when == When.DURING and (is_model(path) or not any(map(is_private, path.split(os.sep)))):
                    self._note_checkpoint(path, status, has_weights=by_torch or is_model(path))

    def _note_checkpoint(self, path: str, status: os.stat_result, *, has_weights: bool) -> None:
        """The script may resume from such a file, wherever it lies and whatever its name."""
        with self._lock:
            if has_weights and self._last_saved != (file := (status.st_ino, status.st_mtime_ns)):  # not just renamed
                self._saved_in_step, self._last_saved = self._saved_in_step + status.st_size, file
                if self._saved_in_step >= self.least_checkpoint:
                    self.saved_model_at = time.monotonic()
            if status.st_size >= self.least_checkpoint and path not in self.kept and self._ledger is not None:
                self._ledger.note(path, Entry(when=self.when, stamp=NOT_KEPT, time=time.time()))

    def note_step(self) -> None:
        self.has_trained, self._saved_in_step = True, 0

    def renamed(self, source: str, target: str, *, existed: bool) -> None:
        """A file that was there before this process is not the script's work, whatever it is called now."""
        inside = [os.path.join(up, name) for up, _, names in os.walk(target) for name in names]
        if os.path.isdir(target) and source in self.entries:
            self.made_folder(target)
        for path in inside or [target]:
            before = self.entries.get(source + path[len(target) :])
            with suppress(OSError):
                status = os.lstat(path)
                fresh = before.owns(status) if before else status.st_mtime_ns >= self.began - 10**7
                if fresh and stat.S_ISREG(status.st_mode):
                    self.began_anew(path, existed=existed)
                    self.wrote(path)

    def note_move(self, path: str, target: str) -> None:
        """Notes that Onward has moved a file, which the script may have open."""
        self._moved[path] = target
        self.kept.discard(path)
        self.streams.update({stream: target for stream, one in self.streams.items() if one == path})
        self.preambles |= {target: self.preambles[path]} if path in self.preambles else {}
        if (entry := self.entries.pop(path, None)) is not None:
            entry.reset = time.time()
            self._note(target, entry)

    def made_folder(self, path: str) -> None:
        self._note(path, Entry(made=True, folder=True, when=self.when, stamp=(0, 0)))

    def forget(self, path: str) -> None:
        """Leaves a file alone from now on, since it is changed in place, as a database is."""
        self._in_scope[path] = False
        self.kept.discard(path)
        if path in self.entries and self._ledger is not None:
            self._ledger.note(path, Entry(stamp=NOT_KEPT, reset=time.time(), time=time.time()))

    # Open files

    def opened(self, stream: IO[Any], path: str, *, appends: bool, existed: bool) -> None:
        raw = _raw_of(stream)
        if raw is None or not stat.S_ISREG((status := os.fstat(raw.fileno())).st_mode):
            return
        self.streams[stream] = path
        if appends:
            if not existed:
                self.began_anew(path, existed=False)
            self._note_preamble(path, status)
            entry = self.entry_for(path)
            entry.log, entry.stamp = True, entry.stamp or stamp_of(status)
            self._note(path, entry, whole=not existed)
            self._follow(raw, path)
            return
        self.began_anew(path, existed=existed)
        reference = weakref.ref(raw)

        def close() -> None:
            if (file := reference()) is not None and not file.closed:
                io.FileIO.close(file)
                if self is current() and "write" not in vars(file):
                    self.wrote(self._moved.get(path, path))

        vars(raw)["close"] = close

    def _note_preamble(self, path: str, status: os.stat_result) -> None:
        if path not in self.entries and self.when == When.BEFORE and status.st_mtime_ns >= self.started:
            self.preambles[path] = status.st_size

    def _follow(self, raw: io.FileIO, path: str) -> None:
        """Records which bytes come through this file, since others may append to it too."""
        reference, write = weakref.ref(raw), io.FileIO.write

        def write_and_note(data: Any) -> int:
            file = reference() or raw_in_finalizer()
            count = write(file, data)
            if count and self is current():
                with self._lock, suppress(OSError):
                    end, entry = file.tell(), self.entry_for(now := self._moved.get(path, path))
                    entry.log, entry.stamp = True, stamp_of(os.fstat(file.fileno()))
                    entry.base = end - count if entry.base is None and self.when else entry.base
                    entry.add_span(end - count, end)
                    self._note(now, entry, whole=False)
            return count

        descriptor = raw.fileno()

        def raw_in_finalizer() -> io.FileIO:
            """The collector clears weak references before it lets a file in a cycle flush."""
            return io.FileIO(descriptor, "wb", closefd=False)

        vars(raw)["write"] = write_and_note

    def open_files(self) -> Iterator[tuple[IO[Any], str]]:
        for stream, path in list(self.streams.items()):
            with suppress(ValueError):  # it has been detached
                if not stream.closed and self.counts(path):
                    yield stream, path

    def flush(self) -> None:
        """Gets every row onto the disk. A file that stays open is a log from now on."""
        for thread in threading.enumerate():
            if type(thread).__name__ == "_AsyncWriterThread" and type(thread).__module__.startswith("tensorboard."):
                _flush_tensorboard(thread)
        for stream, path in self.open_files():
            with suppress(OSError, ValueError, RuntimeError):
                stream.flush()
                if (raw := _raw_of(stream)) is not None and "write" not in vars(raw):
                    self.adopt(stream, path)
                self.kept.add(path)

    def adopt(self, stream: IO[Any], path: str) -> None:
        """Takes an open file for a log. All that it holds is the script's, unless it was opened for appending."""
        raw = _raw_of(stream)
        assert raw is not None
        self.streams[stream], entry, status = path, self.entry_for(path), os.fstat(raw.fileno())
        self._note_preamble(path, status)
        if "a" not in raw.mode:
            entry.spans, entry.reset = [(0, status.st_size)], entry.reset or time.time()
        entry.log, entry.stamp = True, stamp_of(status)
        self._note(path, entry)
        self._follow(raw, path)

    def restored(self, path: str, *, log: bool, made: bool, since: int = 0) -> None:
        """Notes that Onward has made the file as it was, and that it is the script's from byte `since` on."""
        entry, status = self.entry_for(path, existed=not made), os.stat(path)
        entry.stamp, entry.spans, entry.reset = stamp_of(status), [(since, status.st_size)], time.time()
        entry.log, entry.when, entry.base = log, When.DURING, since if log else None
        self._note(path, entry)


def _raw_of(stream: Any) -> io.FileIO | None:
    raw = getattr(inner := getattr(stream, "buffer", stream), "raw", inner)
    return raw if type(raw) is io.FileIO else None


def _flush_tensorboard(thread: Any) -> None:
    """Its writer keeps events for two minutes. Its own `flush` would wait for ever if the thread had died."""
    deadline = time.monotonic() + 10
    with suppress(Exception):
        while thread._queue.unfinished_tasks and thread.is_alive() and time.monotonic() < deadline:
            time.sleep(0.001)
        thread._record_writer.flush()


_current: list[Watch] = []


def current() -> Watch:
    """Returns this process's. A forked one starts with its own, since a loader's worker is not the script."""
    if not _current:
        _current.append(Watch())
    return _current[0]


os.register_at_fork(after_in_child=_current.clear)
