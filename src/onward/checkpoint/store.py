"""Putting snapshots on disk: one rename publishes each, and a full disk costs only older ones."""

from __future__ import annotations

import errno
import itertools
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from onward.checkpoint import frozen, retention, tensor_file
from onward.checkpoint.retention import Retained
from onward.checkpoint.snapshot import Snapshot
from onward.distributed.comm import Communicator
from onward.rundir import checkpoint_index
from onward.rundir.checkpoint_index import Checkpoint, Damaged, FileEntry, Unreadable
from onward.rundir.layout import Folder, make_folder, make_link, sync_folder

_OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT)
_ROUNDING = 1 << 15
"""What a checkpoint's files and folder may take beyond their bytes."""


@dataclass(frozen=True)
class Disk:
    """A filesystem and its free bytes."""

    mount: Path
    free: int | None

    @classmethod
    def under(cls, path: Path) -> Disk:
        mount = Path(os.path.realpath(path))
        nearest = next(place for place in (mount, *mount.parents) if os.path.exists(place))
        mount = next(place for place in (nearest, *nearest.parents) if os.path.ismount(place))
        try:
            usage = shutil.disk_usage(nearest)
        except OSError:
            return cls(mount, None)
        return cls(mount, usage.free if usage.total else None)  # some network filesystems report zeros


@dataclass(frozen=True)
class WriteError:
    """Why a folder refused a checkpoint."""

    checkpoint_dir: Path
    errno: int | None
    reason: str
    disk: Disk


@dataclass(frozen=True)
class SaveResult:
    """Where a checkpoint went, if anywhere, and what was deleted to make room for it."""

    path: Path | None
    byte_count: int
    refusals: list[WriteError]
    freed: list[str]


def publish(
    checkpoint_dir: Path, name: str, snapshot: Snapshot, comm: Communicator, progress: Callable[[], None] = lambda: None
) -> OSError | None:
    """Writes every rank's part, and then makes the checkpoint exist by one rename. Returns what prevented that."""
    partial = checkpoint_dir / (checkpoint_index.PARTIAL + name)
    result: dict[str, FileEntry] | OSError
    try:
        if comm.is_main:
            make_folder(checkpoint_dir)
            shutil.rmtree(partial, ignore_errors=True)
            os.makedirs(partial, exist_ok=True)
        result = {}
    except OSError as error:
        result = error
    if isinstance(result := comm.broadcast(result), OSError):
        return result
    try:
        if snapshot.frozen is not None and not snapshot.frozen.is_in(checkpoint_dir):
            snapshot.frozen.write(checkpoint_dir, progress)
        result = {
            file: tensor_file.write_synced(partial / file, data, progress) for file, data in snapshot.files.items()
        }
    except OSError as error:
        result = error.with_traceback(None)
    results, shared = zip(
        *comm.all_gather((result, {one.name: one.entry for one in [snapshot.frozen] if one})), strict=True
    )
    failure = next((one for one in results if isinstance(one, OSError)), None)
    if comm.is_main:
        try:
            if failure is None:
                files = {file: entry for one in results if isinstance(one, dict) for file, entry in one.items()}
                listed = {file: entry for one in shared for file, entry in one.items()}
                manifest = checkpoint_index.seal(replace(snapshot.manifest, files=files, frozen=listed).to_dict())
                tensor_file.write_synced(partial / checkpoint_index.MANIFEST, [memoryview(manifest)])
                sync_folder(partial)
                os.rename(partial, checkpoint_dir / name)
                partial = checkpoint_dir / name  # not known to be durable until the next line returns
                sync_folder(checkpoint_dir)
        except OSError as error:
            failure = error.with_traceback(None)
        if failure is not None:
            shutil.rmtree(partial, ignore_errors=True)
    return comm.broadcast(failure)


