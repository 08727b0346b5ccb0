"""Reading, restoring and seeding the random generators of Python, NumPy and torch."""

from __future__ import annotations

import ctypes
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash

GENERATOR_TYPES = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_MT19937_BYTES = 624 * 4 + 4


def seed(n: int) -> None:
    """Seeds Python, NumPy and torch. Call it before building the model."""
    random.seed(n)
    np.random.seed(n % 2**32)
    torch.manual_seed(n)


def derive(*parts: int | str) -> int:
    """A seed that depends on all the parts, and on nothing else."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


class _NumpyGlobal:
    """NumPy's global generator. Its own accessors take 70 µs, too slow for each step, so this reads its memory."""

    def __init__(self) -> None:
        self._raw = b""
        self._state: Any = None

    @staticmethod
    def _address() -> int | None:
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        return bits.ctypes.state_address if type(bits) is np.random.MT19937 else None

    def get(self) -> Any:
        address = self._address()
        raw = ctypes.string_at(address, _MT19937_BYTES) if address else b""
        # A normal draw can use up a cached Gaussian and leave that memory as it was.
        if not raw or raw != self._raw or self._state["has_gauss"]:
            self._raw, self._state = raw, np.random.get_state(legacy=False)
        return self._state

    def set(self, state: Any) -> None:
        address = self._address()
        if address and self._raw and state is self._state and not state["has_gauss"]:
            np.random.seed(0)  # drops a cached Gaussian
            ctypes.memmove(address, self._raw, _MT19937_BYTES)
        else:
            np.random.set_state(state)


_numpy = _NumpyGlobal()
_mps_in_use = False


def note_devices(tensors: Sequence[torch.Tensor]) -> None:
    """MPS cannot be asked whether it has started, so the tracked tensors tell."""
    global _mps_in_use
    _mps_in_use = any(tensor.device.type == "mps" for tensor in tensors)


def capture_host() -> dict[str, Any]:
    return {"python": random.getstate(), "numpy": _numpy.get(), "torch": torch.get_rng_state()}


def capture() -> dict[str, Any]:
    """All global random state. A device is included only once it is in use: asking would start it."""
    state = capture_host()
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    if _mps_in_use:
        state["mps"] = torch.mps.get_rng_state()
    return state


def restore(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    _numpy.set(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])


def seed_host(value: int) -> None:
    """Unlike `torch.manual_seed`, this leaves the accelerators, and so the model's dropout, alone."""
    random.seed(value)
    np.random.seed(value % 2**32)
    torch.default_generator.manual_seed(value)


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state()


def set_state_of(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def reseed(generators: Sequence[Any], value: int) -> None:
    for number, generator in enumerate(generators):
        own = derive(value, number)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        else:
            generator.seed(own % 2**32)


@contextmanager
def preserved(generators: Sequence[Any] = ()) -> Iterator[None]:
    """Whatever is drawn or seeded on the host inside the block is undone after it."""
    host, owned = capture_host(), [state_of(generator) for generator in generators]
    try:
        yield
    finally:
        restore(host)
        for generator, state in zip(generators, owned, strict=True):
            set_state_of(generator, state)
