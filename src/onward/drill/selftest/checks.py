"""The self-test's checks, in order."""

from __future__ import annotations

import logging
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import onward
from onward.channel.drill_plan import DrillPlan, InjectedFault
from onward.drill.comparison import first_difference
from onward.drill.drill import last_words, undisturbed
from onward.drill.runner import DrillResult, DrillRunner, open_runner
from onward.drill.selftest import costs
from onward.drill.selftest.case import BAD_ROW, STEPS, VARIABLE, Case
from onward.errors import Explained, one_line
from onward.rundir import layout
from onward.state import devices
from onward.utils import digests, units
from onward.utils.files import sync_file, sync_folder

_COMMAND = [sys.executable, "-m", "onward.drill.selftest.program"]
_FAULTS = {"nan": 6, "kill": 8, "failed-write": 10, "damaged-checkpoint": 12}
_SAVED_BYTES = 100_000_000


@dataclass(frozen=True)
class Result:
    """One line of the table."""

    check: str
    holds: bool | None
    """None for a measurement, and for what cannot be tried here."""
    detail: str = ""


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def machine() -> dict[str, Any]:
    """Returns the versions and devices that a bug report needs."""
    device = best_device()
    indices = range(0 if device.type == "cpu" else torch.accelerator.device_count())
    facts = {
        "onward": onward.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "system": platform.platform(),
        "processors": os.cpu_count(),
        "devices": [devices.model_name(torch.device(device.type, index)) for index in indices] or ["cpu"],
    }
    if device.type == "cuda":
        facts |= {"cuda": torch.version.cuda or torch.version.hip, "cudnn": torch.backends.cudnn.version()}
    return facts


def _filesystem(folder: Path) -> str:
    lock = layout.Lock(folder / "lock")
    if (error := lock.acquire()) is not None:
        raise Explained(f"Files cannot be locked there ({one_line(error)}), so a second trainer would not be refused.")
    held = layout.is_held(folder / "lock")
    lock.release()
    if not held or layout.is_held(folder / "lock"):
        raise Explained("A lock does not keep others out there, or outlasts its release.")
    layout.make_folder(draft := folder / "draft")
    with open(draft / "file", "wb", buffering=0) as file:
        file.write(content := os.urandom(1 << 20))
        sync_file(file.fileno())
        inode = os.fstat(file.fileno()).st_ino
    moved = draft.rename(folder / "published") / "file"
    sync_folder(folder)
    if moved.read_bytes() != content or moved.stat().st_ino != inode:
        raise Explained("Renaming a folder copies its files there, so a checkpoint is not published in one step.")
    return f"{units.size(shutil.disk_usage(folder).free)} free"


def _troubled(runner: DrillRunner, faults: dict[str, int]) -> DrillResult:
    planned = [InjectedFault(fault, step, rank=runner.options.nproc - 1) for fault, step in faults.items()]
    troubled = runner.run("troubled", DrillPlan(STEPS, planned, save_every=3))
    if not troubled.finished or not all(troubled.injected):
        raise Explained(f"It did not get through its faults:\n{last_words(troubled)}")
    if distrusted := next((one for one in troubled.events() if one.get("cause") == "snapshot"), None):
        raise Explained(distrusted["message"])
    return troubled


def _drill(runner: DrillRunner, case: Case) -> str:
    os.environ[VARIABLE] = case.encoded()
    calm = undisturbed(runner, DrillPlan(STEPS))
    if difference := first_difference(calm.traces, _troubled(runner, _FAULTS).traces, resumed=True):
        raise Explained(f"The runs differ from step {difference.step}: {difference.what}.")
    return "the same bits"


def _judge_resumes(runner: DrillRunner, case: Case) -> str:
    """Without deterministic kernels the bits may differ, and the check of a resume must tell rounding from a loss."""
    os.environ[VARIABLE] = case.encoded()
    events = _troubled(runner, {"kill": 5, "sigterm": 10}).events()
    alarms = [one["reason"] for one in events if one["event"] == "inexact" and one.get("cause") != "kernels"]
    if bool(alarms) != bool(case.trouble):
        raise Explained(f"A false alarm: {alarms[0]}." if alarms else "A resume lost state, and that was not noticed.")
    return "it was noticed" if alarms else "no false alarm"


def _digests(device: torch.device) -> str:
    if not digests.adds_up_rightly(device, 1_500_001):
        raise Explained("The device adds integers up otherwise than the host, so tensors are fetched to be digested.")
    return "as on the host"


