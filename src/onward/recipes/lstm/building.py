"""Compiling the kernel once for each kind of processor, and loading it from the cache."""

from __future__ import annotations

import ctypes
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash

from onward.recipes.common import cache_folder, note

_SOURCES = [Path(__file__).with_name(name) for name in ("kernel.c", "vectors.h")]
# With no libraries of its own it shares torch's OpenMP threads. A second pool would spin against the first.
_FLAGS = ("-O2", "-mfma", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC", "-nodefaultlibs", "-pipe")
_INSTRUCTIONS = {"AVX512": "-mavx512f", "AVX2": "-mavx2"}


class Unavailable(Exception):
    pass


def _digest(path: Path) -> str:
    return xxhash.xxh3_64_hexdigest(path.read_bytes())


def _is_sound(path: Path) -> bool:
    """Nobody else may have written it. Its name is its checksum: one that was cut short would crash every attempt."""
    facts = path.stat()
    return facts.st_uid == os.geteuid() and not facts.st_mode & 0o022 and _digest(path) == path.stem


def _compile(flags: tuple[str, ...], folder: Path) -> Path:
    if (compiler := shutil.which("gcc")) is None:
        raise Unavailable("gcc is not installed")
    command = [compiler, *flags, str(_SOURCES[0]), "-o"]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, "draft")
        environment = os.environ | {"TMPDIR": scratch}
        done = subprocess.run([*command, draft], capture_output=True, text=True, errors="replace", env=environment)
        if done.returncode:
            raise Unavailable(f"gcc failed: {done.stderr.strip()[:200]}")
        draft.chmod(0o700)
        return draft.replace(folder / f"{_digest(draft)}.so")


def build(capability: str) -> ctypes.CDLL:
    flags = (*_FLAGS, _INSTRUCTIONS[capability])
    try:
        folder = cache_folder() / f"lstm-{xxhash.xxh3_64_hexdigest(repr([flags, *map(_digest, _SOURCES)]).encode())}"
        whole = [path for path in sorted(folder.glob("*.so")) if _is_sound(path)]
        return ctypes.CDLL(str(whole[0] if whole else _compile(flags, folder)))
    except OSError as error:
        raise Unavailable(str(error)) from None


@functools.cache
def library() -> ctypes.CDLL:
    return build(torch.backends.cpu.get_cpu_capability())


def choose(device: torch.device, earlier: Mapping[str, Any] | None) -> str:
    """Either "compiled" or "torch". Their last bits differ, so a run keeps the one in its `earlier` config."""
    began = None if earlier is None else earlier.get("lstm", "torch")
    suits = (
        device.type == "cpu" and sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() in _INSTRUCTIONS
    )
    if began == "torch" or not suits or os.environ.get("ONWARD_LSTM") == "torch":
        return "torch"
    try:
        library()
    except Unavailable as reason:
        effect = "so the run will not match an unbroken one bit for bit" if began else "which is slower"
        note(f"The LSTM kernel cannot be built ({reason}). torch's is used, {effect}.")
        return "torch"
    return "compiled"


def for_config(lstm: str) -> dict[str, str]:
    """A config without the key stands for torch's."""
    return {} if lstm == "torch" else {"lstm": lstm}
