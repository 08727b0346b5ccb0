"""A run's folder for a loop that is not ours: saving, choosing what to resume from, heartbeats and signals."""

from __future__ import annotations

import math
import os
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from onward import units
from onward.checkpoint import tree
from onward.checkpoint.cadence import Cadence
from onward.checkpoint.saver import Saver
from onward.checkpoint.snapshot import Snapshot
from onward.checkpoint.staging import Staging
from onward.checkpoint.store import Store
from onward.checkpoint.tracked import flaw_of
from onward.errors import Halt, Stopped, UsageError, one_line
from onward.loop import recall
from onward.loop.attempt import kind_of
from onward.loop.settings import whole_number
from onward.loop.signals import Signals
from onward.policy import Policy
from onward.ranks import Ranks
from onward.record.journal import Journal
from onward.record.layout import Folder, Lock, make_folder
from onward.record.metrics import Metrics
from onward.record.pulse import Phase, Pulse, import_facts

Capture = Callable[[], dict[str, Any]]
"""Returns the state, with the weights under "model". Every rank calls it."""
Place = str | os.PathLike[str]


def _notes_on(weights: Any) -> Any:
    return {"kind": "module", "metadata": dict(getattr(weights, "_metadata", {}))}


@dataclass(frozen=True)
class Keeping:
    folder: Folder
    cadence: Cadence
    keep: int
    spare: Path | None
    policy: Policy

    @classmethod
    def of(cls, directory: Place, every: int | str, keep: int, spare: Place | None, policy: Policy | None) -> Keeping:
        folder = Folder(Path(os.environ.get("ONWARD_DIR") or directory).expanduser().absolute())
        second = None if spare is None else Path(spare).expanduser().absolute()
        return cls(folder, Cadence.parse(every), whole_number(keep, "keep", 1), second, policy or Policy())


