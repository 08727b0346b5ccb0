"""Noticing weights that have changed by themselves: between replicas, or between one update and the next."""

from __future__ import annotations

import socket
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from onward.distributed.comm import Communicator
from onward.distributed.ranks import Ranks
from onward.rundir.journal import Journal
from onward.rundir.rollback_log import Divergence
from onward.state import devices
from onward.state.handlers.groups import parameters_in
from onward.state.handlers.optimizer import OptimizerHandler
from onward.state.tracked import Tracked
from onward.utils import digests, units

_ADVICE = "Test that machine's memory and devices, or move the run to another, then run again."
_LEARNING_STEPS = 3
"""What changes in an attempt's first audits is taken for the script's doing, without a replay."""


def machine_of(comm: Communicator) -> str:
    """Names this rank's host and devices, as in "rank 1 (node7, cuda:1)"."""
    held = ", ".join(f"{one} {devices.model_name(one)}" for one in devices.holding_the_model()) or "cpu"
    where = f"{socket.gethostname()}, {held}"
    return f"rank {comm.rank} ({where})" if comm.world > 1 else f"this machine ({where})"


@dataclass(frozen=True)
class _Suspicion:
    step: int
    by_replicas: bool
    what: str
    machines: str
    evidence: Any


class Integrity:
    """A script may do either on purpose. So the run goes back, and what happens again in the replay is the script's.

    Args:
        on_divergence: Is called, on all ranks, when the run has to roll back.
    """

    def __init__(
        self, tracked: Tracked, ranks: Ranks, journal: Journal, on_divergence: Callable[[Divergence], None]
    ) -> None:
        self._tracked, self._ranks, self._journal = tracked, ranks, journal
        self._comm, self._on_divergence = ranks.comm, on_divergence
        self.excused: set[str] = set()
        """The tensors that the script itself changes so, each with the kind of check in front."""
        self._suspicion: _Suspicion | None = None
        self._after_update: dict[str, tuple[int, dict[str, str]]] = {}
        self._checks = 0

    def replays(self, *, by_replicas: bool) -> int | None:
        """Returns the step at which that check must be made again."""
        return self._suspicion.step if self._suspicion and self._suspicion.by_replicas == by_replicas else None

    def _digests(self, parameters: Iterable[torch.Tensor], kind: str) -> dict[str, str]:
        """Digests the parameters, and what the optimizers hold for them."""
        tracked, wanted = self._tracked, set(map(id, parameters))
        tensors: dict[str, Any] = {name: one for name, one in tracked.parameters().items() if id(one) in wanted}
        for name, parameter in list(tensors.items()):
            for optimizer in tracked.optimizers:
                state = getattr(optimizer.target, "state", None)
                held = state.get(parameter) if isinstance(state, dict) else None
                for key, value in held.items() if isinstance(held, dict) else ():
                    if isinstance(value, torch.Tensor):
                        tensors[f"{optimizer.name}'s {key} for {name}"] = value
        return digests.on_their_devices(
            {name: one for name, one in tensors.items() if f"{kind} {name}" not in self.excused}
        )

    def replicas_agree(self, step: int, *, saved_before: bool) -> bool:
        """Compares what DDP keeps equal on all ranks, before it is saved. Reports a divergence if it is not."""
        if not (parameters := self._ranks.parallel.replicas()):
            return True
        own = self._digests(parameters, "replica")
        whole = self._comm.all_gather(digests.of(sorted(own.items())))
        by_rank = self._comm.all_gather(own) if len(set(whole)) > 1 else [own]
        names = [
            name
            for name in by_rank[0]
            if all(name in one for one in by_rank) and len({one[name] for one in by_rank}) > 1
        ]
        if not names:
            return self._judge(step, True, [], "", "", None)
        if not saved_before:  # there is nothing to go back to
            self.excused |= {f"replica {name}" for name in names}
            return True
        states, machines = (
            [tuple(one[name] for name in names) for one in by_rank],
            self._comm.all_gather(machine_of(self._ranks.comm)),
        )
        ((common, count),) = Counter(states).most_common(1)
        odd = [machine for machine, state in zip(machines, states, strict=True) if state != common]
        others = "the other ranks" if 2 * count > len(states) else machines[states.index(common)]
        what = f"{units.some(names, 2)} on {units.some(odd, 3)} differed from that on {others}"
        suspects = units.some(odd if 2 * count > len(states) else machines, 3)
        return self._judge(step, True, names, what, suspects, states if devices.repeat_exactly() else names)

    def note_update(self, optimizer: OptimizerHandler, step: int) -> None:
        self._after_update[optimizer.name] = step, self._digests(parameters_in(optimizer.target), "rest")

    def rested(self, optimizer: OptimizerHandler, step: int) -> bool:
        """Tells whether the weights are as the last step's update left them. Reports a divergence if not."""
        noted_at, before = self._after_update.pop(optimizer.name, (None, {}))
        if noted_at != step - 1:
            return True
        now = self._digests(parameters_in(optimizer.target), "rest")
        own = [name for name, digest in before.items() if now.get(name, digest) != digest]
        self._checks += 1
        found = self._comm.all_gather((own, machine_of(self._ranks.comm))) if self._comm.any(bool(own)) else []
        names, machines = (
            list({name: 0 for changed, _ in found for name in changed}),
            [one for changed, one in found if changed],
        )
        if len(names) > 1 and self._checks <= _LEARNING_STEPS and self._suspicion is None:
            self.excused |= {f"rest {name}" for name in names}
            return True
        what = f"{units.some(names, 2)} changed between two updates on {units.some(machines, 3)}"
        return self._judge(step, False, names, what, units.some(machines, 3), names)

    def _judge(self, step: int, by_replicas: bool, names: list[str], what: str, machines: str, evidence: Any) -> bool:
        before, journal = self._suspicion, self._journal
        if before is not None and before.by_replicas == by_replicas and step >= before.step:
            self._suspicion = None
            if not names:
                message = (
                    f"Step {step:,}: in the replay it did not happen again that {before.what}. That points at the "
                    f"hardware of {before.machines}. Nothing of it is in the run."
                )
                journal.record("corruption", message, step=step, machine=before.machines)
            elif evidence == before.evidence:
                self.excused |= {f"{'replica' if by_replicas else 'rest'} {name}" for name in names}
                message = (
                    f"Step {step:,}: in the replay too, {what}. So the script does that, and not the hardware. "
                    f"{'Those tensors are' if names[1:] else 'That tensor is'} no longer checked."
                )
                journal.record("warning" if by_replicas else "notice", message, step=step)
                return True
        if names:
            self._suspicion, self._after_update = _Suspicion(step, by_replicas, what, machines, evidence), {}
            self._on_divergence(Divergence(max(0, step - 1), None, what, advice=_ADVICE))
        return not names
