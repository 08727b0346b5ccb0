"""Loading in the main process on one thread, as a worker does: a sum over several has other bits."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch


@cache
def _native() -> Any:
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    except OSError:
        return None
    return library if hasattr(library, "omp_set_num_threads") else None


@contextmanager
def one_thread() -> Iterator[None]:
    """`torch.set_num_threads` also empties oneDNN's kernel cache and changes how MKL splits work for good."""
    threads, native = torch.get_num_threads(), _native()
    if threads == 1:
        yield
        return
    set_threads = native.omp_set_num_threads if native else torch.set_num_threads
    set_mkl = getattr(native, "MKL_Set_Num_Threads_Local", lambda _: 0)
    set_threads(1)
    mkl_threads = set_mkl(1)
    try:
        yield
    finally:
        set_mkl(mkl_threads)
        set_threads(threads)
