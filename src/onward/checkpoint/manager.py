"""The run's whole state: taking it, and putting it back at the place where it was taken."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from typing import Any

import torch

from onward.checkpoint import resume
from onward.checkpoint.async_writer import AsyncWriter
from onward.checkpoint.loading import LoadedCheckpoint
from onward.checkpoint.snapshot import Snapshot
from onward.checkpoint.staging import Staging
from onward.core.run_state import LoopPosition
from onward.core.settings import Settings
from onward.data import inspection
from onward.data.cursor import LoaderContext
from onward.data.sources import PLAIN_TORCHDATA
from onward.distributed.parallel import Parallel
from onward.errors import Halt
from onward.guard.health_monitor import HealthMonitor
from onward.guard.verification import Verification
from onward.loop.untracked.check import UntrackedStateCheck
from onward.rundir import checkpoint_index
from onward.rundir.heartbeat import Activity
from onward.rundir.layout import Folder
from onward.rundir.metrics import Metrics
from onward.state import edits, rng, serialization
from onward.state.tracked import Tracked
from onward.utils import units
from onward.utils.memory import Memory

_SURELY_FITS = 1 << 26


@dataclass
class PendingRestore:
    """A checkpoint whose place the script has yet to reach."""

    stored: LoadedCheckpoint
    cursor: LoopPosition
    marks: list[Any]
    lead_in: Any
    rolled_back: bool

    @property
    def structure_at_head(self) -> dict[str, str | None]:
        """The layers that the loop had changed when the checkpoint's epoch began."""
        holder = self.marks[0] if self.marks and self.cursor.kind == "epochs" else self.stored.state
        return dict(holder.get("structure", {}))

    def changing_epochs(self, loop: int) -> list[int]:
        """The earlier epochs of that loop whose head or tail changed the model's layers."""
        noted = self.stored.state["run"].get("script", {}).get("restructuring", {}).get("epochs", ())
        return [epoch for one, epoch in noted if one == loop and (one, epoch) < (self.cursor.loop, self.cursor.epoch)]

    @classmethod
    def of(cls, stored: LoadedCheckpoint, *, rolled_back: bool = False) -> PendingRestore:
        run = stored.state["run"]
        return cls(stored, LoopPosition.from_dict(run["cursor"]), run["marks"], run["lead_in"], rolled_back)


