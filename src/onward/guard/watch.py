"""Watching the model's health from step to step: spikes, skipped steps, spoilt weights."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from onward import units
from onward.checkpoint.tracked import Tracked
from onward.errors import Halt
from onward.guard.course import Course, Trouble
from onward.guard.trend import Trend
from onward.policy import Policy
from onward.ranks import Ranks
from onward.record.journal import Journal

_SPIKES_APART = 100


class Watch:
    """All ranks call it alike. Each has its own losses, so what follows from one is put to a vote first."""

    def __init__(self, tracked: Tracked, course: Course, policy: Policy, journal: Journal, ranks: Ranks) -> None:
        self._tracked, self._policy, self._journal, self._ranks = tracked, policy, journal, ranks
        self.course = course
        self.trends: defaultdict[int, Trend] = defaultdict(Trend)
        """One for each `run.step` of the loop's body."""
        self.trouble: Trouble | None = None
        self._skipped_in_a_row: dict[int, int] = {}
        self._sound_at: int | None = None
        self._reported_nan_at = -_SPIKES_APART

    def state(self) -> dict[str, Any]:
        return {
            "trends": {call: trend.to_dict() for call, trend in self.trends.items()},
            "skipped": self._skipped_in_a_row,
        }

    def restore(self, state: dict[str, Any], step: int) -> None:
        self.trends = defaultdict(Trend, {call: Trend.from_dict(trend) for call, trend in state["trends"].items()})
        self._skipped_in_a_row = dict(state["skipped"])
        self._sound_at, self.trouble = step, None

    def is_spike(self, call: int, loss: float) -> bool:
        return self._policy.spikes != "ignore" and self.trends[call].is_spike(loss, self._policy.spike_deviations)

    def accepts(self, step: int, call: int, loss: float, norm: float, *, spike: bool, by_hand: bool = False) -> bool:
        """Takes note of a finite loss, and says whether its update may be applied."""
        trend, action = self.trends[call], self._policy.spikes
        if spike and action != "report":
            what = f"the loss jumped to {loss:.4g} from about {trend.mean:.4g}"
            if action == "rollback" or by_hand:  # a step by hand has been applied already
                self.diverged(step, call, what)
            else:
                self.skip(step, call, what)
            return False
        if (
            spike
            and self.is_spike(call, loss)
            and (trend.reported_at is None or step - trend.reported_at >= _SPIKES_APART)
        ):
            trend.reported_at = step
            self._journal.record(
                "spike",
                f"Step {step:,}: the loss jumped to {loss:.4g} from about {trend.mean:.4g}. The step was applied; "
                "Policy(spikes='skip') or 'rollback' would undo such steps.",
                own=True,
                step=step,
                loss=loss,
            )
        trend.add(step, loss, norm, spike)
        self._skipped_in_a_row.pop(call, None)
        if (flat := trend.flat_start()) is not None:
            message = (
                f"The loss has been exactly {'zero' if flat == 0 else format(flat, '.6g')} for the first {trend.seen} "
                "steps, so nothing is being "
                "learnt. Check the ids and targets against the model's sizes, and that the optimizer holds this "
                "model's parameters."
            )
            self._journal.once(f"flat {call}", "warning", message, step=step)
        return True

    def skip(self, step: int, call: int, what: str, *, announce: bool = True) -> None:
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

    def diverged(self, step: int, call: int, what: str, since: int | None = None) -> None:
        onset = self.trends[call].onset(step if since is None else since)
        self.trouble = Trouble(step, min(self._ranks.gather(onset)), what)

    def check_weights(self, step: int, finite: Collection[Any] = ()) -> bool:
        """Whether they are sound after `step` steps. If not, there is trouble."""
        by_rank = self._ranks.gather(self._tracked.flaws(finite))
        flaws = {name: flaw for found in by_rank for name, flaw in found.items()}
        if not flaws:
            self._sound_at = step
            return True
        name, flaw = next(iter(flaws.items()))
        others = f", like {units.count(len(flaws) - 1, 'other tensor')}" if len(flaws) > 1 else ""
        what, last = f"{name} became {flaw}{others}", max(0, step - 1)
        # Only in a replay that checks each step is the guilty one known, and known to be no accident.
        if self.course.watches(step) and self._sound_at is not None and self._sound_at >= last:
            self.trouble = Trouble(last, min(self._ranks.gather(min(last, self.trends[0].onset(step)))), what)
        else:
            self.trouble = Trouble(last, None, what)
        return False

    def stepped_by_hand(self, step: int, loss: float) -> None:
        """`loss` is what the body logged under that name."""
        spike = math.isfinite(loss) and self.is_spike(0, loss)
        broken, spiked = self._ranks.highest([not math.isfinite(loss), spike])
        if broken:
            if self.check_weights(step + 1) and step >= self._reported_nan_at + _SPIKES_APART:
                self._reported_nan_at = step
                message = (
                    f"Step {step:,}: the loss is not finite, and the weights still are, so the loop or its GradScaler "
                    "has skipped that update. run.step would try it again and find the cause."
                )
                self._journal.record("skipped", message, step=step)
        else:
            self.accepts(step, 0, loss, math.nan, spike=bool(spiked), by_hand=True)
