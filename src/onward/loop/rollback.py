"""Going back to a checkpoint from before the trouble, or halting when that has been tried enough."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onward import units
from onward.checkpoint.loading import Stored
from onward.checkpoint.store import Store
from onward.checkpoint.tracked import Tracked
from onward.errors import Halt
from onward.feed.base import Services
from onward.guard import course
from onward.guard.course import Trouble
from onward.guard.step import Guard
from onward.guard.watch import Watch
from onward.loop import recall
from onward.loop.keeper import Keeper, Target
from onward.record import catalog
from onward.record.layout import Folder
from onward.record.ledger import Entry
from onward.record.quarantine import describe

_ADVICE = "Lower the learning rate or set clip=, then run again."


@dataclass
class Rollbacks:
    folder: Folder
    keeper: Keeper
    store: Store
    tracked: Tracked
    watch: Watch
    services: Services
    guard: Guard

    def _checkpoint_before(self, onset: int | None, step: int) -> Stored | None:
        """The newest from before the onset, else the oldest there is. An earlier loop cannot be entered again."""
        ranks = self.services.ranks
        listed = catalog.readable(self.folder) if ranks.first else []
        usable = ranks.from_first([one for one, manifest in listed if manifest.loop == self.keeper.cursor.loop])
        limit = step if onset is None else onset
        preferred = [one for one in reversed(usable) if one.step <= limit] + [
            one for one in usable if limit < one.step <= step
        ]
        stored, damage = recall.first_whole(preferred, ranks)
        if stored is not None:
            recall.pass_over(damage, stored.checkpoint, self.services.journal, ranks)
        return stored

    def perform(self, trouble: Trouble) -> None:
        """Leaves the checkpoint as the keeper's target."""
        keeper, history, policy = self.keeper, self.watch.course.rollbacks, self.services.policy
        keeper.saver.wait()
        keeper.verification.start(resumed=True)
        if trouble.onset is not None and self._set_inputs_aside(trouble):
            return
        if trouble.step == 0 and (not keeper.moved or self.guard.was_called) and not self.watch.trends[0].seen:
            raise Halt(
                f"Halted at step 0: {trouble.what}, before any update, so there is nothing to go back to. "
                "Check the initialisation, the loss and the scale of the inputs."
            )
        plan = course.plan(history, trouble, policy)
        stored = self._go_back(trouble.onset if plan is None else plan.first_skipped, trouble)
        back_to = stored.checkpoint.step
        quarantine = self.services.quarantine
        since = trouble.step + 1 if trouble.onset is None else trouble.onset
        quarantine.release([entry for entry in quarantine.entries if entry.blames_model and entry.step >= since])
        if plan is None:
            raise self._halt(trouble, back_to)
        if plan.first_skipped is not None:
            plan = replace(plan, first_skipped=max(plan.first_skipped, back_to))
        self.watch.course.roll_back(plan)
        self._report(trouble, plan, back_to)

    def _go_back(self, onset: int | None, trouble: Trouble) -> Stored:
        """Deletes before anything is recorded: a kill in between only leads to the same decision again."""
        keeper = self.keeper
        if (stored := self._checkpoint_before(onset, trouble.step)) is None:
            raise Halt(
                f"Halted at step {trouble.step:,}: {trouble.what}, and no checkpoint from before that is left. "
                f"{_ADVICE}"
            )
        self.store.discard_after(stored.checkpoint)
        keeper.saver.forget_after(stored.checkpoint.step)
        keeper.target, keeper.request, self.watch.trouble = Target.of(stored, rolled_back=True), "", None
        self.tracked.restore(stored.state, entering=True)  # the abandoned epoch's tail should meet sound weights
        return stored

    def _set_inputs_aside(self, trouble: Trouble) -> bool:
        """A NaN in the data would come back in every epoch, so stepping over its batch is not enough."""
        services, step = self.services, trouble.step
        found = self.guard.nan_inputs(step)
        if not services.ranks.any(bool(found)):
            return False
        back_to = self._go_back(step, trouble).checkpoint.step
        reason = "holds a NaN, which spoils the weights"
        for feed, label in found:
            entry = Entry(
                label.index, label.name, step, reason, "load", feed.source_id, label.key, rank=services.ranks.rank
            )
            budget = services.quarantine.add([entry], feed.dataset_size())
            message = f"Step {step:,}: {describe(entry)} {reason}. It is set aside. {budget}"
            services.journal.record(
                "quarantined", message, own=True, step=step, index=label.index, name=label.name, reason=reason
            )
        services.quarantine.commit(services.ranks.gather(services.quarantine.news))
        self.watch.course.withdraw_from(step)  # the quarantine's budget covers this
        message = (
            f"Step {step:,}: {trouble.what}. Rolled back to step {back_to:,}, to go on without what was set aside."
        )
        services.journal.record("rolled_back", message, step=step, to=back_to, skipped=None)
        return True

    def _report(self, trouble: Trouble, plan: course.Rollback, back_to: int) -> None:
        policy = self.services.policy
        if plan.first_skipped is None:
            what = f"By step {trouble.step:,}, {trouble.what}"
            then = ", to train those steps again and check the weights after each."
        else:
            used = sum(
                one.first_skipped is not None for one in course.streak(self.watch.course.rollbacks, plan.step, policy)
            )
            steps = (
                f"step {plan.step:,}"
                if plan.first_skipped == plan.step
                else f"steps {plan.first_skipped:,} to {plan.step:,}"
            )
            what = f"Step {trouble.step:,}: {trouble.what}"
            then = (
                f", and passing over the batches of {steps}. That is {used} of the {policy.rollbacks} rollbacks "
                "allowed."
            )
        skipped = None if plan.first_skipped is None else [plan.first_skipped, plan.step]
        message = f"{what}. Rolled back to step {back_to:,}{then}"
        self.services.journal.record("rolled_back", message, step=trouble.step, to=back_to, skipped=skipped)

    def _halt(self, trouble: Trouble, kept: int) -> Halt:
        policy, trend = self.services.policy, self.watch.trends[0].describe()
        tried = course.streak(self.watch.course.rollbacks, trouble.step, policy)
        if tried:
            self.watch.course.withdraw_from(min(one.step for one in tried))
        skipping = sum(one.first_skipped is not None for one in tried)
        why = (
            "the policy is strict"
            if policy.strict
            else f"{units.count(skipping or len(tried), 'rollback')} did not help"
        )
        return Halt(
            f"Halted at step {trouble.step:,}: {trouble.what}, and {why}. No sample is to blame, and step {kept:,} is "
            "kept. " + _ADVICE + (f"\n{trend}" if trend else "")
        )
