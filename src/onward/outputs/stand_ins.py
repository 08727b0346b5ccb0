"""What stands in for `open`, `torch.save`'s writer and the like, so that a script's writes are seen or diverted.

They stay until the process ends, since a script goes on writing after its training. An audit hook would see more, but
Python calls it for every `id`, which torch calls for each parameter in each step.
"""

from __future__ import annotations

import builtins
import functools
import io
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from onward.outputs import diversion, watch
from onward.outputs.scope import is_model
from onward.outputs.wrapping import busy, stand_in
from onward.utils.importing import after_import

_PLUMBING = {*sys.stdlib_module_names, "fsspec"} - {"__main__"}
_NOT_THE_SCRIPT = {
    "onward", "optuna", "mlflow", "wandb", "filelock", "huggingface_hub", "datasets", "coverage", "triton",
    "torch._dynamo", "torch._functorch", "torch._inductor",
}  # fmt: skip
"""These keep records of their own, which must not be turned back."""
_FOR_THE_SCRIPT = (
    "onward.recipes.",
    "onward.drivers.transformers.",
    "onward.drivers.lightning.outputs",
    "onward.drivers.framework.joint_writes",
)
_WRAPPERS = (__name__, "onward.outputs.overlay", "onward.outputs.wrapping")


def _caller() -> str:
    """Returns the package, or the part of torch, on whose behalf the call is made."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if (package := module.partition(".")[0]) not in _PLUMBING and module not in _WRAPPERS:
            part = ".".join(module.split(".")[:2]) if package == "torch" else package
            return "script" if module.startswith(_FOR_THE_SCRIPT) else part
        frame = frame.f_back
    return ""


def _real(path: Any, *, follow: bool = True) -> str | None:
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    try:
        with busy():
            name = os.fsdecode(path)
            if follow or os.path.basename(name) in ("", ".", ".."):
                return os.path.realpath(name) if name else None
            return os.path.join(os.path.realpath(os.path.dirname(name)), os.path.basename(name))
    except (OSError, ValueError, TypeError):
        return None


def diverted(path: Any, *, follow: bool = True) -> tuple[str, str] | None:
    """Returns the path as the script sees it, and the one that its writes go to, if they are not the same."""
    if not diversion.active or (real := _real(path, follow=follow)) is None:
        return None
    seen = diversion.as_seen(real)
    target = diversion.active[0].target(seen)
    return (seen, target) if target and _caller() != "onward" else None


def to_read(path: Any, *, follow: bool = True) -> Any:
    if (both := diverted(path, follow=follow)) is None:
        return path
    with busy():
        found = diversion.active[0].for_reading(*both)
    return path if found == _real(path, follow=follow) else found


def to_write(path: Any, *, keeps_bytes: bool, follow: bool = True) -> Any:
    if (both := diverted(path, follow=follow)) is None:
        return path
    with busy():
        return diversion.active[0].for_writing(*both, keeps_bytes=keeps_bytes)


def _watched(path: Any, *, follow: bool = True) -> str | None:
    return None if _caller() in _NOT_THE_SCRIPT else _real(path, follow=follow)


def _note_read(path: Any) -> None:
    seen = watch.current()
    if isinstance(path, (str, Path)) and seen.reads.wants(str(path), seen.when) and (real := _watched(path)):
        with busy():
            seen.reads.note(str(path), real, seen.when, is_written=real in seen.entries)


def _before_write(path: Any, *, keeps_bytes: bool) -> tuple[Any, str | None, bool]:
    """Returns what to open, its real path if it is watched, and whether it exists."""
    real = _watched(path := to_write(path, keeps_bytes=keeps_bytes))
    with busy():
        if real and is_model(real) and not keeps_bytes and (aside := watch.current().place_instead(real)):
            return aside, None, False
        return path, real, real is not None and watch.current().before_write(real, keeps_bytes=keeps_bytes)


# Python's own functions


def _open(original: Callable[..., Any], file: Any, mode: Any = "r", *given: Any, **named: Any) -> Any:
    if not isinstance(mode, str) or not set(mode) & set("wax+"):
        path = to_read(file)
        if watch.current().unwritten and (real := _watched(path)):
            watch.current().before_reading(real)
        stream = original(path, mode, *given, **named)
        _note_read(path)
        return stream
    if named.get("opener"):  # it may open something else, as tempfile's does
        return original(file, mode, *given, **named)
    path, real, existed = _before_write(file, keeps_bytes="w" not in mode)
    stream = original(path, mode, *given, **named)
    if real is not None:
        with busy():
            if "r" in mode:
                watch.current().forget(real)
            else:
                watch.current().opened(stream, real, appends="a" in mode, existed=existed)
    return stream


def _rename(original: Callable[..., Any], src: Any, dst: Any, **named: Any) -> None:
    if any(value is not None for value in named.values()):
        original(src, dst, **named)
        return
    both = diverted(src, follow=False)
    src, dst = to_write(src, keeps_bytes=True, follow=False), to_write(dst, keeps_bytes=False, follow=False)
    source, target = _real(src, follow=False), _watched(dst, follow=False)
    with busy():
        if source in (waiting := watch.current().unwritten) and target:  # the good file stays until this one is whole
            waiting[target] = waiting.pop(source)
            os.unlink(source) if os.path.lexists(dst) else original(src, dst)
            return
        existed = os.path.lexists(dst)
        if target and is_model(target):
            is_new = source and os.path.isfile(source) and not is_model(source)
            if (is_new or source in watch.current().placeholders) and (aside := watch.current().place_instead(target)):
                shutil.move(src, aside)
                return
            watch.current().before_model()
            watch.current().before_replacing(target) if os.path.isfile(src) and source != target else None
        original(src, dst)
        watch.current().after_writing(target) if target else None
        if both:
            diversion.active[0].hide(both[0])
        if source and target:
            watch.current().renamed(source, target, existed=existed)


def _mkdir(original: Callable[..., Any], path: Any, *given: Any, **named: Any) -> None:
    if named.get("dir_fd") is not None:
        original(path, *given, **named)
        return
    both = diverted(path, follow=False)
    real = _watched(both[1] if both else path)
    with busy():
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
    real = _watched(path := to_write(path, keeps_bytes=not os.path.isdir(path)))
    with busy():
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
        with busy():
            watch.current().began_anew(real, existed=existed)
            try:
                return original(*given, **named)
            finally:
                watch.current().wrote(real)

    return write


def _open_zip(original: Callable[..., Any], writer: Any, name: Any) -> None:
    path, real, existed = _before_write(name, keeps_bytes=False)
    with busy():
        original(writer, path)
        if real is not None:
            writer._onward_path = real
            watch.current().began_anew(real, existed=existed)


def _close_zip(original: Callable[..., Any], writer: Any, *given: Any) -> None:
    with busy():
        original(writer, *given)
        if real := getattr(writer, "_onward_path", None):
            watch.current().wrote(real, by_torch=True)


def reader(original: Callable[..., Any], *given: Any, **named: Any) -> Any:
    if given:
        _note_read(path := to_read(given[0]))
        return original(path, *given[1:], **named)
    for key in named.keys() & {"filename", "f", "path"}:
        named[key] = to_read(named[key])
        _note_read(named[key])
    return original(**named)


write_first, _write_second = _writer(0, "filename"), _writer(1, "filename")
_save_tokenizer, _save_script = _writer(1, "path"), _writer(1, "f")


def _patch_library(module: ModuleType) -> None:
    match module.__name__:
        case "torch.serialization":
            stand_in(module._open_zipfile_writer_file, "__init__", _open_zip)
            stand_in(module._open_zipfile_writer_file, "__exit__", _close_zip)
        case "torch.jit._script":
            stand_in(getattr(module, "RecursiveScriptModule", None), "save", _save_script)
        case "safetensors.torch" | "safetensors.numpy":
            stand_in(module, "serialize_file", _write_second)
            stand_in(module, "safe_open", reader)
        case "tokenizers":
            stand_in(module.Tokenizer, "save", _save_tokenizer)


@functools.cache
def install() -> None:
    """Begins to watch what this process writes."""
    watch.current()
    stand_in(io, "open", _open)
    vars(builtins)["open"] = io.open
    for name, wrapper in {"rename": _rename, "replace": _rename, "mkdir": _mkdir, "utime": _utime}.items():
        stand_in(os, name, wrapper)  # type: ignore[arg-type]
    for name in ("torch.serialization", "torch.jit._script", "safetensors.torch", "safetensors.numpy", "tokenizers"):
        after_import(name, _patch_library)
