"""Which parameters an optimizer's groups have. Training may add, drop, move or swap them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from onward.state.handlers import wrapped_optimizers
from onward.state.serialization import revive
from onward.utils import pytree

Group = dict[str, Any]


class Members(NamedTuple):
    """A group, and the names of the parameters that it had at some time."""

    group: Group
    names: list[str]
    labels: list[str]
    """Its `param_names`, if the script has given any."""


def only_grew(earlier: list[list[str]], later: list[list[str]]) -> bool:
    return len(later) >= len(earlier) and all(a == b[: len(a)] for a, b in zip(earlier, later, strict=False))


def arrange(optimizer: Optimizer, wanted: list[Members], parameters: Mapping[str, torch.Tensor]) -> None:
    """Gives an optimizer these groups. Its lists stay the same objects, since wrappers and scripts share them."""
    for group, names, labels in wanted:
        group["params"][:] = [parameters[name] for name in names]
        if labels:
            group["param_names"] = list(labels)
    optimizer.param_groups[:] = [one.group for one in wanted]


def idle_states(optimizer: Optimizer) -> dict[torch.Tensor, Any]:
    """Returns the state of the parameters that have left its groups, which counts again if they come back."""
    held = {id(one) for group in optimizer.param_groups for one in group["params"]}
    states = vars(optimizer).get("state", {})
    return {key: one for key, one in states.items() if id(key) not in held and isinstance(key, torch.Tensor)}


@contextmanager
def without_idle_states(optimizer: Optimizer) -> Iterator[None]:
    """Hides them from torch's `state_dict`, which raises a KeyError for one."""
    hidden = [(one, idle_states(one)) for one in wrapped_optimizers.family(optimizer).values()]
    for one, states in hidden:
        for parameter in states:
            one.state.pop(parameter, None)
    try:
        yield
    finally:
        for one, states in hidden:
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
