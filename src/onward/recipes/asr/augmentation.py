"""Noise and SpecAugment, on one utterance's log-mel features."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from onward.recipes.asr.store import Stored


def with_noise(features: torch.Tensor, noises: Sequence[Stored]) -> torch.Tensor:
    """Half the time, 10 to 20 dB below the speech. It is all in logarithms, so no energy is ever zero."""
    if not noises or random.random() < 0.5:
        return features
    pieces, missing = [], len(features)
    while missing > 0:
        piece = torch.from_numpy(random.choice(noises).read())
        pieces.append(piece[random.randint(0, max(0, len(piece) - missing)) :][:missing])
        missing -= len(pieces[-1])
    noise = torch.cat(pieces)
    gain = features.logsumexp((0, 1)) - noise.logsumexp((0, 1)) - random.uniform(10, 20) / 10 * math.log(10)
    return torch.logaddexp(features, noise + gain)


def _resized(features: torch.Tensor, frames: int) -> torch.Tensor:
    resized: torch.Tensor = F.interpolate(features[None, None], (frames, features.shape[1]), mode="bicubic")
    return resized[0, 0]


def spec_augmented(features: torch.Tensor, warp: int, longest_mask: int) -> torch.Tensor:
    frames, bins = features.shape
    if warp >= 1 and frames > 2 * warp + 1 and random.random() < 0.9:
        point = random.randint(warp + 1, frames - warp - 1)
        moved = point + random.randint(-warp, warp)
        features = torch.cat([_resized(features[:point], moved), _resized(features[point:], frames - moved)])
    if random.random() < 0.9:
        mean, masks = features.mean(), min(10, math.ceil(0.15 * frames / longest_mask))
        for axis, size, count, below in (
            (1, bins, 2, 27),
            (0, frames, masks, min(longest_mask, int(0.15 * frames / masks))),
        ):
            for _ in range(count):
                width = random.randrange(max(1, below))
                features.narrow(axis, random.randint(0, size - width), width).fill_(mean)
    return features
