"""The `Trainer`'s own `checkpoint-N` folders and `save_model`, on a disk that may be full."""

from __future__ import annotations

import functools
import os
import shutil
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import transformers.trainer

from onward.distributed.comm import Communicator
from onward.drivers.framework import outputs
from onward.drivers.framework.driver import AttachedDriver
from onward.drivers.framework.joint_writes import write_together
from onward.errors import one_line
from onward.rundir.layout import Folder
from onward.rundir.listing import PROCESSOR
from onward.rundir.set_aside import Batch, shown
from onward.session.settings import Settings
from onward.utils.log import say
from onward.utils.patching import Patches

_WRITERS = ("_save", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state", "create_model_card")
_JOINT_WRITERS = ("save_model", "_save_optimizer_and_scheduler")


def protect_checkpoints(trainer: Any, driver: AttachedDriver, patches: Patches) -> None:
    """Passes over a checkpoint that does not fit, and waits for room for one that `load_best_model_at_end` needs."""
    whole, session = True, driver.session
    joint = _JOINT_WRITERS if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled else ()

    def save_checkpoint(save: Callable[..., Any], *given: Any, **named: Any) -> None:
        nonlocal whole
        state, whole = trainer.state, True
        folder, best = Path(trainer.args.output_dir) / f"checkpoint-{state.global_step}", state.best_model_checkpoint
        needed = trainer.args.load_best_model_at_end and getattr(state, "best_global_step", None) == state.global_step

        def write(writer: Callable[..., Any], *given: Any, **named: Any) -> None:
            nonlocal whole
            call = functools.partial(writer, *given, **named)
            if together := session.ranks.comm if getattr(writer, "__name__", "") in joint else None:
                call = functools.partial(write_together, call, together, trainer.model_wrapped)
                whole = not together.any(not whole)
            if needed:
                patience = session.settings.policy.disk_wait
                outputs.insist(call, f"the best model, {folder}", patience, session, together)
            elif whole:
                whole = outputs.attempt(call, str(folder), driver) and whole

        def if_whole(action: Callable[..., Any], *given: Any, **named: Any) -> None:
            if whole:
                action(*given, **named)

        # Each writer fails by itself, since the ranks meet between them.
        with Patches() as inner:
            for owner, name in [*((trainer, name) for name in {*_WRITERS, *joint}), (state, "save_to_json")]:
                if hasattr(owner, name):
                    inner.wrap(owner, name, write)
            for owner in (trainer, transformers.trainer):
                for name in ("_rotate_checkpoints", "rotate_checkpoints", "_push_from_checkpoint"):
                    if hasattr(owner, name):
                        inner.wrap(owner, name, if_whole)
            save(*given, **named)
        whole = not driver.session.ranks.comm.any(not whole)
        if not whole:
            state.best_model_checkpoint = best
            if trainer.args.should_save:
                shutil.rmtree(folder, ignore_errors=True)

    def on_save(tell: Callable[..., Any], args: Any, state: Any, control: Any, **named: Any) -> Any:
        control.should_save = False
        return tell(args, state, control, **named) if whole else control

    patches.wrap(trainer, "_save_checkpoint", save_checkpoint)
    patches.wrap(trainer.callback_handler, "on_save", on_save)


def keep_processor(trainer: Any, driver: AttachedDriver) -> None:
    """Saves the tokenizer or processor as `save_model` would, where checkpoints keep it for `onward export`."""
    processor: Any = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
    folder = driver.session.records.folder.path / PROCESSOR
    if driver.session.ranks.comm.is_main and hasattr(processor, "save_pretrained") and not folder.exists():
        try:
            processor.save_pretrained(folder)
        except Exception as error:
            message = f"An export will lack the {type(processor).__name__}, which cannot be saved: {one_line(error)}"
            driver.session.records.journal.record("warning", message)


def set_old_checkpoints_aside(trainer: Any, settings: Settings) -> None:
    """Under --fresh, keeps those of a run that Onward has no record of from the script's resume and rotation."""
    batch = Batch(Folder(settings.directory), "before-fresh")
    for folder in sorted(Path(trainer.args.output_dir).glob("checkpoint-*")) if trainer.args.should_save else ():
        if folder.name.removeprefix("checkpoint-").isdecimal():
            batch.move(os.path.realpath(folder))
    if batch.origins:
        say(f"Starting afresh, so {batch.summary()} is set aside in {shown(batch.path)}.")


def protect_result(trainer: Any, patience: float) -> None:
    """Makes the script's `save_model` wait for room. It lasts as long as the trainer."""
    if "_save" not in vars(trainer):
        vars(trainer)["_save"] = functools.partial(_save_result, trainer, patience)
    engine = trainer.model_wrapped  # under ZeRO 3 that does not gather, `save_model` writes the engine's checkpoint
    if trainer.is_deepspeed_enabled and "save_checkpoint" not in vars(engine):
        vars(engine)["save_checkpoint"] = functools.partial(_save_shards, engine, patience)


def _save_result(trainer: Any, patience: float, output_dir: str | None = None, *given: Any, **named: Any) -> None:
    save = functools.partial(type(trainer)._save, trainer, output_dir, *given, **named)
    outputs.insist(save, f"the model in {output_dir or trainer.args.output_dir}", patience)


def _save_shards(engine: Any, patience: float, *given: Any, **named: Any) -> bool:
    """DeepSpeed needs all ranks to call it, so they can vote."""
    with closing(Communicator()) as comm, Patches() as patches:
        patches.set(engine, "save_checkpoint", type(engine).save_checkpoint.__get__(engine))
        write = functools.partial(write_together, lambda: engine.save_checkpoint(*given, **named), comm, engine)
        outputs.insist(write, "the model's shards", patience, together=comm)
    return True


def unprotect_result(trainer: Any) -> None:
    if getattr(getattr(trainer.model_wrapped, "save_checkpoint", None), "func", None) is _save_shards:
        del vars(trainer.model_wrapped)["save_checkpoint"]
    if getattr(vars(trainer).get("_save"), "func", None) is _save_result:
        del trainer._save
