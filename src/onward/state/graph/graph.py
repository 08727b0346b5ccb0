"""`Graph`: what a script holds besides its state dicts. A checkpoint stores whatever has changed since set-up."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from onward.state.edits import is_typed
from onward.state.graph import arrays, kinds, older
from onward.state.graph.census import Census, Change, Moment, Reach
from onward.state.graph.counters import Counters
from onward.state.graph.decoding import Decoder
from onward.state.graph.encoding import LARGEST_IN_A_MOMENT, Encoder, Unstorable, is_heavy, place_in
from onward.state.graph.places import Place
from onward.state.graph.reader import ABSENT, ENTRIES, FIELDS, ITEMS, VALUES, Reader, differing
from onward.state.graph.scopes import Frames, Locals, Scope
from onward.state.graph.torch_settings import TorchSettings
from onward.utils.digests import of as digests_of
from onward.utils.memory import collector_paused

WHOLE = Reach()
NEAR = Reach(objects=256, widest=16, longest=1000, largest=1 << 16, follows_code=False)
"""For what an epoch's head sees. It costs the same however much the script holds."""
SOURCE = Reach(objects=10_000, widest=64, largest=LARGEST_IN_A_MOMENT, read=1 << 26, only_named=True)
"""For how a pass found its data."""
COLLATOR = replace(SOURCE, objects=50_000, widest=None)
"""For what a load changes."""
AUDIT = Reach(objects=200_000, widest=20_000, closed=kinds.SOURCES)
"""For what a forward pass changes."""
ATTRIBUTES = Reach(follows_code=False)
"""For the tracked objects alone."""
TENSORS = Reach(objects=200_000, widest=200, largest=-1, closed=kinds.SOURCES)
"""For which arrays there are, outside the data."""
_SET_UP = ""
_ARRAYS_COMPARED = 256


@dataclass
class Restored:
    """What a restore has found."""

    lost: list[str] = field(default_factory=list)
    """What is not as it was stored."""
    stale: list[str] = field(default_factory=list)
    """What has changed since the checkpoint, and only a new process would have as it was."""
    overridden: list[str] = field(default_factory=list)
    """Sentences on the numbers that the script now starts otherwise, and that training had changed."""
    other_data: list[str] = field(default_factory=list)
    """The arrays of the data that the script has set up with other values than the checkpoint's were."""
    moments: dict[str, list[Change]] = field(default_factory=dict)


def undo(reader: Reader, changes: Iterable[Change]) -> None:
    for change in changes:
        change.undo(reader)


@contextmanager
def visiting(reader: Reader, changes: list[Change]) -> Iterator[None]:
    """Takes the changes back for a block. What the block itself changes stays, since an iterator may depend on it."""
    changes = [one for one in changes if type(one.node) is not Scope]
    later = [one.as_now(reader) for one in changes]
    undo(reader, changes)
    entered = [one.as_now(reader) for one in changes]
    try:
        yield
    finally:
        for then, now in zip(entered, later, strict=True):
            if then.part in (FIELDS, ENTRIES):
                after = reader.read(then.node, then.part)
                wanted = now.before | {key: after.get(key, ABSENT) for key in differing(then.before, after)}
                reader.write(then.node, then.part, {key: one for key, one in wanted.items() if one is not ABSENT})
            elif then.holds(reader):
                now.undo(reader)


