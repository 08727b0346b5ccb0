"""`Turn`: running the body of a loop again, on other samples, to see which of them make it fail.

Nothing is put back afterwards. Whatever is found, the process ends, and a new one goes on from a checkpoint.
"""

from __future__ import annotations

import ast
import copy
import io
import math
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import torch

from onward.data.cursor import LoadedBatch
from onward.drivers.script import hooks
from onward.drivers.script.levels import Drawn, Level
from onward.drivers.script.steps import trained_by, without_updates
from onward.guard import gradients
from onward.guard.executor import Abandoned
from onward.guard.faults import Fault, FaultKind
from onward.guard.forward_backward import PassResult, fault_of, uncompiled
from onward.guard.index_checks import BoundsCheck
from onward.guard.micro_batch import Chunk, rebuilder
from onward.session.session import Session
from onward.utils import pytree

_ITEMS, _END = "__onward_items__", "__onward_end__"


class _AsAModule(ast.NodeTransformer):
    def visit_Return(self, node: ast.Return) -> ast.AST:
        return ast.copy_location(ast.Raise(ast.Name(_END, ast.Load())), node)

    def visit_Nonlocal(self, node: ast.AST) -> ast.AST:
        return ast.copy_location(ast.Pass(), node)

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_Global, visit_AsyncFunctionDef = visit_Nonlocal, visit_FunctionDef


def _compiled(level: Level) -> Any:
    loop = level.site.node
    target = loop.target if isinstance(loop, ast.For) else ast.Name("__onward_item__", ast.Store())
    once = _AsAModule().visit(copy.deepcopy(ast.For(target, ast.Name(_ITEMS, ast.Load()), loop.body, [])))
    module = ast.fix_missing_locations(ast.Module([ast.copy_location(once, loop)], []))
    return compile(module, level.site.path, "exec", dont_inherit=True)


def route_to(loaded: LoadedBatch, drawn: Drawn) -> pytree.Route | None:
    """Returns where an item has the loader's batch, perhaps on another device."""
    for route, node, _ in pytree.walk(drawn.item, tuple):
        if node is loaded.batch:
            loaded.batch = pytree.follow(drawn.whole, route)
            return route
    nodes = ((route, node) for route, node, _ in pytree.walk(drawn.whole, tuple) if type(node) not in pytree.ATOMS)
    return next((route for route, node in nodes if rebuilder(node, loaded.batch)), None)


def _with(item: Any, route: pytree.Route, batch: Any) -> Any:
    if not route:
        return batch
    return pytree.sequence_like(
        item, [_with(one, route[1:], batch) if n == route[0] else one for n, one in enumerate(item)]
    )


class Turn:
    """Stands where `Diagnoser` expects the passes of a step.

    Args:
        level: The loop whose present turn has failed.
        drawn: The item to take apart.
        route: Where that has its batch.
        backwards: How many calls of `backward` a try is to make.
    """

    def __init__(self, session: Session[Any], level: Level, drawn: Drawn, route: pytree.Route, backwards: int) -> None:
        self._session, self._level, self._drawn, self._route, self._backwards = session, level, drawn, route, backwards
        self._code, self._variables = _compiled(level), hooks.variables_of(level.frame)
        self._items: list[Drawn] = []
        self._result, self._left = PassResult(), 0

    def probe(self, chunks: list[Chunk]) -> PassResult:
        own, level, tracked = self._drawn, self._level, self._session.tracked
        item = _with(own.whole, self._route, pytree.clone(chunks[0].batch))
        self._items = [one._replace(item=item if one is own else pytree.clone(one.whole)) for one in level.drawn]
        self._result, self._left = PassResult(loss=0.0, norm=0.0), self._backwards
        first = next((one.item for one in self._items if one.iterator is None), None)
        table = level.frame.f_globals
        table = table | self._variables if self._variables else table
        table.update({_ITEMS: [first], _END: Abandoned})
        self._session.process.heartbeat.beat()
        try:
            with (
                uncompiled(),
                BoundsCheck(tracked),
                without_updates(),
                redirect_stdout(io.StringIO()),
                torch.enable_grad(),
            ):
                exec(self._code, table)
        except Abandoned:
            pass
        except SystemExit:  # the script has seen the NaN for itself
            self._result.fault = Fault(FaultKind.NON_FINITE, "makes the script exit")
        except Exception as error:
            self._result.fault = fault_of(error, strands=False)
            self._result.fault.release()
        finally:
            del table[_ITEMS], table[_END]
        return self._result

    def next(self, iterator: Any) -> Any:
        number = next((n for n, one in enumerate(self._items) if one.iterator is iterator), None)
        return next(iterator) if number is None else self._items.pop(number).item

    def backward(self, run: Callable[[], None], tensors: Any) -> None:
        if self._left < 0:  # activation checkpointing makes a backward pass of its own
            return run()
        loss = tensors[0] if type(tensors) in (list, tuple) else tensors
        parameters, result, scaler = trained_by(loss), self._result, self._session.tracked.scaler
        for parameter in parameters:
            parameter.grad = None
        result.loss, left, self._left = 0.0 if loss is None else float(loss.detach().sum()), self._left - 1, -1
        run()
        if loss is None:  # the script has set the gradients itself
            parameters = list(self._session.tracked.parameters().values())
        is_scaled = scaler is not None and scaler.is_enabled()
        result.norm, self._left = 0.0 if is_scaled else float(gradients.norm_of(parameters)), left
        if math.isnan(result.loss) if is_scaled else not math.isfinite(result.norm):
            what = (
                "a NaN" if math.isnan(result.loss if not math.isfinite(result.loss) else result.norm) else "an infinite"
            )
            in_gradient = math.isfinite(result.loss)
            result.fault = Fault(
                FaultKind.NON_FINITE, f"gives {what} {'gradient' if in_gradient else 'loss'}", None, in_gradient
            )
        if result.fault is not None or not left:
            raise Abandoned
        return None
