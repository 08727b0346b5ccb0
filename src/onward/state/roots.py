"""Which of a tracked object's parts its state dict holds, and which the graph must look into."""

from __future__ import annotations

import enum
import types
from collections.abc import Iterator
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from onward.state.graph import kinds
from onward.state.handlers import wrapped_optimizers
from onward.state.handlers.base import StateHandler
from onward.state.handlers.module import ModuleHandler
from onward.state.handlers.optimizer import OptimizerHandler
from onward.state.handlers.scheduler import SchedulerHandler
from onward.state.third_party import package_of

_OF_A_LAYER = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_OF_A_TENSOR = ("_backward_hooks", "_post_accumulate_grad_hooks")
_OF_AN_OPTIMIZER = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


class Role(enum.Enum):
    """What the graph does with a part. It refers to each by its name."""

    OWNED = enum.auto()
    """A state dict holds all but its plain attributes."""
    PASSING = enum.auto()
    """A tensor that a state dict holds, and that a step or a load may replace. Nothing may keep it alive."""
    CODE = enum.auto()
    """A hook or a function, which may have a state of its own."""
    APART = enum.auto()


Part = tuple[str, Any, Role]


def _hooks(name: str, owner: Any, tables: tuple[str, ...]) -> list[Part]:
    found = []
    for table in tables:
        if hooks := getattr(owner, table, None):
            found += [(f"{name}.{table}[{number}]", hook, Role.CODE) for number, hook in enumerate(hooks.values())]
    return found


def _of_a_scheduler(name: str, scheduler: Any) -> Iterator[Part]:
    yield name, scheduler, Role.APART
    for key, value in getattr(scheduler, "__dict__", {}).items():
        for number, one in enumerate(value[:100] if type(value) in (list, tuple) else [value]):
            if isinstance(one, LRScheduler):
                yield from _of_a_scheduler(f"{name}.{key}[{number}]", one)
            elif type(one) is types.FunctionType:
                yield f"{name}.{key}[{number}]", one, Role.CODE


def parts_of(handler: StateHandler) -> Iterator[Part]:
    name, target = handler.name, handler.target
    if isinstance(handler, ModuleHandler):
        for key, layer in target.named_modules():
            # A wrapper has the name of what it wraps, which comes after it.
            yield (own := f"{name}.{handler.key(key)}".rstrip(".")), layer, Role.OWNED
            yield from _hooks(own, layer, _OF_A_LAYER)
    elif handler.kind == "sharded":  # the library's wrappers, and what they do to torch's layers, are no state
        for key, layer in target.named_modules():
            is_metric = any(package_of(base) == "torchmetrics" for base in type(layer).__mro__)
            is_own = is_metric or (kinds.is_users_class(type(layer)) and not kinds.is_sharded(type(layer)))
            yield f"{name}.{key}".rstrip("."), layer, Role.OWNED if is_own else Role.APART
    elif isinstance(handler, OptimizerHandler):
        for path, one in wrapped_optimizers.family(target).items():
            yield name + path, one, Role.OWNED
            yield from _hooks(name + path, one, _OF_AN_OPTIMIZER)
            tables = [vars(one).get("state"), one.param_groups, *one.param_groups]
            yield from (
                (f"{name}{path}[{n}]", table, Role.APART) for n, table in enumerate(tables) if table is not None
            )
    elif isinstance(handler, SchedulerHandler):
        yield from _of_a_scheduler(name, target)
    elif handler.kind == "tensor":
        yield name, target, Role.OWNED
    elif type(handler) is not StateHandler:
        yield name, target, Role.APART
    for key, tensor, learnt in handler.weights():
        if learnt and tensor.requires_grad and handler.kind != "sharded":
            yield from _hooks(key, tensor, _OF_A_TENSOR)
        lasts = learnt and handler.kind != "sharded" and (tensor.requires_grad or handler.kind != "optimizer")
        yield key, tensor, Role.OWNED if lasts else Role.PASSING
