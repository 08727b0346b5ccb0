"""`RunContext`: what one process opens in order to train into a run's folder."""

from __future__ import annotations

import os
from contextlib import ExitStack, closing

import torch

from onward.checkpoint import resume
from onward.checkpoint.verification import Verification
from onward.context.device_watch import DeviceWatch
from onward.context.settings import Settings
from onward.context.signals import Signals
from onward.distributed.comm import Communicator, PeerLost, rank_and_world
from onward.distributed.parallel import Parallel
from onward.errors import UsageError, one_line
from onward.rundir import naming
from onward.rundir.decision_log import DecisionLog
from onward.rundir.heartbeat import DETERMINISTIC, Heartbeat, RestartHints, TrainerInfo, import_facts
from onward.rundir.journal import Journal
from onward.rundir.layout import Folder
from onward.rundir.metrics import Metrics
from onward.rundir.ownership import Ownership
from onward.rundir.quarantine import Quarantine
from onward.rundir.rollback_log import RollbackLog
from onward.rundir.tensorboard import EventFiles
from onward.rundir.trackers import Trackers
from onward.state import devices
from onward.state.tracked import Tracked


class RunContext:
    """The locked folder with its logs, the other ranks, the supervisor and the tracked objects.

    All ranks construct it together. No attribute is assigned afterwards: what changes in a run is the `Session`'s.

    Args:
        settings: The run's options.
        tracked: The objects that training changes. They are released when the context closes.
    """

    def __init__(self, settings: Settings, tracked: Tracked) -> None:
        self.settings, self.policy, self.tracked = settings, settings.policy, tracked
        self.folder = folder = Folder(settings.directory)
        rank, world = rank_and_world()
        if os.environ.get(DETERMINISTIC) == "1":
            devices.make_deterministic()
        with ExitStack() as stack:
            stack.callback(tracked.close)
            self.journal = journal = stack.enter_context(closing(Journal(folder, rank, world)))
            self.comm = comm = Communicator(
                journal.straggler, self.policy.rank_wait, waiting=self._waits_for_device, give_up=self._give_up
            )
            stack.callback(comm.close)
            self.ownership = stack.enter_context(closing(Ownership(folder, journal))) if comm.is_main else None
            self._lock_folder()
            info = TrainerInfo(
                rank, world, str(folder.path), naming.claimed_folders()[:100], import_facts(torch.__file__)
            )
            self.heartbeat = stack.enter_context(closing(Heartbeat(info)))
            stack.callback(DeviceWatch(devices.holding_the_model(), self.heartbeat).close)
            self.hints = RestartHints.merged(comm.all_gather(RestartHints.read()))
            self.crashed_step = comm.broadcast(resume.step_of_last_crash(folder))
            events = [EventFiles(folder.path / "tensorboard")] if settings.tensorboard else []
            trackers = (
                Trackers([*settings.callbacks, *events]) if comm.is_main and (settings.callbacks or events) else None
            )
            journal.listeners += filter(None, [self.heartbeat.relay, trackers])
            self.metrics = stack.enter_context(closing(Metrics(folder.metrics, trackers, writes=comm.is_main)))
            self.quarantine = Quarantine(folder, self.policy, journal, rank)
            self.rollback_log = RollbackLog(DecisionLog(folder.course, writes=comm.is_main))
            self.decision_logs = self.quarantine.decision_log, self.rollback_log.decision_log
            self.verification = Verification(folder, rank, tracked, journal, self.decision_logs)
            self.parallel = Parallel([module.target for module in tracked.modules], comm)
            for part in (*self.decision_logs, self.verification, self.parallel):
                stack.callback(part.close)
            self.signals = Signals(aloud=comm.is_main)
            stack.callback(self.signals.remove)
            self.exit_stack = stack.pop_all()
            """Closing it releases all of this, and undoes every patch."""

    def _waits_for_device(self) -> bool:
        return "heartbeat" in vars(self) and self.heartbeat.waiting

    def _give_up(self, error: PeerLost) -> None:
        """Ends the process, since no exception can reach a trainer that waits in the model's collective."""
        self.journal.record(
            "crashed", str(error), own=True, kind="peer", error=one_line(error), step=self.heartbeat.step
        )
        self.heartbeat.note_ending("peer", one_line(error))
        os._exit(1)

    def _lock_folder(self) -> None:
        refusal = ""
        try:
            if self.ownership is not None:
                self.ownership.acquire()
        except UsageError as error:
            refusal = str(error)
        if refusal := self.comm.broadcast(refusal):
            raise UsageError(refusal)
