"""What a checkpoint holds of a script that has its own loop."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from onward.checkpoint.loading import LoadedCheckpoint
from onward.drivers.run import loop_settings
from onward.errors import UsageError
from onward.session.origin import Origin
from onward.session.resources import Resources
from onward.session.run_state import LoopPosition, PendingRestore, Position
from onward.session.training_state import TrainingState
from onward.state import rng
from onward.state.graph.census import Census, Change, Moment
from onward.state.graph.graph import ATTRIBUTES, NEAR, TENSORS, undo
from onward.state.graph.kinds import SOURCES
from onward.state.graph.leftovers import Leftovers
from onward.state.serialization import revive
from onward.utils.schema import Schema, stored_as

_LEAD_IN, _OPENING = "lead-in", "opening"


@dataclass(frozen=True)
class LoopState(Schema):
    """The keys under "run" in a checkpoint that belong to the script's loops."""

    marks: list[Any] = stored_as("marks")
    """The small state that the epoch's head saw, and then the code after each of its `run.batches`."""
    lead_in: Any = stored_as("lead_in")
    """What the code before this loop saw, if another loop came first."""
    entry_random: dict[str, Any] = stored_as("entry_random")
    loader_memory: dict[str, Any] = stored_as("memory")
    opening: dict[str, Any] = stored_as("opening")
    """The states of the tracked samplers and streams as the pass began."""
    began: Mapping[str, Any] | None = stored_as("began", None)
    """The `loop_settings` with which this loop began."""

    @classmethod
    def of(cls, stored: LoadedCheckpoint) -> LoopState:
        return cls.from_dict(stored.state["run"])


class Mark(NamedTuple):
    """What some code between two iterators saw, so that it can see that again after a resume."""

    facts: dict[str, Any]
    moment: Moment


