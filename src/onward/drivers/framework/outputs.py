"""Writing a script's own files on a disk that may be full."""

from __future__ import annotations

import errno
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onward.channel.heartbeat import Activity
from onward.distributed.comm import Communicator
from onward.drivers.framework.driver import AttachedDriver
from onward.errors import Halt, Stopped, one_line
from onward.session.session import Session
from onward.utils import units
from onward.utils.log import say

# torch.save and safetensors do not raise an OSError.
_FULL = re.compile(r"No space left|quota exceeded|File too large|file write failed|unexpected pos", re.IGNORECASE)
_PAUSE = 2.0


def is_full_disk(error: BaseException | None) -> bool:
    if error is None:
        return False
    own = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or _FULL.search(str(error))
    return bool(own) or is_full_disk(error.__cause__ or error.__context__)


def attempt(write: Callable[[], Any], what: str, driver: AttachedDriver | None) -> bool:
    """Writes something that training can do without. Returns False, and says so, if the disk is full."""
    try:
        write()
    except Exception as error:
        if not is_full_disk(error):
            raise
        message = f"The disk has no room for {what}, and training goes on without it."
        if driver is None:
            say(message)
        else:
            driver.session.records.journal.once(what, "warning", message, step=driver.session.position.step, own=True)
        return False
    return True


def insist(
    write: Callable[[], Any], what: str, patience: float, session: Session[Any] | None = None,
    together: Communicator | None = None,
) -> Any:  # fmt: skip
    """Writes something that the script needs, and waits up to `patience` seconds for room, alone or `together`."""
    deadline, agree = None, together.all_reduce_max if together else list
    while True:
        try:
            return write()
        except Exception as error:
            if not is_full_disk(error):
                raise
            if deadline is None:
                deadline = time.monotonic() + patience
                say(f"The disk has no room for {what}. Waiting up to {units.duration(patience)} for some to be freed.")
            if agree([time.monotonic() >= deadline])[0]:
                raise Halt(f"The disk has no room for {what} ({one_line(error)}). Free some, and run again.") from None
        if session is not None:
            session.process.heartbeat.beat(Activity.WAITING)
            if number := agree([session.process.signals.received or 0])[0]:
                raise Stopped(number)
        time.sleep(_PAUSE)


def is_inside(path: Any, folder: Any) -> bool:
    """Tells whether a checkpoint that the script asks to resume from is in the folder of its own results."""
    return isinstance(path, str | os.PathLike) and Path(path).resolve().is_relative_to(Path(folder).resolve())