class Graph:
    """Takes a census when training begins, and turns what differs from it into data and back.

    Args:
        frames: The script's running functions, if their variables count.
        counters: What finds the iterators round its loops, if those are a `Run`'s.
    """

    def __init__(self, frames: Frames | None = None, counters: Counters | None = None) -> None:
        self.reader, self._reach, self._counters = Reader(frames), WHOLE, counters
        self.named: Callable[[], Mapping[str, Any]] = dict
        """Returns by name what handlers store, and tells the reader so."""
        self.held: Callable[[], Container[Any]] = set
        """Returns the memory that a state dict of unknown layout has."""
        self._scopes: list[Scope] = [self.reader.scopes.setdefault("torch", TorchSettings())]
        self._censuses: dict[str, Census] = {}
        self._restored: dict[tuple[int, str], tuple[Any, list[Any]]] = {}
        """What has come from a checkpoint stays stored, even where this attempt's set-up happens to equal it."""
        self._began: dict[tuple[int, str], tuple[Any, dict[str, Any]]] = {}
        self._data: dict[int, Change] = {}
        self._last_blocks: Collection[str] = ()
        self.lasting_blocks: list[torch.Tensor] = []
        """The last capture's blocks that the one before had too, which are worth a file that checkpoints share."""
        self.last_bytes = 0
        """Those of the last capture's other arrays."""
        self.heaviest: tuple[Place, int] | None = None
        """Where the most bytes of new arrays were, and how many."""
        self.unstorable: list[Unstorable] = []
        self.uncounted: list[str] = []
        """What takes a loop's items, and has a state of its own that the last capture could not hold."""
        self.on_gradient: Callable[[str], None] = lambda _: None

    @property
    def has_begun(self) -> bool:
        return _SET_UP in self._censuses

    def add_scope(self, name: str, read: Callable[[], Mapping[str, Any]], *, quiet: bool = False) -> None:
        scope = self.reader.scopes[name] = Scope(name, read)
        scope.is_quiet = quiet
        self._scopes = [*(one for one in self._scopes if one.name != name), scope]

    def variables(self) -> list[Scope]:
        """Returns the running functions' and their modules', the innermost first."""
        reader, frames = self.reader, self.reader.frames
        if frames is None:
            return []
        own = [scope for name in reversed(frames.running()) if (scope := reader.scope(name))]
        return list(dict.fromkeys([*own, *(reader.globals_of(one.f_globals) for one in frames.all())]))

    def survey(self, reach: Reach, roots: Mapping[str, Any] | None = None) -> Census:
        """Takes a census that checkpoints do not go by, of `roots` or else of everything."""
        self.named()
        scopes = [*self.variables(), *self._scopes] if reach is NEAR else [*self._scopes, *self.variables()]
        return Census(self.reader, reach, {one.name: one for one in scopes} if roots is None else roots)

    def begin(self, reach: Reach = WHOLE) -> None:
        """Takes the objects to be as the script has set them up. Variables count only if the reach follows code."""
        roots = None if reach.follows_code else {one.name: one for one in self._scopes}
        self._censuses, self._restored, self._reach = {_SET_UP: self.survey(reach, roots)}, {}, reach

    def forget(self) -> None:
        self._censuses, self._restored, self._began, self._data = {}, {}, {}, {}
        self.lasting_blocks, self.unstorable = [], []

    def adopt(self, sources: Mapping[str, Any], keeps: Callable[[str, Any], bool] = lambda *_: False) -> None:
        """Takes data that the script makes again at each resume to be set up too, and lets earlier such data go."""
        self.named()
        self._censuses = {
            name: one for name, one in self._censuses.items() if name == _SET_UP or keeps(name, one.roots[name])
        }
        for name, source in sources.items():
            if source is not None and not self.is_set_up(source):
                self._censuses[name] = Census(self.reader, WHOLE, {name: source}, list(self._censuses.values()))
        self._restored = {
            key: one for key, one in self._restored.items() if isinstance(one[0], Scope) or self.is_set_up(one[0])
        }

    def is_set_up(self, value: Any) -> bool:
        return any(id(value) in one.found for one in self._censuses.values())

    def place_of(self, node: Any, census: Census | None = None) -> Place:
        return place_in([census] if census else self._censuses.values(), node)

    def is_quiet(self, place: Place) -> bool:
        return getattr(self.reader.scopes.get(place.root), "is_quiet", False)

    def unwatched(self) -> list[tuple[str, Any]]:
        """Returns the places whose changes cannot be seen, each with what is there."""
        found = ((self.place_of(one), one) for census in self._censuses.values() for one in census.unwatched[:100])
        return [(str(place), one) for place, one in found if not self.is_quiet(place)]

    def changes(self) -> list[Change]:
        self.named()
        return [change for census in self._censuses.values() for change in census.changes()]

    def lightened(self, moment: Moment, reach: Reach) -> Moment:
        """Returns one that keeps no dataset or large array alive which the script has replaced since."""
        changes, reader = moment.changes(), self.reader
        heavy = [
            (one, key)
            for one in changes
            if one.part == FIELDS
            for key in one.names(reader)
            if is_heavy(one.before.get(key))
        ]
        for change, key in heavy:
            change.before = change.before | {key: reader.read(change.node, FIELDS).get(key)}
        return Moment(self.survey(reach), changes) if heavy else moment

    def note_numbers(self) -> None:
        """Notes the numbers with which a loop begins, to tell at a resume whether the script was edited."""
        self._began = {}
        for node in self.survey(NEAR).nodes():
            for part in self.reader.parts(node).keys() & {FIELDS, ENTRIES}:
                table = self.reader.read(node, part).items()
                typed = {key: one for key, one in table if type(key) is str and is_typed(one)}
                self._began |= {(id(node), part): (node, typed)} if typed else {}

    def note_data(self, opening: Census) -> None:
        """Notes the arrays that a source holds, so that a resume can tell whether they hold the same."""
        lasting = {
            one for one in self.reader.iterated if any(one in census.found for census in self._censuses.values())
        }
        self.reader.iterated = lasting | {id(one) for one in opening.nodes(lambda one: hasattr(type(one), "__iter__"))}
        self.note_arrays(opening)

    def note_arrays(self, opening: Census) -> None:
        for census in self._censuses.values():
            held = [one for identity in opening.found if (one := census.values.get(identity))]
            for one in [one for one in held if isinstance(one.before, arrays.Reading)][
                : _ARRAYS_COMPARED - len(self._data)
            ]:
                self._data[id(one.node)] = one
        for one in opening.nodes(lambda one: type(one) is list):
            is_new = id(one) not in self._data and len(self._data) < _ARRAYS_COMPARED and self.is_set_up(one)
            if is_new and len(one) > 16 and {int, float}.issuperset(map(type, one)):
                self._data[id(one)] = Change(one, ITEMS, _of_numbers(one))

    def note_made_since(self, earlier: Census, weights: list[torch.Tensor]) -> None:
        """A resume makes these arrays from other weights. It can put copies of those back, and compares the rest."""
        values = self._censuses[_SET_UP].values
        new = [id(one) for one in self.survey(TENSORS).unwatched if id(one) not in earlier.found]
        made = [values[key] for key in new if key in values and isinstance(values[key].before, arrays.Reading)]
        layouts = {one.before.layout for one in made}
        alike = (
            one for one in weights if (part := arrays.own_part(one)) is not None and (part.dtype, part.shape) in layouts
        )
        copied = {arrays.read(one)[:2] for one in alike}
        for one in made:
            if one.before[:2] in copied:
                self._restored[id(one.node), VALUES] = one.node, list(range(len(one.before.digests)))
            elif len(self._data) < _ARRAYS_COMPARED // 2:
                self._data[id(one.node)] = one

    def data_digests(self) -> list[tuple[str, ...]]:
        return [one.before.digests for one in self._data.values()]

    @collector_paused()
    def capture(self, moments: Mapping[str, Moment] | None = None, *, copied: bool = False) -> dict[str, Any]:
        """Returns what has changed, and the way back to each moment. It refers to live memory unless `copied`."""
        named, reader = self.named(), self.reader
        encoder = Encoder(reader, self._censuses, named, self.held(), copied)
        changes = {(id(one.node), one.part): one for census in self._censuses.values() for one in census.changes()}
        changes = {key: one for key, one in changes.items() if type(one.node) is not Scope}
        later = [one for one in named.values() if not (reader.is_apart(one) or arrays.is_array(one))]
        for node in [*(one for one in self.variables() if isinstance(one, Locals)), *later]:
            if not self.is_set_up(node):  # a function that was called, or a layer or hook that was added, since
                changes[id(node), FIELDS] = Change(node, FIELDS, {})
        for key, (node, _) in self._restored.items():
            first = next((one.values[key[0]] for one in self._censuses.values() if key[0] in one.values), None)
            if key not in changes and not reader.is_apart(node) and (first or key[1] != VALUES):
                changes[key] = first if first and key[1] == VALUES else Change(node, key[1], reader.read(node, key[1]))
        records = {key: encoder.change(one, self._restored.get(key, (None, ()))[1]) for key, one in changes.items()}
        nowhere = Place(None, "", "")
        began = [
            [
                encoder.value(node, nowhere),
                key[1],
                {name: typed[name] for name in record[2][0] if type(name) is str and name in typed},
            ]
            for key, (node, typed) in self._began.items()
            if (record := records.get(key))
        ]
        self._data = {key: one for key, one in self._data.items() if self.is_set_up(one.node)}
        unchanged = (
            one for key, one in self._data.items() if (key, one.part) not in changes and not reader.is_apart(one.node)
        )
        contents = [[encoder.value(one.node, nowhere), list(one.before.digests)] for one in unchanged]
        encoder.finish()
        encoder.for_a_moment, earlier = True, {}
        for name, moment in (moments or {}).items():
            back = [
                encoder.earlier(one, changes.get((id(one.node), one.part)))
                for one in moment.changes()
                if encoder.knows(one.node) and type(one.node) is not Scope
            ]
            earlier[name] = list(filter(None, back))
            encoder.finish()
        encoder.fill_arrays()
        counts = self._counters.read() if self._counters else {}
        self.unstorable = [one for one in encoder.unstorable if not self.is_quiet(one.place)]
        self.uncounted = [name for name, count in counts.items() if count is None]
        self.lasting_blocks = [
            one for key, one in encoder.blocks.items() if key in self._last_blocks and len(one) == arrays.BLOCK
        ]
        self._last_blocks = set(encoder.blocks)
        self.heaviest = max(encoder.made.values(), key=lambda one: one[1], default=None)
        self.last_bytes = (
            len(encoder.small) + sum(map(len, encoder.blocks.values())) - sum(map(len, self.lasting_blocks))
        )
        return {
            "nodes": encoder.nodes,
            "changes": list(filter(None, records.values())),
            "moments": earlier,
            "began": began,
            "contents": contents,
            "counters": counts,
            "small": arrays.from_bytes(encoder.small),  # type: ignore[arg-type]
            "blocks": encoder.blocks,
        }

    def _changed(self) -> dict[tuple[int, str], Change]:
        return {(id(one.node), one.part): one for one in self.changes()}

    @collector_paused()
    def restore(self, stored: Mapping[str, Any], *, arriving: bool = True) -> Restored:
        """Leaves the objects as they were set up, but for the stored changes, and then reads the arrays again.

        Unless it is `arriving`, the script has yet to call or make some of what the changes belong to.
        """
        if "nodes" not in stored:
            return self._restore_older(stored)
        reader, changed, is_whole = self.reader, self._changed(), self._reach.follows_code
        decoder = Decoder(reader, self._censuses, self.named(), stored, changed, self.on_gradient)
        apply, found = decoder.prepare(lambda node: is_whole or self.is_set_up(node)), Restored()
        back = [one for key, one in changed.items() if key not in decoder.restored and type(one.node) is not Scope]
        undo(reader, back)
        apply()
        found.moments = {name: decoder.earlier(records) for name, records in stored["moments"].items() if is_whole}
        if not arriving:
            return found
        self._restored, self._last_blocks = decoder.restored, set(stored["blocks"])
        checks = [*decoder.expected, *((one, self.place_of(one.node)) for one in back if one.part == VALUES)]
        held = self.held()
        unlike = [(one, place) for one, place in checks if not one.holds(reader) and not _is_among(one.node, held)]
        unlike = [(one, place) for one, place in unlike if not self.is_quiet(place)]
        found.stale = [
            str(place) for one, place in unlike if (id(one.node), VALUES) in changed and arrays.is_array(one.node)
        ]
        lost = [*(one for one in decoder.lost if not self.is_quiet(one)), *(place for _, place in unlike)]
        found.lost = [f"`{place}`" for place in lost]
        found.lost += self._counters.write(stored["counters"]) if self._counters else []
        found.overridden = list(self._overridden(decoder, stored["began"]))
        firsts = {key: one.before for census in self._censuses.values() for key, one in census.values.items()}
        for target, digests in stored["contents"]:
            first = _of_numbers(node) if type(node := decoder.get(target)) is list else firsts.get(id(node))
            if isinstance(first, arrays.Reading) and list(first.digests) != digests:
                found.other_data.append(str(decoder.place_of(target)))
        return found

    def _overridden(self, decoder: Decoder, began: list[Any]) -> Iterator[str]:
        for target, part, numbers in began:
            node = decoder.get(target)
            for key, now in self._began.get((id(node), part), (None, {}))[1].items():
                if numbers.get(key, now) != now and type(held := self.reader.read(node, part).get(key)) in (int, float):
                    place = Place(decoder.place_of(target), part, key)
                    yield f"`{place}` now begins as {now} (it was {numbers[key]}), and goes on from {held}"

    def _restore_older(self, stored: Mapping[str, Any]) -> Restored:
        """Takes what an earlier format has stored, which may be nothing."""

        def put_back(attributes: Mapping[str, Any]) -> list[str]:
            undo(self.reader, [one for one in self.changes() if type(one.node) is not Scope])
            return older.apply(attributes, self._lookup, self.named(), self.reader)

        attributes, then = stored.get("older", {}), {}
        for name, earlier in stored.get("earlier", {}).items():
            put_back(attributes | earlier)
            then[name] = {key: one.as_now(self.reader) for key, one in self._changed().items()}
        lost, changed = put_back(attributes), self._changed() if then else {}
        return Restored(lost, moments={name: list((changed | own).values()) for name, own in then.items()})

    def _lookup(self, name: str) -> Any:
        """Finds a root by the name that an earlier format gave it."""
        if not self._reach.follows_code:
            return next((table[name] for one in self._scopes if name in (table := one.read())), None)
        roots = {key.rpartition(":")[2]: one for census in self._censuses.values() for key, one in census.roots.items()}
        tables = [*(one.read() for one in [*self._scopes, *self.variables()]), roots]
        found = next((table[name] for table in tables if name in table), None)
        return self.reader.scope(f"module {name}") if found is None else found


def _is_among(node: Any, held: Container[Any]) -> bool:
    return arrays.is_array(node) and (memory := arrays.memory_of(node)) is not None and memory.key in held


def _of_numbers(items: list[Any]) -> arrays.Reading:
    return arrays.Reading(arrays.Layout(None, ()), (digests_of(repr(items)),))
