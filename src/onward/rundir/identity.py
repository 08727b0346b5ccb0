"""Telling a script's trainings apart, so that each finds its own run whichever others the script passes over."""

from __future__ import annotations

import dis
import itertools
import json
import os
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from types import FrameType
from typing import Any

from onward.rundir.layout import Folder
from onward.utils import urls
from onward.utils.schema import Schema, stored_as

_TIME = re.compile(
    r"(?<![\d.])((19|20)\d\d[-_./]?[01]\d[-_./]?[0-3]\d|[A-Z][a-z]{2}[0-3]\d|1\d{9}(\.\d+)?)([-_/T :.]?\d\d){0,3}\d*"
    r"|(?<![\d.])[0-2]\d([-_:])[0-5]\d\5[0-5]\d(?!\d)"
)
_LIBRARIES = (
    *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")},
    str(Path(__file__).parents[1]),
    "<frozen",
)
_MOST_ITEMS = 100
_TRIES = re.compile(r"_|(\w+_)?(attempts?|retry|retries|tries)(_\w+)?")
"""Such a variable counts how often one training was tried, or is not used."""


def timeless(value: Any) -> str:
    """Spells a value with its dates and times of day left out, since they differ from one attempt to the next."""
    return (
        _TIME.sub("<time>", value) if isinstance(value, str) else json.dumps(plain(value, times=False), sort_keys=True)
    )


def plain(value: Any, depth: int = 3, *, times: bool = True) -> Any:
    """Returns what JSON can hold of a setting, and is the same in every process."""
    value = getattr(value, "_value_", value) if hasattr(type(value), "__members__") else value
    if isinstance(value, str | PurePath):
        return urls.redact(str(value) if times else timeless(str(value)))[:1000]
    if value is None or isinstance(value, bool | int):
        return value
    if isinstance(value, float) or (type(value).__module__ == "numpy" and not getattr(value, "shape", True)):
        return str(value)
    if depth and isinstance(value, list | tuple):
        return [plain(one, depth - 1, times=times) for one in value[:_MOST_ITEMS]]
    if type(value).__name__ in ("Namespace", "SimpleNamespace") or hasattr(type(value), "__dataclass_fields__"):
        value = getattr(value, "__dict__", value)
    if depth and isinstance(value, Mapping) and len(value) <= _MOST_ITEMS:
        return {str(key): plain(one, depth - 1, times=times) for key, one in value.items()}
    return value.__name__ if isinstance(value, type) or type(value).__name__ == "function" else type(value).__name__


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _loops_around(frame: FrameType) -> dict[int, list[str]]:
    """Returns where each loop that a frame is in begins, and the variables that its `for` assigns."""
    code = [one for one in dis.get_instructions(frame.f_code) if one.opname != "EXTENDED_ARG"]
    # The jumps that are not interrupted lead back from an exception's handler, and close no loop.
    jumps = (one for one in code if "JUMP_BACKWARD" in one.opname and "NO_INTERRUPT" not in one.opname)
    work = [one for one in code if not one.opname.startswith(("POP_TOP", "LOAD_CONST", "STORE_", "DELETE_"))]
    # In Python 3.12 those are ordinary jumps.
    after_handlers = {
        one.offset for before, one in itertools.pairwise(work) if before.opname in ("POP_EXCEPT", "CLEANUP_THROW")
    }
    found: dict[int, list[str]] = {}
    for jump in jumps:
        head = next(number for number, one in enumerate(code) if one.offset >= jump.argval)
        is_for = code[head].opname == "FOR_ITER"
        end = code[head].argval if is_for else jump.offset
        leaves_handler = not is_for and jump.offset in after_handlers and sys.version_info[:2] == (3, 12)
        if jump.argval <= frame.f_lasti <= end and not leaves_handler:
            names = found[jump.argval] = []
            for one in code[head + 1 :] if is_for else ():
                if not one.opname.startswith(("STORE_", "UNPACK_")):
                    break
                stored = one.argval if isinstance(one.argval, tuple) else (one.argval,)
                names += [name for name in stored[: 2 - one.opname.endswith("LOAD_FAST")] if isinstance(name, str)]
    return found


