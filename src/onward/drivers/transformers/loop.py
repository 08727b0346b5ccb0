"""Driving a session from inside the `Trainer`'s own loop, which runs unchanged."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import transformers.trainer
from accelerate.utils import send_to_device
from accelerate.utils.memory import should_reduce_batch_size

from onward.data.cursor import LoadedBatch
from onward.data.observed.recorder import EpochRecorder
from onward.drivers.framework import sharded, watched
from onward.drivers.framework.driver import AttachedDriver, Rewind
from onward.drivers.framework.loggers import LoggerMarks
from onward.drivers.framework.options import has_checkpoint
from onward.drivers.transformers import outputs, progress, reports
from onward.guard.accumulation import FrameworkExecutor
from onward.guard.executor import BeforeBackward
from onward.rundir import journal
from onward.rundir.layout import Folder
from onward.session.settings import Settings
from onward.state.graph.graph import Graph
from onward.state.handlers.wrapped_optimizers import without_accelerate
from onward.state.tracked import Tracked
from onward.utils.patching import Patches, nothing

_CODE_AND_DATA = ("data_collator", "compute_metrics", "compute_loss_func", "train_dataset", "eval_dataset")
_FOUND = "the batch size that was found"


def _finds_batch_size(trainer: Any) -> bool:
    return bool(trainer.args.auto_find_batch_size and trainer.args.world_size == 1)


class _Executor(FrameworkExecutor):
    """Computes through `training_step`, and so through the script's own `compute_loss`."""

    def __init__(self, driver: AttachedDriver, trainer: Any, step: Callable[[Any, Any], Any], items: Any) -> None:
        super().__init__(driver.session.tracked, driver.session.ranks.parallel, last=trainer.accelerator.sync_gradients)
        self._trainer, self._step, self._items = trainer, step, items
        self.waits = trainer.args.logging_nan_inf_filter
        kind, names = type(trainer), ("training_step", "_prepare_inputs")
        if any(getattr(kind, name) is not getattr(transformers.Trainer, name) for name in names):
            self.may_count_calls = kind.__name__

    def train_on(self, batch: Any, share: float, before_backward: BeforeBackward) -> Any:
        accelerator = self._trainer.accelerator
        backward = accelerator.backward
        with Patches() as patches:
            patches.set(accelerator, "backward", lambda loss, **named: backward(before_backward(loss), **named))
            # A loss that is a sum over these items must come out as a mean, which the guard then weighs.
            return self._step(batch, self._items if share == 1 or self._items is None else self._items * share)

    def handles(self, error: Exception) -> bool:
        return _finds_batch_size(self._trainer) and bool(should_reduce_batch_size(error))

    def mark(self) -> Callable[[], None]:
        return nothing

    def zero_grad(self) -> None:
        super().zero_grad()
        self._trainer.model_wrapped.zero_grad()


