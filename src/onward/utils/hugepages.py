"""Asking Linux for huge pages. Touching fresh memory in small ones costs more than the copy that fills it."""

from __future__ import annotations

import ctypes
import mmap
import sys

import torch

WORTH_IT = 1 << 22
_MADV_HUGEPAGE = 14
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def empty(count: int, dtype: torch.dtype) -> torch.Tensor:
    """Returns a flat tensor on the host, for data that is about to fill it."""
    tensor = torch.empty(count, dtype=dtype, device="cpu")
    if _libc is not None and tensor.nbytes >= WORTH_IT:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        whole = (tensor.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(whole), _MADV_HUGEPAGE)
    return tensor
