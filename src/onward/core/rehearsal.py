"""One more step after the save at a stop, so that the resume has a fingerprint to compare its first step with."""

from __future__ import annotations

import signal
from contextlib import suppress
from dataclasses import astuple
from typing import Any

from onward.checkpoint.manager import CheckpointManager
from onward.context.run_context import RunContext
from onward.errors import RESTART
from onward.rundir import journal
from onward.rundir.fingerprints import Fingerprint

_LONGEST_STEP = 5.0
"""In seconds. A spot machine may give only 30, and the upload needs most of them."""
_KINDS: list[Any] = [int] * 5 + [float] * 5


def is_possible(context: RunContext, checkpoints: CheckpointManager, number: int, step_seconds: float) -> bool:
    """All ranks call it together. Whoever presses Ctrl-C is waiting, and may go on with the weights in memory."""
    if context.comm.any(number in (signal.SIGINT, RESTART) or step_seconds > _LONGEST_STEP):
        return False
    checkpoints.wait()  # the step may crash
    return not context.comm.any(not checkpoints.all_written)


def record(context: RunContext) -> None:
    """Puts the ranks' fingerprints into the journal, which goes to the mirror."""
    latest = context.verification.latest
    ranks = context.comm.all_gather([repr(one) for one in astuple(latest)])
    context.journal.record("rehearsed", step=latest.step, fingerprints=ranks)


def recall(context: RunContext) -> None:
    """Gives a new machine the fingerprints that the attempt before has recorded."""
    found = None
    for event in journal.events_backward(context.folder) if context.comm.is_main else ():
        if event.get("event") in ("rehearsed", "started", "resumed", "rewound"):
            found = event.get("fingerprints")
            break
    if isinstance(ranks := context.comm.broadcast(found), list) and len(ranks) == context.comm.world:
        with suppress(ValueError, TypeError):
            own = ranks[context.comm.rank]
            context.verification.recall(Fingerprint(*(kind(one) for kind, one in zip(_KINDS, own, strict=True))))
