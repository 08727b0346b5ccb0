"""The state of parameters that have left an optimizer's groups, which counts again if they come back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from onward.state.handlers import wrapped_optimizers
from onward.state.handlers.groups import parameters_in
from onward.state.serialization import revive
from onward.utils import pytree


def of(optimizer: Optimizer) -> dict[torch.Tensor, Any]:
    held = set(map(id, parameters_in(optimizer)))
    states = vars(optimizer).get("state", {})
    return {key: one for key, one in states.items() if id(key) not in held and isinstance(key, torch.Tensor)}


@contextmanager
def hidden(optimizer: Optimizer) -> Iterator[None]:
    """Hides them from torch's `state_dict`, which raises a KeyError for one."""
    each = [(one, of(one)) for one in wrapped_optimizers.family(optimizer).values()]
    for one, states in each:
        for parameter in states:
            one.state.pop(parameter, None)
    try:
        yield
    finally:
        for one, states in each:
            if states:
                one.state.update(states)


def with_devices(state: Any) -> dict[str, Any]:
    """Returns an idle state with the keys of its tensors on the host, since no `load_state_dict` will place it."""
    items = state.items() if isinstance(state, dict) else ()
    return {"state": state, "on_host": [key for key, one in items if getattr(one, "is_cpu", False)]}


def placed(stored: Mapping[str, Any], parameter: torch.Tensor) -> Any:
    """Is the reverse of `with_devices`."""

    def move(leaf: Any) -> Any:
        return leaf.to(parameter.device) if torch.is_tensor(leaf) else leaf

    state = revive(wrapped_optimizers.laid_out(stored["state"], parameter))
    moved = pytree.map_leaves(move, state)
    return moved | {key: state[key] for key in stored["on_host"]} if stored["on_host"] else moved
