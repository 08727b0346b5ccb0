"""steps/: each step's samples, at four bytes each, and the few numbers that are its fingerprint.

Each rank begins a file whenever it starts from a checkpoint, and never changes an earlier one. A later file takes the
place of the earlier ones from its first step on.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
import json
import math
import mmap
import operator
import os
import re
import struct
import zlib
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onward.rundir.layout import Folder

_MAGIC = b"\xa7\x5e"
_HEAD = struct.Struct("<2sBIqI")
"""The magic bytes, the kind, the payload's length, the step, and the CRC-32 of the step and the payload."""
_SOURCE, _RESULT = struct.Struct("<I"), struct.Struct("<dddQ?IIIddI")
_IN_A_RESULT = (
    "loss", "norm", "rate", "batch", "applied", "quarantine_lines", "rollback_lines", "random", "gradient", "weights",
    "on_device",
)  # fmt: skip
_IN_FORMAT_3 = struct.Struct("<dddQ?")
INDICES, LABELS, RESULT, NAMES, UNFINISHED = range(5)
COMPARED = 1 << 14
"""How many steps of a replay are compared with their first run."""
_NAME = re.compile(r"(\d+)-(\d+)-from-(\d+)-rank-(\d+)\.bin")
_LARGEST_NAMES = 1 << 28
Sample = tuple[int | None, str]


def next_attempt(folder: Folder, mirrored: Iterable[str] = ()) -> int:
    names = [*(path.name for path in folder.steps.glob("*")), *(name.rpartition("/")[2] for name in mirrored)]
    return 1 + max((int(match[1]) for match in map(_NAME.fullmatch, names) if match), default=0)


def _record(kind: int, step: int, payload: bytes) -> bytes:
    return _HEAD.pack(_MAGIC, kind, len(payload), step, zlib.crc32(payload, step & 0xFFFFFFFF)) + payload


def _packed(value: Any) -> bytes:
    return zlib.compress(json.dumps(value, separators=(",", ":")).encode(), 1)


@dataclass
class StepRecord:
    """One rank's step. What is not known is NaN."""

    step: int
    rank: int
    samples: list[tuple[int | None, int | None, str | None]] = field(default_factory=list)
    """For each: the source's number, the index, and the name unless `names_of` has it."""
    loss: float = math.nan
    norm: float = math.nan
    rate: float = math.nan
    batch: int = 0
    """A digest of some of the batch's values."""
    applied: bool | None = None
    """None if the step never ended."""
    quarantine_lines: int | None = None
    rollback_lines: int | None = None
    """How many decisions had been recorded. A later one may have changed the step on purpose."""
    random: int = 0
    gradient: float = math.nan
    weights: float = math.nan
    """Negative if they were probed straight after the update, and not at the end of the step."""
    on_device: int = 0
    """In the step after a checkpoint, a digest of what the devices hold of the batch, and of their random state."""

    def fingerprint(self) -> bytes:
        return _RESULT.pack(*_result_of(self))

    def take(self, fingerprint: bytes) -> None:
        layout = _IN_FORMAT_3 if len(fingerprint) <= _IN_FORMAT_3.size else _RESULT
        with suppress(struct.error):
            vars(self).update(zip(_IN_A_RESULT, layout.unpack(fingerprint.ljust(layout.size, b"\0")), strict=False))


_result_of = operator.attrgetter(*_IN_A_RESULT)


