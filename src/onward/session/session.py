"""`Session`: the one owner of a run's state in this process. Any loop can call it."""

from __future__ import annotations

import enum
import functools
import math
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Generic, TypeVar

from onward.channel.heartbeat import Activity
from onward.checkpoint import loading, resume
from onward.checkpoint.frozen import FrozenWeights
from onward.checkpoint.manager import CheckpointManager
from onward.checkpoint.save_policy import SaveReason
from onward.data.cursor import DataCursor, Interrupted, LoadedBatch
from onward.errors import Halt, Stopped
from onward.guard import crash_isolation
from onward.guard.executor import StepExecutor
from onward.guard.health_monitor import HealthMonitor
from onward.guard.micro_batch import Split
from onward.guard.reproduction import Replay
from onward.guard.step import NOT_APPLIED, Guard, Step
from onward.rundir import checkpoint_index
from onward.rundir.rollback_log import Divergence
from onward.session import callbacks, ending, events, rehearsal, rollback, step_records
from onward.session.bad_models import BadModels
from onward.session.body import Body
from onward.session.callbacks import SessionCallback
from onward.session.resources import Resources
from onward.session.run_state import LoopPosition, PendingRestore, Position, RunState
from onward.session.saver import Saver
from onward.session.script_files import ScriptFiles
from onward.session.settings import Settings
from onward.session.training_state import TrainingState
from onward.session.votes import Votes
from onward.state.serialization import revive
from onward.state.tracked import Tracked
from onward.utils import pytree, units

State = TypeVar("State", bound=TrainingState)


class Phase(enum.Enum):
    """What a session is doing."""

    STARTING = enum.auto()
    SEEKING = enum.auto()
    """A checkpoint is pending, and the driver is leading the script to its place. Nothing is recorded."""
    RUNNING = enum.auto()
    DIVERGED = enum.auto()
    """The model has gone bad. No update is applied, and the next safe point rolls back."""
    ROLLING_BACK = enum.auto()
    """An earlier checkpoint is pending, and the script is leaving the epoch that was abandoned."""
    ENDED = enum.auto()


_TRANSITIONS = {
    Phase.STARTING: (Phase.RUNNING, Phase.SEEKING),
    Phase.SEEKING: (Phase.RUNNING,),
    Phase.RUNNING: (Phase.DIVERGED,),
    Phase.DIVERGED: (Phase.DIVERGED, Phase.ROLLING_BACK),
    Phase.ROLLING_BACK: (Phase.SEEKING,),
}


