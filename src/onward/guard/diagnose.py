"""Deciding whose fault a step is that has failed twice: some samples', the model's or the code's."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from onward.guard import bisection, nan_trace
from onward.guard.faults import Fault, FaultKind
from onward.guard.forward_backward import ForwardBackward, PassResult
from onward.guard.index_checks import OutOfRange, place_of
from onward.guard.micro_batch import Chunk, MicroBatch, cycled
from onward.rundir.quarantine import SampleId
from onward.rundir.rollback_log import ChunkLimit
from onward.state.tracked import Tracked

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
    """A sample or a piece of a batch that fails by itself."""

    micro_batch: MicroBatch
    label: SampleId
    slot: str
    """In member 2, "2:17" is a sample, "2/0/1" a piece from `split`, and "2" the whole batch."""
    reason: str
    blames_model: bool


@dataclass
class Finding:
    """A verdict, with the fault and the culprits behind it."""

    verdict: Verdict
    fault: Fault | None = None
    culprits: list[Culprit] = field(default_factory=list)
    where: str = ""
    unchecked: bool = False
    """There was no other batch to show that the model is sound."""


@dataclass
class Diagnoser:
    """Probes the pieces of a failed step on this rank, to find whose fault it is."""

    passes: ForwardBackward
    tracked: Tracked
    step: int
    limit: ChunkLimit
    sick_norm: float
    """If known good samples have a gradient this large, it is the model that fails on the others."""
    last_healthy: list[Any]

    def of(self, micro_batches: list[MicroBatch]) -> Finding:
        findings = []
        for micro_batch in micro_batches:
            if (chunks := micro_batch.chunks(self.limit)) and (fault := self.passes.probe(chunks).fault):
                findings.append(self._of_micro_batch(micro_batch, fault))
                if findings[-1].verdict >= Verdict.DIVERGED:
                    return findings[-1]
        worst = max(findings, key=lambda finding: finding.verdict, default=Finding(Verdict.HEALTHY))
        worst.culprits = [culprit for finding in findings for culprit in finding.culprits]
        return worst

    def _of_micro_batch(self, micro_batch: MicroBatch, fault: Fault) -> Finding:
        if micro_batch.samples is not None and not micro_batch.dropped_pieces:
            return self._by_samples(micro_batch, micro_batch.samples, fault)
        return self._by_pieces(micro_batch, fault)

    def _everything_fails(self, micro_batch: MicroBatch, fault: Fault) -> Finding:
        if fault.kind is not FaultKind.NON_FINITE:
            return Finding(Verdict.BUG, fault)
        own = any(nan_trace.in_input(chunk.batch) for chunk in micro_batch.chunks(self.limit))
        if own and not all(nan_trace.in_input(batch) for batch in self._other_batches(micro_batch)):
            # Only this batch holds a NaN. Others fail too if loss_fn takes its data from a closure.
            reason = f"{fault.text}, first seen {nan_trace.in_input(micro_batch.batch)}"
            return Finding(
                Verdict.BAD_SAMPLES,
                fault,
                [Culprit(micro_batch, micro_batch.label(self.step), str(micro_batch.number), reason, False)],
            )
        return Finding(Verdict.DIVERGED, fault, where=self._where(micro_batch.chunks(self.limit), fault))

    def _where(self, chunks: list[Chunk], fault: Fault) -> str:
        if fault.kind is not FaultKind.NON_FINITE:
            return ""
        batches = chunks[0].batch if len(chunks) == 1 else [chunk.batch for chunk in chunks]
        where = nan_trace.locate(
            self.tracked, batches, lambda: self.passes.probe(chunks), in_gradient=fault.in_gradient
        )
        return "" if where == "in the loss" and "buffer" in fault.text else where

    def _culprit(
        self, micro_batch: MicroBatch, label: SampleId, slot: str, chunks: list[Chunk], fault: Fault
    ) -> Culprit:
        where = self._where(chunks, fault)
        blames_model = fault.kind is FaultKind.NON_FINITE and not where.startswith(nan_trace.IN_THE_INPUT)
        reason = fault.text + (f", first seen {where}" if where else "")
        if isinstance(fault.error, OutOfRange) and ":" not in slot:  # no sample can be named, but a row can
            reason += f", at {place}" if (place := place_of(fault.error.value, micro_batch.batch)) else ""
        return Culprit(micro_batch, label, slot, reason, blames_model)

    def _blame(
        self, micro_batch: MicroBatch, fault: Fault, culprits: list[Culprit], good: PassResult | None, most: bool
    ) -> Finding:
        """Blames the culprits, unless the model is so near overflow that it fails on innocent samples."""
        if all(culprit.blames_model for culprit in culprits) and (most or (good and good.norm > self.sick_norm)):
            return self._everything_fails(micro_batch, fault)
        return Finding(Verdict.BAD_SAMPLES, fault, culprits, unchecked=good is None)

    def _by_samples(self, micro_batch: MicroBatch, samples: list[Any], fault: Fault) -> Finding:
        """Bisects the samples. Each probe is filled up with good ones, so that its size is never why it fails."""
        loaded, slots = micro_batch.loaded, micro_batch.kept_slots()
        assert loaded is not None
        full = loaded.full_count or len(slots)
        size = full if micro_batch.padded else len(slots)

        def chunks_of(chosen: Sequence[int], filler: Sequence[Any], count: int = size) -> list[Chunk]:
            own = [samples[slot] for slot in chosen]
            try:
                return micro_batch.chunks_of_samples(own + cycled(filler or own, count - len(own)), self.limit)
            except Exception:  # the filler's shapes are not this batch's
                return micro_batch.chunks_of_samples(cycled(own, count), self.limit)

        def fault_of(chosen: Sequence[int], filler: Sequence[Any] = ()) -> Fault | None:
            found = self.passes.probe(chunks_of(chosen, filler)).fault
            return None if found and found.kind is FaultKind.MEMORY and fault.kind is not FaultKind.MEMORY else found

        if size < full and fault.kind is FaultKind.ERROR and not self.passes.probe(chunks_of(slots, (), full)).fault:
            micro_batch.padded = True
            return Finding(Verdict.NEEDS_FULL_BATCH, fault)
        filler, good = self._good_samples(micro_batch, size)
        if good is None:
            if (passing := bisection.passing_part(slots, lambda some: bool(fault_of(some)), _SEARCH_TRIES)) is None:
                return self._everything_fails(micro_batch, fault)
            filler, good = [samples[slot] for slot in passing], self.passes.probe(chunks_of(passing, ()))
        guilty = bisection.culprits(slots, lambda some: bool(fault_of(some, filler)))
        culprits = [
            self._culprit(
                micro_batch, loaded.sample_id(slot), f"{micro_batch.number}:{slot}", chunks_of([slot], filler), own
            )
            for slot in guilty
            if (own := fault_of([slot], filler))
        ]
        if not culprits:
            sick = fault.kind is FaultKind.NON_FINITE and good.norm > self.sick_norm
            return self._everything_fails(micro_batch, fault) if sick else Finding(Verdict.UNEXPLAINED, fault)
        return self._blame(micro_batch, fault, culprits, good, most=len(culprits) > max(3, len(slots) // 2))

    def _good_samples(self, micro_batch: MicroBatch, size: int) -> tuple[list[Any], PassResult | None]:
        assert micro_batch.loaded is not None
        for other in micro_batch.loaded.others():
            if samples := other.samples():
                result = self.passes.probe(micro_batch.chunks_of_samples(cycled(samples, size), self.limit))
                if result.fault is None:
                    return samples, result
        return [], None

    def _other_batches(self, micro_batch: MicroBatch) -> Iterator[Any]:
        others = micro_batch.loaded.others() if micro_batch.loaded and micro_batch.rebuild else iter(())
        found = False
        for other in others:
            assert micro_batch.rebuild is not None
            found = True
            yield micro_batch.rebuild(other.batch)
        if not found:
            yield from self.last_healthy[:1]

    def _by_pieces(self, micro_batch: MicroBatch, fault: Fault) -> Finding:
        good, compared = None, False
        for batch in self._other_batches(micro_batch):
            compared, result = True, self.passes.probe(micro_batch.chunks_of_batch(batch, None, self.limit))
            if result.fault is None:
                good = result
                break
        passed: list[PassResult] = []
        bad = self._bad_pieces(micro_batch, micro_batch.batch, str(micro_batch.number), fault, passed)
        good = good or next(iter(passed), None)
        if good is None:
            # With nothing to compare, only a fault that is plainly in the data is put down to it.
            in_data = isinstance(fault.error, OutOfRange) and self.step > 0
            if compared or not (in_data or fault.kind is FaultKind.NON_FINITE):
                return self._everything_fails(micro_batch, fault)
        whole = micro_batch.label(self.step)
        culprits = []
        for route, piece, own in bad:
            label = whole if "/" not in route else SampleId(f"part {route.partition('/')[2]} of {whole.name}")
            culprits.append(
                self._culprit(micro_batch, label, route, micro_batch.chunks_of_batch(piece, None, self.limit), own)
            )
        return self._blame(micro_batch, fault, culprits, good, most=False)

    def _bad_pieces(
        self, micro_batch: MicroBatch, batch: Any, route: str, fault: Fault, passed: list[PassResult]
    ) -> list[tuple[str, Any, Fault]]:
        """Returns the smallest pieces that fail alike. One that fails otherwise is too small, as for BatchNorm."""
        whole = [(route, batch, fault)]
        failing, passing = [], []
        for number, (piece, _) in enumerate(micro_batch.halves(batch, route)):
            below = f"{route}/{number}"
            if chunks := micro_batch.chunks_of_batch(piece, None, self.limit, below):
                result = self.passes.probe(chunks)
                if result.fault is None:
                    passing.append(result)
                elif result.fault.resembles(fault):
                    failing.append((below, piece, result.fault))
                else:
                    return whole
        passed += passing
        found = [
            one for below, piece, own in failing for one in self._bad_pieces(micro_batch, piece, below, own, passed)
        ]
        return found or whole
