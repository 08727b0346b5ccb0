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


Named = list[tuple[str, Any]]
Parts = tuple[Role, Named]


def _hooks(owners: Named, tables: tuple[str, ...]) -> Parts:
    return Role.CODE, [
        (f"{name}.{table}[{number}]", hook)
        for name, owner in owners
        for table in tables
        if (hooks := getattr(owner, table, None))
        for number, hook in enumerate(hooks.values())
    ]


def _of_a_scheduler(name: str, scheduler: Any) -> Iterator[Parts]:
    yield Role.APART, [(name, scheduler)]
    for key, value in getattr(scheduler, "__dict__", {}).items():
        for number, one in enumerate(value[:100] if type(value) in (list, tuple) else [value]):
            if isinstance(one, LRScheduler):
                yield from _of_a_scheduler(f"{name}.{key}[{number}]", one)
            elif type(one) is types.FunctionType:
                yield Role.CODE, [(f"{name}.{key}[{number}]", one)]


def parts_of(handler: StateHandler) -> Iterator[Parts]:
    name, target, kind = handler.name, handler.target, handler.kind
    if isinstance(handler, ModuleHandler):
        yield Role.OWNED, (layers := handler.layers().named)
        yield _hooks(layers, _OF_A_LAYER)
    elif kind == "sharded":  # the library's wrappers, and what they do to torch's layers, are no state
        for key, layer in target.named_modules():
            is_metric = any(package_of(base) == "torchmetrics" for base in type(layer).__mro__)
            is_own = is_metric or (kinds.is_users_class(type(layer)) and not kinds.is_sharded(type(layer)))
            yield Role.OWNED if is_own else Role.APART, [(f"{name}.{key}".rstrip("."), layer)]
    elif isinstance(handler, OptimizerHandler):
        for path, one in wrapped_optimizers.family(target).items():
            yield Role.OWNED, [(name + path, one)]
            yield _hooks([(name + path, one)], _OF_AN_OPTIMIZER)
            tables = [vars(one).get("state"), one.param_groups, *one.param_groups]
            yield Role.APART, [(f"{name}{path}[{n}]", table) for n, table in enumerate(tables) if table is not None]
    elif isinstance(handler, SchedulerHandler):
        yield from _of_a_scheduler(name, target)
    elif kind == "tensor":
        yield Role.OWNED, [(name, target)]
    elif type(handler) is not StateHandler:
        yield Role.APART, [(name, target)]
    lasting: Named = []
    passing: Named = []
    for key, tensor, learnt in handler.weights():
        lasts = learnt and kind != "sharded" and (kind != "optimizer" or tensor.requires_grad)
        (lasting if lasts else passing).append((key, tensor))
    yield _hooks([one for one in lasting if one[1].requires_grad], _OF_A_TENSOR)
    yield from ((Role.OWNED, lasting), (Role.PASSING, passing))
