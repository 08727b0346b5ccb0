"""A script that names its folder by the time makes another at each attempt. The new one becomes a link to the first."""

from __future__ import annotations

import atexit
import os
import re
import socket
from collections.abc import Iterable, Mapping
from contextlib import suppress

from onward.outputs import diversion
from onward.outputs.scope import within
from onward.outputs.watch import Watch
from onward.rundir import identity, set_aside
from onward.rundir.ledger import Entry
from onward.rundir.listing import Listing
from onward.rundir.set_aside import Batch


def _dated(folders: Iterable[str], watch: Watch) -> set[str]:
    """Returns the innermost folder round each, or itself, whose name holds a time."""
    found = set()
    for path in folders:
        while not within(watch.scope.here, path) and not within(watch.scope.run, path):
            if identity.timeless(name := os.path.basename(path)) != name:
                found.add(path)
                break
            path = os.path.dirname(path)
    return {path for path in found if watch.scope.has_folder(path)}


def _is_like(old: str, new: str) -> bool:
    """TensorBoard puts the host's name after the time."""
    pattern = re.escape(identity.timeless(new)).replace(re.escape(f"<time>_{socket.gethostname()}"), "<time>_[^/]+")
    return bool(re.fullmatch(pattern, identity.timeless(old)))


def _files_in(folder: str) -> list[str]:
    return [os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names]


def join(watch: Watch, listing: Listing, entries: Mapping[str, Entry], aside: Batch) -> list[tuple[str, str]]:
    """Is called before the listing's files are put back. Returns each new link, with the folder that it leads to."""
    scope, joined = watch.scope, []
    olds = _dated((os.path.dirname(scope.path_of(name)) for name in listing.files), watch)
    made = [path if one.folder else os.path.dirname(path) for path, one in watch.entries.items() if not one.when]
    named = [*map(diversion.as_seen, made), *scope.declared, *identity.paths_in_variables()] if olds else []
    news = _dated((path for path in named if not os.path.islink(diversion.on_disk(path))), watch)
    for new in sorted(news - olds):
        alike = [old for old in olds - news if _is_like(old, new)]
        if len(alike) == 1 and sum(_is_like(alike[0], one) for one in news) == 1:
            with suppress(OSError):
                if _move(watch, diversion.on_disk(new), diversion.on_disk(alike[0]), entries, aside):
                    scope.declared += [alike[0]] * (new in scope.declared)
                    joined.append((new, alike[0]))
    links = {scope.place_of(name): scope.path_of(target) for name, target in listing.links.items()}
    for link, folder in (links | dict(joined)).items():
        if scope.has_folder(link) and scope.has_folder(folder):
            with suppress(OSError):
                _link(
                    watch,
                    diversion.on_disk(link),
                    diversion.on_disk(folder),
                    in_use=link in dict(joined) or link in watch.links,
                )
    return joined


def _move(watch: Watch, new: str, old: str, entries: Mapping[str, Entry], aside: Batch) -> bool:
    """Does what would have happened if the name had stayed the same, unless the new folder is not new."""
    moves = {path: old + path[len(new) :] for path in _files_in(new)}
    clashes = [target for target in moves.values() if os.path.lexists(target)]
    if os.path.islink(new) or any(os.lstat(path).st_mtime_ns < watch.started - 10**7 for path in moves):
        return False
    for target in clashes:
        aside.move(target, replayed=target in entries and entries[target].owns(os.lstat(target)))
    folders = [parent for parent, _, _ in os.walk(new)]
    for folder in folders or [new]:
        os.makedirs(old + folder[len(new) :], exist_ok=True)
    for path, target in moves.items():
        os.rename(path, target)
        watch.note_move(path, target)
    set_aside.remove_empty(folders)
    return True


def _link(watch: Watch, link: str, folder: str, *, in_use: bool) -> None:
    """A link stays, since the script may have stored a path through it. TensorBoard would show its run twice."""
    is_ours = os.path.islink(link) and os.path.realpath(link) == folder
    files = _files_in(folder)
    for_tensorboard = bool(files) and all("tfevents" in os.path.basename(one) for one in files)
    if for_tensorboard and not in_use:
        if is_ours:
            os.unlink(link)
        return
    if not is_ours:
        os.makedirs(os.path.dirname(link), exist_ok=True)
        os.symlink(os.path.relpath(folder, os.path.dirname(link)), link)
    watch.links[link] = folder
    if for_tensorboard:
        atexit.register(_unlink, watch, link, folder, os.getpid())


def _unlink(watch: Watch, link: str, folder: str, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            watch.flush()
            _link(watch, link, folder, in_use=False)
