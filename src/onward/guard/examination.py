"""Deciding whose fault a step is that has failed twice: some samples', the model's or the code's."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from onward.checkpoint.tracked import Tracked
from onward.feed.base import Label
from onward.guard import bisection, origin
from onward.guard.bounds import OutOfRange, place_of
from onward.guard.faults import Fault, Kind
from onward.guard.parts import Limit, Member, Part, cycled
from onward.guard.trial import Outcome, Trial

_SEARCH_TRIES = 14


class Verdict(enum.IntEnum):
    """From the mildest to the gravest. Among ranks, the gravest holds."""

    HEALTHY = enum.auto()
    """This rank's batches pass by themselves."""
    UNEXPLAINED = enum.auto()
    """It fails, but no part of it can be blamed. The step is skipped."""
    NEEDS_FULL_BATCH = enum.auto()
    """It fails only because the quarantine has made it smaller."""
    BAD_SAMPLES = enum.auto()
    DIVERGED = enum.auto()
    BUG = enum.auto()


@dataclass(frozen=True)
class Culprit:
    member: Member
    label: Label
    slot: str
    """In member 2, "2:17" is a sample, "2/0/1" a piece from `split`, and "2" the whole batch."""
    reason: str
    blames_model: bool


@dataclass
class Finding:
    verdict: Verdict
    fault: Fault | None = None
    culprits: list[Culprit] = field(default_factory=list)
    where: str = ""
    unchecked: bool = False
    """There was no other batch to show that the model is sound."""


