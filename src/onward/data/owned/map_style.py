"""Cursors whose batches can be loaded in any order: map-style loaders, sequences, and functions of the step."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import xxhash
from torch.utils.data import DataLoader

from onward.data import inspection
from onward.data.cursor import LoadedBatch, LoaderContext
from onward.data.owned import sampler
from onward.data.owned.fetcher import Fetcher
from onward.data.owned.indexed import REFERENCES, IndexedCursor, Planned
from onward.rundir.quarantine import SampleId
from onward.utils import digests, pytree

_NUMBERS = {int}


def _digest(keys: list[Any]) -> str:
    name = repr if _NUMBERS.issuperset(map(type, first := keys[:8])) else inspection.key_of
    return xxhash.xxh3_64_hexdigest(repr(list(map(name, first))).encode())


def _digest_of_objects(keys: list[Any]) -> str:
    """Digests the first few texts and numbers of a key that is an object, as lhotse's are."""
    if not keys or type(keys[0]) is int or inspection.key_of(keys[0]) is not None:
        return ""
    leaves = itertools.islice(pytree.leaves(getattr(keys[0], "__dict__", keys[0])), 32)
    return digests.of([leaf for _, leaf in leaves if type(leaf) in (str, int)])


class MapStyleCursor(IndexedCursor):
    """A `DataLoader` over a map-style dataset."""

    def __init__(self, loader: DataLoader[Any], context: LoaderContext, epoch: int, part: int) -> None:
        base, maps = inspection.unwrap(loader.dataset)
        super().__init__(
            Fetcher(base, loader.collate_fn, batched=loader.batch_sampler is not None), context, epoch, part
        )
        self._loader = self._source = loader
        self._maps, _ = maps, self._fetcher.borrowed_generators  # one that is made in mid-pass keeps its own course
        self.has_names = inspection.has_names(base)
        self._size = inspection.length_of(base) or 0
        facts = inspection.fingerprint(base)
        self.source_id = f"{part}:{self._size}:{facts['fingerprint'] or facts['names']}"
        self.set_epoch()
        self.length = inspection.length_of(loader)
        batching = sampler.plain_batching(loader)
        self._stride = None if batching is None else (batching.batch_size, sampler.replicas_of(loader))
        """The batch size and the number of ranks."""
        self._sampler = type(getattr(batching, "sampler", None)).__name__
        self._consumed = 0
        """Samples of this epoch that were trained on with another stride."""
        self._expected = self._expected_objects = ""
        self._first: list[list[Any]] = []
        self._batches: sampler.SeededOrder | None = None
        self._pulls = 0

    def set_epoch(self) -> None:
        inspection.set_epoch(self._source, self.epoch)

    def identify(self, loaded: LoadedBatch) -> Any:
        return self._last and (list(map(inspection.key_of, self._last.keys)), self.fingerprint())

    def fingerprint(self) -> dict[str, Any]:
        return inspection.fingerprint(self._source.dataset)

    def dataset_size(self) -> int:
        return self._size

    def _workers(self) -> int:
        cap, wanted = self.context.worker_cap, self._source.num_workers
        if (careful := self.context.hints.careful) and careful["step"] >= self.step:
            wanted = max(wanted, 1)  # so that a sample which kills its process kills only a worker
        return wanted if cap is None else min(cap, wanted)

    def state_dict(self) -> dict[str, Any]:
        last = _digest(self._last.keys) if self._last else self._expected
        pulls = self._batches.pulls if self._batches else self._pulls
        objects = _digest_of_objects(self._last.keys) if self._last else self._expected_objects
        return {
            "taken": self._taken,
            "last": last,
            "stride": self._stride,
            "consumed": self._consumed,
            "pulls": pulls,
            "objects": objects,
            "sampler": self._sampler,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._taken, self._consumed = state.get("taken", 0), state.get("consumed", 0)
        self._expected, self._pulls = state.get("last", ""), state.get("pulls", 0)
        self._expected_objects = state.get("objects", "")
        if self._stride and state.get("stride") and state["stride"] != self._stride:
            self._consumed += self._taken * math.prod(state["stride"])
            self._taken, self._expected, self._pulls = 0, "", 0
            then = f"The epoch goes on after the {self._consumed:,} samples that it has used"
            if state.get("sampler", self._sampler) != self._sampler:
                then = (
                    "So has the sampler, and some samples of this epoch are repeated and some left out. To avoid that, "
                    "use a DistributedSampler at every number of ranks, even one"
                )
            self._note_inexact(f"the batch size or the number of ranks has changed. {then}")
        self.context.begin_replay(self._taken, "No sample is loaded for that; it is the sampler that takes time.")
        with self.context.source.as_opened(reload=True):
            self.set_epoch()
            self._order = self._open_order(self._taken)
        self.context.replay = None

    def _open_order(self, skip: int) -> Iterator[list[Any]]:
        loader = self._source
        owners = [loader.sampler, loader.batch_sampler]
        start = functools.partial(sampler.batches_of, loader, self._consumed)
        batches = self._batches = sampler.SeededOrder(start, owners, self._seed, self.context.beat)
        # The first few are kept as references for the guard: a sampler cannot be trusted to run twice at once.
        self._first = [self._in_base(keys) for keys in itertools.islice(batches, REFERENCES + 1)]
        unseen = max(0, skip - 1 - len(self._first))
        batches.skip(unseen)
        rest = itertools.chain(self._first[max(0, skip - 1) :], map(self._in_base, batches))
        last = next(rest, []) if skip else []
        same = _digest(last) == self._expected and self._expected_objects in ("", _digest_of_objects(last))
        if skip and self._expected and not same:
            self._note_inexact(
                "the sampler gave another order than before the resume, so some samples of this epoch are repeated and "
                "some left out. Its order should depend only on set_epoch and on generators"
            )
        batches.read_ahead(self._pulls)
        return rest

    def _neighbours(self, planned: Planned) -> list[Planned]:
        return [Planned(n, keys) for n, keys in enumerate(self._first) if n != planned.number][:REFERENCES]


class SequenceCursor(IndexedCursor):
    """Ready-made batches, in order."""

    def __init__(self, batches: Any, context: LoaderContext, epoch: int, part: int) -> None:
        super().__init__(Fetcher(batches, None, batched=False), context, epoch, part)
        self.length = len(batches)
        self.source_id = f"{part}:{self.length}:{inspection.own_fingerprint(batches)}"

    def fingerprint(self) -> dict[str, Any]:
        return {"length": self.length, "fingerprint": inspection.own_fingerprint(self._fetcher.dataset)}

    def dataset_size(self) -> int:
        return self.length or 0

    def _label(self, key: Any) -> SampleId:
        name = f" ({self._fetcher.dataset.name_of(key)})" if hasattr(self._fetcher.dataset, "name_of") else ""
        return SampleId(f"batch {key:,}{name}", key, str(key))

    def _open_order(self, skip: int) -> Iterator[list[Any]]:
        return ([key] for key in range(skip, self.length or 0))


@dataclass(frozen=True)
class _ByStep:
    function: Callable[[int], Any]

    def __getitem__(self, step: int) -> Any:
        return self.function(step)


class FunctionCursor(IndexedCursor):
    """`get_batch(step)`. It is called once for each batch of a group, with other random draws each time."""

    def __init__(self, function: Callable[[int], Any], context: LoaderContext, step: int, group: int) -> None:
        super().__init__(Fetcher(_ByStep(function), None, batched=False), context, 0, 0)
        self._group, self._taken, self._function = group, step * group, function
        self.source_id = "function"

    def fingerprint(self) -> dict[str, Any]:
        return {"fingerprint": inspection.own_fingerprint(self._function)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Does nothing, since the step says it all."""

    def dataset_size(self) -> int:
        return self._taken

    def _label(self, key: Any) -> SampleId:
        return SampleId(f"the batch of step {key:,}")

    def _probe_keys(self) -> list[Any]:
        return [step for step in (self.step - 1, self.step + 1, self.step + 2) if step >= 0]

    def _open_order(self, skip: int) -> Iterator[list[Any]]:
        return ([number // self._group] for number in itertools.count(skip))

    def _neighbours(self, planned: Planned) -> list[Planned]:
        return [Planned(step * self._group, [step]) for step in self._probe_keys()]
