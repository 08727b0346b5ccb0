"""Naming what a checkpoint cannot hold, in the first attempt."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from onward.rundir.journal import Journal
from onward.session.run_state import LoopPosition
from onward.state.graph import arrays
from onward.state.graph.code import describe
from onward.state.graph.graph import Graph
from onward.utils import units

_HEAVY = 1 << 28
_TWO_FUNCTIONS = "track two functions that get and set its state, or keep that state in plain values"


class Warnings:
    """Says each thing once in an attempt.

    Args:
        graph: What has found them.
        journal: Where to say so.
        comes_back: Tells whether the script makes what is in a place again at a resume.
    """

    def __init__(self, graph: Graph, journal: Journal, comes_back: Callable[[str], bool]) -> None:
        self._graph, self._journal, self._comes_back = graph, journal, comes_back
        self._position, self._restored_at = LoopPosition(), 0
        self._first_seen: dict[str, tuple[Any, LoopPosition | None]] = {}
        self._unsaid: dict[str, Any] = {}
        self._loop: int | None = None
        graph.on_gradient = self._on_gradient

    def name_unwatched(self) -> None:
        found = [f"`{place}` ({_kind_of(value)})" for place, value in self._graph.unwatched()]
        if found:
            message = (
                f"Onward cannot see changes inside {units.some(found, 3)}. If training changes that, {_TWO_FUNCTIONS}. "
                "If not, onward.ignore(…) ends this notice."
            )
            self._journal.once("unwatched", "notice", message, unwatched=found[:20])

    def note_capture(self, position: LoopPosition) -> None:
        """What the code on the way to this place has made is no loss, since that code runs again."""
        known, self._first_seen, self._unsaid = self._first_seen, {}, {}
        begins, self._loop, self._position = position.loop != self._loop, position.loop, position
        for found, value, remade in self._graph.unstorable:
            held, since = known.get(place := str(found), (None, None))
            since = since if held is value else None if begins else position
            self._first_seen[place] = value, since
            by_this_head = position.kind == "epochs" and position.part is not None and since is not None
            again = since is None or (by_this_head and since.epoch == position.epoch) or self._comes_back(place)
            if not (remade and again):
                self._unsaid[place] = value

    def name_unstorable(self) -> None:
        for place, value in list(self._unsaid.items())[:10]:
            cure = f"Make it before training begins and change it in place, or {_TWO_FUNCTIONS}"
            if isinstance(value, Iterator):
                cure = "Keep an index in its place, or take those batches from the source that the run iterates"
            message = (
                f"Training has made or changed `{place}` ({describe(value)}), which no checkpoint can store, so a "
                f"resume will not be exact. {cure}. If it does not matter, give it to onward.ignore(…)."
            )
            self._journal.once(place, "warning", message, step=self._position.step, untracked=place)
        self._unsaid = {}
        for place in self._graph.uncounted:
            message = (
                f"No checkpoint can store how far {place} has got, so a resume from inside it will not be exact. "
                "Take the run's items with a plain `for`, and keep any count, sum or result in a variable."
            )
            self._journal.once(place, "warning", message, step=self._position.step, untracked=place)
        if (heaviest := self._graph.heaviest) and heaviest[1] >= _HEAVY:
            message = (
                f"Training has put {units.size(heaviest[1])} into `{heaviest[0]}`, which checkpoints store and a "
                "restart brings back. If a resume can do without that, give it to onward.ignore(…)."
            )
            self._journal.once("heavy", "notice", message, step=self._position.step)

    def note_restored(self, overridden: list[str], step: int) -> None:
        self._restored_at = step
        if overridden:
            message = f"An edit to a value that training has changed has no effect: {units.some(overridden, 3)}."
            self._journal.once(message, "notice", message, step=step)

    def _on_gradient(self, place: str) -> None:
        reason = f"a gradient flows into `{place}`, and the computation that made it before the resume is gone"
        self._journal.inexact(reason, self._restored_at, own=True)


def _kind_of(value: Any) -> str:
    return units.size(arrays.size_of(value)) if arrays.is_array(value) else describe(value)
