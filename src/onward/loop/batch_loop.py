"""One pass over a source: a safe point, a batch, the user's body, and again."""

from __future__ import annotations

import math
import time
from collections.abc import Generator, Iterator
from contextlib import nullcontext, suppress
from typing import Any

from onward.core.run_state import Position
from onward.core.safe_point import SafePoint
from onward.data.cursor import DataCursor, Interrupted, LoadedBatch
from onward.data.iterable import IterableCursor
from onward.data.sources import open_cursor
from onward.errors import Halt
from onward.guard.index_checks import FIRST_STEPS, BoundsCheck
from onward.guard.step import Guard
from onward.rundir.decision_log import QuarantineEntry
from onward.rundir.heartbeat import Activity
from onward.rundir.quarantine import describe
from onward.state.tracked import Tracked
from onward.utils import digests

_BODY = -1
"""In place of a call of `run.step`, when the process died in a body that steps by hand."""


class StepCallback:
    """Is told of each step. A drill works through this."""

    def before_safe_point(self) -> None:
        pass

    def before_body(self, batches: list[Any]) -> None:
        pass

    def after_body(self) -> None:
        pass

    def cuts_short(self, batch: int) -> bool:
        return False


class BatchLoop:
    def __init__(
        self, point: SafePoint, guard: Guard, tracked: Tracked, *, check_bounds: bool, replicated: bool
    ) -> None:
        self._point, self._guard, self._tracked, self._check_bounds = point, guard, tracked, check_bounds
        self._keeper, self._health, self._context = point.keeper, point.health, point.context
        self._untracked, self._verification = point.keeper.untracked, point.keeper.verification
        self._half_read: Any = None
        self._compare_samples = replicated
        self.onlooker = StepCallback()
        self.length: int | None = None
        self.in_body = False
        self.left_in: Position | None = None
        """The step whose body ended the last pass, by `break` or by an exception."""
        self.logged_loss: float | None = None

    def over(
        self, source: Any, group: int, until: float = math.inf, *, more_epochs: bool = False
    ) -> Generator[Any, None, bool]:
        """Returns True if the source ran out, and False at `until` or after a rollback."""
        keeper, context = self._keeper, self._context
        self._tracked.observe()
        self.left_in = None
        place = keeper.cursor if keeper.target is None else keeper.target.cursor
        if keeper.target is not None:
            context.seed = keeper.target.stored.state["run"]["seed"]
        sources, exhausted = self._untracked.sources, False
        self._untracked.before_pass(source, place.epoch)
        if keeper.target is not None and place.bookmark is not None:  # the dataset is checked as the pass found it
            sources.restore(keeper.target.stored.state["run"].get("script", {}).get("opening"))
        with sources.as_opened() if keeper.target and place.bookmark is not None else nullcontext():
            feed = open_cursor(source, context, epoch=place.epoch, part=place.part or 0, step=place.step, group=group)
            facts = feed.fingerprint()
        try:
            feed.in_place = self._is_half_read(source)
            keeper.check_dataset(feed.part, facts)
            if keeper.target is not None:
                keeper.arrive()
            cursor = keeper.cursor
            feed.step, self.length = cursor.step, feed.length and -(-feed.length // group)
            if cursor.bookmark is None:
                feed.set_epoch()
                sources.open()
            else:
                feed.seek(cursor.bookmark)
            self._untracked.begin_pass(cursor, streaming=isinstance(feed, IterableCursor))
            self._verification.watch_parameters()
            while cursor.step < until or self._health.divergence is not None:
                self.onlooker.before_safe_point()
                if not self._point.reach():
                    return False
                if more_epochs and feed.length and self.onlooker.cuts_short(cursor.batch):
                    return True
                keeper.before_step()
                if cursor.bookmark is None:
                    self._try_set_aside_again(feed)
                try:
                    loaded_batches = self._take(feed, group)
                except Interrupted:
                    continue
                if loaded_batches is None:
                    self._half_read, exhausted = None, True
                    return True
                if self._compare_samples and loaded_batches:
                    self._warn_of_equal_samples(loaded_batches[0])
                try:
                    if loaded_batches and not self._health.rollback_log.steps_over(cursor.step):
                        yield from self._body(loaded_batches, group)
                except GeneratorExit:
                    self.left_in = cursor.position
                    raise
                finally:
                    cursor.step, cursor.batch, cursor.bookmark = cursor.step + 1, cursor.batch + 1, feed.bookmark()
                    keeper.moved = True
                if self.logged_loss is not None or context.comm.world > 1:
                    self._review_logged_loss(cursor.step - 1)
                self._untracked.after_step(cursor.step)
            return False
        finally:
            feed.close()
            with suppress(RuntimeError):  # the device may be ruined
                self._untracked.end_pass(keeper.cursor.step, exhausted=exhausted)
                sources.close(exhausted=exhausted)
            context.heartbeat.move(Activity.OUTSIDE, *keeper.cursor.position)

    def _try_set_aside_again(self, feed: DataCursor) -> None:
        """A file that did not load may only have been out of reach. The outcome is recorded, so a replay repeats it."""
        context, rollback_log, step = self._context, self._health.rollback_log, self._keeper.cursor.step
        comm, quarantine = context.comm, context.quarantine
        entries = [entry for entry in quarantine.entries if entry.may_mend and entry.step < step]
        if not entries or step <= rollback_log.retried_at:
            return
        own = [one for one in entries if one.source == feed.source_id and one.rank % comm.world == comm.rank]
        feed.step = step
        mended = [entry for found in comm.all_gather(feed.loading_again(own)) for entry in found]
        quarantine.release(mended, until=step)
        rollback_log.note_retry(step)
        for entry in mended:
            message = f"Step {step:,}: {describe(entry)} loads again, so it is no longer set aside."
            context.journal.record("readmitted", message, step=step, index=entry.index, name=entry.name)

    def _warn_of_equal_samples(self, loaded: LoadedBatch) -> None:
        self._compare_samples = False
        by_rank = self._context.comm.all_gather(
            (digests.of(loaded.batch), loaded.cursor.identify(loaded), self._untracked.sources.contents())
        )
        for rank, (content, keys, data) in enumerate(by_rank[1:], 1):
            if content == by_rank[0][0] or (keys and (keys, data) == by_rank[0][1:]):
                message = (
                    f"Ranks 0 and {rank} have the same samples in step {self._keeper.cursor.step:,}, so one of them "
                    "adds nothing. Give the DataLoader a DistributedSampler, or each rank its own part of the data."
                )
                self._context.journal.record("warning", message, step=self._keeper.cursor.step)
                return

    def _is_half_read(self, source: Any) -> bool:
        again = source is self._half_read
        if again and self._keeper.target is not None:
            raise Halt(
                f"The source, a {type(source).__name__}, can be read only once, and the rollback needs it from the "
                "start. Run again to go on from there. Better, give an object whose __iter__ starts afresh."
            )
        self._half_read = source if isinstance(source, Iterator) and not hasattr(source, "load_state_dict") else None
        return again

    def _take(self, feed: DataCursor, group: int) -> list[LoadedBatch] | None:
        """All ranks get batches, or none does."""
        keeper, context = self._keeper, self._context
        comm, quarantine, cursor = context.comm, context.quarantine, keeper.cursor
        context.heartbeat.move(Activity.LOADING, cursor.step, cursor.epoch, cursor.batch)
        loaded_batches, interrupted, halt, asked = None, False, "", time.monotonic()
        try:
            loaded_batches = feed.take(group, cursor.step)
            if loaded_batches and self._kills_body(loaded_batches[0]):
                loaded_batches = []
        except Interrupted:
            interrupted = True
        except Halt as error:
            halt = str(error)
        context.journal.seconds["loading"] += time.monotonic() - asked
        votes = [bool(quarantine.news), bool(halt), interrupted, loaded_batches is None, not loaded_batches]
        news, halting, any_interrupted, exhausted, empty = comm.all_reduce_max(votes)
        if news:
            quarantine.commit(comm.all_gather(quarantine.news))
        if halting:
            keeper.save("halt")  # this is still the safe point, so no step need be lost
            raise Halt(max(comm.all_gather(halt)))
        if any_interrupted:
            raise Interrupted
        return None if exhausted else [] if empty else loaded_batches

    def _kills_body(self, loaded: LoadedBatch) -> bool:
        context, step = self._context, self._keeper.cursor.step
        quarantine, rank = context.quarantine, context.comm.rank
        if quarantine.found_in_step(step, _BODY, rank):
            return True
        # If the batch before died as well, it is not the data.
        if step != context.careful_step or quarantine.found_in_step(step - 1, _BODY, rank):
            return False
        for death in context.hints.deaths_of(rank, _BODY):
            if death["call"] == _BODY and death["rank"] == rank:
                label, feed, reason = loaded.label(), loaded.cursor, death["reason"]
                entry = QuarantineEntry(
                    label.index, label.name, step, reason, "step", feed.source_id, label.key, None, rank, _BODY
                )
                budget = quarantine.add([entry], feed.dataset_size())
                message = (
                    f"Step {step:,}: {label.name} {reason}. It is passed over whole; run.step would find the sample. "
                    f"{budget}"
                )
                context.journal.record(
                    "quarantined", message, own=True, step=step, index=label.index, name=label.name, reason=reason
                )
                return True
        context.heartbeat.note_suspect({"slot": "", "call": _BODY})
        return False

    def _body(self, loaded_batches: list[LoadedBatch], group: int) -> Iterator[Any]:
        context, step = self._context, self._keeper.cursor.step
        self._guard.begin(step, loaded_batches, grouped=group > 1)
        batches = [loaded.batch for loaded in loaded_batches]
        self._untracked.before_body(step)
        self._verification.before_body(step, batches)
        self.onlooker.before_body(batches)
        if context.comm.world > 1:
            context.comm.place = f"in the loop's body in step {step:,}, or just past it"
        context.heartbeat.beat(Activity.STEPPING if self._guard.latest is None else Activity.BODY)
        careful = step == context.careful_step
        self.in_body = True
        try:
            with (
                BoundsCheck(self._tracked)
                if self._check_bounds and (step < FIRST_STEPS or careful or step == context.retried_step)
                else nullcontext()
            ):
                yield batches if group > 1 else batches[0]
            self._verification.after_body(self.logged_loss, by_hand=not self._guard.was_called)
            self.onlooker.after_body()
        finally:
            self.in_body = False
            if careful:
                context.heartbeat.note_suspect(None)

    def _review_logged_loss(self, step: int) -> None:
        loss, self.logged_loss = self.logged_loss, None
        if not self._guard.was_called and not self._context.comm.any(loss is None) and loss is not None:
            self._health.stepped_by_hand(step, loss)
