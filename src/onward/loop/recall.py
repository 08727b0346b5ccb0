"""Choosing the checkpoint to go back to: the newest whole one, and never nothing in silence."""

from __future__ import annotations

import platform
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from onward import units
from onward.checkpoint import loading
from onward.checkpoint.loading import Stored
from onward.errors import Halt
from onward.ranks import Ranks
from onward.record import catalog, lines
from onward.record.catalog import Checkpoint, Damaged
from onward.record.journal import Journal
from onward.record.layout import Folder

Damage = list[tuple[Checkpoint, str]]


def first_whole(candidates: Sequence[Checkpoint], ranks: Ranks) -> tuple[Stored | None, Damage]:
    """A checkpoint counts only if every rank's part of it is whole."""
    damage: Damage = []
    for checkpoint in candidates:
        stored, problem, refusal = None, "", ""
        try:
            stored = loading.read(checkpoint.path, rank=ranks.rank, world=ranks.world)
        except Damaged as error:
            problem = str(error)
        except Halt as error:
            refusal = str(error)
        problem, refusal = map(max, zip(*ranks.gather((problem, refusal)), strict=True))
        if refusal:
            raise Halt(refusal)
        if problem:
            damage.append((checkpoint, problem))
        elif stored is not None and stored.manifest.resumable:
            return Stored(checkpoint, stored.manifest, stored.state), damage
    return None, damage


def to_resume(folder: Folder, ranks: Ranks) -> tuple[Stored | None, Damage]:
    try:
        candidates = ranks.from_first(catalog.find(folder)[::-1])
    except OSError as error:
        raise Halt(f"The checkpoints of {folder.path} cannot be listed: {error}. Mend that, then run again.") from None
    stored, damage = first_whole(candidates, ranks)
    afresh = f"To start from zero on purpose, remove {folder.path} or choose another folder."
    if stored is None and damage:
        problems = units.some([f"{checkpoint.path.name}: {problem}" for checkpoint, problem in damage])
        raise Halt(f"No checkpoint of {folder.path} is whole ({problems}). Restore one from a backup. {afresh}")
    if stored is None:
        events = lines.read(folder.journal) if ranks.first else ()
        saved = [event for event in events if event.get("event") == "saved" and event.get("reason") != "best"]
        if last := ranks.from_first(saved[-1:]):
            raise Halt(
                f"{folder.path} has no checkpoint, though it saved step {last[0].get('step')} as "
                f"{last[0].get('path')}. Put it back, or mount its disk. {afresh}"
            )
    return stored, damage


def step_of_last_crash(folder: Folder) -> int | None:
    with suppress(OSError):
        for _, event in lines.read_backward(folder.journal):
            if event.get("event") in ("started", "resumed"):
                break
            if event.get("event") == "crashed" and event.get("kind") != "peer":
                return event.get("step")
    return None


def pass_over(damage: Damage, instead: Checkpoint, journal: Journal, ranks: Ranks) -> None:
    for checkpoint, problem in damage:
        message = f"The checkpoint of {checkpoint} is damaged: {problem}. It is passed over, and {instead} is used."
        journal.record("damaged", message, step=checkpoint.step, path=str(checkpoint.path), problem=problem)
        if ranks.first:
            catalog.set_aside(checkpoint.path)


def machine(devices: Sequence[torch.device], world: int, *, compiled: bool) -> dict[str, Any]:
    """What the last bits of a result depend on."""
    kinds = {torch.cuda.get_device_name(device) if device.type == "cuda" else device.type for device in set(devices)}
    facts = {
        "the torch version": str(torch.__version__),
        "the device": ", ".join(sorted(kinds)),
        "the number of ranks": world,
        "torch.compile": "on" if compiled else "off",
        "the precision of float32 products": torch.backends.cuda.matmul.fp32_precision if "cpu" not in kinds else None,
        "use_deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
    }
    if kinds <= {"cpu"}:
        facts["the thread count"] = torch.get_num_threads()
        facts["the processor"] = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return facts
