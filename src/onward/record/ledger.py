"""Decisions that outlive the checkpoint that a run resumes from: the quarantine, and changes of course."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from onward.record import lines
from onward.record.lines import AppendLog, Record


class Ledger:
    """An append-only list, synced at each entry. What a full disk holds up travels in the next checkpoint."""

    def __init__(self, path: Path, *, writes: bool = True) -> None:
        self._log = AppendLog(path, durable=True)
        self._writes = writes
        self.records = list(lines.read(path))

    def add(self, *records: Record, force_write: bool = False) -> None:
        self.records.extend(records)
        if self._writes or force_write:
            self._log.append(*records)

    def unwritten(self) -> list[Record]:
        self._log.flush()
        return self._log.unwritten()

    def adopt(self, records: Iterable[Record]) -> None:
        self.add(*(record for record in records if record not in self.records))

    def close(self) -> None:
        self._log.close()


@dataclass(frozen=True)
class Entry:
    """Something that was set aside."""

    index: int | None
    name: str
    step: int
    reason: str
    stage: str = "load"
    """Whether it failed to "load", or failed in the "step"."""
    source: str = ""
    key: str | None = None
    """How its source knows it when it comes round again. None if it cannot be known."""
    slot: str | None = None
    """Where it was within the step."""
    rank: int = 0
    call: int = 0
    """Which `run.step` of the loop's body met it."""
    blames_model: bool = False
    """True if a diverging model could have been the real cause, so that a rollback releases it."""

    def record(self) -> Record:
        return asdict(self)


def standing_entries(records: Iterable[Record]) -> list[Entry]:
    """The entries that no later line has released."""
    names = {field.name for field in fields(Entry)}
    entries: dict[tuple[str, ...], Entry] = {}
    for record in records:
        facts = record.get("released", record)
        if not isinstance(facts, dict) or not isinstance(facts.get("step"), int):
            continue
        known: Record = {"index": None, "name": "", "reason": ""} | {k: v for k, v in facts.items() if k in names}
        entry = Entry(**known)
        identity = tuple(map(str, (entry.source, entry.key, entry.name, entry.step, entry.slot, entry.rank)))
        if "released" in record:
            entries.pop(identity, None)
        else:
            entries[identity] = entry
    return list(entries.values())


def release(entry: Entry) -> Record:
    return {"released": entry.record()}
