"""Which of a script's variables a loop carries from one turn to the next and then trains on.

This is the compilers' strong liveness analysis, on the script's source. A variable is live if it is read before it
is next assigned, by a statement that bears on the weights. A running total that is only printed is not.
"""

from __future__ import annotations

import ast
import functools
import linecache
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from onward.state.attribute_scan import SOURCES, attributes_of, closure_of, is_users_class, is_users_file

MISSING: Any = object()
_DEEPEST_CALL = 4
_CHANGING = ("update", "set", "add", "load")
"""How the names of methods that change a tracked object tend to begin."""
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)

Names = frozenset[str]
"""Variables, and attributes of them such as "self.count"."""


@dataclass(frozen=True)
class Loop:
    """What the source says of one running loop."""

    carried: Names = frozenset()
    assigned: Names = frozenset()
    """All that the loop, or one around it, assigns."""
    in_outer_loop: Names = frozenset()
    """What a loop around it assigns outside it."""
    always_set: Names = frozenset()
    """The attributes, by their last name, that each of its turns assigns whatever the conditions."""
    counters: Names = frozenset()
    """Those of the carried names that `enumerate` gives."""
    foreign: dict[str, Any] = field(default_factory=dict)
    """The classes and the other modules' globals that carried names begin with, by that beginning."""


