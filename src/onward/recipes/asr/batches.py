"""Utterances as a dataset, in batches of like duration."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, Sampler

from onward.recipes.asr import augmentation
from onward.recipes.asr.audio import FRAMES_A_SECOND
from onward.recipes.asr.language import Graph, Language
from onward.recipes.asr.loss import Targets
from onward.recipes.asr.store import Stored


class Example(NamedTuple):
    id: str
    text: str
    stored: Stored


class Batch(NamedTuple):
    features: torch.Tensor
    lengths: torch.Tensor
    targets: Targets


def padded(features: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    return pad_sequence(list(features)), torch.tensor([len(one) for one in features])


def collate(samples: list[tuple[torch.Tensor, Graph]]) -> Batch:
    features, graphs = zip(*samples, strict=True)
    return Batch(*padded(features), Targets.of(graphs))


@dataclass
class Speech(Dataset[Any]):
    examples: Sequence[Example] = field(repr=False)
    language: Language = field(repr=False)
    noises: Sequence[Stored] = field(default=(), repr=False)
    spec_augment: tuple[int, int] | None = None
    """The farthest warp and the longest time mask, in frames."""

    def __post_init__(self) -> None:
        digest = xxhash.xxh3_64()
        for one in self.examples:
            digest.update(ascii((one.id, one.text, one.stored.frames)).encode())
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self.examples)

    def name_of(self, number: int) -> str:
        return self.examples[number].id

    def __getitem__(self, number: int) -> tuple[torch.Tensor, Graph]:
        example = self.examples[number]
        features = augmentation.with_noise(torch.from_numpy(example.stored.read()), self.noises)
        if self.spec_augment:
            features = augmentation.spec_augmented(features, *self.spec_augment)
        return features, self.language.graph(self.language.words(example.text))


def in_order_of_length(frames: Sequence[int], seconds: float) -> Iterator[list[int]]:
    batch: list[int] = []
    for number in sorted(range(len(frames)), key=frames.__getitem__):
        if batch and (len(batch) + 1) * frames[number] > seconds * FRAMES_A_SECOND:
            yield batch
            batch = []
        batch.append(number)
    if batch:
        yield batch


class Buckets(Sampler[list[int]]):
    """A batch, with its padding, is at most `seconds` long, or one utterance. Every epoch has as many of them."""

    def __init__(
        self, frames: Sequence[int], seconds: float, buckets: int, *, seed: int | None, drop_last: bool = False,
        rank: int = 0, ranks: int = 1,
    ) -> None:  # fmt: skip
        """With no seed there is no shuffling."""
        self._seed, self._rank, self._ranks, self._epoch = seed, rank, ranks, 0
        order, room = np.argsort(frames, kind="stable"), seconds * FRAMES_A_SECOND
        passed = np.cumsum(np.asarray(frames)[order])
        buckets = max(1, min(buckets, int(passed[-1] / room / 3)))  # a few batches in each, so that they vary
        edges = np.searchsorted(passed, np.linspace(0, passed[-1], buckets + 1)[1:-1])
        self._buckets = []
        for members in filter(len, np.split(order, edges)):
            size = max(1, int(room // frames[members[-1]]))
            used = len(members) // size * size or len(members) if drop_last else len(members)
            self._buckets.append((members, used, -(-used // size)))

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return -(-sum(count for _, _, count in self._buckets) // self._ranks)

    def __iter__(self) -> Iterator[list[int]]:
        shuffled: Any = (
            np.random.default_rng([self._seed, self._epoch]).permutation if self._seed is not None else np.array
        )
        batches = [
            one for members, used, count in self._buckets for one in np.array_split(shuffled(members)[:used], count)
        ]
        order = np.resize(shuffled(np.arange(len(batches))), len(self) * self._ranks)
        return (batches[number].tolist() for number in order[self._rank :: self._ranks])
