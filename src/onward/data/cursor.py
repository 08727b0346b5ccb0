"""`DataCursor`, through which a session reads a source of batches."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from onward.channel.heartbeat import Activity, Heartbeat, RestartHints
from onward.data.failure import Failure
from onward.data.source_state import SourceState
from onward.distributed.comm import Communicator
from onward.errors import Halt
from onward.policy import Policy
from onward.rundir.decision_log import QuarantineEntry
from onward.rundir.journal import Journal
from onward.rundir.quarantine import BadSample, Quarantine, SampleId, describe
from onward.rundir.rollback_log import RollbackLog
from onward.state import rng
from onward.utils import units

_RETRIES_ALOUD = 20
_QUIET_REPLAY, _REPLAY_REMINDER = 3.0, 60.0


class Interrupted(Exception):
    """A signal arrived while the cursor was waiting. The batch was not taken."""


@dataclass
class LoadedBatch:
    """A batch, and the means to take it apart."""

    batch: Any
    cursor: DataCursor
    label: Callable[[], SampleId]
    count: int | None = None
    """How many samples it has, where that is known."""
    full_count: int | None = None
    """How many it would have without the quarantine."""
    samples: Callable[[], list[Any] | None] = lambda: None
    sample_id: Callable[[int], SampleId] = lambda slot: SampleId(str(slot))
    collate: Callable[[list[Any]], Any] = lambda samples: samples
    others: Callable[[], Iterator[LoadedBatch]] = lambda: iter(())
    """A few other batches of the source, the same ones in every replay."""
    indices: list[Any] | None = None
    """The samples' keys in the dataset, if they have any."""
    digest: int | None = None
    """A sample of its values as it was loaded, if one was taken then."""


@dataclass
class LoaderContext:
    """What the cursors of one run share."""

    policy: Policy
    journal: Journal
    quarantine: Quarantine
    heartbeat: Heartbeat
    comm: Communicator
    stopping: Callable[[], bool]
    source: SourceState
    hints: RestartHints
    seed: int = 0
    memory: dict[str, Any] = field(default_factory=dict)
    """What must outlive an epoch. It is stored in checkpoints."""
    worker_cap: int | None = None
    slowest_load: float = 0.0
    retries: int = 0
    restored_since_load: bool = False
    replay: tuple[str, float] | None = None
    """While a cursor finds its place again: what to say, and when to say it next."""

    def restore(self, memory: dict[str, Any]) -> None:
        """Takes a checkpoint's `memory`. A stream keeps its number of workers even if that was first seen later."""
        workers = {key: value for key, value in self.memory.items() if key.startswith("lanes")}
        self.memory, self.restored_since_load = workers | memory, True

    def begin_replay(self, batches: int, why: str) -> None:
        count = units.count(batches, "batch", "batches")
        text = f"Replaying {count} of this epoch, without training, to find the place. {why}"
        self.replay = text, time.monotonic() + _QUIET_REPLAY

    def beat(self) -> None:
        """Gives a sign of life while a batch loads, and now and then a word on a replay that takes long."""
        self.heartbeat.beat()
        if self.replay is not None and (now := time.monotonic()) > self.replay[1]:
            self.journal.record("notice", self.replay[0])
            self.replay = "The replay goes on.", now + _REPLAY_REMINDER