class CheckpointManager:
    def __init__(
        self,
        folder: Folder,
        settings: Settings,
        tracked: Tracked,
        writer: AsyncWriter,
        metrics: Metrics,
        context: LoaderContext,
        health: HealthMonitor,
        parallel: Parallel,
        untracked: UntrackedStateCheck,
        verification: Verification,
    ) -> None:
        self.untracked, self.verification = untracked, verification
        self._folder, self._settings, self._context, self._health = folder, settings, context, health
        self._tracked, self._metrics, self._parallel = tracked, metrics, parallel
        self._comm, self._journal = context.comm, context.journal
        self.writer = writer
        self.cursor = LoopPosition()
        self.target: PendingRestore | None = None
        self.marks: list[Any] = []
        """What this epoch's head saw, and then the code after each of its `run.batches`."""
        self.lead_in: Any = None
        """What the code before this loop saw, if another loop came first."""
        self.best: float | None = None
        self.best_is_unsaved = False
        self.request = ""
        """Why the next safe point should save."""
        self.moved = False
        """Whether anything has happened since the last snapshot."""
        self.expected_bytes = 0
        self._memory, self.staging = Memory(), Staging()
        self._entry_random = rng.capture()
        self._script_seed = torch.initial_seed()
        self._machine: dict[str, Any] = {}
        self._unchecked: LoadedCheckpoint | None = None
        """A checkpoint that can fit only once the script has changed its model as it did before."""
        self._finished_at: int | None = None
        self._doubts: list[str] = []
        self._unlike: list[str] = []
        self._differences: list[str] = []
        """How the script is not the one that wrote the checkpoint."""
        self._datasets: dict[int, dict[str, Any]] = {}
        self._unconfirmed: set[int] = set()

    def note_machine(self, *, compiled: bool) -> None:
        devices = [parameter.device for parameter in self._tracked.parameters().values()]
        self._machine = resume.machine(devices, self._comm.world, compiled=compiled)

    def enter(self) -> bool:
        """Returns whether this is a resume."""
        settings, context = self._settings, self._context
        measure = serialization.Encoder()
        measure.encode({**self._tracked.capture(), "config": settings.config})
        self.expected_bytes = measure.byte_count
        stored, damage = resume.to_resume(self._folder, self._comm)
        if stored is None:
            self._tracked.excuse_present_flaws()
            context.seed = torch.initial_seed() if settings.seed is None else settings.seed
            self._journal.record(
                "started",
                step=0,
                seed=context.seed,
                config=settings.config,
                machine=self._machine,
                asked=settings.asked,
            )
            self.verification.start(resumed=False)
            context.memory[PLAIN_TORCHDATA] = True
            self._metrics.rewind(0, {"latest": {}, "at_step": 0})
            return False
        self.verification.start(resumed=True)
        run = stored.state["run"]
        self.untracked.restructuring.prune_again(run.get("script", {}).get("restructuring", {}))
        if stored.state.get("structure") or self._tracked.restructured():
            self._unchecked = stored
        else:
            self._check_model(stored)
        resume.pass_over(damage, stored.checkpoint, self._journal, self._comm)
        self.target, self._datasets = PendingRestore.of(stored), dict(run["datasets"])
        self._entry_random = serialization.revive(run["entry_random"])  # a view would keep the checkpoint's file mapped
        self.cursor, self._unconfirmed = replace(self.target.cursor), set(self._datasets)
        context.seed, context.memory = run["seed"], serialization.revive(run["memory"])
        context.quarantine.adopt(run["unwritten"]["quarantine"])
        self._health.rollback_log.decision_log.adopt(run["unwritten"]["course"])
        self._health.rollback_log.reread()
        self.writer.forget_after(self.cursor.step)
        message = f"Resuming {self._folder.path} at step {self.cursor.step:,}, epoch {self.cursor.epoch:,}."
        if stored.manifest.reason == "end":
            message += " A loop ended there, and trains on only if its count has been raised."
            self._finished_at = self.cursor.step
        facts: dict[str, Any] = {"path": str(stored.checkpoint.path), "config": settings.config}
        facts |= self._metrics.last_seen()
        self._journal.record("resumed", message, step=self.cursor.step, epoch=self.cursor.epoch, **facts)
        self._announce(self._tracked.restore(stored.state, entering=True))
        self._announce_differences(stored.state)
        self._check_decisions(run.get("decisions", {}))
        rng.restore(self._entry_random)
        return True

    def check_layers(self) -> None:
        """For the top of a loop. A change to the model's layers cannot be taken back, but a new process lacks it."""
        target = self.target
        if target and target.rolled_back and self._comm.any(self._tracked.restructured() != target.structure_at_head):
            raise Halt(
                f"The run has rolled back to {target.stored.checkpoint}, and the script has changed the model's layers "
                "or hooks since, which cannot be undone in this process. Run the same command again to go on."
            )

    def _check_decisions(self, counts: dict[str, int]) -> None:
        for decision_log in (self._context.quarantine.decision_log, self._health.rollback_log.decision_log):
            if len(decision_log.records) < counts.get(decision_log.path.name, 0):
                reason = f"{decision_log.path.name} has lost decisions that were made before the checkpoint"
                self._journal.inexact(reason, self.cursor.step)

    def check_changed_model(self) -> None:
        """For when the script has had its chance to change the model as it did before the checkpoint."""
        if (stored := self._unchecked) is None:
            return
        self._unchecked, unlike = None, self.untracked.restructuring.unlike(stored.state.get("structure", {}))
        differences = max(self._comm.all_gather(self._tracked.differences(stored.state)))
        if differences and unlike and "model" not in self._settings.accept:
            raise Halt(
                f"The script changed {units.some(unlike, 3)} while it trained, before {stored.checkpoint} of "
                f"{self._folder.path}, and has not made that change again: {units.some(differences, 3)}. Nothing was "
                "changed. Make the same change to the model before entering the Run, and run again."
            )
        self._check_model(stored)
        if unlike and not differences:
            reason = f"the loop had changed the layers or hooks of {units.some(unlike, 3)}, and has not done so again"
            self._journal.inexact(reason, stored.checkpoint.step)

    def _check_model(self, stored: LoadedCheckpoint) -> None:
        if not (differences := max(self._comm.all_gather(self._tracked.differences(stored.state)))):
            return
        if "model" not in self._settings.accept:
            raise Halt(
                f"What is tracked does not fit {stored.checkpoint} of {self._folder.path}: {units.some(differences)}. "
                "Nothing was changed. Undo the edit, choose another folder, or run once with ONWARD_ACCEPT=model to "
                "load what fits and start the rest afresh."
            )
        self._tracked.excuse_present_flaws()
        self._journal.record("changed", f"Going on with a changed model: {units.some(differences)}.", what="model")
        self.request, self.moved = "changed", True

    def _announce(self, found: list[edits.Edit]) -> None:
        if found:
            changes = units.some(list(map(str, found)))
            when = "if the run trains on" if self._finished_at is not None else f"from step {self.cursor.step:,}"
            message = f"The script was edited, and that takes effect {when}: {changes}."
            self._differences += [str(edit) for edit in found if str(edit) not in self._differences]
            self.verification.stop_comparing()
            self._journal.once(changes, "changed", message, what="settings", step=self.cursor.step)

    def _announce_differences(self, state: dict[str, Any]) -> None:
        step, settings = self.cursor.step, self._settings
        if changes := edits.config_changes(state["config"] or {}, settings.config or {}):
            self._differences += changes
            self._journal.record(
                "changed", f"The config has changed: {units.some(changes, 20)}.", what="config", step=step
            )
        if settings.seed is not None and settings.seed != self._context.seed:
            message = f"The data seed is now {settings.seed} (it was {self._context.seed}), from the next epoch on."
            self._journal.record("changed", message, what="seed", step=step)
            self._differences.append(f"the data seed is now {settings.seed} (it was {self._context.seed})")
            self.verification.stop_comparing()
        first_seed, same_ranks = (
            state["run"].get("script_seed", self._script_seed),
            self._comm.world == state["run"]["machine"]["the number of ranks"],
        )
        # A seed that nobody chose has 64 random bits.
        if first_seed != self._script_seed and max(first_seed, self._script_seed) < 2**32 and same_ranks:
            self._differences.append(f"the script's seed is now {self._script_seed} (it was {first_seed})")
            if self._finished_at is None:
                message = f"The script's seed is now {self._script_seed}, but the run goes on from seed {first_seed}."
                self._journal.record("warning", f"{message} For a new run, choose another folder.", step=step)
        self._script_seed = first_seed
        before = state["run"]["machine"]
        for name in sorted(before.keys() & self._machine.keys()):
            if before[name] != self._machine[name]:
                self._note_inexact(f"{name} was {before[name]} and is now {self._machine[name]}")

    def _note_inexact(self, reason: str) -> None:
        """A finished run that is only loaded stays exact, so there this waits for a step."""
        if self._finished_at is None:
            self._journal.inexact(reason, self.cursor.step)
        else:
            self._doubts.append(reason)

    def before_step(self) -> None:
        if self._finished_at is not None:
            self._finished_at, self.verification.extended = None, True
            for reason in self._doubts:
                self._note_inexact(reason)

    def check_contents(self) -> None:
        """Compares the arrays that the script's datasets hold with those that the checkpoint was trained on."""
        assert self.target is not None
        unlike = self.untracked.sources.unlike(self.target.stored.state["run"].get("script", {}).get("contents", {}))
        self._unlike = [f"{place} holds other values" for place in unlike if "data" not in self._settings.accept]
        self._differences += self._unlike

    def warn_if_nothing_was_trained(self) -> None:
        if self._finished_at is not None and self._differences:
            message = (
                f"Nothing was trained: {self._folder.path} holds a run that had finished, at step "
                f"{self._finished_at:,}, and its weights were loaded. They are not what this script would train, since "
                f"{units.some(self._differences)}. For a new run, choose another folder."
            )
            self._journal.record("warning", message, step=self._finished_at)

    def arrive(self) -> None:
        """The script has reached the target's place."""
        assert self.target is not None
        self.check_changed_model()
        target, self.target = self.target, None
        state, context = target.stored.state, self._context
        run, self.cursor = state["run"], replace(target.cursor, bookmark=serialization.revive(target.cursor.bookmark))
        self.marks, self.lead_in = serialization.revive(target.marks), serialization.revive(target.lead_in)
        self._announce(self._tracked.restore(state))
        self.untracked.restore(run.get("script", {}))
        if self._tracked.lost:
            self._note_inexact(f"{units.some(self._tracked.lost, 3)} could not be put back as it was")
        unlike, self._unlike = self._unlike, []
        if unlike:
            self._note_inexact(f"the data has changed: {units.some(unlike, 3)}")
        self._parallel.set_flags(run["ddp"])
        self._health.restore(run["watch"], self.cursor.step)
        self._metrics.rewind(self.cursor.step, run["metrics"])
        shards = {key: value for key, value in context.memory.items() if key.startswith("lanes")}
        context.memory, context.restored_since_load = shards | serialization.revive(run["memory"]), True
        self.best_is_unsaved, self.moved = False, self.request == "changed"
        bests = [manifest.best for _, manifest in checkpoint_index.readable(self._folder) if manifest.best]
        self.best = bests[-1]["value"] if bests and bests[-1]["of"] == str(self._settings.best) else None

    def mark(self) -> dict[str, Any]:
        return self._tracked.mark() | {"position": tuple(self.cursor.position)}

    def return_to(self, mark: Any) -> None:
        self._tracked.return_to(mark)
        self.cursor.step, self.cursor.epoch, self.cursor.batch = mark["position"]

    def forget_datasets(self) -> None:
        self._datasets, self._unconfirmed = {}, set()

    def check_dataset(self, part: int, now: dict[str, Any]) -> None:
        """A dataset may change from one epoch to the next, but not while the run was down."""
        known = self._datasets.get(part)
        # An earlier release stored fewer facts.
        changed = known is not None and known["facts"] != {key: now.get(key) for key in known["facts"]}
        problem = ""
        if known and changed and part in self._unconfirmed and (self.target is not None or not known["varies"]):
            problem = inspection.describe_change(known["facts"], now)
        self._unconfirmed.discard(part)
        if problem := max(self._comm.all_gather(problem)):
            if "data" not in self._settings.accept:
                raise Halt(
                    f"The dataset is not the one that {self._folder.path} was trained on: {problem}. Nothing was "
                    "changed. "
                    "Put the old one back, choose another folder, or run once with ONWARD_ACCEPT=data to go on with "
                    "this one."
                )
            message = (
                f"Going on with a changed dataset: {problem}. This epoch's order is new, and the quarantine starts "
                "afresh."
            )
            self._journal.record("changed", message, what="data", step=self.cursor.step)
            self.verification.stop_comparing()
            self._context.quarantine.release(list(self._context.quarantine.entries))
            if self.target is not None and self.target.cursor.bookmark:
                self.target.cursor.bookmark = self.target.cursor.bookmark | {"last": ""}
        self._datasets[part] = {
            "facts": now,
            "varies": bool(known and (known["varies"] or (changed and not problem))),
        }
        if problem or (changed and known and not known["varies"]):
            self.request, self.moved = "changed", True

    def copy_fits(self) -> bool:
        need = max(self.writer.size, self.expected_bytes + self._tracked.expected_optimizer_bytes())
        return need < _SURELY_FITS or self._memory.room()[0] + self.staging.spare_bytes > 1.1 * need

    def snapshot(self, reason: str, *, resumable: bool = True, live: bool = False) -> Snapshot:
        cursor, context, settings = self.cursor, self._context, self._settings
        self.writer.drop_unwritten()
        metrics = self._metrics.mark(cursor.step)
        decision_logs = context.quarantine.decision_log, self._health.rollback_log.decision_log
        run = {
            "script": self.untracked.state(cursor),
            "script_seed": self._script_seed,
            "decisions": {decision_log.path.name: len(decision_log.records) for decision_log in decision_logs},
            "cursor": cursor.to_dict(),
            "marks": self.marks if cursor.part is not None else [],
            "lead_in": self.lead_in,
            "entry_random": self._entry_random,
            "seed": context.seed,
            "memory": context.memory,
            "datasets": self._datasets,
            "machine": self._machine,
            "watch": self._health.state(),
            "ddp": self._parallel.flags(),
            "metrics": metrics,
            "unwritten": {
                "quarantine": context.quarantine.decision_log.unwritten(),
                "course": self._health.rollback_log.decision_log.unwritten(),
            },
        }
        best: Any = self._comm.broadcast(
            {"of": str(settings.best), "value": self.best} if self.best_is_unsaved else None
        )
        facts = checkpoint_index.Manifest(
            cursor.step, cursor.epoch, cursor.batch, cursor.loop, round(time.time(), 3), reason, resumable, best,
            resumable and self.at_milestone(), metrics["latest"], self._comm.world,
        )  # fmt: skip
        state = {**self._tracked.capture(), "config": settings.config, "run": run}
        self.best_is_unsaved = False
        return Snapshot.take(state, facts, self._comm, live=live, staging=self.staging)

    def at_milestone(self) -> bool:
        every = self._settings.keep_every
        return every is not None and self.cursor.step > 0 and self.cursor.step % every == 0

    def save(self, reason: str, *, resumable: bool = True) -> None:
        """If the weights are not sound, nothing is saved and the watch has trouble."""
        self._context.heartbeat.beat(Activity.SAVING)
        asked, step = time.monotonic(), self.cursor.step
        self.writer.wait()
        # A new snapshot displaces one that is unwritten. Otherwise the check can wait, and use what the copy saw.
        if self._comm.any(self.writer.behind) and not self._health.check_weights(step):
            return
        self.writer.drop_unwritten()
        started, live = time.monotonic(), self._comm.any(not self.copy_fits())
        if live:
            self.staging.close()
        snapshot = self.snapshot(reason, resumable=resumable, live=live)
        if not self._health.check_weights(step, () if live else self.staging.finite):
            return
        self.writer.submit(snapshot, time.monotonic() - started)
        del snapshot
        if live:
            self._see_written(reason)
        if resumable:
            self.request, self.moved = "", False
        if self.writer.safe_step is None and not self.writer.last.failures:
            self.writer.wait()  # the folder holds a whole checkpoint from the first step on
        self._journal.seconds["saving"] += time.monotonic() - asked
        self._context.heartbeat.beat(
            Activity.BODY if not resumable and self.cursor.part is not None else Activity.OUTSIDE
        )

    def _see_written(self, reason: str) -> None:
        message = "Memory has no room for a copy of the state, so training waits while each checkpoint is written."
        self._journal.once("no room for a copy", "warning", message, step=self.cursor.step)
        policy = self._settings.policy
        if reason == "end" or self._comm.any(self._context.stopping()):  # there will be no later try
            self.flush(policy.disk_wait if reason == "end" else policy.stop_wait, until_signal=reason == "end")
        self.writer.drop_live()
        self.writer.last = replace(self.writer.last, stall=self.writer.last.write)

    def flush(self, patience: float, *, until_signal: bool = False) -> bool:
        """Waits until the last snapshot is on disk, and for room if need be. Returns whether it is."""
        context = self._context
        return self.writer.flush(
            patience, context.heartbeat, lambda late: self._comm.any(late or (until_signal and context.stopping()))
        )
