"""The careful attempt: finding the sample that kills the process, one death at a time."""

from __future__ import annotations

from collections.abc import Iterator

from onward.guard.diagnose import Culprit
from onward.guard.forward_backward import ForwardBackward
from onward.guard.micro_batch import Chunk, ChunkLimit, MicroBatch, cycled
from onward.rundir.heartbeat import Death, Heartbeat


def known_culprits(micro_batches: list[MicroBatch], deaths: list[Death], step: int) -> list[Culprit]:
    """The suspects under which earlier attempts died, as the supervisor passed them on."""
    culprits = []
    for death in deaths:
        number, _, sample = death["slot"].partition(":")
        if int(number) >= len(micro_batches):
            continue
        micro_batch = micro_batches[int(number)]
        if number in micro_batch.dropped_pieces or (sample and int(sample) not in micro_batch.kept_slots()):
            continue
        label = micro_batch.loaded.sample_id(int(sample)) if sample and micro_batch.loaded else micro_batch.label(step)
        culprits.append(Culprit(micro_batch, label, death["slot"], death["reason"], blames_model=False))
    return culprits


def try_each(
    passes: ForwardBackward, micro_batches: list[MicroBatch], limit: ChunkLimit, heartbeat: Heartbeat, call: int
) -> None:
    """If this returns, no sample kills by itself. If not, the supervisor finds the suspect's name in the pulse."""
    for micro_batch in micro_batches:
        for slot, chunks in _suspects(passes, micro_batch, limit):
            heartbeat.note_suspect({"slot": slot, "call": call})
            passes.probe(chunks)
            heartbeat.note_suspect(None)


def _suspects(passes: ForwardBackward, micro_batch: MicroBatch, limit: ChunkLimit) -> Iterator[tuple[str, list[Chunk]]]:
    """Another batch goes first, with nobody under suspicion: a step that dies whatever its data blames no sample."""
    other = next(micro_batch.loaded.others(), None) if micro_batch.loaded and micro_batch.rebuild else None
    if other is not None and micro_batch.rebuild is not None:
        passes.probe(micro_batch.chunks_of_batch(micro_batch.rebuild(other.batch), other.count, limit))
    if micro_batch.samples is None:
        if chunks := micro_batch.chunks(limit):
            yield str(micro_batch.number), chunks
        return
    filler = (other.samples() if other else None) or []
    slots = micro_batch.kept_slots()
    for slot in slots:
        own = [micro_batch.samples[slot]]
        try:
            chunks = micro_batch.chunks_of_samples(own + cycled(filler or own, len(slots) - 1), limit)
        except Exception:  # the filler's shapes are not this batch's
            chunks = micro_batch.chunks_of_samples(own * len(slots), limit)
        yield f"{micro_batch.number}:{slot}", chunks
