"""The samples and batches that a run has set aside, and the budget for them."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from onward.errors import Halt
from onward.policy import Policy
from onward.rundir.decision_log import DecisionLog, QuarantineEntry, entries_in, release
from onward.rundir.jsonl import Record
from onward.rundir.layout import Folder
from onward.utils import units


def describe(entry: QuarantineEntry) -> str:
    if entry.index is None or entry.name.startswith("batch "):
        return entry.name
    return f"sample {entry.index:,}" + ("" if entry.name == str(entry.index) else f" ({entry.name})")


class Quarantine:
    def __init__(self, folder: Folder, policy: Policy, *, writes: bool = True) -> None:
        self._folder, self._policy = folder, policy
        self.decision_log = DecisionLog(folder.quarantine, writes=writes)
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
        """Whether the sample is left out of what is loaded for that step."""
        return any(first <= step < until for first, until in self._excluded_from[source].get(key or "", ()))

    def found_in_step(self, step: int, call: int, rank: int) -> list[QuarantineEntry]:
        found = self._by_step.get(step, ())
        return [entry for entry in found if entry.stage == "step" and entry.call <= call and entry.rank == rank]

    def has_entries_at(self, step: int) -> bool:
        return step in self._by_step

    def knows(self, source: str, name: str) -> bool:
        return any(entry.source == source and entry.name == name for entry in self.entries)

    def add(self, entries: Sequence[QuarantineEntry], dataset_size: int) -> str:
        """Returns a sentence on the budget, or halts if they would overdraw it."""
        if self._policy.strict:
            found = units.some([f"{describe(entry)} {entry.reason}" for entry in entries])
            raise Halt(
                f"Halted at step {entries[0].step:,}, as the policy is strict: {found}. Mend that, then run again."
            )
        source = entries[0].source
        held = {entry.key or entry.name: entry for entry in [*self.entries, *entries] if entry.source == source}
        budget = self._policy.quarantine_budget(dataset_size)
        noun = "batches" if all(entry.is_batch for entry in held.values()) else "samples"
        if len(held) > budget:
            raise Halt(
                f"Halted at step {entries[0].step:,}: {len(held):,} {noun} are bad, and only {budget:,} may be set "
                f"aside. That is a fault in the data, not bad luck.\n{summarise(held.values())}\nMend the data and "
                f"run `onward quarantine {self._folder.path} --clear`, or raise Policy(quarantine_share=...); then "
                "run again."
            )
        self.news += entries
        for entry in entries:
            self._index(entry)
        return f"That is {len(held):,} of the {budget:,} {'batches ' * (noun == 'batches')}that may be set aside."

    def commit(self, news_by_rank: Iterable[Sequence[QuarantineEntry]]) -> None:
        """Makes every rank's finds durable. Called on all ranks at once."""
        own, self.news = self.news, []
        found = [entry for news in news_by_rank for entry in news]
        self.decision_log.add(*(entry.to_dict() for entry in found))
        for entry in found:
            if entry not in own:
                self._index(entry)

    def release(self, entries: Iterable[QuarantineEntry], until: int | None = None) -> None:
        self.decision_log.add(*(release(entry, until) for entry in entries))
        self._reindex()

    def adopt(self, records: Iterable[Record]) -> None:
        self.decision_log.adopt(records)
        self._reindex()


def summarise(entries: Iterable[QuarantineEntry]) -> str:
    """The commonest reasons. Those that differ only in numbers and paths count as one."""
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
