"""The samples and batches that a run has set aside, and the budget for them."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from onward.errors import Halt
from onward.policy import Policy
from onward.rundir.decision_log import DecisionLog, QuarantineEntry, entries_in, release
from onward.rundir.journal import Journal
from onward.rundir.layout import Folder
from onward.utils import units
from onward.utils.jsonl import Record


@dataclass(frozen=True)
class SampleId:
    """What a sample or a batch is called."""

    name: str
    index: int | None = None
    key: str | None = None
    """What it is known by in later epochs."""


class BadSample(NamedTuple):
    """A sample or a batch to set aside. The last two fields are those of `QuarantineEntry`."""

    id: SampleId
    reason: str
    slot: str | None = None
    blames_model: bool = False


def describe(entry: QuarantineEntry) -> str:
    if entry.index is None or entry.name.startswith("batch "):
        return units.in_one_line(entry.name)
    return f"sample {entry.index:,}" + ("" if entry.name == str(entry.index) else f" ({units.in_one_line(entry.name)})")


class Quarantine:
    """The samples that are left out of training, each from the step at which it was found."""

    def __init__(self, folder: Folder, policy: Policy, journal: Journal, rank: int, decision_log: DecisionLog) -> None:
        self._folder, self._policy, self._journal, self._rank = folder, policy, journal, rank
        self.decision_log = decision_log
        self._events: list[dict[str, Any]] = []
        self.news: list[QuarantineEntry] = []
        """Found by this rank, and not yet told to the others."""
        self.entries: list[QuarantineEntry] = []
        self._excluded_from: dict[str, dict[str, list[tuple[int, float]]]] = {}
        self._by_step: dict[int, list[QuarantineEntry]] = {}
        self._reindex()

    def _reindex(self) -> None:
        self.entries, self._excluded_from, self._by_step = [], {}, {}
        for entry, until in entries_in(self.decision_log.records):
            self._index(entry, until)
        for entry in self.news:
            self._index(entry)

    def _index(self, entry: QuarantineEntry, until: int | None = None) -> None:
        if until is None:
            self.entries.append(entry)
        self._by_step.setdefault(entry.step, []).append(entry)
        if entry.key is not None:
            # The loop's body saw a sample that failed in the step, so in a replay it must see it again.
            span = entry.step + (entry.stage == "step"), math.inf if until is None else until
            self._excluded_from.setdefault(entry.source, {}).setdefault(entry.key, []).append(span)

    def excludes_any(self, source: str) -> bool:
        return source in self._excluded_from

    def excludes(self, source: str, key: str | None, step: int) -> bool:
        """Tells whether the sample is left out of what is loaded for that step."""
        return any(first <= step < until for first, until in self._excluded_from[source].get(key or "", ()))

    def found_in_step(self, step: int, call: int, rank: int) -> list[QuarantineEntry]:
        found = self._by_step.get(step, ())
        return [one for one in found if one.stage == "step" and one.call <= call and one.rank == rank]

    def has_entries_at(self, step: int) -> bool:
        return step in self._by_step

    def knows(self, source: str, name: str) -> bool:
        return any(entry.source == source and entry.name == name for entry in self.entries)

    def add(
        self, found: Sequence[BadSample], step: int, source: str, dataset_size: int, outcome: str,
        call: int | None = None, **facts: Any,
    ) -> None:  # fmt: skip
        """Sets samples aside on this rank, or halts if they would overdraw the budget. `commit` must follow.

        Args:
            found: The samples, with what is wrong with each.
            step: The step that met them.
            source: The id of the source that they come from.
            dataset_size: What the budget is a share of.
            outcome: A sentence that tells the user what became of the step.
            call: Which call of `run.step` they failed in, or None if they are left out when they are loaded.
            **facts: More keys for the journal's events.
        """
        stage = "load" if call is None else "step"
        entries = [
            QuarantineEntry(id.index, id.name, step, reason, stage, source, id.key, slot, self._rank, call or 0, blames)
            for id, reason, slot, blames in found
        ]
        if not entries:
            return
        if self._policy.strict:
            what = units.some([f"{describe(entry)} {entry.reason}" for entry in entries])
            raise Halt(f"Halted at step {step:,}, as the policy is strict: {what}. Mend that, then run again.")
        held = {entry.key or entry.name: entry for entry in [*self.entries, *entries] if entry.source == source}
        budget = self._policy.quarantine_budget(dataset_size)
        noun = "batches" if all(entry.is_batch for entry in held.values()) else "samples"
        if len(held) > budget:
            raise Halt(
                f"Halted at step {step:,}: {len(held):,} {noun} are bad, and only {budget:,} may be set "
                f"aside. That is a fault in the data, not bad luck.\n{summarise(held.values())}\nMend the data and "
                f"run `onward quarantine {self._folder.path} --clear`, or raise the policy's quarantine_share; then "
                "run again."
            )
        self.news += entries
        used = f"That is {len(held):,} of the {budget:,} {'batches ' * (noun == 'batches')}that may be set aside."
        for entry in entries:
            self._index(entry)
            message = f"Step {step:,}: {describe(entry)} {entry.reason}. {outcome} {used}"
            own = {"step": step, "index": entry.index, "name": entry.name, "reason": entry.reason}
            self._events.append({"message": message, **facts, **own})

    def commit(self, news_by_rank: Iterable[Sequence[QuarantineEntry]], *, alone: bool = False) -> None:
        """Makes every rank's new entries durable, and announces this rank's. One that is about to end is `alone`."""
        own, self.news = self.news, []
        found = [entry for news in news_by_rank for entry in news]
        self.decision_log.add(*(entry.to_dict() for entry in found), force_write=alone)
        for entry in found:
            if entry not in own:
                self._index(entry)
        while self._events:
            self._journal.record("quarantined", own=True, **self._events.pop(0))

    def release(self, entries: Iterable[QuarantineEntry], until: int | None = None) -> None:
        self.decision_log.add(*(release(entry, until) for entry in entries))
        self._reindex()

    def hold_from(self, step: int) -> None:
        """Makes later entries hold from this step, since other ranks will meet their samples at other steps."""
        if later := [entry for entry in self.entries if entry.step >= step]:
            moved = [replace(one, step=step, stage="load", slot=None, call=0) for one in later if one.key is not None]
            if moved != later:
                self.decision_log.add(*map(release, later), *(one.to_dict() for one in moved))
                self._reindex()

    def adopt(self, records: Iterable[Record]) -> None:
        self.decision_log.adopt(records)
        self._reindex()


def summarise(entries: Iterable[QuarantineEntry]) -> str:
    """Lists the commonest reasons. Those that differ only in numbers and paths count as one."""
    examples: dict[str, QuarantineEntry] = {}
    counts: Counter[str] = Counter()
    for entry in entries:
        kind = re.sub(r"\S*/\S*|-?\d[\d,.]*", "#", entry.reason)
        examples.setdefault(kind, entry)
        counts[kind] += 1
    return "\n".join(
        f"  {count:,} like {describe(examples[kind])}, which {examples[kind].reason}"
        for kind, count in counts.most_common(5)
    )
