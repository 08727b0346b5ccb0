"""What stands in for `backward`, a `DataLoader`'s `__iter__`, `torch.save` and `torch.load`.

It is imported as soon as torch is, perhaps by one of Onward's own modules, and so imports the rest only when needed.
"""

from __future__ import annotations

import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from onward.drivers.framework import first_draws
from onward.drivers.script import hooks, sites
from onward.outputs.wrapping import stand_in
from onward.rundir.set_aside import shown
from onward.utils.importing import after_import
from onward.utils.log import say
from onward.utils.origins import is_users_file

_backward = torch.autograd.backward
_engine = vars(torch.autograd)["_engine_run_backward"]
loaded_numbers: set[float] = set()
"""The numbers near the top of what the script has loaded, and in the names of those files."""
saves: Any = None
"""The `Saves`, from the first training on."""
explained = False
"""Whether the user knows what Onward does for this script, so that a stray `backward` needs no word."""
_TORCHDATA = "torchdata.stateful_dataloader.stateful_dataloader"
_STRAY = 3
_strays = 0


@functools.wraps(_backward)
def backward(tensors: Any, *given: Any, **named: Any) -> None:
    if hooks.training is not None:
        hooks.training.backward(lambda: _backward(tensors, *given, **named), tensors)
        return
    if (hooks.is_on or hooks.left_to) and not explained:
        _note_stray(sys._getframe(1))
    _backward(tensors, *given, **named)


@functools.wraps(_engine)
def _run_engine(*given: Any, **named: Any) -> Any:
    """`torch.autograd.grad` itself stays as it is, since torch.compile knows it by its identity."""
    is_stray = hooks.is_on and not (explained or named.get("accumulate_grad") or hooks.is_compiling())
    if is_stray and not sites.any_trains():
        _note_stray(sys._getframe(1), "torch.autograd.grad")
    return _engine(*given, **named)


def _note_stray(frame: FrameType | None, call: str = "backward") -> None:
    """A script may well try its model once or twice before it trains."""
    global _strays, explained
    if hooks.left_to and getattr(sys.modules.get("onward.checkpoint.loading"), "OPEN_RUNS", None):
        explained = True
        return
    if (_strays := _strays + 1) < _STRAY:
        return
    frames = []
    while frame is not None:
        frames += [frame] if is_users_file(frame.f_code.co_filename) else []
        frame = frame.f_back
    frames = [one for one in frames if one.f_code.co_filename in sites.trees] or frames
    where = f" at {shown(frames[0].f_code.co_filename)}:{frames[0].f_lineno}" if frames else ""
    if hooks.left_to:
        why = (
            f"no loop is followed, since {shown(hooks.left_to)} uses onward.Run or attach. Train inside that, or "
            "move it to a module that this script does not import"
        )
    elif call != "backward":
        why = "no loop calls `backward` or an optimizer. Set each `.grad`, and update with `optimizer.step()`"
    elif not hooks.is_main_thread():
        why = "a thread other than the main one trains. Call the training from the main thread"
    elif any(one.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR) for one in frames):
        why = "a generator trains. Move the `backward` into a `for` or `while` of a plain function"
    elif hooks.running:
        why = "no model is in the variables of the loop round it. Make the model before that loop"
    else:
        why = (
            "it is in no `for` or `while` that Onward can follow, as in a notebook, `exec`, a comprehension or a "
            "library's own loop. Write that loop in the script, or use onward.Run"
        )
    give_up(f"`{call}` is called{where}, and {why}")


def give_up(reason: str) -> None:
    global explained
    explained = True
    if os.environ.get("RANK", "0") == "0":
        say(f"This training gets restarts but no checkpoints from Onward: {reason}.")


def _follow_passes(kind: Any) -> None:
    @functools.wraps(original := kind.__iter__)
    def iterate(loader: Any) -> Any:
        in_main = hooks.is_on and hooks.is_main_thread() and get_worker_info() is None
        if in_main and (hooks.training or sites.any_trains()):
            return import_module("onward.drivers.script.passes").open_pass(loader, original)
        return original(loader)

    kind.__iter__ = iterate


def _save(original: Callable[..., Any], obj: Any, f: Any, *given: Any, **named: Any) -> None:
    def write(target: Any) -> None:
        original(obj, target, *given, **named)

    write(f) if saves is None or not hooks.is_main_thread() else saves.save(write, f)


def _load(original: Callable[..., Any], *given: Any, **named: Any) -> Any:
    waiting = [(loaded := original(*given, **named), 0)]
    if hooks.training is None:
        loaded_numbers.update(map(int, re.findall(r"\d{1,12}", str(given[0] if given else named.get("f"))[:1000])))
        for value, depth in waiting:
            if type(value) in (int, float):
                loaded_numbers.add(value)
            elif isinstance(value, Mapping | list | tuple) and depth < 2 and len(value) < 100:
                waiting += [(one, depth + 1) for one in (value.values() if isinstance(value, Mapping) else value)]
    return loaded


def _hide_from_the_compiler(dynamo: Any) -> None:
    torch.autograd.backward = dynamo.disable(backward)


@functools.cache
def install() -> None:
    first_draws.note_birth()
    hooks.is_compiling, torch.autograd.backward = torch.compiler.is_compiling, backward
    vars(torch.autograd)["_engine_run_backward"] = _run_engine
    _follow_passes(DataLoader)
    after_import(_TORCHDATA, lambda module: _follow_passes(module.StatefulDataLoader))
    stand_in(torch, "save", _save)
    stand_in(torch, "load", _load)
    after_import("torch._dynamo", _hide_from_the_compiler)
