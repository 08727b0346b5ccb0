"""`Steps`: telling a hand-written loop's steps from its calls of `backward` and of its optimizers."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from onward.data.cursor import LoadedBatch
from onward.guard.crash_isolation import BODY
from onward.guard.faults import Fault, FaultKind
from onward.guard.late import Readback
from onward.guard.step import Guard
from onward.session import step_records
from onward.session.session import Session
from onward.state import devices, sharding
from onward.state.flaws import flaws_among
from onward.state.handlers.groups import parameters_in

WHOLE_STEP = "the batch of step "
_MOST_ACCUMULATED = 4096
"""After so many turns with gradients and no update, the script's optimizer is not what trains."""
_LAG = 2
"""How many steps later a loss is read from a device, which by then has long computed it."""
_SUSPECT_STEPS = 8
_KEPT_BATCHES, _MOST_UNNOTED = 3, 64


class ObservingGuard(Guard):
    """The script makes its own passes and updates, so this one only knows the step's batches."""

    only_observes = True


def trained_by(loss: Any) -> list[torch.Tensor]:
    """Returns the tensors that get a gradient from it."""
    nodes, seen = [getattr(loss, "grad_fn", None)], set()
    for node in nodes:
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


@contextmanager
def without_updates() -> Iterator[None]:
    """Has every optimizer find no gradients for a block. The script still finds them."""
    hidden: list[tuple[torch.Tensor, Any]] = []

    def hide(optimizer: Any, *_: Any) -> None:
        for parameter in (one for one in parameters_in(optimizer) if one.grad is not None):
            hidden.append((parameter, parameter.grad))
            parameter.grad = None

    def show(*_: Any) -> None:
        while hidden:
            parameter, gradient = hidden.pop()
            parameter.grad = gradient

    with register_optimizer_step_pre_hook(hide), register_optimizer_step_post_hook(show):
        yield


def is_at_hand(loss: torch.Tensor) -> bool:
    """Tells whether reading it waits for nothing."""
    return bool(loss.is_cpu)


