"""What stands in for `open`, `torch.save`'s writer and the like, so that a script's writes are seen or diverted.

They stay until the process ends, since a script goes on writing after its training. An audit hook would see more, but
Python calls it for every `id`, which torch calls for each parameter in each step.
"""

from __future__ import annotations

import builtins
import errno
import functools
import io
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from onward.outputs import diversion, watch
from onward.outputs.scope import is_model
from onward.rundir.layout import Folder
from onward.utils.importing import after_import

_PLUMBING = {*sys.stdlib_module_names, "fsspec"} - {"__main__"}
_NOT_THE_SCRIPT = {"onward", "optuna", "mlflow", "wandb", "filelock", "huggingface_hub", "datasets", "coverage"}
"""These keep records of their own, which must not be turned back."""
_FOR_THE_SCRIPT = ("onward.recipes.", "onward.integrations.transformers.", "onward.integrations.lightning.outputs")
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class _Inside(threading.local):
    busy = False


_inside = _Inside()


@contextmanager
def _busy() -> Iterator[None]:
    """Lets the calls that a stand-in makes itself go straight through."""
    before, _inside.busy = _inside.busy, True
    try:
        yield
    finally:
        _inside.busy = before


class _StandIn:
    """Passes for the function: it does not become a method in a class, and `in os.supports_fd` still holds."""

    def __init__(self, original: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
        self._original, self._wrapper = original, wrapper
        functools.update_wrapper(self, original, updated=())

    def __call__(self, /, *given: Any, **named: Any) -> Any:
        if _inside.busy or sys.is_finalizing():
            return self._original(*given, **named)
        return self._wrapper(self._original, *given, **named)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __or__(self, other: Any) -> Any:
        return self._original | other

    def __reduce__(self) -> Any:
        return self._original.__qualname__

    def __repr__(self) -> str:
        return repr(self._original)


def _replace(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name, None)
    if original is None or any(getattr(one, "_wrapper", None) is wrapper for one in _layers(original)):
        return
    stand_in = _StandIn(original, wrapper)
    if isinstance(owner, type):
        method = functools.wraps(original)(lambda *given, **named: stand_in(*given, **named))
        vars(method)["_wrapper"] = wrapper
        setattr(owner, name, method)
    else:
        stand_in.__module__ = owner.__name__
        setattr(owner, name, stand_in)


def _layers(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def _caller() -> str:
    """Returns the package on whose behalf the call is made."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if (package := module.partition(".")[0]) not in _PLUMBING and module != __name__:
            return "script" if module.startswith(_FOR_THE_SCRIPT) else package
        frame = frame.f_back
    return ""


def _real(path: Any, *, follow: bool = True) -> str | None:
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    try:
        with _busy():
            name = os.fsdecode(path)
            if follow or os.path.basename(name) in ("", ".", ".."):
                return os.path.realpath(name) if name else None
            return os.path.join(os.path.realpath(os.path.dirname(name)), os.path.basename(name))
    except (OSError, ValueError, TypeError):
        return None


def _diverted(path: Any, *, follow: bool = True) -> tuple[str, str] | None:
    """Returns the path as the script sees it, and the one that its writes go to, if they are not the same."""
    if not diversion.active or (real := _real(path, follow=follow)) is None:
        return None
    seen = diversion.as_seen(real)
    target = diversion.active[0].target(seen)
    return (seen, target) if target and _caller() != "onward" else None


def _to_read(path: Any, *, follow: bool = True) -> Any:
    if (both := _diverted(path, follow=follow)) is None:
        return path
    with _busy():
        found = diversion.active[0].for_reading(*both)
    return path if found == _real(path, follow=follow) else found


def _to_write(path: Any, *, keeps_bytes: bool, follow: bool = True) -> Any:
    if (both := _diverted(path, follow=follow)) is None:
        return path
    with _busy():
        return diversion.active[0].for_writing(*both, keeps_bytes=keeps_bytes)


def _watched(path: Any, *, follow: bool = True) -> str | None:
    return None if _caller() in _NOT_THE_SCRIPT else _real(path, follow=follow)


def _note_read(path: Any) -> None:
    if isinstance(path, str | Path) and is_model(str(path)) and (real := _watched(path)):
        with _busy():
            watch.current().read_model(real)


def _before_write(path: Any, *, keeps_bytes: bool) -> tuple[Any, str | None, bool]:
    """Returns what to open, its real path if it is watched, and whether it exists."""
    real = _watched(path := _to_write(path, keeps_bytes=keeps_bytes))
    with _busy():
        return path, real, real is not None and watch.current().before_write(real, keeps_bytes=keeps_bytes)


# Python's own functions


def _open(original: Callable[..., Any], file: Any, mode: Any = "r", *given: Any, **named: Any) -> Any:
    if not isinstance(mode, str) or not set(mode) & set("wax+"):
        stream = original(path := _to_read(file), mode, *given, **named)
        _note_read(path)
        return stream
    if named.get("opener"):  # it may open something else, as tempfile's does
        return original(file, mode, *given, **named)
    path, real, existed = _before_write(file, keeps_bytes="w" not in mode)
    stream = original(path, mode, *given, **named)
    if real is not None:
        with _busy():
            if "r" in mode:
                watch.current().forget(real)
            else:
                watch.current().opened(stream, real, appends="a" in mode, existed=existed)
    return stream


def _rename(original: Callable[..., Any], src: Any, dst: Any, **named: Any) -> None:
    if any(value is not None for value in named.values()):
        original(src, dst, **named)
        return
    both = _diverted(src, follow=False)
    src, dst = _to_write(src, keeps_bytes=True, follow=False), _to_write(dst, keeps_bytes=False, follow=False)
    source, target = _real(src, follow=False), _watched(dst, follow=False)
    with _busy():
        if target and is_model(target):
            watch.current().before_model()
        existed = os.path.lexists(dst)
        original(src, dst)
        if both:
            diversion.active[0].hide(both[0])
        if source and target:
            watch.current().renamed(source, target, existed=existed)


def _mkdir(original: Callable[..., Any], path: Any, *given: Any, **named: Any) -> None:
    if named.get("dir_fd") is not None:
        original(path, *given, **named)
        return
    both = _diverted(path, follow=False)
    real = _watched(both[1] if both else path)
    with _busy():
        if both:
            diversion.active[0].make_folder(*both, lambda target: original(target, *given, **named))
        else:
            original(path, *given, **named)
        if real:
            watch.current().made_folder(real)


def _utime(original: Callable[..., Any], path: Any, *given: Any, **named: Any) -> None:
    """`shutil.copy2` and `shutil.move` date a file after they have closed it."""
    if named.get("dir_fd") is not None:
        original(path, *given, **named)
        return
    real = _watched(path := _to_write(path, keeps_bytes=not os.path.isdir(path)))
    with _busy():
        entry = watch.current().entries.get(real or "")
        was_own = real and entry and not entry.folder and os.path.exists(real) and entry.owns(os.stat(real))
        original(path, *given, **named)
        if real and was_own:
            watch.current().wrote(real)


# Libraries that write in native code


def _writer(place: int, keyword: str) -> Callable[..., Any]:
    """Returns a wrapper for a function that writes a whole file, and has its path at that place or keyword."""

    def write(original: Callable[..., Any], *given: Any, **named: Any) -> Any:
        asked = given[place] if len(given) > place else named.get(keyword)
        path, real, existed = _before_write(asked, keeps_bytes=False)
        if path is not asked:
            given = tuple(path if number == place else one for number, one in enumerate(given))
            named |= {keyword: path} if keyword in named else {}
        if real is None:
            return original(*given, **named)
        with _busy():
            watch.current().began_anew(real, existed=existed)
            try:
                return original(*given, **named)
            finally:
                watch.current().wrote(real)

    return write


def _open_zip(original: Callable[..., Any], writer: Any, name: Any) -> None:
    path, real, existed = _before_write(name, keeps_bytes=False)
    with _busy():
        original(writer, path)
        if real is not None:
            writer._onward_path = real
            watch.current().began_anew(real, existed=existed)


def _close_zip(original: Callable[..., Any], writer: Any, *given: Any) -> None:
    with _busy():
        original(writer, *given)
        if real := getattr(writer, "_onward_path", None):
            watch.current().wrote(real)


def _reader(original: Callable[..., Any], *given: Any, **named: Any) -> Any:
    if given:
        _note_read(path := _to_read(given[0]))
        return original(path, *given[1:], **named)
    for key in named.keys() & {"filename", "f", "path"}:
        named[key] = _to_read(named[key])
        _note_read(named[key])
    return original(**named)


_write_first, _write_second = _writer(0, "filename"), _writer(1, "filename")
_save_tokenizer, _save_script = _writer(1, "path"), _writer(1, "f")


def _patch_library(module: ModuleType) -> None:
    match module.__name__:
        case "torch.serialization":
            _replace(module._open_zipfile_writer_file, "__init__", _open_zip)
            _replace(module._open_zipfile_writer_file, "__exit__", _close_zip)
        case "torch.jit._script":
            _replace(getattr(module, "RecursiveScriptModule", None), "save", _save_script)
        case "safetensors.torch" | "safetensors.numpy":
            _replace(module, "serialize_file", _write_second)
            _replace(module, "safe_open", _reader)
        case "tokenizers":
            _replace(module.Tokenizer, "save", _save_tokenizer)


@functools.cache
def install() -> None:
    """Begins to watch what this process writes."""
    watch.current()
    _replace(io, "open", _open)
    vars(builtins)["open"] = io.open
    for name, wrapper in {"rename": _rename, "replace": _rename, "mkdir": _mkdir, "utime": _utime}.items():
        _replace(os, name, wrapper)  # type: ignore[arg-type]
    for name in ("torch.serialization", "torch.jit._script", "safetensors.torch", "safetensors.numpy", "tokenizers"):
        after_import(name, _patch_library)
        if name in sys.modules:
            _patch_library(sys.modules[name])


# What only a diversion needs


def _look(original: Callable[..., Any], path: Any, *given: Any, **named: Any) -> Any:
    follow = named.get("follow_symlinks", original.__name__ not in ("lstat", "readlink"))
    return original(path if named.get("dir_fd") is not None else _to_read(path, follow=follow), *given, **named)


def _change(original: Callable[..., Any], path: Any, *given: Any, **named: Any) -> Any:
    if named.get("dir_fd") is None and (both := _diverted(path)) and os.path.isdir(path):
        return original(both[1], *given, **named) if os.path.exists(both[1]) else None
    return original(path if named.get("dir_fd") is not None else _to_write(path, keeps_bytes=True), *given, **named)


def _open_descriptor(original: Callable[..., Any], path: Any, flags: int, *given: Any, **named: Any) -> Any:
    if named.get("dir_fd") is None:
        path = _to_write(path, keeps_bytes=not flags & os.O_TRUNC) if flags & _WRITES else _to_read(path)
    return original(path, flags, *given, **named)


def _remove(original: Callable[..., Any], path: Any, *given: Any, **named: Any) -> None:
    if named.get("dir_fd") is not None or (both := _diverted(path, follow=False)) is None:
        original(path, *given, **named)
        return
    with _busy():
        if original.__name__ == "rmdir" and diversion.active[0].names_in(*both):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        diversion.active[0].remove(*both, lambda target: original(target, *given, **named))


def _link(original: Callable[..., Any], src: Any, dst: Any, *given: Any, **named: Any) -> None:
    if original.__name__ == "link":
        src = _to_write(src, keeps_bytes=True)
    original(src, _to_write(dst, keeps_bytes=False, follow=False), *given, **named)


def _listdir(original: Callable[..., Any], path: Any = None) -> Any:
    if isinstance(path, bytes) or (both := _diverted(os.curdir if path is None else path)) is None:
        return original(path)
    with _busy():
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
    if isinstance(path, bytes) or (both := _diverted(asked := os.curdir if path is None else path)) is None:
        return original(path)
    with _busy():
        homes = diversion.active[0].names_in(*both)
        found = [one for home in set(homes.values()) for one in original(home) if homes.get(one.name) == home]
    return _Scan([_Found(one, os.fspath(asked)) for one in found])


def _connect(original: Callable[..., Any], database: Any, *given: Any, **named: Any) -> Any:
    is_file = database != ":memory:" and not named.get("uri")
    return original(_to_write(database, keeps_bytes=True) if is_file else database, *given, **named)


def _open_hdf5(original: Callable[..., Any], file: Any, name: Any, mode: str = "r", *given: Any, **named: Any) -> Any:
    return original(
        file, _to_read(name) if mode == "r" else _to_write(name, keeps_bytes=mode != "w"), mode, *given, **named
    )


def _divert_library(module: ModuleType) -> None:
    match module.__name__:
        case "safetensors":
            original = module.safe_open
            for importer in [one for one in list(sys.modules.values()) if isinstance(one, ModuleType)]:
                if vars(importer).get("safe_open") is original:
                    _replace(importer, "safe_open", _reader)
        case "torch":
            _replace(module, "load", _reader)  # for `mmap`
        case "sqlite3":
            _replace(module, "connect", _connect)
            _replace(module.dbapi2, "connect", _connect)
        case "h5py":
            _replace(module.File, "__init__", _open_hdf5)
        case "cv2":
            _replace(module, "imwrite", _write_first)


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
            _replace(os, name, wrapper)
    vars(shutil)["_use_fd_functions"] = False  # so that `rmtree` names each path, however it was imported
    if hasattr(shutil, "_rmtree_impl"):
        vars(shutil)["_rmtree_impl"] = vars(shutil)["_rmtree_unsafe"]
    for name in ("safetensors", "torch", "sqlite3", "h5py", "cv2"):
        after_import(name, _divert_library)
        if name in sys.modules:
            _divert_library(sys.modules[name])


def begin(directory: str | os.PathLike[str] | None) -> None:
    """Watches this process, and diverts its writes if the run in `directory` asks for that."""
    install()
    with _busy():
        folder = Path(os.path.realpath(directory)) if directory else None
        if diversion.active and folder is not None and folder.is_relative_to(diversion.active[0].folder.path):
            return
        diversion.active.clear()
        if folder is not None and Folder(folder).diversion.exists():
            diversion.active.append(diversion.Diversion(Folder(folder)))
            _install_diversion()
