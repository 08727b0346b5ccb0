"""`Saves`: keeping a script's own saves from ending its run on a full disk, or from spoiling its last good file."""

from __future__ import annotations

import io
import os
import shutil
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from onward.drivers.framework.outputs import insist, is_full_disk
from onward.outputs import diversion, watch
from onward.outputs.scope import is_model
from onward.outputs.wrapping import busy
from onward.rundir.set_aside import shown
from onward.session.session import Phase, Session
from onward.utils.log import say

_RETRY_AFTER = 5.0
_MOST_WAITING = 2
"""They wait in memory."""


def _previous(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name[:200]}.previous")


class Saves:
    """A model that is being replaced stays beside its place until the new one is whole.

    What the disk refuses during a training waits in memory. After it, the script waits.

    Args:
        patience: How long to wait for room.
    """

    def __init__(self, patience: float) -> None:
        self.session: Session[Any] | None = None
        self._watch, self._patience = watch.current(), patience
        self._kept: set[str] = set()
        self._is_saving, self._tried_at = False, 0.0
        self._watch.before_replacing, self._watch.after_writing = self._keep, self._release
        self._watch.before_reading = self._write_now

    def _keep(self, path: str) -> None:
        self._watch.unwritten.pop(path, None)
        with busy(), suppress(OSError):
            status = os.lstat(path)
            if path not in self._kept and stat.S_ISREG(status.st_mode) and status.st_size and os.access(path, os.W_OK):
                Path(draft := f"{_previous(path)}.new").touch()
                shutil.copymode(path, draft)
                os.replace(path, _previous(path))
                self._kept.add(path)
                os.replace(draft, path)

    def _release(self, path: str) -> None:
        """On the way to a checkpoint's place, what the script saves is what it has saved before."""
        if path in self._kept and not self._is_saving:
            if self.session is not None and self.session.phase is Phase.SEEKING:
                self._put_back(path)
                return
            self._kept.remove(path)
            with busy(), suppress(OSError):
                os.unlink(_previous(path))

    def _put_back(self, path: str) -> None:
        with busy(), suppress(OSError):
            os.replace(_previous(path), path) if path in self._kept else os.truncate(path, 0)
        self._kept.discard(path)

    def save(self, write: Callable[[Any], None], file: Any) -> None:
        """Does as `torch.save`, which `write` calls."""
        name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
        with busy():
            path = diversion.on_disk(os.path.realpath(name)) if isinstance(name, str | os.PathLike) else None
        if path is None or not (name is file or (isinstance(file, io.BufferedWriter) and not file.tell())):
            return write(file)
        with busy():
            if name is file and is_model(path) and (aside := self._watch.place_instead(path)):
                return write(aside)
        if not self._try(lambda: write(file), path, file):
            write(data := io.BytesIO())
            self._watch.unwritten[path] = data.getvalue()
            self._write_now(path) if self.session is None else self._announce(path)
        return None

    def _try(self, write: Callable[[], Any], path: str, file: Any = None) -> bool:
        is_open, self._is_saving = isinstance(file, io.IOBase), True
        try:
            self._keep(path) if not is_open else None
            write()
            file.flush() if is_open else None
        except BaseException as error:
            self._put_back(path)
            if not (isinstance(error, Exception) and is_full_disk(error)):
                raise
            if is_open:  # the script will close it, and flush what is left
                os.dup2(nowhere := os.open(os.devnull, os.O_WRONLY), file.fileno())
                os.close(nowhere)
            return False
        finally:
            self._is_saving = False
            with busy():
                self._watch.wrote(path) if not is_open else None
        return True

    def _announce(self, path: str) -> None:
        assert self.session is not None
        waiting, step, self._tried_at = self._watch.unwritten, self.session.position.step, time.monotonic()
        free = f"{shutil.disk_usage(os.path.dirname(path)).free:,}"
        message = (
            f"Step {step:,}: the disk has no room for the script's {shown(path)} ({len(waiting[path]):,} bytes, with "
            f"{free} free). Training goes on, any earlier file is whole, and this one is written once there is room."
        )
        if len(waiting) > _MOST_WAITING:
            del waiting[oldest := next(iter(waiting))]
            message += f" {shown(oldest)} is given up."
        self.session.records.journal.record("warning", message, step=step, own=True)

    def _write(self, path: str) -> bool:
        data = self._watch.unwritten[path]
        with busy():
            if os.path.exists(path) and not self._try(lambda: Path(path).write_bytes(data), path):
                self._watch.unwritten[path] = data
                return False
        self._watch.unwritten.pop(path, None)
        return True

    def retry(self, *, at_once: bool = False) -> None:
        if self._watch.unwritten and (at_once or time.monotonic() - self._tried_at > _RETRY_AFTER):
            self._tried_at = time.monotonic()
            for path in filter(self._write, list(self._watch.unwritten)):
                say(f"The script's {shown(path)} has now been written.")

    def _write_now(self, path: str) -> None:
        def write() -> None:
            if not self._write(path):
                raise OSError("No space left on device")

        if path in self._watch.unwritten:
            insist(write, f"the script's {shown(path)}", self._patience, self.session)

    def finish(self) -> None:
        """Waits for room for all that is waiting."""
        for path in list(self._watch.unwritten):
            self._write_now(path)
