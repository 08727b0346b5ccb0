"""The trainer's side of a drill: it injects the planned faults, and traces each step. Every fault is a real one."""

from __future__ import annotations

import ctypes
import math
import multiprocessing
import os
import random
import resource
import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from onward.channel.drill_plan import PLAN, DrillPlan, marker_of, mirror_of, trace_of
from onward.checkpoint.save_policy import SavePolicy, SaveReason
from onward.drill import bit_flips
from onward.drill.step_trace import StepTracer
from onward.guard.executor import StepExecutor
from onward.rundir import checkpoint_index
from onward.session.callbacks import SessionCallback
from onward.session.session import Phase, Session
from onward.session.settings import Settings
from onward.state.handlers.groups import parameters_in
from onward.utils.jsonl import AppendLog

_IN_A_SAVE = ("kill-in-save", "failed-write", "damaged-checkpoint")
_LONGEST_UPLOAD = 3600.0
_IN_A_STEP = ("kill", "kill-at-edge", "sigterm", "segfault", "hang")


def _die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


class FaultInjector(SessionCallback):
    """Carries out the plan that the environment names."""

    def __init__(self) -> None:
        self._plan, self._dies_in_write = DrillPlan.read(Path(os.environ[PLAN])), False
        self._seen: dict[str, Any] = {}
        self._hooks = ExitStack()

    def configure(self, settings: Settings) -> Settings:
        plan = self._plan
        loses_disk = any(one.fault == "machine-lost" for one in plan.faults)
        mirror = f"file://{mirror_of(settings.directory)}" if loses_disk else None
        save_policy = SavePolicy(plan.save_every)
        if any(one.fault.startswith("flip-") for one in plan.faults):
            settings = replace(settings, policy=replace(settings.policy, audit=1.0))
        return replace(settings, save_policy=save_policy, spare=None, mirror=mirror, callbacks=(), keep=plan.keep)

    def on_start(self, session: Session[Any]) -> None:
        self._session, self._tracer = session, StepTracer(session.tracked)
        stack, folder = self._session.exit_stack, self._session.records.folder
        self._trace = stack.enter_context(closing(AppendLog(trace_of(folder.path, self._session.ranks.comm.rank))))
        stack.enter_context(register_optimizer_step_pre_hook(self._before_update))
        resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))

    def _take(self, *kinds: str) -> str:
        """Returns the fault that is due on this rank now, which from here on counts as injected."""
        for number, one in enumerate(self._plan.faults):
            here = self._session.position.step, self._session.ranks.comm.rank
            due = (one.step, one.rank) == here and one.fault in kinds
            if due and not (marker := marker_of(self._session.records.folder.path, number)).exists():
                marker.write_text(str(time.time()))
                return one.fault
        return ""

    def on_safe_point(self) -> None:
        session, step, faults = self._session, self._session.position.step, self._plan.faults
        if step >= self._plan.steps:
            self._session.process.signals.received = signal.SIGTERM
            session.votes.call_for_one()
        wanted = any(step == one.saved_at for one in faults) and step != session.checkpoints.safe_step
        due = wanted or any(one.step == step and one.fault in _IN_A_SAVE for one in faults)
        health = session.health
        if due and health.judge_by_hand() and session.phase is Phase.RUNNING and health.check_weights(step):
            session.checkpoints.wait()
            with self._failing_save(self._take(*_IN_A_SAVE)):
                session.save(SaveReason.REQUESTED)
                session.checkpoints.wait()
        if any(one.step == step and one.fault == "machine-lost" for one in faults) and session.phase is Phase.RUNNING:
            self._lose_machine()

    def _lose_machine(self) -> None:
        """Deletes all that the run and its script have on this disk, but for the drill's own files, and dies."""
        assert self._session.mirroring is not None
        self._session.checkpoints.wait()
        self._session.mirroring.flush(_LONGEST_UPLOAD, self._session.ranks.comm.any)
        if self._session.ranks.comm.any(bool(self._take("machine-lost"))):
            self._session.mirroring.close()
            for path in self._session.records.folder.path.iterdir() if self._session.ranks.comm.is_main else ():
                if not path.name.startswith(("trace-", "injected-", "diversion.")) and path.suffix != ".lock":
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
            self._session.ranks.comm.any(False)
            _die()

    @contextmanager
    def _failing_save(self, fault: str) -> Iterator[None]:
        limits, self._dies_in_write = resource.getrlimit(resource.RLIMIT_FSIZE), fault == "kill-in-save"
        if fault == "failed-write":  # the kernel refuses, as it does on a full disk, and this needs no root
            resource.setrlimit(resource.RLIMIT_FSIZE, (1024, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        if fault == "damaged-checkpoint":
            with open(
                checkpoint_index.find(self._session.records.folder)[-1].path / "state.safetensors", "r+b"
            ) as file:
                middle = file.seek(0, os.SEEK_END) // 2
                os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, middle)[0] ^ 1]), middle)
            _die()

    def on_write(self) -> None:
        if self._dies_in_write:
            _die()

    def ends_epoch(self) -> bool:
        return self._session.position.batch >= self._plan.longest_epoch

    def on_step_begin(self, batches: list[Any]) -> None:
        workers = [one for one in multiprocessing.active_children() if one.daemon]
        self._seen = self._session.position.public._asdict() | self._tracer.before(batches)
        self._seen |= {"unstorable": self._session.state.lost_by_last_restore, "workers": len(workers)}
        if workers and self._take("dead-worker"):
            workers[0].kill()
        self._flip_bits()

    def _flip_bits(self) -> None:
        session, tracked = self._session, self._session.tracked
        due = {one.fault for one in self._plan.faults if one.step == session.position.step}
        if not any(fault.startswith("flip-") for fault in due):
            return
        draws = random.Random(session.position.step)
        held = [one for one in parameters_in(tracked.optimizers[0].target) if one.requires_grad]
        if self._take("flip-weight"):
            bit_flips.flip(draws.choice(held), draws)
        if "flip-gradient" in due:
            self._hooks.enter_context(
                bit_flips.in_gradient(draws.choice(held), draws, lambda: bool(self._take("flip-gradient")))
            )
        if "flip-activation" in due and not session.state.compiled:
            self._hooks.enter_context(bit_flips.in_activation(draws, lambda: bool(self._take("flip-activation"))))

    def on_update(self, executor: StepExecutor) -> None:
        executor.spoil = bool(self._take("nan"))

    def _before_update(self, optimizer: Any, *_: Any) -> None:
        if not self._seen:
            return
        self._seen["rates"] += [float(group["lr"]) for group in optimizer.param_groups if "lr" in group]
        guard = self._session.guard
        gradients = [p.grad for p in parameters_in(optimizer) if p.grad is not None]
        if gradients and not (guard.calls or guard.expects_calls) and self._take("nan"):
            gradients[0].mul_(math.nan)
        self._inject_in_step()

    def _inject_in_step(self) -> None:
        match self._take(*_IN_A_STEP):
            case "kill" | "kill-at-edge":
                _die()
            case "sigterm":
                os.kill(os.getpid(), signal.SIGTERM)
            case "segfault":
                ctypes.string_at(0)
            case "hang":
                time.sleep(86_400)

    def on_step_end(self) -> None:
        self._inject_in_step()  # this step updated nothing
        self._hooks.close()
        self._trace.append(self._seen | self._tracer.after() | {"guarded": self._session.guard.applied})
        self._seen = {}

    def on_end(self, *, finished: bool) -> None:
        """Ends the process, since what the script does after its block, such as saving a model, is not for a drill."""
        if finished or self._session.position.step >= self._plan.steps:
            self._trace.append({"step": self._session.position.step, "end": True, **self._tracer.after()})
            self._trace.flush()
            self._session.ranks.comm.any(False)  # a launcher ends the others as soon as one has gone
            raise SystemExit(0)
