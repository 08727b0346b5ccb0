"""`BadModels`: keeping what a script saves from weights that are not finite out of its own files."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from onward.guard.late import LateChecks
from onward.outputs import watch
from onward.rundir.ledger import When
from onward.rundir.records import Records
from onward.rundir.set_aside import Batch, shown
from onward.state.tracked import Tracked


class BadModels:
    """A fault may show only a step or two after it has spoilt the weights, and the script may save them in between.

    Such a file goes to `set-aside`. An earlier one of that name stays, and a new name gets an empty file for the time
    being, which the script can move or delete.

    Args:
        step: Returns the present step.
        on_found: Is called when the weights have proved bad.
    """

    def __init__(
        self, tracked: Tracked, records: Records, late: LateChecks, step: Callable[[], int],
        on_found: Callable[[], None],
    ) -> None:  # fmt: skip
        self._tracked, self._records, self._step, self._on_found = tracked, records, step, on_found
        self._late, self._watch, self._owner = late, watch.current(), (os.getpid(), threading.get_ident())
        self._checked_at: list[int] = []
        self._aside: Batch | None = None
        self._watch.place_instead = self._place_for

    def _are_bad(self) -> bool:
        """A script may mean an infinite weight, as a mask in a model that it exports."""
        flaws = self._tracked.flaws()
        return "NaN" in flaws.values() or (bool(flaws) and self._late.read())

    def _place_for(self, path: str) -> str | None:
        if self._watch.when != When.DURING or self._owner != (os.getpid(), threading.get_ident()):
            return None
        now = [step := self._step(), *(one.spent for one in self._tracked.optimizers)]
        if now != self._checked_at:
            self._checked_at = now
            self._aside = Batch(self._records.folder, f"not-finite-{step}") if self._are_bad() else None
        if self._aside is None:
            return None
        place = self._aside.place_for(path, replayed=True)
        if not os.path.lexists(path):
            Path(path).touch()
            self._watch.placeholders.add(path)
        message = f"Step {step:,}: the weights are not finite, so the script's {shown(path)} goes to {shown(place)}."
        self._records.journal.record("notice", message, step=step, own=True)
        self._on_found()
        return str(place)

    def forget(self) -> None:
        """Is called when the run rolls back or ends."""
        self._checked_at = []
        while self._watch.placeholders:
            with suppress(OSError):
                if not os.path.getsize(path := self._watch.placeholders.pop()):
                    os.unlink(path)

    def close(self) -> None:
        self._watch.place_instead = lambda _: None
        self.forget()
