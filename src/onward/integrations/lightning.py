"""Lightning, through a `Callback` and a `CheckpointIO`."""

from __future__ import annotations

import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

from onward.checkpoint.save_policy import SaveReason
from onward.context.settings import Location, Settings
from onward.errors import UsageError, entry_point, one_line
from onward.integrations.driver import FrameworkDriver
from onward.policy import Policy
from onward.rundir import checkpoint_index
from onward.rundir.layout import Folder
from onward.state.serialization import Encoder

try:  # it is published under two names, whose classes do not mix
    _older = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
    _pl: Any = import_module("pytorch_lightning" if _older else "lightning.pytorch")
except ImportError:
    with entry_point():
        raise UsageError("This adapter needs Lightning. Run: pip install lightning") from None


def _storable(value: Any) -> bool:
    with suppress(UsageError):
        Encoder().encode(value, ("hyper_parameters",))
        return True
    return False


class _CheckpointIO(_pl.plugins.CheckpointIO):  # type: ignore[misc]
    """Hands the run's own checkpoints to the callback. Others go where they did, and may meet a full disk."""

    def __init__(self, callback: OnwardCallback, usual: Any) -> None:
        self._callback, self._usual = callback, usual

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        callback = self._callback
        if str(path) == callback.path:
            callback.dumped = checkpoint
            return
        try:
            self._usual.save_checkpoint(checkpoint, path, storage_options)
        except (OSError, RuntimeError) as error:  # torch.save reports a short write as the second
            if callback.driver is None:
                raise
            callback.driver.context.journal.record(
                "warning", f"Lightning could not write {path} ({one_line(error)}). Training goes on."
            )

    def load_checkpoint(self, path: Any, *arguments: Any, **options: Any) -> Any:
        if str(path) != self._callback.path or (driver := self._callback.driver) is None or driver.state.loaded is None:
            return self._usual.load_checkpoint(path, *arguments, **options)
        state, driver.state.loaded = driver.state.loaded, None
        return {**state["trainer"], "state_dict": state["model"]}

    def remove_checkpoint(self, path: Any) -> None:
        self._usual.remove_checkpoint(path)

    def teardown(self) -> None:
        self._usual.teardown()


class OnwardCallback(_pl.Callback):  # type: ignore[misc]
    """Drives a session from Lightning's hooks."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self.path, self._step = settings, str(settings.directory), -1
        self.driver: Any = None
        self.dumped: dict[str, Any] = {}

    def _capture(self, trainer: Any) -> dict[str, Any]:
        trainer.save_checkpoint(self.path, weights_only=False)
        rest, self.dumped = dict(self.dumped), {}
        for key in ("hyper_parameters", "datamodule_hyper_parameters"):  # any objects at all, and no resume needs them
            rest[key] = {name: value for name, value in dict(rest.get(key, {})).items() if _storable(value)}
        rest = {key: value for key, value in rest.items() if not key.endswith("_type")}
        return {"model": rest.pop("state_dict", {}), "trainer": rest}

    def setup(self, trainer: Any, *_: Any, **__: Any) -> None:
        self.driver = FrameworkDriver(self._settings, lambda _: self._capture(trainer))
        if self.driver.session.resumed:
            self.driver.state.doubts.append("Lightning keeps no random state, and starts an epoch's data again")

    def on_fit_start(self, trainer: Any, *_: Any) -> None:
        rates = [float(group["lr"]) for optimizer in trainer.optimizers for group in optimizer.param_groups]
        self.driver.state.declare_rates(rates)

    def on_train_start(self, trainer: Any, *_: Any) -> None:
        self.driver.state.watch(trainer.lightning_module)
        self.driver.session.handle_signals()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self.driver.advance(trainer.global_step, trainer.current_epoch)
        if trainer.global_step != self._step and not trainer.fit_loop._should_accumulate():
            self._step = trainer.global_step
            if self._step % max(1, trainer.log_every_n_steps) == 0:
                self.driver.log(trainer.callback_metrics)
            self.driver.between_steps()

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self.driver.beat()

    def on_validation_end(self, trainer: Any, *_: Any) -> None:
        if not trainer.sanity_checking:
            self.driver.log(trainer.callback_metrics)

    def on_train_end(self, trainer: Any, *_: Any) -> None:
        self.driver.session.save(SaveReason.END)
        self.driver.context.signals.remove()  # before Lightning puts back the handlers that it found

    def on_exception(self, _: Any, __: Any, exception: BaseException | None) -> None:
        driver, self.driver = self.driver, None
        if driver is not None:
            driver.session.close(exception)

    def teardown(self, *_: Any, **__: Any) -> None:
        self.on_exception(None, None, None)


@entry_point()
def fit(
    trainer: Any,
    *arguments: Any,
    directory: Location,
    every: int | str = "auto",
    keep: int = 4,
    spare: Location | None = None,
    policy: Policy | None = None,
    **options: Any,
) -> None:
    """Calls `trainer.fit`, with checkpoints that survive kills and full disks, and resumes from them.

    Args:
        trainer: Lightning's `Trainer`.
        *arguments: The arguments of `trainer.fit`, such as the module and its loader.
        directory: The run's folder.
        every: The steps (500) or the time ("5min") between checkpoints, or "auto".
        keep: How many checkpoints to keep.
        spare: A folder on another disk, for when the first refuses a checkpoint.
        policy: The budgets, of which only `disk_wait`, `stop_wait` and `rank_wait` apply here.
        **options: The keyword arguments of `trainer.fit`.
    """
    strategies, settings = (
        _pl.strategies,
        Settings.parse(directory, every, keep, spare, policy, {"trainer": "Lightning"}),
    )
    if isinstance(
        trainer.strategy, strategies.FSDPStrategy | strategies.DeepSpeedStrategy | strategies.ModelParallelStrategy
    ):
        raise UsageError(f"{type(trainer.strategy).__name__} writes its own shards. Use one device, or DDP.")
    callback, usual = OnwardCallback(settings), trainer.strategy.checkpoint_io
    if checkpoint_index.find(Folder(settings.directory)):
        options["ckpt_path"] = callback.path
    trainer.strategy.checkpoint_io = _CheckpointIO(callback, usual)
    trainer.callbacks.append(callback)
    try:
        trainer.fit(*arguments, **options)
    finally:
        trainer.strategy.checkpoint_io = usual
        trainer.callbacks.remove(callback)
