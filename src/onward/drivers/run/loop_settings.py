"""What the code before a loop does to the optimizers and to which parameters learn.

An edit there cannot take effect in mid-loop: after a resume that code sees later weights, so another value need not be
an edit at all. The stored one counts, and the resume says so.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from onward.state.edits import RATES
from onward.state.tracked import Tracked
from onward.utils import digests, pytree

Settings = Mapping[str, Any]
"""By name, a digest, or a number with the unit that an edit of the script's first rate scales it by."""


def of(tracked: Tracked) -> Settings:
    """A group is known by its first parameter, since the groups' order may be edited."""
    found: dict[str, Any] = {}
    for optimizer in tracked.optimizers:
        groups = [one for one in optimizer.mark()["groups"] if one["members"]]
        members = sorted(sorted(one["members"]) for one in groups)
        found[f"which parameters {optimizer.name} has"] = digests.of(repr(members))
        for group in groups:
            which = f" for {min(group['members'])}" if len(groups) > 1 else ""
            rate = group["declared"].get("initial_lr", group["declared"].get("lr"))
            for key, value in group["settings"].items():
                unit = rate if key in RATES and type(rate) is float and rate else 1
                numbers = (one for one in pytree.leaves(value) if type(one[1]) in (int, float, bool))
                found |= {f"`{optimizer.name}.{key}{place}`{which}": [one, unit] for place, one in numbers}
    for module in tracked.modules:
        frozen = sorted(key for key, one in module.parameters().items() if not one.requires_grad)
        found[f"which parameters of {module.name} are frozen"] = digests.of(repr(frozen))
    return found


def overridden(then: Settings, now: Settings, held: Settings, loaded: Settings) -> Iterator[str]:
    """Yields a clause for each setting with which the loop `now` begins otherwise than `then`, and that is not `held`.

    One that is still as it was `loaded` has come from the checkpoint, and not from the script.
    """
    for name, value in now.items():
        if value in (then.get(name, value), held.get(name, value), loaded.get(name)):
            continue
        if isinstance(value, str):
            yield f"the code before the loop has changed {name}"
        elif not math.isclose(value[0] / value[1], then[name][0] / then[name][1]):
            yield f"{name} now begins as {value[0]:g} (it was {then[name][0]:g}), and goes on from {held[name][0]:g}"
