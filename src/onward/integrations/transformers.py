"""The Hugging Face `Trainer`, through a `TrainerCallback` and `resume_from_checkpoint`."""

from __future__ import annotations

import dataclasses
import json
import random
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch.utils.data import IterableDataset

from onward.checkpoint.save_policy import SaveReason
from onward.context.run_context import RunContext
from onward.context.settings import Location, Settings
from onward.data import inspection
from onward.errors import UsageError, entry_point
from onward.integrations.driver import FrameworkDriver
from onward.policy import Policy
from onward.state import rng
from onward.utils import digests

try:
    from transformers import TrainerCallback, TrainerState
    from transformers.trainer_utils import TrainOutput
except ImportError:
    with entry_point():
        raise UsageError("This adapter needs transformers. Run: pip install 'transformers[torch]'") from None


class OnwardCallback(TrainerCallback):  # type: ignore[misc]
    """Drives a session from the `Trainer`'s hooks. It never saves before an evaluation, which draws random numbers."""

    def __init__(self, trainer: Any, settings: Settings) -> None:
        self._trainer, self.driver = trainer, FrameworkDriver(settings, self._capture)
        self._moved = not self.driver.session.resumed
        self.when_loaded: Callable[[], None] = lambda: None

    def _helpers(self) -> dict[str, Any]:
        trainer = self._trainer
        helpers = {
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
        }
        return {name: one for name, one in helpers.items() if one is not None}

    def _capture(self, context: RunContext) -> dict[str, Any]:
        trainer = self._trainer
        draws = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
        if torch.cuda.is_available():
            draws["cuda"] = (
                torch.cuda.get_rng_state_all() if trainer.args.world_size > 1 else torch.cuda.get_rng_state()
            )
        progress = dataclasses.asdict(trainer.state)
        for one in trainer.callback_handler.callbacks:  # such as early stopping
            if isinstance(progress["stateful_callbacks"].get(name := type(one).__name__), dict):
                progress["stateful_callbacks"][name] = one.state()
        return {
            "model": trainer.accelerator.unwrap_model(trainer.model).state_dict(),
            **{name: one.state_dict() for name, one in self._helpers().items()},
            "progress": json.dumps(progress),
            "random": context.comm.all_gather(draws),
        }

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        stored, self.driver.state.loaded = self.driver.state.loaded or {}, None
        trainer = self._trainer
        self.driver.state.declare_rates([float(trainer.args.learning_rate)])
        self.driver.state.watch(trainer.accelerator.unwrap_model(trainer.model))
        if stored and (reason := _why_data_differs(trainer)):
            self.driver.state.doubts.append(reason)
        for name, one in self._helpers().items():
            if name in stored:
                one.load_state_dict(stored[name])
        self.driver.session.handle_signals()

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        if self._moved:  # just after a resume, the random state is not back yet
            self.driver.between_steps()

    def _between_steps(self, args: Any, state: Any, control: Any, *, evaluated: bool) -> None:
        control.should_save &= bool(args.load_best_model_at_end or args.push_to_hub)  # its own saves die of a full disk
        pending = control.should_training_stop or (control.should_evaluate and not evaluated)
        self.driver.between_steps(safe=not (pending or float(state.epoch or 0).is_integer()))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._moved = True
        self.when_loaded()  # so that a kill leaves no copy of the weights behind
        self.driver.advance(state.global_step, int(state.epoch))
        self._between_steps(args, state, control, evaluated=False)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._moved:
            self._between_steps(args, state, control, evaluated=True)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save &= bool(args.load_best_model_at_end or args.push_to_hub)

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self.driver.beat()

    on_prediction_step = on_substep_end

    def on_log(self, *_: Any, logs: Any = None, **__: Any) -> None:
        self.driver.log(logs or {})

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._moved:
            self.driver.session.save(SaveReason.END)