class _Globals:
    """A module's globals, as attributes."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.__dict__ = namespace


@functools.lru_cache(maxsize=8)
def _parsed(source: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except (SyntaxError, ValueError):  # the file has been edited since the script began
        return None


def _scope_of(code: Any, namespace: dict[str, Any]) -> Any:
    if (tree := _parsed("".join(linecache.getlines(code.co_filename, namespace)))) is None or not tree.body:
        return None
    return (
        tree
        if code.co_name.startswith(("<module", "<cell"))
        else _functions_in(tree).get((code.co_name, code.co_firstlineno))
    )


@functools.lru_cache(maxsize=8)
def _functions_in(tree: ast.Module) -> dict[tuple[str, int], Any]:
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]
    return {
        (
            getattr(node, "name", "<lambda>"),
            min(one.lineno for one in [node, *getattr(node, "decorator_list", ())]),
        ): node
        for node in functions
    }


@functools.lru_cache(maxsize=1 << 14)
def _within(node: ast.AST) -> tuple[ast.AST, ...]:
    """Yields the nodes of one scope."""
    children = ast.iter_child_nodes(node)
    return tuple(one for child in children for one in (child, *(() if isinstance(child, _SCOPES) else _within(child))))


def _path(node: ast.AST) -> str:
    """Returns the text of a name or of a chain of attributes, else nothing."""
    if isinstance(node, ast.Attribute):
        return f"{owner}.{node.attr}" if (owner := _path(node.value)) else ""
    return node.id if isinstance(node, ast.Name) else ""


def _base(node: ast.AST) -> str:
    """Returns the object that an expression such as `optimizer.param_groups[0]["lr"]` reaches into."""
    while not _path(node) and isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return _path(node)


@functools.lru_cache(maxsize=1 << 12)
def _stored_in(node: ast.AST) -> Names:
    return Names(
        filter(None, (_path(one) for one in [node, *_within(node)] if isinstance(getattr(one, "ctx", None), ast.Store)))
    )


def _is_under(path: str, other: str) -> bool:
    return path == other or path.startswith(other + ".")


def resolve(path: str, variables: dict[str, Any], stop: Callable[[Any], bool] = lambda _: False) -> Any:
    """Returns the value, found without running any of the script's code.

    It ends early at an object for which `stop` holds.
    """
    first, *rest = path.split(".")
    value = variables.get(first, MISSING)
    for name in rest:
        if value is MISSING or stop(value):
            break
        own = vars(value) if isinstance(value, type) and is_users_class(value) else attributes_of(value)
        tables = [own, *(own.get(table, {}) for table in ("_modules", "_parameters", "_buffers"))]
        found = next((table[name] for table in tables if name in table), MISSING)
        if found is MISSING:
            found = next((vars(kind)[name] for kind in type(value).__mro__ if name in vars(kind)), MISSING)
            function = found.fget if isinstance(found, property) else found
            found = MethodType(function, value) if isinstance(function, FunctionType) else found
        value = found
    return value


@dataclass
class _Analysis:
    variables: dict[str, Any]
    is_trained: Callable[[Any], bool]
    """Whether an object is the run, or is tracked by it."""
    depth: int = 0
    result_is_used: bool = False
    foreign: dict[str, Any] = field(default_factory=dict)
    in_callback: bool = False
    """Whether a model's layers are being analysed one by one, so that none needs to go through its own."""
    running: list[Any] = field(default_factory=list)
    """The loops that are running in this scope."""
    at_top: dict[Any, Names] = field(default_factory=dict)
    in_body: dict[Any, Names] = field(default_factory=dict)
    hits: int = 0
    """Goes up with each statement that bears on the weights."""
    _jumps_matter: bool = False
    _parts: set[str] = field(default_factory=set)
    """Variables that a loop gives the parts of a tracked object, such as an optimizer's groups."""
    _read: dict[ast.AST, Names] = field(default_factory=dict)
    _called: dict[tuple[str, bool], tuple[bool, Names]] = field(default_factory=dict)

    def block(self, statements: list[ast.stmt], live: Names) -> Names:
        for statement in reversed(statements):
            live = self._statement(statement, live)
        return live

    def _statement(self, node: Any, live: Names) -> Names:
        if isinstance(node, ast.For | ast.While):
            return self._loop(node, live)
        if isinstance(node, ast.If | ast.With | ast.Try | ast.Match):
            return self._compound(node, live)
        if isinstance(node, ast.Break | ast.Continue | ast.Return):
            value = getattr(node, "value", None)
            used = [] if value is None else [value] if self.result_is_used else self._effects(value, live)
            self.hits += bool(used) or self._jumps_matter
            return live.union(*map(self.reads, used))
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Yield | ast.YieldFrom) and self.result_is_used:
            self.hits += 1
            return live | self.reads(node.value)
        if isinstance(node, ast.FunctionDef):
            return (live - {node.name}) | self.reads(node) if node.name in live else live
        if not isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr) or node.value is None:
            return live
        stored = _stored_in(node)
        targets = [one for one in _within(node) if isinstance(getattr(one, "ctx", None), ast.Store)]
        if not any(self._matters(target, live) for target in targets):
            calls = self._effects(node.value, live)
            self.hits += len(calls)
            return live.union(*map(self.reads, calls))
        self.hits += 1
        if isinstance(node, ast.AugAssign):
            return live | self.reads(node.value) | {_base(node.target)}
        indices = [self.reads(target.slice) for target in targets if isinstance(target, ast.Subscript)]
        kept = Names(name for name in live if not any(_is_under(name, one) for one in stored))
        return kept.union(self.reads(node.value), *indices)

    def _compound(self, node: Any, live: Names) -> Names:
        hits = self.hits
        if isinstance(node, ast.With):
            before = self.block(node.body, live) - Names().union(*map(_stored_in, node.items))
            heads = [item.context_expr for item in node.items if node not in self.running]
        elif isinstance(node, ast.Try):
            after = self.block(node.finalbody, live)
            before = self.block(node.body + node.orelse, after).union(
                *(self.block(one.body, after) for one in node.handlers)
            )
            heads = []
        elif isinstance(node, ast.Match):
            before, heads = Names().union(*(self.block(case.body, live) for case in node.cases)), [node.subject]
        else:
            before, heads = self.block(node.body, live) | self.block(node.orelse, live), [node.test]
        if self.hits == hits:
            heads = [call for head in heads for call in self._effects(head, live)]
        self.hits += len(heads)
        return before.union(*map(self.reads, heads))

    def _loop(self, node: Any, after: Names) -> Names:
        head, running = node.iter if isinstance(node, ast.For) else node.test, node in self.running
        targets = _stored_in(node.target) if isinstance(node, ast.For) else Names()
        sources = (resolve(_base(one), self.variables, self.is_trained) for one in ast.walk(head) if _base(one))
        if not running and any(map(self.is_trained, sources)):
            self._parts |= targets
        hits, jumps_mattered, top = self.hits, self._jumps_matter, None
        # A function of the step, and a dataset's code, run at each turn.
        named = [_path(one) for one in ast.walk(head) if _path(one)]
        called = [self._needs(path, used=True)[1] for path in named] if running else []
        called += map(self._loading_needs, named)
        grown = after.union(*called)
        while top != grown:
            top, self._jumps_matter = grown, running or self.hits > hits
            body = self.block(node.body, top)
            first_turn = Names(name for name in body if not any(_is_under(name, one) for one in targets))
            grown = top | first_turn | (self.reads(head) if self.hits > hits and not targets else Names())
        self._jumps_matter, self.at_top[node], self.in_body[node] = jumps_mattered, top, body
        # Any other loop is taken to run at least once, or all that it assigns would seem to be carried.
        before = top if running else first_turn
        return before | self.reads(head) if running or self.hits > hits else before

    def _matters(self, target: Any, live: Names) -> bool:
        base = _base(target)
        if any(_is_under(name, base) or _is_under(base, name) for name in live):
            return True
        if isinstance(target, ast.Subscript) and getattr(target.slice, "value", None) == "lr":
            return True
        if not isinstance(target, ast.Name) and base.partition(".")[0] in self._parts:
            return True
        return not isinstance(target, ast.Name) and self.is_trained(resolve(base, self.variables, self.is_trained))

    def _effects(self, expression: ast.AST, live: Names) -> list[ast.Call]:
        """Returns its calls that step, or that change a tracked object or a live variable."""
        calls = (node for node in [expression, *_within(expression)] if isinstance(node, ast.Call))
        return [call for call in calls if self._has_effect(call, live, alone=call is expression)]

    def _has_effect(self, call: ast.Call, live: Names, *, alone: bool) -> bool:
        method = call.func.attr if isinstance(call.func, ast.Attribute) else ""
        owner = _base(call.func.value) if isinstance(call.func, ast.Attribute) else ""
        value = resolve(owner, self.variables, self.is_trained)
        if method == "backward" or (method == "step" and (value is MISSING or self.is_trained(value))):
            return True
        if self.is_trained(value):
            return alone and (method.endswith("_") or method.startswith(_CHANGING))
        if function := self._function(_path(call.func)):
            changed = {f"{owner}.{name}" for name in function.__code__.co_names} if owner else set()
            return self._needs(_path(call.func), used=False)[0] or any(_is_under(a, b) for a in live for b in changed)
        return bool(owner) and not isinstance(value, ModuleType) and any(_is_under(name, owner) for name in live)

    def reads(self, node: Any) -> Names:
        if node not in self._read:
            self._read[node] = self._reads(node)
        return self._read[node]

    def _reads(self, node: Any) -> Names:
        if path := _path(node):
            if not isinstance(node.ctx, ast.Load):
                return Names()
            owner, value = path.rpartition(".")[0], resolve(path, self.variables)
            if self._function(path) or isinstance(value, nn.Module):
                own = set() if isinstance(value, MethodType) else {path}
                return self._needs(path, used=True)[1].union(own, self._hidden_needs(value))
            if path.endswith(".step") and (
                schedules := attributes_of(resolve(owner, self.variables)).get("lr_lambdas")
            ):
                return Names({owner}).union(*map(self._callback_needs, schedules))
            in_module = isinstance(resolve(owner, self.variables), ModuleType)
            method = value is MISSING or (callable(value) and not attributes_of(value)) or isinstance(value, MethodType)
            return Names({owner if owner and method and not in_module and self._is_method(path) else path})
        found = Names().union(*map(self.reads, ast.iter_child_nodes(node)))
        if isinstance(
            node, ast.FunctionDef | ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
        ):
            own = _own_names(node)
            return Names(name for name in found if name.partition(".")[0] not in own)
        return found

    def _hidden_needs(self, model: Any) -> Names:
        """Returns what a model's layers and hooks read outside the model, since torch's own code hides those calls."""
        layers = list(model.modules()) if isinstance(model, nn.Module) and not self.in_callback else []
        hooks = [hook for one in layers for hook in (*one._forward_pre_hooks.values(), *one._forward_hooks.values())]
        own = {type(one): one for one in layers if one is not model and is_users_class(type(one))}
        return Names().union(*map(self._callback_needs, [*own.values(), *hooks]))

    def _loading_needs(self, path: str) -> Names:
        """Returns the numbers and arrays outside a source that its samples depend on. A table may be only a cache."""
        source, code = resolve(path, self.variables), []
        while isinstance(source, SOURCES):
            code += [attributes_of(source).get("collate_fn")]
            code += [resolve(f"source.{name}", {"source": source}) for name in ("__getitem__", "__iter__")]
            source = attributes_of(source).get("dataset")
        names = Names().union(*map(self._callback_needs, code))
        values = ((name, resolve(name, self.variables | self.foreign)) for name in names)
        return Names(name for name, one in values if isinstance(one, int | float | torch.Tensor | np.ndarray))

    def _callback_needs(self, callback: Any) -> Names:
        """Returns what a function or an object that a library calls reads, outside the object itself."""
        root, bound = "the callback", isinstance(callback, MethodType)
        variables = self.variables | {root: callback.__self__ if bound else callback}
        analysis = _Analysis(variables, self.is_trained, self.depth, foreign=self.foreign, in_callback=True)
        needs = analysis._needs(f"{root}.{callback.__name__}" if bound else root, used=True)[1]
        return Names(name for name in needs if not _is_under(name, root))

    def _is_method(self, path: str) -> bool:
        owner, _, name = path.rpartition(".")
        value = resolve(owner, self.variables)
        return value is MISSING or (name not in attributes_of(value) and hasattr(type(value), name))

    def _function(self, path: str) -> FunctionType | None:
        """Returns the script's own function that calling this runs."""
        value = resolve(path, self.variables) if path else MISSING
        if not isinstance(value, FunctionType | MethodType) and value is not MISSING and callable(value):
            value = getattr(type(value), "forward" if isinstance(value, nn.Module) else "__call__", None)
        function = getattr(value, "__func__", value)
        while isinstance(function, FunctionType) and "__wrapped__" in vars(function):
            function = function.__wrapped__  # type: ignore[attr-defined]
        return function if isinstance(function, FunctionType) and is_users_file(function.__code__.co_filename) else None

    def _needs(self, path: str, *, used: bool) -> tuple[bool, Names]:
        """Tells whether calling it bears on the weights, and the caller's variables that it reads to do so."""
        if (path, used) not in self._called:
            self._called[path, used] = self._analyse(path, used)
        return self._called[path, used]

    def _analyse(self, path: str, used: bool) -> tuple[bool, Names]:
        function = self._function(path) if self.depth < _DEEPEST_CALL else None
        if function is None or (scope := _scope_of(function.__code__, function.__globals__)) is None:
            return False, Names()
        value, own = resolve(path, self.variables), _own_names(scope)
        outer = {name: one for name, one in (function.__globals__ | closure_of(function)).items() if name not in own}
        receiver = (
            ""
            if isinstance(value, FunctionType)
            else path.rpartition(".")[0]
            if isinstance(value, MethodType)
            else path
        )
        this = function.__code__.co_varnames[0] if receiver and function.__code__.co_argcount else ""
        instance = resolve(receiver, self.variables)
        inner = _Analysis(
            outer | {this: instance}, self.is_trained, self.depth + 1, used, self.foreign, self.in_callback
        )
        live = inner.block([ast.Return(scope.body)] if isinstance(scope, ast.Lambda) else scope.body, Names())
        found = set()
        for name in live:
            first, dot, rest = name.partition(".")
            if first == this and (kind := _class_holding(instance, rest.partition(".")[0])):
                self.foreign[root := f"class {kind.__name__}"] = kind
                found.add(root + dot + rest)
            elif first == this:
                found.add(receiver + dot + rest)
            elif first not in own and outer.get(first, MISSING) is self.variables.get(first, MISSING):
                found.add(name)
            elif first in outer and first not in function.__code__.co_freevars:
                module = f"module {function.__module__}".replace(".", "/")
                self.foreign[module] = _Globals(function.__globals__)
                found.add(f"{module}.{name}")
        return inner.hits > 0, Names(found)