class Steps:
    """A step begins with a `backward`, or else with an update, and ends at the first top of a loop after an update.

    A healthy one is judged by its loss alone. A bad gradient shows in the next loss, and a replay then finds it.

    Args:
        on_fault: Is called on all ranks, with this one's fault, if a gradient is not finite. It does not return.
    """

    def __init__(self, session: Session[Any], on_fault: Callable[[Fault | None, list[torch.Tensor]], None]) -> None:
        self._session, self._tracked, self._on_fault = session, session.tracked, on_fault
        self._comm, self._log = session.ranks.comm, session.records.rollback_log
        self.has_updates = self.has_losses = False
        self.backwards = 0
        self.recent: deque[LoadedBatch] = deque(maxlen=_KEPT_BATCHES)
        self._unnoted: list[LoadedBatch] = []
        self._carried = 0
        """How many of those came before the last top of a loop, so that a resume there would not see them come."""
        self.is_open = False
        self._updated = self._inside = self._is_suspect = False
        self._loss: Any = None
        self._turns = self._seen = 0
        self._later: deque[tuple[int, int, Readback]] = deque()
        self._skipping: ExitStack | None = None
        self._scaler = next((one for one in [self._tracked.scaler] if one is not None and one.is_enabled()), None)
        self._first_loss_only = any(isinstance(one.stepped, torch.optim.LBFGS) for one in self._tracked.optimizers)
        session.exit_stack.enter_context(register_optimizer_step_post_hook(self._after_update))

    def _after_update(self, *_: Any) -> None:
        self._updated = self._updated or not devices.is_capturing()

    def note_batches(self, loaded: list[LoadedBatch]) -> None:
        self._unnoted += loaded if len(self._unnoted) < _MOST_UNNOTED else ()

    def is_suspect(self, step: int) -> bool:
        """Tells whether the run has rolled back for a fault in or just after this step."""
        return any(one.first_skipped is None and 0 <= one.step - step <= _SUSPECT_STEPS for one in self._log.rollbacks)

    def prepare(self) -> None:
        """Is called before any of a step's code runs."""
        step, quarantine = self._session.position.step, self._session.records.quarantine
        self._updated, self._is_suspect = False, bool(self._log.rollbacks) and self.is_suspect(step)
        if self._log.steps_over(step) or (quarantine.has_entries_at(step) and self._is_set_aside(step)):
            self._skipping = ExitStack()
            self._skipping.enter_context(without_updates())
            for _, buffer, learnt in self._tracked.weights():
                self._skipping.callback(buffer.detach().copy_, buffer.detach().clone()) if not learnt else None

    def _is_set_aside(self, step: int) -> bool:
        found = (self._session.records.quarantine.found_in_step(step, BODY, rank) for rank in range(self._comm.world))
        return any(one.name.startswith(WHOLE_STEP) for own in found for one in own)

    def _begin(self) -> None:
        loaded, self._unnoted, session = self._unnoted, [], self._session
        self.recent += loaded
        step_records.note_samples(session.records, session.position.step, loaded)
        if not self.is_open:
            session.state.checks.before_step()
            self.is_open, self._loss, self._turns = True, None, 0
            session.begin_step(loaded[self._carried :])
        self._carried = 0

    def backward(self, run: Callable[[], None], tensors: Any) -> None:
        if self._inside or devices.is_capturing():  # activation checkpointing makes a backward pass of its own
            return run()
        if self._unnoted or not self.is_open:
            self._begin()
        for optimizer in self._tracked.optimizers:
            optimizer.spent = False
        loss = tensors[0] if type(tensors) in (list, tuple) and len(tensors) == 1 else tensors
        self._inside, self.backwards, self.has_losses = True, self.backwards + 1, loss is not None
        try:
            run()
        finally:
            self._inside = False
        if self._skipping is not None:
            for parameter in (one for one in self._parameters(loss) if one.grad is not None):
                parameter.grad.detach().zero_()  # type: ignore[union-attr]
            return None
        value = self._note_loss(loss) if isinstance(loss, torch.Tensor) and loss.numel() == 1 else 0.0
        in_doubt = not math.isfinite(value) if self.has_losses else not devices.holding_the_model()
        if self._is_suspect or (self._comm.world == 1 and in_doubt):
            self._check_gradients(loss, value)
        return None

    def _note_loss(self, loss: torch.Tensor) -> float:
        """Returns its value, or 0 if that is not at hand."""
        value: Any = sharding.local(loss) if type(loss) is not torch.Tensor else loss
        scale = None if self._scaler is None else self._scaler._scale
        if is_at_hand(value) or self._is_suspect or self._session.verification.is_compared:
            value = value.item() / (1 if scale is None else scale.item())
        else:
            value = value.detach().reshape(()) / (1 if scale is None else scale.reshape(()).to(value.device))
        if self._loss is None or not self._first_loss_only:
            self._loss = value if self._loss is None else self._loss + value
        return value if type(value) is float else 0.0

    def _parameters(self, loss: Any) -> list[torch.Tensor]:
        reached = [] if self._session.ranks.parallel.sharded else trained_by(loss)  # FSDP has freed their memory
        return list({id(one): one for one in [*reached, *self._tracked.parameters().values()]}.values())

    def _check_gradients(self, loss: Any, value: float) -> None:
        """A loss may be NaN and do no harm, as the mean of nothing does. A scaler deals with an overflow itself."""
        parameters, fault = self._parameters(loss), None
        held = ((str(number), one.grad) for number, one in enumerate(parameters) if one.grad is not None)
        if (self._scaler is None or math.isnan(value)) and (flaws := flaws_among(held)):
            what = "a NaN loss" if math.isnan(value) else "an infinite loss" if math.isinf(value) else ""
            gradient = "a NaN gradient" if "NaN" in flaws.values() else "an infinite gradient"
            fault = Fault(FaultKind.NON_FINITE, f"gives {what or gradient}", in_gradient=not what)
        if self._comm.any(fault is not None):
            self._on_fault(fault, parameters)

    def end_if_made(self) -> bool:
        """Is called at each top and end of a loop. Returns whether a step has ended."""
        self._carried = len(self._unnoted)
        if not self.is_open:
            return False
        if self._updated:
            self.has_updates = True
        elif (self.has_updates or self._tracked.optimizers) and self._seen != -1:
            self._turns, self._seen = self._turns + (self._seen != self.backwards), self.backwards
            if self._turns < _MOST_ACCUMULATED or self.has_updates:
                return False
            self._seen = -1
        session, self.is_open = self._session, False
        if self._skipping is not None:
            self._skipping.close()
            self._skipping = None
            session.body.updates.refused = "it is skipped"
        position, loss = session.position, self._loss
        if type(loss) is float:
            session.body.note_loss(loss, decisive=False)
        session.body.end()
        known = self._read_losses(_LAG if isinstance(loss, torch.Tensor) else 0)
        if isinstance(loss, torch.Tensor):
            self._later.append((position.step, position.epoch, Readback(loss)))
        elif loss is not None:
            session.records.metrics.append(position.step, position.epoch, {"loss": loss})
            known = loss
        session.end_observed_step(known)
        self.prepare()
        return True

    def _read_losses(self, left: int) -> float | None:
        """Records those that have come from the device, but for the last few. Returns the latest."""
        loss = None
        while len(self._later) > max(0, left - 1):
            step, epoch, later = self._later.popleft()
            self._session.records.metrics.append(step, epoch, {"loss": (loss := later.read())})
        return loss

    def flush(self) -> None:
        """Is called before a checkpoint, which waits for the device in any case."""
        self._read_losses(0)

    def abandon(self) -> None:
        """Drops a step that will have no update."""
        self.is_open = False
        if self._skipping is not None:
            self._skipping.close()
            self._skipping = None
        self._session.body.abandon()
