"""What to do when the trainer has ended. Pure decisions."""

from __future__ import annotations

import re
import signal
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from onward.channel.heartbeat import ROLLED_BACK, CarefulStep, Death, HeartbeatReading, RestartHints
from onward.errors import LOST_CONTACT
from onward.utils import units

_POLITE = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGQUIT, signal.SIGPIPE)
_FATAL = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE, signal.SIGKILL, signal.SIGTRAP)
_DEVICE_ERROR = re.compile(
    r"CUDA error: (?!out of memory)|device-side assert|illegal memory access|uncorrectable ECC|NCCL error"
    r"|CU(BLAS|DNN)_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR)|DataLoader worker \(pid.*(killed|exited unexpectedly)"
)
_FAILED_RANK = re.compile(r"failed \(exitcode: (-?\d+)\) local_rank: \d+ \(pid: (\d+)\)")
_SPAWNED_RANK = re.compile(r"ProcessExitedException: process (\d+) terminated with (?:signal (SIG\w+)|exit code (\d+))")
_EXCEPTION = re.compile(r"^(\[rank\d+\]: )?[\w.]*(Error|Exception)\b.*", re.MULTILINE)
_LONGEST_DELAY = 60.0


@dataclass(frozen=True)
class Exit:
    """How an attempt ended."""

    kind: str
    """One of "done", "stopped", "halted", "failed", "rolled back" and "crashed". The last two are restarted."""
    exit_code: int
    cause: str = ""
    """For a crash: "signal", "out-of-memory", "hang", "device", "worker", "ranks", "non-finite", "peer" or "exit"."""
    signal: str | None = None
    victim: HeartbeatReading | None = None
    detail: str = ""

    @property
    def step(self) -> int | None:
        return self.victim.step if self.victim else None

    @property
    def in_a_batch(self) -> bool:
        """Whether the data of `step` could be the cause."""
        if self.victim is None or self.cause == "peer":
            return False
        return self.victim.phase.has_a_batch or self.cause in ("device", "ranks")

    def describe(self) -> str:
        """Completes "the trainer ..."."""
        return {
            "signal": f"was killed by {self.signal}",
            "out-of-memory": "was killed by the kernel for lack of memory",
            "hang": f"made no progress for {self.detail}",
            "peer": "lost contact with another rank",
            "exit": f"exited with code {self.exit_code} without a word",
        }.get(self.cause, f"failed with {self.detail.rstrip('.')}")


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def classify(
    status: int,
    heartbeats: Sequence[HeartbeatReading],
    output: str,
    *,
    oom_killed: bool = False,
    awaits_peers: bool = False,
) -> Exit:
    """Tells how an attempt ended. What the trainers noted counts for more than the status, which launchers garble."""
    noted = {heartbeat.info.ending: heartbeat for heartbeat in heartbeats}
    if ROLLED_BACK in noted:
        return Exit(ROLLED_BACK, 1, victim=noted[ROLLED_BACK])
    if status == 0:
        return Exit("done", 0)
    silent = [heartbeat for heartbeat in heartbeats if heartbeat.info.ending is None]
    if launcher := _FAILED_RANK.search(output):
        status = int(launcher[1])
        silent.sort(key=lambda heartbeat: heartbeat.pid != int(launcher[2]))
    elif spawned := _SPAWNED_RANK.search(output[-2000:]):
        status = int(spawned[3] or -getattr(signal, spawned[2], signal.SIGKILL))
        silent.sort(key=lambda heartbeat: heartbeat.info.rank != int(spawned[1]))
    exit_code = status if status > 0 else 128 - status
    number = exit_code - 128
    for ending, kind, code in (("halted", "halted", 3), ("usage", "failed", 2), ("bug", "failed", 1)):
        if ending in noted:
            return Exit(kind, code, victim=noted[ending], detail=noted[ending].info.error)
    for cause in ("device", "ranks", "worker", "non-finite"):
        if cause in noted:
            return Exit("crashed", exit_code, cause, None, noted[cause], noted[cause].info.error)
    victim = silent[0] if silent else heartbeats[0] if heartbeats else None
    if "stopped" in noted and not silent and "peer" not in noted:
        own = noted["stopped"].info.error
        return Exit("stopped", int(own) if own.isdecimal() else exit_code, victim=noted["stopped"])
    if number in _FATAL or (status < 0 and (number not in _POLITE or silent)):
        cause = "out-of-memory" if oom_killed and number == signal.SIGKILL else "signal"
        return Exit("crashed", exit_code, cause, _signal_name(number), victim)
    if silent:
        return Exit("crashed", exit_code, "exit", None, victim)
    # A machine that restarts first can join another's dying attempt, and lose it again before any run is entered.
    lost_early = not heartbeats and (first := _EXCEPTION.search(output)) and LOST_CONTACT.search(first[0])
    if "peer" in noted or (awaits_peers and (lost_early or not launcher) and number not in _POLITE):
        return Exit("crashed", exit_code, "peer", None, victim)
    if number in _POLITE:
        return Exit("stopped", exit_code, victim=victim)
    last_lines = output.splitlines()[-30:]
    if not heartbeats and (line := next((line for line in reversed(last_lines) if _DEVICE_ERROR.search(line)), None)):
        return Exit("crashed", exit_code, "worker" if "DataLoader" in line else "device", detail=line.strip()[:300])
    return Exit("halted" if exit_code == 3 and heartbeats else "failed", exit_code, victim=victim)


