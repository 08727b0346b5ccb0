"""Keeping an optimizer that the script steps by hand from applying a gradient that is not finite."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from onward.guard import gradients
from onward.guard.late import LateChecks, Readback
from onward.state import devices, sharding
from onward.state.flaws import flaws_among
from onward.state.handlers.groups import parameters_in
from onward.state.tracked import Tracked


class ManualUpdates:
    """Takes the gradients from a tracked optimizer whose step would spoil the weights.

    Args:
        late: What checks a step on a device instead, as long as the run is healthy.
        applies: Tells whether the present call of an optimizer is the script's own, in a step.
    """

    def __init__(self, tracked: Tracked, late: LateChecks, applies: Callable[[], bool]) -> None:
        self._tracked, self._late, self._applies = tracked, late, applies
        self.refused = ""
        """What was wrong in the present step, if anything."""
        self.norm = math.nan
        """That of the gradients in its first update, if it has been waited for."""

    def hook(self) -> RemovableHandle:
        return register_optimizer_step_pre_hook(self._before_update)

    def _before_update(self, optimizer: Any, given: tuple[Any, ...], named: dict[str, Any]) -> None:
        if not self._applies() or getattr(optimizer, "found_inf", None) is not None:  # a scaler has seen to it
            return
        if (handler := next((one for one in self._tracked.optimizers if one.stepped is optimizer), None)) is None:
            return
        parameters: list[Any] = [one for one in parameters_in(optimizer) if one.grad is not None]
        if not parameters or devices.is_capturing():
            return
        if not (norm := gradients.norm_of(parameters)).is_cpu and self._late.allowed:
            self._late.add(Readback(sharding.local(norm).reshape(1)))
            return
        if math.isfinite(value := float(norm)):
            self.norm = value if math.isnan(self.norm) else self.norm
            return
        names = {id(one): name for name, one in self._tracked.parameters().items()}
        flaws = flaws_among((names.get(id(one), f"a parameter of {handler.name}"), one.grad) for one in parameters)
        for name, flaw in flaws.items():  # there is none if only the norm has overflowed
            self.refused = self.refused or f"the gradient of {name} is {flaw}"
        for parameter in parameters if flaws else ():
            parameter.grad = None
