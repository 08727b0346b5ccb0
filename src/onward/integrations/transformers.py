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

from onward.data import inspection
from onward.errors import UsageError
from onward.integrations.driver import Keeping, Place, Vault
from onward.policy import Policy
from onward.state import rng
from onward.utils import digests

try:
    from transformers import TrainerCallback, TrainerState
    from transformers.trainer_utils import TrainOutput
except ImportError:
    raise UsageError("This adapter needs transformers. Run: pip install 'transformers[torch]'") from None


class OnwardCallback(TrainerCallback):  # type: ignore[misc]
    """It saves only where the `Trainer` resumes exactly: not before an evaluation, which draws random numbers."""

    def __init__(self, trainer: Any, vault: Vault) -> None:
        self._trainer, self._vault, self._moved = trainer, vault, vault.recalled is None
        self.when_loaded: Callable[[], None] = lambda: None

    def _helpers(self) -> dict[str, Any]:
        trainer = self._trainer
        helpers = {
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
        }
        return {name: one for name, one in helpers.items() if one is not None}

    def _capture(self) -> dict[str, Any]:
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
            "random": self._vault.comm.all_gather(draws),
        }

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        stored, self._vault.recalled = self._vault.recalled or {}, None
        trainer = self._trainer
        self._vault.declare_rates([float(trainer.args.learning_rate)])
        self._vault.watch(trainer.accelerator.unwrap_model(trainer.model))
        if stored and (reason := _why_data_differs(trainer)):
            self._vault.doubt(reason)
        for name, one in self._helpers().items():
            if name in stored:
                one.load_state_dict(stored[name])
        self._vault.signals.install()

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        if self._moved:  # just after a resume, the random state is not back yet
            self._vault.offer(self._capture)

    def _between_steps(self, args: Any, state: Any, control: Any, *, evaluated: bool) -> None:
        control.should_save &= bool(args.load_best_model_at_end or args.push_to_hub)  # its own saves die of a full disk
        pending = control.should_training_stop or (control.should_evaluate and not evaluated)
        self._vault.offer(None if pending or float(state.epoch or 0).is_integer() else self._capture)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._moved = True
        self.when_loaded()  # so that a kill leaves no copy of the weights behind
        self._vault.beat(state.global_step, int(state.epoch))
        self._between_steps(args, state, control, evaluated=False)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._moved:
            self._between_steps(args, state, control, evaluated=True)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save &= bool(args.load_best_model_at_end or args.push_to_hub)

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self._vault.beat()

    on_prediction_step = on_substep_end

    def on_log(self, *_: Any, logs: Any = None, **__: Any) -> None:
        self._vault.log(logs or {})

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._moved:
            self._vault.finish(self._capture)


def _why_data_differs(trainer: Any) -> str:
    """The `Trainer` skips batches without loading them, and so without the draws that loading them made."""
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
    """What the `Trainer` insists on reading from files, made anew from the verified state."""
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
    """The `Trainer` would take one more step."""
    return bool(0 < trainer.args.max_steps <= json.loads(stored["progress"])["global_step"])


def _as_it_ended(trainer: Any, vault: Vault) -> Any:
    assert vault.recalled is not None
    trainer.accelerator.unwrap_model(trainer.model).load_state_dict(vault.recalled["model"])
    trainer.state = TrainerState(**json.loads(vault.recalled["progress"]))
    vault.close(None)
    return TrainOutput(trainer.state.global_step, 0.0, {})


def train(
    trainer: Any,
    directory: Place | None = None,
    *,
    every: int | str = "auto",
    keep: int = 4,
    spare: Place | None = None,
    policy: Policy | None = None,
    **options: Any,
) -> Any:
    """`trainer.train(**options)`, saved in `directory` (by default its `output_dir`) and resumed from there."""
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or trainer.model_init is not None:
        raise UsageError("DeepSpeed, FSDP and model_init are not supported here. Use one device or DDP, and model=.")
    vault = Vault(Keeping.of("transformers", directory or trainer.args.output_dir, every, keep, spare, policy))
    trainer.add_callback(keeper := OnwardCallback(trainer, vault))
    try:
        with ExitStack() as stack:
            if vault.recalled is not None:
                if _is_done(trainer, vault.recalled):
                    return _as_it_ended(trainer, vault)
                options["resume_from_checkpoint"] = stack.enter_context(tempfile.TemporaryDirectory(prefix="onward-"))
                _lay_out(trainer, vault.recalled, Path(options["resume_from_checkpoint"]))
                keeper.when_loaded = stack.close
            result = trainer.train(**options)
    except BaseException as error:
        vault.close(error)
        raise
    finally:
        trainer.remove_callback(keeper)
    vault.close(None)
    return result
