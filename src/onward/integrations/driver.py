"""Driving a session from the callbacks of a framework that owns the loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

import torch

from onward.checkpoint.save_policy import SaveReason
from onward.context.run_context import RunContext
from onward.context.settings import Settings
from onward.core.session import Session
from onward.integrations.framework_state import FrameworkState
from onward.rundir.heartbeat import Activity
from onward.state.tracked import Tracked

_USED_OF_POLICY = ("disk_wait", "stop_wait", "rank_wait")


class FrameworkDriver:
    """Starts a session, and tells it of a framework's steps. The framework keeps its data and its backward pass.

    Args:
        settings: The run's options, with the framework's name under "trainer" in the config.
        capture: Returns the framework's state, with the weights under "model". Every rank calls it.
    """

    def __init__(self, settings: Settings, capture: Callable[[RunContext], dict[str, Any]]) -> None:
        self.context = context = RunContext(settings, Tracked({}))
        self.state = FrameworkState(context, capture)
        self.session = session = Session(context, self.state)
        session.start()
        if session.pending is None:
            session.request_save(SaveReason.START)
        else:
            session.arrive()  # the framework finds its own place
        changed = [one.name for one in fields(settings.policy) if getattr(settings.policy, one.name) != one.default]
        if ignored := [f"{name}=..." for name in changed if name not in _USED_OF_POLICY]:
            message = (
                f"Policy({', '.join(ignored)}) has no effect under {self.state.framework}, where Onward examines no "
                f"step and no sample. Only {', '.join(_USED_OF_POLICY)} apply."
            )
            context.journal.record("warning", message)

    def beat(self) -> None:
        """Tells the supervisor that the loop is alive."""
        self.context.heartbeat.move(Activity.BODY, *self.session.position.public)

    def advance(self, step: int, epoch: int) -> None:
        """Notes that the framework has trained up to that step and epoch."""
        self.state.announce_doubts()
        self.session.move(replace(self.session.position, step=step, epoch=epoch), trained=True)
        self.beat()

    def log(self, values: Mapping[str, Any]) -> None:
        """Records those of the values that are single numbers."""
        numbers = {
            name: float(one)
            for name, one in values.items()
            if isinstance(one, int | float) or (isinstance(one, torch.Tensor) and one.numel() == 1)
        }
        if numbers:
            self.session.log(numbers)

    def between_steps(self, *, safe: bool = True) -> None:
        """Saves or stops if that is due. Where the framework could not resume `safe`ly, a save that is due waits."""
        if safe:
            self.session.safe_point()
        else:
            self.session.request_save(self.session.save_reason())
