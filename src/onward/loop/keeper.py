"""The run's whole state: taking it, and putting it back at the place where it was taken."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from typing import Any

import torch

from onward import randomness, units
from onward.checkpoint import edits, tree
from onward.checkpoint.loading import Stored
from onward.checkpoint.saver import Saver
from onward.checkpoint.snapshot import Snapshot
from onward.checkpoint.staging import Staging
from onward.checkpoint.tracked import Tracked
from onward.errors import Halt
from onward.feed import inspection
from onward.feed.base import Feed, Services
from onward.guard.parallel import Parallel
from onward.guard.watch import Watch
from onward.loop import recall
from onward.loop.cursor import Cursor
from onward.loop.settings import Settings
from onward.record import catalog
from onward.record.layout import Folder
from onward.record.memory import Memory
from onward.record.metrics import Metrics
from onward.record.pulse import Phase

_SURELY_FITS = 1 << 26


@dataclass
class Target:
    """A checkpoint whose place the script has yet to reach."""

    stored: Stored
    cursor: Cursor
    marks: list[Any]
    lead_in: Any

    @classmethod
    def of(cls, stored: Stored) -> Target:
        run = stored.state["run"]
        return cls(stored, Cursor(**run["cursor"]), run["marks"], run["lead_in"])


class Keeper:
    def __init__(
        self,
        folder: Folder,
        settings: Settings,
        tracked: Tracked,
        saver: Saver,
        metrics: Metrics,
        services: Services,
        watch: Watch,
        parallel: Parallel,
    ) -> None:
        self._folder, self._settings, self._services, self._watch = folder, settings, services, watch
        self._tracked, self._metrics, self._parallel = tracked, metrics, parallel
        self._ranks, self._journal = services.ranks, services.journal
        self.saver = saver
        self.cursor = Cursor()
        self.target: Target | None = None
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
        self._entry_random = randomness.capture()
        self._machine = recall.machine([p.device for p in tracked.parameters().values()], self._ranks.world)
        self._datasets: dict[int, dict[str, Any]] = {}
        self._unconfirmed: set[int] = set()

    def enter(self) -> bool:
        """Returns whether this is a resume."""
        settings, services = self._settings, self._services
        measure = tree.Encoder()
        measure.encode({**self._tracked.capture(), "config": settings.config})
        self.expected_bytes = measure.byte_count
        stored, damage = recall.to_resume(self._folder, self._ranks)
        if stored is None:
            self._tracked.excuse_present_flaws()
            services.seed = torch.initial_seed() if settings.seed is None else settings.seed
            self._journal.record("started", step=0, seed=services.seed, config=settings.config, machine=self._machine)
            self._metrics.rewind(0, {"latest": {}, "at_step": 0})
            return False
        self._check_model(stored)
        recall.pass_over(damage, stored.checkpoint, self._journal, self._ranks)
        run = stored.state["run"]
        self.target, self._datasets, self._entry_random = Target.of(stored), dict(run["datasets"]), run["entry_random"]
        self.cursor, self._unconfirmed = replace(self.target.cursor), set(self._datasets)
        services.seed, services.memory = run["seed"], tree.revive(run["memory"])
        services.quarantine.adopt(run["unwritten"]["quarantine"])
        self._watch.course.ledger.adopt(run["unwritten"]["course"])
        self._watch.course.reread()
        self.saver.forget_after(self.cursor.step)
        message = f"Resuming {self._folder.path} at step {self.cursor.step:,}, epoch {self.cursor.epoch:,}."
        if stored.manifest["reason"] == "end":
            message += " A loop ended there, and trains on only if its count has been raised."
        facts: dict[str, Any] = {"path": str(stored.checkpoint.path), "config": settings.config}
        facts |= self._metrics.last_seen()
        self._journal.record("resumed", message, step=self.cursor.step, epoch=self.cursor.epoch, **facts)
        self._announce(self._tracked.restore(stored.state, entering=True))
        self._announce_differences(stored.state)
        randomness.restore(self._entry_random)
        return True

    def _check_model(self, stored: Stored) -> None:
        if not (differences := max(self._ranks.gather(self._tracked.differences(stored.state)))):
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
            message = f"The script was edited, and that takes effect from step {self.cursor.step:,}: {changes}."
            self._journal.once(changes, "changed", message, what="settings", step=self.cursor.step)

    def _announce_differences(self, state: dict[str, Any]) -> None:
        step, settings = self.cursor.step, self._settings
        if changes := edits.config_changes(state["config"] or {}, settings.config or {}):
            self._journal.record(
                "changed", f"The config has changed: {units.some(changes, 20)}.", what="config", step=step
            )
        if settings.seed is not None and settings.seed != self._services.seed:
            message = f"The data seed is now {settings.seed} (it was {self._services.seed}), from the next epoch on."
            self._journal.record("changed", message, what="seed", step=step)
        before = state["run"]["machine"]
        for name in sorted(before.keys() & self._machine.keys()):
            if before[name] != self._machine[name]:
                reason = f"{name} was {before[name]} and is now {self._machine[name]}"
                message = f"This run will not match an unbroken one bit for bit: {reason}."
                self._journal.record("inexact", message, step=step, reason=reason)

    def arrive(self) -> None:
        """The script has reached the target's place."""
        assert self.target is not None
        target, self.target = self.target, None
        state, services = target.stored.state, self._services
        run, self.cursor = state["run"], replace(target.cursor, bookmark=tree.revive(target.cursor.bookmark))
        self.marks, self.lead_in = tree.revive(target.marks), tree.revive(target.lead_in)
        self._announce(self._tracked.restore(state))
        self._parallel.set_flags(run["ddp"])
        self._watch.restore(run["watch"], self.cursor.step)
        self._metrics.rewind(self.cursor.step, run["metrics"])
        lanes = {key: value for key, value in services.memory.items() if key.startswith("lanes")}
        services.memory, services.restored_since_load = lanes | tree.revive(run["memory"]), True
        self.best_is_unsaved, self.moved = False, self.request == "changed"
        bests = [manifest["best"] for _, manifest in catalog.readable(self._folder) if manifest["best"]]
        self.best = bests[-1]["value"] if bests and bests[-1]["of"] == str(self._settings.best) else None

    def mark(self) -> dict[str, Any]:
        return self._tracked.mark() | {"position": tuple(self.cursor.position)}

    def return_to(self, mark: Any) -> None:
        self._tracked.return_to(mark)
        self.cursor.step, self.cursor.epoch, self.cursor.batch = mark["position"]

    def forget_datasets(self) -> None:
        self._datasets, self._unconfirmed = {}, set()

    def check_dataset(self, feed: Feed) -> None:
        """A dataset may change from one epoch to the next, but not while the run was down."""
        now, known = feed.fingerprint(), self._datasets.get(feed.part)
        changed = known is not None and known["facts"] != now
        problem = ""
        if known and changed and feed.part in self._unconfirmed and (self.target is not None or not known["varies"]):
            problem = inspection.describe_change(known["facts"], now)
        self._unconfirmed.discard(feed.part)
        if problem := max(self._ranks.gather(problem)):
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
            self._services.quarantine.release(list(self._services.quarantine.entries))
            if self.target is not None and self.target.cursor.bookmark:
                self.target.cursor.bookmark = self.target.cursor.bookmark | {"last": ""}
        self._datasets[feed.part] = {
            "facts": now,
            "varies": bool(known and (known["varies"] or (changed and not problem))),
        }
        if problem or (changed and known and not known["varies"]):
            self.request, self.moved = "changed", True

    def copy_fits(self) -> bool:
        need = max(self.saver.size, self.expected_bytes + self._tracked.expected_optimizer_bytes())
        return need < _SURELY_FITS or self._memory.room()[0] + self.staging.spare_bytes > 1.1 * need

    def snapshot(self, reason: str, *, resumable: bool = True, live: bool = False) -> Snapshot:
        cursor, services, settings = self.cursor, self._services, self._settings
        self.saver.clear_the_way()
        metrics = self._metrics.mark(cursor.step)
        run = {
            "cursor": vars(cursor),
            "marks": self.marks if cursor.part is not None else [],
            "lead_in": self.lead_in,
            "entry_random": self._entry_random,
            "seed": services.seed,
            "memory": services.memory,
            "datasets": self._datasets,
            "machine": self._machine,
            "watch": self._watch.state(),
            "ddp": self._parallel.flags(),
            "metrics": metrics,
            "unwritten": {
                "quarantine": services.quarantine.ledger.unwritten(),
                "course": self._watch.course.ledger.unwritten(),
            },
        }
        best = self._ranks.from_first({"of": str(settings.best), "value": self.best} if self.best_is_unsaved else None)
        facts = {
            **cursor.position._asdict(),
            "loop": cursor.loop,
            "time": round(time.time(), 3),
            "reason": reason,
            "resumable": resumable,
            "best": best,
            "milestone": resumable and self.at_milestone(),
            "metrics": metrics["latest"],
        }
        state = {**self._tracked.capture(), "config": settings.config, "run": run}
        self.best_is_unsaved = False
        return Snapshot.take(
            state, facts, self._ranks.rank, self._held_by_first_rank(), live=live, staging=self.staging
        )

    def at_milestone(self) -> bool:
        every = self._settings.keep_every
        return every is not None and self.cursor.step > 0 and self.cursor.step % every == 0

    def _held_by_first_rank(self) -> set[Any]:
        """Compared, not assumed: under ZeRO or pipeline parallelism the ranks' tensors differ."""
        if self._ranks.world == 1:
            return set()
        own = self._tracked.replicas()
        firsts = self._ranks.from_first({name: signature for name, (_, signature) in own.items()})
        if self._ranks.first or firsts.keys() != own.keys():
            return set()
        return {identity for name, (identity, signature) in own.items() if firsts[name] == signature}

    def save(self, reason: str, *, resumable: bool = True) -> None:
        """If the weights are not sound, nothing is saved and the watch has trouble."""
        self._services.pulse.beat(Phase.SAVING)
        asked, step = time.monotonic(), self.cursor.step
        self.saver.wait()
        # A new snapshot displaces one that is unwritten. Otherwise the check can wait, and use what the copy saw.
        if self._ranks.any(self.saver.behind) and not self._watch.check_weights(step):
            return
        self.saver.clear_the_way()
        started, live = time.monotonic(), self._ranks.any(not self.copy_fits())
        if live:
            self.staging.close()
        snapshot = self.snapshot(reason, resumable=resumable, live=live)
        if not self._watch.check_weights(step, () if live else self.staging.finite):
            return
        self.saver.submit(snapshot, time.monotonic() - started)
        del snapshot
        if live:
            self._see_written(reason)
        if resumable:
            self.request, self.moved = "", False
        if self.saver.safe_step is None and not self.saver.last.failures:
            self.saver.wait()  # the folder holds a whole checkpoint from the first step on
        self._journal.seconds["saving"] += time.monotonic() - asked
        self._services.pulse.beat(Phase.BODY if not resumable and self.cursor.part is not None else Phase.OUTSIDE)

    def _see_written(self, reason: str) -> None:
        message = "Memory has no room for a copy of the state, so training waits while each checkpoint is written."
        self._journal.once("no room for a copy", "warning", message, step=self.cursor.step)
        policy = self._settings.policy
        if reason == "end" or self._ranks.any(self._services.stopping()):  # there will be no later try
            self.flush(policy.disk_wait if reason == "end" else policy.stop_wait, until_signal=reason == "end")
        self.saver.drop_live()
        self.saver.last = replace(self.saver.last, stall=self.saver.last.write)

    def flush(self, patience: float, *, until_signal: bool = False) -> bool:
        """Waits until the last snapshot is on disk, and for room if need be. Returns whether it is."""
        services = self._services
        return self.saver.flush(
            patience, services.pulse, lambda late: self._ranks.any(late or (until_signal and services.stopping()))
        )
