"""`MirrorWriter`: uploading to a mirror, in an order that a kill or a second writer cannot spoil.

An owner writes only objects that bear its own name, and never one twice. After each index it lists the claims, and
deletes only if none is higher than its own. A new owner writes its claim before it reads the index, so it either
sees that index or is seen. This needs consistent listings, and no conditional write.
"""

from __future__ import annotations

import itertools
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from onward.errors import Halt
from onward.mirror import index as indexes
from onward.mirror.index import Index, Segment, Stored, Version
from onward.mirror.local import Mirror, growing_files, matching
from onward.mirror.storage import MirrorError
from onward.rundir import checkpoint_index, fresh, retention
from onward.rundir.checkpoint_index import MANIFEST, Damaged, Unreadable
from onward.rundir.mirror_state import MirrorState
from onward.utils import jsonl
from onward.utils.jsonl import Record

_LARGEST_SEGMENT = 4 << 20
_OWNERS_KEPT = 100
Order = dict[str, Any]
"""What each machine is to upload: the `objects` of a `checkpoint`, or the files that have outgrown `files`."""


class Superseded(Halt):
    """Another trainer owns the mirror now."""


def _send_file(mirror: Mirror, name: str, before: list[Segment], tag: str) -> list[Segment]:
    """Uploads what a file has gained. Short segments are joined, so that their number grows only with the size."""
    path = mirror.folder.path / name
    kept = matching(path, before)
    with suppress(FileNotFoundError), open(path, "rb") as file:
        new = os.fstat(file.fileno()).st_size - sum(one.size for one in kept)
        while new and kept and kept[-1].size < min(2 * new, _LARGEST_SEGMENT // 2):
            new += kept.pop().size
        file.seek(sum(one.size for one in kept))
        while new > 0 and (data := file.read(min(new, _LARGEST_SEGMENT))):
            kept.append(Segment(f"logs/{name}_{tag}.{len(kept)}", len(data), indexes.checksum(data)))
            mirror.storage.write(kept[-1].name, data)
            new -= len(data)
    return kept


def carry_out(mirror: Mirror, order: Order, rank: int = 0) -> dict[str, Any]:
    """Uploads this machine's share of an order. Returns the checkpoint's files that it sent, or the new segments."""
    if "checkpoint" in order:
        return dict.fromkeys(_send_checkpoint(mirror, order))
    sent = {}
    for name in growing_files(mirror.folder):
        before = [Segment(*one) for one in order["files"].get(name, ())]
        if (mirror.folder.path / name).stat().st_size > sum(one.size for one in before):
            sent[name] = _send_file(mirror, name, before, f"{order['tag']}.{rank}")
    return sent


def _send_checkpoint(mirror: Mirror, order: Order) -> list[str]:
    path = next(
        (one.path for one in checkpoint_index.find(mirror.folder) if one.path.name == order["checkpoint"]), None
    )
    try:
        if path is None or indexes.checksum((path / MANIFEST).read_bytes()) != order["checksum"]:
            return []
        manifest = checkpoint_index.read_manifest(path)
    except (Damaged, FileNotFoundError):
        return []

    def send(name: str) -> bool:
        try:
            checkpoint_index.verify_file(path, manifest, name)  # damage must not replace what is whole there
            mirror.storage("upload", str(checkpoint_index.path_of(path, manifest, name)), order["objects"][name])
        except Damaged:
            return False
        except MirrorError:
            if path.exists():  # or else a rollback has just discarded it
                raise
            return False
        return True

    return list(itertools.compress(order["objects"], checkpoint_index.for_each_file(send, list(order["objects"]))))


class MirrorWriter:
    """Makes the mirror follow the folder. One thread uses it.

    Args:
        mirror: The folder and its mirror, after `fill`.
        keep: How many checkpoints the mirror keeps.
        decisions: Returns the lines of course.jsonl, with any that a full disk has held up.
        in_touch: Whether `fill` could read the mirror.
        everywhere: Has every machine carry out an order, and returns their results.
    """

    def __init__(
        self, mirror: Mirror, keep: int, decisions: Callable[[], list[Record]], *, in_touch: bool = True,
        everywhere: Callable[[Order], list[dict[str, Any]]] | None = None,
    ) -> None:  # fmt: skip
        self._mirror, self._storage, self._keep, self._decisions = mirror, mirror.storage, keep, decisions
        self._everywhere = everywhere or (lambda order: [carry_out(mirror, order)])
        self._in_touch, self._state = in_touch, MirrorState.read(mirror.folder)
        self._version: Version | None = None
        self._draft = Index(self._state.run or secrets.token_hex(8))
        self._owners: set[tuple[int, str]] = set()
        self._has_committed = False
        self.prepend: Mapping[str, Callable[[bytes], None]] = {}
        """For each log that is being appended to, a function that puts earlier lines before its own."""
        self._tags = itertools.count(1)
        self._unusable: set[str] = set()
        """The checkpoints, by checksum, of which no machine has every file whole."""
        self._may_have_unfinished = True
        self.left_out = ""
        """The newest checkpoint's name, if it is one of those."""
        self.uploading: set[str] = set()
        """The checkpoints that the folder's retention must leave for now."""

    def _tag(self) -> str:
        assert self._version is not None
        return f"{self._version.term}-{self._version.token}-{next(self._tags)}"

    def claim(self) -> None:
        """Becomes the mirror's owner, unless it is already."""
        if self._version is not None:
            return
        mirror, (version, index) = self._mirror, self._mirror.read_index()
        if index is not None:
            mirror.refuse_another_run(index)
            if not self._in_touch and mirror.is_behind(version, index):
                raise Halt(
                    f"The mirror {mirror.url} can be read again, and holds a newer state of this run than the folder "
                    "had. Run the same command again to go on from the newer one."
                )
        terms = [one.term for one in indexes.versions(self._storage)]
        claim = Version(max(terms, default=0) + 1, secrets.token_hex(4))
        self._storage.write(claim.name, indexes.CLAIM)
        version, index = mirror.read_index()
        if index is not None and index.run != self._draft.run:
            raise Superseded(f"Another run has just begun at the mirror {mirror.url}. Choose another URL for this one.")
        known = {claim.owner, *([version.owner, *index.known_owners] if index else ())}
        self._owners = indexes.owners(self._storage, indexes.versions(self._storage), known)
        if index is not None and (version > Version(*self._state.version) or not self._in_touch):
            # What another trainer has added meanwhile is not this folder's past.
            own = {one.path.name for one in checkpoint_index.find(mirror.folder) if mirror.holds(one.path, index)}
            index = replace(index, checkpoints={name: index.checkpoints[name] for name in own})
        self._version, self._draft = claim._replace(number=version.number), index or Index(self._draft.run)
        self._draft = replace(
            self._draft,
            fresh=self._draft.fresh or fresh.token(),
            owners=[*map(list, sorted(self._owners))][-_OWNERS_KEPT:],
        )

    def _check_owner(self) -> list[Version]:
        assert self._version is not None
        found = indexes.versions(self._storage)
        if found and found[-1].owner > self._version.owner:
            raise Superseded(
                f"A newer trainer has taken over the run at {self._mirror.url}, so this one stops and leaves the "
                f"mirror alone. Nothing needs doing, unless that trainer was started by mistake."
            )
        if self._version._replace(number=0) not in found:
            self._version = None
            raise MirrorError("what it held has been deleted")
        return found

    def missing(self) -> list[Path]:
        """Returns what the mirror lacks of the best, the newest and one milestone."""
        draft, spoilt = self._draft.after(self._decisions()), self._mirror.spoilt
        needed = {name for name in spoilt if f"/{checkpoint_index.OUTPUTS}/" not in name}
        whole = {name: one for name, one in draft.checkpoints.items() if needed.isdisjoint(one.objects.values())}
        self._draft = draft = replace(draft, checkpoints=whole)
        found = checkpoint_index.readable(self._mirror.folder)
        listed = [one for one in found if self._is_usable(one[0].path)]
        self.left_out = next((one.path.name for one, _ in found[-1:] if not self._is_usable(one.path)), "")
        pinned = sorted(retention.pinned([retention.Retained.of(manifest) for _, manifest in listed]))
        lacking = [listed[place] for place in pinned if not self._mirror.holds(listed[place][0].path, draft)]
        # Without its best, the newest would resume with another idea of which is the best.
        first = [one.path for one, manifest in lacking if manifest.best or not manifest.milestone]
        milestones = [one.path for one, _ in lacking if one.path not in first]
        return first + milestones[-1:]

    def _is_usable(self, path: Path) -> bool:
        with suppress(OSError):
            return not self._unusable or indexes.checksum((path / MANIFEST).read_bytes()) not in self._unusable
        return False

    def upload(self, path: Path) -> int | None:
        """Uploads a checkpoint for the next commit. Returns the bytes sent, or None if it is gone or damaged."""
        self._check_owner()
        try:
            text, manifest = (path / MANIFEST).read_bytes(), checkpoint_index.read_manifest(path)
        except (Damaged, FileNotFoundError):
            return None
        held = {name: there for one in self._draft.checkpoints.values() for name, there in one.objects.items()}
        held = {name: there for name, there in held.items() if there not in self._mirror.spoilt}
        shared, tag, checksum = held.keys() & {*manifest.frozen, *manifest.outputs}, self._tag(), indexes.checksum(text)
        wanted = {name: f"checkpoints/{path.name}_{tag}/{name}" for name in manifest.files}
        for folder, names in ((checkpoint_index.FROZEN, manifest.frozen), (checkpoint_index.OUTPUTS, manifest.outputs)):
            for name in names.keys() - shared:
                wanted[name] = f"checkpoints/{folder}/{Path(name).stem}_{tag}{Path(name).suffix}"
        had_unfinished, self._may_have_unfinished = self._may_have_unfinished, True
        sent = self._everywhere({"checkpoint": path.name, "checksum": checksum, "objects": wanted})
        self._may_have_unfinished = had_unfinished
        if (unsent := wanted.keys() - set().union(*sent)) - manifest.outputs.keys() or not path.exists():
            self._unusable.add(checksum)
            return None
        wanted = {name: there for name, there in wanted.items() if name not in unsent}
        objects = (
            wanted | {name: held[name] for name in shared} | {MANIFEST: f"checkpoints/{path.name}_{tag}/{MANIFEST}"}
        )
        self._storage.write(objects[MANIFEST], text)
        stored = Stored(checksum, objects, manifest.resumable, bool(manifest.best), manifest.milestone)
        self._draft = replace(self._draft, checkpoints=self._draft.checkpoints | {path.name: stored})
        return sum(entry["bytes"] for name, entry in manifest.entries.items() if name in wanted)

    def commit(self, live_for: float) -> bool:
        """Uploads the logs and writes an index, unless no checkpoint would be left. Returns whether it has."""
        assert self._version is not None
        mirror, tag, files = self._mirror, self._tag(), dict(self._draft.files)
        lost = self._lost_among(files)
        whole = self.prepend.keys() - lost
        if self._draft.after(self._decisions()).newest() is None or not self._bring_back(lost):
            return False
        for name in (*indexes.REWRITTEN, *filter(indexes.OUTPUT.fullmatch, os.listdir(mirror.folder.path))):
            files[name] = _send_file(mirror, name, files.get(name, []), tag)
        for sent in self._everywhere({"tag": tag, "files": self._draft.files}):
            for name, segments in sent.items():
                files[name] = max(files.get(name, []), [Segment(*one) for one in segments], key=_length)
        if self._lost_among(whole):
            return False  # the folder was deleted while it was read, and this index would drop the earlier lines
        # A cut precedes its rollback in the log, so one that is read after the logs cannot be missed.
        now, index = round(time.time(), 3), self._draft.after(self._decisions()).pruned(self._keep)
        self._draft = index = replace(
            index, files={name: segments for name, segments in files.items() if segments}, time=now,
            host=socket.gethostname(), pid=os.getpid(), live_until=live_for and now + live_for,
        )  # fmt: skip
        if (newest := index.newest()) is None:
            return False
        self._version = self._version._replace(number=self._version.number + 1)
        self.note(version=list(self._version))  # first, so that the folder never seems behind its own upload
        self._storage.write(self._version.name, index.sealed())
        versions = self._check_owner()
        mirror.index, self._has_committed = index, True
        self.note(step=newest[0], time=now, error="")
        self._sweep(index, versions)
        return True

    def _lost_among(self, names: Iterable[str]) -> list[str]:
        """Returns those that the mirror has, and that no longer begin in the folder as they do there."""
        folder, files = self._mirror.folder.path, self._draft.files
        return [name for name in names if name in files and not matching(folder / name, files[name][:1])]

    def _bring_back(self, lost: list[str]) -> bool:
        """Gives a folder that was deleted in mid-run its earlier lines again. Returns False if that must wait."""
        mirror, files = self._mirror, self._draft.files
        if not self._has_committed or mirror.folder.journal.name not in lost:
            return True
        if next(jsonl.read(mirror.folder.journal), {}).get("event") in (None, "started"):
            return False  # it is yet to be set up again, or another run has taken it
        for name, prepend in self.prepend.items():
            if name in lost:
                prepend(b"".join(mirror.segments(files[name])))
        mirror.download(
            name
            for name in lost
            if name not in self.prepend
            and not name.startswith("steps/")
            and (indexes.OUTPUT.fullmatch(name) or not (mirror.folder.path / name).exists())
        )
        return True

    def note(self, **changes: Any) -> None:
        self._state = replace(self._state, run=self._draft.run, url=self._mirror.url, **changes)
        with suppress(OSError):
            self._state.write(self._mirror.folder)

    def _sweep(self, index: Index, versions: list[Version]) -> None:
        """Deletes what the index does not list, such as old checkpoints and the remains of failed uploads."""
        assert self._version is not None
        storage, own, listed = self._storage, self._version, index.objects()

        def is_garbage(name: str) -> bool:
            return name not in listed and indexes.owner_of(name) in earlier

        earlier, current = {owner for owner in self._owners if owner <= own.owner}, (own, own._replace(number=0))
        storage("remove", [one.name for one in versions if one.owner in earlier and one not in current])
        storage(
            "remove",
            [name for part in ("checkpoints", "logs") for name in storage("names_under", part) if is_garbage(name)],
        )
        if self._may_have_unfinished:
            with suppress(MirrorError):  # the credentials may not allow this
                for name, upload in storage("unfinished_uploads"):
                    if is_garbage(name):
                        storage("abort_upload", name, upload)
                self._may_have_unfinished = False
        for one in checkpoint_index.find(self._mirror.folder):
            is_stub = checkpoint_index.is_partial(one.path) and not checkpoint_index.has_tensors(one.path)
            if (
                is_stub
                and one.path.name not in index.checkpoints
                and (one.step, one.serial) < (index.newest() or (0, 0))
            ):
                checkpoint_index.remove(one.path)

    def sync(self, live_for: float = 0.0) -> list[tuple[int, int]]:
        """Makes one round of uploads and a commit. Returns the step and the bytes of each checkpoint that went up."""
        self.claim()
        before, sent = self._mirror.index, []
        try:
            paths = self.missing()
            self.uploading = {path.name for path in paths}
            if paths and before is not None and before.cuts != self._draft.cuts:  # a rollback does not wait for them
                self.commit(live_for)
            for path in paths:
                if (size := self.upload(path)) is not None:
                    sent.append((indexes.place_of(path.name)[0], size))
        except Unreadable as error:
            raise MirrorError(str(error)) from None
        finally:
            self.uploading = set()
        return sent if self.commit(live_for) else []


def _length(segments: list[Segment]) -> int:
    return sum(one.size for one in segments)
