"""Writing in the background, and telling the user how it went."""

from __future__ import annotations

import errno
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from onward.checkpoint.save_policy import LastSave, retry_delay
from onward.checkpoint.snapshot import Snapshot
from onward.checkpoint.store import SaveResult, Store, WriteError
from onward.rundir.heartbeat import Activity, Heartbeat
from onward.rundir.journal import Journal
from onward.rundir.metrics import Metrics
from onward.utils import units

_REPEAT_AFTER = 600.0
_TICK = 0.05


class AsyncWriter:
    """One write at a time. A snapshot that could not be written is kept, so that it can be tried again."""

    def __init__(self, store: Store, journal: Journal, metrics: Metrics) -> None:
        self._store, self._journal, self._metrics = store, journal, metrics
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._unsaved: list[Snapshot] = []
        self._said_at: dict[str, float] = {}
        self.last = LastSave(at=time.monotonic())
        self.safe_step: int | None = None
        """The newest step that is known to be on disk."""
        self.size = 0
        """Of this rank's last snapshot."""
        self._gave_up = False
        self.failure = ""
        """Why the last write failed, and the cure."""

    @property
    def writing(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def behind(self) -> bool:
        return bool(self._unsaved)

    @property
    def holds_a_best(self) -> bool:
        return any(snapshot.manifest.best for snapshot in self._unsaved)

    def wait(self, timeout: float | None = None) -> None:
        if self._thread is not None:
            self._thread.join(timeout)
        if (error := self._error) is not None:
            self._error = None
            raise error

    def drop_unwritten(self) -> None:
        """Call before taking a snapshot, so that memory holds one at a time. An unwritten best is worth a second."""
        self.wait()
        self._unsaved = [snapshot for snapshot in self._unsaved if snapshot.manifest.best]

    def forget_after(self, step: int) -> None:
        self.wait()
        self._unsaved = [snapshot for snapshot in self._unsaved if snapshot.step <= step]
        self.safe_step = step
        self.last = replace(self.last, step=step, at=time.monotonic())

    def submit(self, snapshot: Snapshot, stall: float) -> None:
        self.drop_unwritten()
        self.size, self._gave_up = snapshot.byte_count, False
        self._unsaved = [snapshot] if snapshot.manifest.best else [*self._unsaved, snapshot]
        if snapshot.manifest.resumable:
            self.last = replace(self.last, step=snapshot.step, at=time.monotonic())
        self._start(stall, training=True)

    def drop_live(self) -> None:
        self.wait()
        self._gave_up = any(snapshot.live for snapshot in self._unsaved)
        self._unsaved = [snapshot for snapshot in self._unsaved if not snapshot.live]

    def retry(self) -> None:
        self.wait()
        self._start(0.0, training=False)
        self.wait()

    def flush(self, patience: float, heartbeat: Heartbeat, gives_up: Callable[[bool], bool]) -> bool:
        """Returns whether the last snapshot got to disk. `gives_up` is told whether the time is over."""
        heartbeat.beat(Activity.SAVING)
        self.wait()
        deadline, tries = time.monotonic() + patience, 0
        while self.behind:
            if not tries and patience:
                step = self._unsaved[-1].step
                most = units.duration(patience)
                message = f"Step {step:,} is still in memory only: {self.failure} Waiting for up to {most}."
                self._journal.record("waiting", message, step=step)
            for _ in range(round(retry_delay(tries) / 4 / _TICK)):  # counted, so that all ranks vote as often
                if gives_up(time.monotonic() >= deadline):
                    return False
                heartbeat.beat(Activity.WAITING)
                time.sleep(_TICK)
            tries += 1
            self.retry()
        return not self._gave_up

    def _start(self, stall: float, *, training: bool) -> None:
        self._thread = threading.Thread(target=self._work, args=(stall, training), name="onward-save", daemon=True)
        self._thread.start()

    def _work(self, stall: float, training: bool) -> None:
        try:
            self._check_log("metrics.jsonl", self._metrics.sync())
            while self._unsaved:
                started, processor = time.monotonic(), time.thread_time()
                outcome = self._store.write(self._unsaved[0])
                seconds = time.monotonic() - started
                if outcome.path is None:
                    self.last = replace(self.last, at=time.monotonic(), failures=self.last.failures + 1)
                    self._report_failure(self._unsaved[-1].step, outcome, training)
                    return
                self._report_success(self._unsaved.pop(0), outcome, stall, seconds)
                self.last = replace(self.last, stall=stall + time.thread_time() - processor, write=seconds, failures=0)
        except BaseException as error:
            self._error = error

    def _worth_saying(self, topic: str) -> bool:
        now = time.monotonic()
        if now - self._said_at.get(topic, -_REPEAT_AFTER) < _REPEAT_AFTER:
            return False
        self._said_at[topic] = now
        return True

    def _report_success(self, snapshot: Snapshot, outcome: SaveResult, stall: float, seconds: float) -> None:
        step, message, topic = snapshot.step, "", ""
        if outcome.refusals:
            cause, _ = _explain(outcome.refusals[0], outcome.byte_count)
            message, topic = f"Step {step:,} was saved in the spare folder, as {outcome.path}: {cause}.", "spare"
        elif outcome.freed:
            message = f"The disk was full, so {', '.join(outcome.freed)} made room for step {step:,}."
            topic = "freed"
        if self.last.failures:
            message = f"Step {step:,} is saved: checkpoints are being written again. {message}".strip()
            self._said_at.clear()
        if snapshot.manifest.resumable:
            self.safe_step = step
        self._journal.record(
            "saved",
            message,
            aloud=self._worth_saying(topic),
            step=step,
            path=str(outcome.path),
            reason=snapshot.manifest.reason,
            bytes=outcome.byte_count,
            stall=round(stall, 4),
            seconds=round(seconds, 4),
        )
        self._check_log("journal.jsonl", self._journal.sync())

    def _check_log(self, name: str, error: OSError | None) -> None:
        if error is not None:
            message = f"{name} could not be synced ({error.strerror}), so its latest lines may be lost."
            self._journal.once(f"sync {name}", "warning", f"{message} The weights do not depend on it.")

    def _report_failure(self, step: int, outcome: SaveResult, training: bool) -> None:
        explained = [_explain(refusal, outcome.byte_count) for refusal in outcome.refusals]
        causes = "; as for the spare, ".join(cause for cause, _ in explained)
        cure = explained[0][1] + (", or pass spare= a folder on another disk." if len(explained) == 1 else ".")
        self.failure = f"{causes}. {cure}"
        if outcome.freed:
            causes += f". Deleting {', '.join(outcome.freed)} did not help, so the other checkpoints are kept"
        elif not training:
            return
        safe = "nothing is saved yet" if self.safe_step is None else f"step {self.safe_step:,} is safe"
        first = outcome.refusals[0]
        self._journal.record(
            "save_failed",
            f"Step {step:,} was not saved: {causes}. Training goes on, {safe}, and the next try is within "
            f"{units.duration(retry_delay(self.last.failures))}. {cure}",
            aloud=self._worth_saying(f"failed {first.errno}") or bool(outcome.freed),
            deleted=outcome.freed,
            step=step,
            error=errno.errorcode.get(first.errno or 0, "unknown"),
            disk=str(first.disk.mount),
            free=first.disk.free,
            needed=outcome.byte_count,
        )


def _explain(refusal: WriteError, need: int) -> tuple[str, str]:
    """The cause and the cure."""
    free, where = refusal.disk.free, f"the disk {refusal.disk.mount} under {refusal.checkpoint_dir}"
    figures = f"a checkpoint needs {units.size(need)}"
    if refusal.errno == errno.ENOSPC and free is not None and free < need:
        return f"{where} has {units.size(free)} free and {figures}", f"Free {units.size(need - free)}"
    if free is not None:
        figures = f"{units.size(free)} is free and {figures}"
    cures: dict[int | None, str] = {
        errno.ENOSPC: "Free some space or inodes there",
        errno.EDQUOT: f"Free {units.size(need)} of your quota",
        errno.EFBIG: "Raise the limit on file size (ulimit -f)",
        errno.EROFS: "Mount it writable",
        errno.EACCES: "Make the folder writable",
        errno.ENOENT: "See that the folder exists, and is the same on every machine",
    }
    return f"{where} refused it ({refusal.reason}; {figures})", cures.get(refusal.errno, "Have the disk checked")
