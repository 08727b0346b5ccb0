"""The trainer's side of a drill: it strikes the planned blows, and traces each step. Every fault is a real one."""

from __future__ import annotations

import ctypes
import math
import multiprocessing
import os
import resource
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from onward.checkpoint.store import Store
from onward.core.safe_point import SafePoint
from onward.drill.step_trace import StepTracer
from onward.guard.step import Guard
from onward.loop.batch_loop import StepCallback
from onward.rundir import checkpoint_index
from onward.rundir.drill_plan import DrillPlan, InjectedFault, marker_of, trace_of
from onward.rundir.jsonl import AppendLog
from onward.rundir.layout import Folder
from onward.state.tracked import Tracked

_IN_A_SAVE = ("kill-in-save", "failed-write", "damaged-checkpoint")
_IN_A_STEP = ("kill", "kill-at-edge", "sigterm", "segfault", "hang")


def _die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


class FaultInjector(StepCallback):
    def __init__(
        self, plan: DrillPlan, folder: Folder, point: SafePoint, store: Store, tracked: Tracked, guard: Guard
    ) -> None:
        self._plan, self._folder, self._point, self._store, self._guard = plan, folder, point, store, guard
        self._keeper, self._comm = point.keeper, point.context.comm
        self._tracer, self._trace = (
            StepTracer(tracked, point.keeper.untracked.variables),
            AppendLog(trace_of(folder.path, self._comm.rank)),
        )
        self._seen: dict[str, Any] = {}
        self._at: dict[int, list[tuple[int, InjectedFault]]] = defaultdict(list)
        for number, injected in enumerate(plan.faults):
            self._at[injected.step].append((number, injected))
        self._hook = register_optimizer_step_pre_hook(self._before_update)
        resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))

    def close(self) -> None:
        self._hook.remove()
        self._trace.close()

    def _take(self, *faults: str) -> str:
        """The fault that is due on this rank now, which from here on counts as struck."""
        for number, injected in self._at.get(self._keeper.cursor.step, ()):
            marker = marker_of(self._folder.path, number)
            if injected.fault in faults and injected.rank == self._comm.rank and not marker.exists():
                marker.touch()
                return injected.fault
        return ""

    def before_safe_point(self) -> None:
        keeper, step, health = self._keeper, self._keeper.cursor.step, self._point.health
        if step >= self._plan.steps:
            self._point.signals.received = signal.SIGTERM
        wanted = any(step == injected.saved_at for injected in self._plan.faults) and step != keeper.writer.safe_step
        due = wanted or any(injected.fault in _IN_A_SAVE for _, injected in self._at.get(step, ()))
        if due and health.divergence is None and health.check_weights(step):
            keeper.writer.wait()
            with self._spoiling(self._take(*_IN_A_SAVE)):
                keeper.save("requested")
                keeper.writer.wait()

    @contextmanager
    def _spoiling(self, fault: str) -> Iterator[None]:
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if fault == "kill-in-save":
            self._store.progress = _die
        if fault == "failed-write":  # the kernel refuses, as it does on a full disk, and this needs no root
            resource.setrlimit(resource.RLIMIT_FSIZE, (1024, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        if fault == "damaged-checkpoint":
            with open(checkpoint_index.find(self._folder)[-1].path / "state.safetensors", "r+b") as file:
                middle = file.seek(0, os.SEEK_END) // 2
                os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, middle)[0] ^ 1]), middle)
            _die()

    def cuts_short(self, batch: int) -> bool:
        return batch >= self._plan.longest_epoch

    def before_body(self, batches: list[Any]) -> None:
        self._seen = self._keeper.cursor.position._asdict() | self._tracer.before(batches)
        workers = [one for one in multiprocessing.active_children() if one.daemon]
        self._seen["workers"] = len(workers)
        if workers and self._take("dead-worker"):
            workers[0].kill()

    def tampered(self, loss_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
        if not (flukes := [math.nan] * bool(self._take("nan"))):
            return loss_fn

        def once_nan(batch: Any) -> Any:
            result = loss_fn(batch)
            if not flukes:
                return result
            return (result[0] * flukes.pop(), result[1]) if isinstance(result, tuple) else result * flukes.pop()

        return once_nan

    def _before_update(self, optimizer: Any, *_: Any) -> None:
        if not self._seen:
            return
        self._seen["rates"] += [float(group["lr"]) for group in optimizer.param_groups if "lr" in group]
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if gradients and not self._guard.was_called and self._take("nan"):
            gradients[0].mul_(math.nan)
        self._strike_in_step()

    def _strike_in_step(self) -> None:
        match self._take(*_IN_A_STEP):
            case "kill" | "kill-at-edge":
                _die()
            case "sigterm":
                os.kill(os.getpid(), signal.SIGTERM)
            case "segfault":
                ctypes.string_at(0)
            case "hang":
                time.sleep(86_400)

    def after_body(self) -> None:
        self._strike_in_step()  # this step updated nothing
        self._trace.append(self._seen | self._tracer.after())
        self._seen = {}

    def finish(self, *, ended: bool) -> None:
        """What the script does after its block, such as saving a model, is not for a drill to do."""
        if ended or self._keeper.cursor.step >= self._plan.steps:
            self._trace.append({"step": self._keeper.cursor.step, "end": True, **self._tracer.after()})
            self._trace.flush()
            self._comm.any(False)  # a launcher ends the others as soon as one has gone
            raise SystemExit(0)