@dataclass(frozen=True)
class RestartPolicy:
    """Decides from the crashes so far whether and when to restart, and what to tell the next attempt."""

    crashes: tuple[Exit, ...] = ()
    stalls: int = 0
    """Crashes in a row with no progress between them."""
    careful_step: int | None = None
    suspects: tuple[Death, ...] = ()
    """Who was being tried each time that a careful attempt died."""

    def deaths(self) -> list[Death]:
        """Returns the suspects under which the trainer has died twice, since once could be chance."""
        counts = Counter((one["rank"], one["call"], one["slot"]) for one in self.suspects)
        latest = {(one["rank"], one["call"], one["slot"]): one for one in self.suspects}
        return [suspect for key, suspect in latest.items() if counts[key] > 1]

    def after(self, crash: Exit, *, progressed: bool) -> RestartPolicy:
        careful, suspects = self.careful_step, self.suspects
        in_batches = [one for one in self.crashes if one.in_a_batch]
        if crash.in_a_batch and in_batches and in_batches[-1].step == crash.step != careful:
            careful, suspects = crash.step, ()
        if crash.victim and crash.in_a_batch and crash.step == careful and (suspect := crash.victim.info.suspect):
            verb = "hangs the trainer" if crash.cause == "hang" else f"kills the trainer, which {crash.describe()}"
            suspects = (*suspects, Death(**suspect, rank=crash.victim.info.rank, reason=verb))
        history = RestartPolicy((*self.crashes[-999:], crash), 1 if progressed else self.stalls + 1, careful, suspects)
        return replace(history, stalls=1) if len(history.deaths()) > len(self.deaths()) else history

    def hints(self) -> RestartHints:
        """Returns what the next attempt should know."""
        careful = None if self.careful_step is None else CarefulStep(step=self.careful_step, deaths=self.deaths())
        return RestartHints(self.crashes[-1].step if self.crashes else None, careful)

    def delay(self, max_restarts: int) -> float | None:
        """Returns how long to wait before restarting, or None if the budget is spent."""
        if self.stalls > max_restarts:
            return None
        return 0.0 if self.stalls == 1 else min(_LONGEST_DELAY, 0.5 * 2.0 ** min(self.stalls - 2, 10))

    def summary(self) -> str:
        native = [one for one in self.crashes if one.cause in ("signal", "device") and one.signal != "SIGKILL"]
        steps = Counter(one.step for one in native if one.step is not None)
        scattered = [one for one in native if one.step is not None and steps[one.step] == 1]
        if len(scattered) < 2:
            return ""
        where = units.some([f"{one.signal or 'a device error'} at step {one.step:,}" for one in scattered])
        return (
            f"{len(scattered)} crashes came at different steps ({where}), so they follow no sample. That points at "
            "hardware, a driver or a native library: test the memory, read the kernel's log, or try another machine."
        )