def _provoke(runner: DrillRunner, case: Case) -> str:
    os.environ[VARIABLE] = case.encoded()
    outcome = runner.run("provoked", DrillPlan(STEPS))
    events = {event["event"]: event for event in outcome.events()}
    if outcome.finished and case.trouble == "memory" and "split" in events:
        return "the batch was split"
    if outcome.finished and case.trouble == "id" and events.get("quarantined", {}).get("index") == BAD_ROW:
        return "its sample was set aside" + ", after a restart" * ("crashed" in events)
    raise Explained(f"The run did not recover as it should:\n{last_words(outcome)}")


def _with(runner: DrillRunner, check: Callable[[DrillRunner, Case], str], case: Case) -> Callable[[], str]:
    return lambda: check(replace(runner, scratch=Path(tempfile.mkdtemp(dir=runner.scratch))), case)


def _measured(measure: Callable[[], tuple[float, float]], peer: str) -> str:
    logger = logging.getLogger("onward")
    logger.disabled, was = True, logger.disabled
    try:
        ours, theirs = measure()
    finally:
        logger.disabled = was
    return f"{ours * 1000:.1f} ms, {ours / theirs:.2f} times {peer}"


def _result(name: str, check: Callable[[], str], *, passed: bool | None = True) -> Result:
    try:
        return Result(name, passed, check())
    except Exception as error:  # one failure must not hide the other results
        return Result(name, False, str(error) if isinstance(error, Explained) else one_line(error))


def _cannot_compile(device: torch.device) -> str:
    if not any(map(shutil.which, filter(None, (os.environ.get("CXX"), "g++", "clang++")))):
        return "not tried: torch.compile needs a C++ compiler"
    return "" if device.type in ("cpu", "cuda", "xpu") else f"not tried on {device.type}"


def results(folder: Path, *, compiled: bool) -> Iterator[Result]:
    """Yields each check's result. Everything is written into `folder`."""
    device = best_device()
    convnet, transformer = Case(device.type), Case(device.type, "transformer")
    cases = [
        *(convnet, replace(convnet, precision="bfloat16", fused=True), replace(convnet, precision="float16")),
        *(replace(transformer, fused=True), replace(transformer, precision="bfloat16")),
        replace(transformer, precision="float16", fused=True),
        large := replace(transformer, width=256 if device.type == "cpu" else 2048),
    ]
    if compiled:
        cases += [replace(convnet, compiled=True), replace(transformer, precision="bfloat16", compiled=True)]
    yield _result("the folder locks, syncs and renames", partial(_filesystem, folder))
    if device.type != "cpu":
        yield _result("digests on the device", partial(_digests, device))
    with ExitStack() as stack:
        stack.callback(os.environ.pop, VARIABLE, None)
        runner = stack.enter_context(open_runner(_COMMAND, scratch=folder, deterministic=True))
        for case in cases:
            obstacle = _cannot_compile(device) if case.compiled else ""
            yield Result(str(case), None, obstacle) if obstacle else _result(str(case), _with(runner, _drill, case))
        yield _result("out of memory", _with(runner, _provoke, replace(convnet, trouble="memory")))
        name = "a device-side assertion" if device.type == "cuda" else "an id out of range"
        yield _result(name, _with(runner, _provoke, replace(transformer, trouble="id")))
        loose = stack.enter_context(open_runner(_COMMAND, scratch=folder))
        for case in (replace(convnet, precision="bfloat16"), large):
            yield _result(f"any kernels: {case}", _with(loose, _judge_resumes, case))
        yield _result("any kernels: lost state", _with(loose, _judge_resumes, replace(convnet, trouble="forgets")))
        script = [sys.executable, str(shutil.copy(Path(__file__).with_name("unedited.py"), folder))]  # not as a library
        unedited = stack.enter_context(open_runner(script, scratch=folder, deterministic=True))
        yield _result("an unedited script", _with(unedited, _drill, transformer))
        if device.type == "cpu" or torch.accelerator.device_count() > 1:
            runner = stack.enter_context(open_runner(_COMMAND, 2, folder, deterministic=True))
            for case in (convnet, replace(transformer, precision="float16")):
                yield _result(f"two ranks: {case}", _with(runner, _drill, case))
        else:
            yield Result("two ranks", None, "not tried: there is one device")
    step = partial(_measured, partial(costs.step_seconds, device, folder), "a plain loop's")
    yield _result("a step", step, passed=None)
    stall = partial(_measured, partial(costs.stall_seconds, device, folder, _SAVED_BYTES), "torch.save's")
    yield _result(f"the stall for {units.size(_SAVED_BYTES)}", stall, passed=None)
