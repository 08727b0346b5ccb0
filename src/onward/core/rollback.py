"""Going back to a checkpoint from before the trouble, or halting when that has been tried enough."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onward.checkpoint import resume
from onward.checkpoint.loading import LoadedCheckpoint
from onward.checkpoint.manager import CheckpointManager, PendingRestore
from onward.checkpoint.store import Store
from onward.data.cursor import LoaderContext
from onward.errors import Halt
from onward.guard import rollback_log
from onward.guard.health_monitor import HealthMonitor
from onward.guard.rollback_log import Divergence
from onward.guard.step import Guard
from onward.rundir import checkpoint_index
from onward.rundir.decision_log import QuarantineEntry
from onward.rundir.layout import Folder
from onward.rundir.quarantine import describe
from onward.state.tracked import Tracked
from onward.utils import units

_ADVICE = "Lower the learning rate or set clip=, then run again."


@dataclass
class Rollbacks:
    folder: Folder
    keeper: CheckpointManager
    store: Store
    tracked: Tracked
    health: HealthMonitor
    context: LoaderContext
    guard: Guard

    def _checkpoint_before(self, onset: int | None, step: int) -> LoadedCheckpoint | None:
        """The newest from before the onset, else the oldest there is. An earlier loop cannot be entered again."""
        comm = self.context.comm
        listed = checkpoint_index.readable(self.folder) if comm.is_main else []
        usable = comm.broadcast([one for one, manifest in listed if manifest.loop == self.keeper.cursor.loop])
        limit = step if onset is None else onset
        preferred = [one for one in reversed(usable) if one.step <= limit] + [
            one for one in usable if limit < one.step <= step
        ]
        stored, damage = resume.first_whole(preferred, comm)
        if stored is not None:
            resume.pass_over(damage, stored.checkpoint, self.context.journal, comm)
        return stored

    def perform(self, divergence: Divergence) -> None:
        """Leaves the checkpoint as the keeper's target."""
        keeper, history, policy = self.keeper, self.health.rollback_log.rollbacks, self.context.policy
        keeper.writer.wait()
        keeper.verification.start(resumed=True)
        if divergence.onset is not None and self._set_inputs_aside(divergence):
            return
        if divergence.step == 0 and (not keeper.moved or self.guard.was_called) and not self.health.loss_stats[0].seen:
            raise Halt(
                f"Halted at step 0: {divergence.what}, before any update, so there is nothing to go back to. "
                "Check the initialisation, the loss and the scale of the inputs."
            )
        plan = rollback_log.plan(history, divergence, policy)
        stored = self._go_back(divergence.onset if plan is None else plan.first_skipped, divergence)
        back_to = stored.checkpoint.step
        quarantine = self.context.quarantine
        since = divergence.step + 1 if divergence.onset is None else divergence.onset
        quarantine.release([entry for entry in quarantine.entries if entry.blames_model and entry.step >= since])
        if plan is None:
            raise self._halt(divergence, back_to)
        if plan.first_skipped is not None:
            plan = replace(plan, first_skipped=max(plan.first_skipped, back_to))
        self.health.rollback_log.roll_back(plan)
        self._report(divergence, plan, back_to)

    def _go_back(self, onset: int | None, divergence: Divergence) -> LoadedCheckpoint:
        """Deletes before anything is recorded: a kill in between only leads to the same decision again."""
        keeper = self.keeper
        if (stored := self._checkpoint_before(onset, divergence.step)) is None:
            raise Halt(
                f"Halted at step {divergence.step:,}: {divergence.what}, and no checkpoint from before that is left. "
                f"{_ADVICE}"
            )
        self.store.discard_after(stored.checkpoint)
        keeper.writer.forget_after(stored.checkpoint.step)
        keeper.target, keeper.request, self.health.divergence = PendingRestore.of(stored, rolled_back=True), "", None
        self.tracked.restore(stored.state, entering=True)  # the abandoned epoch's tail should meet sound weights
        return stored

    def _set_inputs_aside(self, divergence: Divergence) -> bool:
        """A NaN in the data would come back in every epoch, so stepping over its batch is not enough."""
        context, step = self.context, divergence.step
        found = self.guard.nan_inputs(step)
        if not context.comm.any(bool(found)):
            return False
        back_to = self._go_back(step, divergence).checkpoint.step
        reason = "holds a NaN, which spoils the weights"
        for feed, label in found:
            entry = QuarantineEntry(
                label.index, label.name, step, reason, "load", feed.source_id, label.key, rank=context.comm.rank
            )
            budget = context.quarantine.add([entry], feed.dataset_size())
            message = f"Step {step:,}: {describe(entry)} {reason}. It is set aside. {budget}"
            context.journal.record(
                "quarantined", message, own=True, step=step, index=label.index, name=label.name, reason=reason
            )
        context.quarantine.commit(context.comm.all_gather(context.quarantine.news))
        self.health.rollback_log.withdraw_from(step)  # the quarantine's budget covers this
        message = (
            f"Step {step:,}: {divergence.what}. Rolled back to step {back_to:,}, to go on without what was set aside."
        )
        context.journal.record("rolled_back", message, step=step, to=back_to, skipped=None)
        return True

    def _report(self, divergence: Divergence, plan: rollback_log.Rollback, back_to: int) -> None:
        policy = self.context.policy
        if plan.first_skipped is None:
            what = f"By step {divergence.step:,}, {divergence.what}"
            then = ", to train those steps again and check the weights after each."
        else:
            used = sum(
                one.first_skipped is not None
                for one in rollback_log.streak(self.health.rollback_log.rollbacks, plan.step, policy)
            )
            steps = (
                f"step {plan.step:,}"
                if plan.first_skipped == plan.step
                else f"steps {plan.first_skipped:,} to {plan.step:,}"
            )
            what = f"Step {divergence.step:,}: {divergence.what}"
            then = (
                f", and passing over the batches of {steps}. That is {used} of the {policy.rollbacks} rollbacks "
                "allowed."
            )
        skipped = None if plan.first_skipped is None else [plan.first_skipped, plan.step]
        message = f"{what}. Rolled back to step {back_to:,}{then}"
        self.context.journal.record("rolled_back", message, step=divergence.step, to=back_to, skipped=skipped)

    def _halt(self, divergence: Divergence, kept: int) -> Halt:
        policy, stats = self.context.policy, self.health.loss_stats[0].describe()
        tried = rollback_log.streak(self.health.rollback_log.rollbacks, divergence.step, policy)
        if tried:
            self.health.rollback_log.withdraw_from(min(one.step for one in tried))
        skipping = sum(one.first_skipped is not None for one in tried)
        why = (
            "the policy is strict"
            if policy.strict
            else f"{units.count(skipping or len(tried), 'rollback')} did not help"
        )
        return Halt(
            f"Halted at step {divergence.step:,}: {divergence.what}, and {why}. No sample is to blame, and step {kept:,} is "
            "kept. " + _ADVICE + (f"\n{stats}" if stats else "")
        )
