"""Drawing text from a recurrent model, one token at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

Reader = Callable[[list[int]], Any]
"""Reads more ids, and returns the scores of the next as an array."""


def choose(scores: Any, temperature: float, generator: torch.Generator) -> int:
    """A temperature of 0 takes the likeliest. Otherwise it is a race of exponential draws, as in `multinomial`."""
    if temperature == 0:
        return int(scores.argmax())
    waits = torch.empty(len(scores), dtype=torch.float64).exponential_(generator=generator).numpy()
    return int((scores - temperature * np.log(waits)).argmax())


def reader_of(model: nn.Module) -> Reader:
    """The model maps (ids as time × stream, state or None) to (scores, state)."""
    device, state = next(model.parameters()).device, None

    @torch.no_grad()
    def read(ids: list[int]) -> Any:
        nonlocal state
        scores, state = model(torch.tensor(ids, device=device)[:, None], state)
        return scores[-1, 0].cpu().numpy()

    return read


class _Layer:
    def __init__(self, lstm: Any) -> None:
        width = lstm.hidden_size
        # sigmoid(x) = (1 + tanh(x / 2)) / 2, so that one call serves all four gates.
        halves = torch.tensor([0.5, 0.5, 1, 0.5]).repeat_interleave(width)[:, None]
        columns = [lstm.weight_ih_l0, lstm.weight_hh_l0, (lstm.bias_ih_l0 + lstm.bias_hh_l0)[:, None]]
        self._weight = (torch.cat(columns, 1) * halves).detach().numpy()
        self._inputs = np.r_[np.zeros(lstm.input_size + width), 1].astype(np.float32)
        self._below, self._hidden = self._inputs[: lstm.input_size], self._inputs[lstm.input_size : -1]
        self._gates, self._cell = np.empty((4, width), np.float32), np.zeros(width, np.float32)

    def step(self, values: Any) -> Any:
        self._below[:], gates = values, self._gates
        np.dot(self._weight, self._inputs, out=gates.reshape(-1))
        opened = np.tanh(gates, out=gates) * 0.5 + 0.5
        self._cell = opened[1] * self._cell + opened[0] * gates[2]
        return np.multiply(opened[3], np.tanh(self._cell), out=self._hidden)


def lstm_reader(embedding: nn.Embedding, lstms: nn.ModuleList, output: nn.Linear) -> Reader:
    """In NumPy: for one token on a CPU, nearly all of torch's time is overhead."""
    layers = [_Layer(lstm) for lstm in lstms]
    table, weight, bias = (one.detach().numpy() for one in (embedding.weight, output.weight, output.bias))

    def read(ids: list[int]) -> Any:
        for values in table[ids]:
            for layer in layers:
                values = layer.step(values)
        return weight @ values + bias

    return read


def continuation(model: Any, prompt: Sequence[int], temperature: float, generator: torch.Generator) -> Iterator[int]:
    """Endless."""
    kinds = {type(module) for module in model.modules()}
    plain = nn.LSTM in kinds and nn.BatchNorm1d not in kinds and model.output.bias.is_cpu
    read, ids = lstm_reader(model.embedding, model.rnns, model.output) if plain else reader_of(model), list(prompt)
    while True:
        ids = [choose(read(ids), temperature, generator)]
        yield ids[0]


def generator_for(seed: int | None) -> torch.Generator:
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if seed is None else seed)
    return generator