class Vault:
    """The first rank writes, so the ranks must hold the same weights."""

    def __init__(self, keeping: Keeping, owner: str) -> None:
        folder, self._keeping, self._owner = keeping.folder, keeping, owner
        self.ranks = ranks = Ranks()
        self.journal = Journal(folder, ranks.rank, ranks.world)
        self._metrics, self._pulse = Metrics(folder.metrics, writes=ranks.first), Pulse()
        self.signals = Signals(aloud=ranks.first, before_sudden_exit=lambda: None)
        self.signals.deferring, self._wanted, self._step, self._epoch = True, False, 0, 0
        store = Store(folder, keeping.keep, keeping.spare, Ranks(alone=True))
        self._saver, store.progress = Saver(store, self.journal, self._metrics), self._pulse.beat
        self._staging = Staging()
        with ExitStack() as stack:
            for close in (self._staging.close, self.journal.close, self._metrics.close, self.signals.remove):
                stack.callback(close)
            if ranks.first:
                make_folder(folder.path)
                (lock := Lock(folder.trainer_lock)).acquire()
                stack.callback(lock.release)
            self._pulse.connect(
                ranks.rank, directory=str(folder.path), world=ranks.world, imports=import_facts(torch.__file__)
            )
            self.journal.listeners.append(self._pulse.relay)
            self.recalled = self._recall()
            if ranks.first:
                store.open()
            self._stack = stack.pop_all()

    def _recall(self) -> dict[str, Any] | None:
        folder = self._keeping.folder
        stored, damage = recall.to_resume(folder, self.ranks)
        if stored is None:
            self.journal.record("started", step=0, config={"trainer": self._owner})
            self._metrics.rewind(0, {"latest": {}, "at_step": 0})
            return None
        if (stored.state["config"] or {}).get("trainer") != self._owner:
            raise UsageError(f"{folder.path} was not written under {self._owner}. Choose another folder.")
        recall.pass_over(damage, stored.checkpoint, self.journal, self.ranks)
        self._step, self._epoch = stored.manifest["step"], stored.manifest["epoch"]
        message = f"Resuming {folder.path} at step {self._step:,}, epoch {self._epoch:,}."
        self.journal.record("resumed", message, step=self._step, epoch=self._epoch, path=str(stored.checkpoint.path))
        self._saver.forget_after(self._step)
        self._metrics.rewind(self._step, stored.state["metrics"])
        state: dict[str, Any] = tree.revive(stored.state["tracked"])
        return state

    def beat(self, step: int | None = None, epoch: int = 0) -> None:
        if step is not None:
            self._step, self._epoch = step, epoch
        self._pulse.move(Phase.BODY, self._step, self._epoch, 0)

    def log(self, values: Mapping[str, Any]) -> None:
        numbers = {
            name: float(one)
            for name, one in values.items()
            if isinstance(one, int | float) or (isinstance(one, torch.Tensor) and one.numel() == 1)
        }
        if numbers:
            self._metrics.append(self._step, self._epoch, numbers)

    def offer(self, capture: Capture | None) -> None:
        """Between two steps. With no `capture` this is no place to save, and a save that is due waits for one."""
        saver = self._saver
        first_save = saver.safe_step is None and not saver.last.failures
        due = first_save or self._keeping.cadence.due(self._step, time.monotonic(), saver.last, writing=saver.writing)
        self._wanted |= self.ranks.first and due
        if capture is not None:
            wanted, stop = self.ranks.highest([self._wanted, self.signals.received])
            if wanted or stop:
                self._save(capture, "signal" if stop else "cadence")
            if first_save:
                saver.wait()
            if stop:
                raise Stopped(stop, saved=self._flush(self._keeping.policy.stop_wait))

    def _save(self, capture: Capture, reason: str) -> None:
        self._pulse.beat(Phase.SAVING)
        self._saver.clear_the_way()
        started, state, self._wanted = time.monotonic(), capture(), False
        weights = {name: one for name, one in state["model"].items() if isinstance(one, torch.Tensor)}
        spoilt = [
            name
            for name, one in weights.items()
            if one.is_floating_point() and not math.isfinite(one.sum()) and flaw_of(one) == "NaN"
        ]
        if self.ranks.any(bool(spoilt)):
            raise Halt(
                f"Halted at step {self._step:,}: the weights are NaN ({units.some(spoilt, 3)}), and were not saved. "
                "Lower the learning rate or mend the data, and run again to go on from the last checkpoint."
            )
        if self.ranks.first:
            metrics = self._metrics.mark(self._step)
            facts: dict[str, Any] = {
                "step": self._step,
                "epoch": self._epoch,
                "batch": 0,
                "loop": 0,
                "time": round(time.time(), 3),
            }
            facts |= {
                "reason": reason,
                "resumable": True,
                "best": None,
                "milestone": False,
                "metrics": metrics["latest"],
            }
            notes = {name: {"kind": "object"} for name in state} | {"model": _notes_on(state["model"])}
            whole = {"tracked": state, "notes": notes, "config": {"trainer": self._owner}, "metrics": metrics}
            snapshot = Snapshot.take(whole, facts, staging=self._staging)
            self._saver.submit(snapshot, time.monotonic() - started)

    def _flush(self, patience: float) -> bool:
        stopping = self.signals.received
        return self.ranks.from_first(
            self._saver.flush(patience, self._pulse, lambda late: late or self.signals.received != stopping)
        )

    def finish(self, capture: Capture) -> None:
        self._save(capture, "end")
        if not self._flush(self._keeping.policy.disk_wait):
            raise Halt(f"Training is done, but its result could not be saved: {self._saver.trouble} Then run again.")

    def close(self, error: BaseException | None) -> None:
        place: dict[str, Any] = {"step": self._step, "epoch": self._epoch}
        with self._stack:
            self._saver.wait()
            if error is None:
                self.journal.record(ending := "finished", **place)
            elif isinstance(error, Stopped):
                name = signal.Signals(error.signal_number).name
                message = f"Stopped by {name}. The same command resumes from step {self._saver.safe_step or 0:,}."
                self.journal.record(ending := "stopped", message, **place, signal=name, saved=error.saved)
            elif isinstance(error, Halt):
                self.journal.record(ending := "halted", str(error), aloud=False, **place)
            else:
                ending = kind_of(error, self.ranks.world)
                self.journal.record("crashed", own=True, **place, kind=ending, error=one_line(error))
            self._pulse.note(ending=ending, error=one_line(error) if error else "", saved=self._saver.safe_step)
            self._pulse.beat(Phase.ENDED)
