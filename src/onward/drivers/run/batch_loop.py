"""One pass over a source: a safe point, a batch, the user's body, and again."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext, suppress
from typing import Any

from onward.channel.heartbeat import Activity
from onward.checkpoint.save_policy import SaveReason
from onward.data.cursor import DataCursor, Interrupted, LoadedBatch
from onward.data.owned.sources import open_cursor
from onward.drivers.run import global_batch
from onward.drivers.run.global_batch import Grouping
from onward.drivers.run.script_state import ScriptState
from onward.errors import Halt
from onward.session.resume_check import Script
from onward.session.run_state import Position
from onward.session.session import Phase, Session
from onward.utils import digests


class BatchLoop:
    """Opens a `DataCursor` for each pass, and takes the session through its steps.

    Args:
        session: The run's session.
        safe_point: Shows progress and calls the session's `safe_point`.
    """

    def __init__(self, session: Session[ScriptState], safe_point: Callable[[], bool]) -> None:
        self._session, self._state, self._safe_point = session, session.state, safe_point
        self._half_read: Any = None
        self._compare_samples = session.ranks.parallel.is_used
        self.length: int | None = None
        self.left_in: Position | None = None
        """The step whose body ended the last pass, by `break` or by an exception."""

    def over(
        self, source: Any, grouping: Grouping, until: float = math.inf, *, more_epochs: bool = False
    ) -> Generator[Any, None, bool]:
        """Yields the source's batches. Returns True if it ran out, and False at step `until` or after a rollback."""
        session, exhausted = self._session, False
        group = grouping.count(source, self._session.ranks.comm.world)
        as_list = group > 1 or grouping.global_batch is not None
        data, fingerprint = self._open(source, group)
        try:
            with closing(data):
                self._find_place(data, fingerprint, source, group)
                global_batch.announce(
                    self._state.loaders, source, group, grouping.global_batch, data.part, session.position.step
                )
                while session.position.step < until or session.phase is Phase.DIVERGED:
                    session.callback.on_safe_point()
                    if not self._safe_point():
                        return False
                    if more_epochs and data.length and session.callback.ends_epoch():
                        return True
                    self._state.checks.before_step()
                    try:
                        loaded = session.fetch(data, group)
                    except Interrupted:
                        continue
                    if loaded is None:
                        if session.position.kind != "steps" and not session.settle():
                            continue  # the epoch's tail must not validate or save weights that have gone bad
                        self._half_read, exhausted = None, True
                        return True
                    try:
                        if loaded:
                            if self._compare_samples:
                                self._warn_of_equal_samples(loaded[0])
                            session.begin_step(loaded, grouped=as_list, can_go_back=self._half_read is None)
                            yield [one.batch for one in loaded] if as_list else loaded[0].batch
                            session.body.end()
                    except GeneratorExit:
                        session.body.abandon()
                        self.left_in = session.position.public
                        raise
                    finally:
                        session.advance(data)
                    session.body.review(session.position.step - 1, defer=True)
                return False
        finally:
            with suppress(RuntimeError):  # the device may be ruined
                self._state.restructuring.note_step(session.position.step)
            if exhausted or session.position.kind == "epochs":
                self._state.loaders.source.release()
            self._session.process.heartbeat.move(Activity.OUTSIDE, *session.position.public)

    def _open(self, source: Any, group: int) -> tuple[DataCursor, dict[str, Any]]:
        """Returns a cursor, and the dataset's fingerprint as the pass first found it."""
        pending, state, sources = self._session.pending, self._state, self._state.loaders.source
        place, self.left_in = pending.position if pending else self._session.position, None
        self._session.tracked.observe()
        sources.use(source)
        if pending is not None:
            state.loaders.seed = Script.from_dict(pending.stored.state["run"]).data_seed
            if place.data is not None:
                state.find_opening(pending.stored)
        with sources.as_opened() if pending and place.data is not None else nullcontext():
            data = open_cursor(
                source, state.loaders, epoch=place.epoch, part=place.part or 0, step=place.step, group=group
            )
            return data, data.fingerprint()

    def _find_place(self, data: DataCursor, fingerprint: dict[str, Any], source: Any, group: int) -> None:
        """Restores any pending checkpoint, and moves the cursor to the session's position."""
        session = self._session
        in_place, seeking = self._is_half_read(source), session.pending is not None
        replaced, new = self._state.checks.check_dataset(data.part, fingerprint, session.position.step, seeking=seeking)
        if new:
            session.request_save(SaveReason.CHANGED)
        if replaced and session.pending and session.pending.position.data:
            session.amend_pending(data=session.pending.position.data | {"last": ""})  # its order cannot be checked
        if seeking:
            session.arrive()
        data.start_at(session.position.step, session.position.data, in_place=in_place)
        if session.position.data is None:
            self._state.loaders.source.open()
        self.length = data.length and -(-data.length // group)
        if session.position.kind == "epochs":
            self._state.restructuring.note_epoch(session.position.loop, session.position.epoch, ended=False)
        self._session.verification.watch_parameters()

    def _is_half_read(self, source: Any) -> bool:
        again = source is self._half_read
        if again and self._session.pending is not None:
            raise Halt(
                f"The source, a {type(source).__name__}, can be read only once, and the rollback needs it from the "
                "start. Run again to go on from there. Better, give an object whose __iter__ starts afresh."
            )
        self._half_read = source if isinstance(source, Iterator) and not hasattr(source, "load_state_dict") else None
        return again

    def _warn_of_equal_samples(self, loaded: LoadedBatch) -> None:
        """Compares the ranks' batches, in an attempt's first step only."""
        self._compare_samples, step = False, self._session.position.step
        own = digests.of(loaded.batch), loaded.cursor.identify(loaded), self._session.tracked.graph.data_digests()
        first, *others = self._session.ranks.comm.all_gather(own)
        for rank, (content, keys, data) in enumerate(others, 1):
            if content == first[0] or (keys and (keys, data) == first[1:]):
                message = (
                    f"Ranks 0 and {rank} have the same samples in step {step:,}, so one of them adds nothing. Give the "
                    "DataLoader a DistributedSampler, or each rank its own part of the data."
                )
                self._session.records.journal.record("warning", message, step=step)
                return
