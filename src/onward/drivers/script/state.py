"""What a checkpoint holds of a script whose own loops are followed."""

from __future__ import annotations

import multiprocessing
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from torch import nn

from onward.checkpoint.loading import LoadedCheckpoint
from onward.drivers.framework import watched
from onward.drivers.script import torch_calls
from onward.drivers.script.discovery import Found
from onward.drivers.script.set_up import SetUp
from onward.drivers.script.sites import Site
from onward.errors import UsageError
from onward.outputs import watch
from onward.rundir import ledger
from onward.rundir.set_aside import shown
from onward.session.origin import Origin
from onward.session.resources import Resources
from onward.session.run_state import LoopPosition
from onward.session.training_state import TrainingState
from onward.state import edits
from onward.state.graph import arrays
from onward.state.graph.census import Change, Moment
from onward.state.graph.graph import undo
from onward.state.third_party import package_of
from onward.utils import units
from onward.utils.schema import Schema, stored_as

NAME = "script"
_LOADERS = 4
_OF_TABLES = ("pandas", "polars", "scipy", "sklearn", "builtins", "yaml", "pycocotools")


def _may_change(value: Any) -> bool:
    """Tells whether an object whose state is out of sight is more than a table or a model."""
    return not (arrays.is_array(value) or isinstance(value, nn.Module) or package_of(type(value)) in _OF_TABLES)


class Mark(NamedTuple):
    """What a loop's header or a turn's first lines saw, so that they can see it again on the way to a checkpoint."""

    facts: dict[str, Any]
    moments: list[Moment]


@dataclass(frozen=True)
class StoredLoop(Schema):
    """One of the loops that a checkpoint was taken in."""

    key: str = stored_as("key")
    entries: int = stored_as("entries")
    """How often the same loop had been entered before, in the turn of the loop round it."""
    turn: int = stored_as("turn")
    source: dict[str, Any] | None = stored_as("source")
    """The state of a `for`'s iterator."""
    header: dict[str, Any] | None = stored_as("header")
    top: dict[str, Any] | None = stored_as("top")
    numbers: tuple[int, int, int] | None = stored_as("numbers", None)
    """The start, stop and step of a `for` over a range."""


@dataclass(frozen=True)
class Place(Schema):
    """The key "script" under "run" in a checkpoint."""

    loops: list[dict[str, Any]] = stored_as("loops")
    left: tuple[int, bool] | None = stored_as("left")
    """Which `break` or `return` has ended the training, and whether its test can be asked again."""
    iterators: list[dict[str, Any]] = stored_as("iterators")
    sources: dict[str, Any] = stored_as("sources")
    has_updates: bool = stored_as("has_updates")
    """Whether an optimizer has been seen to make the steps."""

    @classmethod
    def of(cls, stored: LoadedCheckpoint) -> Place:
        return cls.from_dict(stored.state["run"][NAME])


class Loops(Protocol):
    """The driver's part in a checkpoint."""

    def moments(self) -> dict[str, Moment]:
        """Is called as a capture begins."""

    def place(self) -> tuple[Place, list[str]]:
        """Is called as it ends. Returns also what it cannot hold."""

    def take_moments(self, moments: Mapping[str, list[Change]]) -> None:
        """Is called at the checkpoint's place."""