class StepLog:
    """Writes one rank's records. They are not synced, and what a full disk refuses is lost."""

    def __init__(self, folder: Folder, attempt: int, rank: int) -> None:
        self._folder, self._attempt, self._rank, self._count = folder, attempt, rank, 0
        self._path: str | None = None
        self._descriptors: dict[str, int] = {}
        self._waiting: list[bytes | StepRecord] = []
        """A record that is awaited holds up those after it, since a file is in the order of steps."""
        self.unfinished: StepRecord | None = None
        """The present step, as far as it has got. It is written only if there is a flush before its end."""
        self._awaited: deque[StepRecord] = deque(maxlen=4)
        self._named: dict[int, bytearray] = {}
        """For each source, a bit for each sample whose name has been written."""

    def begin(self, step: int) -> None:
        """Starts a file, which replaces all that is on record from that step on."""
        self.close()
        self._count += 1
        self._path = f"{self._folder.steps}/{self._attempt:06d}-{self._count:03d}-from-{step}-rank-{self._rank}.bin"

    def earlier(self, step: int) -> dict[int, StepRecord]:
        """Returns the fingerprints that are on record from that step on, unless only the mirror has the latest."""
        self.flush()
        if next_attempt(self._folder) < self._attempt:
            return {}
        found = itertools.islice(read(self._folder, step, samples=False, rank=self._rank, unfinished=True), COMPARED)
        return {one.step: one for one in found if one.quarantine_lines is not None}

    def replace_earlier(self) -> None:
        """Has the present file take the earlier ones' place now, and not with its first step."""
        if self._path is not None:
            self._write(self._path, b"")

    def _write(self, path: str, data: bytes) -> None:
        try:
            if (descriptor := self._descriptors.get(path)) is None:
                self._folder.steps.mkdir(exist_ok=True)
                descriptor = self._descriptors[path] = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            os.write(descriptor, data)
        except OSError:
            return

    def note_indices(
        self, step: int, source: str, indices: Sequence[Any], name_of: Callable[[int], str] | None
    ) -> bool:
        """Records a batch's samples, and the names that are new. Returns False if they are no 32-bit numbers."""
        try:
            packed, number = array("I", indices), zlib.crc32(source.encode(errors="replace"))
        except (TypeError, OverflowError):
            return False
        if name_of is not None and packed and self._path is not None:
            seen = self._named.setdefault(number, bytearray())
            seen += bytes(max(0, max(packed) // 8 + 1 - len(seen)))
            if new := {
                index: name_of(slot) for slot, index in enumerate(packed) if not seen[index >> 3] >> (index & 7) & 1
            }:
                for index in new:
                    seen[index >> 3] |= 1 << (index & 7)
                names = f"{self._folder.steps}/{self._attempt:06d}-rank-{self._rank}.names"
                self._write(names, _record(NAMES, number, _packed(new)))
        self._waiting.append(_record(INDICES, step, _SOURCE.pack(number) + packed.tobytes()))
        return True

    def note_labels(self, step: int, labels: list[Sample]) -> None:
        self._waiting.append(_record(LABELS, step, _packed(labels)))

    def note_result(self, record: StepRecord) -> None:
        self._waiting.append(record)
        self.unfinished = None

    def expect_late(self, record: StepRecord) -> None:
        """Notes that its loss and norm have yet to come from a device."""
        self._awaited.append(record)

    def note_late(self, step: int, numbers: tuple[float, float] | None) -> None:
        """Takes its loss and norm, or None if a scaler has skipped its update."""
        for one in [one for one in self._awaited if one.step == step]:
            if numbers is None:
                one.applied = False
            else:
                one.loss, one.norm = numbers
            self._awaited.remove(one)

    def flush(self, *, waits_from: float = math.inf) -> None:
        """Writes the records, up to the first from that step on whose numbers have yet to come."""
        if (record := self.unfinished) is not None:
            self._waiting.append(_record(UNFINISHED, record.step, record.fingerprint()))
        ready, self.unfinished = [], None
        for one in self._waiting:
            if isinstance(one, StepRecord) and one.step >= waits_from and one in self._awaited:
                break
            ready.append(_record(RESULT, one.step, one.fingerprint()) if isinstance(one, StepRecord) else one)
        del self._waiting[: len(ready)]
        if ready and self._path is not None:
            self._write(self._path, b"".join(ready))

    def close(self) -> None:
        self.flush()
        self._awaited.clear()
        while self._descriptors:
            with suppress(OSError):
                os.close(self._descriptors.popitem()[1])


@contextmanager
def _mapped(path: Path) -> Iterator[Any]:
    with open(path, "rb") as file:
        if not os.fstat(file.fileno()).st_size:
            yield b""
            return
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield data


def _records(data: Any, start: int = 0) -> Iterator[tuple[int, int, int, bytes]]:
    """Yields the offset, the kind, the step and the payload of each whole record from `start` on."""
    while 0 <= (start := data.find(_MAGIC, start)) <= len(data) - _HEAD.size:
        _, kind, length, step, checksum = _HEAD.unpack_from(data, start)
        end = start + _HEAD.size + length
        plausible = kind <= UNFINISHED and 0 <= step < 1 << 40 and end <= len(data)
        if plausible and zlib.crc32(payload := data[start + _HEAD.size : end], step & 0xFFFFFFFF) == checksum:
            yield start, kind, step, payload
            start = end
        else:
            start += 1


def _offset_of(data: Any, step: int) -> int:
    def step_at(offset: int) -> int:
        return next((found for _, _, found, _ in _records(data, offset)), step)

    return bisect.bisect_left(range(len(data)), step, key=step_at)


def _unpacked(payload: bytes) -> Any:
    with suppress(ValueError, zlib.error, RecursionError):
        return json.loads(zlib.decompressobj().decompress(payload, _LARGEST_NAMES))
    return {}


def _stretches(folder: Folder) -> list[tuple[int, float, dict[int, Path]]]:
    """Returns the steps for which each start's files hold, with those files by rank, earliest first."""
    starts: dict[tuple[int, ...], dict[int, Path]] = {}
    for path in folder.steps.glob("*.bin"):
        if match := _NAME.fullmatch(path.name):
            starts.setdefault(tuple(map(int, match.groups()[:3])), {})[int(match[4])] = path
    found, end = [], math.inf
    for key in sorted(starts, reverse=True):
        if key[2] < end:
            found.append((key[2], end, dict(sorted(starts[key].items()))))
            end = key[2]
    return found[::-1]


def _read_file(
    path: Path, rank: int, first: int, end: float, *, samples: bool, unfinished: bool = False
) -> Iterator[StepRecord]:
    with _mapped(path) as data:
        record = None
        for _, kind, step, payload in _records(data, _offset_of(data, first)):
            if step >= end:
                break
            if record is None or record.step != step:
                yield from filter(None, [record])
                record = StepRecord(step, rank)
            if kind == RESULT or (kind == UNFINISHED and unfinished):
                record.take(payload)
            elif kind == INDICES and samples and payload and len(payload) % 4 == 0:
                source, *indices = array("I", payload)
                record.samples += [(source, index, None) for index in indices]
            elif kind == LABELS and samples:
                record.samples += [(None, index, str(name)) for index, name in _unpacked(payload)]
        yield from filter(None, [record])


def read(
    folder: Folder,
    first: int = 0,
    end: float = math.inf,
    *,
    samples: bool = True,
    rank: int | None = None,
    unfinished: bool = False,
) -> Iterator[StepRecord]:
    """Yields the records of the steps from `first` up to `end`, in the order of steps and ranks."""
    for begins, ends, files in _stretches(folder):
        if first < ends and begins < end:
            ranks = [
                _read_file(path, one, max(first, begins), min(end, ends), samples=samples, unfinished=unfinished)
                for one, path in files.items()
                if rank in (None, one)
            ]
            yield from heapq.merge(*ranks, key=lambda record: (record.step, record.rank))


def latest(folder: Folder) -> StepRecord | None:
    """Returns the first rank's last step that has ended."""
    for begins, ends, files in reversed(_stretches(folder)):
        if 0 in files:
            with _mapped(files[0]) as data:
                tail = _records(
                    data, max(0, (len(data) if ends == math.inf else _offset_of(data, int(ends))) - (1 << 18))
                )
                last = max((step for _, kind, step, _ in tail if kind == RESULT and step < ends), default=None)
            if last is not None and last >= begins:
                return next(_read_file(files[0], 0, last, last + 1, samples=False), None)
    return None


def names_of(folder: Folder, wanted: set[tuple[int, int]]) -> dict[tuple[int, int], str]:
    """Returns the names of those samples that have one, by source and index."""
    found: dict[tuple[int, int], str] = {}
    for path in sorted(folder.steps.glob("*.names"), reverse=True):
        with _mapped(path) as data:
            for _, _, source, payload in _records(data):
                if len(found) == len(wanted):
                    return found
                for index, name in _unpacked(payload).items():
                    if (source, int(index)) in wanted:
                        found.setdefault((source, int(index)), str(name))
    return found


def copy_until(folder: Folder, target: Folder, step: int) -> None:
    """Gives another folder the names, and the records of the steps before `step`."""
    target.steps.mkdir(exist_ok=True)
    paths = [path for begins, _, files in _stretches(folder) if begins < step for path in files.values()]
    for path in [*paths, *folder.steps.glob("*.names")]:
        with _mapped(path) as data, open(target.steps / path.name, "wb") as copy:
            end = len(data) if path.suffix == ".names" else next(_records(data, _offset_of(data, step)), [len(data)])[0]
            copy.writelines(data[start : min(end, start + (1 << 24))] for start in range(0, end, 1 << 24))
