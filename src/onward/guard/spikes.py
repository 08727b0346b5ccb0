"""Naming the samples of a step whose loss has spiked, the worst first where that can be told."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from onward.guard.forward_backward import ForwardBackward, fault_of, uncompiled
from onward.guard.micro_batch import MicroBatch

_MOST_NAMED = 16


def samples_of(micro_batches: list[MicroBatch], step: int, worst: tuple[int, int] | None) -> list[dict[str, Any]]:
    """Returns the first few. `worst` is a batch's number and a slot in it."""
    named = []
    for batch in micro_batches:
        if batch.loaded is None or not batch.count:
            named.append({"index": (label := batch.label(step)).index, "name": label.name})
            continue
        for slot in batch.kept_slots():
            if (is_worst := worst == (batch.number, slot)) or len(named) < _MOST_NAMED:
                entry = {"index": (label := batch.loaded.sample_id(slot)).index, "name": label.name}
                named.insert(0, entry | {"worst": True}) if is_worst else named.append(entry)
    return named[:_MOST_NAMED]


def worst_sample(
    passes: ForwardBackward, micro_batches: list[MicroBatch], usual: float, report_lost: Callable[[list[str]], None]
) -> tuple[int, int] | None:
    """Computes only losses, and puts back all that they change. The step's gradients are left as they are."""
    after_pass = passes.from_here()
    undo = after_pass.copies

    def loss_of(batch: Any) -> float:
        undo.begin_audit()
        try:
            return passes.executor.loss_of(batch)
        finally:
            undo.end_audit()
            after_pass.restore()
            report_lost(undo.lost)

    try:
        with torch.no_grad(), uncompiled():
            return find_worst(micro_batches, loss_of, usual)
    except Exception as error:
        fault_of(error, strands=False)  # a model that needs its gradients or a whole batch cannot be asked
        return None


def find_worst(
    micro_batches: list[MicroBatch], loss_of: Callable[[Any], float], usual: float
) -> tuple[int, int] | None:
    """Halves the batch again and again. The sample that is left counts only if most of the spike goes with it."""
    batch = micro_batches[0]
    if len(micro_batches) > 1:
        batch = max(micro_batches, key=lambda one: loss_of(one.batch))
    if (samples := batch.samples) is None or len(kept := batch.kept_slots()) < 2:
        return None

    def loss_with(slots: list[int]) -> float:
        """Repeats them to the batch's size, which the model or a sum may depend on."""
        return loss_of(batch.join([samples[slots[place % len(slots)]] for place in range(len(kept))]))

    suspects, calm = kept, list[int]()
    while len(suspects) > 1:
        halves = [suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]]
        calm, suspects = sorted(halves, key=lambda half: loss_with(half + calm[:1]))
    whole, without = loss_with(kept), loss_with([slot for slot in kept if slot not in suspects])
    return (
        (batch.number, suspects[0])
        if math.isfinite(whole + without) and without - usual < (whole - usual) / 2
        else None
    )
