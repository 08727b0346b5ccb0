"""What is done about a step that failed: retry, split, examine, set aside, or give up."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from onward.errors import Halt
from onward.guard import crash_isolation, reproduction
from onward.guard.diagnose import Culprit, Diagnoser, Finding, Verdict
from onward.guard.faults import Fault, FaultKind
from onward.guard.forward_backward import Bench, ForwardBackward
from onward.guard.health_monitor import HealthMonitor
from onward.guard.index_checks import FIRST_STEPS, OutOfRange
from onward.guard.micro_batch import Chunk, ChunkLimit, MicroBatch
from onward.policy import Policy
from onward.rundir.decision_log import QuarantineEntry
from onward.rundir.heartbeat import RestartHints
from onward.rundir.journal import Journal
from onward.rundir.layout import Folder
from onward.rundir.quarantine import Quarantine, describe
from onward.utils import units


@dataclass
class StepContext:
    """One call of `run.step`."""

    passes: ForwardBackward
    micro_batches: list[MicroBatch]
    grouped: bool
    step: int
    call: int
    limit: ChunkLimit
    first_fault: Fault | None = None
    examined: bool = False
    shrunk: bool = False
    reproduction: Path | None = None
    repeated: str | None = None
    """If a replayed step is being run twice, to see whether its kernels repeat: a digest of the first result."""

    def chunks(self) -> list[Chunk]:
        return [chunk for micro_batch in self.micro_batches for chunk in micro_batch.chunks(self.limit)]

    def drop(self, slot: str) -> None:
        number, is_sample, sample = slot.partition(":")
        micro_batch = self.micro_batches[int(number.partition("/")[0])]
        if not is_sample:
            micro_batch.dropped_pieces.add(slot)
            return
        assert micro_batch.loaded is not None
        label = micro_batch.loaded.sample_id(int(sample))
        twins = [one for one in micro_batch.kept_slots() if label.key and micro_batch.loaded.sample_id(one) == label]
        micro_batch.dropped_samples.update([int(sample), *twins])
        if micro_batch.samples is None:  # another call of run.step could take the batch apart, and this one cannot
            micro_batch.dropped_pieces.add(str(micro_batch.number))


class Recovery:
    def __init__(
        self,
        bench: Bench,
        health: HealthMonitor,
        quarantine: Quarantine,
        policy: Policy,
        journal: Journal,
        folder: Folder,
        hints: RestartHints,
    ) -> None:
        self._hints = hints
        self._bench, self._comm, self._health = bench, bench.comm, health
        self._quarantine, self._policy, self._journal, self._folder = quarantine, policy, journal, folder
        self._transients: deque[int] = deque()
        self.last_healthy: dict[int, list[Any]] = {}
        self.position: Callable[[], dict[str, int]] = dict
        self.replay: reproduction.Replay | None = None
        self.retried_step: int | None = None
        self.compiled = False
        """If so, the first steps' bounds are checked in a dry run."""

    def prepare(self, ctx: StepContext, loss_fn: Callable[[Any], Any]) -> bool:
        """Repeats what an earlier attempt decided about this step. Returns whether the step should be tried."""
        if self.replay is not None and self.replay.is_due(ctx.step, ctx.call):
            self.replay.run(loss_fn, ctx.chunks())
        for entry in self._quarantine.found_in_step(ctx.step, ctx.call, self._comm.rank):
            self._drop_again(ctx, entry)
        if careful := self._hints.is_careful_at(ctx.step):
            self._find_killers(ctx)
        if careful or (self.compiled and (ctx.step < FIRST_STEPS or ctx.step == self.retried_step)):
            return self._dry_run(ctx, only_bounds=not careful)
        return True

    @staticmethod
    def _drop_again(ctx: StepContext, entry: QuarantineEntry) -> None:
        """In a replay. Samples are known by name, since the batch size may have changed."""
        if entry.slot is None:
            return
        if ":" not in entry.slot:
            if int(entry.slot.partition("/")[0]) < len(ctx.micro_batches):
                ctx.drop(entry.slot)
            return
        for micro_batch in ctx.micro_batches:
            for slot in micro_batch.kept_slots() if micro_batch.loaded else ():
                label = micro_batch.loaded and micro_batch.loaded.sample_id(slot)
                if label and (label.key == entry.key if entry.key else label.name == entry.name):
                    ctx.drop(f"{micro_batch.number}:{slot}")

    def _find_killers(self, ctx: StepContext) -> None:
        heartbeat, parallel = self._bench.heartbeat, self._bench.parallel
        heartbeat.note_suspect(None)
        own = self._hints.deaths_of(self._comm.rank, ctx.call)
        self._set_aside(ctx, crash_isolation.known_culprits(ctx.micro_batches, own, ctx.step))
        if parallel.can_probe:
            with parallel.probing():
                crash_isolation.try_each(ctx.passes, ctx.micro_batches, ctx.limit, heartbeat, ctx.call)

    def _dry_run(self, ctx: StepContext, *, only_bounds: bool) -> bool:
        """Finds what would ruin the device or strand the other ranks, before the real pass does."""
        if not self._bench.parallel.can_probe:
            return True
        with self._bench.parallel.probing():
            fault = ctx.passes.probe(chunks, backward=not only_bounds).fault if (chunks := ctx.chunks()) else None
        if (
            fault is not None
            and not isinstance(fault.error, OutOfRange)
            and (only_bounds or fault.kind is not FaultKind.ERROR)
        ):
            fault = None
        if not self._comm.any(fault is not None):
            return True
        return self._examine(ctx, fault or Fault(FaultKind.ELSEWHERE, "fails on another rank"))

    def recover(self, ctx: StepContext, fault: Fault) -> bool:
        """Whether to try the step again. It has been undone."""
        if ctx.first_fault is None:
            ctx.first_fault = fault
            self._leave_reproduction(ctx)
            if fault.kind is FaultKind.MEMORY and torch.cuda.is_initialized():
                torch.cuda.empty_cache()
            return True
        if self._comm.any(fault.kind is FaultKind.MEMORY) and self._shrink(ctx, fault):
            return True
        return self._examine(ctx, fault)

    def has_set_aside(self, ctx: StepContext) -> bool:
        """On any rank. If not, no batch can be empty, and a healthy step saves a vote."""
        return self._quarantine.has_entries_at(ctx.step)

    def passed(self, ctx: StepContext) -> None:
        """The step is about to be applied."""
        if ctx.first_fault is None:
            return
        if ctx.shrunk:
            self._remember_limit(ctx)
        elif not ctx.examined:
            self._note_transient(ctx, ctx.first_fault)

    def record_before_exit(self, ctx: StepContext, fault: Fault) -> None:
        """This rank is about to die, and its successor must not run into the same wall."""
        if fault.kind is FaultKind.MEMORY and (limit := self._smaller(ctx)):
            self._health.rollback_log.split(ctx.step, limit, alone=True)

    def _leave_reproduction(self, ctx: StepContext) -> None:
        if self.replay is None and ctx.reproduction is None:
            batches = [micro_batch.batch for micro_batch in ctx.micro_batches]
            position = self.position() | {"call": ctx.call, "rank": self._comm.rank, "group": ctx.grouped}
            decisions = len(self._health.rollback_log.decision_log.records)
            batch = batches if ctx.grouped else batches[0]
            ctx.reproduction = reproduction.leave(self._folder, batch, ctx.passes.mark["random"], position, decisions)

    def _told(self, fault: Fault) -> str:
        """The fault, from a rank that has one of its own."""
        own = 0 if fault.kind is FaultKind.ELSEWHERE else 1 if fault.in_gradient else 2
        grade, text, rank = max(self._comm.all_gather((own, fault.text, self._comm.rank)))
        return text + (f" on rank {rank}" if self._comm.world > 1 and grade == 2 else "")

    def _note_transient(self, ctx: StepContext, fault: Fault) -> None:
        what = self._told(fault)
        self._transients.append(ctx.step)
        while ctx.step - self._transients[0] > self._policy.calm_steps:
            self._transients.popleft()
        if self._policy.strict or len(self._transients) > self._policy.transients:
            ctx.passes.undo()
            why = (
                "the policy is strict"
                if self._policy.strict
                else f"that has happened {len(self._transients)} times of late"
            )
            raise Halt(
                f"Halted at step {ctx.step:,}: the batch {what} on one try and passes on the next, and {why}. No "
                "sample "
                "is to blame. Look for a race in the code or for failing hardware, or raise Policy(transients=...)."
            )
        message = (
            f"Step {ctx.step:,}: the batch {what}, but passed on a retry. The fault was transient, and changed nothing."
        )
        self._journal.record("transient", message, step=ctx.step, reproduction=ctx.reproduction)

    @staticmethod
    def _smaller(ctx: StepContext) -> ChunkLimit | None:
        before = ctx.chunks()
        if any(micro_batch.split for micro_batch in ctx.micro_batches):
            limit = ChunkLimit(ctx.limit.samples, ctx.limit.halvings + 1)
        else:
            limit = ChunkLimit(-(-int(max((chunk.size for chunk in before), default=1)) // 2), ctx.limit.halvings)
        return limit if sum(len(micro_batch.chunks(limit)) for micro_batch in ctx.micro_batches) > len(before) else None

    def _shrink(self, ctx: StepContext, fault: Fault) -> bool:
        if self._policy.strict:
            raise Halt(f"Halted at step {ctx.step:,}, as the policy is strict: the batch {self._told(fault)}.")
        proposals = self._comm.all_gather(self._smaller(ctx) if fault.kind is FaultKind.MEMORY else None)
        if (limit := next(filter(None, proposals), None)) is not None:
            ctx.limit, ctx.shrunk = limit, True
        return limit is not None

    def _remember_limit(self, ctx: StepContext) -> None:
        assert ctx.first_fault is not None
        self._health.rollback_log.split(ctx.step, ctx.limit)
        size = f"at most {units.count(ctx.limit.samples, 'sample')} each" if ctx.limit.samples else "made by split"
        message = (
            f"Step {ctx.step:,}: the batch {self._told(ctx.first_fault)}. From here on a batch is trained in parts "
            f"({size}) whose gradients are added up. BatchNorm, if any, sees the smaller parts."
        )
        self._journal.record("split", message, step=ctx.step, samples=ctx.limit.samples, halvings=ctx.limit.halvings)

    def _examine(self, ctx: StepContext, fault: Fault) -> bool:
        health, comm = self._health, self._comm
        ctx.examined = True
        self._leave_reproduction(ctx)
        if not health.check_weights(ctx.step):
            return False
        finding = Finding(Verdict.UNEXPLAINED, fault)
        if self._bench.parallel.can_probe:
            sick_norm, healthy = health.loss_stats[ctx.call].sick_norm(), self.last_healthy.get(ctx.call, [])
            with self._bench.parallel.probing():
                examination = Diagnoser(ctx.passes, self._bench.tracked, ctx.step, ctx.limit, sick_norm, healthy)
                finding = examination.of(ctx.micro_batches)
        text = f"{(finding.fault or fault).text}{f', first seen {finding.where}' if finding.where else ''}"
        verdict, text, unchecked = max(comm.all_gather((finding.verdict, text, finding.unchecked)))
        if verdict is Verdict.BUG:
            raise self._bug(ctx, finding, fault, text)
        if verdict is Verdict.DIVERGED:
            health.diverged(ctx.step, ctx.call, f"every sample {text}")
        elif verdict <= Verdict.UNEXPLAINED:
            health.skip(ctx.step, ctx.call, f"the batch {self._told(fault)}, though no part of it does so by itself")
        elif verdict is Verdict.NEEDS_FULL_BATCH:
            message = (
                f"Step {ctx.step:,}: a batch with a sample left out {text}, so such batches are filled up with repeats."
            )
            self._journal.once("padded", "notice", message, step=ctx.step)
        else:
            if ctx.shrunk:  # one huge sample must not make every later step slow
                ctx.limit, ctx.shrunk = health.rollback_log.limit_at(ctx.step), False
            self._set_aside(ctx, finding.culprits)
            if unchecked:
                health.skip(ctx.step, ctx.call, f"the batch {text}", announce=False)
        return verdict in (Verdict.NEEDS_FULL_BATCH, Verdict.BAD_SAMPLES) and health.divergence is None

    def _bug(self, ctx: StepContext, finding: Finding, fault: Fault, text: str) -> BaseException:
        out_of_memory = ctx.shrunk or (finding.fault or fault).kind is FaultKind.MEMORY
        if self._comm.any(out_of_memory):
            whole = (
                ""
                if ctx.shrunk
                else " Onward cannot take this batch apart; give run.step a split= function, and it will."
            )
            return Halt(
                f"Halted at step {ctx.step:,}: the batch does not fit into memory, and its smallest part "
                f"{text}.{whole} Use a smaller model or batch, or free the device, then run again."
            )
        self._journal.record("bug", step=ctx.step, error=text, reproduction=ctx.reproduction)
        if finding.verdict is not Verdict.BUG or finding.fault is None or finding.fault.error is None:
            return RuntimeError(f"On another rank, step {ctx.step:,} {text}, whatever the data.")
        return finding.fault.error

    def _set_aside(self, ctx: StepContext, culprits: list[Culprit]) -> None:
        """All ranks call this together, each with its own."""
        entries: dict[Any, QuarantineEntry] = {}
        size = 0
        for culprit in culprits:
            cursor, label = culprit.micro_batch.loaded and culprit.micro_batch.loaded.cursor, culprit.label
            size = cursor.dataset_size() if cursor else ctx.step
            entries[label.key or culprit.slot] = QuarantineEntry(
                label.index, label.name, ctx.step, culprit.reason, "step", cursor.source_id if cursor else "", label.key,
                culprit.slot, self._comm.rank, ctx.call, culprit.blames_model,
            )  # fmt: skip
            ctx.drop(culprit.slot)
        budget, halt = "", ""
        try:
            budget = self._quarantine.add(list(entries.values()), size) if entries else ""
        except Halt as error:
            halt = str(error)
        shared = self._comm.all_gather((self._quarantine.news, halt, not ctx.chunks()))
        self._quarantine.commit(news for news, _, _ in shared)
        if halt := max(halt for _, halt, _ in shared):
            raise Halt(halt)
        chunks = ctx.chunks()
        others = (
            f"the other {round(sum(chunk.size for chunk in chunks)):,}"
            if all(p.counted for p in chunks)
            else "the rest"
        )
        then = "skipped" if any(empty for _, _, empty in shared) else f"redone with {others}"
        for entry in entries.values():
            message = (
                f"Step {ctx.step:,}: {describe(entry)} {entry.reason}. It is set aside and the step was {then}. "
                f"{budget}"
            )
            facts: dict[str, Any] = {
                "step": ctx.step,
                "index": entry.index,
                "name": entry.name,
                "reason": entry.reason,
            }
            self._journal.record("quarantined", message, own=True, reproduction=ctx.reproduction, **facts)
