"""Telling what the user edited in the script from what training changed. Pure.

Three values meet: what the script declared when the checkpoint was taken, what it declares now, and what was stored.
Where the first two differ the edit wins; everywhere else the stored value does.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from onward.utils.pytree import same

RATES = ("lr", "initial_lr")


@dataclass(frozen=True)
class Edit:
    """A setting that the user has changed in the script."""

    path: str
    before: Any
    now: Any

    def __str__(self) -> str:
        return f"{self.path} is now {_brief(self.now)} (it was {_brief(self.before)})"


def is_typed(value: Any) -> bool:
    """Tells whether it is a number that someone may have typed. A time or a draw has more digits."""
    return type(value) in (int, float) and len(repr(value)) < 10


def _brief(value: Any) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else repr(value)
    return text if len(text) <= 80 else text[:79] + "…"


def carry(before: Any, now: Any, stored: Any, edits: list[Edit], path: str = "") -> Any:
    """Returns `stored` with the edits applied, which are also appended to `edits`."""
    if type(before) is type(now) is type(stored) is dict:
        return {
            key: carry(before[key], now[key], value, edits, f"{path}.{key}") if key in before and key in now else value
            for key, value in stored.items()
        }
    if same(before, now):
        return stored
    if type(before) is type(now) is type(stored) is list and len(before) == len(now) <= len(stored):
        merged = [
            carry(*three, edits, f"{path}[{index}]")
            for index, three in enumerate(zip(before, now, stored, strict=False))
        ]
        return merged + stored[len(now) :]
    edits.append(Edit(path, before, now))
    return now


def carry_into_group(
    before: dict[str, Any], now: dict[str, Any], stored: dict[str, Any], edits: list[Edit], path: str
) -> dict[str, Any]:
    """Does as `carry` for an optimizer's group, where a new learning rate scales the schedule."""
    merged: dict[str, Any] = carry({k: v for k, v in before.items() if k not in RATES}, now, stored, edits, path)
    base = "initial_lr" if "initial_lr" in before and "initial_lr" in now else "lr"
    old, new = before.get(base), now.get(base)
    if not same(old, new):
        edits.append(Edit(f"{path}.lr", old, new))
        for key in merged.keys() & RATES:
            merged[key] = merged[key] * (new / old) if old and new and merged[key] not in (old, None) else new
    return merged


def config_changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    changes = [f"{key} was removed" for key in before if key not in now]
    for key, value in now.items():
        if key not in before:
            changes.append(f"{key} was added, as {_brief(value)}")
        elif not same(before[key], value):
            changes.append(str(Edit(str(key), before[key], value)))
    return changes
