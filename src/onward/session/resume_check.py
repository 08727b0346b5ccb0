"""Comparing the script that resumes a run with the one that wrote its checkpoint."""

from __future__ import annotations

import os
import platform
import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import torch

from onward.checkpoint.loading import LoadedCheckpoint
from onward.data import inspection
from onward.distributed.comm import Communicator
from onward.errors import Halt
from onward.guard.verification import Verification
from onward.outputs import watch
from onward.rundir import identity, ledger
from onward.rundir.records import Records
from onward.session import origin as origins
from onward.session.origin import Origin
from onward.session.settings import Settings
from onward.state import devices, edits
from onward.state.serialization import revive
from onward.state.tracked import Tracked
from onward.utils import units
from onward.utils.schema import Schema, stored_as


@dataclass(frozen=True)
class Script(Schema):
    """The keys under "run" in a checkpoint that tell whether the same script resumes it."""

    data_seed: int = stored_as("seed")
    datasets: dict[int, dict[str, Any]] = stored_as("datasets")
    machine: dict[str, Any] = stored_as("machine")
    script_seed: int | None = stored_as("script_seed", None)
    came_trained: bool = stored_as("came_trained", True)
    """Whether an optimizer or a schedule may have made steps before the run began."""


class ResumeCheck:
    """Halts for another model or dataset, announces edits, and says when the run is no longer exact.

    Args:
        origin: What the script has begun with this time.
        compiled: Whether the script uses torch.compile.
        restarted: Whether an attempt of the same command came before.
    """

    def __init__(
        self, settings: Settings, tracked: Tracked, comm: Communicator, records: Records, verification: Verification,
        origin: Origin, *, compiled: bool, restarted: bool,
    ) -> None:  # fmt: skip
        self.origin, self._restarted, self._verification = origin, restarted, verification
        self._settings, self._tracked, self._comm, self._records = settings, tracked, comm, records
        self._journal, self._accept, self._path = records.journal, settings.accept, records.folder.path
        self.machine = _machine(tracked, comm, compiled=compiled)
        self.script_seed = torch.initial_seed()
        self.datasets: dict[int, dict[str, Any]] = {}
        """The fingerprint of each pass's dataset, and whether it varies from epoch to epoch."""
        self._unconfirmed: set[int] = set()
        self._unchecked: LoadedCheckpoint | None = None
        """A checkpoint that can fit only once the script has changed its model as it did before."""
        self._step, self._finished = 0, False
        """The step of the last restore, and whether a loop had ended there and nothing has been trained since."""
        self._doubts: list[str] = []
        self._differences: list[str] = []

    def check_model(self, stored: LoadedCheckpoint) -> bool:
        """Halts if the tracked objects do not fit the checkpoint. Returns whether the user has accepted that."""
        if stored.state.get("structure") or self._tracked.structure.changed():
            self._unchecked = stored
            return False
        return self._accept_model(stored, self._model_differences(stored))

    def check_restructured_model(self, layers_unlike: Callable[[Any], list[str]]) -> bool:
        """Does what `check_model` has put off, now that the script has had its chance to change its layers again.

        `layers_unlike` takes the stored structure, and names the layers that are not like it.
        """
        if (stored := self._unchecked) is None:
            return False
        self._unchecked, unlike = None, layers_unlike(stored.state.get("structure", {}))
        differences = self._model_differences(stored)
        if differences and unlike and "model" not in self._accept:
            raise Halt(
                f"The script changed {units.some(unlike, 3)} while it trained, before {stored.checkpoint} of "
                f"{self._path}, and has not made that change again: {units.some(differences, 3)}. Nothing was "
                "changed. Make the same change to the model before entering the Run, and run again."
            )
        if unlike and not differences:
            reason = f"the loop had changed the layers or hooks of {units.some(unlike, 3)}, and has not done so again"
            self._journal.inexact(reason, stored.checkpoint.step)
        return self._accept_model(stored, differences)

    def _model_differences(self, stored: LoadedCheckpoint) -> list[str]:
        return max(self._comm.all_gather(self._tracked.differences(stored.state)))

    def _accept_model(self, stored: LoadedCheckpoint, differences: list[str]) -> bool:
        if differences and "model" not in self._accept:
            raise Halt(
                f"What is tracked does not fit {stored.checkpoint} of {self._path}: {units.some(differences)}. "
                "Nothing was changed. Undo the edit, choose another folder, or run once with ONWARD_ACCEPT=model to "
                "load what fits and start the rest afresh."
            )
        if differences:
            self._tracked.excuse_present_flaws()
            self._journal.record("changed", f"Going on with a changed model: {units.some(differences)}.", what="model")
        return bool(differences)

    def compare_script(self, stored: LoadedCheckpoint, loop: Script, found: list[edits.Edit]) -> None:
        """Announces the edits that loading has `found`, and any change of the config, the seeds or the machine."""
        step, settings, record = stored.checkpoint.step, self._settings, self._journal.record
        self._step, self._finished = step, stored.manifest.reason == "end"
        self.datasets, self._unconfirmed = dict(loop.datasets), set(loop.datasets)
        self._compare_origin(stored)
        self._announce(found)
        if changes := edits.config_changes(stored.state["config"] or {}, settings.config or {}):
            ours, theirs = (_deciding(one or {}) for one in (settings.config, stored.state["config"]))
            self._differences += edits.config_changes(theirs, ours)
            record("changed", f"The config has changed: {units.some(changes, 20)}.", what="config", step=step)
        if settings.seed not in (None, loop.data_seed):
            change = f"data seed is now {settings.seed} (it was {loop.data_seed})"
            record("changed", f"The {change}, from the next epoch on.", what="seed", step=step)
            self._differences.append(f"the {change}")
            self._verification.stop_comparing()
        now, first = self.script_seed, self.script_seed if loop.script_seed is None else loop.script_seed
        # A seed that nobody chose has 64 random bits.
        if first != now and max(first, now) < 2**32 and stored.manifest.world == self._comm.world:
            self._differences.append(f"the script's seed is now {now} (it was {first})")
            if not self._finished:
                message = f"The script's seed is now {now}, but the run goes on from seed {first}."
                record("warning", f"{message} For a new run, choose another folder.", step=step)
        self.script_seed = first
        if loop.machine.get("the number of ranks", self._comm.world) != self._comm.world:
            self._records.quarantine.hold_from(step)
        for name in sorted(loop.machine.keys() & self.machine.keys()):
            if loop.machine[name] != self.machine[name]:
                self.note_inexact(f"{name} was {loop.machine[name]} and is now {self.machine[name]}")

    def _compare_origin(self, stored: LoadedCheckpoint) -> None:
        """Is called when the tracked objects hold the checkpoint's weights."""
        if "origin" not in stored.state:
            self.origin = replace(self.origin, weights={})
            return
        first, now, comm = Origin.from_dict(revive(stored.state["origin"])), self.origin, self._comm
        self.origin = replace(first, settings=now.settings, data=now.data)
        shared = first.settings.keys() & now.settings.keys() - (self._settings.config or {}).keys()
        self._differences += edits.config_changes(
            *({key: one.settings[key] for key in sorted(shared)} for one in (first, now))
        )
        if stored.manifest.world != comm.world:
            return
        if first.data != now.data and "data" not in self._accept:
            self._differences.append("the training data is other data")
        self._compare_constants(first, now)
        halt, doubt = comm.broadcast(self._compare_weights(first, now) if comm.is_main else ("", ""))
        if halt and "model" not in self._accept:
            raise Halt(
                f"{self._path} was trained from other weights than the script now begins with: {halt}. Nothing was "
                "changed. Undo that edit, or train anew with `onward run --fresh` or in another folder. To go on from "
                "the stored weights all the same, run with ONWARD_ACCEPT=model."
            )
        if halt or doubt:
            message = (
                f"The script begins with other weights than the run did: {halt or doubt}. It goes on with the run's."
            )
            self._journal.record("warning", message, step=self._step)

    def _compare_constants(self, first: Origin, now: Origin) -> None:
        """Names what the script now sets up otherwise, and loading has overwritten.

        It cannot take effect, since a value that was drawn without a seed is tracked so that it stays.
        """
        held, seeded = origins.constants_of(self._tracked), first.draws == now.draws
        changes = [
            f"{name} has other values" if isinstance(one, list) else str(edits.Edit(name, then, one))
            for name, one in now.constants.items()
            if one != (then := first.constants.get(name, one)) == held.get(name, one)
            if seeded or not isinstance(one, list)
        ]
        if changes and not self._restarted and not self._own_checkpoints(now):
            self._differences += changes if seeded else []
            message = (
                f"The script now begins otherwise, but the run goes on with what it has stored: {units.some(changes)}. "
                "To change that from here on, assign it inside the loop."
            )
            self._journal.record("warning", message, step=self._step)

    def _own_checkpoints(self, now: Origin) -> Collection[str]:
        """Returns the files of this run that the script has loaded."""
        own, read = ledger.read(self._records.folder.ledger), watch.current().reads
        return read.own_checkpoints(own) or own.keys() & {*read.models, *map(os.path.realpath, now.bases)}

    def _compare_weights(self, first: Origin, now: Origin) -> tuple[str, str]:
        """Returns what shows another base for certain, and else what may also come of a script with no seed."""
        if not (unlike := [name for name, one in first.weights.items() if now.weights.get(name, one) != one]):
            return "", ""
        trained = origins.sample(parameters := self._tracked.parameters())
        loaded_own = self._own_checkpoints(now)
        sizes = {name: one.numel() for name, one in parameters.items() if name in trained}
        fixed = {
            name: size
            for name, size in sizes.items()
            if not parameters[name].requires_grad and trained[name] == first.weights.get(name)
        }
        is_other = first.mostly_unlike(now.weights, sizes) and now.mostly_unlike(trained, sizes) and not loaded_own
        other_base, seeded = first.mostly_unlike(now.weights, fixed), first.draws == now.draws and not self._restarted
        if first.bases != now.bases and (is_other or other_base):
            return (
                f"it loads {units.some(now.bases) or 'none'}, and the run loaded {units.some(first.bases) or 'none'}",
                "",
            )
        frozen = f"frozen weights have other values, such as {next((name for name in unlike if name in fixed), '')}"
        if other_base and seeded:
            return frozen, ""
        if is_other and seeded and "model" not in self._accept:
            self._differences.append(f"the starting weights are others, as in {unlike[0]}")
            return "", "" if self._finished else f"{unlike[0]} has other values, among others"
        if seeded and not loaded_own and fixed.keys() & unlike and "model" not in self._accept:
            self._differences.append(frozen)
            return "", frozen
        return "", frozen if other_base and not self._restarted else ""

    def note_lower_goal(self, goal: int, reached: int, unit: str) -> None:
        if self._finished and goal < reached:
            self._differences.append(
                f"it is to train for {units.count(goal, unit[:-1])}, and the run has had {reached:,}"
            )

    def note_restored(self, step: int, found: list[edits.Edit], lost: list[str], other_data: list[str]) -> None:
        """Announces the edits that the full restore has `found`, and what is not as it was."""
        self._step = step
        self._announce(found)
        if lost:
            self.note_inexact(f"{units.some(lost, 3)} could not be put back as it was")
        if unlike := [f"{place} holds other values" for place in other_data if "data" not in self._accept]:
            self._differences += unlike
            self.note_inexact(f"the data has changed: {units.some(unlike, 3)}")

    def _announce(self, found: list[edits.Edit]) -> None:
        if found:
            changes = units.some(list(map(str, found)))
            when = "if the run trains on" if self._finished else f"from step {self._step:,}"
            self._differences += [str(edit) for edit in found if str(edit) not in self._differences]
            self._verification.stop_comparing()
            message = f"The script was edited, and that takes effect {when}: {changes}."
            self._journal.once(changes, "changed", message, what="settings", step=self._step)

    def note_inexact(self, reason: str, *, own: bool = False) -> None:
        """Says that the resume is not exact, as soon as the run trains on."""
        if self._finished:  # a finished run that is only loaded stays exact
            self._doubts.append(reason)
        else:
            self._journal.inexact(reason, self._step, own=own)

    def before_step(self) -> None:
        """Says what was held back, if a run that had finished is about to train on."""
        if self._finished:
            self._finished = False
            self._verification.note_extension()
            for reason in self._doubts:
                self.note_inexact(reason)

    @property
    def is_another_training(self) -> bool:
        """Whether a finished run was only loaded, by a script that would have trained other weights."""
        # What differs after a restart, such as a run's id in the config, differs in every start of the same command.
        return bool(self._finished and self._differences and "settings" not in self._accept and not self._restarted)

    def halt_if_another_training(self) -> None:
        if self.is_another_training:
            folder = shlex.quote(str(self._path))
            raise Halt(
                f"{self._path} holds a run that has finished, at step {self._step:,}. Its weights are not what this "
                f"script would train, since {units.some(self._differences)}. Nothing was changed. To train anew, use "
                f"`onward run --fresh` or another folder. To go another way from an earlier step, use `onward fork "
                f"{folder} NEW --step N`. To load the finished weights all the same, run with ONWARD_ACCEPT=settings."
            )

    def forget_datasets(self) -> None:
        """Forgets the datasets of the last loop, since the next may have others."""
        self.datasets, self._unconfirmed = {}, set()

    def check_dataset(self, part: int, now: dict[str, Any], step: int, *, seeking: bool) -> tuple[bool, bool]:
        """Halts if a pass's dataset has changed while the run was down. It may change from one epoch to the next.

        Returns whether the user has accepted such a change, and whether a checkpoint should record what is new.
        """
        known = self.datasets.get(part)
        # Format 1 stored fewer facts.
        changed = known is not None and known["facts"] != {key: now.get(key) for key in known["facts"]}
        varied = bool(known and known["varies"])
        suspect = changed and part in self._unconfirmed and (seeking or not varied)
        self._unconfirmed.discard(part)
        if problem := max(
            self._comm.all_gather(inspection.describe_change(known["facts"], now) if known and suspect else "")
        ):
            if "data" not in self._accept:
                raise Halt(
                    f"The dataset is not the one that {self._path} was trained on: {problem}. Nothing was changed. Put "
                    "the old one back, choose another folder, or run once with ONWARD_ACCEPT=data to go on with "
                    "this one."
                )
            then = "This epoch's order is new, and the quarantine starts afresh."
            message = f"Going on with a changed dataset: {problem}. {then}"
            self._journal.record("changed", message, what="data", step=step)
            self._verification.stop_comparing()
            self._records.quarantine.release(list(self._records.quarantine.entries))
        self.datasets[part] = {"facts": now, "varies": varied or (changed and not problem)}
        return bool(problem), bool(problem) or (changed and not varied)


def _deciding(config: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out where the results go, and the times in names."""
    kept = {key: value for key, value in config.items() if key not in ("output_dir", "default_root_dir")}
    return {key: identity.timeless(str(one)) if isinstance(one, str | PurePath) else one for key, one in kept.items()}


def _machine(tracked: Tracked, comm: Communicator, *, compiled: bool) -> dict[str, Any]:
    """Returns what the last bits of a result depend on."""
    used = {parameter.device for parameter in tracked.parameters().values()}
    kinds = {devices.model_name(one) if one in devices.holding_the_model() else one.type for one in used}
    facts = {
        "the torch version": str(torch.__version__),
        "the device": ", ".join(sorted(kinds)),
        "the number of ranks": comm.world,
        "torch.compile": "on" if compiled else "off",
        "the precision of float32 products": torch.backends.cuda.matmul.fp32_precision if "cpu" not in kinds else None,
        "use_deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
    }
    if kinds <= {"cpu"}:
        facts["the thread count"] = torch.get_num_threads()
        facts["the processor"] = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return facts
