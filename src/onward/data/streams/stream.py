"""`Stream`: one pass over a dataset whose library is known, in the process that loads it."""

from __future__ import annotations

import importlib
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from onward.data.streams.stages import Search, dumps
from onward.state.graph.census import Census, Reach
from onward.state.graph.graph import Graph
from onward.state.third_party import package_of
from onward.utils.patching import nothing

_READERS = {("datasets", "5.2"): "hugging_face", ("webdataset", "1.0"): "tar_shards"}
"""They lean on the libraries' insides, so any other release is replayed."""
_BATCHES_APART, _ROWS_APART = 8, 32
_NO_STATE = {
    "transformers.tokenization_utils_base": "PreTrainedTokenizerBase",
    "lightning.pytorch.trainer.trainer": "Trainer",
    "pytorch_lightning.trainer.trainer": "Trainer",
}
"""A tokenizer notes the warnings that it has given, and a data module's method leads to the trainer."""


def _census(code: Any, generators: Sequence[Any]) -> Census:
    closed = tuple(getattr(sys.modules[module], name) for module, name in _NO_STATE.items() if module in sys.modules)
    reach = Reach(5000, 64, longest=10_000, read=1 << 20, largest=1 << 16, copied=0, only_named=True, closed=closed)
    (graph := Graph()).reader.pass_over(*generators)
    return graph.survey(reach, {"code": code})


def _reader_of(dataset: Any, *, from_start: bool) -> tuple[Any, str] | None:
    packages = set(map(package_of, type(dataset).__mro__))
    for (package, release), module in _READERS.items():
        version = str(getattr(sys.modules.get(package), "__version__", ""))
        if package in packages and version.startswith(f"{release}."):
            reader = importlib.import_module(f"{__package__}.{module}").Reader
            return (reader, f"{package} {release}") if reader.fits(dataset, from_start) else None
    return None


def is_due(number: int, batch_size: int | None) -> bool:
    """Tells whether the place before a loader's batch is noted. From there to a checkpoint, batches are replayed."""
    return number > 0 and number % max(_BATCHES_APART, _ROWS_APART // (batch_size or _ROWS_APART)) == 0


def open_stream(
    dataset: Any, generators: Sequence[Any], collate: Any = None, place: str | None = None,
    beat: Callable[[], object] = nothing,
) -> Stream | None:  # fmt: skip
    """Returns None for a dataset that can only be replayed. It is called when the first sample is wanted.

    Args:
        dataset: What the script gave to its loader.
        generators: Those whose states the caller stores with each place, and sets after this call.
        collate: The collate function, if a replay would run that too.
        place: Where to go on from.
        beat: Is called for each row that is read on the way there.
    """
    if (found := _reader_of(dataset, from_start=place is None)) is None:
        return None
    search = Search(beat if place else nothing, place)
    return Stream(found[0](dataset, search), found[1], search, generators, collate)


def _read(reader: Any, search: Search, samples: Iterator[Any] | None) -> Iterator[Any]:
    """Is no method, since a cycle would leave the library's threads and files to the collector."""
    with search.giving_up():
        for sample in () if search.is_lost else samples or reader.open(None):
            if search.is_lost:
                return
            search.unmoved_from = None
            yield sample


class Stream:
    """Its `samples` are those of the dataset alone. From a place they end early, unless that proves to be the same."""

    def __init__(self, reader: Any, library: str, search: Search, generators: Sequence[Any], collate: Any) -> None:
        self._reader, self._library, self._search = reader, library, search
        # A function that remembers, as one that drops duplicates does, needs to see every row again.
        self._censuses = [_census(reader.earlier_code, ()), _census([reader.last_code, collate], generators)]
        samples: Iterator[Any] | None = None
        if search.unmoved_from is not None:  # what opening draws must come before the caller sets the random state
            with search.giving_up():
                written_by, state = json.loads(search.unmoved_from)
                if written_by != library:
                    raise ValueError("the place is that of another release")
                samples = reader.open(state)
        self.samples = _read(reader, search, samples)

    @property
    def is_lost(self) -> bool:
        """Whether the way from the place has proved not to be the same, so that only a replay will do."""
        return self._search.is_lost

    def arrive(self) -> bool:
        """Is called after the last batch that is read for the second time. Returns False if the stream is lost."""
        found, self._search.is_on, self._search.beat = not self.is_lost, False, nothing
        return found

    def place(self) -> str | None:
        """Returns where it stands, if it can go on from there."""
        if any(one.changes() for one in self._censuses):
            self._censuses = []
        return (self._search.unmoved_from or dumps([self._library, self._reader.state()])) if self._censuses else None
