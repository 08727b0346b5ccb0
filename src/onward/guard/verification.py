"""Checking a resume: a step that runs a second time must do what it did the first time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
import xxhash
from torch.nn.parameter import is_lazy

from onward.guard.audit import Outcome
from onward.rundir.decision_log import DecisionLog
from onward.rundir.journal import Journal
from onward.rundir.layout import Folder
from onward.rundir.step_log import StepLog, StepRecord
from onward.state import devices
from onward.state.tracked import Tracked
from onward.utils import digests, jsonl, pytree

_PROBED = 256
_ROUNDING = {"loss": 1e-2, "norm": 1e-1, "gradient": 1e-1, "weights": 1e-2}
"""The relative differences that kernels which add up in another order may cause, in a first step and half precision."""
_WITHOUT_EVIDENCE = 1e-3
"""The share of that which counts as rounding where nothing shows the kernels to be at fault."""
_SPREADS = 1000
"""How many times the difference between two passes from one state still counts as rounding."""
_NAMES = {"loss": "the loss", "norm": "the gradient norm"}
_UNTRACKED = "Something that the step depends on is not stored, or was edited; `onward drill` helps to find it"


def _probe(tensor: torch.Tensor | None) -> float:
    """Returns a number that follows a few hundred of the tensor's elements."""
    if tensor is None or is_lazy(tensor) or tensor.is_sparse or tensor.is_complex():
        return math.nan
    values = pytree.plain_tensors(tensor)[0].detach()
    if values.element_size() == 1:
        return math.nan
    if values.is_contiguous() and (values.ndim != 1 or values.numel() > _PROBED):
        values = values.as_strided([min(values.numel(), _PROBED)], [1])
    return torch.linalg.vector_norm(values if values.is_cpu else values.cpu(), dtype=torch.float64).item()  # type: ignore[no-any-return]


def _digest_on_devices(batches: list[Any]) -> int:
    held = [one for _, one in pytree.arrays(batches) if not getattr(one, "is_cpu", True)]
    draws = [torch.get_device_module(one).get_rng_state(one) for one in devices.holding_the_model()]
    return int(digests.of([digests.on_their_devices(dict(enumerate(held))), draws])[:8], 16)


