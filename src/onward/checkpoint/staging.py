"""The host memory that a snapshot is copied into. While as much again is free, it is kept for the next one."""

from __future__ import annotations

import mmap
import sys
import weakref
from contextlib import suppress

import numpy as np
import torch

from onward.checkpoint.device_to_host import DeviceToHost, pin, unpin
from onward.checkpoint.tensor_file import Contents
from onward.utils.memory import Memory

_MADV_WIPEONFORK = 18
_WORTH_KEEPING = 1 << 22


class _Block:
    def __init__(self, size: int, gpu: torch.device | None) -> None:
        self.memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        if sys.platform == "linux":
            # Shared with a forked loader worker, each page would be copied before the next snapshot could fill it,
            # which makes the stall five times as long (benchmarks/tricks.py).
            with suppress(OSError):
                self.memory.madvise(_MADV_WIPEONFORK)
        self._address = np.frombuffer(self.memory, np.uint8).ctypes.data
        self.pinned = gpu is not None and pin(self._address, size, gpu)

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
        gpu = next((one.device for one in tensors if one.is_cuda), None)
        whole = self._lend(sum(tensor.nbytes for tensor in tensors), gpu)
        pieces = whole.split([tensor.nbytes for tensor in tensors]) if tensors else ()
        pairs = [(piece.view(one.dtype).view(one.shape), one) for piece, one in zip(pieces, tensors, strict=True)]
        for place, tensor in pairs:
            if not tensor.is_cuda:
                place.copy_(tensor)
        wait = self._device_to_host.start([pair for pair in pairs if pair[1].is_cuda])
        return Contents(contents.head, [whole] if tensors else [], wait)

    def _lend(self, size: int, gpu: torch.device | None) -> torch.Tensor:
        if size < _WORTH_KEEPING:
            return torch.empty(size, dtype=torch.uint8, device="cpu")
        self._device_to_host.finish()  # of a snapshot that was dropped unwritten
        block = self._spare.pop() if self._spare else None
        if block is None or not size <= len(block.memory) <= 1.1 * size + _WORTH_KEEPING:
            del block
            try:
                block = _Block(size + _WORTH_KEEPING // 2, gpu)  # the run's own state varies a little
            except OSError as error:
                raise MemoryError(f"no room for a snapshot of {size:,} bytes: {error.strerror}") from None
        array = np.frombuffer(block.memory, np.uint8, size)
        weakref.finalize(array, self._take_back, block).atexit = False
        return torch.from_numpy(array)

    def _take_back(self, block: _Block) -> None:
        self._spare[:] = [block] if self._memory.room()[0] > len(block.memory) else []

    def close(self) -> None:
        self._spare.clear()
