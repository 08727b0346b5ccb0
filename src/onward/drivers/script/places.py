"""`Places`: storing where a script is in its own loops, and leading it back there."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any

from onward.drivers.script import marks, own_resume
from onward.drivers.script.kept import KeptIterators
from onward.drivers.script.levels import Level
from onward.drivers.script.marks import Marks
from onward.drivers.script.replay import NOTHING, Followed
from onward.drivers.script.saves import Saves
from onward.drivers.script.sources import Sources
from onward.drivers.script.state import LoopsState, Mark, Place, StoredLoop
from onward.drivers.script.steps import Steps
from onward.errors import Halt
from onward.outputs import watch
from onward.rundir.set_aside import shown
from onward.session.session import Session
from onward.state.graph.census import Change, Moment
from onward.state.serialization import revive


class Places:
    """Turns the running loops into a `Place`, and a stored one into the turns that lead to it.

    Args:
        levels: The loops that are running, as the driver keeps them.
        loaders: Those that the script has set up.
        on_arrival: Is called with the place, once the checkpoint has been restored there.
    """

    def __init__(
        self, session: Session[LoopsState], levels: list[Level], loaders: list[Any], steps: Steps, saves: Saves,
        on_arrival: Callable[[Place], None],
    ) -> None:  # fmt: skip
        self._session, self._state, self._levels = session, session.state, levels
        self._steps, self._saves, self._on_arrival = steps, saves, on_arrival
        self.sources = Sources(session, loaders, self._approach)
        self.kept, self.marks = KeptIterators(session.tracked.graph, self.sources), Marks(session)
        self.way = Place.of(session.pending.stored) if session.pending else None
        """The place that the script has yet to reach."""
        self.left: tuple[int, bool] | None = None
        """The number of the `break` or `return` that has ended the training, and whether it has a test."""
        if self.way is not None:
            self.sources.known = revive(self.way.sources["known"])

    # The way back

    def _approach(self) -> Mapping[str, list[Change]]:
        assert self._session.pending is not None
        return self._state.approach(self._session.pending.stored)

    def _return_to(self, level: Level, which: str, facts: Mapping[str, Any]) -> None:
        assert self._session.pending is not None
        self._state.return_to(self._session.pending.stored, marks.name_of(level.depth, which), facts)

    def _replay_kept(self, level: Level) -> None:
        if self.way is not None and level.outer is None and not level.has_replayed:
            level.has_replayed = True
            self.kept.find_places(self.way.iterators, self._approach, set_up=True)

    def enter(self, level: Level) -> None:
        """Gives a loop what the pending checkpoint has of it, if the place is inside."""
        if self.way is not None and (level.outer is None or level.outer.stored is not None):
            stored = StoredLoop.from_dict(self.way.loops[level.depth])
            if level.outer is None or (stored.key, stored.entries) == (level.site.key, level.entries):
                level.stored, level.is_savable = stored, True

    def before_header(self, level: Level) -> None:
        if level.stored is not None and level.stored.header is not None:
            self._replay_kept(level)
            self._return_to(level, "header", level.stored.header)
        elif level.is_savable and self.way is None:
            level.header = self.marks.of_header(level)
        self.sources.are_savable = level.is_savable

    def has_left(self, level: Level, number: int) -> bool:
        if found := bool(self.way and level.outer is None and self.way.left and self.way.left[0] == number):
            self._replay_kept(level)
            self._approach()
        return found

    def stays_left(self, test: Any) -> bool:
        assert self.way is not None and self.way.left is not None
        if stays := not self.way.left[1] or bool(test):
            self.arrive(self._levels[0])
        return stays

    def seek(self, level: Level) -> Any:
        """Returns the item of a turn that leads on to the place, or else NOTHING for the loop to go on by itself."""
        way, stored, source = self.way, level.stored, level.source
        assert way is not None
        if stored is None:  # one turn of a loop that had ended gives the code after it the variables that it needs
            if level.turn:
                raise StopIteration
            return NOTHING
        if level.turn or (source is None) != (stored.source is None):
            raise self.lost_the_way(level)
        self._replay_kept(level)
        level.turn = stored.turn
        is_whole = source is None or stored.source is None or self._replay(level, source, stored.source)
        if is_whole and stored.top is not None:
            self._return_to(level, "top", stored.top)
            level.top_mark, level.first_step = Mark(stored.top, []), self._session.position.step
            return source and source.item
        self.arrive(level)
        return NOTHING

    def _replay(self, level: Level, source: Followed, stored: dict[str, Any]) -> bool:
        """Returns whether the loop still has as many items as it had given."""
        is_whole = source.replay(stored)
        if self._state.has_resumed_by_itself:
            own_resume.refuse_other_items(level, source, stored, is_whole=is_whole)
        if not is_whole:
            self._state.checks.note_lower_goal(source.count, stored["count"], "turns")
        return is_whole

    def arrive(self, level: Level) -> None:
        way, session, checks = self.way, self._session, self._state.checks
        assert way is not None
        self.kept.find_places(way.iterators, self._approach, set_up=False)
        self.sources.restore_workers(way.sources["workers"])
        session.arrive()
        unlike = []
        for one in self._levels:
            if one.source and one.stored and one.stored.source and one.source.item is not NOTHING:
                is_whole = one.source.count == one.stored.source["count"]
                unlike += [f"the loop at {one.site}"] * (is_whole and not one.source.matches(one.stored.source))
                one.source.item = NOTHING
            one.stored, one.first_step, one.began = None, session.position.step - (one is not level), time.monotonic()
        for name in [*unlike, *(f"the iterator {one}" for one in self.kept.arrive())]:
            checks.note_inexact(f"{name} did not give its earlier items again as it first did", own=True)
        self.way, self.sources.known = None, revive(way.sources["known"])
        self._on_arrival(way)

    def lost_the_way(self, level: Level) -> Halt:
        assert self.way is not None and self._session.pending is not None
        return Halt(
            f"{self._session.pending.stored.checkpoint} was taken inside turn {level.turn:,} of the loop at "
            f"{level.site}, and that turn no longer leads to the same inner loop ({self.way.loops[-1]['key']}). "
            "Nothing was changed. Undo that edit, go back with `onward rewind`, or choose another folder."
        )

    # What a checkpoint holds

    def _to_store(self) -> list[Level]:
        return self._levels if self.left is None else self._levels[:1]

    def moments(self) -> dict[str, Moment]:
        self._steps.flush()
        self._saves.retry(at_once=True)
        levels, found = self._to_store(), self.sources.moments()
        self.kept.begin_capture(one.source.iterator for one in self._levels if one.source)
        self._state.is_nested = len(levels) > 1
        for level in levels:
            for which, mark in (("header", level.header), ("top", level.top_mark if level is not levels[-1] else None)):
                name = marks.name_of(level.depth, which)
                found |= {f"{name} {number}": one for number, one in enumerate(mark.moments if mark else ())}
        return found

    def place(self) -> tuple[Place, list[str]]:
        loops = [
            StoredLoop(
                one.site.key, one.entries, one.turn, one.source.state_dict() if one.source else None,
                one.header and one.header.facts,
                one.top_mark.facts if one.top_mark and one is not self._to_store()[-1] else None,
                None if one.numbers is None else (one.numbers.start, one.numbers.stop, one.numbers.step),
            ).to_dict()
            for one in self._to_store()
        ]  # fmt: skip
        place = Place(loops, self.left, self.kept.end_capture(), self.sources.state_dict(), self._steps.has_updates)
        return place, [f"the script's {shown(one)}, which a full disk held up," for one in watch.current().unwritten]

    def take_moments(self, moments: Mapping[str, list[Change]]) -> None:
        self.sources.take_moments(moments)
        for level in self._levels:
            assert level.stored is not None
            if level.stored.header is not None:
                level.header = self.marks.restored(
                    level.stored.header, marks.name_of(level.depth, "header"), moments, level
                )
            if level.stored.top is not None:
                level.top_mark = self.marks.restored(level.stored.top, marks.name_of(level.depth, "top"), moments)
