"""`outputs-R.json`: the files that a script had written when a checkpoint was taken."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path

from onward.rundir import checkpoint_index
from onward.rundir.checkpoint_index import Damaged, Manifest
from onward.utils.schema import Schema, stored_as

IN_RUN = "run:/"
"""Begins the name of a file in the run's folder. Other names are absolute, or relative to the working folder."""
PROCESSOR = "processor"
"""The folder, in the run's, of the tokenizer or processor that an export needs."""


@dataclass(frozen=True)
class ListedFile(Schema):
    """One of the script's files."""

    size: int = stored_as("bytes")
    mtime: int = stored_as("mtime_ns")
    parts: list[str] | None = stored_as("parts")
    """The checksums of its consecutive pieces, in the folder `outputs`. None if they could not be kept."""
    log: bool = stored_as("log", False)


@dataclass(frozen=True)
class Listing:
    """One rank's files, and the folders that the script made, with the times of their last changes."""

    files: dict[str, ListedFile] = field(default_factory=dict)
    folders: dict[str, int] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    """The later names of folders that the script names by the time, each with the first."""

    def to_bytes(self) -> bytes:
        files = {name: one.to_dict() for name, one in self.files.items()}
        return json.dumps(
            {"files": files, "folders": self.folders, "links": self.links}, separators=(",", ":")
        ).encode()


def name_for(rank: int) -> str:
    return f"outputs-{rank}.json"


def ranks_in(manifest: Manifest) -> list[int]:
    return [rank for rank in range(min(manifest.world, len(manifest.files))) if name_for(rank) in manifest.files]


def read(path: Path, manifest: Manifest, rank: int) -> Listing:
    """Raises `Damaged` unless it is whole and refers only to what the manifest lists."""
    checkpoint_index.obtain_file(path, manifest, name := name_for(rank))
    try:
        found = json.loads(checkpoint_index.reading(path / name, (path / name).read_bytes))
        files = {key: ListedFile.from_dict(one) for key, one in found["files"].items()}
        for key, one in files.items():
            whole = one.parts is None or one.size == sum(manifest.outputs[part] for part in one.parts)
            if not (whole and isinstance(one.mtime, int) and abs(one.mtime) < 1 << 63 and "\0" not in key):
                raise ValueError
        folders = {key: int(one) % (1 << 63) for key, one in found["folders"].items() if "\0" not in key}
        return Listing(files, folders, {key: one for key, one in found["links"].items() if "\0" not in key + one})
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        raise Damaged(f"{name} is no list of files") from None
