"""Having Python compile a script and its modules through `rewriting`, however it is started."""

from __future__ import annotations

import ast
import builtins
import functools
import os
import re
import runpy
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from onward.channel.heartbeat import ATTACH
from onward.drivers.script import hooks
from onward.utils.importing import after_import
from onward.utils.origins import is_users_file

_LIBRARIES = frozenset({
    "onward", "torch", "torchgen", "functorch", "torchvision", "torchaudio", "torchdata", "torchmetrics", "torchao",
    "transformers", "accelerate", "lightning", "pytorch_lightning", "lightning_fabric", "deepspeed", "peft", "trl",
    "diffusers", "timm", "datasets", "triton", "bitsandbytes", "numpy", "scipy", "sklearn", "wandb", "mlflow", "ray",
})  # fmt: skip
"""These have a driver of their own, or no training loop, and are too large to compile at each start."""
_OF_TRAINING = re.compile(r"backward|zero_grad|(.*_)?(train|fit|learn|optimi[sz]e|epochs?)(_.*)?")
_ENTRIES = ("Run", "attach", "adapters")
_is_asked = False


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for one in code.co_consts:
        yield from _names_in(one) if isinstance(one, CodeType) else ()


def _calls_onward(source: bytes) -> bool:
    """A comment or a string that names an entry point does not count."""
    for node in ast.walk(ast.parse(source)) if b"onward" in source else ():
        if isinstance(node, ast.Attribute) and node.attr in _ENTRIES and getattr(node.value, "id", "") == "onward":
            return True
        if isinstance(node, ast.ImportFrom | ast.Import):
            paths = (f"{getattr(node, 'module', None) or ''}.{one.name}".strip(".").split(".") for one in node.names)
            if any(path[0] == "onward" and not set(path).isdisjoint(_ENTRIES) for path in paths):
                return True
    return False


def watching(code: CodeType, path: str, module: str) -> CodeType:
    """Returns what to run in place of a module's code."""
    global _is_asked
    _is_asked = _is_asked or ATTACH in os.environ  # a training takes it out of the environment
    if not _is_asked or module.partition(".")[0] in _LIBRARIES:
        return code
    if not is_users_file(path):
        uses_torch = any(name.partition(".")[0] == "torch" for name in code.co_names)
        if not (uses_torch and any(map(_OF_TRAINING.fullmatch, _names_in(code)))):
            return code
    with suppress(OSError, SyntaxError):
        source = SourceFileLoader(module, path).get_data(path)
        if hooks.is_on and _calls_onward(source):
            hooks.is_on, hooks.left_to = False, path
        if hooks.is_on:
            return import_module("onward.drivers.script.rewriting").rewritten(source, path, module) or code
    return code


def run_as_main(path: str) -> None:
    """Does as `python path` does, in `__main__` itself, whose globals must outlive the script for `atexit`."""
    main = vars(sys.modules["__main__"])
    main.update(__file__=path, __cached__=None, __loader__=(loader := SourceFileLoader("__main__", path)))
    try:
        code = compile(loader.get_data(path), path, "exec", dont_inherit=True)
        exec(watching(code, path, "script"), main)
    except Exception as error:
        trace = error.__traceback__ and error.__traceback__.tb_next
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, trace
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        raise SystemExit(1) from None


def _take_the_script(script: str) -> None:
    """Python imports no script. But if a path hook claims the script's path, it calls runpy, as for a zip file."""
    original, entries = runpy._run_module_as_main, sys.path_hooks  # type: ignore[attr-defined]

    def claim(path: str) -> Any:
        if os.path.abspath(path) != os.path.abspath(script):
            raise ImportError

        def run(*_: Any) -> None:
            vars(runpy)["_run_module_as_main"] = original
            sys.path_importer_cache[path] = None
            sys.path[:1] = [] if sys.flags.safe_path else [os.path.dirname(os.path.realpath(path))]
            run_as_main(path)

        entries.remove(claim)
        vars(runpy)["_run_module_as_main"] = run
        return claim

    entries.insert(0, claim)


@functools.cache
def install() -> None:
    """Is called as Python starts. It rewrites nothing in a process that is not asked to attach."""
    vars(builtins)["__onward__"] = hooks  # a worker may be sent a rewritten function, as by joblib
    get_code, from_file = SourceFileLoader.get_code, runpy._get_code_from_file  # type: ignore[attr-defined]

    def of_a_module(loader: SourceFileLoader, name: str) -> CodeType | None:
        return (code := get_code(loader, name)) and watching(code, loader.path, name)

    def of_a_file(*given: Any) -> Any:
        """A process that is spawned runs its parent's script so."""
        found = from_file(*given)
        code = found[0] if isinstance(found, tuple) else found
        code = watching(code, code.co_filename, "script")
        return (code, *found[1:]) if isinstance(found, tuple) else code

    SourceFileLoader.get_code = of_a_module  # type: ignore[assignment, method-assign]
    vars(runpy)["_get_code_from_file"] = of_a_file
    after_import("torch", lambda _: watch_torch())
    if ATTACH in os.environ and not sys.flags.inspect and os.path.isfile(script := sys.argv[0]):
        with suppress(OSError), open(script, "rb") as file:
            if script.endswith(".py") or file.read(2) == b"#!":
                _take_the_script(script)


def watch_torch() -> None:
    """Is called once the process has torch."""
    if ATTACH in os.environ:
        import_module("onward.drivers.script.torch_calls").install()