class TrainerLoop:
    """One call of `Trainer.train`.

    The `Trainer` first sets everything up as if for step 0, and the session starts after `on_train_begin`. To go to a
    checkpoint, the loop is left and entered again, with a set-up that only computes the place.
    """

    def __init__(self, trainer: Any, settings: Settings) -> None:
        self._trainer, self._settings, self._patches = trainer, settings, Patches()
        self._progress = progress.TrainerProgress(trainer)
        self._marks = LoggerMarks(settings.directory / "loggers.json", writes=trainer.is_world_process_zero())
        self._epochs = self._epoch = 0
        """The number of epochs, and the present one."""
        self._setup, self._seeking = Patches(), Patches()
        """What holds until `on_train_begin`, and until the place is found, when the loop is entered again."""
        self._before_loading: Tracked | None = None
        self._loaded: Iterator[LoadedBatch | None] = iter(())
        self._entered_again = self._epoch_ended = self._draws_are_pending = False

    def run(self, loop: Callable[..., Any], batch_size: int | None = None, **named: Any) -> Any:
        """Stands in for `_inner_training_loop`."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        if _finds_batch_size(trainer) and batch_size is not None:
            self._note_batch_size(batch_size)
        with self._patches as patches:
            patches.wrap(trainer, "set_initial_training_values", self._note_sizes)
            patches.wrap(trainer, "_load_optimizer_and_scheduler", self._load_optimizer)
            patches.wrap(trainer, "get_eval_dataloader", self._progress.watch_evaluation)
            patches.callback(self._progress.workers.close)
            patches.wrap(handler, "on_train_begin", self._on_train_begin)
            while True:
                try:
                    with self._setup, self._seeking:
                        return loop(batch_size, **named)
                except Rewind:
                    self._entered_again = True
                named["resume_from_checkpoint"] = self._prepare_entry()

    def _note_batch_size(self, size: int) -> None:
        """Has the `Trainer` lower it at once, as far as an earlier attempt has found that it must."""
        starts = journal.events_backward(Folder(self._settings.directory))
        config = next((one.get("config") for one in starts if one.get("event") in ("started", "resumed")), None) or {}
        if config.get(_FOUND, size) < size and has_checkpoint(self._settings):
            raise torch.OutOfMemoryError("An earlier attempt has run CUDA out of memory. It had this batch size.")
        self._settings = replace(self._settings, config=(self._settings.config or {}) | {_FOUND: size})

    def _close(self, _: Any, error: BaseException | None, __: Any) -> None:
        if _finds_batch_size(self._trainer) and should_reduce_batch_size(error):
            self._driver.give_way("the batch does not fit into memory, and auto_find_batch_size tries a smaller one.")
        self._driver.close(error)

    def _note_sizes(self, compute: Callable[..., Any], *given: Any, **named: Any) -> Any:
        sizes = compute(*given, **named)
        self._epochs, self._progress.updates = sizes[:2]
        return sizes

    # Starting

    def _core(self) -> dict[str, Any]:
        trainer, optimizer = self._trainer, without_accelerate(self._trainer.optimizer)
        self._sharded = sharded.handler_for(trainer.model_wrapped, [optimizer])
        return {
            "model": self._sharded or trainer.model_wrapped,
            "optimizer": None if self._sharded else optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
        }

    def _load_optimizer(self, load: Callable[..., Any], checkpoint: Any) -> None:
        if checkpoint is not None:
            self._before_loading = Tracked(self._core())
        load(checkpoint)

    def _track(self) -> tuple[Tracked, EpochRecorder]:
        trainer, base, graph = self._trainer, watched.assigned_by(transformers.Trainer), Graph()
        callbacks, reader = trainer.callback_handler.callbacks, graph.reader
        reader.pass_over(trainer.args, trainer.state, trainer.control, trainer.accelerator, trainer.processing_class)
        reader.pass_over(trainer.callback_handler, *filter(reports.only_reports, callbacks))
        reader.pass_over(trainer.optimizer if trainer.optimizer is not without_accelerate(trainer.optimizer) else None)
        reader.restrict(trainer, lambda name: name not in base and not callable(getattr(type(trainer), name, None)))
        for one in progress.exportable(trainer).values():  # their own state is part of the progress
            reader.leave_out(one, one.state().get("attributes", {}))
        tracked, recorder = Tracked(self._core(), graph), EpochRecorder(graph)
        recorder.watch([self._loader])
        roots = {
            "trainer": trainer,
            **watched.named(callbacks),
            "dataset 0": recorder.datasets[0],
            "loader 0": self._loader,
        }
        roots |= {name: getattr(trainer, name) for name in _CODE_AND_DATA}
        graph.add_scope("framework", lambda: roots)
        if self._before_loading is not None:
            tracked.declare_as(self._before_loading)
        return tracked, recorder

    def _on_train_begin(self, tell: Callable[..., Any], args: Any, state: Any, control: Any, **named: Any) -> Any:
        trainer, patches = self._trainer, self._patches
        if self._entered_again:
            return self._on_entry()
        loggers = reports.Reports(trainer, self._marks)
        with loggers.reopening():
            trainer.control = tell(args, state, control, **named)
        self._loader, self._state = trainer.callback_handler.train_dataloader, trainer.state
        tracked, self._recorder = self._track()
        loggers.note_folders()
        self._progress.has_loaded = self._before_loading is not None
        settings = replace(self._settings, declared=(*self._settings.declared, *self._marks.folders))
        driver = self._driver = AttachedDriver(settings, tracked, self._progress, self._recorder, self._marks)
        patches.callback(self._recorder.close)
        patches.push(self._close)
        driver.session.records.journal.total_steps = trainer.state.max_steps
        loggers.follow(driver, patches)
        outputs.keep_processor(trainer, driver)
        if self._sharded:
            driver.leave_updates_to(self._sharded.library)
        outputs.protect_checkpoints(trainer, driver, patches)
        self._take_over_loop()
        if driver.session.pending is not None:
            raise Rewind
        self._begin_where_the_trainer_is()
        return trainer.control

    def _begin_where_the_trainer_is(self) -> None:
        step = self._trainer.state.global_step
        self._epoch = step // self._progress.updates - 1
        self._driver.begin_at(step, self._epoch + 1)

    def _take_over_loop(self) -> None:
        trainer, wrap = self._trainer, self._patches.wrap
        wrap(trainer.callback_handler, "on_epoch_begin", self._on_epoch_begin)
        if hasattr(trainer, "get_resumed_dataloader"):
            wrap(trainer, "get_resumed_dataloader", self._skip)
        else:
            for names in progress.namespaces():
                wrap(names, "skip_first_batches", self._skip) if "skip_first_batches" in vars(names) else None
        wrap(trainer, "_load_rng_state", self._load_draws)
        wrap(trainer, "get_batch_samples", self._get_batch_samples)
        wrap(trainer, "training_step", self._training_step)
        wrap(trainer.callback_handler, "on_step_end", self._on_step_end)
        wrap(trainer.callback_handler, "on_epoch_end", self._on_epoch_end)
        wrap(trainer.callback_handler, "on_log", self._on_log)
        wrap(trainer, "_maybe_log_save_evaluate", self._log_save_evaluate)

    # Entering the loop again

    def _prepare_entry(self) -> str:
        trainer, driver = self._trainer, self._driver
        pending = driver.session.pending
        assert pending is not None
        stored = driver.seek() or {}
        driver.approach()
        self._progress.load_progress(stored)
        self._finished, epoch = self._progress.stays_finished(stored), pending.position.epoch
        batches = driver.pending_batches + (0 if driver.is_between_epochs else stored["skipped"])
        updates = min(batches // trainer.args.gradient_accumulation_steps, self._progress.updates - 1)
        self._finished = self._finished or epoch >= self._epochs
        place = self._epochs * self._progress.updates if self._finished else epoch * self._progress.updates + updates
        folder, setup = progress.resuming_at(trainer, place, self._loader)
        self._setup.push(setup)
        for flag in ("ignore_data_skip", "eval_on_start"):
            self._seeking.set(trainer.args, flag, False)
        self._epoch = epoch - 1
        return folder

    def _on_entry(self) -> Any:
        trainer, driver = self._trainer, self._driver
        self._setup.close()
        trainer.state = self._state
        if self._finished or driver.is_between_epochs:
            driver.session.arrive()
        else:
            self._progress.load_progress(driver.seek() or {})
        if self._finished:
            self._progress.ended = True
            driver.finish(epoch_ended=False)
            trainer._total_loss_scalar += self._progress.restored_loss or 0.0
        return trainer.control

    # An epoch

    def _on_epoch_begin(self, tell: Callable[..., Any], *given: Any, **named: Any) -> Any:
        control, driver = tell(*given, **named), self._driver
        self._epoch, self._epoch_ended, driver.cursor = self._epoch + 1, False, None
        if driver.session.pending is None:
            self._progress.skipped = 0
        self._recorder.watch([self._loader])
        driver.open_epoch()
        return control

    def _skip(self, skip: Callable[..., Any], loader: Any, count: int) -> Any:
        """Skips only what a checkpoint of the `Trainer`'s own has had. The recorder's replay passes over the rest."""
        if self._driver.session.pending is None:
            self._progress.skipped, self._draws_are_pending = count, True
        if not self._progress.skipped:
            return loader
        loader = skip(loader, self._progress.skipped)
        self._recorder.watch([loader])
        self._driver.open_epoch()
        return loader

    def _load_draws(self, load: Callable[..., Any], checkpoint: Any) -> None:
        if not self._entered_again:
            load(checkpoint)
            self._draws_are_pending = False
            if self._driver.cursor is None:
                self._driver.open_epoch()

    def _has_had_all(self) -> bool:
        with suppress(TypeError):  # a stream has no length
            return self._progress.skipped + self._recorder.taken >= len(self._loader)
        return False

    def _get_batch_samples(self, get: Callable[..., Any], iterator: Any, *given: Any, **named: Any) -> Any:
        driver, loaded = self._driver, list[LoadedBatch | None]()
        if driver.cursor is None:
            move = functools.partial(send_to_device, device=self._trainer.args.device)
            driver.find_place(self._epoch, functools.partial(next, iterator), move)
            self._seeking.close()
        if not (driver.exhausted or self._has_had_all() or driver.in_step or self._draws_are_pending):
            driver.safe_point()
        if driver.exhausted or self._has_had_all():
            return [], None

        def batches() -> Iterator[Any]:
            with suppress(StopIteration):
                while not self._has_had_all():
                    loaded.append(one := driver.fetch())
                    yield one.batch if one is not None else driver.cursor and driver.cursor.latest

        found = get(batches(), *given, **named)
        self._fetched, self._loaded = loaded, iter(loaded)
        return found

    def _training_step(self, step: Callable[..., Any], model: Any, inputs: Any, *given: Any, **named: Any) -> Any:
        trainer, driver, loaded = self._trainer, self._driver, next(self._loaded, self._fetched[-1])
        if loaded is not None and loaded.batch is not inputs:  # a subclass has made other batches of them
            loaded = LoadedBatch(inputs, loaded.cursor, loaded.label)
        items = given[0] if given else named.get("num_items_in_batch")
        driver.begin_step(self._fetched)
        if self._sharded:
            loss = None if loaded is None else driver.unguarded(step(model, inputs, *given, **named))
        else:
            executor = _Executor(driver, trainer, functools.partial(step, model), items)
            result = driver.compute(executor, inputs, loaded)
            loss = executor.result if executor.passes == 1 else torch.tensor(result.loss, device=trainer.args.device)
            loss = loss if result.applied else None
        if loss is None:  # the Trainer's filter counts the mean so far instead
            return torch.tensor(math.nan if trainer.args.logging_nan_inf_filter else 0.0, device=trainer.args.device)
        if (restored := self._progress.restored_loss) is not None:
            self._progress.restored_loss, loss = None, torch.tensor(restored, device=loss.device) + loss
        return loss

    def _on_step_end(self, tell: Callable[..., Any], *given: Any, **named: Any) -> Any:
        self._driver.end_step()
        return tell(*given, **named)

    def _on_epoch_end(self, tell: Callable[..., Any], *given: Any, **named: Any) -> Any:
        self._epoch_ended = True
        return tell(*given, **named)

    def _on_log(self, tell: Callable[..., Any], args: Any, state: Any, control: Any, logs: Any, **named: Any) -> Any:
        self._driver.log(logs)
        return tell(args, state, control, logs, **named)

    def _log_save_evaluate(self, act: Callable[..., Any], loss_sum: torch.Tensor, *given: Any, **named: Any) -> None:
        own, driver = self._progress, self._driver
        if own.restored_loss is not None:
            loss_sum += own.restored_loss
        own.loss_sum, own.restored_loss = loss_sum, None
        control = self._trainer.control
        if control.should_log or control.should_evaluate or control.should_save:
            driver.settle()
        act(loss_sum, *given, **named)
        if self._epoch_ended and (self._trainer.control.should_training_stop or self._epoch + 1 >= self._epochs):
            own.ended = True
            driver.finish(epoch_ended=driver.exhausted or self._has_had_all())
