"""`Reads`: the files that a script has read, which tell whether it has resumed from one of its own."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from onward.channel.heartbeat import CHANNEL
from onward.outputs.scope import is_model
from onward.rundir.ledger import Entry, When

READS = "models-read"
"""A file in the supervisor's channel, which names the models that the attempt has read."""
_MOST = 10_000


class Reads:
    """Finding a real path asks the disk about each of its folders, so a dataset's samples are passed over.

    Outside a training every model is noted, since the script's checkpoint may come after any number of data files.
    """

    def __init__(self) -> None:
        self.models: set[str] = set()
        self._others: set[str] = set()
        self._names = {when: set[str]() for when in When}

    def wants(self, name: str, when: When) -> bool:
        """Tells whether a read under this name, as the script has given it, is to be noted."""
        if when == When.DURING and not is_model(name):
            return False
        if getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None):
            return False
        if is_new := len(names := self._names[when]) < _MOST and name not in names:
            names.add(name)
        return is_new or (when != When.DURING and is_model(name))

    def note(self, name: str, path: str, when: When, *, is_written: bool) -> None:
        """Takes the real `path`. Another file that this process has written tells nothing of an earlier attempt."""
        if not is_model(name):
            self._others.update([] if is_written else [path])
        elif path not in self.models:
            self.models.add(path)
            if when == When.BEFORE and len(self.models) <= _MOST and (channel := os.environ.get(CHANNEL)):
                with suppress(OSError), open(Path(channel, READS), "ab") as file:
                    file.write(os.fsencode(path) + b"\0")

    def own_checkpoints(self, entries: Mapping[str, Entry]) -> list[str]:
        """Returns those that the run with this ledger has saved. A log is none, nor a result from after its end."""
        return sorted(
            path
            for path, one in entries.items()
            if (one.when and path in self.models) or (one.when == When.DURING and not one.log and path in self._others)
        )
