"""What a step and a checkpoint cost on a device, each in turns with plain PyTorch."""

from __future__ import annotations

import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

import onward
from onward.channel.drill_plan import NEVER

_STEPS_IN_A_TURN = 5


def _seconds(device: torch.device, work: Callable[[], Any]) -> float:
    def now() -> float:
        if device.type != "cpu":  # the trainer's own stream, since a snapshot leaves on another
            torch.ones(1, device=device).item()
        return time.perf_counter()

    started = now()
    work()
    return now() - started


def _in_turns(rounds: int, ours: Callable[[], float], plain: Callable[[], float]) -> tuple[float, float]:
    times = [(ours(), plain()) for _ in range(1 + rounds)][1:]
    return statistics.median(one for one, _ in times), statistics.median(one for _, one in times)


def step_seconds(device: torch.device, folder: Path) -> tuple[float, float]:
    """Returns the time of a step with Onward, and of one in a plain loop that clips and reads its loss."""
    width, rows = (768, 256) if device.type == "cpu" else (4096, 4096)
    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU()))).to(device)
    optimizer, inputs = torch.optim.AdamW(model.parameters(), 1e-6), torch.randn(rows, width, device=device)

    def loss_fn(_: Any) -> torch.Tensor:
        loss: torch.Tensor = model(inputs).square().mean()
        return loss

    def plain(_: Any) -> None:
        optimizer.zero_grad()
        (loss := loss_fn(None)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        loss.item()

    def turn(step: Callable[[Any], Any], batches: Iterator[Any]) -> float:
        return _seconds(device, lambda: list(map(step, itertools.islice(batches, _STEPS_IN_A_TURN)))) / _STEPS_IN_A_TURN

    with onward.Run(folder / "steps", {"model": model, "optimizer": optimizer}, every=NEVER, progress=False) as run:
        steps = run.steps(lambda step: step, NEVER)
        return _in_turns(
            15,
            lambda: turn(lambda one: run.step(loss_fn, one, clip=1.0).loss, steps),
            lambda: turn(plain, itertools.count()),
        )


def stall_seconds(device: torch.device, folder: Path, size: int) -> tuple[float, float]:
    """Returns how long training stands still to save `size` bytes with Onward, and with `torch.save` and a sync."""
    weights = nn.ParameterList(torch.randn(size // 128, device=device) for _ in range(32))

    def plain() -> None:
        with open(folder / "plain.pt", "wb") as file:
            torch.save(weights.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())

    def ours() -> float:
        run.save()
        took = _seconds(device, lambda: next(steps))
        onward.load(run.directory)  # it waits for the write
        return took

    with onward.Run(folder / "saves", {"weights": weights}, every=NEVER, keep=1, progress=False) as run:
        steps = run.steps(lambda step: step, NEVER)
        return _in_turns(3, ours, lambda: _seconds(device, plain))
