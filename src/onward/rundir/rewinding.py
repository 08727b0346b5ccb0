"""Taking a run back to an earlier step, in its own folder or in a fork."""

from __future__ import annotations

import os
import shutil
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from onward.errors import Explained, UsageError
from onward.rundir import checkpoint_index, journal, ledger, listing, metrics, naming, set_aside, step_log
from onward.rundir.checkpoint_index import Checkpoint, Damaged, Manifest
from onward.rundir.decision_log import DecisionLog
from onward.rundir.journal import Journal
from onward.rundir.layout import Folder, link_or_copy
from onward.rundir.rollback_log import RollbackLog
from onward.utils import jsonl, units
from onward.utils.files import sync_file, sync_folder
from onward.utils.jsonl import AppendLog

Span = tuple[int, int]


@dataclass(frozen=True)
class Plan:
    """How a run gets back to `step`: by a replay from `checkpoint`."""

    step: int
    checkpoint: Checkpoint
    manifest: Manifest
    reached: int
    later: list[Checkpoint]
    caveats: list[str]

    @classmethod
    def make(cls, folder: Folder, step: int | None, reached: int) -> Plan:
        """Chooses the newest whole checkpoint up to `step`, which is by default the newest's own."""
        if step is not None and step > reached:
            raise UsageError(f"{folder} has reached only step {reached:,}. Give a step up to that.")
        listed = [one for one in checkpoint_index.readable(folder) if one[1].resumable]
        for checkpoint, manifest in reversed(listed):
            with suppress(Damaged):
                if step is None or checkpoint.step <= step:
                    checkpoint_index.verify(checkpoint.path, fetch=True)
                    later = [
                        one
                        for one in checkpoint_index.find(folder)
                        if (one.step, one.serial) > (checkpoint.step, checkpoint.serial)
                    ]
                    step = checkpoint.step if step is None else step
                    return cls(step, checkpoint, manifest, reached, later, _caveats(folder, checkpoint.step, step))
        steps = ", ".join(f"{one:,}" for one in sorted({checkpoint.step for checkpoint, _ in listed})[:10]) or "none"
        raise UsageError(
            f"{folder} has no whole checkpoint{'' if step is None else f' up to step {step:,}'} to replay from. Those "
            f"that it lists begin at these steps: {steps}. Choose a later step; a higher --keep keeps more."
        )

    def describe_replay(self) -> str:
        if self.checkpoint.step == self.step:
            return f"The next start goes on from the checkpoint of step {self.step:,}."
        return (
            f"The next start replays from {self.checkpoint} up to step {self.step:,}, and goes on from there. An edit "
            f"of the optimizer's or the scheduler's settings waits until step {self.step:,}. Any other edit also "
            "changes the replay."
        )


def _caveats(folder: Folder, first: int, step: int) -> list[str]:
    found = [
        f"The replay may not repeat the first run, which has this at step {event['step']:,}: {event.get('message')}"
        for event in journal.events(folder)
        if event.get("event") in ("changed", "inexact")
        and isinstance(event.get("step"), int)
        and first <= event["step"] < step
    ]
    log = RollbackLog(DecisionLog(folder.course, writes=False))
    spans = log.skips + [(one.first_skipped, one.step + 1) for one in log.rollbacks if one.first_skipped is not None]
    if kept := [describe_span(span) for span in spans if span[1] > step]:
        found.append(f"Earlier decisions hold, so the run still skips {units.some(kept)}.")
    return found[-5:]


def describe_span(span: Span) -> str:
    return f"step {span[0]:,}" if span[1] - span[0] == 1 else f"steps {span[0]:,} to {span[1] - 1:,}"


def _record(folder: Folder, plan: Plan, skip: list[Span]) -> None:
    with closing(DecisionLog(folder.course)) as course:
        RollbackLog(course).note_rewind(plan.step, (plan.checkpoint.step, plan.checkpoint.serial), skip)
        if course.unwritten():
            raise Explained(
                f"{folder.course} cannot be written. Nothing was changed. Free some room there, then try again."
            )


def rewind(folder: Folder, plan: Plan, skip: list[Span]) -> None:
    """One synced line decides it. If this is killed after that, the next start does the rest."""
    _record(folder, plan, skip)
    complete(folder)


def complete(folder: Folder) -> None:
    """Discards what the last rewind has left behind, unless that is done."""
    with closing(DecisionLog(folder.course)) as course:
        last = next((one for one in reversed(course.records) if one.get("kind") in ("rewind", "cut")), {})
        if last.get("kind") != "rewind":
            return
        step, (kept_step, kept_serial) = last["step"], last["kept"]
        checkpoint_index.discard_after(folder, Checkpoint(kept_step, kept_serial, folder.path))
        epoch = metrics.cut_off_after(folder.metrics, step)
        with closing(Journal(folder)) as log:
            skipping = "".join(f" It skips {describe_span(span)}." for span in last["skip"])
            facts = {"step": step, "epoch": epoch, "to": kept_step, "skip": last["skip"]}
            log.record("rewound", f"The run was taken back to step {step:,}.{skipping}", aloud=False, **facts)
        RollbackLog(course).note_cut(kept_step, kept_serial)


