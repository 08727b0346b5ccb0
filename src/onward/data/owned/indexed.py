"""Loading batches by key: prefetching, retrying, and telling a bad sample from an outage or a bug."""

from __future__ import annotations

import ast
import functools
import itertools
import random
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader, default_collate

from onward.data import collation, inspection
from onward.data.cursor import DataCursor, Interrupted, LoadedBatch, LoaderContext, Outage
from onward.data.failure import COLLATING, Failure
from onward.data.owned.fetcher import Fetcher, FetchRequest, Want
from onward.data.owned.worker_pool import InProcess, Job, WorkerPool
from onward.rundir.decision_log import QuarantineEntry
from onward.rundir.quarantine import SampleId
from onward.utils import pytree

PROBE_KEYS = 8
REFERENCES = 3
_TRIES = 4


@dataclass
class Planned:
    """A batch whose keys are known, and which may be loading already."""

    number: int
    keys: list[Any]
    job: Job | None = None


class IndexedCursor(DataCursor):
    """The base of the cursors that can load any batch at any time. It blames a sample under every driver."""

    uncollates = True
    """Whether a batch is still as `collate` has made it."""

    def __init__(self, fetcher: Fetcher, context: LoaderContext, epoch: int, part: int) -> None:
        super().__init__(context, epoch, part)
        self._fetcher = fetcher
        self._maps: list[Any] = []
        """The indices of the `Subset`s round the fetcher's dataset."""
        self._loader: DataLoader[Any] | None = None
        self._runner: InProcess | WorkerPool | None = None
        self._order: Iterator[list[Any]] | None = None
        self._planned: deque[Planned] = deque()
        self._taken = 0
        self._last: Planned | None = None

    def _open_order(self, skip: int) -> Iterator[list[Any]]:
        raise NotImplementedError

    def _label(self, key: Any) -> SampleId:
        label = inspection.sample_id_of(dataset := self._fetcher.dataset, key)
        if label.index is not None and not self.has_names and (file := inspection.file_in_row(dataset, label.index)):
            return SampleId(file, label.index, label.key)
        return label if label.key else SampleId(f"batch {self._taken:,} of epoch {self.epoch:,} ({label.name})")

    def _in_base(self, keys: list[Any]) -> list[Any]:
        for indices in self._maps:
            keys = [[indices[one] for one in key] if isinstance(key, list) else indices[key] for key in keys]
        return keys

    def _probe_keys(self) -> list[Any]:
        """Returns keys from all over the dataset, since a cache may still hold what was read last."""
        return self._random_keys(PROBE_KEYS, self._draws(self._taken))

    def _random_keys(self, count: int, seed: int) -> list[Any]:
        size = self.dataset_size() if self._loader is None else inspection.length_of(self._loader.dataset) or 0
        return self._in_base(random.Random(seed).sample(range(size), min(size, count)))

    def _workers(self) -> int:
        return 0

    def state_dict(self) -> dict[str, Any]:
        return {"taken": self._taken}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._taken = state.get("taken", 0)

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
        self._runner = None
        for planned in self._planned:
            planned.job = None

    @property
    def _running(self) -> InProcess | WorkerPool:
        if self._runner is None and self._loader is not None and self._workers():
            self._runner = WorkerPool(
                self._fetcher, self.context, self._loader, self._workers(), self._draws(), late=self._taken > 0
            )
        self._runner = self._runner or InProcess(self._fetcher, self.context, self._loader)
        return self._runner

    def _request(self, planned: Planned) -> FetchRequest:
        keys = planned.keys
        if (quarantine := self.context.quarantine).excludes_any(self.source_id):
            keys = [key for key in keys if not quarantine.excludes(self.source_id, inspection.key_of(key), self.step)]
        return FetchRequest(keys, self._draws(planned.number))

    def _plan(self, count: int) -> None:
        if self._order is None:
            self._order = self._open_order(self._taken)
        for keys in itertools.islice(self._order, max(0, count - len(self._planned))):
            self._planned.append(Planned(self._taken + len(self._planned), keys))

    def _next(self) -> LoadedBatch | None:
        ahead = self._workers() * (self._loader.prefetch_factor or 1) if self._loader is not None else 0
        self._plan(ahead + 1)
        if not self._planned:
            raise StopIteration
        for planned in itertools.islice(self._planned, ahead + 1 if ahead else 0):
            if planned.job is None and (request := self._request(planned)).keys:
                planned.job = self._running.submit(request)
        planned = self._planned[0]
        loaded = self._load(planned)
        self._planned.popleft()
        self._taken, self._last, planned.job = self._taken + 1, planned, None
        return loaded

    def _run(self, request: FetchRequest) -> Any:
        """Makes a load that a healthy run would not, and that a collator must therefore not count."""
        with self.context.source.unchanged(self._fetcher.collate):
            return self._result(request)

    def _result(self, request: FetchRequest, job: Job | None = None) -> Any:
        while True:
            runner = self._running
            result = runner.result(job or runner.submit(request))
            if not isinstance(result, Failure) or not result.shortage or not runner.workers:
                return result
            self._lower_workers(result, 0 if result.shortage == "main-guard" else runner.workers // 2)
            self.close()
            job = None

    def _first_try(self, request: FetchRequest, job: Job | None) -> Any:
        if self._last or self._workers():
            return self._result(request, job)
        return self.context.source.sparing_caches(
            self.source_id, self._fetcher.dataset, lambda: self._result(request, job), lambda _: self._run(request)
        )

    def _load(self, planned: Planned) -> LoadedBatch | None:
        failures: list[Failure] = []
        outage = None
        while (request := self._request(planned)).keys:
            job, planned.job = planned.job, None
            # The quarantine may have grown since it was asked for.
            fresh = job is not None and list(map(id, job.request.keys)) == list(map(id, request.keys))
            result = self._first_try(request, job if fresh else None)
            if not isinstance(result, Failure):
                if not (outage and outage.end()) and failures:
                    self._note_recovery(failures[0])
                self._check_repeatable(request, result)
                return self._loaded_batch(planned, request, result)
            failures.append(result)
            repeats = sum((one.slot, one.raised) == (result.slot, result.raised) for one in failures)
            # An exception is cheap to try again, so it gets one more chance than a crash or a hang.
            if repeats < 2 + result.raised and len(failures) < 2 * _TRIES:
                if repeats == 2 and not self._others_load(request, result):
                    self._nothing_loads(request, result, outage := outage or Outage(self))
                    failures.clear()
                time.sleep(0.02 * (repeats - 1))
                continue
            failures.clear()
            culprits = self._culprits(request, result) if repeats > 1 and self._others_load(request, result) else {}
            if not culprits:
                self._nothing_loads(request, result, outage := outage or Outage(self))
                continue
            found = [(self._label(request.keys[slot]), failure.reason) for slot, failure in culprits.items()]
            self._set_aside(found, len(request.keys) - len(found))
            unnamed = [request.keys[slot] for slot in culprits if self._label(request.keys[slot]).key is None]
            planned.keys = [key for key in planned.keys if not any(key is one for one in unnamed)]
        return None

    def _alone(self, key: Any, seed: int) -> Failure | None:
        # Twice over, since some collate functions need a pair.
        result = self._run(FetchRequest([key] * (2 if self._fetcher.batched else 1), seed))
        return result if isinstance(result, Failure) else None

    def loading_again(self, entries: Sequence[QuarantineEntry]) -> list[QuarantineEntry]:
        mended = []
        with suppress(Interrupted):
            for entry in entries:
                key = ast.literal_eval(entry.key or "None")
                # One of an odd shape loads by itself, so it is tried beside others.
                others = self._probe_keys()[:3] if self._fetcher.batched and entry.index is not None else []
                others = self._request(Planned(0, [other for other in others if other != key])).keys
                request = FetchRequest([key, *(others or [key] * self._fetcher.batched)], self._draws())
                mended += [] if isinstance(self._run(request), Failure) else [entry]
        return mended

    def _spare_keys(self, request: FetchRequest) -> list[Any]:
        self._plan(PROBE_KEYS + 1)
        upcoming = [keys[0] for planned in list(self._planned)[1:] if (keys := self._request(planned).keys)]
        by_number = all(inspection.sample_id_of(None, key).index is not None for key in request.keys)
        spares = self._probe_keys() if by_number else []
        return spares or [*upcoming, *(self._last.keys[:1] if self._last else ())][:PROBE_KEYS]

    def _others_load(self, request: FetchRequest, failure: Failure) -> bool:
        keys = self._spare_keys(request)[: 2 if failure.hung else None]
        return any(self._alone(key, request.seed) is None for key in keys)

    def _culprits(self, request: FetchRequest, failure: Failure) -> dict[int, Failure]:
        if failure.slot >= 0:
            return {failure.slot: failure}
        if failure.raised and failure.slot == COLLATING:
            found = self._run(replace(request, want=Want.UNCOLLATABLE, spares=tuple(self._spare_keys(request))))
            if isinstance(found, Failure) or not found:
                raise self._with_own_traceback(request, failure)
            return dict(found)
        suspects = [slot for slot, key in enumerate(request.keys) if self._alone(key, request.seed)]
        return {slot: again for slot in suspects if (again := self._alone(request.keys[slot], request.seed))}

    def _nothing_loads(self, request: FetchRequest, failure: Failure, outage: Outage) -> None:
        """Waits out an outage, or raises if the storage has never worked, which means a wrong path."""
        if failure.mistake or self.step == 0:
            raise self._with_own_traceback(request, failure)
        outage.wait(failure)

    def _with_own_traceback(self, request: FetchRequest, failure: Failure) -> BaseException:
        if failure.raised and failure.error is None:
            here = InProcess(self._fetcher, self.context, self._loader)
            again = here.result(here.submit(request))
            if isinstance(again, Failure) and again.text == failure.text:
                return again.as_error()
        return failure.as_error()

    def _check_repeatable(self, request: FetchRequest, batch: Any) -> None:
        """Loads the run's first batch twice, which is the only way to see a generator that cannot be found."""
        if self._loader is None or self.context.memory.get("repeat checked"):
            return
        self.context.memory["repeat checked"] = True

        def load() -> Any:
            with self.context.source.unchanged(self._fetcher.dataset):
                return self._run(request)

        if isinstance(again := load(), Failure):
            self._note_recovery(again)
        elif not (_alike(batch, again) or _alike(again, load())):  # the first load may have advanced a counter
            self._note_inexact(
                "loading the same batch twice gave different values, so the dataset draws from a generator that "
                "cannot be seeded from outside. Draw from random, numpy.random or torch, or from a generator made in "
                "__init__"
            )

    def _loaded_batch(self, planned: Planned, request: FetchRequest, batch: Any) -> LoadedBatch:
        keys, others = request.keys, functools.partial(self._others, planned)
        if not self._fetcher.batched or self._fetcher.collate is None:
            return LoadedBatch(batch, self, lambda: self._label(keys[0]), others=others)

        def label() -> SampleId:
            name = f"batch {planned.number:,} of epoch {self.epoch:,}"
            return self._label(keys[0]) if len(keys) == 1 else SampleId(name)

        return LoadedBatch(
            batch, self, label, len(keys), len(planned.keys), lambda: self._samples(request, batch),
            lambda slot: self._label(keys[slot]), functools.partial(self._collate_again, request.seed), others, keys,
        )  # fmt: skip

    def _collate_again(self, seed: int, samples: list[Any]) -> Any:
        collate: Any = self._fetcher.collate
        with self.context.source.unchanged(collate):
            return collation.seeded(collate, lambda: self._fetcher.borrowed_generators, seed)(samples)

    def _samples(self, request: FetchRequest, batch: Any) -> list[Any] | None:
        if self._fetcher.collate is default_collate and self.uncollates:
            return collation.uncollate(batch, len(request.keys))
        for _ in range(_TRIES):
            if not isinstance(result := self._run(replace(request, want=Want.SAMPLES)), Failure):
                # `__getitems__` may return a ready-made batch.
                return result[0] if isinstance(result[0], list) and len(result[0]) == len(request.keys) else None
        return None

    def _neighbours(self, planned: Planned) -> list[Planned]:
        first = enumerate(itertools.islice(self._open_order(0), REFERENCES + 1))
        return [Planned(number, keys) for number, keys in first if number != planned.number][:REFERENCES]

    def _others(self, planned: Planned) -> Iterator[LoadedBatch]:
        for other in self._neighbours(planned):
            if (request := self._request(other)).keys and not isinstance(batch := self._run(request), Failure):
                yield self._loaded_batch(other, request, batch)


def _alike(*batches: Any) -> bool:
    return pytree.same(*([array for _, array in pytree.arrays(one)] for one in batches))
