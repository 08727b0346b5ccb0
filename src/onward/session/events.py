"""What the journal, the user and the supervisor are told when a session starts and ends."""

from __future__ import annotations

import logging
import os
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from onward.channel.heartbeat import CHANNEL, Activity
from onward.channel.process import Process
from onward.checkpoint.loading import LoadedCheckpoint
from onward.checkpoint.manager import CheckpointManager
from onward.checkpoint.store import Disk, Store
from onward.distributed.comm import Communicator, PeerLost, RankMismatch
from onward.errors import LOST_CONTACT, RESTART, Halt, Stopped, UsageError, one_line
from onward.guard.forward_backward import RanksOutOfStep
from onward.rundir import checkpoint_index
from onward.rundir.environment import describe
from onward.rundir.journal import Journal
from onward.rundir.records import Records
from onward.rundir.set_aside import shown
from onward.session.run_state import Position, RunState
from onward.session.settings import Settings
from onward.state import devices
from onward.utils import units
from onward.utils.log import say


def environment(comm: Communicator) -> dict[str, Any]:
    return describe() if comm.is_main else {}


def greet(settings: Settings) -> None:
    """Says the one line of a new run. A script that calls Onward itself gets it only under the supervisor."""
    parts = [settings.greeting or f"Checkpoints go to {shown(settings.directory)}." * (CHANNEL in os.environ)]
    if devices.holding_the_model() and not devices.are_deterministic():
        parts.append("Deterministic kernels are off, so a resume may differ by rounding.")
    if message := " ".join(filter(None, parts)):
        say(message, logging.INFO)


def record_resume(
    settings: Settings, comm: Communicator, records: Records, stored: LoadedCheckpoint, machine: dict[str, Any]
) -> None:
    """Announces a resume, and completes the decision logs with the lines that the checkpoint has carried."""
    run, step, epoch = RunState.of(stored), stored.manifest.step, stored.manifest.epoch
    records.quarantine.adopt(run.unwritten.get("quarantine", ()))
    records.rollback_log.adopt(run.unwritten.get("course", ()))
    message = f"Resuming {shown(records.folder.path)} at step {step:,}, epoch {epoch:,}."
    if stored.manifest.reason == "end":
        message += " A loop ended there, and trains on only if its count has been raised."
    facts: dict[str, Any] = {"path": str(stored.checkpoint.path), "config": settings.config}
    facts |= {"machine": machine, "environment": environment(comm)}
    records.journal.record("resumed", message, step=step, epoch=epoch, **facts, **records.metrics.last_seen())
    for log in records.decision_logs:
        if len(log.records) < run.decisions.get(log.path.name, 0):
            records.journal.inexact(f"{log.path.name} has lost decisions that were made before the checkpoint", step)


def warn_of_storage(settings: Settings, comm: Communicator, records: Records, store: Store, each: int) -> None:
    """Warns if the spare cannot be used, or if the disk has no room for all the checkpoints, of `each` bytes."""
    folder = records.folder
    if not comm.is_main:
        return
    try:
        store.spare_dir()
    except OSError as error:
        message = f"The spare {settings.spare} cannot be used until a link to it can be made: {one_line(error)}."
        records.journal.record("warning", message)
    count = settings.keep + 1 + (settings.best is not None)  # a new one is whole before an old one goes
    disk, held = Disk.under(folder.path), sum(manifest.byte_count for _, manifest in checkpoint_index.readable(folder))
    if disk.free is not None and disk.free + held < count * each:
        then = "the spare will be used" if settings.spare else "fewer will be kept"
        message = (
            f"The disk {disk.mount} has {units.size(disk.free)} free, and the {count} checkpoints that may be on it at "
            f"once need about {units.size(count * each)}, so {then}. Free "
            f"{units.size(count * each - disk.free - held)}, or keep fewer (--keep or keep=)."
        )
        records.journal.record("warning", message, free=disk.free, needed=count * each)


def _what_is_safe(process: Process, checkpoints: CheckpointManager) -> str:
    step = checkpoints.safe_step
    return (
        "Nothing is saved."
        if step is None
        else f"Step {step:,} is saved; {process.resuming_command()} resumes from there."
    )


def record_sudden_exit(journal: Journal, process: Process, checkpoints: CheckpointManager, step: int) -> None:
    """Records that a second Ctrl-C is ending the process."""
    process.heartbeat.note_ending("stopped")
    journal.record(
        "stopped", f"Stopped at once. {_what_is_safe(process, checkpoints)}", step=step, signal="SIGINT", saved=False
    )


def record_ending(
    comm: Communicator,
    journal: Journal,
    process: Process,
    checkpoints: CheckpointManager,
    error: BaseException | None,
    position: Position,
    is_explained: Callable[[BaseException], bool],
) -> None:
    """Records that the run has finished, or what `error` has done to it. One that `is_explained` is no bug."""
    record, place = journal.record, position._asdict()
    if error is None:
        record(ending := "finished", **place)
    elif isinstance(error, Stopped):
        ending, name = "stopped", signal.Signals(error.signal_number).name
        lost = "" if error.saved else f" Step {position.step:,} could not be saved: {checkpoints.failure}"
        why = "Stopped for a restart" if error.signal_number == RESTART else f"Stopped by {name}"
        record(ending, f"{why}.{lost} {_what_is_safe(process, checkpoints)}", **place, signal=name, saved=error.saved)
    elif isinstance(error, SystemExit | KeyboardInterrupt):
        ending = "exited"
        record("stopped", **place, signal=None, saved=False)
    elif isinstance(error, Halt):
        own = isinstance(error, RankMismatch) and "has waited" in str(error)  # only this rank knows
        record(ending := "halted", str(error), aloud=False, own=own, **place)
        if checkpoints.safe_step is not None and (command := process.resuming_command()).startswith("`"):
            record("notice", f"To go on with this run, and not begin another, use {command}.")
    else:
        ending = kind_of(error, comm.world)
        with suppress(RuntimeError):  # the device may be ruined
            ending = "non-finite" if ending == "bug" and is_explained(error) else ending
        trace = "".join(traceback.format_exception(error))[-8000:]
        record("crashed", own=True, **place, kind=ending, error=one_line(error), traceback=trace)
    if isinstance(error, Stopped):  # a launcher may garble the exit status
        process.heartbeat.note_ending(ending, str(error.code))
    else:
        process.heartbeat.note_ending(ending, one_line(error) if error else "")
    process.heartbeat.move(Activity.ENDED, *position)


def kind_of(error: BaseException, world: int) -> str:
    """Classifies a crash. A supervisor restarts all kinds but "usage" and "bug"."""
    if isinstance(error, UsageError):
        return "usage"
    if _has_lost_a_worker(error):
        return "worker"
    if isinstance(error, PeerLost) or (world > 1 and LOST_CONTACT.search(one_line(error))):
        return "peer"
    if isinstance(error, RanksOutOfStep):
        return "ranks"
    return "device" if devices.ruins_device(error) else "bug"


def _has_lost_a_worker(error: BaseException) -> bool:
    """A batch's memory is fetched from its worker. If that has just died, this fails before torch notices."""
    if isinstance(error, EOFError | ConnectionError | FileNotFoundError):
        return any(frame.f_code.co_name == "rebuild_storage_fd" for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, RuntimeError) and "DataLoader worker (pid" in str(error)
