"""`epochs`, `batches` and `steps`: leading the script back to a checkpoint's place, and on from there."""

from __future__ import annotations

import math
import weakref
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from onward.checkpoint.snapshot import Snapshot
from onward.core.safe_point import SafePoint
from onward.data.sources import is_function
from onward.errors import Halt, UsageError
from onward.loop.batch_loop import BatchLoop
from onward.rundir.heartbeat import Activity
from onward.state.tracked import Tracked

T = TypeVar("T")


class LoopDriver:
    def __init__(self, point: SafePoint, passes: BatchLoop, tracked: Tracked) -> None:
        self._point, self._passes, self._tracked = point, passes, tracked
        self._keeper, self._context = point.keeper, point.context
        self._untracked = point.keeper.untracked
        self._entered = 0
        self._parts = 0
        self._running: dict[str, weakref.ref[Generator[Any, None, None]]] = {}
        self._steps_source: Any = None
        self._left_behind: Any = None
        self._broken = False
        self._last_word: Snapshot | None = None
        self.kind = ""
        """Of the outermost loop that is running."""
        self.goal = 0
        self.abandoning = False
        """Whether what is left of this epoch belongs to a course that was rolled back."""

    def _start(self, level: str, loop: Generator[T, None, None]) -> Iterator[T]:
        """A script that keeps an iterator in a variable can leave it without closing it. The next one does that."""
        self._close(level)
        own = self._running[level] = weakref.ref(loop)
        try:
            for item in loop:
                yield item
                if self._running.get(level) is not own:
                    raise UsageError(
                        "run.epochs, run.batches and run.steps cannot be nested, except run.batches in run.epochs. "
                        "Iterate over a validation loader directly."
                    )
        finally:
            loop.close()

    def _close(self, level: str) -> None:
        for name in ("inner", "outer") if level == "outer" else (level,):
            if (reference := self._running.pop(name, None)) and (loop := reference()):
                loop.close()

    def epochs(self, count: int) -> Iterator[int]:
        yield from self._start("outer", self._epochs(count))

    def batches(self, source: Any, group: int) -> Iterator[Any]:
        if is_function(source):
            raise UsageError("A function of the step has no epochs. Give it to run.steps(function, n).")
        if self.kind == "epochs":
            yield from self._start("inner", self._part(source, group))
        else:
            yield from self._start("outer", self._lone_pass(source, group))

    def steps(self, source: Any, count: int, group: int) -> Iterator[Any]:
        yield from self._start("outer", self._steps(source, count, group))

    def _prepare(self, source: Any = None) -> None:
        self.finish_broken_loop()
        self._untracked.begin_loop(source, first=not self._entered)

    def _begin(self, kind: str, goal: int, *, continues: bool = False) -> bool:
        """Returns False for a loop that an earlier attempt completed."""
        keeper = self._keeper
        number, self._entered = self._entered, self._entered + 1
        if (target := keeper.target) is not None and number < target.cursor.loop:
            if number == target.cursor.loop - 1:
                keeper.return_to(target.lead_in)
            return False
        self._tracked.observe(outside_loops=True)
        if target is not None:
            keeper.check_contents()
        if target is None:
            cursor = keeper.cursor
            if cursor.part is not None and not continues:
                cursor.next_epoch()
            cursor.loop, cursor.kind, cursor.left_at = number, kind, None
            keeper.lead_in, keeper.marks, keeper.request = self._left_behind, [], "start"
            keeper.forget_datasets()
        elif target.cursor.kind != kind:
            raise Halt(
                f"The checkpoint was taken in run.{target.cursor.kind}, where the script now calls run.{kind}. "
                "Nothing was changed. Undo that edit, or choose another folder."
            )
        elif target.cursor.left_at is not None and goal <= target.cursor.left_at:
            keeper.arrive()
            self._left_behind = keeper.mark()
            return False
        else:
            target.cursor.left_at = None
        return True

    @contextmanager
    def _outermost(self, kind: str, goal: int) -> Iterator[None]:
        self.kind, self.goal, self._point.signals.deferring = kind, goal, True
        try:
            yield
        except GeneratorExit:
            self._note_break()
            raise
        else:
            self._left_behind = self._keeper.mark()
        finally:
            self.kind, self._point.signals.deferring = "", self._broken
            self._untracked.end_loop()
            self._context.comm.place = "outside the loops"
            self._point.progress.close()
            self._context.heartbeat.beat(Activity.OUTSIDE)

    def _note_break(self) -> None:
        """A `break` and an exception look alike from here. The state is taken now, and saved if it was a `break`."""
        keeper, self._broken = self._keeper, True
        self._untracked.end_loop()
        self._close("inner")
        if keeper.target is not None or self._point.health.divergence is not None:
            return
        if self.kind == "epochs":
            with suppress(RuntimeError):
                self._untracked.restructuring.note_epoch(keeper.cursor.loop, keeper.cursor.epoch, ended=True)
            keeper.cursor.next_epoch()
        keeper.cursor.left_at, keeper.moved = self.goal, True
        with suppress(Exception):  # the device may be ruined
            self._left_behind = keeper.mark()
            # Other ranks may not be leaving.
            if self._context.comm.world == 1 and keeper.copy_fits() and not self._tracked.flaws():
                self._last_word = keeper.snapshot("end")

    def finish_broken_loop(self) -> None:
        if not self._broken:
            return
        keeper, self._broken = self._keeper, False
        if self._last_word is not None:
            keeper.writer.submit(self._last_word, 0.0)
            self._last_word, keeper.moved, keeper.request = None, False, ""
        elif keeper.target is not None and not self.abandoning:
            keeper.arrive()  # it left at the head of the epoch that was being resumed
        elif keeper.target is not None or not self._point.reach(ending=True):
            raise Halt("The script left its loop while the run was rolling back. Run again to go on from the rollback.")
        self._point.signals.deferring = False

    def finish(self) -> None:
        self._close("outer")
        self.finish_broken_loop()
        if not self._entered:
            self._keeper.check_changed_model()
        if self._keeper.target is not None and self._entered:
            raise Halt(
                f"The checkpoint was taken in the script's loop number {self._keeper.target.cursor.loop + 1}, and the "
                f"script now has only {self._entered}. Nothing was changed. Put the earlier loops back, or choose "
                "another folder."
            )

    def abandon(self) -> None:
        self._close("outer")
        self._broken, self._last_word = False, None

    def _epochs(self, count: int) -> Generator[int, None, None]:
        keeper = self._keeper
        self._prepare()
        yield from self._change_the_model_again()
        if not self._begin("epochs", count):
            return
        with self._outermost("epochs", count):
            self._parts, first = 1, True
            while True:
                self.abandoning = False
                first = first or keeper.target is not None
                keeper.check_layers()
                if keeper.target and keeper.target.cursor.part is not None and keeper.target.cursor.epoch < count:
                    keeper.return_to(keeper.target.marks[0])
                else:
                    if keeper.target is not None:
                        keeper.arrive()
                    ending = keeper.cursor.epoch >= count
                    # The next safe point knows the coming epoch's dataset, so a save that can wait for it does.
                    if not self._point.reach(by_cadence=not self._parts, ending=ending):
                        continue
                    if ending:
                        return
                    self._adopt_new_seed()
                    keeper.marks = [keeper.mark()]
                if first:
                    self._untracked.begin_epochs()
                self._parts, first = 0, False
                self._context.heartbeat.move(Activity.OUTSIDE, *keeper.cursor.position)
                yield keeper.cursor.epoch
                self._close("inner")
                self._end_epoch()

    def _change_the_model_again(self) -> Iterator[int]:
        """Yields the epochs that changed the model's layers before the checkpoint, and gives them no batches."""
        keeper = self._keeper
        if keeper.target is None or self._tracked.restructured() == keeper.target.structure_at_head:
            return
        position = keeper.cursor.position
        for epoch in keeper.target.changing_epochs(self._entered):
            message = f"Epoch {epoch:,} changed the model's layers, so it runs again with no batches, to do so anew."
            self._context.journal.record("notice", message, step=position.step)
            self.kind, self.abandoning, keeper.cursor.epoch = "epochs", True, epoch
            try:
                yield epoch
            finally:
                self._close("inner")
                self.kind, self.abandoning, keeper.cursor.epoch = "", False, position.epoch

    def _end_epoch(self) -> None:
        keeper, divergence = self._keeper, self._point.health.divergence
        if divergence is not None:
            self._point.rollbacks.perform(divergence)
        elif keeper.target is None:
            keeper.before_step()
            self._untracked.end_epoch(keeper.cursor)
            keeper.cursor.step += not self._parts  # an epoch that iterates by itself is one step
            keeper.cursor.next_epoch()
            keeper.moved = True
        elif not self.abandoning:
            raise Halt(
                f"The checkpoint was taken in call {(keeper.target.cursor.part or 0) + 1} of run.batches in epoch "
                f"{keeper.cursor.epoch}, which the script no longer makes. Undo that edit, or choose another folder."
            )

    def _adopt_new_seed(self) -> None:
        if (seed := self._point.settings.seed) is not None:
            self._context.seed = seed

    def _part(self, source: Any, group: int) -> Generator[Any, None, None]:
        keeper = self._keeper
        number, self._parts = self._parts, self._parts + 1
        if self.abandoning or self._point.health.divergence is not None:
            return
        if keeper.target is not None and number < (keeper.target.cursor.part or 0):
            keeper.return_to(keeper.target.marks[number + 1])
            return
        if keeper.target is None:
            keeper.cursor.part, keeper.cursor.batch, keeper.cursor.bookmark = number, 0, None
        try:
            yield from self._passes.over(source, group, more_epochs=keeper.cursor.epoch + 1 < self.goal)
            self.abandoning = keeper.target is not None
        finally:
            with suppress(RuntimeError):  # the device may be ruined
                keeper.marks.append(keeper.mark())

    def _lone_pass(self, source: Any, group: int) -> Generator[Any, None, None]:
        """Outside `run.epochs`, each call is an epoch."""
        keeper = self._keeper
        self._prepare(source)
        if not self._begin("batches", 0):
            return
        with self._outermost("batches", 0):
            while True:
                keeper.check_layers()
                keeper.cursor.part = 0
                yield from self._passes.over(source, group)
                if keeper.target is None:
                    keeper.cursor.left_at, keeper.moved = 0, True
                    if self._point.reach(ending=True):
                        return

    def _steps(self, source: Any, count: int, group: int) -> Generator[Any, None, None]:
        keeper = self._keeper
        continues, self._steps_source = source is self._steps_source and keeper.cursor.kind == "steps", source
        self._prepare(source)
        if not self._begin("steps", count, continues=continues):
            return
        with self._outermost("steps", count):
            while True:
                keeper.check_layers()
                keeper.cursor.part = 0
                exhausted = yield from self._passes.over(source, group, until=count)
                if exhausted and not keeper.cursor.batch:
                    raise UsageError(
                        f"The source of run.steps gave no batch in epoch {keeper.cursor.epoch}. It is empty, smaller "
                        "than "
                        "one batch with drop_last=True, or an iterator that can be read only once."
                    )
                if exhausted:
                    keeper.cursor.next_epoch()
                    self._adopt_new_seed()
                elif keeper.target is None and self._point.reach(ending=True):
                    return

    def share_done(self) -> float | None:
        cursor, length = self._keeper.cursor, self._passes.length
        within = min(1.0, cursor.batch / length) if length and cursor.part is not None else 0.0
        if self.kind == "batches":
            return within if length else None
        done = cursor.step if self.kind == "steps" else cursor.epoch + within
        return min(1.0, done / (self.goal or math.inf))
