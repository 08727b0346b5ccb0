"""A run's folder for a loop that is not ours: saving, choosing what to resume from, heartbeats and signals."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from onward.checkpoint import resume
from onward.checkpoint.async_writer import AsyncWriter
from onward.checkpoint.save_policy import SavePolicy
from onward.checkpoint.snapshot import Snapshot
from onward.checkpoint.staging import Staging
from onward.checkpoint.store import Store
from onward.core.session import kind_of
from onward.core.settings import whole_number
from onward.core.signals import Signals
from onward.distributed.comm import Communicator
from onward.errors import Halt, Stopped, UsageError, one_line
from onward.policy import Policy
from onward.rundir import naming
from onward.rundir.checkpoint_index import Manifest
from onward.rundir.heartbeat import Activity, Heartbeat, TrainerInfo, import_facts
from onward.rundir.journal import Journal
from onward.rundir.layout import Folder
from onward.rundir.metrics import Metrics
from onward.rundir.ownership import Ownership
from onward.state import serialization
from onward.state.attribute_scan import AttributeScan, spell
from onward.state.attributes import Attributes
from onward.state.tracked import flaws_among
from onward.utils import digests, pytree, units

Capture = Callable[[], dict[str, Any]]
"""Returns the state, with the weights under "model". Every rank calls it."""
Place = str | os.PathLike[str]
_USED_OF_POLICY = ("disk_wait", "stop_wait", "rank_wait")


def _notes_on(weights: Any) -> Any:
    return {"kind": "module", "metadata": dict(getattr(weights, "_metadata", {}))}


@dataclass(frozen=True)
class Keeping:
    owner: str
    folder: Folder
    save_policy: SavePolicy
    keep: int
    spare: Path | None
    policy: Policy
    asked: Path

    @classmethod
    def of(
        cls, owner: str, directory: Place, every: int | str, keep: int, spare: Place | None, policy: Policy | None
    ) -> Keeping:
        folder = Folder(naming.claim(directory, {"trainer": owner}))
        second = None if spare is None else Path(spare).expanduser().absolute()
        return cls(
            owner,
            folder,
            SavePolicy.parse(every),
            whole_number(keep, "keep", 1),
            second,
            policy or Policy(),
            naming.absolute(directory),
        )


class Vault:
    """The first rank writes, so the ranks must hold the same weights."""

    def __init__(self, keeping: Keeping) -> None:
        folder, self._keeping, self._owner = keeping.folder, keeping, keeping.owner
        self.comm = comm = Communicator()
        self.journal = Journal(folder, comm.rank, comm.world)
        self._metrics, self._heartbeat = (
            Metrics(folder.metrics, writes=comm.is_main),
            Heartbeat(
                TrainerInfo(
                    comm.rank,
                    comm.world,
                    str(folder.path),
                    naming.claimed_folders()[:100],
                    import_facts(torch.__file__),
                )
            ),
        )
        self.signals = Signals(aloud=comm.is_main, before_sudden_exit=lambda: None)
        self.signals.deferring, self._wanted, self._step, self._epoch = True, False, 0, 0
        store = Store(folder, keeping.keep, keeping.spare, Communicator(alone=True))
        self._writer, store.progress = AsyncWriter(store, self.journal, self._metrics), self._heartbeat.beat
        self._staging = Staging()
        self._model: torch.nn.Module | None = None
        self._attributes: Attributes | None = None
        self._buffers: dict[str, str] = {}
        self._excused: dict[str, str] = {}
        self._unstored: list[str] = []
        """What training has changed in the model, and the framework's checkpoint does not hold."""
        self._doubts: list[str] = []
        self._rates: list[float] = []
        with ExitStack() as stack:
            for close in (self._staging.close, self.journal.close, self._metrics.close, self.signals.remove):
                stack.callback(close)
            stack.callback(comm.close)
            comm.watch_stragglers(keeping.policy.rank_wait, self.journal.straggler)
            self._ownership = Ownership(folder, self.journal)
            if comm.is_main:
                stack.callback(self._ownership.release)
                self._ownership.acquire()
            self.journal.listeners.append(self._heartbeat.relay)
            self.recalled = self._recall()
            self._warn_of_policy()
            if comm.is_main:
                store.open()
            self._stack = stack.pop_all()

    def _recall(self) -> dict[str, Any] | None:
        folder = self._keeping.folder
        stored, damage = resume.to_resume(folder, self.comm)
        if stored is None:
            self.journal.record("started", step=0, config={"trainer": self._owner}, asked=self._keeping.asked)
            self._metrics.rewind(0, {"latest": {}, "at_step": 0})
            return None
        if (stored.state["config"] or {}).get("trainer") != self._owner:
            raise UsageError(f"{folder.path} was not written under {self._owner}. Choose another folder.")
        resume.pass_over(damage, stored.checkpoint, self.journal, self.comm)
        self._step, self._epoch = stored.manifest.step, stored.manifest.epoch
        message = f"Resuming {folder.path} at step {self._step:,}, epoch {self._epoch:,}."
        self.journal.record("resumed", message, step=self._step, epoch=self._epoch, path=str(stored.checkpoint.path))
        self._writer.forget_after(self._step)
        self._metrics.rewind(self._step, stored.state["metrics"])
        self._unstored, self._rates = list(stored.state.get("unstored", ())), list(stored.state.get("rates", ()))
        if self._unstored:
            self.doubt(f"{self._owner} does not store {units.some(self._unstored, 3)}, which training had changed")
        if stored.state.get("world", self.comm.world) != self.comm.world:
            self.doubt(f"the number of ranks was {stored.state['world']} and is now {self.comm.world}")
        state: dict[str, Any] = serialization.revive(stored.state["tracked"])
        return state

    def _warn_of_policy(self) -> None:
        policy = self._keeping.policy
        ignored = [one.name for one in fields(policy) if getattr(policy, one.name) != one.default]
        if ignored := [name for name in ignored if name not in _USED_OF_POLICY]:
            message = (
                f"Policy({', '.join(f'{name}=...' for name in ignored)}) has no effect under {self._owner}, where "
                f"Onward examines no step and no sample. Only {', '.join(_USED_OF_POLICY)} apply."
            )
            self.journal.record("warning", message)

    def doubt(self, reason: str) -> None:
        """Says why this resume is not exact, once it takes a step. A finished run that is only loaded stays exact."""
        self._doubts.append(reason)

    def declare_rates(self, declared: list[float]) -> None:
        """Takes the learning rates that the script has set, before the stored ones are loaded over them."""
        before = self._rates = self._rates or declared
        if before != declared:
            message = (
                f"The script's learning rate is now {units.some([f'{rate:g}' for rate in declared])}, but "
                f"{self._owner} goes on with the stored schedule, which began at "
                f"{units.some([f'{rate:g}' for rate in before])}. To use the new rate, choose another folder."
            )
            self.journal.record("warning", message, step=self._step)

    def watch(self, model: torch.nn.Module) -> None:
        """Notes how the model stands before training, to tell what becomes non-finite and what is not stored."""
        self._model, held = model, {id(one): one for one in [*model.parameters(), *model.buffers()]}
        self._attributes = Attributes("model", model, lambda: AttributeScan(held))
        self._buffers = {name: digests.of(one) for name, one in self._unsaved_buffers().items()}
        weights = pytree.arrays(model.state_dict(), "model")
        self._excused = {name: flaw for name, flaw in flaws_among(weights).items() if flaw != "NaN"}

    def _unsaved_buffers(self) -> dict[str, torch.Tensor]:
        assert self._model is not None
        saved = self._model.state_dict().keys()
        return {name: one for name, one in self._model.named_buffers() if name not in saved}

    def _look_for_unstored(self) -> None:
        if self._attributes is None:
            return
        # A framework keeps its own business in attributes whose names begin with an underscore.
        changes = self._attributes.changes()
        routes = [route for route, change in changes.items() if change[0] != "replaced"]
        names = [spell("model", route) for route in routes if not any(str(key).startswith("_") for key in route)]
        buffers = self._unsaved_buffers().items()
        names += [f"model.{name}" for name, one in buffers if digests.of(one) != self._buffers.get(name)]
        if new := [name for name in names if name not in self._unstored]:
            self._unstored += new
            message = (
                f"Training changes {units.some(new, 3)}, which {self._owner} does not store, so a resume would start "
                "it afresh. If the weights depend on it, register it as a persistent buffer."
            )
            self.journal.record("warning", message, step=self._step, untracked=", ".join(new))

    def beat(self, step: int | None = None, epoch: int = 0) -> None:
        if step is not None:
            while self._doubts:
                self.journal.inexact(self._doubts.pop(0), self._step)
            self._step, self._epoch = step, epoch
        self._heartbeat.move(Activity.BODY, self._step, self._epoch, 0)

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
        writer = self._writer
        first_save = writer.safe_step is None and not writer.last.failures
        due = first_save or self._keeping.save_policy.due(
            self._step, time.monotonic(), writer.last, writing=writer.writing
        )
        self._wanted |= self.comm.is_main and (self._ownership.mend(self._step, time.monotonic(), at_once=due) or due)
        if capture is not None:
            wanted, stop = self.comm.all_reduce_max([self._wanted, self.signals.received])
            if wanted or stop:
                self._save(capture, "signal" if stop else "cadence")
            if first_save:
                writer.wait()
            if stop:
                raise Stopped(stop, saved=self._flush(self._keeping.policy.stop_wait))

    def _save(self, capture: Capture, reason: str) -> None:
        self._heartbeat.beat(Activity.SAVING)
        self._writer.drop_unwritten()
        started, state, self._wanted = time.monotonic(), capture(), False
        # A scheduler's best loss begins as infinite, so only the weights and the optimizers' state are checked.
        optimizers = state.get("optimizer") or state.get("trainer", {}).get("optimizer_states")
        leaves = [*pytree.leaves(state["model"], "model"), *pytree.leaves(optimizers, "optimizer")]
        flaws = flaws_among((name, one) for name, one in leaves if isinstance(one, torch.Tensor))
        spoilt = [f"{name} is {flaw}" for name, flaw in flaws.items() if self._excused.get(name) != flaw]
        self._look_for_unstored()
        if spoilt := max(self.comm.all_gather(spoilt)):
            raise Halt(
                f"Halted at step {self._step:,}: {units.some(spoilt, 3)}, so nothing was saved. "
                "Lower the learning rate or mend the data, and run again to go on from the last checkpoint."
            )
        if self.comm.is_main:
            metrics = self._metrics.mark(self._step)
            facts = Manifest(
                self._step, self._epoch, time=round(time.time(), 3), reason=reason, metrics=metrics["latest"]
            )
            notes = {name: {"kind": "object"} for name in state} | {"model": _notes_on(state["model"])}
            whole: dict[str, Any] = {"tracked": state, "notes": notes, "metrics": metrics, "world": self.comm.world}
            whole |= {"unstored": self._unstored, "rates": self._rates, "config": {"trainer": self._owner}}
            snapshot = Snapshot.take(whole, facts, staging=self._staging)
            self._writer.submit(snapshot, time.monotonic() - started)

    def _flush(self, patience: float) -> bool:
        stopping = self.signals.received
        return self.comm.broadcast(
            self._writer.flush(patience, self._heartbeat, lambda late: late or self.signals.received != stopping)
        )

    def finish(self, capture: Capture) -> None:
        self._save(capture, "end")
        if not self._flush(self._keeping.policy.disk_wait):
            raise Halt(f"Training is done, but its result could not be saved: {self._writer.failure} Then run again.")

    def close(self, error: BaseException | None) -> None:
        place: dict[str, Any] = {"step": self._step, "epoch": self._epoch}
        with self._stack:
            self._writer.wait()
            if error is None:
                self.journal.record(ending := "finished", **place)
            elif isinstance(error, Stopped):
                name = signal.Signals(error.signal_number).name
                message = f"Stopped by {name}. The same command resumes from step {self._writer.safe_step or 0:,}."
                self.journal.record(ending := "stopped", message, **place, signal=name, saved=error.saved)
            elif isinstance(error, Halt):
                self.journal.record(ending := "halted", str(error), aloud=False, **place)
            else:
                ending = kind_of(error, self.comm.world)
                self.journal.record("crashed", own=True, **place, kind=ending, error=one_line(error))
            self._heartbeat.note_ending(ending, one_line(error) if error else "")
            self._heartbeat.beat(Activity.ENDED)
