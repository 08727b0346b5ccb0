"""`EpochRecorder`: noting what an epoch's batches depend on, so that a resume can draw the same ones again."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import xxhash
from torch.utils.data import default_collate

from onward.data import inspection
from onward.data.observed import draws, tap
from onward.data.observed.draws import DrawLog
from onward.data.observed.fetcher import Receipt
from onward.data.observed.stateful import LoaderStates, is_torchdatas
from onward.data.observed.tap import Tap
from onward.state import rng
from onward.state.graph.census import Census, Change, Moment
from onward.state.graph.graph import COLLATOR, SOURCE, Graph, undo
from onward.state.serialization import revive
from onward.utils import digests


def _screen_of(recorder: Any) -> Callable[[Any], bool]:
    """A cycle would keep a loader's workers alive until the collector runs."""

    def screen(keys: Any) -> bool:
        with suppress(ReferenceError):
            return bool(recorder.screen(keys))
        return False

    return screen


class EpochRecorder:
    """Only watches in a healthy run. It needs no session, since a framework may open its loader before there is one.

    Args:
        graph: What reads the datasets and samplers.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.keeps_moments = True
        """Whether a checkpoint may be taken in this epoch."""
        self.replayed: tuple[Any, Receipt | None] | None = None
        """The last batch of a replay."""
        self._primed: dict[str, Any] | None = None
        self.screen: Callable[[Any], bool] = lambda _: False
        """Tells whether a batch's keys must be kept from the loader."""
        self.beat: Callable[[], None] = lambda: None
        """Gives a sign of life while a stream goes to its place."""
        self.loaders: list[Any] = []
        self.tap: Tap | None = None
        self._states: LoaderStates | None = None
        self.generators: list[Any] = []
        self._marks: dict[str, Any] = {}
        """The random state when the persistent workers were `born`, at the `opening`, and at the `first` fetch.

        The `last` fetch has one if the collator keeps a state.
        """
        self.moments: dict[str, Moment] = {}
        """The sources at those times."""
        self._earlier: Mapping[str, list[Change]] = {}
        self._log, self._keys, self._last = DrawLog(), 0, 0
        self.taken = 0
        """How many batches the framework has had in this epoch."""

    @property
    def datasets(self) -> list[Any]:
        return [getattr(tap.base_of(loader), "dataset", loader) for loader in self.loaders]

    def watch(self, loaders: Sequence[Any], *, through_torch: bool = False) -> None:
        """Takes the loaders of the coming epoch, which may be new ones."""
        if list(map(id, loaders)) == list(map(id, self.loaders)):
            return
        self.close()
        self.loaders, self._marks, self.moments = list(loaders), {}, {}
        fits, own = len(loaders) == 1 and Tap.fits(loaders[0], through_torch=through_torch), weakref.proxy(self)
        self.tap = Tap(loaders[0], _screen_of(own)) if fits else None
        self.generators = inspection.generators_in(*self.datasets, *loaders)

    def _survey(self) -> Census:
        reach = COLLATOR if self.tap is not None and self.tap.is_stream else SOURCE  # a replay collates every batch
        self.graph.note_data(census := self.graph.survey(reach, {"source": [*self.datasets, *self.loaders]}))
        return census

    def _mark(self, name: str) -> None:
        self._marks[name] = {"draws": draws.capture(self.generators)}
        if self.keeps_moments:
            self.moments[name] = Moment(self._survey())

    def _return_to(self, name: str, marks: Mapping[str, Any]) -> None:
        undo(self.graph.reader, [*self._earlier["now"], *self._earlier.get(name, ())])
        draws.restore(marks[name]["draws"] if name in marks else {}, self.generators)

    def restore(self, stored: dict[str, Any] | None, moments: Mapping[str, list[Change]]) -> None:
        """Is called at the checkpoint's place, with the way back to each of its moments."""
        with rng.Preserved():
            draws.restore(stored["marks"]["now"]["draws"] if stored else {}, self.generators)
        census, self._earlier = self._survey(), {}
        self.moments = {name: Moment(census, moments.get(name, ())) for name in self._marks}

    def open(self) -> None:
        """Is called just before the framework asks the loaders for an iterator."""
        born = next((name for name in ("born", "opening") if name in self._marks), "opening")
        earlier = self._marks.get(born), self.moments.get(born)
        self._marks, self.moments = {}, {}
        self._mark("opening")
        if any(map(tap.has_persistent_workers, self.loaders)):
            self._marks["born"] = earlier[0] or self._marks["opening"]
            self.moments["born"] = earlier[1] or self.moments["opening"]
        self._log, self.taken, self._keys, self._last = DrawLog(), 0, 0, 0
        if self.tap is not None:
            self.tap.open(self._primed)
        self._primed, self._states = None, self._follow_states(None)

    def _follow_states(self, stored: Any, *, jumps: bool = False) -> LoaderStates | None:
        fits = len(self.loaders) == 1 and is_torchdatas(self.loaders[0])
        return LoaderStates(self.loaders[0], stored, jumps=jumps) if fits else None

    def between_passes(self) -> dict[str, Any]:
        """Returns what `start_workers` needs, of persistent workers that wait for the next epoch."""
        born = self._marks.get("born") or self._marks["opening"]
        own = self.tap and {"seed": self.tap.seed, "opening": self.tap.states_between_passes(), "latest": {}}
        return {"born": born, "as": "born" if "born" in self._marks else "opening", "tap": own}

    def start_workers(self, stored: dict[str, Any], moments: Mapping[str, list[Change]]) -> str:
        """Starts them as they were between two epochs. Returns why that is not exact, if it is not."""
        undo(self.graph.reader, moments.get(stored["as"], ()))
        draws.restore(stored["born"]["draws"], self.generators)
        self._marks, self._primed = {stored["as"]: stored["born"]}, stored["tap"]
        if self.tap is None or stored["tap"] is None:
            tap.set_persistent_workers(self.loaders[0], running=True)
            return "the random state of persistent workers is followed only in a plain DataLoader"
        self.tap.prime(stored["tap"])
        return ""

    def next(self, fetch: Callable[[], Any]) -> tuple[Any, Receipt | None]:
        """Gets the framework's next batch through `fetch`."""
        if "first" not in self._marks:  # callbacks may have run since the opening
            self._mark("first")
        before = draws.capture(self.generators)
        batch = self._watching_collator(fetch)
        all_matter = self.tap is None or self.tap.is_stream
        self._log.note(self.taken, before, draws.capture(self.generators), all_matter=all_matter)
        return batch, self._count(batch)

    def _watching_collator(self, fetch: Callable[[], Any]) -> Any:
        """A framework loads a batch ahead. To collate that again, a replay needs the state from before the fetch."""
        is_due = "last" in self._marks or self.taken.bit_count() <= 1
        if self.tap is None or self.tap.loader.num_workers or not (is_due and self.keeps_moments):
            return fetch()
        if (collate := self.tap.loader.collate_fn) is default_collate:
            return fetch()
        census = self.graph.survey(COLLATOR, {"source": collate})
        batch, known = fetch(), set(map(id, self.generators))
        if "last" in self._marks or any(id(one.node) not in known for one in census.changes()):
            self._marks["last"], self.moments["last"] = {"draws": {}}, Moment(census)
        return batch

    def _count(self, batch: Any) -> Receipt | None:
        self.taken += 1
        if self.tap is None or not self.tap.has_keys:
            self._last = digests.sampled(batch)
            if self._states is not None:
                self._states.note(self.taken)
            return None
        receipt = self.tap.receipts.popleft()
        self._keys = xxhash.xxh3_64_intdigest(digests.of(receipt.keys).encode(), self._keys)
        return receipt

    def state_dict(self) -> dict[str, Any]:
        return {
            "marks": self._marks | {"now": {"draws": draws.capture(self.generators)}},
            "log": self._log.state_dict(),
            "tap": self.tap and self.tap.state_dict(),
            "torchdata": self._states and self._states.state_dict(self.taken),
            "taken": self.taken,
            "check": [self._keys, self._last],
            "batch_size": self.batch_size,
        }

    @property
    def batch_size(self) -> int | None:
        base = tap.base_of(self.loaders[0]) if len(self.loaders) == 1 else None
        sizes = (getattr(owner, "batch_size", None) for owner in (base, getattr(base, "batch_sampler", None)))
        return next((size for size in sizes if isinstance(size, int)), None)

    def reopen(
        self, stored: dict[str, Any], count: int, moments: Mapping[str, list[Change]], *, thorough: bool
    ) -> None:
        """Does as `open` for an epoch that had begun, in which `replay` is to pass over `count` batches.

        The sources must be as at the checkpoint. Unless it is `thorough`, a dataset that has keys loads only each
        worker's last batch, and a stream begins at its waypoint.
        """
        marks, own = stored["marks"], revive(stored["tap"])
        earlier = {name: moments.get(name, []) for name in marks if name != "now"}
        self._earlier = earlier | {"now": [one.as_now(self.graph.reader) for all_ in earlier.values() for one in all_]}
        if self.tap is not None:
            self.tap.beat = self.beat
        for loader in self.loaders:
            if self.tap is not None or "born" not in marks:
                tap.end_persistent_workers(loader)
        if "born" in marks:
            self._return_to("born", marks)
            if self.tap is not None and own and self.tap.loader.persistent_workers:
                self.tap.prime(own)
            for loader in self.loaders if self.tap is None else ():
                if getattr(loader, "persistent_workers", False):
                    tap.set_persistent_workers(loader, running=True)
        self._return_to("opening", marks)
        self._marks = revive({name: {"draws": marks[name]["draws"]} for name in earlier})
        self._log, self.taken, self._keys, self._last = DrawLog(stored["log"]), 0, 0, 0
        jumps = not thorough and stored["batch_size"] == self.batch_size
        self._states = self._follow_states(stored.get("torchdata"), jumps=jumps)
        if self.tap is not None:
            self.tap.open(own, 0 if thorough or not self.tap.has_keys else count, jumps=jumps)

    def replay(
        self, stored: dict[str, Any], count: int, fetch: Callable[[], Any], *, thorough: bool,
        of_first_rank: Callable[[int], int] = int,
    ) -> bool:  # fmt: skip
        """Passes over `count` batches, once the framework has its iterator. Returns whether they were the same."""
        if self.tap is not None and (waypoints := self.tap.waypoints) is not None:
            self.taken = of_first_rank(waypoints.skipped) if waypoints.is_dispatched else waypoints.skipped
        if self._states is not None and self._states.skipped:
            self.taken = self._states.skipped
        elif "first" in stored["marks"]:
            self._return_to("first", stored["marks"])
        for number in range(self.taken, count):
            if 0 < number == count - 1 and not thorough and self.can_skip:  # what is loaded ahead needs today's dataset
                self._return_to("now", {})
            if number == count - 1 and "last" in stored["marks"]:
                self._return_to("last", {})
            draws.restore(self._log.before(number), self.generators)
            try:
                self.replayed = (batch := fetch()), self._count(batch)
            except StopIteration:
                return False
            except ValueError:  # so Accelerate tells of a stream that ends at once, as one does that has lost its place
                if self.can_skip or not self.has_shortcut:
                    raise
                return False
        return [self._keys, self._last] == stored["check"] and not (count and self.tap and not self.tap.matches())

    def is_at(self, stored: Mapping[str, Any]) -> bool:
        """Tells whether a pass that has been loaded again from its start has given what it did the first time."""
        then, now = (own and own["latest"] for own in (stored["tap"], self.tap and self.tap.state_dict()))
        digests = [{number: one[0] for number, one in (own or {}).items()} for own in (then, now)]
        return [self._keys, self._last] == stored["check"] and digests[0] == digests[1]

    @property
    def ahead(self) -> int:
        """How many batches the loader's workers may be loading."""
        return int(self.tap.loader.num_workers * (self.tap.loader.prefetch_factor or 0)) if self.tap else 0

    @property
    def can_skip(self) -> bool:
        """Whether a replay can pass over batches without loading them."""
        return self.tap is not None and self.tap.has_keys

    @property
    def has_shortcut(self) -> bool:
        """Whether the replay that was last prepared can leave batches out, so that a thorough one may do better."""
        if self._states is not None:
            return self._states.skipped > 0
        return self.can_skip or bool(self.tap and self.tap.waypoints and self.tap.waypoints.jumps)

    def doubt(self) -> str:
        """Returns why even a replay that matches may not be exact, if there is a reason."""
        if "born" in self._marks and self.tap is None:
            return "the random state of persistent workers is followed only in a single, plain DataLoader"
        return ""

    def close(self) -> None:
        if self.tap is not None:
            self.tap.close()
