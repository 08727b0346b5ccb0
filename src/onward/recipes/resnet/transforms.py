"""From pictures to a model's input. Crops are cut from each picture, and the rest works on whole batches."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from onward.recipes.common import to_device

_GREY = (0.299, 0.587, 0.114)
_EIGENVALUES = (0.2175, 0.0188, 0.0045)
_EIGENVECTORS = ((-0.5675, 0.7192, 0.4009), (-0.5808, -0.0045, -0.8140), (-0.5836, -0.6948, 0.4203))
_PADDING = 4


@dataclass(frozen=True)
class Input:
    """What a model expects. Pixels run from 0 to 255."""

    size: int
    mean: list[float]
    std: list[float]
    margin: float = 1.0
    """How much larger than the crop a picture's short side is made for evaluation."""
    as_torch7: bool = False


INPUTS = {
    "imagenet": Input(224, [123.675, 116.28, 103.53], [58.395, 57.12, 57.375], 256 / 224),
    "cifar10": Input(32, [125.3, 123.0, 113.9], [63.0, 62.1, 66.7]),
    "cifar100": Input(32, [129.3, 124.1, 112.4], [68.2, 65.4, 70.4]),
}


def _pixels(picture: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.array(picture))


def _cut(picture: Image.Image, size: int, left: float, top: float, width: float, height: float) -> torch.Tensor:
    box = left, top, min(left + width, picture.width), min(top + height, picture.height)
    return _pixels(picture.resize((size, size), Image.Resampling.BICUBIC, box))


def random_crop(picture: Image.Image, size: int) -> torch.Tensor:
    """Height × width × 3 bytes."""
    width, height = picture.size
    for _ in range(10):
        area, ratio = random.uniform(0.08, 1) * width * height, random.uniform(3 / 4, 4 / 3)
        across, down = random.sample([round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))], 2)
        if 0 < across <= width and 0 < down <= height:
            left, top = random.randint(0, width - across), random.randint(0, height - down)
            return _cut(picture, size, left, top, across, down)
    side = min(width, height)
    return _cut(picture, size, (width - side) / 2, (height - side) / 2, side, side)


def _catmull_rom(values: torch.Tensor, axis: int, length: int, start: int, count: int) -> torch.Tensor:
    """Part of Torch7's resizing, which aligns the corners and does not smooth."""
    last = values.shape[axis] - 1
    places = torch.arange(start, start + count, dtype=torch.float64) * last / max(1, length - 1)
    base = places.long().clamp(max=max(0, last - 1))
    shape = [-1 if one == axis else 1 for one in range(3)]
    a, b, c, d = (values.index_select(axis, (base + shift).clamp(0, last)).float() for shift in (-1, 0, 1, 2))
    a = torch.where((base < 1).view(shape), 2 * b - c, a)
    d = torch.where((base + 2 > last).view(shape), 2 * c - b, d)
    x = (places - base).float().view(shape)
    return b + 0.5 * x * (c - a + x * (2 * a - 5 * b + 4 * c - d + x * (3 * (b - c) + d - a)))


def fixed_crops(picture: Image.Image, how: Input, *, ten: bool) -> torch.Tensor:
    """Crops × height × width × 3: the centre, or also the corners and all their mirror images."""
    size, short = how.size, round(how.size * how.margin)
    width, height = (side * short // min(picture.size) for side in picture.size)
    places = [(math.ceil((width - size) / 2), math.ceil((height - size) / 2))]
    places += [(left, top) for left in (0, width - size) for top in (0, height - size) if ten]
    if how.as_torch7:
        whole = _pixels(picture)
        crops = [_catmull_rom(_catmull_rom(whole, 1, width, x, size), 0, height, y, size) for x, y in places]
    else:
        across, down = picture.width / width, picture.height / height
        crops = [_cut(picture, size, x * across, y * down, size * across, size * down) for x, y in places]
    return torch.stack(crops + [crop.flip(1) for crop in crops if ten])


def _normalised(images: torch.Tensor, how: Input) -> torch.Tensor:
    mean, std = to_device(torch.tensor([how.mean, how.std]), images.device)
    return torch.sub(images, mean).div_(std)


def _as_input(images: torch.Tensor, how: Input) -> torch.Tensor:
    images = images.permute(0, 3, 1, 2)  # which is channels-last already
    return images if images.shape[2] == how.size else F.interpolate(images, how.size, mode="bilinear")


def plain(images: torch.Tensor, how: Input) -> torch.Tensor:
    return _as_input(_normalised(images, how), how)


def shifted(images: torch.Tensor, how: Input) -> torch.Tensor:
    """CIFAR's augmentation: a flip, and a crop from the normalised image padded with zeros."""
    count, side = images.shape[:2]
    rows, columns = torch.randint(2 * _PADDING + 1, (2, count, 1)) + torch.arange(side)
    columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    padded = F.pad(_normalised(images, how), (0, 0, *[_PADDING] * 4))
    places = (torch.arange(count)[:, None, None] * padded.shape[1] + rows[:, :, None]) * padded.shape[2] + columns[
        :, None
    ]
    chosen = padded.reshape(-1, 3).index_select(0, to_device(places.flatten(), images.device))
    return _as_input(chosen.view(images.shape), how)


def jittered(images: torch.Tensor, how: Input) -> torch.Tensor:
    """ImageNet's augmentation: brightness, contrast, saturation, lighting noise and a flip.

    The first three are linear and commute, so the original's random order changes nothing.
    """
    count = len(images)
    brightness, contrast, saturation = torch.empty(3, count, 1, 1).uniform_(0.6, 1.4)
    grey = torch.tensor(_GREY)[:, None]
    mixing = brightness * contrast * (saturation * torch.eye(3) + (1 - saturation) * grey)
    lighting = 255 * (0.1 * torch.randn(count, 1, 3) * torch.tensor(_EIGENVALUES)) @ torch.tensor(_EIGENVECTORS).t()
    drawn = mixing, brightness * (1 - contrast) * grey, lighting, torch.rand(count, 1, 1, 1) < 0.5
    mixing, toward_mean, lighting, flipped = (to_device(one, images.device) for one in drawn)
    pixels = torch.where(flipped, images.flip(2), images).float().flatten(1, 2)
    offsets = pixels.mean(1, keepdim=True) @ toward_mean + lighting
    return plain(torch.baddbmm(offsets, pixels, mixing).view(images.shape), how)
