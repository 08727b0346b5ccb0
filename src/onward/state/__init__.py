"""Live objects to plain state and back, and `State`, which holds loose values."""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from onward.errors import UsageError, entry_point


class State(SimpleNamespace):
    """An attribute bag to track: running totals, a recurrent hidden state.

    `run.step` copies it before each step, so that a bad step can be undone. Keep histories in `run.log`, not here.

    Args:
        **values: The first values, which become attributes. They may be tensors, arrays or plain data.
    """

    @entry_point()
    def __init__(self, **values: Any) -> None:
        for name in values.keys() & {"state_dict", "load_state_dict"}:
            raise UsageError(f"State cannot hold a value named {name!r}. Choose another name.")
        super().__init__(**values)

    def state_dict(self) -> dict[str, Any]:
        """Returns the values by name."""
        return dict(vars(self))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces all the values with those in `state`."""
        vars(self).clear()
        vars(self).update(state)
