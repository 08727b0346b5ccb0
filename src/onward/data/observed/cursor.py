"""The `DataCursor` of a framework's loader: it names samples, and leaves out those that are set aside."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from onward.data import inspection
from onward.data.cursor import LoadedBatch, LoaderContext
from onward.data.failure import Failure
from onward.data.observed.fetcher import Receipt
from onward.data.observed.recorder import EpochRecorder
from onward.data.owned.fetcher import Fetcher, FetchRequest
from onward.data.owned.indexed import REFERENCES, IndexedCursor, Planned
from onward.data.owned.worker_pool import Job
from onward.rundir.decision_log import QuarantineEntry
from onward.rundir.quarantine import SampleId
from onward.utils import pytree


class FrameworkCursor(IndexedCursor):
    """Hands on the framework's batches as they are, unless one holds a sample that is set aside or does not load.

    Such a batch is loaded by its keys, as under a `Run`.

    Args:
        context: What the cursors of one run share.
        epoch: The epoch.
        recorder: What follows the framework's loader.
        fetch: Returns the framework's next batch.
        move: Does to a batch that is loaded here what the framework has done to those from `fetch`.
    """

    can_step_back = uncollates = False

    def __init__(
        self, context: LoaderContext, epoch: int, recorder: EpochRecorder, fetch: Callable[[], Any] = dict,
        move: Callable[[Any], Any] = lambda batch: batch,
    ) -> None:  # fmt: skip
        loader = recorder.tap.loader if recorder.tap is not None and recorder.tap.has_keys else None
        base, maps = (None, []) if loader is None else inspection.unwrap(loader.dataset)
        batched = loader is not None and loader._auto_collation
        super().__init__(Fetcher(base, getattr(loader, "collate_fn", None), batched=batched), context, epoch, 0)
        self._loader, self._maps, self._recorder, self._fetch, self._move = loader, maps, recorder, fetch, move
        self._isolated = False
        """Whether loads go through a worker of Onward's, which a sample may kill."""
        self.has_names = base is not None and inspection.has_names(base)
        self.latest: Any = None
        """The last batch that had any sample. It stands in for one that is set aside whole."""

    def fingerprint(self) -> dict[str, Any]:
        datasets = self._recorder.datasets
        return inspection.fingerprint(datasets[0]) if self._loader is not None else {}

    def state_dict(self) -> dict[str, Any]:
        return {"taken": self._recorder.taken}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Does nothing, since the recorder's replay has found the place."""

    def dataset_size(self) -> int:
        known = (inspection.length_of(one) or 0 for one in self._recorder.datasets)
        return max(*known, self._recorder.taken * (self._recorder.batch_size or 1))

    def _next(self) -> LoadedBatch | None:
        number = self._taken = self._recorder.taken
        fetch = functools.partial(self._recorder.next, self._fetch)
        if self._loader is None or self._loader.num_workers:
            batch, receipt = fetch()
        else:
            batch, receipt = self.context.source.sparing_caches(
                self.source_id, self._fetcher.dataset, fetch, self._again
            )
        return self.sift(batch, receipt, number)

    def any_other(self) -> LoadedBatch | None:
        return next(self._others(Planned(self._taken, [None] * (self._recorder.batch_size or 1))), None)

    def sift(self, batch: Any, receipt: Receipt | None, number: int) -> LoadedBatch | None:
        """Returns a batch that the loader has given, less the samples that are set aside or did not load."""
        if (tap := self._recorder.tap) is not None and tap.dropped:
            dropped, tap.dropped = tap.dropped, []
            self._set_aside([(SampleId(name), why) for name, why in dict(dropped).items()], None)
        loaded = self._by_rows(batch, number) if receipt is None else self._by_keys(batch, receipt)
        if loaded is not None:
            self.latest = loaded.batch
        elif self.latest is None:
            self.latest = next((other.batch for other in self._others(Planned(number, [None]))), batch)
        return loaded

    def _again(self, fetched: tuple[Any, Receipt | None]) -> None:
        if (receipt := fetched[1]) is not None and receipt.digest is not None:
            self._run(FetchRequest(self._keys(receipt.keys), 0))

    def _by_rows(self, batch: Any, number: int) -> LoadedBatch:
        """Takes a stream's samples to be the rows of its batch, if every part of that has a row for each."""
        size, name = self._recorder.batch_size, f"batch {number:,} of epoch {self.epoch:,}"
        label = functools.partial(SampleId, name, number)
        arrays = pytree.flatten(batch)
        if (
            not size
            or not arrays
            or not all(isinstance(one, torch.Tensor) and one.shape[:1] == (size,) for one in arrays)
        ):
            return LoadedBatch(batch, self, label)
        first = (number * self.context.comm.world + self.context.comm.rank) * size
        return LoadedBatch(
            batch, self, label, size, size,
            lambda: [pytree.map_leaves(lambda leaf: leaf[slot], batch) for slot in range(size)],  # noqa: B023
            lambda slot: SampleId(f"row {slot} of {name}", first + slot), _stacked,
        )  # fmt: skip

    # Datasets that have keys

    def _keys(self, given: Any) -> list[Any]:
        return self._in_base(list(given) if self._fetcher.batched else [given])

    def _workers(self) -> int:
        return int(self._isolated and self.context.worker_cap != 0)

    def _open_order(self, skip: int) -> Iterator[list[Any]]:
        return iter(())

    def _first_try(self, request: FetchRequest, job: Job | None) -> Any:
        return self._result(request)

    def _check_repeatable(self, request: FetchRequest, batch: Any) -> None:
        """Does nothing, since the replay of a resume compares the framework's own batches."""

    def loading_again(self, entries: Sequence[QuarantineEntry]) -> list[QuarantineEntry]:
        return super().loading_again(entries) if self._loader is not None else []

    def would_kill(self, given: Any, known: set[str | None], *, tries: bool) -> bool:
        """Tells whether the keys have one that is `known` to, or with `tries` end a worker twice."""
        keys, self._isolated = self._keys(given), True
        if not known.isdisjoint(map(inspection.key_of, keys)):
            return True
        with closing(self):
            results = (self._run(FetchRequest(keys, self._draws())) for _ in range(2))
            return tries and all(isinstance(one, Failure) and not one.raised for one in results)

    def _by_keys(self, batch: Any, receipt: Receipt) -> LoadedBatch | None:
        planned = Planned(receipt.number, self._keys(receipt.keys))
        request = self._request(planned)
        if receipt.digest is not None and len(request.keys) == len(planned.keys):
            if receipt.failure is not None:
                self._note_recovery(receipt.failure)
            (loaded := self._as_moved(planned, request, batch)).digest = receipt.digest
            return loaded
        self.close()
        self._isolated = receipt.withheld
        try:
            again = self._load(planned)
            if again is not None and self._request(planned).keys == planned.keys:
                if receipt.failure is not None:
                    self._note_recovery(receipt.failure)
                if not pytree.same(self._run(request), self._run(replace(request, seed=request.seed + 1))):
                    self._note_inexact(
                        f"a batch of step {self.step:,} loaded only on a late try, with other random draws"
                    )
            return again
        finally:
            self.close()
            self._isolated = False

    def _loaded_batch(self, planned: Planned, request: FetchRequest, batch: Any) -> LoadedBatch:
        return self._as_moved(planned, request, self._move(batch))

    def _as_moved(self, planned: Planned, request: FetchRequest, batch: Any) -> LoadedBatch:
        loaded = super()._loaded_batch(planned, request, batch)
        collate, loaded.indices = loaded.collate, request.keys
        loaded.collate = lambda samples: self._move(collate(samples))
        return loaded

    def _neighbours(self, planned: Planned) -> list[Planned]:
        seeds = [self._draws(planned.number, other) for other in range(REFERENCES if self._loader is not None else 0)]
        known = {entry.key for entry in self.context.quarantine.entries}
        drawn = (self._random_keys(len(planned.keys), seed) for seed in seeds)
        return [Planned(planned.number, [key for key in keys if inspection.key_of(key) not in known]) for keys in drawn]


def _stacked(rows: list[Any]) -> Any:
    first = rows[0]
    if isinstance(first, Mapping):
        return pytree.mapping_like(first, {key: _stacked([row[key] for row in rows]) for key in first})
    if isinstance(first, list | tuple):
        return pytree.sequence_like(first, [_stacked(list(same)) for same in zip(*rows, strict=True)])
    return torch.stack(rows)
