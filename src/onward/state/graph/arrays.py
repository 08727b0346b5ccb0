"""The values in tensors, arrays and generators: telling whether they have changed, and setting them in place."""

from __future__ import annotations

import array
import ctypes
import functools
import gc
import operator
import types
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.nn.parameter import is_lazy

from onward.state import rng
from onward.state.serialization import as_bytes, revive
from onward.utils import digests, pytree

BLOCK = 1 << 23
SMALL = 1 << 12
_COPIES = weakref.WeakValueDictionary[tuple[str, ...], torch.Tensor]()
"""By their digests, so that a dataset which each epoch reads again is copied once."""


class Layout(NamedTuple):
    """An array's type and shape."""

    dtype: Any
    shape: tuple[int, ...]


class Reading(NamedTuple):
    """An array's values at one time."""

    layout: Layout
    digests: tuple[str, ...]
    """One for each block of its bytes."""
    copy: Any = None
    """The bytes, if there was room for them."""

    def matches(self, other: Reading) -> bool:
        return self[:2] == other[:2]


def own_part(value: Any) -> Any:
    """Returns the plain array that has all of this one's values on this rank, or None if there is no such array."""
    if isinstance(value, np.ndarray):
        return None if isinstance(value, np.ma.MaskedArray) else value
    if pytree.is_wrapper(value):
        parts = pytree.plain_tensors(value)
        return own_part(parts[0]) if len(parts) == 1 else None
    odd = is_lazy(value) or value.layout != torch.strided or value.is_quantized or value.is_meta or value.is_nested
    if odd or torch._C._functorch.is_functorch_wrapped_tensor(value):
        return None
    return value if value.untyped_storage().nbytes() or not value.numel() else None  # FSDP frees the storage


def is_array(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor | np.ndarray)


def is_constant(value: Any) -> bool:
    """Tells whether it is a file that is mapped for reading, or otherwise cannot be written to."""
    return isinstance(value, np.ndarray) and not root_of(value).flags.writeable


def size_of(value: Any) -> int:
    return 0 if (part := own_part(value)) is None else int(part.nbytes)


def root_of(value: np.ndarray) -> np.ndarray:
    while isinstance(value.base, np.ndarray):
        value = value.base
    return value


def flat(value: Any) -> torch.Tensor:
    """Returns a plain array's bytes, which are a view of it if it is contiguous."""
    if isinstance(value, torch.Tensor):
        return as_bytes(value.detach().as_subclass(torch.Tensor))
    if not value.nbytes:
        return torch.empty(0, dtype=torch.uint8)
    own = np.require(np.asarray(value), requirements=["C", "W"])
    return torch.from_numpy(own.reshape(-1).view(np.uint8))


def small_bytes(value: Any) -> bytes:
    """Does as `flat` on the host, in a tenth of the time. A script may hold a million small arrays."""
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if value.is_cpu and value.is_contiguous() and not (value.is_conj() or value.is_neg()):
        return ctypes.string_at(value.data_ptr(), value.nbytes)
    return digests.as_array(flat(value).cpu()).tobytes()


