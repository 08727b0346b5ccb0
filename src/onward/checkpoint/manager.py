"""`CheckpointManager`: taking snapshots and writing them in the background."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from onward.checkpoint.frozen import FrozenWeights
from onward.checkpoint.save_policy import LastSave, retry_delay
from onward.checkpoint.save_reports import SaveReporter
from onward.checkpoint.snapshot import Snapshot
from onward.checkpoint.staging import Staging
from onward.checkpoint.store import Store
from onward.distributed.comm import Communicator
from onward.rundir import checkpoint_index
from onward.rundir.checkpoint_index import Checkpoint, Damaged, Manifest
from onward.rundir.journal import Journal
from onward.rundir.layout import Folder
from onward.rundir.metrics import Metrics
from onward.state.flaws import CheckedCopies
from onward.state.serialization import Encoder
from onward.utils import units
from onward.utils.memory import Memory

_TICK = 0.05
_SURELY_FITS = 1 << 26


class CheckpointManager:
    """Writes one snapshot at a time on a thread. A snapshot that could not be written is kept for another try.

    Args:
        folder: The run's folder.
        keep: How many checkpoints to keep.
        spare: A second folder, for when the first refuses a checkpoint.
        journal: Where saves and failures are recorded.
        metrics: The metrics' log, which is synced before each write.
        frozen: What picks the tensors that checkpoints share.
        leader: The lowest rank that shares this one's folder.
        uploading: Returns the names of the checkpoints that are on their way to the mirror.
        progress: Called from the thread after each block that is written.
    """

    def __init__(
        self, folder: Folder, keep: int, spare: Path | None, journal: Journal, metrics: Metrics,
        progress: Callable[[], None], frozen: FrozenWeights, leader: int,
        uploading: Callable[[], Container[str]],
    ) -> None:  # fmt: skip
        self.folder, self.frozen = folder, frozen
        self._comm = Communicator(leader=leader)  # the thread's collectives must not pair with the trainer's
        self.store = Store(folder, keep, spare, self._comm, progress, uploading)
        self._journal, self._metrics, self._reporter = journal, metrics, SaveReporter(journal)
        self._staging, self._memory = Staging(self._note_blocking), Memory()
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._unwritten: list[Snapshot] = []
        self._last_size, self._gave_up = 0, False
        self.last = LastSave(at=time.monotonic())
        self.safe_step: int | None = None
        """The newest step that is known to be on disk."""

    @property
    def writing(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def behind(self) -> bool:
        """Whether a snapshot is in memory only."""
        return bool(self._unwritten)

    @property
    def all_written(self) -> bool:
        """Whether no snapshot is left to write, and the last one was not given up."""
        return not (self.behind or self._gave_up)

    @property
    def holds_a_best(self) -> bool:
        return any(snapshot.manifest.best for snapshot in self._unwritten)

    @property
    def failure(self) -> str:
        """Why the last write failed, and the cure."""
        return self._reporter.failure

    def _note_blocking(self, why: str) -> None:
        then = "No checkpoint is made of that copy, and from now on training waits for a plain one."
        self._journal.record("warning", f"{why}. {then}", own=True, cause="snapshot")

    def copy_fits(self, expected_bytes: int) -> bool:
        """Tells whether memory has room for a copy of the state."""
        need = max(self._last_size, expected_bytes)
        return need < _SURELY_FITS or self._memory.room()[0] + self._staging.spare_bytes > 1.1 * need

    def snapshot(
        self,
        state: dict[str, Any],
        manifest: Manifest,
        comm: Communicator,
        *,
        live: bool,
        checked: CheckedCopies | None,
    ) -> Snapshot:
        """Copies the state, or with `live` only refers to it. All ranks of `comm` call this together."""
        if live:
            self._staging.close()
        snapshot = Snapshot.take(
            state, manifest, comm, live=live, staging=self._staging, frozen=self.frozen, checked=checked
        )
        files = [
            one
            if live or one.is_a_copy or one.is_in(self.folder.checkpoints)
            else replace(one, contents=Staging().copy(one.contents))
            for one in snapshot.frozen
        ]
        return replace(snapshot, frozen=files)

    def mend_frozen(self, state: dict[str, Any], checkpoints: Iterable[Checkpoint]) -> bool:
        """Writes the frozen weights of damaged checkpoints again, if the script has loaded the very same ones."""
        (encoder := Encoder()).encode(state)
        file, mended = FrozenWeights(self.frozen.candidates).among(encoder), set[Path]()
        for path in (checkpoint.path for checkpoint in checkpoints if file):
            with suppress(Damaged, OSError):
                manifest = checkpoint_index.read_manifest(path)
                if file and file.name in manifest.frozen and path.parent not in mended:
                    try:
                        checkpoint_index.verify_file(path, manifest, file.name)
                    except Damaged as damage:
                        file.write(path)
                        mended.add(path.parent)
                        message = (
                            f"The frozen weights were damaged ({damage}), and are written again from the script's."
                        )
                        self._journal.record("notice", message, own=True)
        return bool(mended)

    def submit(self, snapshot: Snapshot, stall: float) -> None:
        """Starts to write a snapshot, for which training has stood still for `stall` seconds."""
        self.drop_unwritten()
        self._last_size, self._gave_up = snapshot.byte_count, False
        self._unwritten = [snapshot] if snapshot.manifest.best else [*self._unwritten, snapshot]
        if snapshot.manifest.resumable:
            self.last = replace(self.last, step=snapshot.step, at=time.monotonic())
        self._start(stall, training=True)

    def wait(self, timeout: float | None = None) -> None:
        """Waits for the write in progress, and raises any bug that the thread has met."""
        if self._thread is not None:
            self._thread.join(timeout)
        error, self._error = self._error, None
        if error is not None:
            raise error

    def drop_unwritten(self) -> None:
        """Frees the memory of snapshots that could not be written, except a best one, which nothing replaces."""
        self.wait()
        self._unwritten = [snapshot for snapshot in self._unwritten if snapshot.manifest.best]

    def drop_live(self) -> None:
        """Waits for a live snapshot's write and forgets it, since training is about to change its tensors."""
        self.wait()
        self._gave_up = any(snapshot.live for snapshot in self._unwritten)
        self._unwritten = [snapshot for snapshot in self._unwritten if not snapshot.live]
        self.last = replace(self.last, stall=self.last.write)

    def go_on_from(self, checkpoint: Checkpoint) -> None:
        """Makes that checkpoint the newest one known, after a resume or a rollback."""
        self.wait()
        self._unwritten = [snapshot for snapshot in self._unwritten if snapshot.step <= checkpoint.step]
        self.safe_step = checkpoint.step
        self.last = replace(self.last, step=checkpoint.step, at=time.monotonic())

    def flush(self, patience: float, gives_up: Callable[[bool], bool]) -> bool:
        """Tries until the last snapshot is on disk, and returns whether it is.

        Args:
            patience: How many seconds to wait for room.
            gives_up: Is told whether that time is over, twenty times a second, and says whether to stop.
        """
        self.wait()
        deadline, tries = time.monotonic() + patience, 0
        while self.behind:
            if not tries and patience:
                step, most = self._unwritten[-1].step, units.duration(patience)
                message = f"Step {step:,} is still in memory only: {self.failure} Waiting for up to {most}."
                self._journal.record("waiting", message, step=step)
            for _ in range(round(retry_delay(tries) / 4 / _TICK)):  # counted, so that all ranks ask as often
                if gives_up(time.monotonic() >= deadline):
                    return False
                time.sleep(_TICK)
            tries += 1
            self._start(0.0, training=False)
            self.wait()
        return self.all_written

    def _start(self, stall: float, *, training: bool) -> None:
        self._thread = threading.Thread(target=self._write, args=(stall, training), name="onward-save", daemon=True)
        self._thread.start()

    def _write(self, stall: float, training: bool) -> None:
        try:
            self._reporter.check_log("metrics.jsonl", self._metrics.sync())
            while self._unwritten:
                started, processor, failures = time.monotonic(), time.thread_time(), self.last.failures
                result = self.store.write(self._unwritten[0])
                seconds = time.monotonic() - started
                if result.path is None:
                    self.last = replace(self.last, at=time.monotonic(), failures=failures + 1)
                    self._reporter.failed(
                        self._unwritten[-1].step, result, self.safe_step, failures + 1, training=training
                    )
                    return
                if self._unwritten[0].manifest.resumable:
                    self.safe_step = self._unwritten[0].step
                self._reporter.saved(self._unwritten.pop(0), result, stall, seconds, had_failed=bool(failures))
                self.last = replace(self.last, stall=stall + time.thread_time() - processor, write=seconds, failures=0)
        except BaseException as error:
            self._error = error

    def close(self) -> None:
        self._staging.close()
        if not self.writing:
            self._comm.close()
