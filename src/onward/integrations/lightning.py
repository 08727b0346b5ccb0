"""Lightning, through a `Callback` and a `CheckpointIO`."""

from __future__ import annotations

import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

from onward.errors import UsageError, one_line
from onward.integrations.driver import Keeping, Place, Vault
from onward.policy import Policy
from onward.rundir import checkpoint_index
from onward.state.serialization import Encoder

try:  # it is published under two names, whose classes do not mix
    _older = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
    _pl: Any = import_module("pytorch_lightning" if _older else "lightning.pytorch")
except ImportError:
    raise UsageError("This adapter needs Lightning. Run: pip install lightning") from None


def _storable(value: Any) -> bool:
    with suppress(UsageError):
        Encoder().encode(value, ("hyper_parameters",))
        return True
    return False


class _CheckpointIO(_pl.plugins.CheckpointIO):  # type: ignore[misc]
    """The run's folder goes to the vault. Other paths go where they did, but a full disk there is only reported."""

    def __init__(self, keeper: OnwardCallback, usual: Any) -> None:
        self._keeper, self._usual = keeper, usual

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        keeper = self._keeper
        if str(path) == keeper.path:
            keeper.dumped = checkpoint
            return
        try:
            self._usual.save_checkpoint(checkpoint, path, storage_options)
        except (OSError, RuntimeError) as error:  # torch.save reports a short write as the second
            if keeper.vault is None:
                raise
            keeper.vault.journal.record(
                "warning", f"Lightning could not write {path} ({one_line(error)}). Training goes on."
            )

    def load_checkpoint(self, path: Any, *arguments: Any, **options: Any) -> Any:
        if str(path) != self._keeper.path or (vault := self._keeper.vault) is None or vault.recalled is None:
            return self._usual.load_checkpoint(path, *arguments, **options)
        state, vault.recalled = vault.recalled, None
        return {**state["trainer"], "state_dict": state["model"]}

    def remove_checkpoint(self, path: Any) -> None:
        self._usual.remove_checkpoint(path)

    def teardown(self) -> None:
        self._usual.teardown()


class OnwardCallback(_pl.Callback):  # type: ignore[misc]
    def __init__(self, keeping: Keeping) -> None:
        self._keeping, self.path, self._step = keeping, str(keeping.folder.path), -1
        self.vault: Any = None
        self.dumped: dict[str, Any] = {}

    def _capture(self, trainer: Any) -> dict[str, Any]:
        trainer.save_checkpoint(self.path, weights_only=False)
        rest, self.dumped = dict(self.dumped), {}
        for key in ("hyper_parameters", "datamodule_hyper_parameters"):  # any objects at all, and no resume needs them
            rest[key] = {name: value for name, value in dict(rest.get(key, {})).items() if _storable(value)}
        rest = {key: value for key, value in rest.items() if not key.endswith("_type")}
        return {"model": rest.pop("state_dict", {}), "trainer": rest}

    def setup(self, trainer: Any, *_: Any, **__: Any) -> None:
        self.vault = Vault(self._keeping)
        if self.vault.recalled is not None:
            self.vault.doubt("Lightning keeps no random state, and starts an epoch's data again")

    def on_fit_start(self, trainer: Any, *_: Any) -> None:
        rates = [float(group["lr"]) for optimizer in trainer.optimizers for group in optimizer.param_groups]
        self.vault.declare_rates(rates)

    def on_train_start(self, trainer: Any, *_: Any) -> None:
        self.vault.watch(trainer.lightning_module)
        self.vault.signals.install()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self.vault.beat(trainer.global_step, trainer.current_epoch)
        if trainer.global_step != self._step and not trainer.fit_loop._should_accumulate():
            self._step = trainer.global_step
            if self._step % max(1, trainer.log_every_n_steps) == 0:
                self.vault.log(trainer.callback_metrics)
            self.vault.offer(lambda: self._capture(trainer))

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self.vault.beat()

    def on_validation_end(self, trainer: Any, *_: Any) -> None:
        if not trainer.sanity_checking:
            self.vault.log(trainer.callback_metrics)

    def on_train_end(self, trainer: Any, *_: Any) -> None:
        self.vault.finish(lambda: self._capture(trainer))
        self.vault.signals.remove()  # before Lightning puts back the handlers that it found

    def on_exception(self, _: Any, __: Any, exception: BaseException | None) -> None:
        vault, self.vault = self.vault, None
        if vault is not None:
            vault.close(exception)

    def teardown(self, *_: Any, **__: Any) -> None:
        self.on_exception(None, None, None)


def fit(
    trainer: Any,
    *arguments: Any,
    directory: Place,
    every: int | str = "auto",
    keep: int = 4,
    spare: Place | None = None,
    policy: Policy | None = None,
    **options: Any,
) -> None:
    """`trainer.fit(*arguments, **options)`, saved in `directory` and resumed from there."""
    strategies, keeping = _pl.strategies, Keeping.of("Lightning", directory, every, keep, spare, policy)
    if isinstance(
        trainer.strategy, strategies.FSDPStrategy | strategies.DeepSpeedStrategy | strategies.ModelParallelStrategy
    ):
        raise UsageError(f"{type(trainer.strategy).__name__} writes its own shards. Use one device, or DDP.")
    keeper, usual = OnwardCallback(keeping), trainer.strategy.checkpoint_io
    if checkpoint_index.find(keeping.folder):
        options["ckpt_path"] = keeper.path
    trainer.strategy.checkpoint_io = _CheckpointIO(keeper, usual)
    trainer.callbacks.append(keeper)
    try:
        trainer.fit(*arguments, **options)
    finally:
        trainer.strategy.checkpoint_io = usual
        trainer.callbacks.remove(keeper)
