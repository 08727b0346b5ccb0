"""Loading batches by key: prefetching, retrying, and telling a bad sample from an outage or a bug."""

from __future__ import annotations

import ast
import itertools
import random
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader, default_collate

from onward import nested
from onward.feed import collation, inspection
from onward.feed.base import Delivery, Feed, Interrupted, Label, Outage, Services
from onward.feed.failure import COLLATING, Failure
from onward.feed.fetching import Fetcher, Ticket, Want
from onward.feed.pool import InProcess, Job, Pool
from onward.record.ledger import Entry

CANARIES = 8
REFERENCES = 3
_TRIES = 4


@dataclass
class Planned:
    number: int
    keys: list[Any]
    job: Job | None = None


class IndexedFeed(Feed):
    def __init__(self, fetcher: Fetcher, services: Services, epoch: int, part: int) -> None:
        super().__init__(services, epoch, part)
        self._fetcher = fetcher
        self._loader: DataLoader[Any] | None = None
        self._runner: InProcess | Pool | None = None
        self._order: Iterator[list[Any]] | None = None
        self._planned: deque[Planned] = deque()
        self._taken = 0
        self._last: Planned | None = None

    def _open_order(self, skip: int) -> Iterator[list[Any]]:
        raise NotImplementedError

    def _label(self, key: Any) -> Label:
        raise NotImplementedError

    def _canary_keys(self) -> list[Any]:
        """From all over the dataset: a cache may still hold what was read last."""
        size = self.dataset_size()
        return random.Random(self._draws(self._taken)).sample(range(size), min(size, CANARIES))

    def _workers(self) -> int:
        return 0

    def bookmark(self) -> dict[str, Any]:
        return {"taken": self._taken}

    def seek(self, bookmark: dict[str, Any]) -> None:
        self._taken = bookmark.get("taken", 0)

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
        self._runner = None
        for planned in self._planned:
            planned.job = None

    @property
    def _running(self) -> InProcess | Pool:
        if self._runner is None and self._loader is not None and self._workers():
            self._runner = Pool(
                self._fetcher, self.services, self._loader, self._workers(), self._draws(), late=self._taken > 0
            )
        self._runner = self._runner or InProcess(self._fetcher, self.services, self._loader)
        return self._runner

    def _ticket(self, planned: Planned) -> Ticket:
        keys = planned.keys
        if (quarantine := self.services.quarantine).excludes_any(self.source_id):
            keys = [key for key in keys if not quarantine.excludes(self.source_id, inspection.key_of(key), self.step)]
        return Ticket(keys, self._draws(planned.number))

    def _plan(self, count: int) -> None:
        if self._order is None:
            self._order = self._open_order(self._taken)
        for keys in itertools.islice(self._order, max(0, count - len(self._planned))):
            self._planned.append(Planned(self._taken + len(self._planned), keys))

    def _next(self) -> Delivery | None:
        ahead = self._workers() * (self._loader.prefetch_factor or 1) if self._loader is not None else 0
        self._plan(ahead + 1)
        if not self._planned:
            raise StopIteration
        for planned in itertools.islice(self._planned, ahead + 1 if ahead else 0):
            if planned.job is None and (ticket := self._ticket(planned)).keys:
                planned.job = self._running.submit(ticket)
        planned = self._planned[0]
        delivery = self._load(planned)
        self._planned.popleft()
        self._taken, self._last, planned.job = self._taken + 1, planned, None
        return delivery

    def _run(self, ticket: Ticket, job: Job | None = None) -> Any:
        while True:
            runner = self._running
            result = runner.result(job or runner.submit(ticket))
            if not isinstance(result, Failure) or not result.shortage or not runner.workers:
                return result
            self._lower_workers(result, runner.workers // 2)
            self.close()
            job = None

    def _load(self, planned: Planned) -> Delivery | None:
        failures: list[Failure] = []
        outage = None
        while (ticket := self._ticket(planned)).keys:
            job, planned.job = planned.job, None
            # The quarantine may have grown since it was asked for.
            fresh = job is not None and list(map(id, job.ticket.keys)) == list(map(id, ticket.keys))
            with nullcontext() if self._last or self._workers() else self.services.source.loading():
                result = self._run(ticket, job if fresh else None)
            if not isinstance(result, Failure):
                if not (outage and outage.end()) and failures:
                    self._note_recovery(failures[0])
                self._check_repeatable(ticket, result)
                return self._deliver(planned, ticket, result)
            failures.append(result)
            repeats = sum((one.slot, one.raised) == (result.slot, result.raised) for one in failures)
            # An exception is cheap to try again, so it gets one more chance than a crash or a hang.
            if repeats < 2 + result.raised and len(failures) < 2 * _TRIES:
                if repeats == 2 and not self._others_load(ticket, result):
                    self._nothing_loads(ticket, result, outage := outage or Outage(self))
                    failures.clear()
                time.sleep(0.02 * (repeats - 1))
                continue
            failures.clear()
            culprits = self._culprits(ticket, result) if repeats > 1 and self._others_load(ticket, result) else {}
            if not culprits:
                self._nothing_loads(ticket, result, outage := outage or Outage(self))
                continue
            found = [(self._label(ticket.keys[slot]), failure.reason) for slot, failure in culprits.items()]
            self._set_aside(found, len(ticket.keys) - len(found))
            unnamed = [ticket.keys[slot] for slot in culprits if self._label(ticket.keys[slot]).key is None]
            planned.keys = [key for key in planned.keys if not any(key is one for one in unnamed)]
        return None

    def _alone(self, key: Any, seed: int) -> Failure | None:
        # Twice over, since some collate functions need a pair.
        result = self._run(Ticket([key] * (2 if self._fetcher.batched else 1), seed))
        return result if isinstance(result, Failure) else None

    def loading_again(self, entries: Sequence[Entry]) -> list[Entry]:
        mended = []
        with suppress(Interrupted):
            for entry in entries:
                key = ast.literal_eval(entry.key or "None")
                # One of an odd shape loads by itself, so it is tried beside others.
                others = self._canary_keys()[:3] if self._fetcher.batched and entry.index is not None else []
                others = self._ticket(Planned(0, [other for other in others if other != key])).keys
                ticket = Ticket([key, *(others or [key] * self._fetcher.batched)], self._draws())
                mended += [] if isinstance(self._run(ticket), Failure) else [entry]
        return mended

    def _spare_keys(self, ticket: Ticket) -> list[Any]:
        self._plan(CANARIES + 1)
        upcoming = [keys[0] for planned in list(self._planned)[1:] if (keys := self._ticket(planned).keys)]
        by_number = all(inspection.label_of(None, key).index is not None for key in ticket.keys)
        spares = self._canary_keys() if by_number else []
        return spares or [*upcoming, *(self._last.keys[:1] if self._last else ())][:CANARIES]

    def _others_load(self, ticket: Ticket, failure: Failure) -> bool:
        keys = self._spare_keys(ticket)[: 2 if failure.hung else None]
        return any(self._alone(key, ticket.seed) is None for key in keys)

    def _culprits(self, ticket: Ticket, failure: Failure) -> dict[int, Failure]:
        if failure.slot >= 0:
            return {failure.slot: failure}
        if failure.raised and failure.slot == COLLATING:
            found = self._run(replace(ticket, want=Want.MISFITS, spares=tuple(self._spare_keys(ticket))))
            if isinstance(found, Failure) or not found:
                raise self._with_own_traceback(ticket, failure)
            return dict(found)
        suspects = [slot for slot, key in enumerate(ticket.keys) if self._alone(key, ticket.seed)]
        return {slot: again for slot in suspects if (again := self._alone(ticket.keys[slot], ticket.seed))}

    def _nothing_loads(self, ticket: Ticket, failure: Failure, outage: Outage) -> None:
        """Storage that has never worked is a wrong path, not an outage."""
        if failure.mistake or self.step == 0:
            raise self._with_own_traceback(ticket, failure)
        outage.wait(failure)

    def _with_own_traceback(self, ticket: Ticket, failure: Failure) -> BaseException:
        if failure.raised and failure.error is None:
            here = InProcess(self._fetcher, self.services, self._loader)
            again = here.result(here.submit(ticket))
            if isinstance(again, Failure) and again.text == failure.text:
                return again.as_error()
        return failure.as_error()

    def _check_repeatable(self, ticket: Ticket, batch: Any) -> None:
        """Loading the run's first batch twice is the only way to see a generator that cannot be found."""
        if self._loader is None or self.services.memory.get("repeat checked"):
            return
        self.services.memory["repeat checked"] = True
        again = self._run(ticket)
        if isinstance(again, Failure):
            self._note_recovery(again)
        elif not nested.same(*([array for _, array in nested.arrays(one)] for one in (batch, again))):
            self._note_inexact(
                "loading the same batch twice gave different values, so the dataset draws from a generator that "
                "cannot be seeded from outside. Draw from random, numpy.random or torch, or from a generator made in "
                "__init__"
            )

    def _deliver(self, planned: Planned, ticket: Ticket, batch: Any) -> Delivery:
        delivery = Delivery(batch, self, lambda: self._label(ticket.keys[0]), others=lambda: self._others(planned))
        collate = self._fetcher.collate
        if self._fetcher.batched and collate is not None:
            name = f"batch {planned.number:,} of epoch {self.epoch:,}"
            delivery.label = lambda: self._label(ticket.keys[0]) if len(ticket.keys) == 1 else Label(name)
            delivery.count, delivery.full_count = len(ticket.keys), len(planned.keys)
            delivery.samples = lambda: self._samples(ticket, batch)
            delivery.sample_label = lambda slot: self._label(ticket.keys[slot])
            delivery.collate = collation.seeded(collate, lambda: self._fetcher.borrowed_generators, ticket.seed)
        return delivery

    def _samples(self, ticket: Ticket, batch: Any) -> list[Any] | None:
        if self._fetcher.collate is default_collate:
            return collation.uncollate(batch, len(ticket.keys))
        for _ in range(_TRIES):
            if not isinstance(result := self._run(replace(ticket, want=Want.SAMPLES)), Failure):
                # `__getitems__` may return a ready-made batch.
                return result[0] if isinstance(result[0], list) and len(result[0]) == len(ticket.keys) else None
        return None

    def _neighbours(self, planned: Planned) -> list[Planned]:
        first = enumerate(itertools.islice(self._open_order(0), REFERENCES + 1))
        return [Planned(number, keys) for number, keys in first if number != planned.number][:REFERENCES]

    def _others(self, planned: Planned) -> Iterator[Delivery]:
        for other in self._neighbours(planned):
            if (ticket := self._ticket(other)).keys and not isinstance(batch := self._run(ticket), Failure):
                yield self._deliver(other, ticket, batch)
