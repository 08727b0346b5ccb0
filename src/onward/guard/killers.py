"""The careful attempt: finding the sample that kills the process, one death at a time."""

from __future__ import annotations

from collections.abc import Iterator

from onward.guard.examination import Culprit
from onward.guard.parts import Limit, Member, Part, cycled
from onward.guard.trial import Trial
from onward.record.pulse import Death, Pulse


def convicted(members: list[Member], deaths: list[Death], step: int) -> list[Culprit]:
    """The suspects under which earlier attempts died, as the supervisor passed them on."""
    culprits = []
    for death in deaths:
        number, _, sample = death["slot"].partition(":")
        if int(number) >= len(members):
            continue
        member = members[int(number)]
        if number in member.dropped_pieces or (sample and int(sample) not in member.kept_slots()):
            continue
        label = member.delivery.sample_label(int(sample)) if sample and member.delivery else member.label(step)
        culprits.append(Culprit(member, label, death["slot"], death["reason"], blames_model=False))
    return culprits


def try_each(trial: Trial, members: list[Member], limit: Limit, pulse: Pulse, call: int) -> None:
    """If this returns, no sample kills by itself. If not, the supervisor finds the suspect's name in the pulse."""
    for member in members:
        for slot, parts in _suspects(trial, member, limit):
            pulse.note_suspect({"slot": slot, "call": call})
            trial.probe(parts)
            pulse.note_suspect(None)


def _suspects(trial: Trial, member: Member, limit: Limit) -> Iterator[tuple[str, list[Part]]]:
    """Another batch goes first, with nobody under suspicion: a step that dies whatever its data blames no sample."""
    other = next(member.delivery.others(), None) if member.delivery and member.rebuild else None
    if other is not None and member.rebuild is not None:
        trial.probe(member.parts_of_batch(member.rebuild(other.batch), other.count, limit))
    if member.samples is None:
        if parts := member.parts(limit):
            yield str(member.number), parts
        return
    filler = (other.samples() if other else None) or []
    slots = member.kept_slots()
    for slot in slots:
        own = [member.samples[slot]]
        try:
            parts = member.parts_of_samples(own + cycled(filler or own, len(slots) - 1), limit)
        except Exception:  # the filler's shapes are not this batch's
            parts = member.parts_of_samples(own * len(slots), limit)
        yield f"{member.number}:{slot}", parts