class ScriptState(TrainingState):
    """The `TrainingState` of a `Run`, with the marks that let code between its loops run again."""

    def __init__(self, resources: Resources) -> None:
        super().__init__(resources, Origin.of(resources.tracked, {}, []))
        resources.process.signals.in_own_loop = True
        self.marks: list[Mark] = []
        self.lead_in: Mark | None = None
        self._entry_random = rng.capture()
        self._loaded: Leftovers | None = None
        self._at_entry: Census | None = self._graph.survey(TENSORS)
        self._from_a_loop: set[int] = set()
        """The sources that the script had as it left its last loop. A resume does not make those again."""
        self._began: Mapping[str, Any] = {}
        self._seen: Mapping[str, Any] = {}
        """The `loop_settings` that were loaded for the code before the first loop."""

    def upgraded(self, stored: LoadedCheckpoint) -> LoadedCheckpoint:
        if "marks" not in stored.state.get("run", ()):
            raise UsageError(f"{self._path} was not written by an onward.Run. Choose another folder.")
        return stored

    def _before_loading(self) -> None:
        self._graph.begin(ATTRIBUTES)  # the script is set up only when its first loop begins

    def load(self, stored: LoadedCheckpoint) -> None:
        super().load(stored)
        self.approach(stored)
        self._loaded = Leftovers(self._graph.reader, self._graph.changes())
        self._graph.forget()
        loop = LoopState.of(stored)
        self._entry_random = revive(loop.entry_random)  # a view would keep the checkpoint's file mapped
        self.loaders.memory = revive(loop.loader_memory)
        rng.restore(self._entry_random)
        self._seen = loop_settings.of(self._tracked)

    def _sources(self) -> dict[str, Any]:
        variables = (item for scope in self._graph.variables() for item in scope.read().items())
        return {name: one for name, one in variables if issubclass(type(one), SOURCES)}

    def begin_loop(self, number: int, source: Any) -> None:
        """Takes the script to be set up, or at a later loop the data that it has made for that."""
        sources = {"the loop's source": self.loaders.source.root_of(source)}
        if self._at_entry is not None:
            if self._loaded is not None:
                self._loaded.undo(self._graph.reader)
            self.begin()
            self._graph.note_made_since(self._at_entry, [one for _, one, _ in self._tracked.weights()])
            self._loaded = self._at_entry = None
        sources |= self._sources()
        new = {f"source {number}:{name}": one for name, one in sources.items() if id(one) not in self._from_a_loop}
        in_use = set(map(id, sources.values()))
        self._graph.adopt(new, lambda _, root: id(root) in in_use or type(root) is tuple)
        self._graph.note_numbers()
        self._began, self._seen = loop_settings.of(self._tracked), {} if number else self._seen
        self.restructuring.note_outside_loops()

    def mark(self, position: Position, *, after_loop: bool = False) -> Mark:
        if after_loop:
            self._from_a_loop = set(map(id, self._sources().values()))
        return Mark(self._tracked.mark() | {"position": tuple(position)}, Moment(self._graph.survey(NEAR)))

    def lead_in_with(self, mark: Mark | None) -> None:
        self.lead_in, self.marks = mark and Mark(mark.facts, self._graph.lightened(mark.moment, NEAR)), []

    def return_to(self, stored: LoadedCheckpoint, number: int | None) -> Position:
        """Shows the script one of the stored epoch's marks, or else the lead-in. Returns where that was taken."""
        loop, name = LoopState.of(stored), _LEAD_IN if number is None else f"mark {number}"
        undo(self._graph.reader, self.approach(stored).get(name, ()))
        self._tracked.return_to(facts := loop.lead_in if number is None else loop.marks[number])
        if number is None:
            self._from_a_loop = set(map(id, self._sources().values()))
        return Position(*facts["position"])

    def find_opening(self, stored: LoadedCheckpoint) -> None:
        """Lets a cursor be made for the source as the stored pass found it."""
        self._take_opening(stored, self.approach(stored))

    def _take_opening(self, stored: LoadedCheckpoint, moments: Mapping[str, list[Change]]) -> None:
        self.loaders.source.restore(moments.get(_OPENING, []), LoopState.of(stored).opening)

    def restore(self, pending: PendingRestore) -> bool:
        changed, loop = super().restore(pending), LoopState.of(pending.stored)
        self.loaders.restore(revive(loop.loader_memory))
        now, self._began = self._began, revive(loop.began or self._began)
        found = loop_settings.overridden(self._began, now, loop_settings.of(self._tracked), self._seen)
        self._warnings.note_restored(list(found), pending.stored.checkpoint.step)
        return changed

    def _take_moments(self, stored: LoadedCheckpoint, moments: Mapping[str, list[Change]]) -> None:
        loop, census = LoopState.of(stored), self._graph.survey(NEAR)
        self.marks = [
            Mark(revive(facts), Moment(census, moments.get(f"mark {number}", ())))
            for number, facts in enumerate(loop.marks)
        ]
        self.lead_in = loop.lead_in and Mark(revive(loop.lead_in), Moment(census, moments.get(_LEAD_IN, ())))
        if PendingRestore.of(stored).position.data is not None:
            self._take_opening(stored, moments)

    def _moments(self, position: LoopPosition) -> dict[str, Moment]:
        marks = self.marks if position.part is not None else []
        found = {f"mark {number}": one.moment for number, one in enumerate(marks)}
        if self.lead_in is not None:
            found[_LEAD_IN] = self.lead_in.moment
        if position.data is not None and self.loaders.source.opening is not None:
            found[_OPENING] = self.loaders.source.opening
        return found

    def capture(self, position: LoopPosition, *, resumable: bool = True) -> dict[str, Any]:
        state = super().capture(position, resumable=resumable)
        state["run"] |= LoopState(
            [one.facts for one in self.marks if position.part is not None], self.lead_in and self.lead_in.facts,
            self._entry_random, self.loaders.memory, self.loaders.source.states if position.data is not None else {},
            self._began,
        ).to_dict()  # fmt: skip
        return state

    def close(self) -> None:
        self.marks, self.lead_in, self._at_entry = [], None, None
        super().close()
