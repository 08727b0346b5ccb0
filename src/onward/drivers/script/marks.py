"""`Marks`: noting what an outer loop's turn began with, where a checkpoint may be taken inside that turn."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from onward.drivers.script.levels import Level
from onward.drivers.script.sites import Site
from onward.drivers.script.state import Mark
from onward.rundir import journal
from onward.session.session import Session
from onward.state.graph.census import Change, Moment
from onward.state.graph.graph import NEAR, SOURCE
from onward.state.graph.kinds import Kind
from onward.state.graph.reader import is_users_function
from onward.state.serialization import revive

_OF_A_HEADER = replace(SOURCE, closed=(DataLoader,))
"""A loader's own recorder notes the rest."""
_SHARE_OF_TIME, _AT_FIRST, _SHORT_TURN = 0.001, 0.05, 2.0
_LONGEST_UNMARKED = 60.0


def name_of(depth: int, which: str) -> str:
    return f"loop {depth} {which}"


class Marks:
    """Takes them, unless the turns are so short that a checkpoint can as well wait for the next.

    If such a turn proves long, only going back to the last checkpoint gives it a mark.
    """

    def __init__(self, session: Session[Any]) -> None:
        self._tracked, self._graph = session.tracked, session.tracked.graph
        self._by_the_clock = session.ranks.comm.world == 1 and session.settings.save_policy.steps is None
        self._began, self._spent = time.monotonic(), 0.0
        self._last_turns: dict[Site, tuple[int, float]] = {}
        """How many steps the inner loops of each loop's last turn made, and how long that took."""
        self._session, self._comm = session, session.ranks.comm
        self._uneven = self._on_record() if session.resumed else set()
        """The loops that have had a long turn after a short one. Each of their turns gets a mark."""

    def _on_record(self) -> set[str]:
        events = journal.events_backward(self._session.records.folder) if self._comm.is_main else ()
        return self._comm.broadcast({one["uneven_loop"] for one in events if type(one.get("uneven_loop")) is str})

    def note_turn(self, level: Level, inner_steps: int) -> None:
        self._last_turns[level.site] = inner_steps, time.monotonic() - level.began

    def of_turn(self, level: Level, last_seconds: float) -> Mark | None:
        steps, seconds = self._last_turns.get(level.site, (2, last_seconds))
        is_dear = self._spent > _AT_FIRST + _SHARE_OF_TIME * (time.monotonic() - self._began)
        is_short = steps < 2 or (self._by_the_clock and is_dear and seconds < _SHORT_TURN)
        level.seems_short = level.is_savable and is_short and level.site.key not in self._uneven
        return self._take({}) if level.is_savable and not level.seems_short else None

    def must_go_back(self, outer: list[Level]) -> bool:
        """Tells whether the script must start again, since one of these loops is in a long turn with no mark.

        All ranks ask after each step.
        """
        step, began_by = self._session.position.step, time.monotonic() - _LONGEST_UNMARKED
        for level in outer:
            if level.seems_short and step - level.first_step > 2 and self._comm.any(level.began < began_by):
                level.seems_short = False
                return self._note_uneven(level.site, step)
        return False

    def _note_uneven(self, site: Site, step: int) -> bool:
        checkpoints, records = self._session.checkpoints, self._session.records
        self._uneven.add(site.key)
        checkpoints.wait()
        is_saved = checkpoints.all_written and checkpoints.safe_step is not None
        can_go_back = not self._comm.any(not is_saved or bool(self._graph.unstorable))
        then = f"The run goes back to step {checkpoints.safe_step or 0:,}" if can_go_back else "The next one will be"
        message = (
            f"Step {step:,}: this turn of the loop at {site} is far longer than the last, and was not prepared for "
            f"checkpoints. {then}."
        )
        records.journal.record("notice", message, step=step, uneven_loop=site.key)
        return can_go_back and site.key in self._on_record()

    def of_header(self, level: Level) -> Mark:
        return self._take(self._sources(level))

    def _sources(self, level: Level) -> dict[str, Any]:
        named, reader = level.named_by_header().items(), self._graph.reader
        kinds = (Kind.OBJECT, Kind.ARRAY, Kind.GENERATOR)
        return {
            name: one
            for name, one in named
            if is_users_function(one) or (reader.kind(type(one)) in kinds and not isinstance(one, DataLoader))
        }

    def _take(self, sources: Mapping[str, Any]) -> Mark:
        began, moments = time.monotonic(), [Moment(self._graph.survey(NEAR))]
        moments += [Moment(self._graph.survey(_OF_A_HEADER, sources))] if sources else []
        mark = Mark(self._tracked.mark(), moments)
        self._spent += time.monotonic() - began
        return mark

    def restored(self, facts: Any, name: str, moments: Mapping[str, list[Change]], level: Level | None = None) -> Mark:
        """Returns a stored mark as one that can be stored again. For a header's, `level` is its loop."""
        fresh = self._take({} if level is None else self._sources(level)).moments
        earlier = [one for key, own in moments.items() if key.startswith(name) for one in own]
        return Mark(revive(facts), [Moment(one.census, earlier) for one in fresh])
