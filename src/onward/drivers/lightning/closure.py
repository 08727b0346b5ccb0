"""The guard inside Lightning's automatic optimization, where a closure makes the forward and the backward pass."""

from __future__ import annotations

import copy
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from onward.data.cursor import LoadedBatch
from onward.drivers.framework.driver import AttachedDriver
from onward.drivers.lightning import progress
from onward.guard.accumulation import FrameworkExecutor
from onward.guard.executor import BeforeBackward
from onward.utils import pytree


class _Executor(FrameworkExecutor):
    """Computes through a new closure of Lightning's for each pass.

    The guard sees batches as they leave the loader. Any but the first has yet to pass the transfer hooks.
    """

    def __init__(self, driver: AttachedDriver, trainer: Any, make: Callable[[Any], Any], kwargs: Any, raw: Any) -> None:
        session = driver.session
        super().__init__(session.tracked, session.ranks.parallel, last=not trainer.fit_loop._should_accumulate())
        self._trainer, self._make, self._kwargs, self._leaves = trainer, make, kwargs, _ids_in(raw)
        self.zeroed = False
        self.latest = kwargs
        """The arguments of `training_step` in the last pass."""

    def _arguments(self, batch: Any) -> Any:
        trainer, first = self._trainer, next(iter(self._kwargs))
        if _ids_in(batch) == self._leaves:
            batch = pytree.map_leaves(lambda leaf: leaf, self._kwargs[first])
        else:
            batch = trainer.precision_plugin.convert_input(batch)
            batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
            batch = trainer.strategy.batch_to_device(batch, dataloader_idx=0)
            results = trainer.fit_loop.epoch_loop._results
            results.batch, results.batch_size = batch, None
        return OrderedDict(self._kwargs, **{first: batch})

    def train_on(self, batch: Any, share: float, before_backward: BeforeBackward) -> Any:
        self.latest = self._arguments(batch)
        closure = self._make(self.latest)
        backward, zero_grad = closure._backward_fn, closure._zero_grad_fn

        def zero_once() -> None:
            if zero_grad is not None and not self.zeroed:
                self.zeroed = True
                zero_grad()

        closure._zero_grad_fn = zero_once
        if backward is not None:
            closure._backward_fn = lambda loss: backward(before_backward(loss))
        return closure.closure()

    def mark(self) -> Callable[[], None]:
        return progress.mark_results(self._trainer)

    def zero_grad(self) -> None:
        super().zero_grad()
        self.optimizer.target.zero_grad()


def _ids_in(batch: Any) -> list[int]:
    return list(map(id, pytree.flatten(batch)))


class GuardedClosures:
    """Stands in for `_make_closure`."""

    def __init__(self, trainer: Any, driver: AttachedDriver) -> None:
        self._trainer, self._driver = trainer, driver
        self.loaded: LoadedBatch | None = None
        """The micro-batch that the next closure is for, or None if that is set aside."""
        self._last_result: Any = None

    def make(self, make: Callable[..., Any], kwargs: Any, *given: Any, **named: Any) -> Any:
        closure, loaded = make(kwargs, *given, **named), self.loaded
        raw = loaded.batch if loaded is not None else None
        executor = _Executor(self._driver, self._trainer, lambda own: make(own, *given, **named), kwargs, raw)
        applied: bool | None = None

        @torch.enable_grad()
        def guarded(*_: Any, **__: Any) -> Any:
            nonlocal applied
            if applied is None:
                if loaded is None and closure._zero_grad_fn is not None:
                    closure._zero_grad_fn()
                step = self._driver.compute(executor, raw, loaded)
                applied = step.applied
                self._note(executor, step.loss, applied=applied)
            elif applied:  # an optimizer such as L-BFGS asks again, at other weights
                return make(executor.latest, *given, **named).closure()
            return self._last_result

        closure.closure = guarded
        return closure

    def _note(self, executor: _Executor, loss: float, *, applied: bool) -> None:
        """Keeps a result for the callbacks. For a micro-batch that is set aside, they get the one before."""
        trainer = self._trainer
        if applied:
            self._last_result = executor.result
        elif self._last_result is None:
            self._last_result = trainer.fit_loop.epoch_loop.automatic_optimization.output_result_cls(
                torch.tensor(math.nan)
            )
        if executor.passes > 1 and applied and executor.result.loss is not None:
            self._last_result = copy.copy(executor.result)
            self._last_result.loss = executor.result.loss.new_tensor(loss)
        if executor.passes > 1 and executor.zeroed and _acts_before_zero_grad(trainer):
            step = self._driver.session.position.step
            reason = f"step {step:,} was run again, and on_before_zero_grad was called only in its first try"
            self._driver.session.records.journal.inexact(reason, step, own=True)


def _acts_before_zero_grad(trainer: Any) -> bool:
    hooks = [one.on_before_zero_grad for one in (trainer.lightning_module, *trainer.callbacks)]
    return any(
        hook.__qualname__ not in ("ModelHooks.on_before_zero_grad", "Callback.on_before_zero_grad") for hook in hooks
    )
