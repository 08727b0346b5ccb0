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

from onward.checkpoint import retention, tensor_file
from onward.checkpoint.retention import Held
from onward.checkpoint.snapshot import Snapshot
from onward.ranks import Ranks
from onward.record import catalog
from onward.record.catalog import Checkpoint, Damaged, FileEntry, Unreadable
from onward.record.layout import Folder, make_folder, make_link, sync_folder

_OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT)
_ROUNDING = 1 << 15
"""What a checkpoint's files and folder may take beyond their bytes."""


@dataclass(frozen=True)
class Disk:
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
class Refusal:
    shelf: Path
    errno: int | None
    reason: str
    disk: Disk


@dataclass(frozen=True)
class Outcome:
    path: Path | None
    byte_count: int
    refusals: list[Refusal]
    freed: list[str]


def publish(
    shelf: Path, name: str, snapshot: Snapshot, ranks: Ranks, progress: Callable[[], None] = lambda: None
) -> OSError | None:
    """Every rank writes its part; the checkpoint exists only once all are synced. Returns what prevented that."""
    partial = shelf / (catalog.PARTIAL + name)
    result: dict[str, FileEntry] | OSError
    try:
        if ranks.first:
            make_folder(shelf)
            shutil.rmtree(partial, ignore_errors=True)
            os.makedirs(partial, exist_ok=True)
        result = {}
    except OSError as error:
        result = error
    if isinstance(result := ranks.from_first(result), OSError):
        return result
    try:
        result = {
            file: tensor_file.write_synced(partial / file, data, progress) for file, data in snapshot.files.items()
        }
    except OSError as error:
        result = error.with_traceback(None)
    results = ranks.gather(result)
    failure = next((one for one in results if isinstance(one, OSError)), None)
    if ranks.first:
        try:
            if failure is None:
                files = {file: entry for one in results if isinstance(one, dict) for file, entry in one.items()}
                manifest = catalog.seal(replace(snapshot.manifest, files=files).to_dict())
                tensor_file.write_synced(partial / catalog.MANIFEST, [memoryview(manifest)])
                sync_folder(partial)
                os.rename(partial, shelf / name)
                partial = shelf / name  # not known to be durable until the next line returns
                sync_folder(shelf)
        except OSError as error:
            failure = error.with_traceback(None)
        if failure is not None:
            shutil.rmtree(partial, ignore_errors=True)
    return ranks.from_first(failure)


