"""A live bar on a terminal, and a few plain lines in a log."""

from __future__ import annotations

import html
import logging
import math
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from onward.channel.heartbeat import CHANNEL
from onward.session.session import Session
from onward.utils import units
from onward.utils.log import say

_REDRAW = 0.3
_WARM_UP_STEPS = 3
"""An attempt's first steps may compile or start workers, so they count in no estimate."""
_FIRST_LINE, _LONGEST_SILENCE = 10.0, 600.0


@dataclass(frozen=True)
class ProgressInfo:
    """What the progress display shows."""

    place: str
    step: int
    done: float | None
    numbers: Mapping[str, float | str]
    saved: str

    @classmethod
    def of(cls, session: Session[Any], kind: str, goal: int, length: int | None) -> ProgressInfo:
        """Describes a session whose outermost loop is of that `kind` and count, with passes of `length` steps."""
        position, manager = session.position, session.checkpoints
        place = f"step {position.step:,}" + (f" of {goal:,}" if kind == "steps" else "")
        if kind == "epochs":
            place = f"epoch {min(position.epoch + 1, goal):,} of {goal:,}, {place}"
        within = min(1.0, position.batch / length) if length and position.part is not None else 0.0
        done = min(1.0, (position.step if kind == "steps" else position.epoch + within) / (goal or math.inf))
        guard, metrics = session.guard, session.records.metrics.latest
        loss = session.health.late.loss if guard.late else guard.latest and guard.latest.loss
        saved = "nothing saved" if manager.safe_step is None else f"saved at step {manager.safe_step:,}"
        return cls(
            place,
            position.step,
            (within if length else None) if kind == "batches" else done,
            metrics if loss is None else {"loss": 0.0} | metrics | {"loss": loss},
            saved + (" (saves are failing)" if manager.last.failures else ""),
        )


def _is_terminal(stream: Any) -> bool:
    try:
        return bool(stream.isatty()) and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):
        return False


class Progress:
    """Drawn from the training thread, at safe points. A thread of its own would hold locks while workers fork."""

    def __init__(self, *, enabled: bool) -> None:
        self._enabled = enabled
        self._on_terminal = _is_terminal(sys.stderr)
        self._in_cell = "ipykernel.kernelapp" in sys.modules
        self._live: Any = None
        self._cell: Any = None
        self._first_step: int | None = None
        self._was_shown = False
        self._interval = _REDRAW if self._on_terminal or self._in_cell else _FIRST_LINE
        self._next = time.monotonic() + self._interval
        self._samples: deque[tuple[float, int, float | None]] = deque(maxlen=200 if self._interval == _REDRAW else 4)

    def due(self, now: float) -> bool:
        return self._enabled and (now >= self._next or not self._samples)

    def show(self, now: float, info: ProgressInfo) -> None:
        if self._samples and info.step < self._samples[-1][1]:  # a rollback
            self._samples.clear()
        self._first_step = info.step if self._first_step is None else self._first_step
        if abs(info.step - self._first_step) >= _WARM_UP_STEPS or self._samples:
            self._samples.append((now, info.step, info.done))
        if now < self._next:
            return
        if self._in_cell:
            self._display(info)
        elif self._on_terminal:
            with suppress(OSError):
                self._draw(info)
        else:
            share = "" if info.done is None else f" ({info.done:.0%})"
            say(", ".join([info.place + share, *self._details(info)]), logging.INFO)
            self._interval = min(_LONGEST_SILENCE, 1.5 * self._interval)
        self._next, self._was_shown = now + self._interval, True

    def _details(self, info: ProgressInfo) -> list[str]:
        numbers = [(units.in_one_line(name), value) for name, value in list(info.numbers.items())[:3]]
        details = [f"{name} {value if isinstance(value, str) else format(value, '.4g')}" for name, value in numbers]
        if not self._samples:
            return [*details, info.saved]
        (began, first_step, first_done), (now, step, done) = self._samples[0], self._samples[-1]
        if step > first_step and now > began:
            rate = (step - first_step) / (now - began)
            details.append(f"{rate:,.{0 if rate >= 100 else 1}f} steps/s" if rate >= 1 else f"{1 / rate:,.1f} s/step")
            if done is not None and first_done is not None and done > first_done:
                details.append(f"{units.duration((1 - done) * (now - began) / (done - first_done))} left")
        return [*details, info.saved]

    def _display(self, info: ProgressInfo) -> None:
        """Keeps one line of the notebook's cell up to date."""
        text = ", ".join([info.place + ("" if info.done is None else f" ({info.done:.0%})"), *self._details(info)])
        bar = "" if info.done is None else f'<progress value="{info.done:.4f}"></progress> '
        content = {"text/plain": units.printable(text), "text/html": bar + html.escape(units.printable(text))}
        if self._cell is None:
            self._cell = import_module("IPython.display").display(content, raw=True, display_id=True)
        else:
            self._cell.update(content, raw=True)

    def _draw(self, info: ProgressInfo) -> None:
        from rich.console import Console, Group
        from rich.live import Live
        from rich.padding import Padding
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        if self._live is None:
            # The user's prints go above the bar, unless stdout is a file, where they must stay.
            console = Console(file=sys.stderr, highlight=False, markup=False, emoji=False, soft_wrap=True)
            self._live = Live(
                console=console, auto_refresh=False, transient=True, redirect_stdout=_is_terminal(sys.stdout)
            )
            self._live.start()
            console.show_cursor(True)  # nobody could bring it back after a kill -9
        top = Table.grid(padding=(0, 1))
        if info.done is None:
            top.add_row(Text(info.place))
        else:
            top.add_row(Text(info.place), ProgressBar(1.0, info.done, width=30), Text(f"{info.done:.0%}"))
        details = Text(units.printable("  ".join(self._details(info))), style="dim", no_wrap=False, overflow="fold")
        self._live.update(Group(top, Padding(details, 0, expand=False)), refresh=True)

    def finish(self, step: int) -> None:
        """Keeps a finished run's output from ending in a line such as "52%, 9 s left"."""
        if self._was_shown and not self._in_cell and CHANNEL not in os.environ:  # or the supervisor says it
            say(f"The run has finished, at step {step:,}.", logging.INFO)

    def close(self, last: Callable[[], ProgressInfo]) -> None:
        """Removes the bar. A notebook's line stays, and shows the `last` state."""
        if self._cell is not None:
            self._display(last())
        self._cell = None
        live, self._live = self._live, None
        if live is not None:
            with suppress(OSError):
                live.stop()
