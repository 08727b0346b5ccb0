"""The votes of a step, in order. All ranks call each function at the same place.

Every step makes `after_fetch`. That announces whether the next safe point needs a vote, and judges the step before if
it was made by hand. The verdict on a pass travels with the gradients where it can. A step that has failed also gathers
its findings, in `guard/recovery.py`.

So a healthy step has one vote under DDP or by hand, and two under FSDP2 or with unused parameters. It has three with a
communication hook, SyncBatchNorm, a static graph or sparse gradients, and in each micro-batch of a framework. The vote
between the passes lets all ranks leave out the backward pass; without it, each sample that raises would cost a restart.
"""

from __future__ import annotations

from typing import NamedTuple

from onward.distributed.comm import Communicator
from onward.errors import Halt
from onward.rundir.quarantine import Quarantine


class PassFlags(NamedTuple):
    """What a forward and backward pass showed on any rank."""

    failed: int
    failed_forward: int
    spike: int
    differs: int
    """Whether a replayed step has another result than the first time."""
    unshared: int
    """Whether the ranks may have different gradients, which then cannot carry a verdict."""


class FetchFlags(NamedTuple):
    """What any rank has met in loading a step's batches, or asks of the others."""

    interrupted: int
    exhausted: int
    empty: int
    compares: int
    """Whether the step is a replay that is compared with its first run."""
    may_save: int
    """Whether the next safe point needs a vote."""
    failed_late: int = 0
    """Whether an earlier step has proved bad, now that its numbers have come from the device."""


class ManualFlags(NamedTuple):
    """What a step that was made by hand showed on any rank."""

    no_loss: int = 0
    not_finite: int = 0
    spike: int = 0
    refused: int = 0


def at_safe_point(comm: Communicator, signal: int, save_reason: int, dirty: bool, halt: str) -> tuple[int, int, int]:
    """Returns the highest signal, reason to save and dirty flag of any rank, or halts for any rank's reason."""
    signal, save_reason, any_dirty, halting = comm.all_reduce_max([signal, save_reason, dirty, bool(halt)])
    if halting:
        raise Halt(max(comm.all_gather(halt)))
    return signal, save_reason, any_dirty


def after_fetch(
    comm: Communicator, quarantine: Quarantine, halt: str, own: FetchFlags, by_hand: ManualFlags
) -> tuple[str, FetchFlags, ManualFlags]:
    """Shares what loading has set aside. Returns any rank's reason to halt, and the flags over all ranks."""
    if comm.world == 1 and not (quarantine.news or halt):
        return "", own, by_hand
    news, *flags = comm.all_reduce_max([bool(quarantine.news or halt), *own, *by_hand])
    halt = share_quarantine(comm, quarantine, halt) if news else ""
    return halt, FetchFlags(*flags[: len(own)]), ManualFlags(*flags[len(own) :])


def chunk_count(comm: Communicator, own: int) -> int:
    """Returns the most chunks that any rank has. Under FSDP each pass is a collective, so all must make as many."""
    return comm.all_reduce_max([own])[0]


def before_backward(comm: Communicator, *, failed: bool) -> bool:
    """Tells whether the forward pass failed on any rank, which would then be missing from the gradients' all-reduce."""
    return comm.any(failed)


def after_backward(comm: Communicator, own: PassFlags) -> PassFlags:
    """Joins the ranks' verdicts on a pass. The update is applied on all ranks or on none."""
    return PassFlags(*comm.all_reduce_max(own))


def after_manual_step(comm: Communicator, own: ManualFlags) -> ManualFlags:
    """Joins the ranks' verdicts on a step that was made by hand, where they cannot wait for `after_fetch`."""
    return ManualFlags(*comm.all_reduce_max(own))


def share_quarantine(comm: Communicator, quarantine: Quarantine, halt: str = "") -> str:
    """Commits what each rank has just set aside, and returns any rank's reason to halt."""
    shared = comm.all_gather((quarantine.news, halt))
    quarantine.commit(news for news, _ in shared)
    return max(halt for _, halt in shared)