class Store:
    """Only the first rank lists, names and deletes."""

    def __init__(self, folder: Folder, keep: int, spare: Path | None, ranks: Ranks) -> None:
        self._folder = folder
        self._keep = keep
        self._ranks = ranks
        self._spare_root = spare
        self._held: dict[Path, Held] = {}
        self._deleted_in_vain = False
        self.progress: Callable[[], None] = lambda: None

    def open(self) -> None:
        if not self._ranks.first:
            return
        with suppress(OSError):
            make_folder(self._folder.checkpoints)
        with suppress(OSError):
            self.spare_shelf()
        for shelf in self._folder.own_shelves():
            catalog.sweep(shelf, catalog.PARTIAL, catalog.TRASH)

    def spare_shelf(self) -> Path | None:
        """This run's folder in the spare. Readers find it by a link, which is made while there is still room."""
        if self._spare_root is None:
            return None
        root = self._spare_root.resolve()
        for shelf in self._folder.own_shelves()[1:]:
            if shelf.resolve().parent == root:
                return shelf.resolve()
        for serial in itertools.count():
            # An earlier run in a folder of the same name may have left checkpoints in the spare.
            suffix = self._folder.mark + (f"-{serial}" if serial else "")
            shelf, link = root / f"{self._folder.path.name}-{suffix}", self._folder.path / f"spare-{suffix}"
            if not os.path.exists(shelf) and not os.path.lexists(link):
                break
        make_link(link, shelf)
        return shelf

    def write(self, snapshot: Snapshot) -> Outcome:
        ranks = self._ranks
        need = sum(ranks.gather(snapshot.byte_count))
        name, shelves = ranks.from_first(self._destination(snapshot.step) if ranks.first else ("", []))
        refusals: list[Refusal] = []
        freed: list[str] = []
        for shelf in shelves:
            free = ranks.from_first(Disk.under(shelf).free)
            error: OSError | None = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if free is None or free >= need:  # filling a shared disk even for a moment harms its other users
                error = publish(shelf, name, snapshot, ranks, self.progress)
            if error and (victims := ranks.from_first(self._make_room(shelf, error, need) if ranks.first else [])):
                freed += victims
                error = publish(shelf, name, snapshot, ranks, self.progress)  # Lustre and ZFS show freed room late
            if error is None:
                self._deleted_in_vain = False
                if ranks.first:
                    with suppress(OSError, Unreadable):
                        self._prune()
                return Outcome(shelf / name, need, refusals, freed)
            refusals.append(Refusal(shelf, error.errno, error.strerror or str(error), Disk.under(shelf)))
        self._deleted_in_vain |= bool(freed)
        return Outcome(None, need, refusals, freed)

    def _destination(self, step: int) -> tuple[str, list[Path]]:
        serials, shelves = [], [self._folder.checkpoints]
        with suppress(OSError):
            serials = [one.serial for one in catalog.find(self._folder) if one.step == step]
        with suppress(OSError):
            shelves += filter(None, [self.spare_shelf()])
        return catalog.name_for(step, max(serials, default=-1) + 1), shelves

    def _inventory(self) -> list[tuple[Checkpoint, Held]]:
        own = self._folder.own_shelves()
        found = [checkpoint for checkpoint in catalog.find(self._folder) if checkpoint.path.parent in own]
        known = {}
        for checkpoint in found:
            with suppress(Damaged):
                held = self._held.get(checkpoint.path)
                # Milestones are never deleted, so reading thousands of them again at each save would be waste.
                known[checkpoint.path] = (
                    held if held and held.milestone else Held.of(catalog.read_manifest(checkpoint.path))
                )
        self._held = known
        return [(checkpoint, known[checkpoint.path]) for checkpoint in found if checkpoint.path in known]

    def _prune(self) -> None:
        inventory = self._inventory()
        for index in retention.surplus([held for _, held in inventory], self._keep):
            catalog.remove(inventory[index][0].path)

    def _make_room(self, shelf: Path, error: OSError, need: int) -> list[str]:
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
            victims = sorted(shelf.glob(catalog.DAMAGED + "*")) + [
                checkpoint.path
                for index, (checkpoint, _) in enumerate(inventory)
                if index not in safe and checkpoint.path.parent.resolve() == shelf.resolve()
            ]
            sizes = [sum(file.stat().st_size for file in victim.iterdir()) for victim in victims]
        except (OSError, Unreadable):
            return []
        free = Disk.under(shelf).free
        if free is not None and free < need + _ROUNDING:
            least, enough = need - free, need - free + _ROUNDING
        else:  # a quota does not show what is left, so about one checkpoint's worth goes
            least = enough = need * 9 // 10
        if sum(sizes) < least:
            return []
        chosen = [victim for number, victim in enumerate(victims) if sum(sizes[:number]) < enough]
        for victim in chosen:
            catalog.remove(victim)
        return [victim.name for victim in chosen if not os.path.exists(victim)]

    @staticmethod
    def _is_whole(entry: tuple[Checkpoint, Held]) -> bool:
        try:
            catalog.verify(entry[0].path)
        except Damaged:
            return False
        return entry[1].resumable

    def discard_after(self, kept: Checkpoint) -> None:
        """Newest first, so that a kill half-way leaves a past that really happened."""
        if self._ranks.first:
            own = self._folder.own_shelves()
            for checkpoint in reversed(catalog.find(self._folder)):
                if checkpoint.path.parent in own and (checkpoint.step, checkpoint.serial) > (kept.step, kept.serial):
                    catalog.remove(checkpoint.path)
