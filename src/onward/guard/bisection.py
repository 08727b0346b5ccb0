"""Finding the few items that make a whole fail. Pure: trying them is the caller's business."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def _halves(items: Sequence[T]) -> list[Sequence[T]]:
    return [items[: len(items) // 2], items[len(items) // 2 :]]


def culprits(items: Sequence[T], fails: Callable[[Sequence[T]], bool]) -> list[T]:
    """Returns the items that fail by themselves. Both halves are always tried, so that no culprit hides another."""
    if len(items) == 1:
        return list(items) if fails(items) else []
    found: list[T] = []
    for half in _halves(items):
        if len(half) == 1 or fails(half):
            found += culprits(half, fails)
    return found


def passing_part(items: Sequence[T], fails: Callable[[Sequence[T]], bool], tries: int) -> Sequence[T] | None:
    """Returns the largest run of items that passes within `tries`, or else one of a few single ones."""
    queue = deque(_halves(items) if len(items) > 1 else ())
    for _ in range(tries):
        if not queue:
            return None
        part = queue.popleft()
        if not fails(part):
            return part
        queue.extend(_halves(part) if len(part) > 1 else ())
    return next((part[:1] for part in list(queue)[:: max(1, len(queue) // 8)] if not fails(part[:1])), None)
