"""Finding state that the script has but does not track."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from onward import randomness
from onward.checkpoint.tracked import Tracked
from onward.loop.passes import Onlooker
from onward.record.journal import Journal

_KINDS = {Optimizer: "optimizer", LRScheduler: "scheduler", torch.amp.GradScaler: "gradient scaler"}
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


def _within(roots: Iterable[Any], depth: int = 4) -> set[int]:
    """A wrapper, such as `SequentialLR`, saves what it holds."""
    level, seen = list(roots), set[int]()
    for _ in range(depth):
        seen.update(map(id, level))
        held = [one for one in gc.get_referents(*level) if id(one) not in seen]
        level = [one for one in held if issubclass(type(one), (dict, list, tuple, *_KINDS)) or _has_state(one)]
    return seen | set(map(id, level))


def _has_state(value: Any) -> bool:
    return callable(getattr(type(value), "state_dict", None))


def _helpers(tracked: Tracked) -> Iterator[tuple[str, Any]]:
    """Optimizers of tracked parameters, their schedulers, and scalers, wherever they are held."""
    kinds, waiting = dict[type, str](_KINDS.items()), list[type](_KINDS)
    while waiting:
        subclass: type
        for subclass in type.__subclasses__(parent := waiting.pop()):
            kinds[subclass] = kinds[parent]
            waiting.append(subclass)
    parameters = set(map(id, tracked.parameters().values()))
    targets = [adapter.target for adapter in tracked.adapters.values()]
    covered = set(map(id, targets))
    if not (others := [one for one in gc.get_objects() if type(one) in kinds and id(one) not in covered]):
        return
    covered, schedulers = _within(targets), tracked.of_kind("scheduler")
    # A scheduler holds its optimizer, but does not save it.
    covered -= {id(one.optimizer) for one in schedulers if hasattr(one, "optimizer")} - set(map(id, targets))
    for one in others:
        groups = getattr(getattr(one, "optimizer", one), "param_groups", ())
        ours = any(id(parameter) in parameters for group in groups for parameter in group["params"])
        if id(one) not in covered and (one.is_enabled() if isinstance(one, torch.amp.GradScaler) else ours):
            yield kinds[type(one)], one


def helpers(tracked: Tracked) -> dict[str, Any]:
    """By a description such as "the scheduler `decay` (StepLR)"."""
    if not any(True for _ in _helpers(tracked)):
        return {}
    gc.collect()  # it may be left over from an earlier cell of a notebook
    names = {id(one): f" `{name}`" for name, one in _variables().items()}
    return {f"the {kind}{names.get(id(one), '')} ({type(one).__name__})": one for kind, one in _helpers(tracked)}


def everything(tracked: Tracked) -> dict[str, Any]:
    """Also the models, generators and tables of tensors that the script's variables name."""
    found, targets = helpers(tracked), [adapter.target for adapter in tracked.adapters.values()]
    covered = _within(targets) | set(map(id, found.values()))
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