def fork(parent: Folder, new: Path, plan: Plan) -> None:
    """Builds the fork beside its place, and renames it there when it is whole. The parent is only read."""
    draft = Folder(new.with_name(f".{new.name}.{os.getpid()}.partial"))
    try:
        draft.path.mkdir(parents=True)
        _copy_checkpoints(parent, draft, plan)
        for path in (
            parent.quarantine,
            parent.course,
            parent.identity,
            parent.path / "loggers.json",
            *parent.first_draws.glob("*"),
        ):
            if path.exists():
                (target := draft.path / path.relative_to(parent.path)).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, target)
        with closing(AppendLog(draft.metrics)) as log:
            for record in metrics.read(parent.metrics):
                log.append(*[record] * (record["step"] <= plan.step))
        _plan_diversion(parent, draft)
        step_log.copy_until(parent, draft, plan.step)
        _write_journal(parent, draft, plan)
        _record(draft, plan, [])
        with closing(DecisionLog(draft.course)) as course:
            RollbackLog(course).note_cut(plan.checkpoint.step, plan.checkpoint.serial)
        for path in [*draft.path.rglob("*"), draft.path]:
            with open(path, "rb") if path.is_file() else nullcontext() as file:
                sync_file(file.fileno()) if file else sync_folder(path)
        os.rename(draft.path, new)
        sync_folder(new.parent)
    except (OSError, Damaged) as error:
        raise Explained(f"{new} could not be made ({error}). Nothing was changed. Mend that, then try again.") from None
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)


def _copy_checkpoints(parent: Folder, fork: Folder, plan: Plan) -> None:
    """Takes all up to the plan's. From a mirror, which would mean a download of each, it takes that and the best."""
    listed = [one for one in checkpoint_index.readable(parent) if one[0] <= plan.checkpoint]
    needed = [plan.checkpoint, *[checkpoint for checkpoint, manifest in listed if manifest.best][-1:]]
    for checkpoint, manifest in listed:
        if checkpoint in needed:
            checkpoint_index.verify(checkpoint.path, fetch=True)
            for name in manifest.outputs:
                with suppress(Damaged):  # the fork's start says what it lacks
                    checkpoint_index.obtain_file(checkpoint.path, manifest, name)
        elif checkpoint_index.is_partial(checkpoint.path):
            continue
        target = fork.checkpoints / checkpoint.path.name
        try:
            kept = [
                name for name in manifest.outputs if checkpoint_index.path_of(checkpoint.path, manifest, name).exists()
            ]
            for name in [*manifest.files, *manifest.frozen, *kept, checkpoint_index.MANIFEST]:
                link_or_copy(*(checkpoint_index.path_of(path, manifest, name) for path in (checkpoint.path, target)))
        except FileNotFoundError:  # a live parent has just pruned it
            if checkpoint in needed:
                raise
            shutil.rmtree(target)


def _plan_diversion(parent: Folder, fork: Folder) -> None:
    """Has what the fork's script writes to the places of its parent's files go into the fork's own folder."""
    own, here = os.path.realpath(parent.path), os.getcwd()
    written = {path: one for path, one in ledger.read(parent.ledger).items() if not Path(path).is_relative_to(own)}
    apart = {path for path, one in written.items() if one.when and one.stamp == ledger.NOT_KEPT}
    names = {set_aside.shown(path) for path, one in written.items() if (one.when or one.log) and path not in apart}
    for checkpoint, manifest in checkpoint_index.readable(parent)[-1:]:
        for rank in listing.ranks_in(manifest):
            with suppress(Damaged):
                found = listing.read(checkpoint.path, manifest, rank)
                names |= {name for name in (*found.files, *found.folders) if not name.startswith(listing.IN_RUN)}
    made = {set_aside.shown(path) for path, one in written.items() if one.folder}
    places = (
        names
        | {os.path.dirname(name) for name in names}
        | made & {str(up) for name in names for up in Path(name).parents}
    )
    names, places = names | apart, places | apart  # without their folders, which may be anybody's, as /tmp is
    started = naming.first_event(parent.path)
    places |= {
        str(folder)
        for folder in [(started.get("config") or {}).get("output_dir")]
        if folder and "trainer" in started["config"]
    }
    inherited = list(jsonl.read(parent.diversion))
    places = {one for one in places if not Path(here).is_relative_to(os.path.realpath(one))}
    places = {one for one in places if not any(str(up) in places for up in Path(one).parents)}
    # A folder that holds no file of the parent's may hold the script's inputs.
    hidden = {name for name in names if not (os.path.isdir(name) and name in places)}
    if lines := [*inherited, *({"divert": one} for one in sorted(places)), *({"hide": one} for one in sorted(hidden))]:
        with closing(AppendLog(fork.diversion)) as log:
            log.append(*lines)


def _write_journal(parent: Folder, fork: Folder, plan: Plan) -> None:
    """Gives the fork what is known of its past: how the parent was started, and whether it was exact."""
    events = [
        one
        for one in journal.events(parent)
        if isinstance(one.get("step"), int) and one["step"] <= plan.checkpoint.step
    ]
    start = next((one for one in reversed(events) if one.get("event") in ("started", "resumed", "forked")), {})
    with closing(AppendLog(fork.journal)) as log:
        log.append(*(one for one in events if one.get("event") == "inexact" and one["step"] < plan.checkpoint.step))
    with closing(Journal(fork)) as own:
        location = str(parent if parent.is_remote else parent.path.absolute())
        facts = {key: start[key] for key in ("config", "machine", "environment", "seed") if key in start}
        message = f"The run was forked from {location} at step {plan.step:,}."
        own.record("forked", message, aloud=False, step=plan.step, epoch=plan.manifest.epoch, parent=location, **facts)
