"""Keeping the script's files beside the checkpoints, once for each content."""

from __future__ import annotations

import os
import shutil
import stat
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from onward.outputs import diversion
from onward.outputs.scope import is_model
from onward.outputs.watch import MOST_FILES, Watch
from onward.rundir.checkpoint_index import OUTPUTS, PARTIAL
from onward.rundir.ledger import Stamp, stamp_of
from onward.rundir.listing import ListedFile, Listing
from onward.rundir.set_aside import LINKED_FROM
from onward.utils.files import sync_file, sync_folder

_BLOCK = 1 << 22
_MOST_HELD = 256
_MOST_COPIED = 1 << 24
_LARGEST_JOINED = 1 << 24
_MARGIN = 1 << 18
"""What is left free on a disk for the checkpoint's own manifest."""
_DATABASE = b"SQLite format 3\0"

Part = tuple[str, int]
"""A piece of a file: its checksum and its size."""


@dataclass(frozen=True)
class Stored:
    """The pieces of a file as it was at one moment."""

    stamp: Stamp
    parts: list[Part]
    reset: float
    """The ledger's, which tells whether a log has only grown since."""


@dataclass
class _File:
    path: str
    name: str
    status: os.stat_result
    log: bool
    reset: float
    can_link: bool
    descriptor: int | None = None


def blocks(descriptor: int, start: int, end: int) -> Iterator[bytes]:
    while start < end and (block := os.pread(descriptor, min(_BLOCK, end - start), start)):
        start += len(block)
        yield block


def checksum(descriptor: int, start: int, end: int, progress: Callable[[], None] = lambda: None) -> str:
    digest = xxhash.xxh3_128()
    for block in blocks(descriptor, start, end):
        digest.update(block)
        progress()
    return digest.hexdigest()


def _release(watch: Watch, files: list[_File]) -> None:
    for file in files:
        if file.descriptor is not None:
            watch.held[file.status.st_ino] -= 1
            os.close(file.descriptor)
            file.descriptor = None
    watch.held = +watch.held


def _copy_now(file: _File, descriptor: int) -> None:
    """Makes the descriptor one of a copy, since nothing holds an unseen writer back until the file has been read."""
    with tempfile.TemporaryFile() as copy:
        copy.writelines(blocks(descriptor, 0, file.status.st_size))
        copy.flush()
        if stamp_of(os.fstat(descriptor)) == stamp_of(file.status):
            os.utime(copy.fileno(), ns=(file.status.st_atime_ns, file.status.st_mtime_ns))
            os.dup2(copy.fileno(), descriptor, inheritable=False)


def files_in(folder: str, watch: Watch) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if watch.counts(os.path.join(parent, name), folder=True)]
        yield from (path for name in names if watch.counts(path := os.path.join(parent, name)))


