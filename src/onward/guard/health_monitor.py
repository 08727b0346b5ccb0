"""Watching the model's health from step to step: spikes, skipped steps, weights that are not finite."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from onward.distributed import step_sync
from onward.distributed.ranks import Ranks
from onward.distributed.step_sync import ManualFlags
from onward.errors import Halt
from onward.guard.integrity import Integrity
from onward.guard.late import LateChecks
from onward.guard.loss_stats import LossStats
from onward.policy import Policy
from onward.rundir.records import Records
from onward.rundir.rollback_log import Divergence, Rollback, streak
from onward.state.flaws import CheckedCopies
from onward.state.tracked import Tracked
from onward.utils import units
from onward.utils.memory import collector_paused

_SPIKES_APART = 100


class _ManualStep(NamedTuple):
    step: int
    loss: float | None
    refused: str
    examine: Callable[[], dict[str, Any]]


class HealthMonitor:
    """Judges losses and weights from step to step. All ranks call it alike.

    Args:
        on_divergence: Is called, on all ranks, when the run has to roll back.
    """

    def __init__(
        self,
        policy: Policy,
        tracked: Tracked,
        ranks: Ranks,
        records: Records,
        on_divergence: Callable[[Divergence], None],
    ) -> None:
        self._tracked, self._policy, self._journal = tracked, policy, records.journal
        self._comm, self._rollback_log, self._on_divergence = ranks.comm, records.rollback_log, on_divergence
        self.loss_stats: defaultdict[int, LossStats] = defaultdict(LossStats)
        """One for each `run.step` of the loop's body."""
        self._skipped_in_a_row: dict[int, int] = {}
        self.integrity = Integrity(tracked, ranks, records.journal, on_divergence)
        self.late = LateChecks(policy, ranks.comm, records, self._accept_late, on_divergence)
        self._sound_at: int | None = None
        self._reported_nan_at = -_SPIKES_APART
        self._by_hand: _ManualStep | None = None
        self.manual_flags = ManualFlags()
        """What this rank has to say of a step that awaits `judge_by_hand`."""

    def state(self) -> dict[str, Any]:
        return {
            "trends": {call: stats.to_dict() for call, stats in self.loss_stats.items()},
            "skipped": self._skipped_in_a_row,
            "unchecked": sorted(self.integrity.excused),
        }

    def restore(self, state: dict[str, Any], step: int) -> None:
        self.loss_stats = defaultdict(
            LossStats, {call: LossStats.from_dict(stats) for call, stats in state.get("trends", {}).items()}
        )
        self._skipped_in_a_row = dict(state.get("skipped", {}))
        self.integrity.excused |= set(state.get("unchecked", ()))
        self._sound_at = step

    def is_spike(self, call: int, loss: float) -> bool:
        return self._policy.spikes != "ignore" and self.loss_stats[call].is_spike(loss, self._policy.spike_deviations)

    def accepts(
        self,
        step: int,
        call: int,
        loss: float,
        norm: float,
        *,
        spike: bool,
        by_hand: bool = False,
        examine: Callable[[], dict[str, Any]] = dict,
    ) -> bool:
        """Takes note of a finite loss, and says whether its update may be applied. `examine` describes a spike."""
        stats, action = self.loss_stats[call], self._policy.spikes
        if spike and action != "report":
            what = f"the loss jumped to {loss:.4g} from about {stats.mean:.4g}"
            if action == "rollback" or by_hand:  # a step by hand has been applied already
                self.diverged(step, call, what)
            else:
                self.skip(step, call, what)
            return False
        if (
            spike
            and self.is_spike(call, loss)
            and (stats.reported_at is None or step - stats.reported_at >= _SPIKES_APART)
        ):
            stats.reported_at = step
            facts = examine()
            names = [one["name"] for one in facts.get("samples", ())]
            told = f" Its samples begin with {units.some(names[:3])}." if names else ""
            if names and facts["samples"][0].get("worst"):
                told = f" Most of that comes from the sample {units.some(names[:1])}."
            replay = (
                f" To debug it, run the script with ONWARD_REPLAY={facts['reproduction']}"
                if facts.get("reproduction")
                else ""
            )
            message = (
                f"Step {step:,}: the loss jumped to {loss:.4g} from about {stats.mean:.4g}.{told} The step was "
                f"applied; the policy spikes=skip or spikes=rollback would undo such steps.{replay}"
            )
            self._journal.record("spike", message, own=True, step=step, loss=loss, **facts)
        stats.add(step, loss, norm, spike)
        self._skipped_in_a_row.pop(call, None)
        if (flat := stats.flat_start()) is not None:
            message = (
                f"The loss has been exactly {'zero' if flat == 0 else format(flat, '.6g')} for the first {stats.seen} "
                "steps, so nothing is being learnt. Check the ids and targets against the model's sizes, and that the "
                "optimizer holds this model's parameters."
            )
            self._journal.once(f"flat {call}", "warning", message, step=step)
        return True

    def _accept_late(self, step: int, call: int, loss: float, norm: float) -> None:
        self.accepts(step, call, loss, norm, spike=self.is_spike(call, loss))

    def skip(self, step: int, call: int, what: str, *, announce: bool = True) -> bool:
        """Counts a step that is not applied. Returns False if that makes too many in a row."""
        if self._policy.strict:
            raise Halt(f"Halted at step {step:,}, as the policy is strict: {what}.")
        count = self._skipped_in_a_row[call] = self._skipped_in_a_row.get(call, 0) + 1
        if count > self._policy.skips:
            self.diverged(step, call, f"{what}, as in the {count - 1} steps before", since=step - count + 1)
        elif announce:
            message = (
                f"Step {step:,}: {what}. The step was skipped; that is {count} of the {self._policy.skips} that may "
                "be in a row."
            )
            self._journal.record("skipped", message, step=step)
        return count <= self._policy.skips

    def diverged(self, step: int, call: int, what: str, since: int | None = None) -> None:
        onset = self.loss_stats[call].onset(step if since is None else since)
        self._on_divergence(Divergence(step, min(self._comm.all_gather(onset)), what))

    def replays(self, step: int, what: str) -> bool:
        """Has the run train its last steps again as they were, unless a real divergence may need that rollback."""
        recent = streak(self._rollback_log.rollbacks, step, self._policy)
        has_room = not self._policy.strict and len(recent) < self._policy.rollbacks - 1
        if replays := has_room and step > 0 and Rollback(step, None) not in recent:
            self._on_divergence(Divergence(step, None, what))
        return replays

    @collector_paused()
    def check_weights(self, step: int, copies: CheckedCopies | None = None) -> bool:
        """Tells whether the weights are finite after `step` steps, and reports a divergence if not."""
        by_rank = self._comm.all_gather(self._tracked.flaws(copies))
        flaws = {name: flaw for found in by_rank for name, flaw in found.items()}
        if not flaws:
            self._sound_at = step
            return True
        name, flaw = next(iter(flaws.items()))
        others = f", like {units.count(len(flaws) - 1, 'other tensor')}" if len(flaws) > 1 else ""
        what, last = f"{name} became {flaw}{others}", max(0, step - 1)
        # Only in a replay that checks each step is the guilty one known, and known to be no accident.
        is_replayed = any(one.first_skipped is None and one.step >= last for one in self._rollback_log.rollbacks)
        known = is_replayed and self._sound_at is not None and self._sound_at >= last
        onset = min(self._comm.all_gather(min(last, self.loss_stats[0].onset(step)))) if known else None
        self._on_divergence(Divergence(last, onset, what))
        return False

    def stepped_by_hand(
        self, step: int, loss: float | None, refused: str = "", examine: Callable[[], dict[str, Any]] = dict
    ) -> None:
        """Takes the loss of a loop that steps by itself, and why its update was `refused`, for `judge_by_hand`."""
        spike = loss is not None and math.isfinite(loss) and self.is_spike(0, loss)
        self._by_hand = _ManualStep(step, loss, refused, examine)
        self.manual_flags = ManualFlags(loss is None, not math.isfinite(loss or 0), spike, bool(refused))

    def judge_by_hand(self, flags: ManualFlags | None = None) -> bool:
        """Judges any step that awaits it, by the `flags` of all ranks or by a vote. Returns False for a divergence."""
        if self._by_hand is None:
            return True
        (step, loss, refused, examine), own = self._by_hand, self.manual_flags
        self._by_hand, self.manual_flags = None, ManualFlags()
        missing, broken, spiked, any_refused = flags or step_sync.after_manual_step(self._comm, own)
        if any_refused:
            suspect = not broken or bool(own.not_finite)  # the ranks share their gradients, but not their losses
            self._on_divergence(Divergence(step, step, max(self._comm.all_gather(refused)), True, suspect))
            return False
        if missing or loss is None:
            return True
        if not broken:
            return self.accepts(step, 0, loss, math.nan, spike=bool(spiked), by_hand=True, examine=examine)
        if (sound := self.check_weights(step + 1)) and step >= self._reported_nan_at + _SPIKES_APART:
            self._reported_nan_at = step
            message = (
                f"Step {step:,}: the loss is not finite, and the weights still are, so the loop or its GradScaler "
                "has skipped that update, or its gradients were finite."
            )
            self._journal.record("skipped", message, step=step)
        return sound