def from_bytes(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def _digest(block: torch.Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(digests.as_array(block).data) if block.is_cpu else digests.on_its_device(block)


@functools.lru_cache(16)
def _digest_of_zeros(count: int, device: torch.device) -> str:
    return _digest(torch.zeros(count, dtype=torch.uint8, device=device))


def _odd_parts(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray):
        return [np.ma.getdata(value), np.ma.getmaskarray(value)]
    if is_lazy(value) or value.layout == torch.strided:
        return [value] if not is_lazy(value) and (pytree.is_wrapper(value) or value.is_quantized) else []
    return [value._indices(), value._values()] if value.is_sparse else [value.values()]


def read(value: Any, *, copied: bool = False) -> Reading:
    if (part := own_part(value)) is None:
        return Reading(Layout(None, ()), (digests.of(_odd_parts(value)),))
    layout = Layout(part.dtype, tuple(part.shape))
    if part.nbytes <= SMALL:
        return Reading(layout, (xxhash.xxh3_128_hexdigest(data := small_bytes(part)),), data)
    found = tuple(map(_digest, (whole := flat(part)).split(BLOCK)))
    if not copied:
        return Reading(layout, found)
    if (copy := _COPIES.get(found)) is None:
        copy = _COPIES[found] = whole.to("cpu", copy=True)
    return Reading(layout, found, copy)


def blocks_of(value: Any, reading: Reading) -> list[torch.Tensor | None]:
    """Returns the blocks that a reading of the array stands for, as far as they are known."""
    if reading.copy is not None:
        return list((from_bytes(reading.copy) if isinstance(reading.copy, bytes) else reading.copy).split(BLOCK))
    if (part := own_part(value)) is None or reading.layout != (part.dtype, tuple(part.shape)):
        return [None] * len(reading.digests)
    # A buffer that is too large to copy mostly begins as zeros.
    return [
        block.new_zeros(()).expand_as(block) if digest == _digest_of_zeros(len(block), block.device) else None
        for block, digest in zip(flat(part).split(BLOCK), reading.digests, strict=True)
    ]


def shaped(data: torch.Tensor, layout: Layout) -> Any:
    """Inverts `flat`. The result shares the memory of `data`."""
    if isinstance(layout.dtype, torch.dtype):
        return (
            data.view(layout.dtype).view(layout.shape)
            if len(data)
            else data.new_empty(layout.shape, dtype=layout.dtype)
        )
    return np.ndarray(layout.shape, layout.dtype, data.numpy())


def write(value: Any, layout: Layout, blocks: list[torch.Tensor | None]) -> None:
    """Sets an array's blocks in place, where they are given and it can take them. The caller reads it again."""
    part, given = own_part(value), [block for block in blocks if block is not None]
    if part is None or not given or is_constant(part):
        return
    if layout != Layout(part.dtype, tuple(part.shape)):
        if part is value and isinstance(value, torch.Tensor) and len(given) == len(blocks):
            value.data = shaped(torch.cat(given).to(value.device), layout)
        return
    # An expanded tensor refuses, and gets its values with the one that it views.
    with (
        torch.inference_mode(isinstance(part, torch.Tensor) and part.is_inference()),
        suppress(RuntimeError, ValueError),
    ):
        whole = flat(part)
        for target, block in zip(whole.split(BLOCK), blocks, strict=True):
            if block is not None:
                target.copy_(block)
        if isinstance(part, np.ndarray) and not part.flags.c_contiguous:
            part[...] = shaped(whole, layout)
        elif isinstance(part, torch.Tensor) and whole.data_ptr() != part.data_ptr():
            part.detach().copy_(shaped(whole, layout))


class Memory(NamedTuple):
    """The allocation that an array views."""

    key: tuple[str, int]
    size: int
    offset: int


def memory_of(value: Any) -> Memory | None:
    if own_part(value) is not value or not value.nbytes or is_constant(value):
        return None
    if isinstance(value, torch.Tensor):
        storage = value.untyped_storage()
        key = str(value.device), storage.data_ptr()
        return None if value.is_conj() or value.is_neg() else Memory(key, storage.nbytes(), value.data_ptr() - key[1])
    start, own = (one.__array_interface__["data"][0] for one in (root_of(value), value))
    return Memory(("cpu", start), root_of(value).nbytes, own - start) if root_of(value).flags.c_contiguous else None


def whole_memory(value: Any) -> torch.Tensor:
    if isinstance(value, np.ndarray):
        return flat(root_of(value))
    return torch.empty(0, dtype=torch.uint8, device=value.device).set_(value.untyped_storage())


def state_of(generator: Any) -> Any:
    return bytes(generator) if isinstance(generator, bytearray | array.array) else rng.state_of(generator)


def set_state_of(generator: Any, state: Any) -> None:
    if isinstance(generator, bytearray):
        generator[:] = state
    elif isinstance(generator, array.array):
        generator[:] = array.array(generator.typecode, state)
    else:
        rng.set_state_of(generator, revive(state))


def progress_of(iterator: Any, depth: int = 3) -> list[Any]:
    """Returns something that differs once an iterator has advanced."""
    if isinstance(iterator, types.GeneratorType) and iterator.gi_frame is not None:
        own: list[Any] = [iterator.gi_frame.f_lasti]
        held = [*iterator.gi_frame.f_locals.values(), *gc.get_referents(iterator)]
    else:
        own = [repr(iterator) if type(iterator).__name__ == "count" else None]
        held = list(getattr(iterator, "__dict__", {}).values()) or gc.get_referents(iterator)
        held = [one for value in held for one in (value if type(value) is tuple else [value])]
        with suppress(Exception):
            own.append(operator.length_hint(iterator))
    inner = [progress_of(one, depth - 1) for one in held if depth and isinstance(one, Iterator)]
    return [own, [one for one in held if type(one) in pytree.ATOMS], inner]
