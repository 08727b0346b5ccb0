"""Commands on a run's folder."""

import json
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from onward.errors import UsageError
from onward.explain.status import is_here
from onward.mirror.editing import editing
from onward.mirror.locating import open_run
from onward.rundir import checkpoint_index, retention
from onward.rundir.decision_log import DecisionLog, release, standing_entries
from onward.rundir.layout import Folder
from onward.rundir.quarantine import describe
from onward.utils import jsonl, units
from onward.utils.log import say

Directory = Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder, or its mirror's URL.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _examined(folder: Folder, *, verify: bool) -> list[dict[str, Any]]:
    rows, found = [], checkpoint_index.find(folder)
    for checkpoint in (one for one in found if is_here(folder, one)):
        row: dict[str, Any] = {"step": checkpoint.step, "path": folder.location_of(checkpoint.path), "damage": None}
        try:
            manifest = checkpoint_index.read_manifest(checkpoint.path)
            if verify and (folder.is_remote or not checkpoint_index.is_partial(checkpoint.path)):
                checkpoint_index.verify(checkpoint.path, fetch=folder.is_remote)
                for file in checkpoint.path.glob("*.safetensors") if folder.is_remote else ():
                    file.unlink()
            elif not folder.is_remote and checkpoint_index.is_partial(checkpoint.path):
                row["partial"] = True
            row |= {key: manifest.to_dict()[key] for key in ("epoch", "time", "resumable", "best", "milestone")}
            row["bytes"] = manifest.byte_count
        except checkpoint_index.Damaged as damage:
            row["damage"] = str(damage)
        if row["damage"] is None or checkpoint.path.exists():  # a running trainer may have just pruned it
            rows.append(row)
    if found and not rows and checkpoint_index.find(folder) != found:
        return _examined(folder, verify=verify)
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
    folder = open_run(directory)
    if prune and folder.is_remote:
        raise UsageError(f"{folder} is a mirror, which its trainer prunes. Lower keep= or --keep there.")
    if keep is not None and not prune:
        raise UsageError("--keep goes with --prune.")
    if prune:
        _prune(folder, keep or 1)
    rows = _examined(folder, verify=verify)
    if as_json:
        print(json.dumps(rows, indent=1))
    root = folder if folder.is_remote else folder.path.absolute()
    names = [row["path"].removeprefix(f"{root}/") for row in rows]
    width = max(map(len, names), default=0)
    for row, name in () if as_json else zip(rows, names, strict=True):
        if row["damage"]:
            notes = f"DAMAGED: {row['damage']}"
        else:
            best = row["best"] and f"best {row['best']['of']} = {row['best']['value']:.6g}"
            tags: list[Any] = [
                best,
                row["milestone"] and "milestone",
                not row["resumable"] and "weights only",
                "partly in the mirror" if row.get("partial") else verify and "whole",
            ]
            saved = time.strftime("%Y-%m-%d %H:%M", time.localtime(row["time"]))
            notes = f"epoch {row['epoch']:<5,} {units.size(row['bytes']):>9}  {saved}  {', '.join(filter(None, tags))}"
        print(units.in_one_line(f"{name:<{width}}  {notes}".rstrip()))
    if not rows:
        say(f"{folder} has no checkpoint.")
    raise typer.Exit(int(any(row["damage"] for row in rows)))


def _prune(folder: Folder, keep: int) -> None:
    with editing(folder.path):
        rows = _examined(folder, verify=True)
        whole = [row for row in rows if not row["damage"]]
        if not any(row["resumable"] for row in whole):
            raise UsageError(f"{folder.path} has no whole checkpoint, so nothing is pruned.")
        held = [retention.Retained.of(checkpoint_index.Manifest.from_dict(row)) for row in whole]
        surplus = [whole[index] for index in retention.surplus(held, keep)]
        own = [one.absolute() for one in folder.own_checkpoint_dirs()]
        paths = [Path(row["path"]) for row in rows if row["damage"] or row in surplus]
        shared = checkpoint_index.SharedFiles()
        for _, manifest in checkpoint_index.readable(folder):
            shared.note(manifest)
        for path in (doomed := [path for path in paths if path.parent in own]):
            checkpoint_index.remove(path)
        for one in own:
            checkpoint_index.sweep(one, *checkpoint_index.SET_ASIDE, checkpoint_index.PARTIAL, checkpoint_index.TRASH)
            shared.remove_unused(one)
        say(f"Removed {units.count(len(doomed), 'checkpoint')}.")


def export(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder, or one checkpoint.")],
    out: Annotated[
        Path, typer.Argument(help="A .safetensors file, .pt for torch.load, or a folder for from_pretrained.")
    ],
    which: Annotated[
        str | None, typer.Option(help="'latest', 'best' or a step. By default the model that the script would save.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The tracked module, if there are several.")] = None,
    untie: Annotated[bool, typer.Option("--untie", help="Write tied weights under each of their names.")] = False,
) -> None:
    """Write a model's plain weights, for use without Onward."""
    from onward.checkpoint.export import export_weights

    say(export_weights(directory, out, which, name, untie=untie))


def quarantine(
    directory: Directory,
    samples: Annotated[list[str] | None, typer.Argument(help="Indices or names. By default all.")] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Let them train again, once they are mended.")] = False,
) -> None:
    """List or clear the samples that a run has set aside."""
    folder = open_run(directory, ["quarantine"])
    entries = standing_entries(jsonl.read(folder.quarantine))
    for wanted in samples or ():
        if not any(wanted in (entry.name, str(entry.index)) for entry in entries):
            raise UsageError(f"{wanted} is not in the quarantine. `onward quarantine {folder}` lists what is.")
    chosen = [entry for entry in entries if not samples or {entry.name, str(entry.index)} & set(samples)]
    if not clear:
        for entry in chosen:
            print(units.in_one_line(f"step {entry.step:,}: {describe(entry)} {entry.reason}"))
        say(f"{units.count(len(entries), 'entry', 'entries')} in all.")
        return
    with editing(directory) as folder:
        decision_log = DecisionLog(folder.quarantine)
        decision_log.add(*map(release, chosen))
        decision_log.close()
        if decision_log.unwritten():
            raise UsageError(f"{folder.quarantine} cannot be written. Free some room there, then try again.")
    say(f"Cleared {units.count(len(chosen), 'entry', 'entries')}. Any that is still bad will be set aside again.")