def turns() -> dict[tuple[int, int], dict[str, Any]]:
    """Returns the variables of each loop of the script's that the caller is in. An Optuna trial counts as one."""
    found: dict[tuple[int, int], dict[str, Any]] = {}
    for frame in _frames():
        if str(frame.f_globals.get("__name__")).startswith("optuna.") and hasattr(
            frame.f_locals.get("trial"), "params"
        ):
            found[0, 0] = plain(frame.f_locals["trial"].params)
        elif not frame.f_code.co_filename.startswith(_LIBRARIES):
            for start, names in _loops_around(frame).items():
                names = [name for name in names if not _TRIES.fullmatch(name)]
                found[id(frame), start] = {name: plain(frame.f_locals.get(name), times=False) for name in names}
    return found


@dataclass(frozen=True)
class Identity(Schema):
    """What identity.json says of a training."""

    asked: str = stored_as("asked", "")
    """The folder that it asked for."""
    settings: dict[str, Any] | None = stored_as("settings", None)
    """None for a run of an earlier format."""
    turn: list[dict[str, Any]] = stored_as("turn", default_factory=list)
    """The variables of the loops in which the script began it."""

    @classmethod
    def now(cls, asked: Path, settings: Mapping[str, Any] | None) -> Identity:
        turn = list(turns().values())
        return cls(str(asked), {str(key): plain(one, times=False) for key, one in (settings or {}).items()}, turn)

    @classmethod
    def read(cls, folder: Folder) -> Identity | None:
        with suppress(OSError, ValueError, TypeError, AttributeError, RecursionError):
            if isinstance((found := cls.from_dict(json.loads(folder.identity.read_bytes()))).asked, str):
                return found
        return None

    def write(self, folder: Folder) -> None:
        with suppress(OSError):
            if self != self.read(folder):
                (draft := folder.path / ".identity.json.partial").write_text(json.dumps(self.to_dict()), "utf-8")
                os.replace(draft, folder.identity)


@dataclass(frozen=True)
class Candidate:
    """A run that no other training of this attempt has taken."""

    folder: Path
    identity: Identity
    finished: bool = False


def choose(own: Identity, runs: list[Candidate], *, by_name: bool, restarted: bool, edited: bool) -> Path | None:
    """Returns the run that a training goes on with, or None if it needs a new one. A pure decision.

    Args:
        own: The training.
        runs: The runs that it may have, in the order in which they began.
        by_name: Whether the folder that it asks for is meant to be the run's, so that the name alone decides.
        restarted: Whether the supervisor has started the script again, which is therefore unedited.
        edited: Whether the user has said that its settings have changed.
    """
    named = [one for one in runs if one.identity.asked == own.asked]
    alike = [one for one in runs if timeless(one.identity.asked) == timeless(own.asked)]
    same_turn = [one for one in named + alike if one.identity.turn == own.turn or one.identity.settings is None]
    found = (named if by_name else []) + [one for one in same_turn if one.identity.settings in (own.settings, None)]
    if own.turn:  # in a sweep, other settings are another trial
        found += same_turn if edited else []
    else:  # they are an edit, and the run's own checks judge it
        found += [one for one in named + alike + runs if not (restarted and one.finished and one not in alike)]
    return found[0].folder if found else None


def paths_in_variables() -> set[str]:
    """Returns the real paths with a time in them that the script's running functions hold, also as options."""
    frames = [frame for frame in _frames() if not frame.f_code.co_filename.startswith(_LIBRARIES)]
    values = [one for frame in frames for table in (frame.f_locals, frame.f_globals) for one in list(table.values())]
    holders = [one for one in values if type(one).__name__.endswith(("Namespace", "SummaryWriter"))]
    values += [part for one in holders for part in getattr(one, "__dict__", {}).values()]
    texts = (str(one) for one in values if issubclass(type(one), str | PurePath))
    return {os.path.realpath(one) for one in texts if len(one) < 1000 and "\0" not in one and _TIME.search(one)}
