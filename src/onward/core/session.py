"""One process's time with a run: putting the parts together on entry, and recording how it ended."""

from __future__ import annotations

import os
import signal
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from onward.checkpoint import loading, resume
from onward.checkpoint.async_writer import AsyncWriter
from onward.checkpoint.manager import CheckpointManager
from onward.checkpoint.save_policy import SavePolicy
from onward.checkpoint.store import Disk, Store
from onward.core.rollback import Rollbacks
from onward.core.safe_point import SafePoint
from onward.core.settings import Settings
from onward.core.signals import Signals
from onward.data.cursor import LoaderContext
from onward.distributed.comm import Communicator, PeerLost, RankMismatch
from onward.distributed.parallel import Parallel
from onward.drill.fault_injector import FaultInjector
from onward.errors import Halt, Stopped, UsageError, one_line
from onward.guard.faults import ruins_device
from onward.guard.forward_backward import Bench, RanksOutOfStep
from onward.guard.health_monitor import HealthMonitor
from onward.guard.recovery import Recovery
from onward.guard.reproduction import Replay
from onward.guard.rollback_log import RollbackLog
from onward.guard.step import Guard
from onward.guard.undo import Undo
from onward.guard.verification import Verification
from onward.loop.batch_loop import BatchLoop
from onward.loop.driver import LoopDriver
from onward.loop.progress import Progress, ProgressInfo
from onward.loop.untracked import script
from onward.loop.untracked.check import UntrackedStateCheck, uses_compile
from onward.rundir import checkpoint_index, drill_plan, naming
from onward.rundir.decision_log import DecisionLog
from onward.rundir.heartbeat import Activity, Heartbeat, RestartHints, TrainerInfo, import_facts
from onward.rundir.journal import Journal
from onward.rundir.layout import Folder
from onward.rundir.metrics import Metrics
from onward.rundir.ownership import Ownership
from onward.rundir.quarantine import Quarantine
from onward.rundir.tensorboard import EventFiles
from onward.rundir.trackers import Trackers
from onward.state.tracked import Tracked
from onward.utils import units

_LOST_CONTACT = (
    "Connection closed by peer",
    "Connection reset by peer",
    "Read error",
    "Broken pipe",
    "DistBackendError",
)