def _why_data_differs(trainer: Any) -> str:
    """Returns why a resume gets other batches, if it does. The `Trainer` skips them without their random draws."""
    if trainer.args.ignore_data_skip:
        return "with ignore_data_skip, the Trainer starts an epoch's data again"
    dataset = trainer.train_dataset
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        return "Onward cannot check that the Trainer finds its place again in a stream"
    generators = inspection.generators_in(dataset, trainer.data_collator)
    with rng.Preserved(generators):
        before = digests.of([rng.capture_host(), *map(rng.state_of, generators)])
        samples = [dataset[index] for index in range(min(4, len(dataset)))]
        again = [dataset[index] for index in range(len(samples))]
        repeats = digests.of(samples) == digests.of(again)
        with suppress(Exception):  # the Trainer may drop columns first
            trainer.data_collator(again)
        after = digests.of([rng.capture_host(), *map(rng.state_of, generators)])
    return "" if repeats and before == after else "loading draws random numbers, which the Trainer does not draw again"


def _lay_out(trainer: Any, stored: dict[str, Any], folder: Path) -> None:
    """Writes what the `Trainer` insists on reading from files, from the verified state."""
    trainer.accelerator.unwrap_model(trainer.model).load_state_dict(stored.pop("model"))
    try:
        (folder / "trainer_state.json").write_text(stored["progress"])
        for rank, draws in enumerate(stored["random"]):
            torch.save(draws, folder / ("rng_state.pth" if len(stored["random"]) == 1 else f"rng_state_{rank}.pth"))
        if hasattr(trainer.model, "save_pretrained"):
            trainer.model.save_pretrained(folder)
        else:
            safetensors.torch.save_model(trainer.model, str(folder / "model.safetensors"))
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        raise UsageError(f"Resuming needs room for the weights in {folder.parent} ({error}). Set TMPDIR.") from None


def _is_done(trainer: Any, stored: dict[str, Any]) -> bool:
    """Tells whether the run has reached `max_steps`, where the `Trainer` would take one step more."""
    return bool(0 < trainer.args.max_steps <= json.loads(stored["progress"])["global_step"])


def _as_it_ended(trainer: Any, stored: dict[str, Any]) -> Any:
    trainer.accelerator.unwrap_model(trainer.model).load_state_dict(stored["model"])
    trainer.state = TrainerState(**json.loads(stored["progress"]))
    return TrainOutput(trainer.state.global_step, 0.0, {})


@entry_point()
def train(
    trainer: Any,
    directory: Location | None = None,
    *,
    every: int | str = "auto",
    keep: int = 4,
    spare: Location | None = None,
    policy: Policy | None = None,
    **options: Any,
) -> Any:
    """Calls `trainer.train`, with checkpoints that survive kills and full disks, and resumes from them.

    Args:
        trainer: The Hugging Face `Trainer`.
        directory: The run's folder. By default it is the trainer's `output_dir`.
        every: The steps (500) or the time ("5min") between checkpoints, or "auto".
        keep: How many checkpoints to keep.
        spare: A folder on another disk, for when the first refuses a checkpoint.
        policy: The budgets, of which only `disk_wait`, `stop_wait` and `rank_wait` apply here.
        **options: The keyword arguments of `trainer.train`, whose result is returned.
    """
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or trainer.model_init is not None:
        raise UsageError("DeepSpeed, FSDP and model_init are not supported here. Use one device or DDP, and model=.")
    directory = directory or trainer.args.output_dir
    callback = OnwardCallback(
        trainer, Settings.parse(directory, every, keep, spare, policy, {"trainer": "transformers"})
    )
    trainer.add_callback(callback)
    with ExitStack() as stack:
        stack.push(lambda _, error, __: callback.driver.session.close(error))
        stack.callback(trainer.remove_callback, callback)
        if (stored := callback.driver.state.loaded) is not None:
            if _is_done(trainer, stored):
                return _as_it_ended(trainer, stored)
            folder = tempfile.TemporaryDirectory(prefix="onward-")
            options["resume_from_checkpoint"], callback.when_loaded = stack.enter_context(folder), folder.cleanup
            _lay_out(trainer, stored, Path(folder.name))
            del stored  # the callback lets go of it once it is loaded
        return trainer.train(**options)
