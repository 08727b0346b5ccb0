"""`onward run`: one attempt after another, until the run is done or no restart would help."""

from __future__ import annotations

import logging
import re
import shutil
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from onward.channel.heartbeat import ROLLED_BACK, Activity, HeartbeatReading
from onward.errors import RESTART
from onward.rundir import fresh, naming, set_aside
from onward.supervisor import launch, process_tree, script_files, slurm
from onward.supervisor.child import Child
from onward.supervisor.fork_server import Forked, ForkServer
from onward.supervisor.monitor import OTHERS, STOPS, Monitor
from onward.supervisor.notify import Notifier
from onward.supervisor.options import Options
from onward.supervisor.output import shortened
from onward.supervisor.restart_policy import Exit, RestartPolicy, classify
from onward.supervisor.run_dir import RunDir
from onward.utils import units
from onward.utils.log import say, write_stderr

_LONG_LIFE = 600.0
"""For a script that saves no checkpoint of ours, lasting this long is what counts as progress."""


@contextmanager
def supervisor_resources(command: list[str], options: Options) -> Iterator[ForkServer]:
    """Opens a channel, its reaper and a fork server, which may serve several runs of one command."""
    with ExitStack() as stack:
        channel = _make_channel()
        stack.callback(shutil.rmtree, channel, ignore_errors=True)
        stack.callback(process_tree.start_reaper(str(channel)).communicate)
        standby = options.standby and options.nnodes == 1 and not options.restart_args
        one_rank = replace(options, nproc=1).launch_line(command)
        fork_server = ForkServer(one_rank, channel, enabled=standby, ranks=options.nproc)
        stack.callback(fork_server.close)
        yield fork_server


def supervise(command: list[str], options: Options, fork_server: ForkServer | None = None) -> int:
    """Returns the exit code."""
    with ExitStack() as stack:
        notifier = Notifier(options.notify)
        stack.callback(notifier.close)
        run_dir = RunDir(command, options, notifier)
        stack.callback(run_dir.close)
        if options.directory is not None:
            if options.fresh:
                fresh.move_aside(options.directory, options.fresh)
            run_dir.move_to(options.directory, exclusive=True)
            set_aside.unhide(options.directory)  # a supervisor may have been killed while they were hidden
        fork_server = fork_server or stack.enter_context(supervisor_resources(command, options))
        monitor = Monitor(options, run_dir)
        for number in (*STOPS, *OTHERS):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup is meant
                previous = signal.signal(number, lambda received, _: monitor.signals.append(received))
                stack.callback(signal.signal, number, previous)
        if not (options.attach or launch.uses_onward(command)):
            say(launch.without_checkpoints(command, options))
        return _Supervisor(command, options, run_dir, monitor, fork_server).run()


def _make_channel() -> Path:
    """Makes the private folder, in memory if possible, so that it works while the disk is full."""
    with suppress(OSError):
        if shutil.disk_usage("/dev/shm").free > 1 << 25:
            return Path(tempfile.mkdtemp(prefix="onward-", dir="/dev/shm"))
    return Path(tempfile.mkdtemp(prefix="onward-"))


