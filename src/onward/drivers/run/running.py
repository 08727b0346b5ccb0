"""`RunningLoops`: the one outer and the one inner loop of a `Run` that the script is taking items from."""

from __future__ import annotations

import weakref
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from onward.errors import UsageError
from onward.state.graph.consumers import Offsets, unstorable_consumer
from onward.state.graph.counters import Counters
from onward.state.graph.scopes import Frames

T = TypeVar("T")


@dataclass
class _Running:
    loop: weakref.ref[Any]
    made_at: Offsets
    has_given: bool = False
    consumer: str = ""
    """What took the present epoch, if that cannot be stored."""


class RunningLoops:
    """Closes a loop that the script has left, and knows what of the script's own iterating a checkpoint must hold."""

    def __init__(self, frames: Frames) -> None:
        self._frames = frames
        self._running: dict[str, _Running] = {}
        self.counters = Counters(frames, self._consumers)

    def run(self, level: str, loop: Generator[T, None, None], made_at: Offsets, *, epochs: bool = False) -> Iterator[T]:
        """Runs a loop after closing the one before, which a script that keeps it in a variable may have left open."""
        self.close(level)
        self.counters.note_loop()
        own = self._running[level] = _Running(weakref.ref(loop), made_at)
        try:
            for item in loop:
                own.has_given = True
                if epochs:  # a checkpoint inside the epoch can no longer see who asked for it
                    own.consumer = unstorable_consumer(self._frames, made_at)
                yield item
                if self._running.get(level) is not own:
                    raise UsageError(
                        "run.epochs, run.batches and run.steps cannot be nested, except run.batches in run.epochs. "
                        "Iterate over a validation loader directly."
                    )
        finally:
            if self._running.get(level) is own:
                del self._running[level]
            loop.close()

    def close(self, level: str) -> None:
        for name in ("inner", "outer") if level == "outer" else (level,):
            if (running := self._running.pop(name, None)) and (loop := running.loop()):
                loop.close()

    def _consumers(self) -> Iterator[str]:
        for one in self._running.values():
            is_asked = one.has_given and getattr(one.loop(), "gi_running", False)
            if name := unstorable_consumer(self._frames, one.made_at) if is_asked else one.consumer:
                yield name
