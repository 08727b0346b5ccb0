"""`TrainingState`: what a checkpoint holds of a script, under every driver."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from onward.checkpoint.loading import LoadedCheckpoint
from onward.data.cursor import LoaderContext
from onward.data.source_state import SourceState
from onward.errors import Halt
from onward.session.origin import Origin
from onward.session.resources import Resources
from onward.session.restructuring import Restructuring
from onward.session.resume_check import ResumeCheck, Script
from onward.session.run_state import LoopPosition, PendingRestore
from onward.session.unstorable import Warnings
from onward.state import serialization
from onward.state.graph import nearby
from onward.state.graph.census import Change, Moment
from onward.state.graph.leftovers import Leftovers
from onward.state.handlers.wrappers import is_compiled
from onward.utils import units

# A notebook enters a run again with the same objects. What the first entry's training changed is still a change.
_LEFT: weakref.WeakKeyDictionary[Any, tuple[Path, Leftovers]] = weakref.WeakKeyDictionary()


class TrainingState:
    """The tracked objects and all else that has changed since set-up. A driver adds what its loop needs to go on.

    Args:
        resources: What the process has opened for the run.
        origin: What the script has begun with this time.
    """

    def __init__(self, resources: Resources, origin: Origin) -> None:
        settings, tracked, records, process = (
            resources.settings,
            resources.tracked,
            resources.records,
            resources.process,
        )
        self._settings, self._tracked, self._graph = settings, tracked, tracked.graph
        self._path, self._comm = records.folder.path, resources.ranks.comm
        # A list that only collects the run's events must keep those of a rollback.
        self._graph.reader.pass_over(*(one.__self__ for one in settings.callbacks if inspect.isbuiltin(one)))
        self.compiled = nearby.has_compiled() or any(is_compiled(module.target) for module in tracked.modules)
        """Whether the model runs under torch.compile, into which no check can reach."""
        self.checks = ResumeCheck(
            settings, tracked, self._comm, records, resources.verification, origin, compiled=self.compiled,
            restarted=bool(process.hints.restarted),
        )  # fmt: skip
        self.restructuring = Restructuring(tracked, records.journal)
        self.loaders = LoaderContext(
            settings.policy, records.journal, records.quarantine, process.heartbeat, self._comm,
            lambda: bool(process.signals.received), SourceState(tracked), process.hints,
        )  # fmt: skip
        self._warnings = Warnings(self._graph, records.journal, self.restructuring.is_near)
        self.lost_by_last_restore: list[str] = []
        self._journal, self._came_trained = records.journal, tracked.came_trained
        measure = serialization.Encoder()  # this also refuses what cannot be stored, before anything is trained
        measure.encode({**tracked.capture(), "config": settings.config})
        self._first_bytes = measure.byte_count

    def expected_bytes(self) -> int:
        """Returns about how large a checkpoint will be."""
        return self._first_bytes + self._tracked.expected_optimizer_bytes() + self._graph.last_bytes

    def start(self) -> dict[str, Any]:
        """Prepares a new run, and returns more keys for its "started" event."""
        self._tracked.excuse_present_flaws()
        self.loaders.seed = torch.initial_seed() if self._settings.seed is None else self._settings.seed
        return {"seed": self.loaders.seed}

    def begin(self) -> None:
        """Takes the script to be set up. What changes from here on is stored."""
        self._graph.begin()
        self._warnings.name_unwatched()

    def upgraded(self, stored: LoadedCheckpoint) -> LoadedCheckpoint:
        """Refuses another driver's checkpoint, and converts one that only this driver can."""
        return stored

    def check(self, stored: LoadedCheckpoint) -> bool:
        """Halts if the checkpoint does not fit. Returns whether a change was accepted."""
        self._came_trained = Script.from_dict(stored.state["run"]).came_trained
        self._compare_set_up(stored, is_loaded=self._tracked.came_trained and not self._came_trained)
        self.restructuring.prune_again(stored.state["run"].get("restructuring", {}))
        return self.checks.check_model(stored)

    def _compare_set_up(self, stored: LoadedCheckpoint, *, is_loaded: bool) -> None:
        """`is_loaded` says that an optimizer or a schedule shows the script to have resumed by itself."""
        if is_loaded:
            self._pass_over_own_resume(stored, "checkpoint")

    def _pass_over_own_resume(self, stored: LoadedCheckpoint, name: str) -> None:
        """The rates and counts that the script has loaded would otherwise pass for edits."""
        self._tracked.hold_edits(stored.state, for_good=True)
        message = (
            f"The script has loaded its own {name}. The run goes on from Onward's checkpoint all the same, with the "
            "optimizer's settings as they were."
        )
        self._journal.record("notice", message, step=stored.checkpoint.step)

    def load(self, stored: LoadedCheckpoint) -> None:
        """Loads what the script should see on entering a run that resumes."""
        with suppress(TypeError):
            if (left := _LEFT.pop(self._anchor(), None)) and left[0] == self._path:
                left[1].undo(self._graph.reader)
        script = Script.from_dict(stored.state["run"])
        self.loaders.seed = script.data_seed
        self._before_loading()
        self.checks.compare_script(stored, script, self._tracked.restore(stored.state, entering=True))

    def _before_loading(self) -> None:
        self.begin()

    def approach(self, stored: LoadedCheckpoint) -> Mapping[str, list[Change]]:
        """Restores the script's objects as far as they exist yet. Returns the way back to each stored moment."""
        return self._tracked.restore_graph(stored.state, arriving=False).moments

    def refuse_other_layers(self, pending: PendingRestore, then: Mapping[str, Any]) -> None:
        """A rollback cannot take back a change to the model's layers, but a new process lacks it."""
        if pending.rolled_back and self._comm.any(
            self._tracked.structure.changed() != dict(then.get("structure", {}))
            or not set(self._tracked.structure.replaced()).issubset(then.get("replaced", ()))
        ):
            raise self._needs_a_new_process(pending, "the model's layers or hooks")

    @staticmethod
    def _needs_a_new_process(pending: PendingRestore, what: str) -> Halt:
        return Halt(
            f"The run has rolled back to {pending.stored.checkpoint}, and the script has changed {what} since, which "
            "cannot be undone in this process. Run the same command again to go on."
        )

    def restore(self, pending: PendingRestore) -> bool:
        """Loads everything, at the checkpoint's own place in the loop. Returns whether a change was accepted."""
        stored, tracked = pending.stored, self._tracked
        if pending.rolled_back:
            tracked.drop_later_buffers(stored.state)
        changed, step = self.checks.check_restructured_model(self.restructuring.unlike), stored.checkpoint.step
        edits = tracked.restore(stored.state)
        found = tracked.restore_graph(stored.state)
        if pending.rolled_back and (stale := max(self._comm.all_gather(found.stale))):
            raise self._needs_a_new_process(pending, units.some(stale, 3))
        self.restructuring.restore(stored.state["run"].get("restructuring", {}))
        lost = [*found.lost, *tracked.not_arrived(stored.state), *stored.state.get("lost", ())]
        self.lost_by_last_restore = list(dict.fromkeys(lost))
        self.checks.note_restored(step, edits, self.lost_by_last_restore, found.other_data)
        self._warnings.note_restored(found.overridden, step)
        self._take_moments(stored, found.moments)
        return changed

    def _take_moments(self, stored: LoadedCheckpoint, moments: Mapping[str, list[Change]]) -> None:
        """Is given the way back to each of the `_moments` that the checkpoint was taken with."""

    def after_files(self, are_kept: Callable[[str], bool]) -> None:
        """Is called once the script's files are restored. `are_kept` tells whether those in a folder are."""

    def _moments(self, position: LoopPosition) -> dict[str, Moment]:
        """Returns the earlier times that the way back to this position leads through."""
        return {}

    def capture(self, position: LoopPosition, *, resumable: bool = True) -> dict[str, Any]:
        """Returns the state to store, which may refer to live tensors. Keys under "run" join the session's."""
        checks, state = self.checks, self._tracked.capture()
        if resumable and self._graph.has_begun:
            if position.part is not None or position.kind != "epochs":
                self.restructuring.note_step(position.step)
            state["graph"] = self._graph.capture(self._moments(position))
            self._warnings.note_capture(position)
        script = Script(self.loaders.seed, checks.datasets, checks.machine, checks.script_seed, self._came_trained)
        run = script.to_dict() | {"restructuring": self.restructuring.state()}
        return state | {"run": run, "origin": checks.origin.to_dict()}

    def name_unstorable(self) -> None:
        """Warns of what the last capture could not hold, now that it is being saved."""
        self._warnings.name_unstorable()

    def _anchor(self) -> Any:
        return next((one.target for one in self._tracked.handlers.values()), None)

    def close(self) -> None:
        with suppress(RuntimeError, TypeError):  # the device may be ruined, and not all can be referred to weakly
            if self._graph.has_begun:
                _LEFT[self._anchor()] = self._path, Leftovers(self._graph.reader, self._graph.changes())
        self._graph.forget()
        self.loaders.source.release()
