"""What a session writes into the step log."""

from __future__ import annotations

from onward.data.cursor import LoadedBatch
from onward.rundir.records import Records


def note_samples(records: Records, step: int, batches: list[LoadedBatch]) -> None:
    """Writes them at once, so that a step which kills the process is on record, unless a device is behind."""
    log = records.step_log
    for loaded in batches:
        name_of = (lambda slot: loaded.sample_id(slot).name) if loaded.cursor.has_names else None  # noqa: B023
        if loaded.indices is None:
            log.note_labels(step, [((label := loaded.label()).index, label.name)])
        elif not log.note_indices(step, loaded.cursor.source_id, loaded.indices, name_of):
            log.note_labels(step, [(one.index, one.name) for one in map(loaded.sample_id, range(len(loaded.indices)))])
    log.flush(waits_from=step - 1)