class _Supervisor:
    def __init__(
        self, command: list[str], options: Options, run_dir: RunDir, monitor: Monitor, fork_server: ForkServer
    ) -> None:
        self._command, self._options, self._run_dir, self._monitor = command, options, run_dir, monitor
        self._fork_server, self._asked = fork_server, launch.variables(command, options)
        self._is_restart = slurm.was_requeued()
        self._history = RestartPolicy()
        self._folders: list[str] = []
        """Those of the script's runs, in order, if the last attempt ended inside one."""
        self._progressed = self._ever_progressed = self._uses_library = self._reached_run = False
        self._hides = False
        """Whether the last attempt reached its run only with the script's files out of sight."""
        self._saves = script_files.EarlierSaves()

    def run(self) -> int:
        monitor = self._monitor
        while True:
            write_stderr("")  # which ends a line that the last attempt has left open
            folder = self._run_dir.folder
            hiding = bool(self._hides and folder and script_files.hide(folder, restarted=True))
            ending, stacks = self._attempt(hiding=hiding)
            if monitor.leak and not monitor.stop and ending.kind == "stopped":
                message = (
                    f"{monitor.leak}: that looks like a leak. It has saved, and is restarted before the kernel kills "
                    "it."
                )
                self._run_dir.record("restarting", message, cause="leak", step=ending.step)
                continue
            if ending.kind == "stopped" and ending.exit_code == 128 + RESTART and not monitor.stop:
                say("Another machine has asked for a restart.")
                continue
            if ending.kind == ROLLED_BACK and not monitor.stop:  # the run has budgets of its own for that
                continue
            if ending.kind == ROLLED_BACK:
                return self._conclude(replace(ending, kind="stopped", victim=None))
            if ending.kind != "crashed" or monitor.stop:
                return self._conclude(ending)
            self._history = self._history.after(ending, progressed=self._progressed)
            delay = self._history.delay(self._options.max_restarts)
            self._report_crash(ending, stacks, delay)
            if delay is None:
                return self._give_up(ending)
            wake = time.monotonic() + delay
            while not monitor.stop:
                monitor.check_time(None)
                monitor.take_signals(None)
                if time.monotonic() >= wake:
                    break
                time.sleep(0.05)
            if monitor.stop:
                return self._conclude(replace(ending, kind="stopped", victim=None))

    def _attempt(self, *, hiding: bool = False) -> tuple[Exit, str]:
        run_dir, monitor = self._run_dir, self._monitor
        began, saved, oom_kills = time.time(), run_dir.newest_checkpoint(), monitor.memory.oom_kills()
        hints = replace(
            self._history.hints(),
            hang_timeout=self._options.hang_timeout,
            folders=self._folders,
            restarted=self._is_restart or None,
        )
        command = self._options.launch_line([*self._command, *self._options.restart_args * self._is_restart])
        child = Child(command, self._fork_server.channel, hints, self._asked, run_dir.log, self._fork_server)
        try:
            monitor.watch(child)
            if monitor.hung_for:
                child.dump_stacks()
        finally:
            status = child.end(grace=0 if monitor.hung_for or child.process.returncode != 0 else 2)
        heartbeats = monitor.catch_up(child)
        if not heartbeats and status and not monitor.stop and isinstance(child.process, Forked):
            say("The script did not get as far as its run when started from the standby, so it starts afresh.")
            self._fork_server.close()
            return self._attempt(hiding=hiding)
        if run_dir.folder is not None and not heartbeats:
            set_aside.unhide(run_dir.folder.path)
        if not heartbeats and status > 0 and not (monitor.stop or hiding or monitor.hung_for) and self._hide_files():
            return self._attempt(hiding=True)
        self._hides = hiding and bool(heartbeats)
        self._fork_server.needed = self._is_restart = True
        self._reached_run = bool(heartbeats)
        if heartbeats and heartbeats[0].info.ending != "finished":
            self._folders = max(self._folders, heartbeats[0].info.folders, key=len)
        self._uses_library = self._uses_library or bool(heartbeats)
        self._progressed = (
            run_dir.newest_checkpoint() != saved if self._uses_library else time.time() - began > _LONG_LIFE
        )
        self._ever_progressed = self._ever_progressed or self._progressed
        output = run_dir.log.tail.decode(errors="replace")
        oom_killed = monitor.memory.oom_kills() > oom_kills
        ending = classify(status, heartbeats, output, oom_killed=oom_killed, awaits_peers=self._options.nnodes > 1)
        if monitor.hung_for:
            ending = Exit("crashed", 1, "hang", None, _stuck(heartbeats), units.duration(monitor.hung_for))
        if ending.cause == "peer" and (event := run_dir.verdict_elsewhere(began)):
            say(f"The run has ended on another machine: {event.get('message') or event.get('error')}")
            ending = Exit("halted", 3) if event["event"] == "halted" else Exit("failed", 1)
        stacks = child.stacks()
        if stacks and ending.kind == "crashed":
            write_stderr("\n" + units.printable(shortened(stacks)) + "\n")
            run_dir.log.write(stacks.encode() + b"\n")
        _, fatal, printed = output.rpartition("Fatal Python error")
        return ending, stacks or (fatal + printed)[:30_000] * bool(fatal)

    def _hide_files(self) -> bool:
        """Gets a script past its refusal of a folder that is not empty, or past its own half-written checkpoint."""
        folder = self._run_dir.folder
        if folder is None or (batch := script_files.hide(folder, restarted=self._is_restart)) is None:
            return False
        message = (
            f"The script failed before it reached its run ({self._last_line()}). It is tried once more without "
            f"{batch.summary()}, which it wrote in an earlier attempt, and gets that back when the run resumes."
        )
        self._run_dir.record("notice", message)
        return True

    def _last_line(self) -> str:
        lines = self._run_dir.log.tail.decode(errors="replace").strip().splitlines()
        errors = [line for line in lines if re.match(r"(\[rank\d+\]: )?[\w.]*(Error|Exception)\b", line)]
        return "".join((errors or lines)[-1:])[:300].rstrip(".")

    def _report_crash(self, crash: Exit, stacks: str, delay: float | None) -> None:
        history, victim = self._history, crash.victim
        who = f"Rank {victim.info.rank}" if victim and victim.info.world > 1 else "The trainer"
        place = {"step": victim.step, "epoch": victim.epoch, "batch": victim.batch} if victim else {}
        message = f"{who} {crash.describe()}"
        message += " at step {step:,} (epoch {epoch:,}, batch {batch:,}).".format(**place) if place else "."
        if delay is not None:
            saved = self._run_dir.newest_checkpoint()
            message += (
                " Restarting" + (f" from {saved}" if saved else "") + (f" in {units.duration(delay)}" if delay else "")
            )
            message += f"; that is {history.stalls} of the {self._options.max_restarts} allowed without progress."
            if crash.in_a_batch and crash.step == history.careful_step and not history.suspects:
                message += " It died at this step before, so the next attempt tries the samples one at a time."
        if not self._uses_library:
            self._run_dir.settle_for_default()
            assert self._run_dir.folder is not None
            message += self._saves.keep(self._fork_server.channel, self._run_dir.folder)
            is_told = not self._options.attach or len(history.crashes) > 1
            if not (is_told or launch.uses_onward(self._command) or self._run_dir.newest_checkpoint()):
                message += f" {launch.without_checkpoints(self._command, self._options)}"
        # The trainer has recorded an error that it lived to see.
        event = "restarting" if victim and victim.info.ending not in (None, "finished") else "crashed"
        facts = {"cause": crash.cause, "signal": crash.signal, "stacks": stacks, "restarted": delay is not None}
        self._run_dir.record(event, message, aloud=True, **place, **facts)

    def _give_up(self, crash: Exit) -> int:
        history = self._history
        recent = history.crashes[-history.stalls :]
        same = len(recent) > 1 and len({one.step for one in recent}) == 1 and crash.step is not None
        advice = {
            "out-of-memory": "Use less memory (a smaller batch, fewer workers), or ask for more.",
            "peer": "See that every machine is up, and can reach --rdzv-endpoint.",
            "hang": "The stacks above show where it waits. If that is only slow, raise --hang-timeout.",
        }.get(crash.cause, "The output above shows where.")
        message = (
            f"Halted: {units.count(history.stalls, 'attempt')} in a row ended without progress, and the last "
            f"{crash.describe()}. "
            + (f"Each died at step {crash.step:,}, and no sample is to blame. " if same else "")
            + (history.summary() or advice)
        )
        if self._run_dir.newest_checkpoint():
            message += (
                f" The checkpoints are kept, and {naming.resuming_command(self._asked, self._folders)} tries again."
            )
        else:
            message += f" Onward has no checkpoint of this script.{self._saves.put_furthest_back()}"
        place = {"step": crash.victim.step, "epoch": crash.victim.epoch} if crash.victim else {}
        self._run_dir.record("halted", message, aloud=True, **place)
        return 3

    def _conclude(self, ending: Exit) -> int:
        monitor, run_dir = self._monitor, self._run_dir
        noted = ending.victim.info.ending if ending.victim else None
        code = ending.exit_code
        if (
            monitor.stop
            and ending.kind in ("stopped", "crashed", "failed")
            and noted not in ("bug", "usage", "stopped")
        ):
            # A trainer that was cut off in mid-run has not saved, which 128+N would claim.
            code = 1 if ending.victim and noted != "finished" else 128 + monitor.stop
            if run_dir.folder is not None and (
                self._uses_library or not launch.uses_onward(self._command) or run_dir.folder.journal.exists()
            ):
                run_dir.record("stopped", step=ending.step, signal=signal.Signals(monitor.stop).name, saved=False)
            else:  # it never got as far as a run
                run_dir.leave_no_trace()
        elif not self._uses_library and code == 2:
            run_dir.leave_no_trace()
        elif not self._uses_library and run_dir.newest_checkpoint() is None:
            event = {"done": "finished", "stopped": "stopped"}.get(ending.kind, "crashed")
            run_dir.record(event, aloud=False, **({"error": f"The command exited with code {code}."} if code else {}))
        elif (
            not self._reached_run and ending.kind == "failed" and run_dir.newest_checkpoint() and self._history.crashes
        ):
            last = run_dir.log.tail.decode(errors="replace").strip()
            error = f"The restart ended with code {code} before it reached its run: {self._last_line()}."
            run_dir.record("crashed", kind="bug", error=error, traceback=last[-8000:])
        if summary := self._history.summary():
            run_dir.record("summary", summary)
        if ending.kind == "done" and self._reached_run and (finished := run_dir.last_save("finished")):
            crashes = len(self._history.crashes)
            after = f", after {crashes:,} crash{'es' * (crashes > 1)}" if crashes else ""
            say(f"The run has finished, at step {finished.get('step', 0):,}{after}.", logging.INFO)
        preempted = (
            monitor.stop == signal.SIGUSR1
            or monitor.out_of_time == "job"
            or (noted == "stopped" and code == 128 + signal.SIGUSR1)
        )
        if preempted and ending.kind != "done" and noted not in ("bug", "usage", "halted", "finished"):
            self._requeue()
        return code

    def _requeue(self) -> None:
        if not (slurm.job() and self._options.requeue and slurm.is_first_task()):
            return
        if self._uses_library and not self._ever_progressed:
            self._run_dir.record("warning", "The job is not requeued, since it saved nothing new. Give it more time.")
            return
        if self._run_dir.folder is not None:
            self._run_dir.record("requeued", f"Requeueing Slurm job {slurm.job()}.", job=slurm.job())
        if problem := slurm.requeue():
            self._run_dir.record("warning", f"Slurm did not requeue the job: {problem}. Submit it again to resume.")


def _stuck(heartbeats: list[HeartbeatReading]) -> HeartbeatReading | None:
    """Returns the rank under suspicion among those that stand still, or else the one that is furthest behind."""
    return min(
        heartbeats, key=lambda p: (not p.info.suspect, p.step, p.phase != Activity.LOADING, p.beats), default=None
    )
