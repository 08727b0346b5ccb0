"""The host memory that a snapshot is copied into. While as much again is free, it is kept for the next one."""

from __future__ import annotations

import math
import mmap
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch

from onward.checkpoint.device_to_host import DeviceToHost, pin, unpin
from onward.checkpoint.tensor_file import Contents
from onward.state.serialization import identity
from onward.utils import hugepages
from onward.utils.memory import Memory

_MADV_WIPEONFORK = 18
_IN_CACHE = 1 << 23


class _Block:
    def __init__(self, size: int, *, pinned: bool) -> None:
        self.memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        if sys.platform == "linux":
            # Shared with a forked loader worker, each page would be copied before the next snapshot could fill it.
            for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
                with suppress(OSError):
                    self.memory.madvise(advice)
        self._address = np.frombuffer(self.memory, np.uint8).ctypes.data
        self.pinned = pinned and pin(self._address, size)

    def __del__(self) -> None:
        if getattr(self, "pinned", False):
            unpin(self._address)


class Staging:
    """Lends the host memory that snapshots are copied into."""

    def __init__(self) -> None:
        self._spare: list[_Block] = []
        self._memory = Memory()
        self._device_to_host = DeviceToHost()

    @property
    def spare_bytes(self) -> int:
        return sum(len(block.memory) for block in self._spare[:])

    def copy(self, contents: Contents) -> Contents:
        """Returns the same bytes, whatever happens to the tensors afterwards."""
        tensors = contents.tensors
        whole = self._lend(sum(tensor.nbytes for tensor in tensors), pinned=any(one.is_cuda for one in tensors))
        places, finite = _places(whole, tensors), set()
        for place, tensor in zip(places, tensors, strict=True):
            if not tensor.is_cuda and _copy_and_check(place, tensor):
                finite.add(identity(tensor))
        wait = self._device_to_host.start([pair for pair in zip(places, tensors, strict=True) if pair[1].is_cuda])
        return Contents(contents.head, [whole] if tensors else [], wait, finite)

    def _lend(self, size: int, *, pinned: bool) -> torch.Tensor:
        if size < hugepages.WORTH_IT:
            return torch.empty(size, dtype=torch.uint8, device="cpu")
        self._device_to_host.finish()  # of a snapshot that was dropped unwritten
        block = self._spare.pop() if self._spare else None
        if block is None or not size <= len(block.memory) <= 1.1 * size + hugepages.WORTH_IT:
            del block
            try:
                block = _Block(size + hugepages.WORTH_IT // 2, pinned=pinned)  # the run's own state varies a little
            except OSError as error:
                raise MemoryError(f"no room for a snapshot of {size:,} bytes: {error.strerror}") from None
        array = np.frombuffer(block.memory, np.uint8, size)
        weakref.finalize(array, self._take_back, block).atexit = False
        return torch.from_numpy(array)

    def _take_back(self, block: _Block) -> None:
        self._spare[:] = [block] if self._memory.room()[0] > len(block.memory) else []

    def close(self) -> None:
        self._spare.clear()


def _copy_and_check(place: torch.Tensor, tensor: torch.Tensor) -> bool:
    """Returns whether the tensor was proved finite."""
    floats = tensor.is_floating_point() and tensor.element_size() > 1
    if not (tensor.is_cpu and floats and tensor.is_contiguous() and tensor.nbytes > _IN_CACHE // 64):
        place.copy_(tensor)
        return False
    total, count = 0.0, -(-tensor.nbytes // _IN_CACHE)
    for to, piece in zip(place.view(-1).chunk(count), tensor.view(-1).chunk(count), strict=True):
        total += piece.sum(dtype=torch.float32).item()
        to.copy_(piece)
    return math.isfinite(total)


def _places(whole: torch.Tensor, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    pieces = whole.split([tensor.nbytes for tensor in tensors]) if tensors else ()
    return [piece.view(tensor.dtype).view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]
