"""Finding out which rank the others are waiting for, and whether it will ever come."""

from __future__ import annotations

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

TICK = 2.0
IN_A_STEP = "inside run.step"
_DEADLOCK_AFTER, _REPORT_AFTER = 10.0, 30.0
_BUSY_SHARE = 0.1
_TORCH = os.path.dirname(torch.__file__) + os.sep
_LIBRARIES = (
    _TORCH,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(threading.__file__) + os.sep + "contextlib",
)


def script_line(frame: FrameType | None) -> str:
    """Returns the innermost line of the script's own that is running."""
    for one, line in traceback.walk_stack(frame) if frame else ():
        if not one.f_code.co_filename.startswith(_LIBRARIES):
            return f"{os.path.basename(one.f_code.co_filename)}, line {line}"
    return "an unknown line"


def _collectives_begun() -> int:
    with suppress(AttributeError, RuntimeError):  # not every backend counts them
        return int(dist.group.WORLD._get_sequence_number_for_group())  # type: ignore[union-attr]
    return 0


class Stragglers:
    """While a rank makes no progress, a thread of its own posts where it is in the ranks' key-value store."""

    def __init__(
        self, name: str, progress: Callable[[], tuple[int, str]], patience: float, report: Callable[[str, str], None],
        waiting: Callable[[], bool], give_up: Callable[[str], None],
    ) -> None:  # fmt: skip
        """Starts the thread. `progress` gives this rank's count of all-reduces, and its place in the loop."""
        self._store = dist.distributed_c10d.PrefixStore(f"onward/{name}", dist.distributed_c10d._get_default_store())
        self._rank, self._world, self._progress = dist.get_rank(), dist.get_world_size(), progress
        self._patience, self._report, self._waiting = patience, report, waiting
        self._give_up = give_up
        self._trainer, self._closed = threading.get_ident(), threading.Event()
        self._thread = threading.Thread(target=self._post, name="onward-ranks", daemon=True)
        self._thread.start()

    def _post(self) -> None:
        count, used, idle, where = -1, time.process_time(), 0.0, ""
        look = None
        with suppress(RuntimeError, ValueError):  # the store has gone, and the run with it
            while not self._closed.wait(TICK):
                before, (count, place) = count, self._progress()
                frame, was, earlier, used = sys._current_frames().get(self._trainer), where, used, time.process_time()
                if count != before or frame is None:
                    idle, look = 0.0, None
                    continue
                where = script_line(frame)
                spinning = self._waiting()
                idle = idle + TICK if where == was and (spinning or used - earlier < _BUSY_SHARE * TICK) else 0.0
                facts = {"count": count, "place": place, "where": where, "idle": idle, "time": time.time()}
                in_torch = spinning or frame.f_code.co_filename.startswith(_TORCH)
                facts |= {"collectives": (begun := _collectives_begun()), "begun": in_torch and begun}
                self._store.set(str(self._rank), json.dumps(facts))
                del frame
                # The trainer cannot look for itself while it waits in the model's collective.
                stuck = in_torch and idle and place.startswith(IN_A_STEP)
                look = (look or self.watch(in_model=True)) if stuck else None
                if look and (verdict := look()):
                    self._give_up(verdict[0])

    def _posted_by(self, rank: int) -> dict[str, Any]:
        with suppress(RuntimeError):
            if self._store.check([str(rank)]):
                return dict(json.loads(self._store.get(str(rank))))
        return {}

    def watch(self, *, in_model: bool = False) -> Callable[[], tuple[str, bool] | None]:
        """Returns a function to call after each `TICK` of one wait, in a vote or in a collective of the model's.

        That returns nothing while waiting makes sense, and then why not, and whether the ranks are deadlocked.
        """
        waited, silent, last = 0.0, dict[int, float](), dict[int, Any]()

        def look() -> tuple[str, bool] | None:
            nonlocal waited
            waited += TICK  # counted, so that a suspended job does not wake to a timeout
            count, place = self._progress()
            counted, count = ("collectives", _collectives_begun()) if in_model else ("count", count)
            for rank in range(self._world) if waited >= min(3 * TICK, self._patience) else ():
                posted = self._posted_by(rank)
                if rank == self._rank or posted.get(counted, -1) >= count:
                    if rank < self._rank:  # the first of those that wait speaks for all
                        return None
                    continue
                silent[rank] = silent.get(rank, 0.0) + TICK if posted.get("time") == last.get(rank) else 0.0
                last[rank] = posted.get("time")
                answers = posted and silent[rank] < 3 * TICK
                there = f"is {posted['place']} ({posted['where']})" if answers else "does not answer"
                text = f"Rank {self._rank} has waited {waited:.0f} s {place} for rank {rank}, which {there}"
                if answers and posted["idle"] >= _DEADLOCK_AFTER and posted["begun"] > _collectives_begun():
                    return f"{text}, in a collective that rank {self._rank} has passed by", True
                if max(posted.get("idle", 0) if answers else 0, silent[rank]) >= self._patience:
                    return text, False
                if waited >= _REPORT_AFTER:
                    self._report(f"{rank} {posted['where'] if answers else ''}", text)
            return None

        return look

    def close(self) -> None:
        self._closed.set()
        self._thread.join(1)