class Session(Generic[State]):
    """Holds a run's phase and position, and decides when to save, stop and roll back.

    A driver calls `open`, then for each step `safe_point`, `fetch`, `begin_step`, `step`, `body.end` and
    `advance`, and last `close`. While `pending` is set, it leads its loop to that place and calls `arrive`. All ranks
    make the same calls. Others may read the attributes, and only the session assigns them.

    Args:
        resources: What the process has opened for the run.
        state: What each checkpoint holds.
        callback: What is told of each stage.
        guard: The class of guard that suits the driver's executors.
        replay: The step to run without the guard, under `ONWARD_REPLAY`.
    """

    @classmethod
    def open(
        cls, settings: Settings, tracked: Tracked, state: Callable[[Resources], State], guard: type[Guard] = Guard
    ) -> Session[State]:
        """Starts the run, or makes its newest whole checkpoint pending. It takes the stop signals over."""
        callback, replay = callbacks.from_environment(), Replay.from_environment()
        if replay is not None:
            settings = replace(
                settings, directory=replay.folder, spare=None, mirror=None, callbacks=(), tensorboard=False
            )
        resources = Resources(callback.configure(settings), tracked)
        if replay is not None:
            resources.exit_stack.callback(replay.scratch.cleanup)
        with ExitStack() as on_failure:
            on_failure.push(resources.exit_stack)
            session = cls(resources, state(resources), callback, guard, replay)
            session._start()
            on_failure.pop_all()
        return session

    def __init__(
        self, resources: Resources, state: State, callback: SessionCallback, guard: type[Guard], replay: Replay | None
    ) -> None:
        self.settings, self.tracked = settings, tracked = resources.settings, resources.tracked
        self.ranks, self.records, self.process = parts = resources.ranks, resources.records, resources.process
        self.verification, self.mirroring = resources.verification, resources.mirroring
        self.exit_stack = resources.exit_stack
        self.state, self.callback = state, callback
        self.phase, self.position = Phase.STARTING, LoopPosition()
        self.pending: PendingRestore | None = None
        self.resumed = False
        self.health = HealthMonitor(settings.policy, tracked, self.ranks, self.records, self.diverge)
        self.guard = guard(
            settings.policy, tracked, *parts, self.verification, self.health, replay, compiled=state.compiled
        )
        self.checkpoints = CheckpointManager(
            self.records.folder, settings.keep, settings.spare, self.records.journal, self.records.metrics,
            self._on_write, FrozenWeights(tracked.untrained, lambda: tracked.graph.lasting_blocks),
            self.ranks.comm.leader, self.mirroring.uploading if self.mirroring else set,
        )  # fmt: skip
        self.exit_stack.callback(self.checkpoints.close)
        self.exit_stack.callback(state.close)
        self.files = ScriptFiles(settings, self.ranks.comm, self.records, self.exit_stack)
        self.saver = Saver(settings, tracked, *parts, state, self.health, self.checkpoints, self.files)
        check = functools.partial(self.request_save, SaveReason.REQUESTED)
        self._bad_models = BadModels(tracked, self.records, self.health.late, lambda: self.position.step, check)
        self.exit_stack.callback(self._bad_models.close)
        self._comm, self._journal, self._heartbeat = self.ranks.comm, self.records.journal, self.process.heartbeat
        self._divergence: Divergence | None = None
        self.votes = Votes(resources, self.saver, self.health, self.files)
        self._replays_until: float = math.inf
        self.rehearsal = rehearsal.Rehearsal(
            self.ranks.comm, self.records, self.process, self.verification, self.checkpoints
        )
        self.body = Body(
            tracked, self._comm, self._journal, self.process, self.guard, self.health, self.verification,
            self.rehearsal, callback, compiled=state.compiled, replaying=replay is not None,
        )  # fmt: skip
        if not guard.only_observes:
            self.exit_stack.enter_context(self.body.updates.hook())

    def _enter(self, phase: Phase) -> None:
        if phase not in _TRANSITIONS.get(self.phase, ()):
            raise RuntimeError(f"A session cannot go from {self.phase.name} to {phase.name}.")
        self.phase = phase

    # Starting and resuming

    def _start(self) -> None:
        self.process.signals.install(
            lambda: events.record_sudden_exit(self._journal, self.process, self.checkpoints, self.position.step)
        )
        try:
            stored, damage = resume.to_resume(self.records.folder, self._comm, self._mend_frozen)
            if stored is None:
                facts = self.state.start()
                self._journal.record(
                    "started",
                    machine=self.state.checks.machine,
                    step=0,
                    config=self.settings.config,
                    asked=self.settings.asked,
                    environment=events.environment(self._comm),
                    **facts,
                )
                events.greet(self.settings) if self._comm.is_main else None
                self.records.metrics.rewind(0, {"latest": {}, "at_step": 0})
                self.verification.begin(0)
                self.files.begin()
                self._enter(Phase.RUNNING)
            else:
                self.verification.expect_replay()
                stored, upgraded = self.state.upgraded(stored), "run" not in stored.state
                if self.state.check(stored) or upgraded:
                    self.request_save(SaveReason.CHANGED)
                resume.pass_over(damage, stored.checkpoint, self._journal, self._comm)
                self.pending, self.resumed = PendingRestore.of(stored), True
                self.position = self.pending.position
                self._enter(Phase.SEEKING)
                self.checkpoints.go_on_from(stored.checkpoint)
                self.checkpoints.frozen.on_device = stored.state.get("frozen_on_device", {})
                rehearsal.recall(self._comm, self.records, self.verification)
                events.record_resume(self.settings, self._comm, self.records, stored, self.state.checks.machine)
                if damage and self.mirroring is not None:
                    self.records.rollback_log.note_cut(stored.checkpoint.step, stored.checkpoint.serial)
                self._hold_edits(stored)
                self.state.load(stored)
                self.files.restore(stored, overwrites=False, cuts=False)  # the way to the place may read them
            self.checkpoints.store.open()
            if self.mirroring is not None:
                self.mirroring.start(
                    self._heartbeat,
                    self.records.metrics,
                    self.settings.policy.outage_wait,
                    lambda: bool(self.process.signals.received),
                )
            self.callback.on_start(self)
            frozen = sum(part.nbytes for one in self.tracked.untrained() for part in pytree.plain_tensors(one))
            events.warn_of_storage(
                self.settings,
                self._comm,
                self.records,
                self.checkpoints.store,
                max(0, self.state.expected_bytes() - frozen),
            )
            if self.process.signals.received:  # it has waited for the load, which torch would have reported as damaged
                raise Stopped(self.process.signals.received)
        except BaseException as error:
            self.close(error)
            raise
        loading.OPEN_RUNS[place := os.path.realpath(self.records.folder.path)] = self._before_load
        self.exit_stack.callback(loading.OPEN_RUNS.pop, place, None)

    def _mend_frozen(self, damaged: list[checkpoint_index.Checkpoint]) -> bool:
        state, comm = self.tracked.capture(), self._comm
        # The ranks take turns, since several may have the same file.
        turns = [
            comm.any(rank == comm.rank and self.checkpoints.mend_frozen(state, damaged)) for rank in range(comm.world)
        ]
        return any(turns)

    def _hold_edits(self, stored: loading.LoadedCheckpoint) -> None:
        """Has a rewound run replay as it first ran, up to the step that it was rewound to."""
        if (target := self.records.rollback_log.rewound_to) is not None and stored.manifest.step < target:
            self.tracked.hold_edits(stored.state)
            self._replays_until = target

    def _end_replay(self) -> None:
        self._replays_until, step = math.inf, self.position.step
        if edits := self.tracked.release_edits():
            message = (
                f"The script was edited, and that takes effect from step {step:,}: {units.some(list(map(str, edits)))}."
            )
            self._journal.record("changed", message, what="settings", step=step)
            self.verification.stop_comparing()
        self.request_save(SaveReason.CHANGED)
        self.votes.call_for_one()

    def seek(self) -> None:
        """Notes that the script has left the epoch that a rollback abandoned, if there is one."""
        if self.phase is Phase.ROLLING_BACK:
            self._enter(Phase.SEEKING)

    def amend_pending(self, **changes: Any) -> None:
        """Changes fields of the position that the run will go on from."""
        assert self.pending is not None
        self.pending = replace(self.pending, position=replace(self.pending.position, **changes))

    def arrive(self) -> None:
        """Restores the pending checkpoint, now that the script has reached its place."""
        assert self.pending is not None
        stored, position = self.pending.stored, self.pending.position
        self.verification.begin(position.step)
        if self.state.restore(self.pending):
            self.request_save(SaveReason.CHANGED)
        finished = not self.pending.rolled_back and self.files.had_finished(stored)
        self.files.restore(
            stored, overwrites=not finished, cuts=not (finished and self.state.checks.is_another_training)
        )
        self.files.begin()
        self.state.after_files(self.files.keeps)
        self._enter(Phase.RUNNING)
        self.votes.call_for_one()
        self.pending, self.position, run = None, replace(position, data=revive(position.data)), RunState.of(stored)
        self.ranks.parallel.set_flags(run.ddp_flags)
        self.health.restore(run.health, position.step)
        self.records.metrics.rewind(position.step, run.metrics)
        self.saver.note_restored()
        if self.guard.loses_dropout:
            reason = "cuDNN's recurrent dropout draws other masks. `onward run --deterministic` makes them repeat"
            self._journal.inexact(reason, position.step, cause="kernels")

    # Stepping

    def move(self, position: LoopPosition, *, trained: bool = False) -> None:
        """Moves to another place in the loops. With `trained`, the last checkpoint no longer holds the state."""
        self.position = position
        self.votes.call_for_one()
        self.saver.dirty |= trained

    def fetch(self, data: DataCursor, group: int = 1) -> list[LoadedBatch] | None:
        """Returns the next step's batches: none if any rank's are set aside, and None once any rank has run out.

        Raises:
            Interrupted: A signal came while a rank was waiting for data, or a step whose review was deferred has
                diverged. The next safe point acts on it.
        """
        position, asked = self.position, time.monotonic()
        self._heartbeat.move(Activity.LOADING, position.step, position.epoch, position.batch)
        if position.data is None:
            data.readmit(position.step, self.records.rollback_log)
        batches, interrupted, halt = None, False, ""
        try:
            batches = data.take(group, position.step)
            if batches and crash_isolation.kills_manual_step(
                self._comm, self.records, self.process, batches[0], position.step
            ):
                batches = []
        except Interrupted:
            interrupted = True
        except Halt as error:
            halt = str(error)
        self._journal.seconds["loading"] += time.monotonic() - asked
        halt, flags, by_hand = self.votes.after_fetch(
            position.step, halt, interrupted=interrupted, exhausted=batches is None, empty=not batches
        )
        diverged = not (self.health.judge_by_hand(by_hand) and (not flags.failed_late or self.health.late.settle()))
        if halt or diverged or flags.interrupted or (position.kind != "steps" if flags.exhausted else flags.empty):
            self.rehearsal.abandon()
        self.guard.verdicts.must_vote = bool(flags.compares)
        if halt:
            if data.can_step_back and not diverged:
                self.save(SaveReason.HALT)  # this is still the safe point, so no step need be lost
            raise Halt(halt)
        if flags.interrupted or diverged:
            raise Interrupted
        if flags.exhausted:
            return None
        if flags.empty or self.records.rollback_log.steps_over(position.step):
            return []
        step_records.note_samples(self.records, position.step, batches or [])
        return batches

    def begin_step(self, loaded: list[LoadedBatch], *, grouped: bool = False, can_go_back: bool = True) -> None:
        """Is called before the loop's body gets the batches from `fetch`, as a list if they are `grouped`."""
        position, checkpoints = self.position.public, self.checkpoints
        self.body.begin(
            position, loaded, grouped=grouped, follows_a_save=position.step == checkpoints.last.step,
            can_go_back=can_go_back and checkpoints.safe_step is not None,
        )  # fmt: skip

    def step(self, executor: StepExecutor, batch: Any, split: Split | None = None) -> Step:
        """Makes one checked update through `executor`, unless the model has diverged."""
        return NOT_APPLIED if self.phase is Phase.DIVERGED else self.body.step(executor, batch, split)

    def advance(self, data: DataCursor) -> None:
        """Counts the step whose batches `data` has just given."""
        self.position, self.saver.dirty = self.position.next_step(data.state_dict()), True
        self.files.note_step()

    def end_observed_step(self, loss: float | None) -> None:
        """Counts a step that the script has made with no `fetch`, and judges it by the latest loss that is known."""
        step, self.position, self.saver.dirty = self.position.step, self.position.next_step(self.position.data), True
        self.files.note_step()
        self.health.stepped_by_hand(step, loss, "", self.guard.last_samples)
        self.health.judge_by_hand(self.votes.after_fetch(step)[2])

    def log(self, values: dict[str, float]) -> bool:
        """Records metrics at the present step. Returns whether they hold a new best, for the driver to save."""
        if self.phase is not Phase.RUNNING:  # they are abandoned, or an earlier attempt has recorded them
            return False
        self.records.metrics.append(self.position.step, self.position.epoch, values)
        if self.body.is_open and "loss" in values:
            self.body.note_loss(values["loss"], decisive=False)
        return self.saver.note_metrics(values)

    # Safe points

    def safe_point(self, *, by_policy: bool = True, ending: bool = False) -> bool:
        """Saves, stops or rolls back between two steps, as all ranks agree. Returns False if it has rolled back.

        Args:
            by_policy: Whether `every` may call for a checkpoint here.
            ending: Whether a loop ends here, so that anything unsaved is saved.
        """
        position, running = self.position, self.phase is Phase.RUNNING
        if running and not ending and self.votes.is_idle(position.step):
            return True
        if self.rehearsal.signal and position.kind == "steps" and not (ending or position.batch):
            return True  # the source has begun anew, and none of the script's code has run for that
        self.rehearsal.abandon()
        if position.step >= self._replays_until and running:
            self._end_replay()
        if position.step == (checked_at := self.health.integrity.replays(by_replicas=True)):
            self.request_save(SaveReason.REQUESTED)
            self.votes.call_for_one()
        if not self.votes.takes_one(anyway=ending or not by_policy or not running):
            self.votes.pass_by(position)
            return True
        self.health.judge_by_hand()
        if self.phase is Phase.RUNNING:
            signal, reason, dirty = self.votes.at_safe_point(position, by_policy=by_policy, ending=ending)
            if reason or (signal and (dirty or self.checkpoints.safe_step is None)):
                self.save(reason or SaveReason.SIGNAL)
            elif dirty and self.records.rollback_log.watches(position.step):
                self.health.check_weights(position.step)
            if self.phase is Phase.RUNNING:  # or else the weights have just proved bad
                if reason is SaveReason.CRASH:
                    self.checkpoints.wait()
                in_a_pass = position.part is not None and not ending
                if signal and not (in_a_pass and self.rehearsal.begins(signal, position.public)):
                    raise self.process.signals.stop(signal)
                if by_policy and not signal:
                    self.votes.idle_before(position.step, self._replays_until, checked_at)
                return True
        self.roll_back()
        return False

    def settle(self) -> bool:
        """Judges the steps whose numbers are still on a device, on all ranks. Returns False for a divergence."""
        return not self.health.late.is_possible or self.phase is not Phase.RUNNING or self.health.late.settle()

    def request_save(self, reason: SaveReason) -> None:
        """Asks for a checkpoint at the next safe point."""
        self.saver.request(reason)

    def save(self, reason: SaveReason, *, resumable: bool = True) -> None:
        """Takes a snapshot on all ranks and starts to write it, unless the weights have diverged."""
        self.saver.save(self.position, reason, resumable=resumable)

    def _on_write(self) -> None:
        self._heartbeat.beat()
        self.callback.on_write()

    def _before_load(self, which: str | int) -> Callable[[int], None]:
        return self.saver.before_load(self.position, which, running=self.phase is Phase.RUNNING)

    # Rolling back

    def diverge(self, divergence: Divergence) -> None:
        self._enter(Phase.DIVERGED)
        self._divergence = divergence
        self.saver.drop_unsaved_best()

    def roll_back(self) -> None:
        """Makes a checkpoint from before the divergence pending, or halts if that has been tried enough."""
        self.health.late.settle()  # an earlier fault would explain this one
        assert self._divergence is not None
        self._bad_models.forget()
        self.checkpoints.wait()
        self.verification.expect_replay()
        untrained = not self.saver.dirty or bool(self.guard.calls)
        rollback.recover(
            self.settings.policy,
            self._comm,
            self.records,
            self._divergence,
            self.guard,
            self.health,
            self._go_back,
            untrained=untrained,
        )

    def _go_back(self, onset: int, step: int) -> int | None:
        """Makes the newest checkpoint up to `onset` pending, or else one up to `step`. Returns its step, if any."""
        stored, damage = resume.to_roll_back(self.records.folder, self._comm, self.position.loop, onset, step)
        if stored is None:
            return None
        resume.pass_over(damage, stored.checkpoint, self._journal, self._comm)
        # Deleting comes before any record, so that a kill in between only leads to the same decision again.
        self.checkpoints.store.discard_after(stored.checkpoint)
        self.records.rollback_log.note_cut(stored.checkpoint.step, stored.checkpoint.serial)
        self.checkpoints.go_on_from(stored.checkpoint)
        self._enter(Phase.ROLLING_BACK)
        self.pending = PendingRestore.of(stored, rolled_back=True)
        self.saver.drop_request()
        self._hold_edits(stored)
        # The abandoned epoch's tail should meet sound weights.
        self.tracked.restore(stored.state, entering=True)
        return stored.checkpoint.step

    # Ending

    def close(self, error: BaseException | None = None, position: Position | None = None) -> None:
        """Sees the last checkpoint written, records how the run ended, and releases everything.

        Args:
            error: What ended the run, or None if it has finished.
            position: Where the error was raised, if the session has moved on since.
        """
        if self.phase is Phase.ENDED:
            return
        self.phase = Phase.ENDED
        self.process.signals.deferring = True
        self.records.step_log.flush()
        error = error or self.process.signals.raised  # the script has caught it, but the run is not finished
        try:
            if self.rehearsal.signal:
                position = self.rehearsal.saved_at
                if not isinstance(error, Stopped):  # the signal may have ended what the step needs
                    raise Stopped(self.rehearsal.signal) from None
            ending.write_last_checkpoint(
                self.settings.policy,
                self._comm,
                self.process,
                self.mirroring,
                self.checkpoints,
                error,
                dirty=self.saver.dirty,
            )
        except BaseException as failure:
            error = failure
            raise
        finally:
            try:
                with self.exit_stack:
                    events.record_ending(
                        self._comm,
                        self._journal,
                        self.process,
                        self.checkpoints,
                        error,
                        position or self.position.public,
                        self.health.late.explains,
                    )
                    ending.upload_ending(
                        self.settings.policy, self._comm, self._journal, self.process, self.mirroring, error
                    )
                    if error is None or isinstance(error, Stopped):
                        self.callback.on_end(finished=error is None)
            finally:
                self.process.signals.forward(stopped=isinstance(error, Stopped))