class LoopsState(TrainingState):
    """The `TrainingState` of a hand-written loop.

    Args:
        found: What its variables lead to.
        site: The outermost loop.
    """

    loops: Loops

    def __init__(self, resources: Resources, found: Found, site: Site) -> None:
        self._found: Found | None = found
        self._set_up, self._site = SetUp(resources.tracked.graph), site
        self._records, self._restarted = resources.records, bool(resources.process.hints.restarted)
        self._mentioned, loaders = site.mentions(), found.loaders[:_LOADERS]
        self._others = {f"the layers of {one.name}": watched.shape_of(one.target) for one in resources.tracked.modules}
        self._others |= {f"the batch size of loader {n}": one.batch_size for n, one in enumerate(loaders, 1)}  # type: ignore[misc]
        super().__init__(resources, Origin.of(resources.tracked, self._typed(), [one.dataset for one in loaders]))
        self.unseen = ""
        """Why no resume can be exact, if the script holds a simulator or the like."""
        self.has_resumed_by_itself = False
        """Whether the script has loaded a checkpoint of its own from this run."""
        self.is_nested = False
        """Whether the checkpoint that is being taken is in an inner loop, so that an outer one's head runs again."""
        self._verification, self._earlier = resources.verification, dict[str, Moment]()

    def _typed(self) -> dict[str, Any]:
        return self._set_up.settings(self._mentioned) | self._others

    def start(self) -> dict[str, Any]:
        self.begin()
        return super().start()

    def begin(self) -> None:
        self._graph.begin()
        self.restructuring.note_outside_loops()
        assert self._found is not None
        unwatched = self._graph.unwatched()
        children = [*multiprocessing.active_children(), *threading.enumerate()]
        places = [place for place, one in unwatched if _may_change(one)]
        places += [str(self._graph.place_of(one)) for one in children if self._graph.is_set_up(one)]
        if places:
            self.unseen = (
                f"Onward cannot store what is inside {units.some([f'`{one}`' for one in places], 3)}. If training "
                "does not change that, give it to onward.ignore(…) before the loop. If it does, use onward.Run, and "
                "track two functions that get and set its state"
            )
        elif unwatched:
            self._warnings.name_unwatched()
        self._graph.note_numbers()
        self._graph.note_arrays(self._found.census)
        self._set_up.release()
        self._found = None

    def upgraded(self, stored: LoadedCheckpoint) -> LoadedCheckpoint:
        if NAME not in stored.state.get("run", ()):
            raise UsageError(f"{self._path} was not written by a hand-written loop. Choose another folder.")
        return stored

    def check(self, stored: LoadedCheckpoint) -> bool:
        for name in self._tracked.handlers.keys() - stored.state["tracked"].keys():
            if self._tracked.handlers[name].kind != "optimizer":  # an edit has only brought it into reach
                self._tracked.drop(name)
        return super().check(stored)

    def _compare_set_up(self, stored: LoadedCheckpoint, *, is_loaded: bool) -> None:
        own = watch.current().reads.own_checkpoints(ledger.read(self._records.folder.ledger))
        self.has_resumed_by_itself = is_loaded or bool(own)  # another program may have copied the file
        if self.has_resumed_by_itself and (self._put_back(stored) or self._restarted or self._tracked.came_trained):
            self._pass_over_own_resume(stored, shown(own[0]) if own else "checkpoint")
        first, now = Origin.from_dict(stored.state["origin"]).settings, self._typed()
        self.checks.origin = replace(self.checks.origin, settings=now)
        shared = [{key: one[key] for key in now if key in first} for one in (first, now)]
        if changes := edits.config_changes(*shared):
            step = stored.checkpoint.step
            message = f"The script now begins otherwise: {units.some(changes)}."
            if self.has_resumed_by_itself:
                message += " If that comes of its own resume, the run will not match an unbroken one."
            self._records.journal.record("changed", message, what="config", step=step)
            self._verification.may_differ = True

    def _put_back(self, stored: LoadedCheckpoint) -> bool:
        """Takes a script that has resumed by itself back to how it first began. Returns whether a number differed."""
        loaded, starts = torch_calls.loaded_numbers, self._site.range_starts()

        def was_loaded(key: str, value: Any) -> bool:
            is_near = type(value) in (int, float) and not loaded.isdisjoint((value, value - (type(value) is int)))
            return self._restarted or key in starts or is_near or type(value) not in (int, float, bool)

        return self._set_up.put_back(stored.state["run"]["set_up"], was_loaded)

    def return_to(self, stored: LoadedCheckpoint, name: str, facts: Mapping[str, Any]) -> None:
        """Shows the script one of the stored marks."""
        moments = self.approach(stored)
        undo(self._graph.reader, [one for key, own in moments.items() if key.startswith(name) for one in own])
        self._tracked.return_to(facts)

    def _moments(self, position: LoopPosition) -> dict[str, Moment]:
        return self._earlier

    def _take_moments(self, stored: LoadedCheckpoint, moments: Mapping[str, list[Change]]) -> None:
        self.loops.take_moments(moments)

    def capture(self, position: LoopPosition, *, resumable: bool = True) -> dict[str, Any]:
        self._earlier = self.loops.moments()
        state = super().capture(replace(position, kind="epochs" if self.is_nested else "turns"), resumable=resumable)
        (place, lost), self._earlier = self.loops.place(), {}
        state["run"] |= {NAME: place.to_dict(), "set_up": self._set_up.values}
        return state | {"lost": lost}
