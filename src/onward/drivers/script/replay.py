"""`Followed`: an iterator whose place a resume finds by asking for the same items again.

The loaders inside it load nothing in that replay. They give a stand-in, and go to their places for the last batch.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from onward.data.cursor import LoadedBatch
from onward.data.observed import draws
from onward.data.observed.draws import Draws
from onward.drivers.script import chains
from onward.drivers.script.passes import Pass, pulling
from onward.drivers.script.sources import Sources
from onward.state.serialization import revive
from onward.utils import digests, pytree

_FIRST_JUMPS, _LAST_JUMPS, _RECENT = 16, 256, 3
NOTHING: Any = object()


@dataclass
class _Share:
    """How many batches a pass has given to this iterator."""

    source: weakref.ref[Pass]
    given: int = 0
    planned: int = 0
    stored: Mapping[str, Any] | None = None
    draws: Draws | None = None
    """The random states that the last batch left, for a wrapper that goes on to augment it."""


class Followed:
    """Counts an iterator's items, and notes the random states from which they were drawn.

    Args:
        iterator: The script's own.
        sources: What takes and finds the batches of the loaders in it.
        earlier: Numbers to give first, which the script has left out because it has resumed by itself.
    """

    def __init__(self, iterator: Any, sources: Sources, earlier: range = range(0)) -> None:
        self.iterator, self._sources, self._earlier = iterator, sources, earlier
        self.recipe: list[Any] | None = None
        self.count, self.trains, self.is_replaying, self.has_ended = 0, False, False, False
        self.item: Any = NOTHING
        """The last item of a replay."""
        self._extra: Any = NOTHING
        """One that a replay has found where the end was."""
        self.loaded: list[LoadedBatch] = []
        """The batches in the last item."""
        self._may_draw = not chains.only_passes_on(iterator)
        self._generators = chains.generators_of(iterator) if self._may_draw else []
        self._hoards = chains.hoards(iterator)
        self._jumps: dict[int, Draws] = {}
        self._recent: deque[tuple[int, Draws]] = deque(maxlen=_RECENT)
        self._left: Draws = {}
        self._digest: int | None = None
        self._shares: list[_Share] = []
        self._open: dict[int, _Share] = {}
        self._plans: deque[tuple[int, Mapping[str, Any] | None]] = deque()
        self._stand_ins: dict[int, Any] = {}
        self._waiting: list[LoadedBatch] = []
        self._fetched, self._ahead = 0, 0
        self._given: tuple[int, ...] = ()

    @property
    def has_training_pass(self) -> bool:
        return self.trains and bool(self._shares)

    def next(self, *, closely: bool = True) -> Any:
        """Returns the next item. Unless it is followed `closely`, it is only counted."""
        if self._extra is not NOTHING:
            item, self._extra, self.count = self._extra, NOTHING, self.count + 1
            return item
        before = draws.capture(self._generators) if closely and (self._may_draw or self._hoards) else None
        self._fetched, self.loaded, passes = 0, [], len(self._shares)
        item = self._pull()
        if before is not None:
            self._note_draws(before, has_opened=len(self._shares) > passes)
        self._digest = digests.sampled(item) if closely and not self._shares else None
        if self._waiting:
            if self.count < 2:  # a wrapper that loads a batch ahead asks for two at first, and then for one
                self._ahead = int(self._fetched == 2 - self.count and len(self._open) == 1 and len(self._waiting) == 2)
            kept = len(self._waiting) - self._ahead * bool(self._fetched)
            self.loaded, self._waiting = self.loaded + self._waiting[:kept], self._waiting[kept:]
        self.count += 1
        return item

    def _pull(self) -> Any:
        if self._earlier and self.count < len(self._earlier):
            return self._earlier[self.count]
        pulling.append(self)
        try:
            item = next(self.iterator)
        except StopIteration:
            self.has_ended = True
            raise
        finally:
            pulling.pop()
        self._given = (id(item), *map(id, item)) if type(item) is tuple else (id(item),)
        return item

    def _fingerprint(self) -> int:
        """A wrapper that loads ahead still holds the batch that it last gave, and after a replay that is a stand-in."""
        return chains.fingerprint(self.iterator, self._given if self._ahead else ())

    def _note_draws(self, before: Draws, *, has_opened: bool) -> None:
        """A replay has no training between its items, so it needs each state that an item found changed."""
        after = draws.capture(self._generators)
        drawn = {key: state for key, state in before.items() if state != after[key]}
        self._recent.append((self.count, drawn))
        if drawn and (self._hoards or has_opened or not self._fetched):  # a loader notes those within its pass
            if jumped := {key: state for key, state in drawn.items() if state != self._left.get(key)}:
                self._jumps[self.count] = jumped
            self._left |= {key: after[key] for key in drawn}
            if len(self._jumps) > _FIRST_JUMPS + _LAST_JUMPS:
                del self._jumps[list(self._jumps)[_FIRST_JUMPS]]

    def _share_of(self, source: Pass) -> _Share:
        if (share := self._open.get(source.serial)) is None:
            for ended in (one for one in self._open.values() if getattr(one.source(), "has_ended", True)):
                ended.draws = None
            self._open = {key: one for key, one in self._open.items() if not getattr(one.source(), "has_ended", True)}
            share = self._open[source.serial] = _Share(weakref.ref(source))
            share.planned, share.stored = self._plans.popleft() if self._plans else (-1, None)
            self._shares.append(share)
        return share

    def batch_of(self, source: Pass) -> Any:
        share = self._share_of(source)
        if self.is_replaying and share.planned >= 0:
            return self._in_a_replay(source, share)
        ahead = self._ahead if self.count else int(share.given > 0)
        loaded = self._sources.take(source, ahead) if self.trains else None
        batch = source.take_plainly() if loaded is None else loaded.batch
        share.given, self._fetched = share.given + 1, self._fetched + 1
        share.draws = draws.capture(self._generators) if self._may_draw else None
        self._waiting += [loaded] if loaded else []
        return batch

    def _in_a_replay(self, source: Pass, share: _Share) -> Any:
        if share.given == share.planned:
            source.end()
            raise StopIteration
        share.given += 1
        if share.stored is not None and share.given == share.planned:
            batch, loaded = self._sources.seek(source, share.stored, self._ahead)
            share.draws = revive(share.stored["draws"])
            draws.restore(share.draws or {}, self._generators)
            share.planned, share.stored, self._waiting = -1, None, [loaded] if loaded else []
            return self._stand_ins.get(id(source.loader)) if batch is None else batch
        if id(source.loader) not in self._stand_ins:
            self._stand_ins[id(source.loader)] = source.any_batch()
        return pytree.map_leaves(lambda leaf: leaf, self._stand_ins[id(source.loader)])

    def state_dict(self) -> dict[str, Any]:
        for one in chains.inside(self.iterator):
            self._share_of(one) if isinstance(one, Pass) and one.is_current() else None
        self._hoards, shares = self._hoards or chains.hoards(self.iterator), []
        for share in self._shares:
            source = share.source()
            record = self._sources.record(source) if source is not None and source.is_current() else None
            shares.append([share.given, record and record | {"draws": share.draws}])
        return {
            "count": self.count,
            "ended": self.has_ended,
            "trains": self.trains,
            "jumps": self._jumps | dict(self._recent),
            "passes": shares,
            "thorough": self._hoards,
            "ahead": self._ahead,
            "check": [self._digest, None if self.has_ended else self._fingerprint()],
        }

    def replay(self, stored: Mapping[str, Any]) -> bool:
        """Takes as many items as it had given. Returns False if it has fewer now."""
        jumps, self.trains = revive(stored["jumps"]), stored["trains"]
        self._jumps, self._ahead, self._hoards = dict(sorted(jumps.items())), stored["ahead"], stored["thorough"]
        self.is_replaying = not self._hoards
        self._plans = deque(map(tuple, stored["passes"] if self.is_replaying else ()))
        for share in self._shares:  # the script has taken some items on its way here
            share.planned, share.stored = self._plans.popleft() if self._plans else (-1, None)
            share.planned = -1 if share.stored and share.given >= share.planned else share.planned
        try:
            while self.count < stored["count"]:
                if not self.count % 256 or self._hoards:
                    self._sources.beat()
                if self.count in jumps:
                    draws.restore(jumps[self.count], self._generators)
                self.item, self._waiting = self._pull(), self._waiting[-1:] if self._ahead else []
                self.count += 1
            if stored["ended"] and (not stored["passes"][-1][1] if stored["passes"] else self._may_draw):
                with suppress(StopIteration):  # what it does at its end must not be done again after the restore
                    self._extra = self._pull()
        except StopIteration:
            return False
        finally:
            self.is_replaying, self._stand_ins = False, {}
        self._digest = None if stored["check"][0] is None or self.item is NOTHING else digests.sampled(self.item)
        for source in chains.inside(self.iterator) if self._plans else ():
            if isinstance(source, Pass) and not source.has_ended:
                share = self._share_of(source)
                self._sources.seek(source, share.stored) if share.stored and not share.planned else None
        self._plans.clear()
        for share in self._shares:
            share.planned, share.stored = -1, None
        return True

    def matches(self, stored: Mapping[str, Any]) -> bool:
        """Tells whether the replay has left it as it was, as far as that can be seen."""
        item, held = stored["check"]
        for share, (_, record) in zip(self._shares, stored["passes"] if stored["thorough"] else (), strict=False):
            if record and (source := share.source()) is not None and not source.recorder.is_at(record["data"]):
                return False
        return item in (None, self._digest) and held in (None, self._fingerprint())
