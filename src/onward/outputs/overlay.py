"""The further stand-ins that a diversion needs, through which the script sees its files laid over the real ones."""

from __future__ import annotations

import errno
import functools
import glob
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from onward.outputs import diversion, stand_ins
from onward.outputs.stand_ins import diverted, reader, to_read, to_write, write_first
from onward.outputs.wrapping import busy, stand_in
from onward.rundir.layout import Folder
from onward.utils.importing import after_import

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT


def _look(original: Callable[..., Any], path: Any, *given: Any, **named: Any) -> Any:
    follow = named.get("follow_symlinks", original.__name__ not in ("lstat", "readlink"))
    return original(path if named.get("dir_fd") is not None else to_read(path, follow=follow), *given, **named)


def _change(original: Callable[..., Any], path: Any, *given: Any, **named: Any) -> Any:
    if named.get("dir_fd") is None and (both := diverted(path)) and os.path.isdir(path):
        return original(both[1], *given, **named) if os.path.exists(both[1]) else None
    return original(path if named.get("dir_fd") is not None else to_write(path, keeps_bytes=True), *given, **named)


def _open_descriptor(original: Callable[..., Any], path: Any, flags: int, *given: Any, **named: Any) -> Any:
    if named.get("dir_fd") is None:
        path = to_write(path, keeps_bytes=not flags & os.O_TRUNC) if flags & _WRITES else to_read(path)
    return original(path, flags, *given, **named)


def _remove(original: Callable[..., Any], path: Any, *given: Any, **named: Any) -> None:
    if named.get("dir_fd") is not None or (both := diverted(path, follow=False)) is None:
        original(path, *given, **named)
        return
    with busy():
        if original.__name__ == "rmdir" and diversion.active[0].names_in(*both):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        diversion.active[0].remove(*both, lambda target: original(target, *given, **named))


def _link(original: Callable[..., Any], src: Any, dst: Any, *given: Any, **named: Any) -> None:
    if original.__name__ == "link":
        src = to_write(src, keeps_bytes=True)
    original(src, to_write(dst, keeps_bytes=False, follow=False), *given, **named)


def _listdir(original: Callable[..., Any], path: Any = None) -> Any:
    if isinstance(path, bytes) or (both := diverted(os.curdir if path is None else path)) is None:
        return original(path)
    with busy():
        return list(diversion.active[0].names_in(*both))


class _Found:
    """An `os.DirEntry` under the name that the script has for it."""

    def __init__(self, entry: os.DirEntry[str], folder: str) -> None:
        self._entry, self.path = entry, os.path.join(folder, entry.name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> str:
        return self.path


class _Scan:
    """What `os.scandir` returns."""

    def __init__(self, entries: list[_Found]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> _Scan:
        return self

    def __next__(self) -> _Found:
        return next(self._entries)

    def close(self, *_: Any) -> None:
        self._entries = iter(())

    __enter__, __exit__ = __iter__, close


def _scandir(original: Callable[..., Any], path: Any = None) -> Any:
    if isinstance(path, bytes) or (both := diverted(asked := os.curdir if path is None else path)) is None:
        return original(path)
    with busy():
        homes = diversion.active[0].names_in(*both)
        found = [one for home in set(homes.values()) for one in original(home) if homes.get(one.name) == home]
    return _Scan([_Found(one, os.fspath(asked)) for one in found])


def _connect(original: Callable[..., Any], database: Any, *given: Any, **named: Any) -> Any:
    is_file = database != ":memory:" and not named.get("uri")
    return original(to_write(database, keeps_bytes=True) if is_file else database, *given, **named)


def _open_hdf5(original: Callable[..., Any], file: Any, name: Any, mode: str = "r", *given: Any, **named: Any) -> Any:
    return original(
        file, to_read(name) if mode == "r" else to_write(name, keeps_bytes=mode != "w"), mode, *given, **named
    )


def _divert_library(module: ModuleType) -> None:
    match module.__name__:
        case "safetensors":
            original = module.safe_open
            for importer in [one for one in list(sys.modules.values()) if isinstance(one, ModuleType)]:
                if vars(importer).get("safe_open") is original:
                    stand_in(importer, "safe_open", reader)
        case "torch":
            stand_in(module, "load", reader)  # for `mmap`
        case "sqlite3":
            stand_in(module, "connect", _connect)
            stand_in(module.dbapi2, "connect", _connect)
        case "h5py":
            stand_in(module.File, "__init__", _open_hdf5)
        case "cv2":
            stand_in(module, "imwrite", write_first)


@functools.cache
def _install_diversion() -> None:
    wrappers: dict[Callable[..., Any], tuple[str, ...]] = {
        _look: ("stat", "lstat", "access", "readlink", "chdir", "listxattr", "getxattr", "statvfs"),
        _change: ("chmod", "chown", "truncate", "setxattr"),
        _remove: ("remove", "unlink", "rmdir"),
        _link: ("link", "symlink"),
        _open_descriptor: ("open",),
        _listdir: ("listdir",),
        _scandir: ("scandir",),
    }
    for wrapper, names in wrappers.items():
        for name in names:
            stand_in(os, name, wrapper)
    vars(shutil)["_use_fd_functions"] = False  # so that `rmtree` names each path, however it was imported
    if hasattr(shutil, "_rmtree_impl"):
        vars(shutil)["_rmtree_impl"] = vars(shutil)["_rmtree_unsafe"]
    for name in ("lstat", "scandir") if sys.version_info[:2] == (3, 13) else ():
        setattr(vars(glob)["_StringGlobber"], name, getattr(os, name))  # its `Path.glob` has taken them at import
    for name in ("safetensors", "torch", "sqlite3", "h5py", "cv2"):
        after_import(name, _divert_library)


def begin(directory: str | os.PathLike[str] | None) -> None:
    """Watches this process, and diverts its writes if the run in `directory` asks for that."""
    stand_ins.install()
    with busy():
        folder = Path(os.path.realpath(directory)) if directory else None
        if diversion.active and folder is not None and folder.is_relative_to(diversion.active[0].folder.path):
            return
        diversion.active.clear()
        if folder is not None and Folder(folder).diversion.exists():
            diversion.active.append(diversion.Diversion(Folder(folder)))
            _install_diversion()
