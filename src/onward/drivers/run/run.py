"""`Run`, which protects a training loop of the user's own."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from types import TracebackType
from typing import Any

from onward.checkpoint.save_policy import SaveReason
from onward.drivers.run.driver import LoopDriver
from onward.drivers.run.executor import Clip, LossFunctionExecutor, Reduction
from onward.drivers.run.global_batch import Grouping
from onward.errors import UsageError, as_interrupt, entry_point, exit_plainly
from onward.guard.micro_batch import Split
from onward.guard.step import Step
from onward.outputs import overlay
from onward.policy import Policy
from onward.rundir.trackers import Callback
from onward.session.run_state import Position
from onward.session.settings import Location, Settings, whole_number
from onward.state.graph.consumers import offsets


class Run:
    """A training run that lives in a folder. Entering it resumes it, if the folder has a checkpoint.

        with onward.Run("runs/mine", dict(model=model, optimizer=optimizer)) as run:
            for epoch in run.epochs(10):
                for batch in run.batches(loader):
                    run.step(loss_fn, batch)
                run.log(val_error=evaluate(model))

    However often it is killed, it ends with the weights of an unbroken run, provided that batches come from `batches`
    or `steps`. The script's variables and objects come back too. Where it cannot, it says so.

    Args:
        directory: The run's folder. `ONWARD_DIR` overrides it, and the attribute `directory` is the one in use. A
            URL stands for a folder in the user's cache, with that `mirror`.
        tracked: Names for the model, its optimizer and whatever else `onward.load` should give: objects with
            `state_dict` and `load_state_dict`, tensors, generators, or a pair of functions that get and set a state.
        every: The steps (500) or the time ("5min") between checkpoints. "auto" spends about 0.5% of the time on them.
        keep: How many checkpoints to keep: the newest two, and the rest spread in age.
        keep_every: Also keep a checkpoint for good at each multiple of this step.
        best: Also keep the state at which a logged metric was best, as in "min:val_error" or "max:accuracy".
        spare: A folder on another disk, for when the first refuses a checkpoint.
        mirror: An fsspec URL, such as "s3://bucket/name", that gets a copy of the run in the background. A start takes
            the newer of the two. `ONWARD_MIRROR` overrides it.
        config: A mapping to store, such as `vars(args)`. Changes are announced at a resume.
        seed: The seed of the data's order and augmentation. By default it is `torch.initial_seed()` at the first start.
        policy: How many faults the run absorbs before it halts.
        accept: Any of "data", "model" and "settings", to go on though that has changed since the checkpoint.
        progress: Whether to show a live bar on a terminal, and a line now and then in a log.
        tensorboard: Whether to write TensorBoard's event files into the run's folder.
        callbacks: Functions that get each journal event and each record of metrics, as a dict.
        outputs: Folders whose files are all kept with the checkpoints, besides those that the script is seen to write.
        exclude: Paths or patterns, such as "samples" or "*.png", of files that are not to be kept.
    """

    @entry_point()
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
        mirror: str | os.PathLike[str] | None = None,
        config: Mapping[str, Any] | None = None,
        seed: int | None = None,
        policy: Policy = Policy(),  # noqa: B008 (it is frozen)
        accept: str | Collection[str] = (),
        progress: bool = True,
        tensorboard: bool = False,
        callbacks: Iterable[Callback] = (),
        outputs: Location | Iterable[Location] = (),
        exclude: Location | Iterable[Location] = (),
    ) -> None:
        self._tracked, self._progress = tracked, progress
        self._settings = Settings.parse(
            directory,
            every,
            keep,
            spare,
            policy,
            config,
            keep_every,
            best,
            seed,
            accept,
            tensorboard,
            callbacks,
            mirror,
            outputs,
            exclude,
        )
        self.directory = self._settings.directory
        overlay.begin(self.directory)
        self._latest: LoopDriver | None = None
        self._open = False

    @entry_point()
    def __enter__(self) -> Run:
        """Locks the folder, and loads its newest whole checkpoint into the tracked objects."""
        settings = replace(self._settings, directory=self.directory)
        self._latest = LoopDriver(settings, self._tracked, progress=self._progress)
        self._open = True
        return self

    @entry_point()
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """Waits for the last checkpoint, records how the run ended, and puts back what the run has patched."""
        driver, self._open = self._driver, False
        driver.close(error)
        exit_plainly(error)
        as_interrupt(error)

    @property
    def _driver(self) -> LoopDriver:
        if self._latest is None or not self._open:
            exit_plainly(error := UsageError("A Run works only inside its block: `with onward.Run(...) as run:`."))
            raise error
        return self._latest

    @property
    def position(self) -> Position:
        """The present `step`, `epoch` and `batch`."""
        return (self._latest or self._driver).session.position.public

    @property
    def resumed(self) -> bool:
        """Whether this attempt started from a checkpoint."""
        return (self._latest or self._driver).session.resumed

    @property
    def rolling_back(self) -> bool:
        """Whether the present epoch is being abandoned. Its tail may skip validation, since nothing of it is kept."""
        return (self._latest or self._driver).abandoning

    def epochs(self, n: int) -> Iterator[int]:
        """Yields the numbers of the epochs that are still to do, from 0 up to `n`. A `break` finishes the run."""
        return self._driver.epochs(whole_number(n, "The number of epochs", 0), offsets())

    def batches(self, source: Any, *, group: int = 1, global_batch: int | None = None) -> Iterator[Any]:
        """Yields this epoch's remaining batches. Each is one step, and checkpoints are taken between them.

        Args:
            source: A `DataLoader`, a sequence of batches, or any other iterable that starts afresh in each epoch.
            group: If it is above 1, lists of so many batches are yielded, over which `step` accumulates gradients.
            global_batch: The samples in one update over all ranks. It chooses `group` to suit the number of ranks, and
                always yields lists.
        """
        return self._driver.batches(source, Grouping.parse(group, global_batch), offsets())

    def steps(self, source: Any, n: int, *, group: int = 1, global_batch: int | None = None) -> Iterator[Any]:
        """Yields batches for a loop that counts steps, and cycles through the source as often as that takes.

        Args:
            source: Anything that `batches` takes, or a function from the step to its batch.
            n: The step at which the loop ends.
            group: If it is above 1, lists of so many batches are yielded, over which `step` accumulates gradients.
            global_batch: The samples in one update over all ranks. It chooses `group` to suit the number of ranks, and
                always yields lists.
        """
        return self._driver.steps(
            source, whole_number(n, "The number of steps", 0), Grouping.parse(group, global_batch), offsets()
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

        A bad step is undone and examined. Its bad samples are set aside, or the run rolls back.

        Args:
            loss_fn: Returns a batch's loss, or `(loss, aux)`. It may be called more than once, also with other batches.
                So it must take its data from its argument. What else it changes is put back before each call.
            batch: What `batches` or `steps` has just yielded.
            clip: The largest gradient norm, or a function that gets the list of parameters and clips them.
            reduction: How the batches of a group or the pieces of a batch add up: "mean", "sum", or a function that
                gives a piece's weight, such as its count of tokens.
            split: A function from a batch to a list of smaller ones, for batches that Onward cannot take apart.
            optimizer: The optimizer to step, or its name, if several are tracked.

        Returns:
            The loss, `aux`, the gradients' norm, and whether the update was applied. On a device, reading any of
            them but `aux` waits for it.
        """
        driver = self._driver
        if not driver.session.body.is_open:
            raise UsageError("run.step belongs inside a loop over run.batches or run.steps.")
        if driver.optimizer_names is not None:
            driver.optimizer_names.check()
        executor = LossFunctionExecutor(driver.session.tracked, loss_fn, clip, reduction, optimizer)
        if executor.accumulation > 1 and not driver.session.guard.grouped:
            message = (
                f"The Accelerator accumulates over {executor.accumulation} batches, but run.step makes an update for "
                f"each call. Give group={executor.accumulation} to run.batches or run.steps."
            )
            driver.session.records.journal.once(message, "warning", message)
        step = driver.step(executor, batch, split)
        executor.finish(step)
        return step

    def log(self, /, **metrics: Any) -> None:
        """Records `metrics`, which are numbers or tensors of one element, at this step. A replay replaces them."""
        values = {}
        for name, value in metrics.items():
            try:
                number = value.item() if hasattr(value, "item") else value
                values[name] = number if type(number) is int and abs(number) < 2**63 else number.__float__()
            except (AttributeError, TypeError, ValueError, RuntimeError, OverflowError):
                raise UsageError(
                    f"run.log({name}=...) got a {type(value).__name__}. It takes single numbers."
                ) from None
        self._driver.log(values)

    def save(self) -> None:
        """Asks for a checkpoint at the next safe point, which is between two batches or two epochs.

        Several ranks may take it one step later, if their steps are short.
        """
        if (session := self._driver.session).pending is None:
            session.request_save(SaveReason.REQUESTED)
