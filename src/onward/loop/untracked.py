"""Finding state that the script has but does not track."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from onward import randomness
from onward.checkpoint.tracked import Tracked
from onward.loop.passes import Onlooker
from onward.record.journal import Journal

_KINDS = {Optimizer: "optimizer", LRScheduler: "scheduler", torch.amp.GradScaler: "gradient scaler"}
_DEEPEST, _WIDEST, _MOST_IN_A_LEVEL = 3, 200, 5000
_RUNTIME = tuple(os.path.join(os.path.dirname(os.path.dirname(__file__)), name) for name in ("loop", "run.py"))


def _variables() -> dict[str, Any]:
    """Of the script's functions that are running, and of the one that holds the loop also its `self` and globals."""
    frames, frame = list[FrameType](), sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
        frames += [] if frame.f_code.co_filename.startswith(_RUNTIME) else [frame]
    if not frames:
        return {}
    found = frames[0].f_globals | {name: one for frame in frames[2::-1] for name, one in frame.f_locals.items()}
    owner = getattr(frames[0].f_locals.get("self"), "__dict__", {})
    return found | {f"self.{name}": one for name, one in owner.items()}


def _held_by(owner: Any) -> Collection[Any]:
    kind = type(owner)
    if kind in (dict, list, tuple):
        return (owner.values() if kind is dict else owner) if len(owner) <= _WIDEST else ()
    if not issubclass(kind, (type, ModuleType, FunctionType)):
        with suppress(AttributeError, TypeError):
            return _held_by(object.__getattribute__(owner, "__dict__"))  # which runs none of its code
    return ()


def _within(roots: Iterable[Any], *, saved: bool = False) -> dict[int, Any]:
    """A few levels only: asking the garbage collector would take longer than a restart does.

    With `saved`, it is what their states cover, as `SequentialLR`'s does its parts but not its optimizer.
    """
    found = level = {id(one): one for one in roots}
    for _ in range(_DEEPEST):
        pairs = ((owner, one) for owner in level.values() for one in _held_by(owner) if id(one) not in found)
        level = {
            id(one): one
            for owner, one in itertools.islice(pairs, _MOST_IN_A_LEVEL)
            if not (saved and issubclass(type(owner), LRScheduler) and issubclass(type(one), Optimizer))
        }
        found = found | level
    return found


def _has_state(value: Any) -> bool:
    return callable(getattr(type(value), "state_dict", None))


def helpers(tracked: Tracked) -> dict[str, Any]:
    """Optimizers of tracked parameters, their schedulers, and scalers, by names such as "the scheduler `decay`"."""
    variables, found, targets = _variables(), {}, [adapter.target for adapter in tracked.adapters.values()]
    others = [one for one in _within(variables.values()).values() if issubclass(type(one), tuple(_KINDS))]
    if not set(map(id, others)) - set(map(id, targets)):
        return {}
    covered, parameters = _within(targets, saved=True), set(map(id, tracked.parameters().values()))
    names = {id(one): f" `{name}`" for name, one in variables.items()}
    for one in others:
        groups = getattr(getattr(one, "optimizer", one), "param_groups", ())
        ours = any(id(parameter) in parameters for group in groups for parameter in group["params"])
        if id(one) not in covered and (one.is_enabled() if isinstance(one, torch.amp.GradScaler) else ours):
            kind = next(word for base, word in _KINDS.items() if isinstance(one, base))
            found[f"the {kind}{names.get(id(one), '')} ({type(one).__name__})"] = one
    return found


def everything(tracked: Tracked) -> dict[str, Any]:
    """Also the models, generators and tables of tensors that the script's variables name."""
    found, targets = helpers(tracked), [adapter.target for adapter in tracked.adapters.values()]
    covered = set(_within(targets, saved=True)) | set(map(id, found.values()))
    covered |= {id(part) for adapter in tracked.modules for part in adapter.target.modules()}
    for name, one in _variables().items():
        kind = type(one)
        items = list(one.values() if kind is dict else one if kind is list else ())
        if id(one) in covered or issubclass(kind, tuple(_KINDS)):
            continue
        if issubclass(kind, randomness.GENERATOR_TYPES):
            found[f"the generator `{name}`"] = one
        elif _has_state(one) or (items and all(isinstance(item, torch.Tensor) for item in items)):
            found[f"`{name}` ({kind.__name__})"] = one
    return found


class Lookout(Onlooker):
    """Warns at the first step, by which time the script has made all that it trains with."""

    def __init__(self, tracked: Tracked, journal: Journal) -> None:
        self._tracked, self._journal, self._looked = tracked, journal, False

    def before_body(self, batches: list[Any]) -> None:
        if self._looked:
            return
        self._looked = True
        for name in helpers(self._tracked):
            message = f"T{name[1:]} is not tracked, so a resume would start it afresh. Add it to the Run's objects."
            self._journal.record("warning", message, untracked=name)
