"""Reading checkpoints. Nothing is used before its checksum has matched."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from onward import units
from onward.checkpoint import tensor_file
from onward.checkpoint.snapshot import part_name
from onward.checkpoint.tree import Decoder
from onward.errors import Halt, UsageError
from onward.record import catalog
from onward.record.catalog import Checkpoint, Damaged
from onward.record.journal import say
from onward.record.layout import Folder


@dataclass(frozen=True)
class Stored:
    checkpoint: Checkpoint
    manifest: dict[str, Any]
    state: dict[str, Any]


def read(path: Path, *, rank: int = 0, world: int | None = None) -> Stored:
    """With `world`, the state that `rank` restores. Without, private CPU copies of rank 0's, with shards joined."""
    manifest = catalog.read_manifest(path)
    stored_world = manifest.get("world", 1)
    own = rank % stored_world

    @cache
    def part(number: int) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        name = part_name(number)
        catalog.verify_file(path, manifest, f"{name}.json")
        file = f"{name}.safetensors"
        # A restore maps the file, since it copies into tensors that exist already.
        tensors = tensor_file.read_whole(path / file, manifest["files"].get(file, {})) if world is None else None
        if tensors is None:
            catalog.verify_file(path, manifest, file)
            tensors = safetensors.torch.load_file(path / file)
            tensors = {key: one.clone() for key, one in tensors.items()} if world is None else tensors
        return json.loads((path / f"{name}.json").read_bytes()), tensors

    def pieces_of(key: str) -> list[tuple[list[int], torch.Tensor]]:
        owners = [own] if world == stored_world else range(stored_world)
        return [(part(owner)[0]["offsets"][key], part(owner)[1][key]) for owner in owners]

    try:
        decoder = Decoder(part(0)[1] | part(own)[1], pieces_of, to_restore=world is not None)
        state = decoder.decode(part(own)[0]["tree"])
    except (OSError, ValueError, LookupError, TypeError, RecursionError, safetensors.SafetensorError) as error:
        raise Damaged(f"its contents cannot be decoded ({error})") from None
    return Stored(Checkpoint(manifest["step"], 0, path), manifest, state)


def choose(path: str | os.PathLike[str], which: str | int) -> Stored:
    if (Path(path) / catalog.MANIFEST).exists() or (Path(path) / "state.json").exists():
        try:
            return read(Path(path))
        except Damaged as damage:
            raise Halt(f"{path} is damaged: {damage}. Give the run's folder to get the newest whole one.") from None
    folder = Folder.existing(path)
    candidates = _candidates(folder, which)
    problems: list[str] = []
    while candidates:
        checkpoint = candidates.pop()
        try:
            stored = read(checkpoint.path)
        except Damaged as damage:
            if checkpoint.path.exists():
                problems.append(f"{checkpoint.path.name}: {damage}")
            else:  # a running trainer has just replaced it
                candidates = _candidates(folder, which)
            continue
        if problems:
            say(f"Passed over {units.some(problems)}. Loaded {checkpoint} instead.")
        return stored
    raise Halt(f"{path} has no whole checkpoint to load ({units.some(problems)}). Restore one from a backup.")


def _candidates(folder: Folder, which: str | int) -> list[Checkpoint]:
    found = catalog.find(folder)
    if not found:
        raise UsageError(f"{folder.path} has no checkpoint yet. Train first.")
    if which == "latest":
        return found
    if which == "best":
        if best := [checkpoint for checkpoint, manifest in catalog.readable(folder) if manifest["best"]]:
            return best
        raise UsageError(
            f"{folder.path} has no best checkpoint. Train with best='min:NAME' and log that metric, or load 'latest'."
        )
    if chosen := [checkpoint for checkpoint in found if str(checkpoint.step) == str(which)]:
        return chosen
    steps = ", ".join(str(step) for step in sorted({checkpoint.step for checkpoint in found})[-20:])
    raise UsageError(f"{folder.path} has no checkpoint {which!r}. Choose 'latest', 'best' or a step: {steps}.")


class Loaded(dict[str, Any]):
    """State dicts by tracked name."""

    step: int
    config: dict[str, Any]

    def __reduce__(self) -> Any:
        from collections import OrderedDict  # which `torch.load` accepts without trusting the file

        return OrderedDict, (), None, None, iter(self.items())


def load(path: str | os.PathLike[str], which: str | int = "latest") -> Loaded:
    """The tracked state of a run, a checkpoint or a reproduction, as state dicts by name, on the CPU.

    `which` is "latest", "best" or a step. A damaged checkpoint is passed over with a message. The result also has
    the attributes `step` and `config`.
    """
    stored = choose(path, which)
    loaded = Loaded(stored.state["tracked"])
    loaded.step, loaded.config = stored.checkpoint.step, stored.state.get("config") or {}
    for name, notes in stored.state.get("notes", {}).items():
        if notes["kind"] == "module":
            loaded[name]._metadata = notes["metadata"]
    return loaded