class Verification:
    """Writes each step's fingerprint, and after a resume compares it with the one that is already there."""

    def __init__(
        self,
        folder: Folder,
        log: StepLog,
        rank: int,
        tracked: Tracked,
        journal: Journal,
        decision_logs: Sequence[DecisionLog],
    ) -> None:
        self._log, self._rank = log, rank
        self._earlier: dict[int, StepRecord] = {}
        self._at_once = self.is_compared = False
        """The second is whether the present step is a replay, or the first that a resume would replay."""
        self._folder, self._first_rank, self._tracked, self._journal = folder, rank == 0, tracked, journal
        self._quarantine, self._rollback_log = decision_logs
        self._now = StepRecord(0, rank)
        self._before: StepRecord | None = None
        self._comparing = False
        self._matched = self._steps_at_no_rate = 0
        self._extended = False
        """Whether a run that had finished is training on, and has yet to show a rate."""
        self.may_differ = False
        """Whether an edit has been announced that may or may not change the coming steps."""
        self._on_device = False
        journal.listeners.append(self._hear)

    def expect_replay(self) -> None:
        """Is called when a resume or a rollback has chosen its checkpoint."""
        self._comparing, self._earlier = True, {}

    def begin(self, step: int) -> None:
        """Starts the step log anew, and takes from it what the coming steps did the first time."""
        self._earlier = self._earlier | self._log.earlier(step) if self._comparing else {}
        self._log.begin(step)
        if not self._comparing:
            self._log.replace_earlier()

    def recall(self, step: int, fingerprint: bytes) -> None:
        (record := StepRecord(step, self._rank)).take(fingerprint)
        self._earlier |= {} if record.quarantine_lines is None else {step: record}

    def _hear(self, event: dict[str, Any]) -> None:
        if event["event"] == "inexact" or event.get("what") in ("settings", "model", "data", "seed"):
            self.stop_comparing()

    def stop_comparing(self) -> None:
        """Drops the fingerprints, for a run that has gone another way than the earlier attempt."""
        if self._comparing:
            self._comparing, self._before, self._earlier = False, None, {}
            self._log.replace_earlier()

    def note_extension(self) -> None:
        """Notes that a run that had finished is training on."""
        self._extended = True

    @property
    def latest(self) -> StepRecord:
        return self._now

    def watch_parameters(self) -> None:
        self._on_device = any(not one.is_cpu for one in self._probed)

    @property
    def _probed(self) -> list[torch.Tensor]:
        """The last trained parameter of each optimizer, which a step may change for another."""
        found: list[torch.Tensor] = []
        for handler in self._tracked.optimizers:
            held = (one for group in reversed(handler.target.param_groups) for one in reversed(group["params"]))
            found += itertools.islice((one for one in held if one.requires_grad), 1)
        return found

    def compares(self, step: int) -> bool:
        return step in self._earlier

    def before_body(self, step: int, sampled: list[int], batches: list[Any], *, at_once: bool) -> None:
        """Takes the batches and their digests. With `at_once` each part is written as it comes."""
        samples = sampled[0] if len(sampled) == 1 else hash(tuple(sampled)) % 2**64
        self._now, self._at_once = StepRecord(step, self._rank, batch=samples), at_once
        self._before = self._earlier.pop(step, None)
        self.is_compared = at_once or self._before is not None
        if self._before is None and self._matched:
            self._note_verified()
        if self._before is not None and self._before.batch != samples and not self._is_outdated(data_only=True):
            self._report(
                "the batch differs",
                "The data depends on something that a resume does not restore, such as the clock, an iterator or an "
                "unseeded generator, or it has changed",
            )
        if at_once and self._on_device:
            self._now.on_device = _digest_on_devices(batches)
            if not self._matched and self._before and self._before.on_device and self._difference("on_device"):
                self._report("the batch or the random state on the device differs", _UNTRACKED)
        self._write()

    def _is_outdated(self, *, data_only: bool = False) -> bool:
        """Tells whether a decision that was made since the earlier fingerprint has changed its step."""
        assert self._before is not None
        before = self._before
        for record in [
            *self._quarantine.records[before.quarantine_lines :],
            *self._rollback_log.records[before.rollback_lines :],
        ]:
            kind = record.get("kind")
            if kind in ("cut", "rewind") and all(first > before.step for first, _ in record.get("skip", ())):
                continue
            if kind == "rollback" and record.get("first_skipped") is None and data_only:
                continue  # it replays the same batches, without the accident
            later = record.get("until", record.get("step", 0)) > before.step
            if kind in ("rollback", "withdrawn", "rewind") or not (later or kind == "retry"):
                return True
        return False

    def _write(self) -> None:
        now = self._log.unfinished = self._now
        now.quarantine_lines, now.rollback_lines = len(self._quarantine.records), len(self._rollback_log.records)
        if self._at_once:
            self._log.flush()

    def note_pass(self, loss: float, norm: float) -> bool:
        """Takes the results of the step's first forward and backward pass. Returns whether they have changed.

        They are NaN if they have not been waited for.
        """
        now = self._now
        now.loss, now.norm, now.rate = loss, norm, self._rate()
        if math.isnan(loss):
            self._log.expect_late(now)
        if not self.is_compared:
            return False
        now.random = xxhash.xxh32_intdigest(torch.default_generator.get_state().numpy().data)
        now.gradient = math.nan if self._on_device else sum(_probe(one.grad) for one in self._probed[:1])
        return bool(self._difference("loss", "norm", "gradient"))

    def judge_pass(self, twice: tuple[Outcome, Outcome] | None) -> None:
        """Reports any difference. `twice` has the results of two passes, if it was tried whether they repeat."""
        self._compare_rate()
        if name := self._difference("loss", "norm", "gradient"):
            self._judge(name, twice)
        self._write()

    def note_update(self, *, rehearsing: bool) -> None:
        """A rehearsal ends with the step's first update, so it and its replay probe the weights there."""
        rehearsed = self._before is not None and self._before.weights < 0
        if (rehearsing or rehearsed) and not self._on_device and math.isnan(self._now.weights):
            self._now.weights = -1 - sum(map(_probe, self._probed))

    def after_body(self, by_hand: tuple[float | None, float] | None = None) -> None:
        """Takes the loss and the norm of a step that was made by hand.

        The weights are probed in the step after a checkpoint. Later ones show in the next step's loss or norm.
        """
        now = self._now
        if by_hand:
            now.loss, now.norm, now.rate = math.nan if by_hand[0] is None else by_hand[0], by_hand[1], self._rate()
        if self._on_device:  # a probe waits for it
            wanted = bool(by_hand) and self.is_compared
        else:
            wanted = self.is_compared or (math.isnan(now.loss) and math.isnan(now.norm))
        if wanted and math.isnan(now.weights):
            now.weights = sum(map(_probe, self._probed))
        if self._before is not None:
            if by_hand and not self._difference("loss"):
                self._compare_rate()
            if name := self._difference("loss", "norm", "weights"):
                self._judge(name, None)
        if self._extended:
            self._warn_of_no_rate()
        self._matched += self._before is not None
        self._before, self._at_once, self.is_compared = None, False, False
        self._write()

    def note_result(self, *, applied: bool) -> None:
        self._now.applied = applied and self._now.applied is not False
        self._log.note_result(self._now)

    def _warn_of_no_rate(self) -> None:
        """Warns if a schedule that ran out with the finished run stays at 0 in the steps that have been added."""
        self._steps_at_no_rate = self._steps_at_no_rate + 1 if self._now.rate == 0 else 0
        self._extended = self._steps_at_no_rate > 0
        if self._steps_at_no_rate == 2:
            message = (
                f"Step {self._now.step:,}: the learning rate is 0, as the schedule left it when the run finished, so "
                "the added steps train nothing. Make the schedule as long as the run now is."
            )
            self._journal.record("warning", message, step=self._now.step)

    def _rate(self) -> float:
        known = []
        for handler in self._tracked.optimizers:
            for group in handler.target.param_groups:
                if (rate := group.get("lr")) is not None and getattr(rate, "is_cpu", True):
                    known.append(float(rate))
        return math.fsum(known) if known else math.nan

    def _difference(self, *names: str) -> str:
        """Returns the first of these numbers that was finite both times, and is not what it was."""
        if self._before is not None and self._is_outdated():
            self._before = None
        if (before := self._before) is None:
            return ""
        pairs = ((name, getattr(before, name), getattr(self._now, name)) for name in names)
        return next((name for name, old, new in pairs if math.isfinite(old + new) and old != new), "")

    def _compare_rate(self) -> None:
        if self._difference("rate") and self._before is not None:
            several = sum(len(handler.target.param_groups) for handler in self._tracked.optimizers) > 1
            self._report(
                f"the {'sum of the learning rates' if several else 'learning rate'} is {self._now.rate:.9g}, not "
                f"{self._before.rate:.9g}",
                "It comes from something that is not stored, such as an iterator or the clock, or it was edited",
            )

    def _tolerance(self, name: str, twice: tuple[Outcome, Outcome] | None) -> float:
        """Returns the relative difference that is put down to the kernels."""
        most, repeats = _ROUNDING[name], twice and twice[0].digest == twice[1].digest
        loose = self._on_device and not devices.are_deterministic()
        if repeats is not False and not loose:
            return 0.0 if repeats else _WITHOUT_EVIDENCE * (most / 100 if name == "weights" else most)
        if self._matched or (loose and devices.are_chosen_by_timing()):
            return most  # the weights may have parted by rounding already, or these are other kernels
        if twice is None:
            return most / 10 if name in _NAMES else most  # each is a sum in which rounding mostly cancels
        first, second = (one.loss if name == "loss" else one.norm for one in twice)
        spread = abs(first - second) / (abs(second) or 1) if name in _NAMES else 1.0
        return min(most, _WITHOUT_EVIDENCE * most + _SPREADS * spread)

    def _judge(self, name: str, twice: tuple[Outcome, Outcome] | None) -> None:
        assert self._before is not None
        old, new = getattr(self._before, name), getattr(self._now, name)
        if math.isclose(old, new, rel_tol=self._tolerance(name, twice)):
            self._blame_kernels()
            return
        what = f"{_NAMES[name]} is {new:.9g}, not {old:.9g}" if name in _NAMES else f"the step leaves other {name}"
        if self._before.random and self._before.random != self._now.random:
            what += ", and torch's random state differs"
        self._report(what.replace("other gradient", "other gradients"), _UNTRACKED)

    def _report(self, what: str, cause: str) -> None:
        step = self._now.step
        reason = f"step {step:,} has gone another way than before the resume. In it {what}. {cause}"
        if not self.may_differ:
            self._journal.inexact(reason, step, own=True, cause="replay")
        self.stop_comparing()

    def _blame_kernels(self) -> None:
        """Says that the kernels are not deterministic, once in a run's life, since every restart would show it."""
        told = not self._first_rank
        with suppress(OSError):
            told = told or any(event.get("cause") == "kernels" for event in jsonl.read(self._folder.journal))
        if not told:
            self._journal.inexact(
                f"step {self._now.step:,} differs from its first run, though only by rounding, as it does when "
                "kernels are not deterministic. Two unbroken runs would then differ as much. For the same bits, use "
                "`onward run --deterministic` or onward.seed(n, deterministic=True). This is not said again",
                self._now.step,
                cause="kernels",
            )
        self.stop_comparing()

    def _note_verified(self) -> None:
        if self._comparing:
            self._journal.record("verified", step=self._now.step, steps=self._matched)
        self._matched = 0
