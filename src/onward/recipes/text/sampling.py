"""Drawing text from a recurrent model, one token at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import nn


def choose(scores: torch.Tensor, temperature: float, generator: torch.Generator) -> int:
    """A temperature of 0 takes the likeliest."""
    if temperature == 0:
        return int(scores.argmax())
    scores = scores.cpu().double()
    return int(torch.multinomial(((scores - scores.max()) / temperature).exp(), 1, generator=generator))


@torch.no_grad()
def continuation(
    model: nn.Module, prompt: Sequence[int], temperature: float, generator: torch.Generator
) -> Iterator[int]:
    """Endless. The model maps (ids as time × stream, state or None) to (scores, state)."""
    device, state, ids = next(model.parameters()).device, None, list(prompt)
    while True:
        scores, state = model(torch.tensor(ids, device=device)[:, None], state)
        ids = [choose(scores[-1, 0], temperature, generator)]
        yield ids[0]


def generator_for(seed: int | None) -> torch.Generator:
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if seed is None else seed)
    return generator
