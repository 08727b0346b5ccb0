"""The variables of running functions and of modules, read and set by name."""

from __future__ import annotations

import ctypes
import inspect
import re
import sys
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from types import FrameType
from typing import Any

import torch

from onward.state.graph import liveness
from onward.utils.origins import is_runtime, is_users_file

_OF_THE_SHELL = re.compile(r"__.*__|_+|_i+|_i?\d+|_[iod]h|In|Out|exit|quit|get_ipython|@.*")
_AS_GIVEN = (int, bool, str, bytes, type(None), torch.device)


def stack() -> Iterator[FrameType]:
    frame = sys._getframe().f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def locals_of(frame: FrameType) -> dict[str, Any]:
    found = dict(snapshot := frame.f_locals)
    shared = sys.gettrace() is not None or {"locals", "vars", "exec", "eval"} & set(frame.f_code.co_names)
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.version_info < (3, 13) and not shared:
        snapshot.clear()  # Python keeps it with the frame, where it would keep a batch or an iterator alive
    return found


def future_of(frame: FrameType) -> liveness.Future:
    return liveness.future_of(frame.f_code, frame.f_lasti)


class Scope:
    """Objects by name, which the walk starts from. The names of this kind cannot be set."""

    is_quiet = False
    """Whether something else answers for what it leads to, so that what cannot be stored there is not named."""

    def __init__(self, name: str, read: Callable[[], Mapping[Any, Any]] = dict) -> None:
        self.name, self._read = name, read

    def read(self) -> dict[Any, Any]:
        return dict(self._read())

    def write(self, values: Mapping[str, Any]) -> bool:
        """Returns whether the variables could be reached."""
        return True


class Globals(Scope):
    """A module's variables. While the script's top level runs, those that it will not read again are left out."""

    def __init__(self, name: str, table: dict[str, Any]) -> None:
        super().__init__(name)
        self.table = table

    def read(self) -> dict[Any, Any]:
        table, reads = self.table, None
        if self.name == "script" and "__file__" in table:  # a notebook's later cells may read anything
            tops = (one for one in stack() if one.f_globals is table and one.f_code.co_filename == table["__file__"])
            top = next((one for one in tops if one.f_code.co_name == "<module>"), None)
            reads = top and future_of(top).reads
        named = list(table.items())
        return {key: one for key, one in named if (reads is None or key in reads) and not _OF_THE_SHELL.fullmatch(key)}

    def write(self, values: Mapping[str, Any]) -> bool:
        self.table.update(values)
        return True


class Locals(Scope):
    """A running function's variables, but for those that it will not read again. Holding its frame would leak them."""

    def __init__(self, name: str, frames: Frames) -> None:
        super().__init__(name)
        self._frames = frames

    def read(self) -> dict[Any, Any]:
        if (frame := self._frames.running().get(self.name)) is None:
            return {}
        code, future = frame.f_code, future_of(frame)
        # The call is made again, with this attempt's rank, paths and tokens.
        given = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - liveness.names_in(code)[1]
        return {
            name: one
            for name, one in locals_of(frame).items()
            if (future.reads is None or name in future.reads) and name.isidentifier()
            if not (type(one) in _AS_GIVEN and name in given and name not in future.assigns)
        }

    def write(self, values: Mapping[str, Any]) -> bool:
        if (frame := self._frames.running().get(self.name)) is None:
            return False
        table, code = frame.f_locals, frame.f_code
        for name in values.keys() & {*code.co_varnames, *code.co_cellvars, *code.co_freevars}:
            table[name] = values[name]
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
            locals_of(frame)
        return True


class Frames:
    """The script's functions between Onward and the one that has opened the run. Outer ones only wait for that.

    Args:
        files: Those of installed packages that count as the script's.
    """

    def __init__(self, files: Container[str] = ()) -> None:
        self._files = files
        self._outer = {(id(one), one.f_code) for one in stack() if not is_runtime(one.f_code.co_filename)}

    def all(self) -> list[FrameType]:
        """Returns them, the innermost first. The first counts even in an installed package, and so do its fellows."""
        found: list[FrameType] = []
        for frame in stack():
            if is_runtime((code := frame.f_code).co_filename):
                continue
            module = str(frame.f_globals.get("__name__"))
            passes_on = code.co_flags & inspect.CO_GENERATOR or module in ("contextlib", "builtins")
            fellow = (
                module.partition(".")[0] == str(found[0].f_globals.get("__name__")).partition(".")[0]
                if found
                else not passes_on
            )
            if fellow or code.co_filename in self._files or is_users_file(code.co_filename):
                found.append(frame)
            if found and (id(frame), code) in self._outer:
                break
        return found

    def running(self) -> dict[str, FrameType]:
        """Returns those that have variables of their own, by name."""
        found, counts = {}, Counter[str]()
        for frame in reversed(self.all()):
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                counts[name := frame.f_code.co_name] += 1
                found[f"{name}()" + "'" * (counts[name] - 1)] = frame
        return found