@dataclass
class Capture:
    """The script's files at a checkpoint's step.

    Taking it only opens those that have changed. They are read later, by the thread that writes the checkpoint, and
    the `Watch` sees to it that the script changes another file than the one that is open here.
    """

    watch: Watch
    stored: dict[str, Stored]
    """What earlier checkpoints hold, by path. `store` brings it up to date."""
    files: list[_File] = field(default_factory=list)
    folders: dict[str, int] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    lost: list[str] = field(default_factory=list)

    @classmethod
    def take(cls, watch: Watch, stored: dict[str, Stored]) -> Capture:
        capture, scope = cls(watch, stored), watch.scope
        for link, folder in watch.links.items():
            capture.links[scope.name_of(diversion.as_seen(link))] = scope.name_of(diversion.as_seen(folder))
        unseen = {path for one in scope.scanned for path in files_in(diversion.on_disk(one), watch)} - watch.kept
        unseen -= watch.reads.models - watch.entries.keys()
        if len(unseen) > MOST_FILES:
            unseen, watch.overflowed = set(sorted(unseen, key=lambda one: (not is_model(one), one))[:MOST_FILES]), True
        for path in sorted(watch.kept | unseen):
            try:
                status = os.lstat(path)
            except OSError:
                watch.kept.discard(path)
                stored.pop(path, None)
                continue
            name, entry = scope.name_of(diversion.as_seen(path)), watch.entries.get(path)
            if stat.S_ISDIR(status.st_mode):
                capture.folders[name] = status.st_mtime_ns
            elif stat.S_ISREG(status.st_mode):
                seen = entry is not None and entry.stamp == stamp_of(status)
                log, reset = (entry.log, entry.reset) if entry else (False, 0.0)
                can_link = seen and not log and status.st_size >= LINKED_FROM
                capture.files.append(_File(path, name, status, log, reset, can_link))
        room = _MOST_COPIED
        changed = sorted(capture._changed(), key=lambda one: (not is_model(one.path), -one.status.st_size))
        for file in changed[:_MOST_HELD]:
            with suppress(OSError):
                file.descriptor = os.open(file.path, os.O_RDONLY)
                watch.held[file.status.st_ino] += 1
                if file.path in unseen and file.status.st_size <= room:
                    room -= file.status.st_size
                    _copy_now(file, file.descriptor)
        weakref.finalize(capture, _release, watch, capture.files)
        return capture

    def _changed(self) -> list[_File]:
        known = self.stored
        return [one for one in self.files if one.path not in known or known[one.path].stamp != stamp_of(one.status)]

    @property
    def new_bytes(self) -> int:
        """What the script has written since the last checkpoint, and so may well write before the next."""
        sizes = (
            (one, self.stored[one.path].stamp[0] if one.log and one.path in self.stored else 0)
            for one in self._changed()
        )
        return sum(max(0, one.status.st_size - before) for one, before in sizes)

    def store(self, draft: Path, progress: Callable[[], None]) -> tuple[bytes, dict[str, int]]:
        """Puts the pieces beside a checkpoint that is being written. Returns its listing, and their sizes."""
        folder, listed, sizes, self.lost = draft.parent / OUTPUTS, {}, dict[str, int](), []
        for file in sorted(self.files, key=lambda one: not is_model(one.path)):
            try:
                parts = self._parts_of(file, folder, draft, progress)
            except OSError:
                parts = None
            if parts == [] and file.status.st_size:
                continue
            self.lost += [file.name] * (parts is None)
            sizes |= dict(parts or ())
            names = None if parts is None else [name for name, _ in parts]
            listed[file.name] = ListedFile(file.status.st_size, file.status.st_mtime_ns, names, file.log)
        if sizes:
            sync_folder(folder)
        return Listing(listed, self.folders, self.links).to_bytes(), sizes

    def release(self) -> None:
        _release(self.watch, self.files)

    def _parts_of(self, file: _File, folder: Path, draft: Path, progress: Callable[[], None]) -> list[Part] | None:
        """Returns None if the file has changed too soon, and no parts for a database."""
        size, known = file.status.st_size, self.stored.get(file.path)
        unchanged = known is not None and known.stamp == stamp_of(file.status)
        grown = known is not None and file.log and known.reset == file.reset and known.stamp[0] <= size
        parts = list(known.parts) if known and (unchanged or grown) else []
        if not all(_has_size(folder / name, length) for name, length in parts):
            parts = []
        if (start := sum(length for _, length in parts)) == size:
            return parts
        # Pieces are joined as the digits of a binary counter carry, so a log has few however many checkpoints it sees.
        while parts and parts[-1][1] <= 2 * (size - start) and parts[-1][1] < _LARGEST_JOINED:
            start -= parts.pop()[1]
        descriptor = os.open(file.path, os.O_RDONLY) if file.descriptor is None else os.dup(file.descriptor)
        try:
            if os.pread(descriptor, len(_DATABASE), 0) == _DATABASE:
                return []
            name = checksum(descriptor, start, size, progress)
            if not _is_as_taken(file, descriptor):
                return None
            if not _has_size(folder / name, size - start):
                folder.mkdir(exist_ok=True)
                if not _put(file, descriptor, start, draft / f"{PARTIAL}{os.getpid()}-{name}", folder / name, progress):
                    return None
        finally:
            os.close(descriptor)
        self.stored[file.path] = Stored(stamp_of(file.status), parts := [*parts, (name, size - start)], file.reset)
        return parts


def _has_size(path: Path, size: int) -> bool:
    with suppress(OSError):
        return path.stat().st_size == size
    return False


def _is_as_taken(file: _File, descriptor: int) -> bool:
    now = os.fstat(descriptor)
    if file.log:
        return now.st_ino == file.status.st_ino and now.st_size >= file.status.st_size
    return stamp_of(now) == stamp_of(file.status)


def _put(file: _File, descriptor: int, start: int, draft: Path, target: Path, progress: Callable[[], None]) -> bool:
    """Links the file if it can, and else copies it if the disk has room."""
    try:
        with suppress(OSError):
            if file.can_link:
                os.link(file.path, draft)
                if not os.path.samestat(os.stat(draft), os.fstat(descriptor)):
                    draft.unlink()
        if draft.exists():
            sync_file(descriptor)
        elif (disk := shutil.disk_usage(draft.parent)).total and disk.free < file.status.st_size - start + _MARGIN:
            return False
        else:
            with open(draft, "wb") as copy:
                for block in blocks(descriptor, start, file.status.st_size):
                    copy.write(block)
                    progress()
                copy.flush()
                sync_file(copy.fileno())
        if whole := _is_as_taken(file, descriptor):
            os.rename(draft, target)
        return whole
    finally:
        draft.unlink(missing_ok=True)