class Store:
    """Writes snapshots into the run's folder or its spare. Only the first rank lists, names and deletes."""

    def __init__(
        self, folder: Folder, keep: int, spare: Path | None, comm: Communicator, progress: Callable[[], None]
    ) -> None:
        self._folder = folder
        self._keep = keep
        self._comm = comm
        self._spare_root = spare
        self._held: dict[Path, Retained] = {}
        self._deleted_in_vain = False
        self._progress = progress

    def open(self) -> None:
        if not self._comm.is_main:
            return
        with suppress(OSError):
            make_folder(self._folder.checkpoints)
        with suppress(OSError):
            self.spare_dir()
        for checkpoint_dir in self._folder.own_checkpoint_dirs():
            checkpoint_index.sweep(checkpoint_dir, checkpoint_index.PARTIAL, checkpoint_index.TRASH)

    def spare_dir(self) -> Path | None:
        """Returns this run's folder in the spare.

        Readers find it by a link, which is made while there is still room.
        """
        if self._spare_root is None:
            return None
        root = self._spare_root.resolve()
        for checkpoint_dir in self._folder.own_checkpoint_dirs()[1:]:
            if checkpoint_dir.resolve().parent == root:
                return checkpoint_dir.resolve()
        for serial in itertools.count():
            # An earlier run in a folder of the same name may have left checkpoints in the spare.
            suffix = self._folder.mark + (f"-{serial}" if serial else "")
            checkpoint_dir, link = root / f"{self._folder.path.name}-{suffix}", self._folder.path / f"spare-{suffix}"
            if not os.path.exists(checkpoint_dir) and not os.path.lexists(link):
                break
        make_link(link, checkpoint_dir)
        return checkpoint_dir

    def write(self, snapshot: Snapshot) -> SaveResult:
        comm = self._comm
        need = own = sum(comm.all_gather(snapshot.byte_count))
        name, checkpoint_dirs = comm.broadcast(self._destination(snapshot.step) if comm.is_main else ("", []))
        refusals: list[WriteError] = []
        freed: list[str] = []
        for checkpoint_dir in checkpoint_dirs:
            missing = len(file.contents) if (file := snapshot.frozen) and not file.is_in(checkpoint_dir) else 0
            frees, missed = zip(*comm.all_gather((Disk.under(checkpoint_dir).free, missing)), strict=True)
            free, need = frees[0], own + sum(missed)
            error: OSError | None = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if free is None or free >= need:  # filling a shared disk even for a moment harms its other users
                error = publish(checkpoint_dir, name, snapshot, comm, self._progress)
            if error and (
                victims := comm.broadcast(self._make_room(checkpoint_dir, error, need) if comm.is_main else [])
            ):
                freed += victims
                error = publish(
                    checkpoint_dir, name, snapshot, comm, self._progress
                )  # Lustre and ZFS show freed room late
            if error is None:
                self._deleted_in_vain = False
                if comm.is_main:
                    with suppress(OSError, Unreadable):
                        self._prune()
                return SaveResult(checkpoint_dir / name, need, refusals, freed)
            refusals.append(
                WriteError(checkpoint_dir, error.errno, error.strerror or str(error), Disk.under(checkpoint_dir))
            )
        self._deleted_in_vain |= bool(freed)
        return SaveResult(None, need, refusals, freed)

    def _destination(self, step: int) -> tuple[str, list[Path]]:
        serials, checkpoint_dirs = [], [self._folder.checkpoints]
        with suppress(OSError):
            serials = [one.serial for one in checkpoint_index.find(self._folder) if one.step == step]
        with suppress(OSError):
            checkpoint_dirs += filter(None, [self.spare_dir()])
        return checkpoint_index.name_for(step, max(serials, default=-1) + 1), checkpoint_dirs

    def _inventory(self) -> list[tuple[Checkpoint, Retained]]:
        own = self._folder.own_checkpoint_dirs()
        found = [checkpoint for checkpoint in checkpoint_index.find(self._folder) if checkpoint.path.parent in own]
        known = {}
        for checkpoint in found:
            with suppress(Damaged):
                held = self._held.get(checkpoint.path)
                # Milestones are never deleted, so reading thousands of them again at each save would be waste.
                known[checkpoint.path] = (
                    held if held and held.milestone else Retained.of(checkpoint_index.read_manifest(checkpoint.path))
                )
        self._held = known
        return [(checkpoint, known[checkpoint.path]) for checkpoint in found if checkpoint.path in known]

    def _prune(self) -> None:
        inventory = self._inventory()
        for index in retention.surplus([held for _, held in inventory], self._keep):
            checkpoint_index.remove(inventory[index][0].path)
        for checkpoint_dir in self._folder.own_checkpoint_dirs():
            frozen.remove_unused(checkpoint_dir)

    def _make_room(self, checkpoint_dir: Path, error: OSError, need: int) -> list[str]:
        """Deletes as few checkpoints as should do, and returns their names.

        If that has failed, the room went to someone else, and nothing more is deleted until a save has worked.
        """
        if error.errno not in _OUT_OF_ROOM or self._deleted_in_vain:
            return []
        try:
            inventory = self._inventory()
            while inventory and not self._is_whole(inventory[-1]):  # never trade a whole one for a rotten one
                inventory.pop()
            safe = retention.pinned([held for _, held in inventory])
            victims = sorted(checkpoint_dir.glob(checkpoint_index.DAMAGED + "*")) + [
                checkpoint.path
                for index, (checkpoint, _) in enumerate(inventory)
                if index not in safe and checkpoint.path.parent.resolve() == checkpoint_dir.resolve()
            ]
            sizes = [sum(file.stat().st_size for file in victim.iterdir()) for victim in victims]
        except (OSError, Unreadable):
            return []
        free = Disk.under(checkpoint_dir).free
        if free is not None and free < need + _ROUNDING:
            least, enough = need - free, need - free + _ROUNDING
        else:  # a quota does not show what is left, so about one checkpoint's worth goes
            least = enough = need * 9 // 10
        if sum(sizes) < least:
            return []
        chosen = [victim for number, victim in enumerate(victims) if sum(sizes[:number]) < enough]
        for victim in chosen:
            checkpoint_index.remove(victim)
        return [victim.name for victim in chosen if not os.path.exists(victim)]

    @staticmethod
    def _is_whole(entry: tuple[Checkpoint, Retained]) -> bool:
        try:
            checkpoint_index.verify(entry[0].path)
        except Damaged:
            return False
        return entry[1].resumable

    def discard_after(self, kept: Checkpoint) -> None:
        """Deletes the later checkpoints, newest first, so that a kill half-way leaves a past that really happened."""
        if self._comm.is_main:
            own = self._folder.own_checkpoint_dirs()
            for checkpoint in reversed(checkpoint_index.find(self._folder)):
                if checkpoint.path.parent in own and (checkpoint.step, checkpoint.serial) > (kept.step, kept.serial):
                    checkpoint_index.remove(checkpoint.path)
