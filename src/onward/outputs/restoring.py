"""Making the script's files as they were at a checkpoint: putting back freely, and taking back with care."""

from __future__ import annotations

import os
import re
import shutil
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from onward.errors import Halt
from onward.outputs import diversion, storing
from onward.outputs.scope import is_marker, is_model, within
from onward.outputs.storing import Stored
from onward.outputs.watch import Watch
from onward.rundir import checkpoint_index, identity, set_aside
from onward.rundir.checkpoint_index import Damaged, Manifest
from onward.rundir.ledger import Entry, When, stamp_of
from onward.rundir.listing import ListedFile, Listing
from onward.rundir.set_aside import LINKED_FROM, Batch

_LONGEST_PREAMBLE = 1 << 20
_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".log")


@dataclass
class Restoration:
    """Restores one rank's files, and remembers what it could not.

    Args:
        watch: This process's.
        stored: The pieces that each file is known to have. It is brought up to date.
        checkpoint: The checkpoint's folder.
        manifest: Its manifest.
        entries: The run's ledger.
        aside: Where bytes go that are taken back.
        overwrites: Whether to turn back a file that the script has replaced since.
        cuts: Whether to cut off the rows that it has added to a log since.
    """

    watch: Watch
    stored: dict[str, Stored]
    checkpoint: Path
    manifest: Manifest
    entries: Mapping[str, Entry]
    aside: Batch
    overwrites: bool
    cuts: bool
    returned: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    """Those that somebody else has changed."""
    missing: dict[str, str] = field(default_factory=dict)
    """Those that cannot be put back, with the reason."""

    def put_back(self, listing: Listing) -> None:
        scope, absent = self.watch.scope, dict[str, bool]()
        for name, listed in listing.files.items():
            path = diversion.on_disk(seen := scope.path_of(name))
            if not scope.has_file(seen):
                if scope.root_of(seen) is None and not os.path.exists(path):
                    self.missing[seen] = "it lies outside the folders that the script now uses"
                continue
            self.watch.kept.add(path)
            # Whoever removes a marker means to, unless its whole folder has gone.
            gone = absent.setdefault(folder := os.path.dirname(path), not os.path.exists(folder))
            if is_marker(path, listed.size) and not listed.log and not gone:
                continue
            try:
                self._restore(path, listed)
            except Damaged as damage:
                self.missing[path] = str(damage)
            except OSError as error:
                raise Halt(
                    f"{set_aside.shown(path)} cannot be made as it was at step {self.manifest.step:,} "
                    f"({error.strerror or error}). Mend that, then run again."
                ) from None
        for name, mtime in sorted(listing.folders.items()):
            if scope.has_folder(seen := scope.path_of(name)):
                self.watch.kept.add(path := diversion.on_disk(seen))
                with suppress(OSError):
                    self._make_folder(path)
                    os.utime(path, ns=(mtime, mtime))  # a rotation may go by it

    def _make_folder(self, path: str) -> None:
        if not os.path.isdir(path):
            self._make_folder(os.path.dirname(path))
            os.mkdir(path)
            self.watch.made_folder(path)

    def _restore(self, path: str, listed: ListedFile) -> None:
        if not os.path.lexists(path):
            self._make_folder(os.path.dirname(path))
            self._write(path, listed, made=True)
            return
        status, entry, known = os.lstat(path), self.entries.get(path, Entry()), self.stored.get(path)
        is_known = known and known.stamp == stamp_of(status) and [name for name, _ in known.parts] == listed.parts
        if not stat.S_ISREG(status.st_mode):
            self.left.append(path)
        elif is_known or stamp_of(status) == (listed.size, listed.mtime):
            self._note(path, listed)
        elif (listed.log or status.st_size == listed.size) and self._begins_with(path, listed):
            if status.st_size == listed.size or (self.cuts and self._cut(path, listed.size, entry, status)):
                self._note(path, listed)
        elif not (entry.owns(status) or self._is_unseen_preamble(path, listed, status) or not status.st_size):
            self.left.append(path)
        elif self.overwrites or (listed.log and self.cuts):
            self._write(path, listed, made=False)

    def _begins_with(self, path: str, listed: ListedFile) -> bool:
        with open(path, "rb") as file:
            start = 0
            for name in listed.parts or ():
                if storing.checksum(file.fileno(), start, start := start + self.manifest.outputs[name]) != name:
                    return False
        return listed.parts is not None

    def _is_unseen_preamble(self, path: str, listed: ListedFile, status: os.stat_result) -> bool:
        """Tells whether this start of the script has begun a log anew, before its writes could be seen."""
        watch, size = self.watch, status.st_size
        went_on = path in watch.preambles and watch.entry_for(path).owns_bytes(watch.preambles[path], size)
        return (
            listed.log and size < _LONGEST_PREAMBLE and (went_on or watch.started <= status.st_mtime_ns <= watch.began)
        )

    def _note(self, path: str, listed: ListedFile) -> None:
        if listed.parts is not None:
            parts, entry = [(name, self.manifest.outputs[name]) for name in listed.parts], self.watch.entries.get(path)
            self.stored[path] = Stored(stamp_of(os.stat(path)), parts, entry.reset if entry else 0.0)
        if path not in self.watch.entries:
            self.watch.entries[path] = Entry(log=listed.log, stamp=stamp_of(os.stat(path)))

    def _write(self, path: str, listed: ListedFile, *, made: bool) -> None:
        if listed.parts is None:
            raise Damaged("the checkpoint could not keep it")
        for name in listed.parts:
            checkpoint_index.obtain_file(self.checkpoint, self.manifest, name)
        pieces = [checkpoint_index.path_of(self.checkpoint, self.manifest, name) for name in listed.parts]
        in_place = not made and any(path == one for _, one in self.watch.open_files())
        entry = self.entries.get(path, Entry())
        draft = Path(path if in_place else f"{path}.{os.getpid()}.partial")
        is_rerun = path in self.watch.entries and self.watch.entries[path].when == When.BEFORE and listed.log
        keeps = not made and not is_rerun and not _repeats_the_start_of(pieces, path)
        if keeps and in_place:
            self.aside.copy(path, replayed=entry.when != When.AFTER)
        try:
            with suppress(OSError):
                if len(pieces) == 1 and listed.size >= LINKED_FROM and not (listed.log or in_place):
                    os.link(pieces[0], draft)
            if in_place or not draft.exists():
                with open(draft, "wb") as file:
                    for piece in pieces:
                        with open(piece, "rb") as source:
                            shutil.copyfileobj(source, file)
            os.utime(draft, ns=(listed.mtime, listed.mtime))
            if keeps and not in_place:
                self.aside.move(path, replayed=entry.when != When.AFTER)
            os.replace(draft, path)
        finally:
            if not in_place:
                draft.unlink(missing_ok=True)
        self.watch.restored(path, log=listed.log, made=made)
        self._note(path, listed)
        self.returned.append(path)

    def _cut(self, path: str, size: int, entry: Entry, status: os.stat_result) -> bool:
        """Cuts a log back to `size`, if every byte after that is this run's."""
        if not (entry.owns_bytes(size, status.st_size) or self._ends_with_preamble(path, size, entry, status)):
            self.left.append(path)
            return False
        self.aside.copy(path, start=size, replayed=True)
        if os.path.getsize(path) != status.st_size:  # another job has just added a row
            self.left.append(path)
            return False
        self.watch.before_write(path, keeps_bytes=True)
        os.truncate(path, size)
        since = next((start for start, end in entry.spans if start <= size <= end), size)
        self.watch.restored(path, log=True, made=entry.made, since=since)
        return True

    def _ends_with_preamble(self, path: str, size: int, entry: Entry, status: os.stat_result) -> bool:
        """Tells whether the only unseen rows are those with which the log began, written anew by this start."""
        end = next((end for start, end in entry.spans if start <= size <= end), size)
        again = next((start for start, _ in entry.spans if start > end), status.st_size)
        is_new = path in self.watch.preambles or status.st_mtime_ns >= self.watch.started
        if not (is_new and entry.owns_bytes(again, status.st_size) and again - end < _LONGEST_PREAMBLE):
            return False
        with open(path, "rb") as file:
            head, unseen = file.read(min(size, 2 * _LONGEST_PREAMBLE)), os.pread(file.fileno(), again - end, end)
        lines = unseen.splitlines()
        return list(map(_timeless, lines)) == list(map(_timeless, head.splitlines()[: len(lines)]))

    def take_back(self, listed: Iterable[str]) -> None:
        """Moves aside the models, their folders and the rows that came after the checkpoint, which has `listed`."""
        known = {diversion.on_disk(self.watch.scope.path_of(name)) for name in listed}
        trained = known | {path for path, entry in self.entries.items() if entry.when == When.DURING}
        places, declared = set(map(os.path.dirname, trained)), self.watch.scope.declared
        later = {
            path: entry
            for path, entry in self.entries.items()
            if path not in known and entry.when and entry.time > self.manifest.time - 1
            if self.watch.counts(path, folder=entry.folder)
            # What was written elsewhere after the training, such as a notebook's backup, misleads no script.
            if os.path.dirname(path) in places or any(within(diversion.as_seen(path), one) for one in declared)
        }
        holds_a_model = {os.path.dirname(path) for path in later if is_model(path)}
        folders = tuple(
            path + os.sep
            for path, one in later.items()
            if one.folder and (path in holds_a_model or re.search(r"\d", os.path.basename(path)))
        )
        for path, entry in later.items():
            with suppress(OSError):
                if entry.folder or not stat.S_ISREG((status := os.lstat(path)).st_mode):
                    continue
                # A table that has had only its first row is not yet seen to be a log.
                is_log = entry.log or (entry.made and entry.when == When.DURING and path.endswith(_TABLES))
                if is_log and self.cuts and not is_marker(path, status.st_size):
                    self._take_rows_back(path, entry, status)
                elif self.overwrites and entry.made and (is_model(path) or path.startswith(folders)):
                    if entry.owns(status):
                        self.aside.move(path, replayed=entry.when != When.AFTER)
                    elif is_model(path):
                        self.left.append(path)
        if self.overwrites:
            set_aside.remove_empty(
                path for path, one in later.items() if one.folder and (path + os.sep).startswith(folders)
            )

    def _take_rows_back(self, path: str, entry: Entry, status: os.stat_result) -> None:
        if entry.base is None or entry.base >= status.st_size:
            return
        with open(path, "rb") as file:
            has_rows = "tfevents" in path or any(
                b"\n" in one for one in storing.blocks(file.fileno(), entry.base, status.st_size)
            )
        is_open = any(path == one for _, one in self.watch.open_files())
        if has_rows and self._cut(path, entry.base, entry, status) and entry.made and not (entry.base or is_open):
            os.unlink(path)


def _repeats_the_start_of(pieces: list[Path], path: str) -> bool:
    """Tells whether a file holds nothing that the stored one lacks, as when it has only its header."""
    if not (size := os.path.getsize(path)) or size > _LONGEST_PREAMBLE or not pieces:
        return not size
    with open(pieces[0], "rb") as first:
        return first.read(size) == Path(path).read_bytes()


def _timeless(line: bytes) -> str:
    return re.sub(r"<time>[,.]\d+", "<time>", identity.timeless(line.decode("latin-1")))
