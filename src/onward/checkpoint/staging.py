"""The host memory that a snapshot is copied into. While as much again is free, it is kept for the next one."""

from __future__ import annotations

import errno
import mmap
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch

from onward.checkpoint.device_to_host import DeviceToHost, Pair, pin, unpin
from onward.checkpoint.tensor_file import Contents
from onward.errors import one_line
from onward.state import devices
from onward.state.flaws import CheckedCopies
from onward.utils import digests
from onward.utils.memory import Memory
from onward.utils.patching import nothing

_MADV_WIPEONFORK = 18
_WORTH_KEEPING = 1 << 22
_FLAGS = 256
_CHECKED = 3
"""So many snapshots of a process are compared with the device. By then one has overlapped with training."""


class _Block:
    def __init__(self, size: int, gpu: torch.device | None) -> None:
        self.memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        if sys.platform == "linux":
            # Shared with a forked loader worker, each page would be copied before the next snapshot could fill it,
            # which makes the stall five times as long (benchmarks/tricks.py).
            with suppress(OSError):
                self.memory.madvise(_MADV_WIPEONFORK)
                self.memory.madvise(mmap.MADV_HUGEPAGE)  # the copy then takes a quarter less
        self._address = np.frombuffer(self.memory, np.uint8).ctypes.data
        self.pinned = gpu is not None and pin(self._address, size, gpu)

    def __del__(self) -> None:
        if getattr(self, "pinned", False):
            unpin(self._address)


class Staging:
    """Lends the host memory that snapshots are copied into.

    Args:
        on_distrust: Is told why copies from CUDA block from now on. Without it they always do.
    """

    def __init__(self, on_distrust: Callable[[str], None] | None = None) -> None:
        self._spare: list[_Block] = []
        self._memory = Memory()
        self._device_to_host, self._on_distrust = DeviceToHost(), on_distrust
        self._unchecked = _CHECKED

    @property
    def spare_bytes(self) -> int:
        return sum(len(block.memory) for block in self._spare[:])

    def copy(self, contents: Contents, *, dispensable: bool = False, checked: CheckedCopies | None = None) -> Contents:
        """Returns the same bytes, whatever happens to the tensors afterwards.

        A `dispensable` copy is checked only when it is read, and reading it raises `OSError` if it came out wrong.
        """
        tensors, size = contents.tensors, sum(tensor.nbytes for tensor in contents.tensors)
        gpu = next((one.device for one in tensors if one.is_cuda and self._on_distrust), None)
        whole, flags = self._lend(size + _FLAGS, gpu).split([size, _FLAGS])
        pieces = whole.split([tensor.nbytes for tensor in tensors]) if tensors else ()
        pairs = [(piece.view(one.dtype).view(one.shape), one) for piece, one in zip(pieces, tensors, strict=True)]
        queued = [pair for pair in pairs if gpu is not None and pair[1].is_cuda]
        wait = self._start(queued, flags, dispensable) if queued else None
        for place, tensor in pairs:
            if wait is None or not tensor.is_cuda:
                checked.copy(place, tensor) if checked else place.copy_(tensor)
        return Contents(contents.head, [whole] if tensors else [], wait or nothing)

    def _start(self, pairs: list[Pair], flags: torch.Tensor, dispensable: bool) -> Callable[[], None] | None:
        """Returns what waits for the copies, or None if they must be made again."""
        try:
            wait = self._device_to_host.start(pairs, flags)
        except Exception as error:
            if devices.ruins_device(error):
                raise
            self._distrust(f"failed ({one_line(error)})")
            self._device_to_host.finish()
            return None
        if not self._unchecked:
            return wait
        self._unchecked -= 1
        places, expected = [place for place, _ in pairs], digests.sums([source for _, source in pairs])

        def check() -> None:
            wait()
            if digests.sums(places) != expected:
                self._distrust("has other bytes than the device")
                raise OSError(errno.EIO, "The copy from the device came out wrong")

        if dispensable:
            return check
        with suppress(OSError):
            check()
            return nothing
        self._device_to_host.finish()
        return None

    def _distrust(self, what: str) -> None:
        tell, self._on_distrust = self._on_distrust, None
        if tell is not None:
            tell(f"The background copy of a snapshot from the GPU {what}")

    def _lend(self, size: int, gpu: torch.device | None) -> torch.Tensor:
        if size < _WORTH_KEEPING:
            return torch.empty(size, dtype=torch.uint8, device="cpu")
        self._device_to_host.finish()  # of a snapshot that was dropped unwritten
        block = self._spare.pop() if self._spare else None
        self._spare.clear()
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
        """The writer's thread calls this, and must leave unpinning, a call of CUDA, to the trainer's."""
        if block.pinned or self._memory.room()[0] > len(block.memory):
            self._spare.append(block)

    def close(self) -> None:
        self._spare.clear()
