"""Putting Onward in the place of `Trainer.train` and `Trainer.fit`, as soon as a script imports them.

It imports nothing heavy, since every Python process under `onward run` imports it.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from onward.utils.importing import after_import

if TYPE_CHECKING:
    from onward.drivers.framework.options import AttachOptions

_TARGETS = {
    "transformers.trainer": ("transformers", "train"),
    "lightning.pytorch.trainer.trainer": ("lightning", "fit"),
    "pytorch_lightning.trainer.trainer": ("lightning", "fit"),
}
"""For each module that has a `Trainer`: the package that attaches to it, and the method."""
_asked: list[AttachOptions] = []
_training = False


@functools.cache
def _note_first_draws() -> None:
    from onward.channel.heartbeat import ATTACH

    if ATTACH in os.environ:
        from onward.drivers.framework import first_draws

        first_draws.note(first_draws.supervisors_root())


def install() -> None:
    """Patches the frameworks that have been imported, and those that will be. Without options a patch does nothing."""
    for name in _TARGETS:
        after_import(name, _patch if name in sys.modules else _on_import)


def _on_import(module: ModuleType) -> None:
    _patch(module)
    _note_first_draws()


def _patch(module: ModuleType) -> None:
    package, name = _TARGETS.get(module.__name__, ("", ""))
    original = getattr(getattr(module, "Trainer", None), name, None)
    if original is None or hasattr(original, "attached"):
        return

    @functools.wraps(original)
    def attached(trainer: Any, *given: Any, **named: Any) -> Any:
        return _call(package, original, trainer, *given, **named)

    vars(attached)["attached"] = True
    setattr(module.Trainer, name, attached)


def ask(options: AttachOptions) -> None:
    """Attaches to every later training of this process."""
    _asked[:] = [options]
    install()


@contextmanager
def asking(options: AttachOptions) -> Iterator[None]:
    """Attaches to the trainings in a block."""
    before = list(_asked)
    ask(options)
    try:
        yield
    finally:
        _asked[:] = before


def _call(package: str, original: Callable[..., Any], trainer: Any, /, *given: Any, **named: Any) -> Any:
    from onward.channel.heartbeat import ATTACH
    from onward.checkpoint.loading import OPEN_RUNS
    from onward.drivers.script import hooks

    if hooks.training is not None:
        hooks.training.give_way()
    asked = os.environ.get(ATTACH)
    if _training or OPEN_RUNS or not (_asked or asked):
        return original(trainer, *given, **named)
    entry = import_module(f"onward.drivers.{package}.entry")
    was_on, hooks.is_on = hooks.is_on, False
    try:
        if reason := entry.obstacle(trainer, *given, **named):
            _say(f"This training runs as it would alone, with no checkpoints or guard from Onward, since {reason}.")
            return original(trainer, *given, **named)
        return _attach(entry, original, trainer, *given, **named)
    finally:
        hooks.is_on = was_on


def _attach(entry: ModuleType, original: Callable[..., Any], trainer: Any, /, *given: Any, **named: Any) -> Any:
    global _training
    from onward.drivers.framework.options import AttachOptions
    from onward.errors import entry_point

    framework, version = entry.version(trainer)
    if not entry.TESTED[0] <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= entry.TESTED[1]:
        promise = "Checkpoints and the guard are on, and `onward drill` tells whether a resume is exact."
        _say(f"{framework} {version} is untested. {promise}")
    _training = True
    try:
        with entry_point():
            options = _asked[0] if _asked else AttachOptions.from_supervisor()
            return entry.call(original, trainer, options.in_this_turn(), *given, **named)
    finally:
        _training = False


def _say(message: str) -> None:
    from onward.utils.log import say

    if os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0":
        say(message)
