"""`ScriptDriver`: it hears the tops of a script's own loops, and drives a session from them."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from onward.channel.heartbeat import ATTACH, Activity
from onward.checkpoint.save_policy import SaveReason
from onward.drivers.script import chains, hooks, own_resume, sites
from onward.drivers.script.faults import Faults
from onward.drivers.script.levels import Drawn, Level
from onward.drivers.script.passes import pulling
from onward.drivers.script.places import Places
from onward.drivers.script.replay import NOTHING, Followed
from onward.drivers.script.saves import Saves
from onward.drivers.script.sites import Site
from onward.drivers.script.state import LoopsState, Place
from onward.drivers.script.steps import Steps
from onward.errors import exit_plainly
from onward.guard.index_checks import BoundsCheck
from onward.session.run_state import LoopPosition
from onward.session.session import Phase, Session
from onward.state import devices
from onward.utils.patching import nothing

_LONGEST_REHEARSAL = 5.0


class ScriptDriver:
    """Runs one training, from the entry of its outermost loop to that loop's end.

    Args:
        session: The run's session.
        loaders: Those that the script has set up.
        saves: What looks after the script's own saves.
        on_idle: Is called in place of the session's ending, if the loop has not trained.
    """

    def __init__(
        self, session: Session[LoopsState], loaders: list[Any], saves: Saves, on_idle: Callable[[], None]
    ) -> None:
        self.session, self._state, self._saves, self._on_idle = session, session.state, saves, on_idle
        self._comm, self._heartbeat = session.ranks.comm, session.process.heartbeat
        self.levels: list[Level] = []
        self._faults = Faults(session, self.levels, lambda: self._steps)
        self._steps = Steps(session, self._faults.on_gradient)
        self._places = Places(session, self.levels, loaders, self._steps, saves, self._on_arrival)
        self.sources, self._kept, self._marks = self._places.sources, self._places.kept, self._places.marks
        self._stepping: set[Site] = set()
        self._is_due, self._is_nested, self._has_finished, self._is_checked = True, False, False, False
        self._is_saved_as_finished = bool(session.pending and session.pending.stored.manifest.reason == "end")
        self._stopping_since: float | None = None
        self._bounds = ExitStack()
        self._turns = 0
        """How many the outermost loop has, if that is known."""
        self._state.loops, saves.session = self._places, session
        if (options := os.environ.pop(ATTACH, None)) is not None:  # what the loop launches is not this run
            session.exit_stack.callback(os.environ.__setitem__, ATTACH, options)
        for reason in filter(None, (session.ranks.parallel.inexact, self._state.unseen)):
            if session.resumed:
                self._state.checks.note_inexact(reason)
            else:
                message = f"A resume will not match an unbroken run bit for bit: {reason}."
                session.records.journal.record("warning", message, reason=reason)
        if self._places.way is None:
            session.move(LoopPosition(kind="script", part=0))
            session.request_save(SaveReason.START)
            self._begin_training()

    def _begin_training(self) -> None:
        self.session.tracked.observe()
        self.session.verification.watch_parameters()
        self._steps.prepare()

    # Entering and leaving loops

    def enter(self, site: Site, frame: FrameType) -> hooks.Loop:
        if pulling or self._faults.turn or self._has_finished or devices.is_capturing():
            return hooks.Loop()
        self._bounds.close()
        level = Level(self, site, frame, self.levels[-1] if self.levels else None)
        self.levels.append(level)
        if level.outer is None and not any("backward" in name for name in site.mentions()):
            self.session.exit_stack.enter_context(register_optimizer_step_pre_hook(self._before_update))
        level.first_backward = level.backwards_before = self._steps.backwards
        self._places.enter(level)
        return level

    def exit(self, level: Level, error: BaseException | None) -> None:
        self._bounds.close()
        self.sources.are_savable = True
        try:
            if level.source is not None and not self.session.tracked.graph.is_set_up(level.source.iterator):
                self._kept.unshare(level.source)
            if error is None and self._places.way is not None and level.stored is not None:
                raise self._places.lost_the_way(level)
            if error is None and not self._has_finished:
                self._end_turn(level)
                self.session.rehearsal.abandon() if not self._steps.is_open else None
            if level.outer is not None and level.path and self._steps.backwards != level.backwards_before:
                level.outer.trained_in.append(level.path)
        except BaseException as failure:
            error = failure
            raise
        finally:
            self.levels.pop()
            if level.outer is None:
                self._close(error, level.frame)

    def _close(self, error: BaseException | None, frame: FrameType) -> None:
        session, hooks.training = self.session, None
        is_meant = isinstance(error, SystemExit) and not error.code and self._comm.world == 1
        is_meant |= isinstance(error, Exception) and self._comm.world == 1 and self._is_handled(error, frame)
        error = None if is_meant and session.phase is Phase.RUNNING else error
        try:
            if error is None and not self._has_finished:
                self._steps.end_if_made()
            self._steps.abandon()
            if error is None and not session.position.step and not session.resumed:
                return self._on_idle()
            if error is None:
                self._steps.flush()
                self._saves.finish()
                if not self._has_finished and session.saver.dirty:  # a resume cannot skip it, and repeats its end
                    session.save(SaveReason.REQUESTED, resumable=False)
                self._state.checks.halt_if_another_training()
        except BaseException as failure:
            error = failure
            raise
        finally:
            self._saves.session = None
            self._kept.close()
            exit_plainly(error)
            try:
                session.close(error)
            except BaseException as failure:
                exit_plainly(failure)
                raise
        return None

    @staticmethod
    def _is_handled(error: BaseException, frame: FrameType) -> bool:
        """Tells whether the script ends its loop by an exception of its own."""
        is_own = not type(error).__module__.startswith(("builtins", "torch", "onward")) or type(error) is StopIteration
        return is_own and sites.is_caught(error, frame)

    def give_way(self) -> None:
        """Ends the session for a framework to begin its own, unless the loop has trained."""
        if not self.session.position.step and not self.session.resumed and not self._steps.backwards:
            self._has_finished, hooks.training, self._saves.session = True, None, None
            self._on_idle()
            self._on_idle = lambda: None

    def before_header(self, level: Level) -> None:
        self._places.before_header(level)

    def kept(self, level: Level, value: Any) -> Any:
        """An iterator that the script has set up outlasts the loop, and so is followed by itself."""
        graph = self.session.tracked.graph
        if not (hasattr(type(value), "__next__") and graph.is_set_up(value) and self._kept.is_followed(value)):
            return value
        level.takes_from_kept = self.sources.are_savable = True
        return chains.Through(functools.partial(self.next, value), functools.partial(len, value))

    def follow(self, level: Level, iterable: Any) -> None:
        if level.outer is None and type(iterable).__name__ in ("range", "list", "tqdm", "tqdm_asyncio"):
            with suppress(TypeError, OverflowError):
                self._turns = len(iterable)
        left_out = range(0)
        if level.is_savable and (now := chains.range_of(iterable)) is not None:
            whole = level.numbers = own_resume.whole_range(self.session, level, now)
            left_out = whole[: (now.start - whole.start) // whole.step]
        level.source = Followed(iter(iterable), self.sources, left_out)
        level.source.trains = self._trains(level.site)
        if not self.session.tracked.graph.is_set_up(level.source.iterator):
            self._kept.share(level.source)

    def _trains(self, site: Site | None) -> bool:
        """Tells whether batches that are taken here are for training, so that a bad sample may be left out."""
        if site in self._stepping or not torch.is_grad_enabled():
            return site in self._stepping and torch.is_grad_enabled()
        modules = self.session.tracked.modules
        return bool(site and site.calls_backward) or not modules or any(one.target.training for one in modules)

    # Turns

    def next_item(self, level: Level) -> Any:
        """Is called for each turn of a `for`."""
        source = level.source
        assert source is not None
        if self._places.way is not None and (item := self._places.seek(level)) is not NOTHING:
            return item
        seconds = self._top(level)
        try:
            is_an_epoch = level.outer is not None and (source.has_training_pass or level.takes_from_kept)
            if is_an_epoch and self._places.way is None and self.session.callback.ends_epoch():
                raise StopIteration
            self._heartbeat.beat(Activity.LOADING)
            item = source.next(closely=level.is_savable and not level.takes_from_kept)
        except StopIteration:
            self.run_out(level)
            raise
        self.sources.are_savable, level.drawn = True, [Drawn.of(None, item, source.loaded)]
        if source.loaded and self._places.way is None:
            self._steps.note_batches(source.loaded)
        self._begin_turn(level, seconds)
        return item

    def next_test(self, level: Level) -> bool:
        """Is called for each turn of a `while`."""
        if self._places.way is not None:
            try:
                if self._places.seek(level) is not NOTHING:
                    return True
            except StopIteration:
                return False
        seconds = self._top(level)
        level.was_dirty = self.session.saver.dirty
        self._begin_turn(level, seconds)
        return True

    def next(self, iterator: Any) -> Any:
        """Does as `next`, on an iterator that the script keeps."""
        if self._faults.turn is not None:
            return self._faults.turn.next(iterator)
        if not (hooks.is_main_thread() and self.levels and self._kept.is_followed(iterator)):
            return next(iterator)
        followed, level = self._kept.follow(iterator), self.levels[-1]
        if followed is not level.source:
            followed.trains = self._trains(level.site if pulling else None)
        item = self._kept.take(followed)
        if followed.loaded and pulling:
            pulling[-1].loaded += followed.loaded
        elif not pulling and self._places.way is None and len(level.drawn) < 100:
            level.drawn.append(Drawn.of(iterator, item, followed.loaded))
            self._steps.note_batches(followed.loaded)
        return item

    def backward(self, run: Callable[[], None], tensors: Any) -> None:
        if self._faults.turn is not None:
            return self._faults.turn.backward(run, tensors)
        if self._places.way is not None or self._has_finished or not (self.levels and hooks.is_main_thread()):
            self._steps.backwards += self._places.way is not None
            return run()
        if pulling and self.levels[-1].is_savable:
            self._refuse_generator()
        if self.levels[-1].site not in self._stepping:
            self._stepping.update(one.site for one in self.levels)
            for source in filter(None, (one.source for one in self.levels)):
                source.trains = True
        if not self._is_checked:
            self._is_checked = True
            self.sources.check(self.session.position.step + 2) if self._comm.world > 1 else None
        return self._steps.backward(run, tensors)

    def _before_update(self, *_: Any) -> None:
        """Begins the step of a loop that gets its gradients in another way, as from `torch.autograd.grad`."""
        if not self._steps.has_losses and (self._faults.turn is not None or not self._steps.is_open):
            self.backward(nothing, None)

    def _refuse_generator(self) -> None:
        level = self.levels[-1]
        level.is_savable, level.top_mark = False, None
        message = (
            f"The iterator of the loop at {level.site} calls `backward`, so no checkpoint can be taken inside that "
            "loop. Move the `backward` into the loop's body."
        )
        self.session.records.journal.once(message, "warning", message)
        self.session.process.signals.deferring = level.outer is not None

    def survives(self, error: BaseException) -> bool:
        self._bounds.close()
        return self.session.phase is Phase.RUNNING and not self._has_finished and self._faults.survives(error)

    def _end_turn(self, level: Level) -> None:
        session, level.drawn = self.session, []
        if self._places.way is not None:
            return
        inner_steps = session.position.step - level.first_step if level.turn else 0
        if (ended := self._steps.end_if_made()) or inner_steps:
            self._marks.note_turn(level, inner_steps)
            level.first_step, self._is_due = session.position.step, True
        if session.phase is Phase.DIVERGED:
            self._faults.roll_back()
        if level.outer is None and (inner_steps or (ended and not self._is_nested)):
            self._is_nested |= bool(inner_steps)
            passes = next((count for number, count in self.sources.known.values() if not number), 0)
            if (epoch := session.position.epoch + 1 if inner_steps else passes - 1) > session.position.epoch:
                session.move(replace(session.position, epoch=epoch, batch=0))

    def _top(self, level: Level) -> float:
        """Ends the last turn, and saves or stops if that is due. Returns how long the turn took."""
        seconds = time.monotonic() - level.began if level.turn else float("inf")
        self._bounds.close()
        self._end_turn(level)
        level.top_mark = None
        if level.outer is None and level.turn and self._places.way is None:
            self.session.records.journal.total_steps = round(self.session.position.step * self._turns / level.turn)
        if self._places.way is None and not self._has_finished and not self._steps.is_open:
            if level.is_savable:
                self._safe_point()
            elif self._is_due and level.site in self._stepping:
                self._is_due = False
                if self._marks.must_go_back(self.levels[:-1]):
                    self._faults.restart()
        return seconds

    def _safe_point(self) -> None:
        session = self.session
        if session.rehearsal.signal:
            self._stopping_since = self._stopping_since or time.monotonic()
            if self._comm.world == 1 and time.monotonic() - self._stopping_since > _LONGEST_REHEARSAL:
                session.rehearsal.abandon()
        elif self._is_due or self._comm.world == 1:  # the ranks may not all come by the other tops
            self._is_due, step = False, session.position.step
            if session.records.quarantine.has_entries_at(step) and step != session.checkpoints.last.step:
                session.request_save(SaveReason.CRASH)  # the next bad sample need not lead back further
                session.votes.call_for_one()
            session.callback.on_safe_point()
            if not session.safe_point():
                self._faults.restart()
            self._saves.retry()

    def _begin_turn(self, level: Level, last_seconds: float) -> None:
        session = self.session
        level.begin_turn(session.position.step, self._steps.backwards)
        self._kept.begin_turn()
        if self._places.way is None and not self._has_finished:
            session.saver.dirty, level.top_mark = True, self._marks.of_turn(level, last_seconds)
            self._is_saved_as_finished &= level.source is None
            self._heartbeat.move(
                Activity.STEPPING if level.site.calls_backward else Activity.BODY, *session.position.public
            )
            died_at = session.process.crashed_step
            if died_at is not None and session.position.step <= died_at and devices.holding_the_model():
                self._bounds.enter_context(BoundsCheck(session.tracked)) if not self._state.compiled else None

    def run_out(self, level: Level) -> None:
        if self._places.way is not None and level.stored is not None:  # its count has been lowered
            self._places.arrive(level)
        if level.outer is None and not self._has_finished:
            is_new = not self._is_saved_as_finished or level.was_dirty
            self.session.saver.dirty, level.top_mark = is_new, None
            self._finish()

    def leave(self, number: int, test: Any) -> None:
        """Is called before the `break` or `return` that ends the training."""
        if self._places.way is None and self._faults.turn is None and not self._has_finished:
            self._end_turn(self.levels[-1])
            self._end_turn(self.levels[0])
            self._places.left, self.session.saver.dirty = (number, bool(test)), True
            self._finish()

    def _finish(self) -> None:
        self._steps.abandon()
        if self.session.position.step or self.session.resumed:
            self._saves.finish()
            self._state.checks.halt_if_another_training()
            if self.levels[0].is_savable and not self.session.safe_point(ending=True):
                self._faults.restart()
        self._has_finished = self.levels[0].is_savable

    # The way to a checkpoint's place

    def has_left(self, level: Level, number: int) -> bool:
        return self._places.has_left(level, number)

    def stays_left(self, test: Any) -> bool:
        stays = self._places.stays_left(test)
        self._has_finished |= stays
        return stays

    def _on_arrival(self, way: Place) -> None:
        self._steps.has_updates, self._is_nested = way.has_updates, len(way.loops) > 1 or self._is_nested
        self._begin_training()
