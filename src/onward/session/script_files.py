"""`ScriptFiles`: a session's part in keeping the files that its script writes."""

from __future__ import annotations

import gc
import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import IO, Any

from onward.checkpoint.loading import LoadedCheckpoint
from onward.distributed.comm import Communicator
from onward.errors import Halt
from onward.outputs import dated_folders, diversion, overlay, watch
from onward.outputs.restoring import Restoration
from onward.outputs.scope import Scope, is_model, within
from onward.outputs.storing import Capture, Stored
from onward.rundir import journal, ledger, listing, set_aside
from onward.rundir.checkpoint_index import Damaged
from onward.rundir.ledger import Entry, Ledger, When
from onward.rundir.listing import Listing
from onward.rundir.records import Records
from onward.rundir.set_aside import Batch, shown
from onward.session.settings import Settings
from onward.utils import units


class ScriptFiles:
    """Each rank keeps and restores what it writes itself. All ranks call `capture` and `restore` together."""

    def __init__(self, settings: Settings, comm: Communicator, records: Records, exit_stack: ExitStack) -> None:
        self._comm, self._records, self._journal, folder = comm, records, records.journal, records.folder
        overlay.begin(folder.path)
        scope = Scope.now(settings.outputs, settings.exclude)
        scope.run = os.path.realpath(folder.path)
        scope.declare(settings.declared)
        scope.declare(scope.scanned)
        scope.scanned = [*scope.scanned, os.path.join(scope.run, listing.PROCESSOR)] if self._comm.is_main else []
        own = (settings.spare, (settings.mirror or "").startswith("file://") and str(settings.mirror)[7:])
        scope.foreign = [path for one in own if one and not within(scope.here, path := os.path.realpath(one))]
        self._watch = watch.current()
        self._stored: dict[str, Stored] = {}
        self._last: Capture | None = None
        self.left: list[str] | None = None
        """The files that the last restore could not make as they were, or None if its checkpoint keeps no files."""
        self._watch.turn_to(Ledger(folder.ledger), scope)
        for stream, path in _opened_unseen(self._watch):
            self._watch.adopt(stream, diversion.redirect(stream, path))
        exit_stack.callback(self._close)
        for root in (folder.path, folder.path.parent) if self._comm.leads else ():
            if (batch := set_aside.unhide(root)) and batch.origins:
                self._journal.record(
                    "notice", f"The script has written {batch.summary()} anew. The old is in {shown(batch.path)}."
                )
        if diversion.active and os.sep not in diversion.active[0].diverted:
            names = units.some(sorted(map(shown, diversion.active[0].diverted)), 3)
            message = (
                f"What this fork writes to {names} goes to {shown(diversion.active[0].root)}, so that its parent's "
                "files stay."
            )
            self._journal.record("notice", message)

    def _close(self) -> None:
        self._watch.when, self._watch.before_model = When.AFTER, lambda: None
        if self._last is not None:
            self._warn()

    def begin(self) -> None:
        """Notes that what the script writes from now on is the work of training."""
        self._watch.flush()
        self._watch.when = When.DURING

    def before_model(self, check: Callable[[], None]) -> None:
        """Has `check` called before the script saves a model, from the checkpoint's place until the session ends."""
        self._watch.before_model = lambda: check() if self._watch.when == When.DURING else None

    @property
    def saved_model_at(self) -> float:
        return self._watch.saved_model_at

    def note_step(self) -> None:
        self._watch.note_step()

    def expect_weights(self, size: int) -> None:
        """Is told how many bytes are trained. A checkpoint may have them in half precision, or one network of two."""
        self._watch.least_checkpoint = size // 10

    def keeps(self, folder: str) -> bool:
        """Tells whether the last restore has made a folder of logs as it was at the checkpoint."""
        path = diversion.on_disk(os.path.realpath(folder))
        is_kept = "://" not in folder and self._watch.counts(path, folder=True)
        return is_kept and self.left is not None and not any(within(one, path) for one in self.left)

    def capture(self) -> Capture:
        self._watch.flush()
        self._comm.any(False)  # several ranks may write to one log
        self._warn()
        self._last = Capture.take(self._watch, self._stored)
        return self._last

    def _warn(self) -> None:
        once = self._journal.once
        if self._last is not None and self._last.lost:
            message = (
                f"A checkpoint could not keep {units.some(self._last.lost, 3)}, for lack of room or since it changed "
                "while it was read. The next one tries again."
            )
            once("outputs lost", "warning", message, own=True)
        if outside := self._watch.outside:
            message = (
                f"The script saves {outside[0]} outside the folders that it is known to use, so a resume elsewhere "
                f"would lack it. To keep it, add --outputs {os.path.dirname(outside[0])}."
            )
            once("outputs outside", "warning", message, own=True)
        if self._watch.overflowed:
            message = (
                f"The script has written more than {watch.MOST_FILES:,} files, and checkpoints keep only models and "
                "logs beyond those, up to as many again. Leave out what need not be kept, with --exclude."
            )
            once("outputs overflow", "warning", message, own=True)

    def restore(self, stored: LoadedCheckpoint, *, overwrites: bool, cuts: bool) -> None:
        """Puts back what is missing. The arguments are those of `Restoration`."""
        comm, manifest, path = self._comm, stored.manifest, stored.checkpoint.path
        if not (ranks := listing.ranks_in(manifest)):
            return
        self._watch.flush()
        own, halt = Listing(), ""
        try:
            for rank in ranks[comm.rank :: comm.world]:
                found = listing.read(path, manifest, rank)
                own = Listing(found.files | own.files, found.folders | own.folders, found.links | own.links)
        except Damaged as damage:
            self._journal.inexact(f"the script's files cannot be put back, since {damage}", manifest.step, own=True)
            overwrites = cuts = False
        except Halt as error:
            halt = str(error)
        parts = comm.all_gather(([*own.files, *own.folders], overwrites, cuts))
        listed, left = [name for names, _, _ in parts for name in names], []
        overwrites, cuts = all(part[1] for part in parts), all(part[2] for part in parts)
        busy = comm.all_gather(bool(own.files or own.folders or comm.leads))
        for turn in (rank for rank, has_work in enumerate(busy) if has_work):  # several may share a file
            if turn == comm.rank and not halt:
                aside = Batch(self._records.folder, f"after-step-{manifest.step}")
                entries = ledger.read(self._records.folder.ledger)
                if self._watch.when == When.BEFORE and self._join_dated_folders(own, entries, aside):
                    entries = ledger.read(self._records.folder.ledger)
                work = Restoration(self._watch, self._stored, path, manifest, entries, aside, overwrites, cuts)
                try:
                    if comm.leads:
                        work.take_back(listed)
                    work.put_back(own)
                except Halt as error:
                    halt = str(error)
                left = [*work.left, *work.missing]
                self._report(work)
            comm.any(False)
        if halt := max(comm.all_gather(halt)):
            raise Halt(halt)
        self.left = left if cuts else None
        for stream, _ in self._watch.open_files():
            with suppress(OSError, ValueError):
                stream.seek(0, os.SEEK_END)

    def _join_dated_folders(self, own: Listing, entries: dict[str, Entry], aside: Batch) -> bool:
        """Returns whether it has moved any files."""
        for new, old in (joined := dated_folders.join(self._watch, own, entries, aside)):
            message = f"The script now names {shown(new)}, which has been made a link to the run's {shown(old)}."
            self._journal.record("notice", message, own=True)
        return bool(joined)

    def _report(self, work: Restoration) -> None:
        step, record = work.manifest.step, self._journal.record
        if work.aside.origins:
            message = (
                f"What the script wrote to {work.aside.summary()} after step {step:,} is set aside in "
                f"{shown(work.aside.path)}."
            )
            record("notice", message, step=step, own=True, set_aside=str(work.aside.path))
            set_aside.prune(self._records.folder)
        if work.returned:
            record("restored", step=step, own=True, files=len(work.returned))
        if work.left and work.overwrites:
            names = units.some(sorted(map(shown, work.left)), 3)
            self._journal.once(
                names, "notice", f"Something else has also written to {names}, so that is left as it is.", own=True
            )
        for path, why in work.missing.items():
            if is_model(path):
                self._journal.inexact(f"the script's {shown(path)} cannot be put back, since {why}", step, own=True)
        if others := [shown(path) for path in work.missing if not is_model(path)]:
            message = f"These of the script's files cannot be put back: {units.some(others, 3)}."
            self._journal.once(message, "warning", message, own=True)

    def had_finished(self, stored: LoadedCheckpoint) -> bool:
        """Tells whether the run finished at this checkpoint, so that later files are its results."""
        could = self._comm.is_main and stored.manifest.reason == "end"
        return self._comm.broadcast(could and journal.has_finished(self._records.folder, stored.manifest.step))


def _opened_unseen(seen: watch.Watch) -> Iterator[tuple[IO[Any], str]]:
    """Yields the files that the script opened for writing before Onward was there to see it."""
    known, found = {stream.fileno() for stream, _ in seen.open_files()} | {0, 1, 2}, {}
    import psutil

    with suppress(psutil.Error, OSError):
        for file in psutil.Process().open_files():
            if file.fd not in known and getattr(file, "mode", "w") in ("w", "a", "a+") and seen.counts(file.path):
                found[file.fd] = file.path
    for kind in (io.TextIOWrapper, io.BufferedWriter) if found else ():
        for stream in (one for one in gc.get_objects() if type(one) is kind):
            with suppress(OSError, ValueError):
                if (descriptor := stream.fileno()) in found and stat.S_ISREG(os.fstat(descriptor).st_mode):
                    yield stream, found.pop(descriptor)
