"""A few numbers for each recent step, in a file of fixed size, to compare a replayed step with its first run."""

from __future__ import annotations

import math
import os
import struct
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

KEPT = 1 << 14
"""How many steps the file holds. A later step takes the place of an earlier one."""
_RECORD = struct.Struct("<qIIQIddddd")
_CHECKSUM = struct.Struct("<I")
_SIZE = _RECORD.size + _CHECKSUM.size


@dataclass
class Fingerprint:
    """What is not known is NaN. The order of the fields is the file's."""

    step: int
    quarantine_lines: int
    rollback_lines: int
    """How many decisions had been recorded. A later one may have changed the step on purpose."""
    samples: int
    random: int = 0
    rate: float = math.nan
    loss: float = math.nan
    norm: float = math.nan
    gradient: float = math.nan
    weights: float = math.nan
    """Negative if they were probed straight after the update, and not at the end of the step."""


class Fingerprints:
    """It is never synced, and errors are skipped: a lost fingerprint means only that a step is not compared."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None

    def _open(self) -> int:
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        return self._descriptor

    def write(self, fingerprint: Fingerprint) -> None:
        data = _RECORD.pack(*vars(fingerprint).values())
        with suppress(OSError):
            os.pwrite(self._open(), data + _CHECKSUM.pack(zlib.crc32(data)), fingerprint.step % KEPT * _SIZE)

    def read(self, step: int) -> Fingerprint | None:
        with suppress(OSError, struct.error):
            data = os.pread(self._open(), _SIZE, step % KEPT * _SIZE)
            found = Fingerprint(*_RECORD.unpack_from(data))
            if found.step == step and _CHECKSUM.unpack_from(data, _RECORD.size)[0] == zlib.crc32(data[: _RECORD.size]):
                return found
        return None

    def clear(self) -> None:
        with suppress(OSError):
            os.ftruncate(self._open(), 0)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)
