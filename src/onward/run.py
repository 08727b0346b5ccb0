"""`Run`, the front door."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any

from onward.checkpoint.save_policy import SavePolicy
from onward.core.run_state import Position
from onward.core.session import Session
from onward.core.settings import Best, Settings, accepted, config_of, whole_number
from onward.errors import UsageError
from onward.guard.forward_backward import Reduction
from onward.guard.micro_batch import Split
from onward.guard.step import Clip, Step
from onward.policy import Policy
from onward.rundir import naming
from onward.rundir.trackers import Callback


class Run:
    """A training run that lives in a folder. Entering it resumes it, if the folder has a checkpoint.

    The result is bit for bit an unbroken run's, provided that all state which training changes is in `tracked` and
    that batches come from `batches` or `steps`. docs/library.md describes each argument.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        tracked: Mapping[str, Any],
        *,
        every: int | str = "auto",
        keep: int = 4,
        keep_every: int | None = None,
        best: str | None = None,
        spare: str | os.PathLike[str] | None = None,
        config: Mapping[str, Any] | None = None,
        seed: int | None = None,
        policy: Policy = Policy(),  # noqa: B008 (it is frozen)
        accept: str | Collection[str] = (),
        progress: bool = True,
        tensorboard: bool = False,
        callbacks: Iterable[Callback] = (),
    ) -> None:
        self._tracked = tracked
        self._settings = Settings(
            asked=naming.absolute(directory),
            save_policy=SavePolicy.parse(every),
            keep=whole_number(keep, "keep", 1),
            keep_every=None if keep_every is None else whole_number(keep_every, "keep_every", 1),
            best=None if best is None else Best.parse(best),
            spare=None if spare is None else Path(spare).expanduser().absolute(),
            config=config_of(config),
            seed=None if seed is None else whole_number(seed, "seed", 0),
            policy=policy,
            accept=accepted(accept),
            progress=progress,
            tensorboard=tensorboard,
            callbacks=tuple(callbacks),
        )
        self.directory = naming.claim(directory, self._settings.config)
        self._latest: Session | None = None
        self._open = False

    def __enter__(self) -> Run:
        self._latest = Session(self.directory, self._tracked, self._settings, lambda value: value is self)
        self._open = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        attempt, self._open = self._attempt, False
        attempt.leave(error)

    @property
    def _attempt(self) -> Session:
        if self._latest is None or not self._open:
            raise UsageError("A Run works only inside its block: `with onward.Run(...) as run:`.")
        return self._latest

    @property
    def position(self) -> Position:
        """The present `step`, `epoch` and `batch`. Use it where `enumerate` would restart at 0 after a resume."""
        return (self._latest or self._attempt).keeper.cursor.position

    @property
    def resumed(self) -> bool:
        return (self._latest or self._attempt).resumed

    @property
    def rolling_back(self) -> bool:
        """Whether the present epoch is being abandoned. Its tail may skip validation: nothing of it is kept."""
        return (self._latest or self._attempt).rolling_back

    def epochs(self, n: int) -> Iterator[int]:
        """Yields the epoch numbers still to do, from 0. `break` finishes the run."""
        return self._attempt.iterators.epochs(whole_number(n, "The number of epochs", 0))

    def batches(self, source: Any, *, group: int = 1) -> Iterator[Any]:
        """Yields this epoch's remaining batches, or lists of `group` of them. Each is one step."""
        return self._attempt.iterators.batches(source, whole_number(group, "group", 1))

    def steps(self, source: Any, n: int, *, group: int = 1) -> Iterator[Any]:
        """As `batches`, but cycles through the source until step `n`. The source may be a function of the step."""
        return self._attempt.iterators.steps(
            source, whole_number(n, "The number of steps", 0), whole_number(group, "group", 1)
        )

    def step(
        self,
        loss_fn: Callable[[Any], Any],
        batch: Any,
        *,
        clip: Clip = None,
        reduction: Reduction = "mean",
        split: Split | None = None,
        optimizer: Any = None,
    ) -> Step:
        """Zeroes the gradients, backpropagates `loss_fn(batch)`, checks, clips and steps the optimizer.

        A bad step is undone and examined, so `loss_fn` may be called more than once, also with other batches. It must
        take its data from its argument, leave that unchanged, and change only buffers, generators and `State`s.
        """
        attempt = self._attempt
        if not attempt.passes.in_body:
            raise UsageError("run.step belongs inside a loop over run.batches or run.steps.")
        attempt.keeper.untracked.variables.check_optimizers()
        if attempt.saboteur is not None:
            loss_fn = attempt.saboteur.tampered(loss_fn)
        return attempt.guard.step(loss_fn, batch, clip, reduction, split, optimizer)

    def log(self, /, **metrics: Any) -> None:
        """Records numbers at this step. A replayed step replaces its record."""
        values = {}
        for name, value in metrics.items():
            try:
                number = value.item() if hasattr(value, "item") else value
                values[name] = number if type(number) is int and abs(number) < 2**63 else number.__float__()
            except (AttributeError, TypeError, ValueError, RuntimeError, OverflowError):
                raise UsageError(
                    f"run.log({name}=...) got a {type(value).__name__}. It takes single numbers."
                ) from None
        self._attempt.log(values)

    def save(self) -> None:
        """Asks for a checkpoint at the next safe point."""
        keeper = self._attempt.keeper
        if keeper.target is None:
            keeper.request = keeper.request or "requested"
