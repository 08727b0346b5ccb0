"""Digests of tensors and of nested values, to tell by their bytes whether two are the same."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash
from torch.nn.parameter import is_lazy

from onward.utils import pytree

Key = TypeVar("Key")
_SAMPLED = 256
_WORDS_AT_ONCE = 1 << 20
_ANY_MEMORY = ctypes.c_char * (1 << 46)
_WORDS: dict[int, Any] = {1: "B", 2: "H", 4: "I", 8: "Q"}


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """Returns a view of a tensor on the host. `Tensor.numpy` would forbid resizing it for good, which observers do."""
    return np.from_dlpack(tensor.detach() if tensor.requires_grad else tensor)


def _bytes_of(tensor: torch.Tensor) -> Any:
    if is_lazy(tensor) or tensor.is_meta or tensor.is_nested or not tensor.numel():
        return b""
    values = tensor.detach()
    values = values.int_repr() if values.is_quantized else values.to_dense()
    flat = values.cpu().resolve_conj().resolve_neg().contiguous()
    return as_array(flat.as_strided([flat.numel()], [1]).view(torch.uint8)).data


def update(digest: Any, leaf: Any) -> None:
    """Adds a tensor, an array or a built-in value to an xxhash digest. Other objects count by their type alone."""
    if isinstance(leaf, torch.Tensor):
        for plain in pytree.plain_tensors(leaf):
            digest.update(b"" if is_lazy(plain) or plain.is_nested else f"{plain.dtype}{tuple(plain.shape)}".encode())
            digest.update(_bytes_of(plain))
    elif isinstance(leaf, np.ndarray | np.generic) and not leaf.dtype.hasobject:
        digest.update(f"{leaf.dtype}{leaf.shape}".encode())
        digest.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data if leaf.nbytes else b"")
    elif isinstance(leaf, set | frozenset):
        digest.update(ascii(sorted(map(ascii, leaf))).encode())
    else:
        digest.update(ascii(leaf if isinstance(leaf, pytree.SCALARS) else type(leaf).__name__).encode())


def of(value: Any) -> str:
    """Digests every byte of a value and of all that it contains."""
    if type(value) is list and set(map(type, value)) == {int}:  # a batch's keys, with the same result
        return xxhash.xxh3_128_hexdigest(repr(value).encode().translate(None, b"[], "))
    digest = xxhash.xxh3_128()
    for _, leaf in pytree.leaves(value):
        update(digest, leaf)
    return digest.hexdigest()


@cache
def _multipliers(device: torch.device) -> torch.Tensor:
    """Returns two rows of odd 64-bit numbers, which are the same in every process."""
    bits = np.random.PCG64(0).random_raw((2, _WORDS_AT_ONCE))
    return torch.from_numpy((bits | 1).view(np.int64)).to(device)


def _multilinear(tensor: torch.Tensor) -> torch.Tensor:
    """Returns two sums for each block, of its words times `_multipliers`, modulo 2**64.

    A change to one word always changes them, and any other change escapes with a chance of at most 2**-64. Integers
    add up alike in any order, so the kernels need not be deterministic.
    """
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    word = {1: torch.int8, 2: torch.int16}.get(flat.element_size(), torch.int32)
    blocks = flat.as_strided([flat.numel()], [1]).view(word).split(_WORDS_AT_ONCE)
    multipliers = _multipliers(tensor.device)
    return torch.cat([(multipliers[:, : len(block)] * block).sum(1) for block in blocks])


def sums(tensors: Sequence[torch.Tensor]) -> list[list[int]]:
    """Returns numbers that follow every byte of each, and are the same on any device. It waits once for each device."""
    found: dict[int, list[int]] = {}
    for device in {one.device for one in tensors}:
        own = {number: _multilinear(one) for number, one in enumerate(tensors) if one.device == device}
        values = iter(torch.cat(list(own.values())).tolist())
        found |= {number: list(itertools.islice(values, len(one))) for number, one in own.items()}
    return [found[number] for number in range(len(tensors))]


@cache
def adds_up_rightly(device: torch.device, count: int = 1 << 12) -> bool:
    """Tries `sums` on a device, whose integers might not wrap round as the host's do."""
    words = torch.from_numpy(np.random.PCG64(1).random_raw(count).view(np.int32))
    tried = [words, words.view(torch.int16), words.view(torch.int8)]
    try:
        return sums([one.to(device) for one in tried]) == sums(tried)
    except (NotImplementedError, TypeError):
        return False


def _is_summed(tensor: torch.Tensor) -> bool:
    unusual = tensor.is_cpu or tensor.is_meta or is_lazy(tensor) or tensor.is_nested or tensor.is_quantized
    return not unusual and tensor.layout == torch.strided and tensor.numel() > 0 and adds_up_rightly(tensor.device)


def on_their_devices(tensors: Mapping[Key, torch.Tensor | None]) -> dict[Key, str]:
    """Digests every byte without copying it to the host. It serves to compare tensors on one kind of device."""
    parts = {key: [] if one is None else pytree.plain_tensors(one) for key, one in tensors.items()}
    summed = [one for own in parts.values() for one in own if _is_summed(one)]
    found = {id(one): f"{one.dtype}{one.shape}{total}" for one, total in zip(summed, sums(summed), strict=True)}
    return {key: of([found.get(id(one), one) for one in own]) for key, own in parts.items()}


def on_its_device(tensor: torch.Tensor | None) -> str:
    return on_their_devices({0: tensor})[0]


def _sample_of(tensor: torch.Tensor) -> bytes:
    tensor = tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor
    word, stride = _WORDS.get(size := tensor.element_size()), tensor.numel() // _SAMPLED | 1
    if word and tensor.is_contiguous() and (address := tensor.data_ptr()):  # DLPack costs more than the copy
        return memoryview(_ANY_MEMORY.from_address(address)).cast("B")[: tensor.nbytes].cast(word)[::stride].tobytes()
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}.get(size, tensor.dtype)  # NumPy lacks most narrow types
    return as_array(tensor.detach().view(integers)).flat[::stride].tobytes()


def sampled(value: Any) -> int:
    """Digests a few hundred elements of each array on the host. A difference is proof, and a match is not."""
    digest, others, arrays = xxhash.xxh3_64(), [], 0
    is_data = type(value) in (list, tuple, dict) or pytree.is_data(value)
    for leaf in pytree.flatten(value if is_data else getattr(value, "__dict__", None) or value):
        if type(leaf) in (torch.Tensor, torch.nn.Parameter) and leaf.is_cpu and leaf.layout == torch.strided:
            if not (leaf.is_nested or leaf.is_quantized):
                digest.update(_sample_of(leaf))
                arrays += 1
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            digest.update(leaf.flat[:: leaf.size // _SAMPLED | 1].tobytes())
            arrays += 1
        elif type(leaf) in pytree.ATOMS:
            others.append(leaf)
    # Beside arrays, text and numbers are mostly paths and times, which may differ from one attempt to the next.
    return digest.intdigest() if arrays else xxhash.xxh3_64_intdigest(ascii(others).encode())