def _class_holding(instance: Any, name: str) -> type | None:
    """Returns the script's class that holds this attribute as plain data for all its instances, if one does."""
    kind = next((one for one in type(instance).__mro__ if name in vars(one)), None)
    if kind is None or name in attributes_of(instance) or not is_users_class(kind):
        return None
    return None if hasattr(vars(kind)[name], "__get__") else kind


def _own_names(scope: Any) -> set[str]:
    inside = list(_within(scope))
    shared = {name for node in inside if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    stored = {node.id for node in inside if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return (stored | {node.arg for node in inside if isinstance(node, ast.arg)}) - shared


def running_loop(frame: FrameType, variables: dict[str, Any], is_trained: Callable[[Any], bool]) -> Loop:
    """Returns the loop whose header the frame is at.

    Without the source, as under `python -c`, nothing is known of it.
    """
    if (scope := _scope_of(frame.f_code, frame.f_globals)) is None or isinstance(scope, ast.Lambda):
        return Loop()
    around: list[Any] = [
        node
        for node in _within(scope)
        if isinstance(node, ast.For | ast.While | ast.With) and node.lineno <= frame.f_lineno <= (node.end_lineno or 0)
    ]
    if not (loops := [node for node in around if not isinstance(node, ast.With)]):
        return Loop()
    analysis, loop = _Analysis(variables, is_trained, running=around), loops[-1]
    analysis.block(scope.body, Names())
    counters = Names()
    if any(_path(node) == "enumerate" for node in ast.walk(loop.iter if isinstance(loop, ast.For) else loop.test)):
        first = getattr(getattr(loop, "target", None), "elts", [None])[0]
        counters = Names({_path(first)} if first else ()) & analysis.in_body.get(loop, Names())
    inner = set(_within(loop))
    outer = (node for node in _within(loops[0]) if node not in inner and isinstance(getattr(node, "ctx", 0), ast.Store))
    carried = analysis.at_top.get(loop, Names()) - {""}
    return Loop(
        carried, _stored_in(loops[0]), Names(map(_path, outer)), _always_set(loop.body), counters, analysis.foreign
    )


def _always_set(statements: list[ast.stmt]) -> Names:
    found = Names()
    for node in statements:
        if isinstance(node, ast.If):
            found |= _always_set(node.body) & _always_set(node.orelse)
        elif isinstance(node, ast.Assign):
            found |= {target.attr for target in node.targets if isinstance(target, ast.Attribute)}
    return found
