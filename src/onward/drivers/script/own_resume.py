"""The loops of a script that has resumed by itself, and so has made their items from a checkpoint of its own."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral
from typing import Any

from torch.utils.data import DataLoader

from onward.drivers.script.levels import Level
from onward.drivers.script.replay import Followed
from onward.drivers.script.state import LoopsState
from onward.errors import Halt
from onward.session.session import Session
from onward.utils import pytree


def whole_range(session: Session[LoopsState], level: Level, now: range) -> range:
    """Returns a loop's range with the first numbers that it now leaves out, as `trange(start, end)` does."""
    if level.stored is None or level.stored.numbers is None:
        return now
    then = range(*level.stored.numbers)
    turns, rest = divmod(now.start - then.start, then.step)
    is_later = now.step == then.step and turns > 0 and not rest
    if not (is_later and (now.stop == then.stop or session.state.has_resumed_by_itself)):
        return now
    change = f"the loop at {level.site} now ends before {now.stop:,}, where it ended before {then.stop:,}"
    if now.stop != then.stop and session.process.hints.restarted:
        session.state.checks.note_inexact(f"the script has resumed by itself, and {change}")
    elif now.stop != then.stop:
        message = f"The script has resumed by itself, and {change}."
        session.records.journal.record("changed", message, what="config", step=session.position.step)
    return range(then.start, now.stop, then.step)


def refuse_other_items(level: Level, source: Followed, stored: dict[str, Any], *, is_whole: bool) -> None:
    """Going on by the count of turns would leave out as many as the script has left out itself."""
    if level.outer is not None:
        differs = not is_whole
    elif stored["count"]:
        counts = all(isinstance(one, Integral) for _, one in pytree.leaves(source.item))
        differs = not is_whole or (counts and not source.matches(stored))
    else:  # there is no item to compare, so nothing will do that the script may have made from its loaded numbers
        made = level.named_by_header().values() if level.numbers is None else ()
        differs = any(isinstance(one, Iterable) and not isinstance(one, str | DataLoader | type) for one in made)
    if differs:
        raise Halt(
            f"The script has resumed by itself, and so the loop at {level.site} may give other items than it "
            "first did. Nothing was changed. Start the script without its own resume, or leave that to it with "
            "`onward run --no-attach`."
        )
