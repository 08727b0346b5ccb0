"""What is done about a step that failed: retry, split, examine, set aside, or give up."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from onward import units
from onward.errors import Halt
from onward.guard import killers, reproduction
from onward.guard.bounds import FIRST_STEPS, OutOfRange
from onward.guard.examination import Culprit, Examination, Finding, Verdict
from onward.guard.faults import Fault, Kind
from onward.guard.parts import Limit, Member, Part
from onward.guard.trial import Bench, Trial
from onward.guard.watch import Watch
from onward.policy import Policy
from onward.record.journal import Journal
from onward.record.layout import Folder
from onward.record.ledger import Entry
from onward.record.pulse import RestartHints
from onward.record.quarantine import Quarantine, describe


@dataclass
class Case:
    """One call of `run.step`."""

    trial: Trial
    members: list[Member]
    grouped: bool
    step: int
    call: int
    limit: Limit
    first_fault: Fault | None = None
    examined: bool = False
    shrunk: bool = False
    reproduction: Path | None = None
    repeated: str | None = None
    """If a replayed step is being run twice, to see whether its kernels repeat: a digest of the first result."""

    def parts(self) -> list[Part]:
        return [part for member in self.members for part in member.parts(self.limit)]

    def drop(self, slot: str) -> None:
        number, is_sample, sample = slot.partition(":")
        member = self.members[int(number.partition("/")[0])]
        if not is_sample:
            member.dropped_pieces.add(slot)
            return
        assert member.delivery is not None
        label = member.delivery.sample_label(int(sample))
        twins = [one for one in member.kept_slots() if label.key and member.delivery.sample_label(one) == label]
        member.dropped_samples.update([int(sample), *twins])
        if member.samples is None:  # another call of run.step could take the batch apart, and this one cannot
            member.dropped_pieces.add(str(member.number))


class Recovery:
    def __init__(
        self,
        bench: Bench,
        watch: Watch,
        quarantine: Quarantine,
        policy: Policy,
        journal: Journal,
        folder: Folder,
        hints: RestartHints,
    ) -> None:
        self._hints = hints
        self._bench, self._ranks, self._watch = bench, bench.ranks, watch
        self._quarantine, self._policy, self._journal, self._folder = quarantine, policy, journal, folder
        self._transients: deque[int] = deque()
        self.last_healthy: dict[int, list[Any]] = {}
        self.position: Callable[[], dict[str, int]] = dict
        self.replay: reproduction.Replay | None = None
        self.retried_step: int | None = None
        self.compiled = False
        """If so, the first steps' bounds are checked in a dry run."""

    def prepare(self, case: Case, loss_fn: Callable[[Any], Any]) -> bool:
        """Repeats what an earlier attempt decided about this step. Returns whether the step should be tried."""
        if self.replay is not None and self.replay.is_due(case.step, case.call):
            self.replay.run(loss_fn, case.parts())
        for entry in self._quarantine.found_in_step(case.step, case.call, self._ranks.rank):
            self._drop_again(case, entry)
        if careful := self._hints.is_careful_at(case.step):
            self._find_killers(case)
        if careful or (self.compiled and (case.step < FIRST_STEPS or case.step == self.retried_step)):
            return self._dry_run(case, only_bounds=not careful)
        return True

    @staticmethod
    def _drop_again(case: Case, entry: Entry) -> None:
        """In a replay. Samples are known by name, since the batch size may have changed."""
        if entry.slot is None:
            return
        if ":" not in entry.slot:
            if int(entry.slot.partition("/")[0]) < len(case.members):
                case.drop(entry.slot)
            return
        for member in case.members:
            for slot in member.kept_slots() if member.delivery else ():
                label = member.delivery and member.delivery.sample_label(slot)
                if label and (label.key == entry.key if entry.key else label.name == entry.name):
                    case.drop(f"{member.number}:{slot}")

    def _find_killers(self, case: Case) -> None:
        pulse, parallel = self._bench.pulse, self._bench.parallel
        pulse.note_suspect(None)
        own = self._hints.deaths_of(self._ranks.rank, case.call)
        self._set_aside(case, killers.convicted(case.members, own, case.step))
        if parallel.can_probe:
            with parallel.probing():
                killers.try_each(case.trial, case.members, case.limit, pulse, case.call)

    def _dry_run(self, case: Case, *, only_bounds: bool) -> bool:
        """Finds what would ruin the device or strand the other ranks, before the real pass does."""
        if not self._bench.parallel.can_probe:
            return True
        with self._bench.parallel.probing():
            fault = case.trial.probe(parts, backward=not only_bounds).fault if (parts := case.parts()) else None
        if (
            fault is not None
            and not isinstance(fault.error, OutOfRange)
            and (only_bounds or fault.kind is not Kind.ERROR)
        ):
            fault = None
        if not self._ranks.any(fault is not None):
            return True
        return self._examine(case, fault or Fault(Kind.ELSEWHERE, "fails on another rank"))

    def recover(self, case: Case, fault: Fault) -> bool:
        """Whether to try the step again. It has been undone."""
        if case.first_fault is None:
            case.first_fault = fault
            self._leave_reproduction(case)
            if fault.kind is Kind.MEMORY and torch.cuda.is_initialized():
                torch.cuda.empty_cache()
            return True
        if self._ranks.any(fault.kind is Kind.MEMORY) and self._shrink(case, fault):
            return True
        return self._examine(case, fault)

    def has_set_aside(self, case: Case) -> bool:
        """On any rank. If not, no batch can be empty, and a healthy step saves a vote."""
        return self._quarantine.has_entries_at(case.step)

    def passed(self, case: Case) -> None:
        """The step is about to be applied."""
        if case.first_fault is None:
            return
        if case.shrunk:
            self._remember_limit(case)
        elif not case.examined:
            self._note_transient(case, case.first_fault)

    def leave_word(self, case: Case, fault: Fault) -> None:
        """This rank is about to die, and its successor must not run into the same wall."""
        if fault.kind is Kind.MEMORY and (limit := self._smaller(case)):
            self._watch.course.split(case.step, limit, alone=True)

    def _leave_reproduction(self, case: Case) -> None:
        if self.replay is None and case.reproduction is None:
            batches = [member.batch for member in case.members]
            position = self.position() | {"call": case.call, "rank": self._ranks.rank, "group": case.grouped}
            decisions = len(self._watch.course.ledger.records)
            batch = batches if case.grouped else batches[0]
            case.reproduction = reproduction.leave(self._folder, batch, case.trial.mark["random"], position, decisions)

    def _told(self, fault: Fault) -> str:
        """The fault, from a rank that has one of its own."""
        own = 0 if fault.kind is Kind.ELSEWHERE else 1 if fault.in_gradient else 2
        grade, text, rank = max(self._ranks.gather((own, fault.text, self._ranks.rank)))
        return text + (f" on rank {rank}" if self._ranks.world > 1 and grade == 2 else "")

    def _note_transient(self, case: Case, fault: Fault) -> None:
        what = self._told(fault)
        self._transients.append(case.step)
        while case.step - self._transients[0] > self._policy.calm_steps:
            self._transients.popleft()
        if self._policy.strict or len(self._transients) > self._policy.transients:
            case.trial.undo()
            why = (
                "the policy is strict"
                if self._policy.strict
                else f"that has happened {len(self._transients)} times of late"
            )
            raise Halt(
                f"Halted at step {case.step:,}: the batch {what} on one try and passes on the next, and {why}. No "
                "sample "
                "is to blame. Look for a race in the code or for failing hardware, or raise Policy(transients=...)."
            )
        message = (
            f"Step {case.step:,}: the batch {what}, but passed on a retry. The fault was transient, and changed "
            "nothing."
        )
        self._journal.record("transient", message, step=case.step, reproduction=case.reproduction)

    @staticmethod
    def _smaller(case: Case) -> Limit | None:
        before = case.parts()
        if any(member.split for member in case.members):
            limit = Limit(case.limit.samples, case.limit.halvings + 1)
        else:
            limit = Limit(-(-int(max((part.size for part in before), default=1)) // 2), case.limit.halvings)
        return limit if sum(len(member.parts(limit)) for member in case.members) > len(before) else None

    def _shrink(self, case: Case, fault: Fault) -> bool:
        if self._policy.strict:
            raise Halt(f"Halted at step {case.step:,}, as the policy is strict: the batch {self._told(fault)}.")
        proposals = self._ranks.gather(self._smaller(case) if fault.kind is Kind.MEMORY else None)
        if (limit := next(filter(None, proposals), None)) is not None:
            case.limit, case.shrunk = limit, True
        return limit is not None

    def _remember_limit(self, case: Case) -> None:
        assert case.first_fault is not None
        self._watch.course.split(case.step, case.limit)
        size = f"at most {units.count(case.limit.samples, 'sample')} each" if case.limit.samples else "made by split"
        message = (
            f"Step {case.step:,}: the batch {self._told(case.first_fault)}. From here on a batch is trained in parts "
            f"({size}) whose gradients are added up. BatchNorm, if any, sees the smaller parts."
        )
        self._journal.record("split", message, step=case.step, samples=case.limit.samples, halvings=case.limit.halvings)

    def _examine(self, case: Case, fault: Fault) -> bool:
        watch, ranks = self._watch, self._ranks
        case.examined = True
        self._leave_reproduction(case)
        if not watch.check_weights(case.step):
            return False
        finding = Finding(Verdict.UNEXPLAINED, fault)
        if self._bench.parallel.can_probe:
            sick_norm, healthy = watch.trends[case.call].sick_norm(), self.last_healthy.get(case.call, [])
            with self._bench.parallel.probing():
                examination = Examination(case.trial, self._bench.tracked, case.step, case.limit, sick_norm, healthy)
                finding = examination.of(case.members)
        text = f"{(finding.fault or fault).text}{f', first seen {finding.where}' if finding.where else ''}"
        verdict, text, unchecked = max(ranks.gather((finding.verdict, text, finding.unchecked)))
        if verdict is Verdict.BUG:
            raise self._bug(case, finding, fault, text)
        if verdict is Verdict.DIVERGED:
            watch.diverged(case.step, case.call, f"every sample {text}")
        elif verdict <= Verdict.UNEXPLAINED:
            watch.skip(case.step, case.call, f"the batch {self._told(fault)}, though no part of it does so by itself")
        elif verdict is Verdict.NEEDS_FULL_BATCH:
            message = (
                f"Step {case.step:,}: a batch with a sample left out {text}, so such batches are filled up with "
                "repeats."
            )
            self._journal.once("padded", "notice", message, step=case.step)
        else:
            if case.shrunk:  # one huge sample must not make every later step slow
                case.limit, case.shrunk = watch.course.limit_at(case.step), False
            self._set_aside(case, finding.culprits)
            if unchecked:
                watch.skip(case.step, case.call, f"the batch {text}", announce=False)
        return verdict in (Verdict.NEEDS_FULL_BATCH, Verdict.BAD_SAMPLES) and watch.trouble is None

    def _bug(self, case: Case, finding: Finding, fault: Fault, text: str) -> BaseException:
        out_of_memory = case.shrunk or (finding.fault or fault).kind is Kind.MEMORY
        if self._ranks.any(out_of_memory):
            whole = (
                ""
                if case.shrunk
                else " Onward cannot take this batch apart; give run.step a split= function, and it will."
            )
            return Halt(
                f"Halted at step {case.step:,}: the batch does not fit into memory, and its smallest part "
                f"{text}.{whole} Use a smaller model or batch, or free the device, then run again."
            )
        self._journal.record("bug", step=case.step, error=text, reproduction=case.reproduction)
        if finding.verdict is not Verdict.BUG or finding.fault is None or finding.fault.error is None:
            return RuntimeError(f"On another rank, step {case.step:,} {text}, whatever the data.")
        return finding.fault.error

    def _set_aside(self, case: Case, culprits: list[Culprit]) -> None:
        """All ranks call this together, each with its own."""
        entries: dict[Any, Entry] = {}
        size = 0
        for culprit in culprits:
            feed, label = culprit.member.delivery and culprit.member.delivery.feed, culprit.label
            size = feed.dataset_size() if feed else case.step
            entries[label.key or culprit.slot] = Entry(
                label.index, label.name, case.step, culprit.reason, "step", feed.source_id if feed else "", label.key,
                culprit.slot, self._ranks.rank, case.call, culprit.blames_model,
            )  # fmt: skip
            case.drop(culprit.slot)
        budget, halt = "", ""
        try:
            budget = self._quarantine.add(list(entries.values()), size) if entries else ""
        except Halt as error:
            halt = str(error)
        shared = self._ranks.gather((self._quarantine.news, halt, not case.parts()))
        self._quarantine.commit(news for news, _, _ in shared)
        if halt := max(halt for _, halt, _ in shared):
            raise Halt(halt)
        parts = case.parts()
        others = (
            f"the other {round(sum(part.size for part in parts)):,}" if all(p.counted for p in parts) else "the rest"
        )
        then = "skipped" if any(empty for _, _, empty in shared) else f"redone with {others}"
        for entry in entries.values():
            message = (
                f"Step {case.step:,}: {describe(entry)} {entry.reason}. It is set aside and the step was {then}. "
                f"{budget}"
            )
            facts: dict[str, Any] = {
                "step": case.step,
                "index": entry.index,
                "name": entry.name,
                "reason": entry.reason,
            }
            self._journal.record("quarantined", message, own=True, reproduction=case.reproduction, **facts)
