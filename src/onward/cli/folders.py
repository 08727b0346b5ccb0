"""Commands on a run's folder."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from onward.checkpoint import retention
from onward.errors import UsageError
from onward.rundir import checkpoint_index, jsonl
from onward.rundir.decision_log import DecisionLog, release, standing_entries
from onward.rundir.layout import Folder, Lock
from onward.rundir.quarantine import describe
from onward.utils import units
from onward.utils.log import say

Directory = Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@contextmanager
def _held(folder: Folder) -> Iterator[None]:
    lock = Lock(folder.trainer_lock)
    lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _examined(folder: Folder, *, verify: bool) -> list[dict[str, Any]]:
    rows = []
    for checkpoint in checkpoint_index.find(folder):
        row: dict[str, Any] = {"step": checkpoint.step, "path": str(checkpoint.path.absolute()), "damage": None}
        try:
            manifest = (
                checkpoint_index.verify(checkpoint.path) if verify else checkpoint_index.read_manifest(checkpoint.path)
            )
            row |= {key: manifest.to_dict()[key] for key in ("epoch", "time", "resumable", "best", "milestone")}
            row["bytes"] = manifest.byte_count
        except checkpoint_index.Damaged as damage:
            row["damage"] = str(damage)
        if row["damage"] is None or checkpoint.path.exists():  # a running trainer may have just pruned it
            rows.append(row)
    for row in [row for row in rows if row.get("best")][:-1]:
        row["best"] = None
    return rows


def checkpoints(
    directory: Directory,
    verify: Annotated[bool, typer.Option("--verify", help="Check every byte. Exits 1 if one is damaged.")] = False,
    prune: Annotated[bool, typer.Option("--prune", help="Delete all but --keep, the best and the milestones.")] = False,
    keep: Annotated[int | None, typer.Option(min=1, help="With --prune. By default 1, the newest whole one.")] = None,
    as_json: AsJson = False,
) -> None:
    """List, verify and prune a run's checkpoints."""
    folder = Folder.existing(directory)
    if keep is not None and not prune:
        raise UsageError("--keep goes with --prune.")
    if prune:
        _prune(folder, keep or 1)
    rows = _examined(folder, verify=verify)
    if as_json:
        print(json.dumps(rows, indent=1))
    for row in () if as_json else rows:
        if row["damage"]:
            notes = f"DAMAGED: {row['damage']}"
        else:
            best = row["best"] and f"best {row['best']['of']} = {row['best']['value']:.6g}"
            tags: list[Any] = [
                best,
                row["milestone"] and "milestone",
                not row["resumable"] and "weights only",
                verify and "whole",
            ]
            saved = time.strftime("%Y-%m-%d %H:%M", time.localtime(row["time"]))
            notes = f"epoch {row['epoch']:<5,} {units.size(row['bytes']):>9}  {saved}  {', '.join(filter(None, tags))}"
        print(units.printable(f"{os.path.relpath(row['path'], directory):<30} {notes}".rstrip()))
    if not rows:
        say(f"{directory} has no checkpoint.")
    raise typer.Exit(int(any(row["damage"] for row in rows)))


def _prune(folder: Folder, keep: int) -> None:
    with _held(folder):
        rows = _examined(folder, verify=True)
        whole = [row for row in rows if not row["damage"]]
        if not any(row["resumable"] for row in whole):
            raise UsageError(f"{folder.path} has no whole checkpoint, so nothing is pruned.")
        held = [retention.Retained.of(checkpoint_index.Manifest.from_dict(row)) for row in whole]
        surplus = [whole[index] for index in retention.surplus(held, keep)]
        own = [one.absolute() for one in folder.own_checkpoint_dirs()]
        paths = [Path(row["path"]) for row in rows if row["damage"] or row in surplus]
        for path in (doomed := [path for path in paths if path.parent in own]):
            checkpoint_index.remove(path)
        for one in own:
            checkpoint_index.sweep(one, checkpoint_index.DAMAGED, checkpoint_index.PARTIAL, checkpoint_index.TRASH)
        say(f"Removed {units.count(len(doomed), 'checkpoint')}.")


def export(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder, or one checkpoint.")],
    out: Annotated[
        Path, typer.Argument(help="A .safetensors file, .pt for torch.load, or a folder for from_pretrained.")
    ],
    which: Annotated[str, typer.Option(help="'latest', 'best' or a step.")] = "latest",
    name: Annotated[str | None, typer.Option(help="The tracked module, if there are several.")] = None,
) -> None:
    """Write a model's plain weights, for `load_state_dict` or `from_pretrained` elsewhere."""
    from onward.checkpoint.export import export_weights

    say(export_weights(directory, out, which, name))


def quarantine(
    directory: Directory,
    samples: Annotated[list[str] | None, typer.Argument(help="Indices or names. By default all.")] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Let them train again, once they are mended.")] = False,
) -> None:
    """List the samples that a run has set aside, or clear them."""
    folder = Folder.existing(directory)
    entries = standing_entries(jsonl.read(folder.quarantine))
    for wanted in samples or ():
        if not any(wanted in (entry.name, str(entry.index)) for entry in entries):
            raise UsageError(f"{wanted} is not in the quarantine. `onward quarantine {directory}` lists what is.")
    chosen = [entry for entry in entries if not samples or {entry.name, str(entry.index)} & set(samples)]
    if not clear:
        for entry in chosen:
            print(units.printable(f"step {entry.step:,}: {describe(entry)} {entry.reason}"))
        say(f"{units.count(len(entries), 'entry', 'entries')} in all.")
        return
    with _held(folder):
        decision_log = DecisionLog(folder.quarantine)
        decision_log.add(*map(release, chosen))
        decision_log.close()
        if decision_log.unwritten():
            raise UsageError(f"{folder.quarantine} cannot be written. Free some room there, then try again.")
    say(f"Cleared {units.count(len(chosen), 'entry', 'entries')}. Any that is still bad will be set aside again.")
