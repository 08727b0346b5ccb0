"""`Level`: one running loop of a training, and what a checkpoint needs in order to lead the script back into it."""

from __future__ import annotations

import ast
import copy
import functools
import time
from collections import Counter, UserDict
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, Protocol

from onward.data.cursor import LoadedBatch
from onward.drivers.script import hooks
from onward.drivers.script.replay import Followed
from onward.drivers.script.sites import Site
from onward.drivers.script.state import Mark, StoredLoop

_Path = list[tuple[Any, int]]


class Drawn(NamedTuple):
    """An item that a turn has got: from its `for`, or else by `next` on an `iterator`."""

    iterator: Any
    item: Any
    loaded: list[LoadedBatch]
    whole: Any
    """The item as it came, since many loops pop their labels from a batch or replace its tensors."""

    @classmethod
    def of(cls, iterator: Any, item: Any, loaded: list[LoadedBatch]) -> Drawn:
        return cls(iterator, item, loaded, _shallow_copy(item) if loaded else item)


def _shallow_copy(item: Any) -> Any:
    if type(item) is tuple:
        return tuple(map(_shallow_copy, item))
    return copy.copy(item) if isinstance(item, list | dict | UserDict) else item


class Driver(Protocol):
    """What a level reports to. `hooks.Loop` explains the calls."""

    def exit(self, level: Level, error: BaseException | None) -> None: ...
    def has_left(self, level: Level, number: int) -> bool: ...
    def stays_left(self, test: Any) -> bool: ...
    def before_header(self, level: Level) -> None: ...
    def kept(self, level: Level, value: Any) -> Any: ...
    def follow(self, level: Level, iterable: Any) -> None: ...
    def next_item(self, level: Level) -> Any: ...
    def next_test(self, level: Level) -> bool: ...
    def run_out(self, level: Level) -> None: ...
    def leave(self, number: int, test: Any) -> None: ...
    def survives(self, error: BaseException) -> bool: ...


class Level(hooks.Loop):
    """Passes the hooks of one loop on to the driver.

    Args:
        frame: The function that it runs in.
        outer: The loop round it, unless it is the training's outermost.
    """

    def __init__(self, driver: Driver, site: Site, frame: FrameType, outer: Level | None) -> None:
        self._driver, self.site, self.frame, self.outer = driver, site, frame, outer
        self.depth: int = 0 if outer is None else outer.depth + 1
        self.turn = self.entries = self.first_step = self.first_backward = 0
        """How many turns have begun. The last two are the counts as the present one did."""
        self.began = time.monotonic()
        self.source: Followed | None = None
        self.numbers: range | None = None
        """What a `for` goes through, if that is a range."""
        self.header: Mark | None = None
        self.top_mark: Mark | None = None
        self.stored: StoredLoop | None = None
        """What the pending checkpoint has of it, if its place is inside."""
        self.drawn: list[Drawn] = []
        self.takes_from_kept = self.has_replayed = self.was_dirty = False
        self.seems_short = False
        """Whether the present turn has no `top_mark` only because the one before was short."""
        self.backwards_before = 0
        self.entered: Counter[Site] = Counter()
        self.trained_in: list[_Path] = []
        """How the present turn has come to each inner loop that called `backward`."""
        self.is_savable, self.path = True, _Path()
        if outer is not None:
            self.entries, outer.entered[site] = outer.entered[site], outer.entered[site] + 1
            self.is_savable = outer.top_mark is not None
        if outer is not None and self.is_savable:
            self.path = _path_between(outer.frame, frame)
            self.is_savable = all(_are_apart(self.path, one) for one in outer.trained_in)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            self._driver.exit(self, error)
        finally:
            self.source, self.drawn, self.header, self.top_mark = None, [], None, None
            del self.frame
            hooks.running.pop()

    def has_left(self, number: int) -> bool:
        return self._driver.has_left(self, sorted(self.site.exits).index(number))

    def stays_left(self, test: Any) -> bool:
        return self._driver.stays_left(test)

    def begin(self) -> Callable[[Any], Any]:
        self._driver.before_header(self)
        return self._turns

    def _turns(self, iterable: Any) -> _Turns:
        self._driver.follow(self, iterable)
        return _Turns(functools.partial(self._driver.next_item, self))

    def kept(self, value: Any) -> Any:
        return self._driver.kept(self, value)

    def top(self) -> bool:
        return self._driver.next_test(self)

    def done(self) -> None:
        self._driver.run_out(self)

    def leaving(self, number: int, test: Any, frame: FrameType) -> None:
        if frame is self.frame and number in self.site.exits:
            self._driver.leave(sorted(self.site.exits).index(number), test)

    def survives(self, error: BaseException) -> bool:
        return self._driver.survives(error)

    def begin_turn(self, step: int, backwards: int) -> None:
        self.turn, self.first_step, self.first_backward, self.began = self.turn + 1, step, backwards, time.monotonic()
        if self.entered:
            self.entered, self.trained_in = Counter(), []

    def named_by_header(self) -> dict[str, Any]:
        """Returns the variables that a `for` makes its iterable from."""
        assert isinstance(self.site.node, ast.For)
        variables = self.frame.f_globals | hooks.variables_of(self.frame)
        names = (one.id for one in ast.walk(self.site.node.iter) if isinstance(one, ast.Name))
        return {name: variables[name] for name in names if name in variables}


class _Turns:
    def __init__(self, take: Callable[[], Any]) -> None:
        self._take = take

    def __iter__(self) -> _Turns:
        return self

    def __next__(self) -> Any:
        return self._take()


def _path_between(outer: FrameType, frame: FrameType | None) -> _Path:
    path: _Path = []
    while frame is not None:
        path.append((frame.f_code, frame.f_lineno))
        frame = None if frame is outer else frame.f_back
    return path[::-1]


def _are_apart(path: _Path, earlier: _Path) -> bool:
    """Tells whether other statements lead to two loops. Otherwise the first one's result may be in no variable."""
    own, other = next(((one, two) for one, two in zip(path, earlier, strict=False) if one != two), (None, None))
    return own is not None and other is not None and own[0] is other[0]
