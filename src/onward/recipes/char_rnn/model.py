"""torch-rnn's network, with its initialisation."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from onward.recipes.lstm.layer import recur
from onward.utils import pytree

Hidden = list[Any]


@dataclass(frozen=True)
class Shape:
    model_type: str
    wordvec_size: int
    rnn_size: int
    num_layers: int
    dropout: float
    batchnorm: bool


def _recurrent(kind: str, inputs: int, width: int) -> nn.Module:
    layer: Any = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}[kind](inputs, width)
    for weight in (layer.weight_ih_l0, layer.weight_hh_l0):
        nn.init.normal_(weight, std=1 / math.sqrt(inputs + width))
    nn.init.zeros_(layer.bias_ih_l0)
    nn.init.zeros_(layer.bias_hh_l0)
    if kind == "lstm":
        nn.init.ones_(layer.bias_ih_l0[width : 2 * width])  # the forget gate
    # torch-rnn has one bias, and training two would double its step. In a GRU they are not interchangeable.
    layer.bias_hh_l0.requires_grad_(kind == "gru")
    return layer  # type: ignore[no-any-return]


class CharRNN(nn.Module):
    def __init__(self, vocabulary_size: int, shape: Shape, *, lstm: str = "torch") -> None:
        super().__init__()
        self._compiled = lstm == "compiled"
        widths = [shape.wordvec_size] + [shape.rnn_size] * (shape.num_layers - 1)
        self.embedding = nn.Embedding(vocabulary_size, shape.wordvec_size)
        # Single layers, since the dropout inside cuDNN's stacked ones has a state that cannot be saved.
        self.rnns = nn.ModuleList(_recurrent(shape.model_type, inputs, shape.rnn_size) for inputs in widths)
        self.norms = nn.ModuleList(nn.BatchNorm1d(shape.rnn_size) if shape.batchnorm else nn.Identity() for _ in widths)
        for weight in (parameter for name, parameter in self.norms.named_parameters() if name.endswith("weight")):
            nn.init.uniform_(weight)
        self.dropout = nn.Dropout(shape.dropout)
        self.output = nn.Linear(shape.rnn_size, vocabulary_size)

    def _recur(self, rnn: nn.Module, ids: torch.Tensor, below: torch.Tensor | None, state: Any) -> Any:
        sizes = [ids.shape[1]] * len(ids)
        if below is None and self._compiled and self.embedding.num_embeddings < ids.numel():
            rows, cells = recur(rnn, self.embedding.weight, sizes, state, ids.flatten())
        else:
            values = self.embedding(ids) if below is None else below
            if not self._compiled:
                return rnn(values, state)
            rows, cells = recur(rnn, values.flatten(0, 1), sizes, state)
        outputs = rows.view(*ids.shape, -1)
        return outputs, (outputs.detach()[-1:], cells)

    def forward(self, ids: torch.Tensor, hidden: Hidden | None = None) -> tuple[torch.Tensor, Hidden]:
        """`ids` is time × stream. The state comes back detached, ready for the next window."""
        values, after = None, []
        for rnn, norm, state in zip(self.rnns, self.norms, hidden or [None] * len(self.rnns), strict=True):
            values, state = self._recur(rnn, ids, values, state)
            values = self.dropout(norm(values.flatten(0, 1)).view_as(values))
            after.append(pytree.map_leaves(torch.Tensor.detach, state))
        return self.output(values), after

    def adopt(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Takes another model's weights. Rows for characters that it did not know stay as they were made."""
        own = self.state_dict()
        for name, value in weights.items():
            (own[name][: len(value)] if value.ndim else own[name]).copy_(value)
