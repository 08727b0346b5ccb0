"""What is done about a step that failed: retry, split, examine, set aside, or give up."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from onward.channel.process import Process
from onward.distributed import step_sync
from onward.distributed.ranks import Ranks
from onward.errors import Halt
from onward.guard import crash_isolation, reproduction
from onward.guard.diagnose import Culprit, Diagnoser, Finding, Verdict
from onward.guard.faults import ON_ANOTHER_RANK, Fault, FaultKind
from onward.guard.forward_backward import ForwardBackward
from onward.guard.health_monitor import HealthMonitor
from onward.guard.index_checks import FIRST_STEPS, OutOfRange
from onward.guard.micro_batch import Chunk, MicroBatch
from onward.policy import Policy
from onward.rundir.decision_log import QuarantineEntry
from onward.rundir.quarantine import BadSample
from onward.rundir.records import Records
from onward.rundir.rollback_log import ChunkLimit
from onward.state import devices
from onward.state.tracked import Tracked
from onward.utils import units


@dataclass
class StepContext:
    """One call of `run.step`, and what has been tried for it so far."""

    passes: ForwardBackward
    micro_batches: list[MicroBatch]
    grouped: bool
    step: int
    epoch: int
    batch: int
    call: int
    limit: ChunkLimit
    own_batch: bool = False
    """Whether each call of the step has a batch of its own, as when a framework accumulates gradients."""
    first_fault: Fault | None = None
    examined: bool = False
    shrunk: bool = False
    reproduction: Path | None = None

    def chunks(self) -> list[Chunk]:
        chunks = []
        for micro_batch in self.micro_batches:
            chunks += micro_batch.chunks(self.limit)
        return chunks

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
    """Retries a failed step, splits it, finds the cause and acts on it. All ranks call it together.

    The arguments are the `Guard`'s.
    """

    def __init__(
        self, policy: Policy, tracked: Tracked, ranks: Ranks, records: Records, process: Process, health: HealthMonitor,
        replay: reproduction.Replay | None, *, compiled: bool,
    ) -> None:  # fmt: skip
        self._policy, self._tracked, self._records, self._process = policy, tracked, records, process
        self._health, self._replay, self._compiled = health, replay, compiled
        self._comm, self._parallel = ranks
        self._journal, self._quarantine, self._rollback_log = records.journal, records.quarantine, records.rollback_log
        self._transients: deque[int] = deque()
        self.last_healthy: dict[int, list[Any]] = {}
        """For each call a batch that has passed, to compare with where the source has no other."""

    def prepare(self, ctx: StepContext) -> bool:
        """Repeats what an earlier attempt decided about this step. Returns whether the step should be tried."""
        if self._replay is not None and self._replay.is_due(ctx.step, ctx.call):
            self._replay.run(ctx.passes.executor, ctx.chunks())
        for entry in self._quarantine.found_in_step(ctx.step, ctx.call, self._comm.rank):
            if entry.call == ctx.call or not ctx.own_batch:
                self._drop_again(ctx, entry)
        if careful := self._process.hints.is_careful_at(ctx.step):
            self._isolate_crash(ctx)
        if careful or (self._compiled and (ctx.step < FIRST_STEPS or ctx.step == self._process.crashed_step)):
            return self._dry_run(ctx, only_bounds=not careful)
        return True

    @staticmethod
    def _drop_again(ctx: StepContext, entry: QuarantineEntry) -> None:
        """Drops a sample in a replay. It is known by its name, since the batch size may have changed."""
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

    def _isolate_crash(self, ctx: StepContext) -> None:
        heartbeat, parallel = self._process.heartbeat, self._parallel
        heartbeat.note_suspect(None)
        own = self._process.hints.deaths_of(self._comm.rank, ctx.call)
        self._set_aside(ctx, crash_isolation.known_culprits(ctx.micro_batches, own, ctx.step))
        if parallel.can_probe:
            with parallel.probing():
                crash_isolation.try_each(ctx.passes, ctx.micro_batches, ctx.limit, heartbeat, ctx.call)

    def _dry_run(self, ctx: StepContext, *, only_bounds: bool) -> bool:
        """Finds what would ruin the device or strand the other ranks, before the real pass does."""
        if not self._parallel.can_probe:
            return True
        with self._parallel.probing():
            fault = ctx.passes.probe(chunks, backward=not only_bounds).fault if (chunks := ctx.chunks()) else None
        if (
            fault is not None
            and not isinstance(fault.error, OutOfRange)
            and (only_bounds or fault.kind is not FaultKind.ERROR)
        ):
            fault = None
        if not self._comm.any(fault is not None):
            return True
        return self._examine(ctx, fault or ON_ANOTHER_RANK)

    def recover(self, ctx: StepContext, fault: Fault) -> bool:
        """Acts on a fault, once the step has been undone. Returns whether to try the step again."""
        if ctx.first_fault is None:
            ctx.first_fault = fault
            self.leave_reproduction(ctx)
            if fault.kind is FaultKind.MEMORY and (device := next(iter(devices.in_use().values()), None)):
                torch.get_device_module(device).empty_cache()
            return True
        if self._comm.any(fault.kind is FaultKind.MEMORY) and self._shrink(ctx, fault):
            return True
        return self._examine(ctx, fault)

    def passed(self, ctx: StepContext, first_fault: Fault) -> None:
        """Records how a step that had failed came to pass."""
        if ctx.shrunk:
            self._remember_limit(ctx)
        elif not ctx.examined:
            self._note_transient(ctx, first_fault)

    def record_before_exit(self, ctx: StepContext, fault: Fault) -> None:
        """Records a smaller chunk size if this rank is about to die for lack of memory."""
        if fault.kind is FaultKind.MEMORY and (limit := self._smaller(ctx)):
            self._rollback_log.split(ctx.step, limit, alone=True)

    def leave_reproduction(self, ctx: StepContext, *, spike: bool = False) -> None:
        if self._replay is None and ctx.reproduction is None:
            batches = [micro_batch.batch for micro_batch in ctx.micro_batches]
            position = {"step": ctx.step, "epoch": ctx.epoch, "batch": ctx.batch}
            position |= {"call": ctx.call, "rank": self._comm.rank, "group": ctx.grouped} | (
                {"spike": True} if spike else {}
            )
            decisions = len(self._rollback_log.decision_log.records)
            batch = batches if ctx.grouped else batches[0]
            ctx.reproduction = reproduction.leave(
                self._records.folder, batch, ctx.passes.mark["random"], position, decisions
            )

    def _describe(self, fault: Fault) -> str:
        """Returns the fault's text from a rank that has a fault of its own."""
        own = 0 if fault.kind is FaultKind.ELSEWHERE else 1 if fault.in_gradient else 2
        grade, text, rank = max(self._comm.all_gather((own, fault.text, self._comm.rank)))
        return text + (f" on rank {rank}" if self._comm.world > 1 and grade == 2 else "")

    def _note_transient(self, ctx: StepContext, fault: Fault) -> None:
        what = self._describe(fault)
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
                "sample is to blame. Look for a race in the code or for failing hardware, or raise "
                "the policy's transients."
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
            raise Halt(f"Halted at step {ctx.step:,}, as the policy is strict: the batch {self._describe(fault)}.")
        proposals = self._comm.all_gather(self._smaller(ctx) if fault.kind is FaultKind.MEMORY else None)
        if (limit := next(filter(None, proposals), None)) is not None:
            ctx.limit, ctx.shrunk = limit, True
        return limit is not None

    def _remember_limit(self, ctx: StepContext) -> None:
        assert ctx.first_fault is not None
        self._rollback_log.split(ctx.step, ctx.limit)
        size = f"at most {units.count(ctx.limit.samples, 'sample')} each" if ctx.limit.samples else "made by split"
        message = (
            f"Step {ctx.step:,}: the batch {self._describe(ctx.first_fault)}. From here on a batch is trained in parts "
            f"({size}) whose gradients are added up. BatchNorm, if any, sees the smaller parts."
        )
        self._journal.record("split", message, step=ctx.step, samples=ctx.limit.samples, halvings=ctx.limit.halvings)

    def _examine(self, ctx: StepContext, fault: Fault) -> bool:
        health, comm = self._health, self._comm
        ctx.examined = True
        self.leave_reproduction(ctx)
        if not health.check_weights(ctx.step):
            return False
        finding = Finding(Verdict.UNEXPLAINED, fault)
        if self._parallel.can_probe:
            sick_norm, healthy = health.loss_stats[ctx.call].sick_norm(), self.last_healthy.get(ctx.call, [])
            with self._parallel.probing():
                examination = Diagnoser(ctx.passes, self._tracked, ctx.step, ctx.limit, sick_norm, healthy)
                finding = examination.of(ctx.micro_batches)
        text = f"{(finding.fault or fault).text}{f', first seen {finding.where}' if finding.where else ''}"
        verdict, text, unchecked = max(comm.all_gather((finding.verdict, text, finding.unchecked)))
        if verdict is Verdict.BUG:
            raise self._bug(ctx, finding, fault, text)
        if verdict is Verdict.DIVERGED:
            health.diverged(ctx.step, ctx.call, f"every sample {text}")
        elif verdict <= Verdict.UNEXPLAINED:
            health.skip(
                ctx.step, ctx.call, f"the batch {self._describe(fault)}, though no part of it does so by itself"
            )
        elif verdict is Verdict.NEEDS_FULL_BATCH:
            message = (
                f"Step {ctx.step:,}: a batch with a sample left out {text}, so such batches are filled up with repeats."
            )
            self._journal.once("padded", "notice", message, step=ctx.step)
        else:
            if ctx.shrunk:  # one huge sample must not make every later step slow
                ctx.limit, ctx.shrunk = self._rollback_log.limit_at(ctx.step), False
            self._set_aside(ctx, finding.culprits)
            if unchecked:
                return health.skip(ctx.step, ctx.call, f"the batch {text}", announce=False)
        return verdict in (Verdict.NEEDS_FULL_BATCH, Verdict.BAD_SAMPLES)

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
        """Drops each rank's culprits from the step, and puts them into the quarantine."""
        for culprit in culprits:
            ctx.drop(culprit.slot)
        chunks, halt = ctx.chunks(), ""
        counted = all(chunk.counted for chunk in chunks)
        others = f"the other {round(sum(chunk.size for chunk in chunks)):,}" if counted else "the rest"
        outcome = (
            f"It is set aside and the step was {'skipped' if self._comm.any(not chunks) else f'redone with {others}'}."
        )
        found = {
            one.label.key or one.slot: BadSample(one.label, one.reason, one.slot, one.blames_model) for one in culprits
        }
        loaded = ctx.micro_batches[0].loaded
        source, size = (loaded.cursor.source_id, loaded.cursor.dataset_size()) if loaded else ("", ctx.step)
        try:
            self._quarantine.add(
                [*found.values()], ctx.step, source, size, outcome, ctx.call, reproduction=ctx.reproduction
            )
        except Halt as error:
            halt = str(error)
        if halt := step_sync.share_quarantine(self._comm, self._quarantine, halt):
            raise Halt(halt)
