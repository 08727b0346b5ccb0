"""The host's random state as plain values, which can be compared and sent to another process."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from onward.state import generator_cache, rng
from onward.state.graph import arrays

Draws = dict[int, Any]
"""States by position: the three global generators, and then those that the data holds."""

_RECENT, _MOST_JUMPS = 3, 1024


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return (state.dtype.str, state.tobytes()) if isinstance(state, np.ndarray) else state


def _with_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_arrays(value) for key, value in state.items()}
    return np.frombuffer(state[1], state[0]) if isinstance(state, tuple) else state


def _state_of(generator: Any) -> Any:
    if generator is torch.default_generator or isinstance(generator, torch.Generator):
        return arrays.small_bytes(generator.get_state())
    if isinstance(generator, np.random.RandomState):
        return _plain(generator.get_state(legacy=False))
    return _plain(rng.state_of(generator))


_NUMPY = generator_cache.NUMPY.mapped(_plain)


def capture(generators: Sequence[Any]) -> Draws:
    shared = [generator_cache.PYTHON.get(), _NUMPY.get()]
    return dict(enumerate([*shared, *map(_state_of, (torch.default_generator, *generators))]))


def restore(draws: Draws, generators: Sequence[Any]) -> None:
    """Sets the generators that `draws` has a state for."""
    for number, generator in enumerate([*rng.global_generators(), *generators]):
        if isinstance(state := draws.get(number), bytes):
            rng.set_state_of(generator, torch.frombuffer(bytearray(state), dtype=torch.uint8))
        elif state is not None:
            rng.set_state_of(generator, _with_arrays(state) if isinstance(state, dict) else state)


class DrawLog:
    """The random states from which an epoch's batches were drawn in the main process, where dropout draws too.

    A replay has no training between its fetches. So it needs each state that a fetch found changed, and the states of
    the last few fetches, which are all that matter unless the source has a memory such as a shuffle buffer.
    """

    def __init__(self, stored: dict[str, Any] | None = None) -> None:
        self._jumps: dict[int, Draws] = dict(stored["jumps"]) if stored else {}
        self._recent: deque[tuple[int, Draws]] = deque(stored["recent"] if stored else (), _RECENT)
        self._left: Draws = {}

    def note(self, number: int, before: Draws, after: Draws, *, all_matter: bool) -> None:
        drawn = {key: state for key, state in before.items() if state != after[key]}
        self._recent.append((number, drawn))
        jumped = {key: state for key, state in drawn.items() if state != self._left.get(key)}
        self._left |= {key: after[key] for key in drawn}
        if jumped and len(self._jumps) < (_MOST_JUMPS if all_matter else _MOST_JUMPS // 16):
            self._jumps[number] = jumped

    def before(self, number: int) -> Draws:
        """Returns the states to set before that fetch is made again."""
        return self._jumps.get(number, {}) | dict(self._recent).get(number, {})

    def state_dict(self) -> dict[str, Any]:
        return {"jumps": dict(self._jumps), "recent": list(self._recent)}
