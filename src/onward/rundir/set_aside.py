"""Moving a script's files out of its way, into a run's folder."""

from __future__ import annotations

import itertools
import json
import os
import shutil
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from onward.rundir import ledger
from onward.rundir.layout import MARK, Folder, link_or_copy
from onward.rundir.ledger import Entry, When
from onward.utils import jsonl, units

LINKED_FROM = 1 << 20
"""A file of this size gets a second name in place of a copy. `outputs.watch` parts the two before either changes."""
_INDEX = ".onward-index.jsonl"
_HIDDEN = "hidden"
_REPLAYS_KEPT = 2


def shown(path: str | Path) -> str:
    return str(Path(path).relative_to(here) if Path(path).is_relative_to(here := Path.cwd()) else path)


def dated_path(path: Path) -> Path:
    """Returns a name beside `path` that ends with the time, and is free."""
    stem = f"{path.name}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = (path.with_name(stem + f"-{number}" * (number > 1)) for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


class Batch:
    """A folder in `set-aside`, which is made when it gets its first file. Its index says where each came from."""

    def __init__(self, folder: Folder, title: str, *, dated: bool = True) -> None:
        self.path = dated_path(folder.set_aside / title) if dated else folder.set_aside / title
        self.origins: list[str] = []

    def place_for(self, origin: str, *, replayed: bool) -> Path:
        place = self.path / shown(origin).lstrip(os.sep)
        place.parent.mkdir(parents=True, exist_ok=True)
        (self.path / MARK).touch()
        with open(self.path / _INDEX, "a", encoding="utf-8") as index:
            record = {"name": str(place.relative_to(self.path)), "from": os.path.abspath(origin), "replayed": replayed}
            index.write(json.dumps(record) + "\n")
        self.origins.append(origin)
        return place

    def move(self, path: str, *, replayed: bool = False) -> None:
        """`replayed` says that training will write the file again, so that it need not be kept for long."""
        shutil.move(path, self.place_for(path, replayed=replayed))

    def copy(self, path: str, *, start: int = 0, replayed: bool = False) -> None:
        """Keeps the bytes from `start` on."""
        with open(path, "rb") as source, open(self.place_for(path, replayed=replayed), "wb") as target:
            source.seek(start)
            shutil.copyfileobj(source, target)

    def link(self, path: str) -> None:
        if os.path.getsize(path) >= LINKED_FROM:
            link_or_copy(Path(path), self.place_for(path, replayed=False))
        else:
            shutil.copy2(path, self.place_for(path, replayed=False))

    def summary(self) -> str:
        """Names the files, and a folder in place of several."""
        names = sorted(map(shown, set(self.origins).difference(map(os.path.dirname, self.origins))))
        groups = [(parent, list(inside)) for parent, inside in itertools.groupby(names, os.path.dirname)]
        return units.some(
            [one for parent, inside in groups for one in ([f"{parent}/*"] if parent and len(inside) > 2 else inside)], 4
        )


def contents(batch: Path) -> list[tuple[Path, str, bool]]:
    """Returns each file that Onward has put there, where it came from, and whether training writes it again."""
    found = []
    for record in jsonl.read(batch / _INDEX):
        name, origin = record.get("name"), record.get("from")
        if (
            isinstance(name, str)
            and isinstance(origin, str)
            and not os.path.isabs(name)
            and ".." not in Path(name).parts
        ):
            found.append((batch / name, origin, record.get("replayed") is True))
    return found


def delete(batch: Path) -> None:
    """Deletes what its index lists, and the folders that this leaves empty."""
    files = [file for file, _, _ in contents(batch)]
    with suppress(OSError):
        for file in (*files, batch / _INDEX, batch / MARK):
            file.unlink(missing_ok=True)
    remove_empty({str(up) for file in files for up in file.parents if up.is_relative_to(batch.parent)})


def remove_empty(folders: Iterable[str]) -> None:
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):
            os.rmdir(folder)


def prune(folder: Folder) -> None:
    """Deletes the older batches of files that training has written again, so that restarts do not fill the disk."""
    batches = [one.parent for one in sorted(folder.set_aside.glob(f"*/{_INDEX}"), key=os.path.getmtime)]
    replayed = [one for one in batches if all(again for _, _, again in contents(one))]
    for batch in replayed[:-_REPLAYS_KEPT]:
        delete(batch)


def own_files(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Returns the files that are wholly the script's. An empty one may be a marker, and is left out."""
    found = {}
    for path, entry in entries.items():
        with suppress(OSError):
            if not entry.folder and entry.owns(status := os.lstat(path)) and status.st_size:
                found[path] = entry
    return found


def runs_in(root: Path) -> list[Folder]:
    """Returns a script's first run and its further ones."""
    return [Folder(root), *(Folder(one) for one in sorted(root.glob("run-*")) if one.name[4:].isdecimal())]


def entries_of(root: Path) -> dict[str, Entry]:
    found = [item for run in runs_in(root) for item in ledger.read(run.ledger).items()]
    merged: dict[str, Entry] = {}
    for path, entry in sorted(found, key=lambda item: item[1].time):
        if before := merged.get(path):
            entry.made, entry.when = entry.made or before.made, entry.when or before.when
        merged[path] = entry
    return merged


def move_results(entries: Mapping[str, Entry], batch: Batch, *, logs: bool) -> None:
    """Moves what a run's training has written, and removes the folders that it made for that."""
    for path, entry in own_files(entries).items():
        if entry.when != When.BEFORE and (logs or not entry.log):
            batch.move(path)
    remove_empty(path for path, entry in entries.items() if entry.folder and entry.made and (logs or entry.when))


def hide(root: Path, wanted: Mapping[str, Entry]) -> Batch:
    """Makes the script's folders look as they did before its first attempt, until `unhide`."""
    batch = Batch(Folder(root), _HIDDEN, dated=False)
    for path, entry in wanted.items():
        if not entry.folder:
            batch.move(path)
    for path in sorted((path for path, entry in wanted.items() if entry.folder), reverse=True):
        with suppress(OSError):
            os.rmdir(path)
            batch.origins.append(path)
    return batch


def unhide(root: Path) -> Batch | None:
    """Puts hidden files back. Where the script has written a new one meanwhile, the old one is set aside."""
    folder = Folder(root)
    if not (hidden := contents(folder.set_aside / _HIDDEN)):
        return None
    batch, known = Batch(folder, "earlier"), entries_of(root)
    for file, origin, _ in hidden:
        if file.exists() and origin in known and not os.path.lexists(origin):
            os.makedirs(os.path.dirname(origin), exist_ok=True)
            shutil.move(file, origin)
        elif file.exists():
            shutil.move(file, batch.place_for(origin, replayed=origin in known and known[origin].when == When.DURING))
    delete(folder.set_aside / _HIDDEN)
    return batch