class DataCursor(ABC):
    """One pass over one source of batches. A driver supplies it, and nothing is loaded before the first `take`.

    It knows its position (`state_dict`), and leaves samples out of later batches (`exclude`). Each `LoadedBatch` that
    it gives has its samples' ids, and can fetch them again.

    Args:
        context: What the cursors of one run share.
        epoch: The epoch that the pass belongs to.
        part: Which of that epoch's passes it is.
    """

    has_names = False
    """Whether its samples have names beside their indices."""
    can_step_back = True
    """Whether the last `state_dict` still holds after a `take` that has failed."""

    def __init__(self, context: LoaderContext, epoch: int, part: int) -> None:
        self.context = context
        self.epoch, self.part = epoch, part
        self.source_id = str(part)
        self.step = 0
        self.length: int | None = None
        """Batches in the pass, if known."""
        self.in_place = False
        """Whether the source is an iterator that stands where the last pass left it."""
        self._seed = rng.derive(context.seed, epoch, part)

    @abstractmethod
    def fingerprint(self) -> dict[str, Any]:
        """Returns what tells this dataset from another."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the last batch taken. Later batches do not alter it."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Moves to a position from `state_dict`."""

    def start_at(self, step: int, state: dict[str, Any] | None, *, in_place: bool = False) -> None:
        """Begins the pass at `step`, from a `state_dict` if there is one. An iterator may be `in_place` already."""
        self.step, self.in_place = step, in_place
        if state is None:
            self.set_epoch()
        else:
            self.load_state_dict(state)

    def set_epoch(self) -> None:
        """Tells the source its epoch again, since restoring a checkpoint may have undone that."""
        return

    def loading_again(self, entries: Sequence[QuarantineEntry]) -> list[QuarantineEntry]:
        """Returns those of the samples that load now."""
        return []

    def readmit(self, step: int, log: RollbackLog) -> None:
        """Tries again the files that did not load, and records the outcome so that a replay repeats it."""
        comm, quarantine = self.context.comm, self.context.quarantine
        entries = [entry for entry in quarantine.entries if entry.may_mend and entry.step < step]
        if not entries or step <= log.retried_at:
            return
        self.step = step
        own = [one for one in entries if one.source == self.source_id and one.rank % comm.world == comm.rank]
        mended = [entry for found in comm.all_gather(self.loading_again(own)) for entry in found]
        quarantine.release(mended, until=step)
        log.note_retry(step)
        for entry in mended:
            message = f"Step {step:,}: {describe(entry)} loads again, so it is no longer set aside."
            self.context.journal.record("readmitted", message, step=step, index=entry.index, name=entry.name)

    def identify(self, loaded: LoadedBatch) -> Any:
        """Returns what is equal on two ranks if they have the same samples, however augmented, or None."""
        return None

    @abstractmethod
    def dataset_size(self) -> int:
        """Returns what the quarantine's budget is a share of."""

    @abstractmethod
    def _next(self) -> LoadedBatch | None:
        """Returns a batch, or None for one that was set aside whole. Raises StopIteration at the end."""

    @abstractmethod
    def close(self) -> None:
        """Ends the workers."""

    def exclude(
        self, found: Sequence[BadSample], step: int, outcome: str, call: int | None = None, **facts: Any
    ) -> None:
        """Puts samples of this source into the quarantine. The arguments are those of `Quarantine.add`."""
        self.context.quarantine.add(found, step, self.source_id, self.dataset_size(), outcome, call, **facts)

    def take(self, group: int, step: int) -> list[LoadedBatch] | None:
        """Returns the batches of one step, or None if the pass is over."""
        self.step = step
        taken: list[LoadedBatch] = []
        for number in range(group):
            try:
                loaded = self._next()
            except StopIteration:
                return taken if number else None
            finally:
                self.context.replay = None
            if loaded is not None:
                taken.append(loaded)
        return taken

    def _draws(self, *position: int) -> int:
        return rng.derive(self._seed, self.context.comm.rank, *position)

    def _note_inexact(self, reason: str) -> None:
        self.context.journal.inexact(reason, self.step, own=True)

    def _set_aside(self, found: Sequence[tuple[SampleId, str]], others: int | None) -> None:
        known = self.context.quarantine.knows
        new = [BadSample(one, reason) for one, reason in found if one.key or not known(self.source_id, one.name)]
        rest = f"its batch trains with the other {others:,}" if others else "its batch is skipped"
        self.exclude(new, self.step, "It is set aside." if others is None else f"It is set aside and {rest}.")

    def _note_recovery(self, failure: Failure) -> None:
        """Records that a load failed and then worked."""
        context = self.context
        what = f"A batch {failure.reason}" if failure.raised else f"A loader worker {failure.text}"
        if context.policy.strict:
            raise Halt(f"Halted at step {self.step:,}, as the policy is strict. {what}, though a retry worked.")
        context.retries += 1
        done = "It loaded on a retry" if failure.raised else "It was replaced, and its batch loaded"
        more = " Further retries go to the journal only." if context.retries == _RETRIES_ALOUD else ""
        context.journal.record(
            "load_retried" if failure.raised else "worker_replaced",
            f"Step {self.step:,}: {what[0].lower()}{what[1:]}. {done}; no sample is to blame.{more}",
            own=True,
            aloud=context.retries <= _RETRIES_ALOUD,
            step=self.step,
        )

    def _lower_workers(self, failure: Failure, workers: int) -> None:
        self.context.worker_cap = workers
        cause, cure = failure.shortage_advice()
        how = f"with {units.count(workers, 'worker')}" if workers else "in the main process"
        message = f"Step {self.step:,}: {cause} ({failure.text}). Loading goes on {how}, with the same batches. {cure}"
        self.context.journal.record("workers_reduced", message, own=True, step=self.step, cause=failure.shortage)


class Outage:
    """Waiting, with back-off, while nothing loads."""

    def __init__(self, cursor: DataCursor) -> None:
        self._cursor, self._context = cursor, cursor.context
        self._since: float | None = None
        self._delay = 0.25

    def wait(self, failure: Failure) -> None:
        context, step = self._context, self._cursor.step
        patience = 0.0 if context.policy.strict else context.policy.outage_wait
        if self._since is None and patience:
            context.journal.record(
                "outage",
                f"Step {step:,}: nothing loads ({failure.text}). That looks like a storage outage, so no sample is "
                f"set aside. Waiting for up to {units.duration(patience)}.",
                own=True,
                step=step,
            )
        self._since = self._since or time.monotonic()
        left = self._since + patience - time.monotonic()
        if left <= 0:
            raise Halt(
                f"Halted at step {step:,}: nothing has loaded for {units.duration(patience)} ({failure.text}). "
                "No sample was set aside. Check the storage that holds the data, then run again."
            )
        wake = time.monotonic() + min(self._delay, left)
        self._delay = min(30.0, 2 * self._delay)
        while (now := time.monotonic()) < wake:
            context.heartbeat.beat(Activity.WAITING)
            if context.stopping():
                raise Interrupted
            time.sleep(min(0.1, wake - now))
        context.heartbeat.beat(Activity.LOADING)

    def end(self) -> bool:
        """Records the end of the outage, and returns whether there was one."""
        if self._since is not None:
            seconds, step = time.monotonic() - self._since, self._cursor.step
            message = f"Step {step:,}: the data loads again after {units.duration(seconds)}."
            self._context.journal.record("outage_ended", message, own=True, step=step, seconds=round(seconds, 1))
        return self._since is not None
