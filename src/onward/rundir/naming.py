"""Which folder a `Run` gets: the one that it asks for, unless `ONWARD_DIR` or a restart says otherwise."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from onward.errors import UsageError
from onward.rundir import fresh, jsonl
from onward.rundir.heartbeat import MIRROR, RestartHints
from onward.rundir.layout import Folder
from onward.rundir.mirror_state import MirrorState
from onward.utils import urls
from onward.utils.log import say

_ATTACHED = ".attached"
_claimed: dict[str, dict[Path, Path]] = {}
"""For each value of ONWARD_DIR: the folders that this process has asked for, in order, and those that it got."""


def _claims() -> dict[Path, Path]:
    return _claimed.setdefault(os.environ.get("ONWARD_DIR", ""), {})


def absolute(path: str | os.PathLike[str]) -> Path:
    """Returns a folder's absolute path. A URL stands for a folder in the user's cache."""
    # Earlier releases took a URL for a relative path, and a run that lies there stays there.
    if (url := urls.as_url(path)) is None or Folder(Path(path)).is_a_run():
        return Path(path).expanduser().absolute()
    url = urls.shown(url)
    name = re.sub(r"[^\w.-]", "_", url.rpartition("/")[2])[:60]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return (cache / "onward" / "runs" / f"{name}-{hashlib.sha256(os.fsencode(url)).hexdigest()[:12]}").absolute()


def mirror_root(given: str | os.PathLike[str] | None = None) -> str | None:
    """Returns the URL that the environment names as the mirror, or else the `given` one."""
    location = os.environ.get(MIRROR) or urls.as_url(os.environ.get("ONWARD_DIR", "")) or given
    return mirror_url(location) if location else None


def mirror_url(location: str | os.PathLike[str]) -> str:
    """Refuses a location with no scheme, since a mistyped URL would become a folder on the disk that is at risk."""
    if url := urls.as_url(location):
        return url
    raise UsageError(
        f"The mirror {urls.shown(os.fspath(location))} is not a URL. Write a bucket as s3://bucket/name, and a folder "
        f"as file://{absolute(location) if ':' not in os.fspath(location) else '/mnt/disk/name'}."
    )


def mirror_of(folder: Path, given: str | os.PathLike[str] | None = None) -> str | None:
    """Returns the URL of a folder's mirror. Under one from the environment, further runs get `run-2` and so on."""
    if (url := mirror_root(given)) is None:
        return None
    if url.startswith("file://") and Path(url.removeprefix("file://")).resolve() == folder.resolve():
        raise UsageError(f"The mirror {url} is the run's own folder. Give a place on another disk, or a bucket.")
    named, claimed = os.environ.get("ONWARD_DIR"), list(dict.fromkeys(_claims().values()))
    if named:
        return url if folder.parent != absolute(named) else urls.join(url, folder.name)
    if not os.environ.get(MIRROR) or folder not in claimed:
        return url
    # A script may pass over runs that have finished, so a folder keeps the place that it has had.
    if known := re.fullmatch(re.escape(urls.shown(url)) + r"(?:/(run-\d+))?", MirrorState.read(Folder(folder)).url):
        return urls.join(url, known[1]) if known[1] else url
    return urls.join(url, f"run-{claimed.index(folder) + 1}") if claimed.index(folder) else url


def claimed_folders() -> list[str]:
    return list(map(str, _claims().values()))


def adopt(folder: Path) -> None:
    """Keeps a later `Run` out of the folder of an attached training."""
    _claims()[folder / _ATTACHED] = folder


def belongs_to_a_run(folder: Path) -> bool:
    return any(got == folder and asked.name != _ATTACHED for asked, got in _claims().items())


def stand_in_for(path: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """Returns the folder that a `Run` of this process got when it asked for `path`, else `path`."""
    got = _claims().get(absolute(path))
    return path if got is None or (got == absolute(path) and not urls.as_url(path)) else got


def claim(directory: str | os.PathLike[str], config: Any = None) -> Path:
    asked, claims = absolute(directory), _claims()
    if asked not in claims:
        root = os.environ.get("ONWARD_DIR")
        claims[asked] = _under(absolute(root), asked, claims) if root else _after_restart(asked, config, claims)
        if not root:  # or else the supervisor has done it
            fresh.move_aside(claims[asked])
    return claims[asked]


def first_event(folder: Path) -> dict[str, Any]:
    with suppress(OSError):
        return next((event for event in jsonl.read(Folder(folder).journal) if event.get("event") == "started"), {})
    return {}


def _under(root: Path, asked: Path, claims: dict[Path, Path]) -> Path:
    """Gives a script's first run `root`, and each other folder that it names `run-2`, `run-3` and so on inside."""
    numbered = (root / f"run-{number}" for number in itertools.count(2))
    existing = list(itertools.takewhile(os.path.isdir, numbered))
    for folder in existing:  # the script may pass over runs that have finished
        if first_event(folder).get("asked") == str(asked):
            return folder
    if not claims or asked == root:
        return root
    return root / f"run-{max(1 if one == root else int(one.name[4:]) for one in claims.values()) + 1}"


def _after_restart(asked: Path, config: Any, claims: dict[Path, Path]) -> Path:
    """Returns the crashed run's folder for a script that names its folder by the time, as Hydra does."""
    earlier = [Path(one) for one in RestartHints.read().folders]
    named_alike = asked in earlier or any(one == got for one, got in claims.items())
    if named_alike or len(claims) >= len(earlier) or any(Folder(asked).checkpoints.glob("step-*")):
        return asked
    folder, first_rank = earlier[len(claims)], os.environ.get("RANK", "0") == "0"
    if first_event(folder).get("config") == json.loads(json.dumps(config, default=str, skipkeys=True)):
        if first_rank:
            say(f"The script now names {asked}, but the run that is being restarted is in {folder}, and goes on there.")
        return folder
    if first_rank:
        say(
            f"The script now names {asked} and has another config, so it starts from step 0 there, and the run in "
            f"{folder} is left unfinished. To have a restart go on with its run, give `onward run` a --dir."
        )
    return asked