@dataclass
class Examination:
    trial: Trial
    tracked: Tracked
    step: int
    limit: Limit
    sick_norm: float
    """If known good samples have a gradient this large, it is the model that fails on the others."""
    last_healthy: list[Any]

    def of(self, members: list[Member]) -> Finding:
        findings = []
        for member in members:
            if (parts := member.parts(self.limit)) and (fault := self.trial.probe(parts).fault):
                findings.append(self._of_member(member, fault))
                if findings[-1].verdict >= Verdict.DIVERGED:
                    return findings[-1]
        worst = max(findings, key=lambda finding: finding.verdict, default=Finding(Verdict.HEALTHY))
        worst.culprits = [culprit for finding in findings for culprit in finding.culprits]
        return worst

    def _of_member(self, member: Member, fault: Fault) -> Finding:
        if member.samples is not None and not member.dropped_pieces:
            return self._by_samples(member, member.samples, fault)
        return self._by_pieces(member, fault)

    def _everything_fails(self, member: Member, fault: Fault) -> Finding:
        if fault.kind is not Kind.NON_FINITE:
            return Finding(Verdict.BUG, fault)
        own = any(origin.in_input(part.batch) for part in member.parts(self.limit))
        if own and not all(origin.in_input(batch) for batch in self._other_batches(member)):
            # Only this batch holds a NaN. Others fail too if loss_fn takes its data from a closure.
            reason = f"{fault.text}, first seen {origin.in_input(member.batch)}"
            return Finding(
                Verdict.BAD_SAMPLES,
                fault,
                [Culprit(member, member.label(self.step), str(member.number), reason, False)],
            )
        return Finding(Verdict.DIVERGED, fault, where=self._where(member.parts(self.limit), fault))

    def _where(self, parts: list[Part], fault: Fault) -> str:
        if fault.kind is not Kind.NON_FINITE:
            return ""
        batches = parts[0].batch if len(parts) == 1 else [part.batch for part in parts]
        where = origin.locate(self.tracked, batches, lambda: self.trial.probe(parts), in_gradient=fault.in_gradient)
        return "" if where == "in the loss" and "buffer" in fault.text else where

    def _culprit(self, member: Member, label: Label, slot: str, parts: list[Part], fault: Fault) -> Culprit:
        where = self._where(parts, fault)
        blames_model = fault.kind is Kind.NON_FINITE and not where.startswith(origin.IN_THE_INPUT)
        reason = fault.text + (f", first seen {where}" if where else "")
        if isinstance(fault.error, OutOfRange) and ":" not in slot:  # no sample can be named, but a row can
            reason += f", at {place}" if (place := place_of(fault.error.value, member.batch)) else ""
        return Culprit(member, label, slot, reason, blames_model)

    def _blame(
        self, member: Member, fault: Fault, culprits: list[Culprit], good: Outcome | None, most: bool
    ) -> Finding:
        """A model on the edge of overflow fails on some samples only, and they are innocent."""
        if all(culprit.blames_model for culprit in culprits) and (most or (good and good.norm > self.sick_norm)):
            return self._everything_fails(member, fault)
        return Finding(Verdict.BAD_SAMPLES, fault, culprits, unchecked=good is None)

    def _by_samples(self, member: Member, samples: list[Any], fault: Fault) -> Finding:
        """Each probe is filled up to the batch's size with good samples, so that its size is never why it fails."""
        delivery, slots = member.delivery, member.kept_slots()
        assert delivery is not None
        full = delivery.full_count or len(slots)
        size = full if member.padded else len(slots)

        def parts_of(chosen: Sequence[int], filler: Sequence[Any], count: int = size) -> list[Part]:
            own = [samples[slot] for slot in chosen]
            try:
                return member.parts_of_samples(own + cycled(filler or own, count - len(own)), self.limit)
            except Exception:  # the filler's shapes are not this batch's
                return member.parts_of_samples(cycled(own, count), self.limit)

        def fault_of(chosen: Sequence[int], filler: Sequence[Any] = ()) -> Fault | None:
            found = self.trial.probe(parts_of(chosen, filler)).fault
            return None if found and found.kind is Kind.MEMORY and fault.kind is not Kind.MEMORY else found

        if size < full and fault.kind is Kind.ERROR and not self.trial.probe(parts_of(slots, (), full)).fault:
            member.padded = True
            return Finding(Verdict.NEEDS_FULL_BATCH, fault)
        filler, good = self._good_samples(member, size)
        if good is None:
            if (passing := bisection.passing_part(slots, lambda some: bool(fault_of(some)), _SEARCH_TRIES)) is None:
                return self._everything_fails(member, fault)
            filler, good = [samples[slot] for slot in passing], self.trial.probe(parts_of(passing, ()))
        guilty = bisection.culprits(slots, lambda some: bool(fault_of(some, filler)))
        culprits = [
            self._culprit(member, delivery.sample_label(slot), f"{member.number}:{slot}", parts_of([slot], filler), own)
            for slot in guilty
            if (own := fault_of([slot], filler))
        ]
        if not culprits:
            sick = fault.kind is Kind.NON_FINITE and good.norm > self.sick_norm
            return self._everything_fails(member, fault) if sick else Finding(Verdict.UNEXPLAINED, fault)
        return self._blame(member, fault, culprits, good, most=len(culprits) > max(3, len(slots) // 2))

    def _good_samples(self, member: Member, size: int) -> tuple[list[Any], Outcome | None]:
        assert member.delivery is not None
        for other in member.delivery.others():
            if samples := other.samples():
                outcome = self.trial.probe(member.parts_of_samples(cycled(samples, size), self.limit))
                if outcome.fault is None:
                    return samples, outcome
        return [], None

    def _other_batches(self, member: Member) -> Iterator[Any]:
        others = member.delivery.others() if member.delivery and member.rebuild else iter(())
        found = False
        for other in others:
            assert member.rebuild is not None
            found = True
            yield member.rebuild(other.batch)
        if not found:
            yield from self.last_healthy[:1]

    def _by_pieces(self, member: Member, fault: Fault) -> Finding:
        good, compared = None, False
        for batch in self._other_batches(member):
            compared, outcome = True, self.trial.probe(member.parts_of_batch(batch, None, self.limit))
            if outcome.fault is None:
                good = outcome
                break
        passed: list[Outcome] = []
        bad = self._bad_pieces(member, member.batch, str(member.number), fault, passed)
        good = good or next(iter(passed), None)
        if good is None:
            # With nothing to compare, only a fault that is plainly in the data is put down to it.
            in_data = isinstance(fault.error, OutOfRange) and self.step > 0
            if compared or not (in_data or fault.kind is Kind.NON_FINITE):
                return self._everything_fails(member, fault)
        whole = member.label(self.step)
        culprits = []
        for route, piece, own in bad:
            label = whole if "/" not in route else Label(f"part {route.partition('/')[2]} of {whole.name}")
            culprits.append(self._culprit(member, label, route, member.parts_of_batch(piece, None, self.limit), own))
        return self._blame(member, fault, culprits, good, most=False)

    def _bad_pieces(
        self, member: Member, batch: Any, route: str, fault: Fault, passed: list[Outcome]
    ) -> list[tuple[str, Any, Fault]]:
        """A piece that fails in another way is too small to judge, as one sample is for BatchNorm."""
        whole = [(route, batch, fault)]
        failing, passing = [], []
        for number, (piece, _) in enumerate(member.halves(batch, route)):
            below = f"{route}/{number}"
            if parts := member.parts_of_batch(piece, None, self.limit, below):
                outcome = self.trial.probe(parts)
                if outcome.fault is None:
                    passing.append(outcome)
                elif outcome.fault.resembles(fault):
                    failing.append((below, piece, outcome.fault))
                else:
                    return whole
        passed += passing
        found = [one for below, piece, own in failing for one in self._bad_pieces(member, piece, below, own, passed)]
        return found or whole
