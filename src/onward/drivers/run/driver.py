"""The driver behind `Run`: its loops lead the script back to a checkpoint's place, and on from there."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from onward.channel.heartbeat import Activity
from onward.checkpoint.save_policy import SaveReason
from onward.checkpoint.snapshot import Snapshot
from onward.data.owned.sources import is_function
from onward.drivers.run.batch_loop import BatchLoop
from onward.drivers.run.global_batch import Grouping
from onward.drivers.run.on_device import LateSteps
from onward.drivers.run.optimizer_names import OptimizerNames
from onward.drivers.run.progress import Progress, ProgressInfo
from onward.drivers.run.running import RunningLoops
from onward.drivers.run.script_state import LoopState, Mark, ScriptState
from onward.errors import Halt, UsageError
from onward.session.run_state import PendingRestore, Position
from onward.session.session import Phase, Session
from onward.session.settings import Settings
from onward.state.graph.consumers import Offsets
from onward.state.graph.graph import Graph
from onward.state.graph.scopes import Frames
from onward.state.tracked import Tracked


class LoopDriver:
    """Starts a session, and drives it from `run.epochs`, `run.batches` and `run.steps`.

    Args:
        settings: The run's options.
        objects: The objects to track, by name.
        progress: Whether to show progress.
    """

    def __init__(self, settings: Settings, objects: Mapping[str, Any], *, progress: bool) -> None:
        self._running = RunningLoops(frames := Frames())
        self.session = Session.open(settings, Tracked(objects, Graph(frames, self._running.counters)), ScriptState)
        self.state = self.session.state
        self.session.files.before_model(self.state.checks.halt_if_another_training)
        self._warn_at_start()
        self.optimizer_names: OptimizerNames | None = None
        self.step = LateSteps(self.session).step if self.session.health.late.is_possible else self.session.step
        self._batches = BatchLoop(self.session, self._safe_point)
        self._progress = Progress(enabled=progress and self.session.ranks.comm.is_main)
        self._kind, self._goal = "", 0
        """The outermost loop that is running, and its count."""
        self._loops_entered = self._passes_in_epoch = 0
        self._steps_source: Any = None
        self._mark_after_loop: Mark | None = None
        self._rebuilding = False
        """Whether an epoch is running again with no batches, only to change the model's layers."""
        self._broken = False
        """Whether the script has left a loop early, and its end is yet to be saved."""
        self._left_at: Position | None = None
        """Where it left, before the position moved on as it does for a `break`."""
        self._snapshot_at_break: Snapshot | None = None
        self.session.process.signals.deferring = bool(self.session.process.signals.received)

    def _warn_at_start(self) -> None:
        journal = self.session.records.journal
        for name in self.session.tracked.strays():
            message = (
                f"{name} trains parameters that no tracked object holds. They are saved, but buffers beside them are "
                "not, and where neither a variable's name nor a first value tells two apart, a resume goes by their "
                "order. Track them, or their module."
            )
            journal.record("warning", message)
        if (reason := self.session.ranks.parallel.inexact) and self.session.resumed:
            journal.inexact(reason, self.session.position.step)
        elif reason:
            journal.record("warning", f"A resume will not match an unbroken run bit for bit: {reason}.", reason=reason)

    @property
    def abandoning(self) -> bool:
        """Whether nothing of the present epoch will be kept."""
        return self._rebuilding or self.session.phase in (Phase.DIVERGED, Phase.ROLLING_BACK)

    def log(self, values: dict[str, float]) -> None:
        """Records metrics, and sees that the weights behind a new best are saved."""
        session, tracked = self.session, self.session.tracked
        if not session.log(values):
            return
        is_unspent = tracked.optimizers and not any(one.spent for one in tracked.optimizers)
        about_to_change = session.body.is_open and is_unspent
        if self.session.ranks.comm.world > 1 or (self._kind and not about_to_change):
            session.request_save(SaveReason.BEST)
        elif not (tracked.flaws() or session.health.late.read()):
            # No safe point will see these weights, so they are kept as they are.
            self._finish_broken_loop()
            session.save(SaveReason.BEST, resumable=False)

    def close(self, error: BaseException | None) -> None:
        """Ends the loops and the session. `error` is what is leaving the `Run`'s block."""
        self.session.process.signals.deferring = True
        try:
            self._running.close("outer")
            if error is None and self.session.process.signals.raised is None:
                self._finish()
        except BaseException as failure:
            error = failure
            raise
        finally:
            self._snapshot_at_break = self._mark_after_loop = None
            self._progress.close(self._progress_info)
            failed = error or self.session.process.signals.raised
            self.session.close(
                error, (self._batches.left_in or (self._left_at if self._broken else None)) if failed else None
            )
            if not failed:
                self._progress.finish(self.session.position.step)

    def _finish(self) -> None:
        self._finish_broken_loop()
        if not self._loops_entered:
            self.state.checks.check_restructured_model(self.state.restructuring.unlike)
        elif (pending := self.session.pending) is not None:
            raise Halt(
                f"The checkpoint was taken in the script's loop number {pending.position.loop + 1}, and the script now "
                f"has only {self._loops_entered}. Nothing was changed. Put the earlier loops back, or choose another "
                "folder."
            )
        self.state.checks.halt_if_another_training()

    # The three loops

    def epochs(self, count: int, made_at: Offsets) -> Iterator[int]:
        yield from self._running.run("outer", self._epochs(count), made_at, epochs=True)

    def batches(self, source: Any, group: Grouping, made_at: Offsets) -> Iterator[Any]:
        if is_function(source):
            raise UsageError("A function of the step has no epochs. Give it to run.steps(function, n).")
        if self._kind == "epochs":
            yield from self._running.run("inner", self._pass_in_epoch(source, group), made_at)
        else:
            yield from self._running.run("outer", self._lone_pass(source, group), made_at)

    def steps(self, source: Any, count: int, group: Grouping, made_at: Offsets) -> Iterator[Any]:
        yield from self._running.run("outer", self._steps(source, count, group), made_at)

    def _epochs(self, count: int) -> Generator[int, None, None]:
        session = self.session
        self._before_loop()
        yield from self._rebuild_model()
        if not self._begin_loop("epochs", count):
            return
        with self._outermost("epochs", count):
            self._passes_in_epoch = 1
            while True:
                self._top_of_loop()
                if (
                    session.pending
                    and session.pending.position.part is not None
                    and session.pending.position.epoch < count
                ):
                    self._return_to(0)
                else:
                    if session.pending is not None:
                        session.arrive()
                    ending = session.position.epoch >= count
                    # The next safe point knows the coming epoch's dataset, so a save that can wait for it does.
                    if not self._safe_point(by_policy=not self._passes_in_epoch, ending=ending):
                        continue
                    if ending:
                        return
                    self._adopt_new_seed()
                    self.state.marks = [self._mark()]
                self._passes_in_epoch = 0
                self.session.process.heartbeat.move(Activity.OUTSIDE, *session.position.public)
                yield session.position.epoch
                self._running.close("inner")
                self._end_epoch()

    def _end_epoch(self) -> None:
        session, position = self.session, self.session.position
        if session.phase is Phase.DIVERGED:
            session.roll_back()
        elif session.pending is None:
            self.state.checks.before_step()
            self.state.restructuring.note_epoch(position.loop, position.epoch, ended=True)
            own_step = not self._passes_in_epoch  # an epoch that iterates by itself is one step
            session.move(replace(position, step=position.step + own_step).next_epoch(), trained=True)
        elif session.phase is Phase.SEEKING:
            raise Halt(
                f"The checkpoint was taken in call {(session.pending.position.part or 0) + 1} of run.batches in epoch "
                f"{position.epoch}, which the script no longer makes. Undo that edit, or choose another folder."
            )

    def _pass_in_epoch(self, source: Any, group: Grouping) -> Generator[Any, None, None]:
        session = self.session
        number, self._passes_in_epoch = self._passes_in_epoch, self._passes_in_epoch + 1
        if self.abandoning:
            session.tracked.observe()  # a group that the head has added, before the tail's schedule changes it
            return
        if session.pending is None:
            session.move(replace(session.position, part=number, batch=0, data=None))
        elif number < (session.pending.position.part or 0):
            self._return_to(number + 1)
            return
        try:
            yield from self._batches.over(source, group, more_epochs=session.position.epoch + 1 < self._goal)
        finally:
            with suppress(RuntimeError):  # the device may be ruined
                self.state.marks.append(self._mark())

    def _lone_pass(self, source: Any, group: Grouping) -> Generator[Any, None, None]:
        """Makes one pass that is an epoch by itself, for `run.batches` outside `run.epochs`."""
        session = self.session
        self._before_loop(source)
        if not self._begin_loop("batches", 0):
            return
        with self._outermost("batches", 0):
            while True:
                self._top_of_loop()
                session.move(replace(session.position, part=0))
                yield from self._batches.over(source, group)
                if session.pending is None:
                    session.move(replace(session.position, left_at=0), trained=True)
                    if self._safe_point(ending=True):
                        return

    def _steps(self, source: Any, count: int, group: Grouping) -> Generator[Any, None, None]:
        session = self.session
        continues, self._steps_source = source is self._steps_source and session.position.kind == "steps", source
        self._before_loop(source)
        if not self._begin_loop("steps", count, continues=continues):
            return
        with self._outermost("steps", count):
            while True:
                self._top_of_loop()
                session.move(replace(session.position, part=0))
                exhausted = yield from self._batches.over(source, group, until=count)
                if exhausted and not session.position.batch:
                    raise UsageError(
                        f"The source of run.steps gave no batch in epoch {session.position.epoch}. It is empty, "
                        "smaller than one batch with drop_last=True, or an iterator that can be read only once."
                    )
                if exhausted:
                    session.move(session.position.next_epoch())
                    self._adopt_new_seed()
                elif session.pending is None and self._safe_point(ending=True):
                    return

    def _adopt_new_seed(self) -> None:
        if (seed := self.session.settings.seed) is not None:
            self.state.loaders.seed = seed

    # Leading the script to a pending checkpoint

    def _mark(self, *, after_loop: bool = False) -> Mark:
        return self.state.mark(self.session.position.public, after_loop=after_loop)

    def _return_to(self, mark: int | None) -> None:
        assert self.session.pending is not None
        place = self.state.return_to(self.session.pending.stored, mark)
        self.session.move(replace(self.session.position, **place._asdict()))

    def _before_loop(self, source: Any = None) -> None:
        self._finish_broken_loop()
        self.state.begin_loop(self._loops_entered, source)
        self.optimizer_names = OptimizerNames(self.session.tracked)

    def _begin_loop(self, kind: str, goal: int, *, continues: bool = False) -> bool:
        """Enters the next outermost loop. Returns False if an earlier attempt completed it."""
        session, state, pending = self.session, self.state, self.session.pending
        number, self._loops_entered = self._loops_entered, self._loops_entered + 1
        session.tracked.observe(outside_loops=True)
        if pending is not None and number < pending.position.loop:
            if number == pending.position.loop - 1:
                self._return_to(None)
            return False
        if pending is None:
            position = session.position if session.position.part is None or continues else session.position.next_epoch()
            session.move(replace(position, loop=number, kind=kind, left_at=None))
            session.request_save(SaveReason.START)
            state.lead_in_with(self._mark_after_loop)
            self._mark_after_loop = None
            state.checks.forget_datasets()
            return True
        if pending.position.kind != kind:
            raise Halt(
                f"The checkpoint was taken in run.{pending.position.kind}, where the script now calls run.{kind}. "
                "Nothing was changed. Undo that edit, or choose another folder."
            )
        if pending.position.left_at is None and kind != "batches":
            state.checks.note_lower_goal(
                goal, pending.position.epoch if kind == "epochs" else pending.position.step, kind
            )
        if pending.position.left_at is not None and goal <= pending.position.left_at:
            session.arrive()
            self._mark_after_loop = self._mark(after_loop=True)
            return False
        session.amend_pending(left_at=None)
        return True

    def _top_of_loop(self) -> None:
        """Ends an abandoned epoch."""
        self.session.seek()
        if pending := self.session.pending:
            self.state.refuse_other_layers(pending, self._at_epochs_head(pending))

    @staticmethod
    def _at_epochs_head(pending: PendingRestore) -> Mapping[str, Any]:
        marks = LoopState.of(pending.stored).marks
        return marks[0] if marks and pending.position.kind == "epochs" else pending.stored.state

    def _rebuild_model(self) -> Iterator[int]:
        """Yields the epochs that changed the model's layers before the checkpoint, and gives them no batches."""
        session, pending, position = self.session, self.session.pending, self.session.position
        if pending is None or session.tracked.structure.changed() == self._at_epochs_head(pending).get("structure", {}):
            return
        for loop, epoch in pending.stored.state["run"]["restructuring"].get("epochs", ()):
            if loop == self._loops_entered and (loop, epoch) < (pending.position.loop, pending.position.epoch):
                message = (
                    f"Epoch {epoch:,} changed the model's layers, so it runs again with no batches, to do so anew."
                )
                self.session.records.journal.record("notice", message, step=position.step)
                self._kind, self._rebuilding = "epochs", True
                session.move(replace(position, epoch=epoch))
                try:
                    yield epoch
                finally:
                    self._running.close("inner")
                    self._kind, self._rebuilding = "", False
                    session.move(position)

    # Leaving a loop

    @contextmanager
    def _outermost(self, kind: str, goal: int) -> Iterator[None]:
        self._kind, self._goal, self.session.process.signals.deferring = kind, goal, True
        try:
            yield
        except GeneratorExit:
            self._note_break()
            raise
        else:
            self._mark_after_loop = self._mark(after_loop=True)
        finally:
            self._progress.close(self._progress_info)
            self._kind, self.optimizer_names, self.session.process.signals.deferring = "", None, self._broken
            self.session.ranks.comm.place = "outside the loops"
            self.session.process.heartbeat.beat(Activity.OUTSIDE)

    def _note_break(self) -> None:
        """Takes the state as the script leaves a loop. Whether by `break` or by an error shows only later."""
        session, self._broken, self._left_at = self.session, True, self.session.position.public
        self._running.close("inner")
        if session.phase is not Phase.RUNNING:
            return
        position = replace(session.position, left_at=self._goal)
        if self._kind == "epochs":
            with suppress(RuntimeError):
                self.state.restructuring.note_epoch(position.loop, position.epoch, ended=True)
        session.move(position.next_epoch() if self._kind == "epochs" else position, trained=True)
        with suppress(Exception):  # the device may be ruined
            self._mark_after_loop = self._mark(after_loop=True)
            alone = self.session.ranks.comm.world == 1  # other ranks may not be leaving
            if (
                alone
                and session.checkpoints.copy_fits(self.state.expected_bytes())
                and not (session.health.late.read() or session.tracked.flaws())
                and session.settle()
            ):
                self._snapshot_at_break = session.saver.snapshot(session.position, SaveReason.END)

    def _finish_broken_loop(self) -> None:
        if not self._broken:
            return
        session, snapshot, self._broken, self._snapshot_at_break = self.session, self._snapshot_at_break, False, None
        if snapshot is not None:
            session.saver.submit(snapshot)
        elif session.phase is Phase.SEEKING:
            session.arrive()  # it left at the head of the epoch that was being resumed
        elif session.phase is Phase.ROLLING_BACK or not self._safe_point(ending=True):
            raise Halt("The script left its loop while the run was rolling back. Run again to go on from the rollback.")
        self.session.process.signals.deferring = False

    # Progress

    def _safe_point(self, *, by_policy: bool = True, ending: bool = False) -> bool:
        if self._progress.due(now := time.monotonic()):
            self._progress.show(now, self._progress_info())
        position, length = self.session.position, self._batches.length
        if self._kind == "steps":
            self.session.records.journal.total_steps = self._goal
        elif length and position.part is not None:
            left = max(1, self._goal - position.epoch) * length
            self.session.records.journal.total_steps = position.step - position.batch + left
        return self.session.safe_point(by_policy=by_policy, ending=ending)

    def _progress_info(self) -> ProgressInfo:
        return ProgressInfo.of(self.session, self._kind, self._goal, self._batches.length)
