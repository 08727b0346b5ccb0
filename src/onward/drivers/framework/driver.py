"""`AttachedDriver`: the calls that a framework's loop makes to a session, in the same order for every framework."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch

from onward.channel.heartbeat import ATTACH, Activity
from onward.checkpoint.save_policy import SaveReason
from onward.data.cursor import Interrupted, LoadedBatch
from onward.data.observed.cursor import FrameworkCursor
from onward.data.observed.recorder import EpochRecorder
from onward.drivers.framework import first_draws, sharded
from onward.drivers.framework.loggers import LoggerMarks
from onward.drivers.framework.options import give_way
from onward.drivers.framework.screening import Screen
from onward.drivers.framework.state import AttachedState, Framework, FrameworkState
from onward.errors import Stopped
from onward.guard.accumulation import FrameworkExecutor, FrameworkGuard
from onward.guard.late import Readback
from onward.guard.step import Step
from onward.session.run_state import LoopPosition
from onward.session.session import Phase, Session
from onward.session.settings import Settings
from onward.state.graph.census import Change
from onward.state.graph.leftovers import Leftovers
from onward.state.tracked import Tracked


class Rewind(BaseException):
    """Leaves the framework's loop, which must be entered again at the pending checkpoint's epoch."""


class AttachedDriver:
    """Starts a session for one call of `train` or `fit`.

    For each epoch the framework's loop calls `open_epoch` and `find_place`. For each update it calls `safe_point`,
    `fetch` and `compute` for each micro-batch, and `end_step`. It ends with `finish` and `close`.
    """

    def __init__(
        self, settings: Settings, tracked: Tracked, framework: Framework, recorder: EpochRecorder, loggers: LoggerMarks,
        loaded: Leftovers | None = None,
    ) -> None:  # fmt: skip
        self.session = Session.open(
            settings, tracked, lambda parts: AttachedState(parts, framework, recorder, loggers, loaded), FrameworkGuard
        )
        if (options := os.environ.pop(ATTACH, None)) is not None:  # what a callback launches is not this run
            self.session.exit_stack.callback(os.environ.__setitem__, ATTACH, options)
        self.state, self._loaders = self.session.state, self.session.state.loaders
        self._guard, self._recorder = cast(FrameworkGuard, self.session.guard), recorder
        recorder.screen, recorder.beat = Screen(self.session, recorder), self._loaders.beat
        self.cursor: FrameworkCursor | None = None
        self.exhausted = False
        """Whether the epoch's loader has given all that it has."""
        self._losses: list[torch.Tensor] = []
        self._thorough = self._sharded = False
        first_draws.store()
        if not self.session.resumed:
            self.session.request_save(SaveReason.START)
        self.doubt(self.session.ranks.parallel.inexact)

    def guards_updates(self, guarded: bool) -> None:
        """Notes whether the framework's updates go through `compute`, or the script makes them by hand."""
        self._guard.expects_calls = guarded

    def leave_updates_to(self, library: str) -> None:
        """Notes that a sharding library makes the updates, which are then judged only by their losses."""
        self.guards_updates(False)
        self._sharded = True
        self.session.records.journal.once(library, "warning", sharded.PROMISES.format(library))

    def doubt(self, reason: str | None) -> None:
        """Says why a resume is not exact, or that a later one will not be."""
        journal = self.session.records.journal
        if reason and self.session.resumed:
            journal.inexact(reason, self.session.position.step)
        elif reason:
            journal.once(
                reason, "warning", f"A resume will not match an unbroken run bit for bit: {reason}.", reason=reason
            )

    # Finding the place

    def begin_at(self, step: int, epoch: int) -> None:
        """Goes on from where the framework stands, which may have loaded a checkpoint by itself."""
        self.session.move(LoopPosition(step, epoch, kind="attached"))

    def seek(self) -> dict[str, Any] | None:
        """Returns the framework's progress at the pending checkpoint, if there is one."""
        session = self.session
        session.seek()
        self.cursor = None
        if (pending := session.pending) is None:
            return None
        self.state.refuse_other_layers(pending, pending.stored.state)
        return self.state.progress_of(pending.stored)

    def approach(self) -> Mapping[str, list[Change]]:
        """Gives the hooks on the way to the pending checkpoint its state. Returns the way back to its moments."""
        assert self.session.pending is not None
        return self.state.approach(self.session.pending.stored)

    @property
    def is_between_epochs(self) -> bool:
        """Whether the pending checkpoint was taken after an epoch's end, so that `session.arrive` is all it needs."""
        return self.session.pending is not None and self.session.pending.position.part is None

    def _stored_data(self) -> tuple[dict[str, Any], int]:
        """Returns the recorder's pending state, and how many of today's batches its samples make."""
        assert self.session.pending is not None
        data, now = FrameworkState.of(self.session.pending.stored).data, self._recorder.batch_size
        then = data["batch_size"]
        return data, data["taken"] * then // now if then and now else data["taken"]

    @property
    def pending_batches(self) -> int:
        """How many batches of its epoch the pending checkpoint has had."""
        return 0 if self.is_between_epochs else self._stored_data()[1]

    def open_epoch(self) -> None:
        """Is called just before the framework asks its loaders for an iterator."""
        if self.session.pending is None:
            self._recorder.open()
        else:
            self._recorder.reopen(*self._stored_data(), self.approach(), thorough=self._thorough)

    def find_place(self, epoch: int, fetch: Callable[[], Any], move: Callable[[Any], Any]) -> None:
        """Takes the framework's iterator over, and passes over the batches that a pending checkpoint has had."""
        session = self.session
        self.cursor, self.exhausted = FrameworkCursor(self._loaders, epoch, self._recorder, fetch, move), False
        self.session.process.signals.deferring = True
        self.session.tracked.observe()
        seeking, step = session.pending is not None, session.position.step
        replaced, new = self.state.checks.check_dataset(0, self.cursor.fingerprint(), step, seeking=seeking)
        if new:
            session.request_save(SaveReason.CHANGED)
        if seeking:
            self._replay(fetch, replaced=replaced)
        else:
            batch = session.position.batch if session.position.epoch == epoch else 0
            session.move(LoopPosition(step, epoch, batch, kind="attached", part=0))
        self.cursor.start_at(session.position.step, None)
        self.doubt(self._recorder.doubt())
        self.session.verification.watch_parameters()

    def _replay(self, fetch: Callable[[], Any], *, replaced: bool) -> None:
        recorder, (data, count) = self._recorder, self._stored_data()

        def beating() -> Any:
            self._loaders.beat()
            if self.session.process.signals.received and self.session.ranks.comm.world == 1:
                raise Stopped(self.session.process.signals.received)
            return fetch()

        if self._thorough or not recorder.has_shortcut:
            self._loaders.begin_replay(count, "The framework's loader cannot skip them.")
        of_first_rank = self.session.ranks.comm.broadcast
        matched = recorder.replay(data, count, beating, thorough=self._thorough, of_first_rank=of_first_rank)
        self._loaders.replay, recorder.replayed, resized = None, None, data["batch_size"] != recorder.batch_size
        differs = self.session.ranks.comm.any(not matched) and not replaced and not resized
        if differs and not self._thorough and self.session.ranks.comm.any(recorder.has_shortcut):
            self._thorough = True  # the dataset has a memory, so every batch must be loaded again
            raise Rewind
        self.session.arrive()
        step = self.session.position.step
        if resized:
            change = f"The batch size was {data['batch_size']} and is now {recorder.batch_size}"
            self.session.records.journal.record("changed", f"{change}, from step {step:,}.", what="settings", step=step)
            self.session.verification.stop_comparing()
        elif differs:
            self.session.records.journal.inexact(
                "the loader did not give the epoch's earlier batches again as it first did", step
            )

    # One update

    @property
    def in_step(self) -> bool:
        return self.session.body.is_open

    def safe_point(self) -> None:
        """Saves, stops or rolls back. The next thing that the framework does must be to fetch a step's first batch."""
        self._keep_best()
        self.session.callback.on_safe_point()
        if not self.session.safe_point():
            raise Rewind
        self.state.checks.before_step()
        self.exhausted = self.session.callback.ends_epoch()

    def _keep_best(self) -> None:
        session = self.session
        if (
            session.phase is Phase.RUNNING
            and not self.session.settings.best
            and (best := self.state.new_best(session.position.step))
        ):
            session.saver.note_best(best.of, best.value)
            session.votes.call_for_one()

    def fetch(self) -> LoadedBatch | None:
        """Returns the next micro-batch, or None if it is set aside. Raises `StopIteration` at the epoch's end."""
        assert self.cursor is not None
        try:
            loaded = None if self.exhausted else self.session.fetch(self.cursor)
        except Interrupted:
            if self.session.phase is Phase.DIVERGED:
                self._roll_back()
            raise Stopped(self.session.ranks.comm.all_reduce_max([self.session.process.signals.received])[0]) from None
        if loaded is None:
            self.exhausted = True
            self.settle()
            self.session.process.heartbeat.move(Activity.OUTSIDE, *self.session.position.public)
            raise StopIteration
        return loaded[0] if loaded else None

    def begin_step(self, loaded: list[LoadedBatch | None]) -> None:
        """Takes the micro-batches that have been fetched so far. It does nothing within a step."""
        if not self.session.body.is_open:
            self._losses = []
            self.session.begin_step(list(filter(None, loaded)))

    def compute(self, executor: FrameworkExecutor, batch: Any, loaded: LoadedBatch | None) -> Step:
        """Adds a micro-batch's gradients to those of the step, under the guard."""
        self._guard.loaded = loaded
        step = self.session.step(executor, batch)
        if self.session.phase is Phase.DIVERGED:
            executor.zero_grad()
            self._roll_back()
        return step

    def unguarded(self, loss: torch.Tensor) -> torch.Tensor:
        """Notes the loss of a micro-batch that the framework has computed by itself, and returns it."""
        self._losses.append(loss.detach())
        return loss

    def end_step(self) -> None:
        """Is called once the framework has made the update."""
        assert self.cursor is not None
        if self.session.body.is_open:
            loss, late = torch.stack(self._losses).sum() if self._losses else None, self.session.health.late
            if loss is not None and late.allowed and not (loss.is_cpu or self._sharded):
                late.add(Readback(loss.reshape(1)), 0)
            elif loss is not None:
                self.session.body.note_loss(float(loss), decisive=self._sharded)
            self.session.body.end()
            self.session.advance(self.cursor)
            self.session.body.review(self.session.position.step - 1)
            if self.session.phase is Phase.DIVERGED:
                self._roll_back()
            self.session.process.heartbeat.move(Activity.OUTSIDE, *self.session.position.public)

    def settle(self) -> None:
        """Is called before the script validates or saves, which it must not do with weights that are unchecked."""
        if not self.session.settle():
            self._roll_back()

    def _roll_back(self) -> None:
        """Goes back at once, so that no evaluation, callback or checkpoint of the script's sees the bad weights."""
        if self.session.body.is_open:
            assert self.cursor is not None
            self.session.body.abandon()
            self.session.advance(self.cursor)
        self.session.roll_back()
        raise Rewind

    def log(self, values: Mapping[str, Any]) -> None:
        """Records the numbers among the metrics that the framework reports."""
        plain = {
            str(name): float(value)
            for name, value in values.items()
            if isinstance(value, numbers.Real) or (isinstance(value, torch.Tensor) and value.numel() == 1)
        }
        if self.session.log({name: value for name, value in plain.items() if name not in ("step", "epoch")}):
            self.session.request_save(SaveReason.BEST)

    # Ending

    def finish(self, *, epoch_ended: bool) -> None:
        """Saves the finished run. If the epoch has not ended, a higher goal goes on within it."""
        session = self.session
        self.session.body.abandon()
        if epoch_ended and session.position.part is not None:
            session.move(session.position.next_epoch(), trained=True)
        self.state.checks.halt_if_another_training()
        self._keep_best()
        if not session.safe_point(ending=True):
            raise Rewind
        self.session.process.signals.deferring = False
        self.session.process.heartbeat.move(Activity.OUTSIDE, *session.position.public)

    def give_way(self, why: str) -> None:
        """Ends the session for the framework to begin another. If nothing was trained, that one starts anew."""
        self.session.body.abandon()
        give_way(self.session, why)

    def close(self, error: BaseException | None) -> None:
        """Ends the session. `error` is what is leaving the framework's loop."""
        self.session.body.abandon()
        self.session.close(error)
