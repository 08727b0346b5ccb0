"""`ModelCheckpoint`'s files, on a disk that may be full."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from onward.drivers.framework import outputs
from onward.drivers.framework.driver import AttachedDriver
from onward.drivers.framework.joint_writes import write_together
from onward.drivers.lightning.progress import is_a
from onward.utils.patching import Patches

METHODS = ("_save_topk_checkpoint", "_save_last_checkpoint")


def folders(trainer: Any) -> list[str]:
    return [str(one.dirpath) for one in trainer.checkpoint_callbacks if getattr(one, "dirpath", None)]


def is_own(trainer: Any, path: Any) -> bool:
    """Tells whether a checkpoint lies where this training saves its own."""
    logged = [one.root_dir for one in trainer.loggers if getattr(one, "root_dir", None)]
    return any(outputs.is_inside(path, folder) for folder in folders(trainer) + logged)


class ModelFiles:
    """Passes over a file that does not fit, and waits for room for one of the best by a monitored value."""

    def __init__(self, trainer: Any, driver: AttachedDriver, patches: Patches) -> None:
        self._joint = is_a(trainer.strategy, "DeepSpeedStrategy", "FSDPStrategy", "ModelParallelStrategy")
        self._trainer, self._driver, self._needed, self._failed = trainer, driver, True, False
        patches.wrap(trainer._checkpoint_connector, "dump_checkpoint", self._dump)
        patches.wrap(trainer.strategy, "save_checkpoint", self._write)
        patches.wrap(trainer.strategy, "remove_checkpoint", self._remove)
        for callback in (one for one in trainer.callbacks if is_a(one, "ModelCheckpoint")):
            patches.wrap(
                callback, "_save_topk_checkpoint", functools.partial(self._save, callback, bool(callback.monitor))
            )
            patches.wrap(callback, "_save_last_checkpoint", functools.partial(self._save, callback, False))

    def _save(self, callback: Any, needed: bool, save: Callable[..., Any], *given: Any, **named: Any) -> None:
        if self._driver.session.ranks.comm.world > 1:
            self._driver.settle()
        before, self._needed = {key: copy.copy(value) for key, value in callback.state_dict().items()}, needed
        try:
            save(*given, **named)
            if self._driver.session.ranks.comm.any(self._failed):
                callback.load_state_dict(before)
        finally:
            self._needed, self._failed = True, False

    def _dump(self, dump: Callable[..., Any], *given: Any, **named: Any) -> Any:
        if self._driver.session.ranks.comm.world == 1:  # a script may save from one rank, where no vote can be held
            self._driver.settle()
        return dump(*given, **named)

    def _write(self, write: Callable[..., Any], checkpoint: Any, path: Any, *given: Any, **named: Any) -> None:
        session, strategy = self._driver.session, self._trainer.strategy

        def alone() -> None:
            write(copy.copy(checkpoint), path, *given, **named)  # a sharded strategy takes entries out of it

        call = functools.partial(write_together, alone, session.ranks.comm, strategy.model) if self._joint else alone
        if self._needed:
            together = session.ranks.comm if self._joint else None
            outputs.insist(call, str(path), session.settings.policy.disk_wait, session, together)
        elif not outputs.attempt(call, str(path), self._driver):
            with suppress(OSError):
                strategy.remove_checkpoint(path) if self._joint else os.unlink(path)
            self._failed = True

    def _remove(self, remove: Callable[..., Any], *given: Any, **named: Any) -> None:
        if not self._failed:
            remove(*given, **named)