class Session:
    def __init__(
        self, directory: Path, objects: Mapping[str, Any], settings: Settings, is_run: Callable[[Any], bool]
    ) -> None:
        self._owner = os.getpid(), threading.get_ident()
        with ExitStack() as stack:
            self._stack = stack
            self._assemble(directory, objects, settings, is_run)
            # A signal waits for the load: torch would turn the interrupt into an error about the checkpoint.
            self._signals.deferring = True
            self._signals.install()
            try:
                self.resumed = self.keeper.enter()
                self._store.open()
                if self._comm.is_main:
                    self._warn_at_start()
                self._signals.deferring = bool(self._signals.received)
                if self._signals.received:
                    raise Stopped(self._signals.received)
            except BaseException as error:
                self._record_ending(error)
                raise
            loading.OPEN_RUNS[place := os.path.realpath(self._folder.path)] = self._before_load
            stack.callback(loading.OPEN_RUNS.pop, place, None)
            self._stack = stack.pop_all()

    def _assemble(
        self, directory: Path, objects: Mapping[str, Any], settings: Settings, is_run: Callable[[Any], bool]
    ) -> None:
        self._comm = comm = Communicator()
        self._stack.callback(comm.close)
        self.tracked = tracked = Tracked(objects, script.parameter_names)
        self._stack.callback(tracked.close)
        replay = Replay.prepare(Path(path)) if (path := os.environ.get("ONWARD_REPLAY")) else None
        if replay is not None:
            self._stack.callback(replay.scratch.cleanup)
            directory, settings = Path(comm.broadcast(replay.scratch.name)), replace(settings, spare=None)
        if plan := drill_plan.DrillPlan.in_force():
            settings = replace(
                settings, save_policy=SavePolicy(steps=plan.save_every), spare=None, callbacks=(), keep=plan.keep
            )
        self._folder, self._settings, policy = Folder(directory), settings, settings.policy
        self._journal = journal = Journal(self._folder, comm.rank, comm.world)
        comm.watch_stragglers(policy.rank_wait, journal.straggler)
        ownership = Ownership(self._folder, journal) if comm.is_main else None
        self._hold_folder(ownership)
        folders, imports = naming.claimed_folders()[:100], import_facts(torch.__file__)
        self._heartbeat = heartbeat = Heartbeat(TrainerInfo(comm.rank, comm.world, str(directory), folders, imports))
        journal.listeners.append(heartbeat.relay)
        hints = RestartHints.merged(comm.all_gather(RestartHints.read()))
        self.metrics = metrics = Metrics(self._folder.metrics, writes=comm.is_main)
        trackers = [*settings.callbacks, *([EventFiles(directory / "tensorboard")] if settings.tensorboard else ())]
        if trackers and comm.is_main and replay is None:
            metrics.listener = Trackers(trackers)
            journal.listeners.append(metrics.listener)
        quarantine = Quarantine(self._folder, policy, writes=comm.is_main)
        rollback_log = RollbackLog(DecisionLog(self._folder.rollback_log, writes=comm.is_main))
        self._progress = Progress(enabled=settings.progress and comm.is_main)
        self._signals = Signals(aloud=comm.is_main, before_sudden_exit=self._note_sudden_exit)
        self._parallel = parallel = Parallel(tracked, comm)
        for close in (journal, metrics, quarantine.decision_log, rollback_log.decision_log, self._progress, parallel):
            self._stack.callback(close.close)
        self._stack.callback(self._signals.remove)

        untracked, compiled = UntrackedStateCheck(tracked, journal, is_run), uses_compile(tracked)
        verification = Verification(
            self._folder, comm.rank, tracked, journal, (quarantine.decision_log, rollback_log.decision_log)
        )
        self._stack.callback(verification.close)
        context = LoaderContext(
            policy, journal, quarantine, heartbeat, comm, lambda: bool(self._signals.received), untracked.sources, hints
        )
        context.careful_step = hints.careful["step"] if hints.careful else None
        context.retried_step = comm.broadcast(resume.step_of_last_crash(self._folder))
        self._store = Store(
            self._folder, settings.keep, settings.spare, Communicator()
        )  # the writer thread votes apart
        self._store.progress = heartbeat.beat
        self.health = health = HealthMonitor(tracked, rollback_log, policy, journal, comm)
        writer = AsyncWriter(self._store, journal, metrics)
        self.keeper = keeper = CheckpointManager(
            self._folder, settings, tracked, writer, metrics, context, health, parallel, untracked, verification
        )
        keeper.note_machine(compiled=compiled)
        self._stack.callback(keeper.staging.close)
        bench = Bench(tracked, Undo(tracked), parallel, comm, heartbeat, policy.min_scale)
        recovery = Recovery(bench, health, quarantine, policy, journal, self._folder, hints)
        recovery.position, recovery.replay = lambda: keeper.cursor.position._asdict(), replay
        recovery.retried_step = context.retried_step
        recovery.compiled = compiled
        self.guard = Guard(bench, health, recovery, verification, journal)
        rollbacks = Rollbacks(self._folder, keeper, self._store, tracked, health, context, self.guard)
        point = SafePoint(
            keeper, health, rollbacks, self._signals, self._progress, settings, context, self._glance, ownership
        )
        self.passes = BatchLoop(point, self.guard, tracked, check_bounds=not compiled, replicated=parallel.is_used)
        self.iterators = LoopDriver(point, self.passes, tracked)
        self.saboteur = FaultInjector(plan, self._folder, point, self._store, tracked, self.guard) if plan else None
        if self.saboteur is not None:
            self.passes.onlooker = self.saboteur
            self._stack.callback(self.saboteur.close)

    def _hold_folder(self, ownership: Ownership | None) -> None:
        refusal = ""
        if ownership is not None:
            self._stack.callback(ownership.release)
            try:
                ownership.acquire()
            except UsageError as error:
                refusal = str(error)
        if refusal := self._comm.broadcast(refusal):
            raise UsageError(refusal)

    def _warn_at_start(self) -> None:
        settings, record = self._settings, self._journal.record
        for name in self.tracked.strays():
            message = (
                f"{name} trains parameters that no tracked object holds. They are saved, but buffers beside them are "
                "not, and where neither a variable's name nor a first value tells two apart, a resume goes by their "
                "order. Track them, or their module."
            )
            record("warning", message)
        if self._parallel.inexact:
            reason = self._parallel.inexact
            if self.resumed:
                self._journal.inexact(reason, self.keeper.cursor.step)
            else:
                record("warning", f"A resume will not match an unbroken run bit for bit: {reason}.", reason=reason)
        try:
            self._store.spare_dir()
        except OSError as error:
            message = f"The spare {settings.spare} cannot be used until a link to it can be made: {one_line(error)}."
            record("warning", message)
        each = self.keeper.expected_bytes + self.tracked.expected_optimizer_bytes()
        count = settings.keep + 1 + (settings.best is not None)  # a new one is whole before an old one goes
        disk = Disk.under(self._folder.path)
        held = sum(manifest.byte_count for _, manifest in checkpoint_index.readable(self._folder))
        if disk.free is not None and disk.free + held < count * each:
            then = "the spare will be used" if settings.spare else "fewer will be kept"
            message = (
                f"The disk {disk.mount} has {units.size(disk.free)} free, and the {count} checkpoints that may be on "
                "it at once need "
                f"about {units.size(count * each)}, so {then}. Free {units.size(count * each - disk.free - held)}, or "
                "lower keep=."
            )
            record("warning", message, free=disk.free, needed=count * each)

    def _glance(self) -> ProgressInfo:
        cursor, writer, loops = self.keeper.cursor, self.keeper.writer, self.iterators
        place = f"step {cursor.step:,}" + (f" of {loops.goal:,}" if loops.kind == "steps" else "")
        if loops.kind == "epochs":
            place = f"epoch {min(cursor.epoch + 1, loops.goal):,} of {loops.goal:,}, {place}"
        latest = self.guard.latest
        numbers = {"loss": 0.0} | self.metrics.latest | {"loss": latest.loss} if latest else self.metrics.latest
        saved = "nothing saved" if writer.safe_step is None else f"saved at step {writer.safe_step:,}"
        return ProgressInfo(
            place,
            cursor.step,
            loops.share_done(),
            numbers,
            saved + (" (saves are failing)" if writer.last.failures else ""),
        )

    @property
    def rolling_back(self) -> bool:
        return self.health.divergence is not None or self.iterators.abandoning

    def log(self, values: dict[str, float]) -> None:
        keeper, best = self.keeper, self._settings.best
        if self.rolling_back or (keeper.target is not None):  # abandoned, or recorded by an earlier attempt
            return
        self.metrics.append(keeper.cursor.step, keeper.cursor.epoch, values)
        if self.passes.in_body and "loss" in values:
            self.passes.logged_loss = values["loss"]
        if best is None or best.metric not in values or not self._comm.is_main:
            return
        if best.improves(values[best.metric], keeper.best):
            keeper.best, keeper.best_is_unsaved = values[best.metric], True
            optimizers = self.tracked.optimizers
            about_to_change = self.passes.in_body and optimizers and not any(one.spent for one in optimizers)
            if self._comm.world > 1 or not (about_to_change or not self.iterators.kind):
                keeper.request = "best"
            elif not self.tracked.flaws():  # no safe point will see these weights, so they are kept as they are
                self.iterators.finish_broken_loop()
                keeper.save("best", resumable=False)

    def _before_load(self, which: str | int) -> Callable[[int], None]:
        """Makes what `onward.load` finds in this run's folder independent of how fast the disk is."""
        keeper, step = self.keeper, self.keeper.cursor.step
        if self._owner != (os.getpid(), threading.get_ident()):
            return lambda _: None
        if which == "best" and keeper.best_is_unsaved and self._comm.world == 1 and not self.tracked.flaws():
            keeper.save("best", resumable=False)
        keeper.writer.wait()
        if which == "best" and (keeper.best_is_unsaved or keeper.writer.holds_a_best):
            when = "once the disk has room" if keeper.writer.behind else "at the next safe point, so load it after that"
            message = (
                f"Step {step:,}: onward.load gets an earlier best than the one just logged, which is saved {when}."
            )
            self._journal.record("warning", message, step=step)

        def check(loaded: int) -> None:
            if which == "best" and loaded > step and keeper.target is None:
                reason = f"onward.load got the best of step {loaded:,}, which the run had not reached the first time"
                self._journal.inexact(reason, step)

        return check

    def leave(self, error: BaseException | None) -> None:
        self._signals.deferring = True
        with self._stack:
            try:
                if error is None:
                    self._finish()
                else:
                    self._break_off(error)
            except BaseException as ending:
                self._record_ending(ending)
                raise
            self._record_ending(error)
            if self.saboteur is not None and (error is None or isinstance(error, Stopped)):
                self.saboteur.finish(ended=error is None)

    def _finish(self) -> None:
        keeper, patience = self.keeper, self._settings.policy.disk_wait
        self.iterators.finish()
        keeper.warn_if_nothing_was_trained()
        self._signals.deferring = True
        if keeper.flush(patience, until_signal=True):
            return
        if number := self._comm.all_reduce_max([self._signals.received])[0]:
            raise Stopped(number, saved=False)
        raise Halt(
            f"Training is done, but its result could not be saved in {units.duration(patience)}: "
            f"{keeper.writer.failure} Then run again."
        )

    def _break_off(self, error: BaseException) -> None:
        self.iterators.abandon()
        self._signals.deferring = True
        writer, number = self.keeper.writer, self._signals.received
        if isinstance(error, Stopped):
            if not self.keeper.flush(self._settings.policy.stop_wait):
                raise Stopped(error.signal_number, saved=False) from None
            return
        with suppress(Exception):
            writer.wait(None if self._comm.world == 1 or isinstance(error, Halt) else 5)  # the others may be gone
        if number and isinstance(error, RuntimeError) and "DataLoader worker" in str(error):
            raise Stopped(number) from None  # the signal also reached the workers of a validation loader

    def _note_sudden_exit(self) -> None:
        self._heartbeat.note_ending("stopped")
        message = f"Stopped at once. {self._what_is_safe()}"
        self._journal.record("stopped", message, step=self.keeper.cursor.step, signal="SIGINT", saved=False)

    def _what_is_safe(self) -> str:
        step = self.keeper.writer.safe_step
        return "Nothing is saved." if step is None else f"Step {step:,} is saved; the same command resumes from there."

    def _record_ending(self, error: BaseException | None) -> None:
        self._progress.close()
        position = self.keeper.cursor.position
        if isinstance(error, Exception):
            position = self.passes.left_in or position
        record, place = self._journal.record, position._asdict()
        if error is None:
            ending = "finished"
            record(ending, **place)
        elif isinstance(error, Stopped):
            ending, name = "stopped", signal.Signals(error.signal_number).name
            lost = "" if error.saved else f" Step {place['step']:,} could not be saved: {self.keeper.writer.failure}"
            record(ending, f"Stopped by {name}.{lost} {self._what_is_safe()}", **place, signal=name, saved=error.saved)
        elif isinstance(error, SystemExit | KeyboardInterrupt):
            ending = "exited"
            record("stopped", **place, signal=None, saved=False)
        elif isinstance(error, Halt):
            ending = "halted"
            own = isinstance(error, RankMismatch) and "has waited" in str(error)  # only this rank knows
            record(ending, str(error), aloud=False, own=own, **place)
        else:
            ending = kind_of(error, self._comm.world)
            trace = "".join(traceback.format_exception(error))[-8000:]
            record("crashed", own=True, **place, kind=ending, error=one_line(error), traceback=trace)
        self._heartbeat.note_ending(ending, one_line(error) if error else "")
        self._heartbeat.move(Activity.ENDED, *position)


def kind_of(error: BaseException, world: int) -> str:
    """A supervisor restarts all but "usage" and "bug"."""
    if isinstance(error, UsageError):
        return "usage"
    if isinstance(error, PeerLost) or (world > 1 and any(mark in one_line(error) for mark in _LOST_CONTACT)):
        return "peer"
    if isinstance(error, RanksOutOfStep):
        return "ranks"
    if ruins_device(error):
        return "device"
    return "worker" if isinstance(error, RuntimeError) and "DataLoader worker (pid" in str(error) else "bug"
