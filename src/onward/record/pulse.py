"""What a trainer is doing right now, in a small shared file that its supervisor reads, even after a crash."""

from __future__ import annotations

import enum
import faulthandler
import json
import mmap
import multiprocessing
import os
import re
import signal
import struct
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from onward.record.lines import AppendLog, Record

CHANNEL = "ONWARD_CHANNEL"
"""Names the supervisor's private folder on this machine."""
DUMP_STACKS = signal.SIGURG
"""Ignored by default, so it is harmless to a process that has not asked for it."""

_BEAT = struct.Struct("<6q")
_SIZE = 1 << 16


_READ_AT_IMPORT = re.compile(
    "G?OMP_|KMP_(?!DUPL|INIT_AT)|MKL_|OPENBLAS|(ONE)?DNN|ATEN_|(PY)?TORCH(?!INDUCTOR_CACHE)|CUDA_VIS|HIP_|NPY_"
)


def import_facts(torch_file: str) -> int:
    """Equal in two processes if importing torch did the same in both."""
    settings = sorted(item for item in os.environ.items() if _READ_AT_IMPORT.match(item[0]))
    return zlib.crc32(ascii([torch_file, settings]).encode())


def read_orders() -> dict[str, Any]:
    """What the supervisor, if there is one, asks of this attempt."""
    if channel := os.environ.get(CHANNEL):
        with suppress(OSError, ValueError):
            return dict(json.loads(Path(channel, "orders.json").read_bytes()))
    return {}


class Phase(enum.IntEnum):
    OUTSIDE = 0
    """The user's code before, between or after the loops, or at an epoch's head or tail."""
    LOADING = 1
    STEPPING = 2
    SAVING = 3
    WAITING = 4
    """For room or for storage to come back, under a budget of its own."""
    ENDED = 5
    BODY = 6
    """In the loop's body but outside `run.step`, where a script may validate."""

    @property
    def has_a_batch(self) -> bool:
        return self in (Phase.LOADING, Phase.STEPPING, Phase.BODY)


@dataclass(frozen=True)
class Reading:
    pid: int
    beats: int
    phase: Phase
    step: int
    epoch: int
    batch: int
    notes: dict[str, Any]


class Pulse:
    """The trainer's end. Without a supervisor it does nothing."""

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._stacks: IO[bytes] | None = None
        self._events: AppendLog | None = None
        self._pid = os.getpid()
        self._beats = 0
        self._place = (0, 0, 0)
        self._phase = Phase.OUTSIDE
        self._notes: dict[str, Any] = {}
        self.orders: dict[str, Any] = {}

    def connect(self, rank: int, **notes: Any) -> None:
        if not (channel := os.environ.get(CHANNEL)):
            return
        # A killed loader worker leaves its socket behind. Here the supervisor clears it away.
        multiprocessing.current_process()._config["tempdir"] = channel  # type: ignore[attr-defined]
        self._events = AppendLog(Path(channel, "events.jsonl"))
        self.orders = read_orders()
        with suppress(OSError):
            with open(Path(channel, f"pulse-{rank}"), "w+b") as file:
                file.write(bytes(_SIZE))  # real blocks: writing to a mapped hole on a full disk is a SIGBUS
                file.flush()
                self._memory = mmap.mmap(file.fileno(), _SIZE)
            self._stacks = open(Path(channel, f"stacks-{rank}"), "ab")  # noqa: SIM115
            faulthandler.enable(self._stacks, all_threads=True)
            faulthandler.register(DUMP_STACKS, self._stacks, all_threads=True)
        self.note(rank=rank, **notes)
        self.beat(Phase.OUTSIDE)

    def move(self, phase: Phase, step: int, epoch: int, batch: int) -> None:
        self._place = (step, epoch, batch)
        self.beat(phase)

    def beat(self, phase: Phase | None = None) -> None:
        if self._memory is not None and os.getpid() == self._pid:  # a forked child shares the memory
            self._beats += 1
            if phase is not None:
                self._phase = phase
            _BEAT.pack_into(self._memory, 0, self._pid, self._beats, self._phase, *self._place)

    def relay(self, event: Record) -> None:
        if self._events is not None and event["event"] not in ("saved", "load_retried"):
            self._events.append(event)

    def note(self, **notes: Any) -> None:
        """Facts that the supervisor should find if this process dies the next instant."""
        self._notes.update(notes)
        text = json.dumps(self._notes).encode() + b"\0"
        if self._memory is not None and len(text) <= _SIZE - _BEAT.size:
            self._memory[_BEAT.size : _BEAT.size + len(text)] = text


def read_pulses(channel: Path) -> list[Reading]:
    readings = []
    for path in sorted(channel.glob("pulse-*")):
        with suppress(OSError, ValueError, struct.error):
            data = path.read_bytes()
            pid, beats, phase, step, epoch, batch = _BEAT.unpack_from(data)
            notes = json.loads(data[_BEAT.size :].partition(b"\0")[0])
            if pid:
                readings.append(Reading(pid, beats, Phase(phase), step, epoch, batch, notes))
    return readings
