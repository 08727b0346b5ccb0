"""Zaremba's network, and the later ways to regularise it."""

from __future__ import annotations

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from onward.recipes.word_lm import softmax
from onward.recipes.word_lm.options import Settings

Hidden = list[tuple[torch.Tensor, torch.Tensor]]


class WordLM(nn.Module):
    def __init__(
        self, vocabulary_size: int, settings: Settings, *, sparse: bool = False, dtype: torch.dtype = torch.float32
    ) -> None:
        """With `sparse`, a gradient holds only the rows of the words that were used. `dtype` is the loss's."""
        super().__init__()
        width, self.settings, self._sparse, self._dtype = settings.rnn_size, settings, sparse, dtype
        self.embedding = nn.Embedding(vocabulary_size, width, sparse=sparse)
        # Single layers, since the dropout inside cuDNN's stacked ones has a state that cannot be saved.
        self.rnns = nn.ModuleList(nn.LSTM(width, width) for _ in range(settings.layers))
        self.output = nn.Linear(width, vocabulary_size)
        if settings.tied:
            self.output.weight = self.embedding.weight
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -settings.init_weight, settings.init_weight)

    def _dropped(self, values: torch.Tensor) -> torch.Tensor:
        if not self.training or not self.settings.dropout:
            return values
        if self.settings.variational:
            return values * F.dropout(torch.ones_like(values[:1]), self.settings.dropout)
        return F.dropout(values, self.settings.dropout)

    def _recur(self, rnn: Any, values: torch.Tensor, state: Any) -> Any:
        if not self.training or not self.settings.weight_dropout:
            return rnn(values, state)
        dropped = {"weight_hh_l0": F.dropout(rnn.weight_hh_l0, self.settings.weight_dropout)}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
            return torch.func.functional_call(rnn, dropped, (values, state))

    def states(self, ids: torch.Tensor, hidden: Hidden | None = None) -> tuple[torch.Tensor, Hidden]:
        """`ids` is time × stream. The carried state comes back detached, ready for the next window."""
        values, after = self.embedding(ids), []
        if self.training and self.settings.word_dropout:
            values = values * F.dropout(torch.ones_like(self.output.bias), self.settings.word_dropout)[ids, None]
        for layer, rnn in enumerate(self.rnns):
            values, (output, cell) = self._recur(rnn, self._dropped(values), hidden[layer] if hidden else None)
            after.append((output.detach(), cell.detach()))
        return self._dropped(values), after

    def forward(
        self, ids: torch.Tensor, hidden: Hidden | None = None, targets: torch.Tensor | None = None, scale: float = 1.0
    ) -> tuple[torch.Tensor, Hidden]:
        """The scores of all words; or, with `targets`, `scale` times their total loss."""
        states, hidden = self.states(ids, hidden)
        if targets is None:
            return self.output(states), hidden
        targets = targets.flatten()
        weight: torch.Tensor = self.output.weight
        bias: torch.Tensor = self.output.bias
        if self.training and 0 < self.settings.sampled_softmax < len(bias):
            words, offsets = softmax.candidates(targets, len(bias), self.settings.sampled_softmax)
            weight, bias = F.embedding(words, weight, sparse=self._sparse), bias[words] + offsets
            targets = torch.searchsorted(words, targets)
        return softmax.total_loss(states.flatten(0, 1), weight, bias, targets, scale, self._dtype), hidden

    def losses(self, states: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return softmax.losses(states, self.output.weight, self.output.bias, targets)
