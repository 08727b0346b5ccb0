"""CTC over a graph of pronunciations: the exact sum over every path and every alignment.

State 0 is the opening blank. Node n has state 2n + 1, and the blank after it has 2n + 2.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from onward.recipes.asr.language import Graph
from onward.recipes.common import to_device


class Targets(NamedTuple):
    """A batch of graphs. A state past the last, which is never reached, pads the lists."""

    labels: torch.Tensor
    """Utterance × state."""
    nodes: torch.Tensor
    links: torch.Tensor
    """Direction × utterance × link × state: where a state is entered from, going forward and going back."""
    entries: torch.Tensor
    """Direction × utterance × state: whether a path may begin there."""
    branching: bool

    @classmethod
    def of(cls, graphs: Sequence[Graph]) -> Targets:
        states = 2 * max(len(graph.labels) for graph in graphs) + 2
        labels, entries = np.zeros((len(graphs), states), np.int64), np.zeros((2, len(graphs), states), bool)
        arcs = []
        for row, graph in enumerate(graphs):
            labels[row, 1 : 2 * len(graph.labels) : 2] = graph.labels
            own = [(state, state) for state in range(2 * len(graph.labels) + 1)]
            for node, before in enumerate(graph.before):
                own += [(2 * node + 1, 2 * node + 2), *((2 * one + 2, 2 * node + 1) for one in before)]
                own += [
                    (2 * one + 1, 2 * node + 1)
                    for one in before
                    if one >= 0 and graph.labels[one] != graph.labels[node]
                ]
            entries[0, row, [to for source, to in own if source == 0]] = True
            entries[1, row, [state for end in graph.ends for state in (2 * end + 1, 2 * end + 2) if state >= 0]] = True
            arcs.append(np.array(own) + row * states)
        sources, targets = np.concatenate(arcs).T
        most = max(np.bincount(ends).max() for ends in (sources, targets))
        links = np.full((2, len(graphs), most, states), states - 1)
        for direction, (other, own_ends) in enumerate([(sources, targets), (targets, sources)]):
            order = np.argsort(own_ends, kind="stable")
            ends = own_ends[order]
            slots = np.arange(len(ends)) - np.searchsorted(ends, ends)
            links[direction, ends // states, slots, ends % states] = other[order] % states
        nodes = torch.tensor([len(graph.labels) for graph in graphs])
        branching = any(len(one) > 1 for graph in graphs for one in [*graph.before, graph.ends])
        return cls(torch.from_numpy(labels), nodes, torch.from_numpy(links), torch.from_numpy(entries), branching)


def mirrored(values: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Time × utterance × anything, with each utterance backwards and its padding still at the end."""
    times, rows = torch.arange(len(values))[:, None], torch.arange(len(lengths))
    places = torch.where(times < lengths, lengths - 1 - times, times) * len(lengths) + rows
    return values.flatten(0, 1).index_select(0, to_device(places.flatten(), values.device)).view(values.shape)


class _GraphLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, log_probabilities: torch.Tensor, lengths: torch.Tensor, targets: Targets) -> torch.Tensor:
        device, count = log_probabilities.device, len(lengths)
        precise = torch.float32 if device.type == "mps" else torch.float64
        labels = to_device(targets.labels, device).expand(len(log_probabilities), -1, -1)
        links, entries = (
            to_device(targets.links, device).flatten(0, 1),
            to_device(targets.entries, device).flatten(0, 1),
        )
        emitted = log_probabilities.gather(2, labels).to(precise)
        # Both directions in one sweep, since its cost is in the number of steps.
        scores = torch.cat([emitted, mirrored(emitted, lengths)], 1)
        scores[0].masked_fill_(~entries, -math.inf)
        for time in range(1, len(scores)):
            scores[time] += scores[time - 1].gather(1, links.flatten(1)).view(links.shape).logsumexp(1)
        ahead, behind = scores[:, :count], mirrored(scores[:, count:], lengths)
        totals = behind[0].masked_fill(~entries[:count], -math.inf).logsumexp(1)
        shares = (ahead + behind - emitted - totals[:, None]).exp_()
        shares.masked_fill_(to_device(torch.arange(len(shares))[:, None] >= lengths, device)[..., None], 0)
        ctx.save_for_backward(torch.zeros_like(log_probabilities).scatter_add_(2, labels, shares.to(log_probabilities)))
        return -totals.to(log_probabilities.dtype)

    @staticmethod
    def backward(ctx: Any, outer: torch.Tensor) -> Any:
        return -ctx.saved_tensors[0] * outer[:, None], None, None


def graph_losses(log_probabilities: torch.Tensor, lengths: torch.Tensor, targets: Targets) -> torch.Tensor:
    losses: torch.Tensor = _GraphLoss.apply(log_probabilities, lengths, targets)  # type: ignore[no-untyped-call]
    return losses


def losses(log_probabilities: torch.Tensor, lengths: torch.Tensor, targets: Targets) -> torch.Tensor:
    """One for each utterance, and infinite if it has too few frames. The scores are time × utterance × unit."""
    if targets.branching or not log_probabilities.is_cpu:  # torch's gradient on CUDA differs from run to run
        return graph_losses(log_probabilities, lengths, targets)
    return F.ctc_loss(log_probabilities, targets.labels[:, 1::2], lengths, targets.nodes, reduction="none")
