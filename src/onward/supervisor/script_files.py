"""What the supervisor does about the script's own files, between two attempts."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from onward.outputs.reads import READS
from onward.outputs.scope import is_marker, is_model
from onward.rundir import checkpoint_index, journal, ledger, set_aside
from onward.rundir.layout import Folder
from onward.rundir.ledger import Entry, When
from onward.rundir.set_aside import LINKED_FROM, Batch, shown

_MOST_KEPT = 1000


def hide(root: Folder, *, restarted: bool) -> Batch | None:
    """Takes an unfinished run's files out of the script's sight. Returns None if it has none.

    Markers stay, and so does what was written between two trainings, such as a sweep's list of finished trials.
    """
    runs = [run for run in set_aside.runs_in(root.path) if checkpoint_index.find(run)]
    if not runs or (not restarted and all(map(journal.has_finished, runs))):
        return None
    entries = set_aside.entries_of(root.path)
    folders = {path: one for path, one in entries.items() if one.folder and os.path.isdir(path)}
    used = {os.path.dirname(path) for path, one in entries.items() if one.when == When.DURING} - {os.getcwd()}
    inside = tuple(path + os.sep for path in {*folders, *used})
    wanted = {
        path: one
        for path, one in set_aside.own_files(entries).items()
        if one.made and not is_marker(path, os.path.getsize(path))
        if one.when == When.DURING or (path.startswith(inside) and (one.when or os.path.getsize(path) < LINKED_FROM))
    }
    with suppress(OSError):
        if (batch := set_aside.hide(root.path, wanted | folders)).origins:
            return batch
    set_aside.unhide(root.path)
    return None


@dataclass(frozen=True)
class _Attempt:
    batch: Batch
    saves: int


class EarlierSaves:
    """Keeps what a script that has no run has saved, since its next attempt may begin again and overwrite that."""

    def __init__(self) -> None:
        self._furthest: _Attempt | None = None
        self._last: _Attempt | None = None
        self._kept: list[_Attempt] = []
        self._number, self._resumes = 0, False

    def keep(self, channel: Path, folder: Folder) -> str:
        """Is called after a crash. Returns a sentence that says where the files are, if there are any."""
        self._number += 1
        with suppress(OSError):
            read = set(map(os.fsdecode, (channel / READS).read_bytes().split(b"\0")))
            self._resumes |= self._last is not None and not read.isdisjoint(self._last.batch.origins)
        own = set_aside.own_files(ledger.read(channel))
        whole: dict[str, Entry] = {
            path: one for path, one in own.items()
            if one.stamp and not is_marker(path, one.stamp[0])
            if is_model(path) or one.stamp[0] < LINKED_FROM or one.log
        }  # fmt: skip
        attempt = _Attempt(
            Batch(folder, f"attempt-{self._number}"), sum(whole[one].saves for one in whole if is_model(one))
        )
        for path in sorted(whole, key=lambda one: (is_model(one), whole[one].time))[-_MOST_KEPT:]:
            with suppress(OSError):
                attempt.batch.copy(path) if whole[path].log else attempt.batch.link(path)
        if not attempt.batch.origins:
            return ""
        further = self._furthest
        if further is None or self._resumes or attempt.saves >= further.saves:
            self._furthest = attempt
        # The furthest and the last two stay. One that saved no model takes nobody's place.
        self._kept = [*self._kept, attempt]
        for one in self._kept[:-2] if attempt.saves else ():
            if one is not self._furthest:
                set_aside.delete(one.batch.path)
                self._kept.remove(one)
        self._last = attempt
        return f" What it had saved ({attempt.batch.summary()}) is kept in {shown(attempt.batch.path)}."

    def put_furthest_back(self) -> str:
        """Is called when no attempt follows. Returns a sentence on what the script's models now are."""
        furthest, last = self._furthest, self._last
        if furthest is None or last is None:
            return ""
        returned = []
        replaced = {origin: file for file, origin, _ in set_aside.contents(last.batch.path)}
        for file, origin, _ in set_aside.contents(furthest.batch.path) if furthest is not last else ():
            with suppress(OSError):
                if is_model(origin) and origin in replaced:
                    shutil.copy2(file, draft := f"{origin}.{os.getpid()}.partial")
                    os.replace(draft, origin)
                    returned.append(shown(origin))
        if returned:
            return (
                f" The last attempt got less far than an earlier one, whose {', '.join(returned[:3])} is back in place."
            )
        return f" What the furthest attempt saved is in {shown(furthest.batch.path)}."
