"""ResNet and pre-activation ResNet. The weights have torchvision's names, so an export loads there."""

from __future__ import annotations

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn

import onward

STAGES = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
_PRE_ACTIVATION_STAGES = {**STAGES, 200: (3, 24, 36, 3)}
DEEPEST = 12_002


def _convolution(inputs: int, outputs: int, side: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return layer


def classifier(inputs: int, classes: int) -> nn.Linear:
    layer = nn.Linear(inputs, classes)
    nn.init.zeros_(layer.bias)
    return layer


class GlobalMean(nn.Module):
    """Any image size will do. `AdaptiveAvgPool2d` has no deterministic gradient on CUDA."""

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return values.mean((2, 3))


class _Widen(nn.Module):
    """Shortcut A."""

    def __init__(self, extra: int, stride: int) -> None:
        super().__init__()
        self._extra, self._stride = extra, stride

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return F.pad(values[:, :, :: self._stride, :: self._stride], (0, 0, 0, 0, 0, self._extra))


class Block(nn.Module):
    def __init__(
        self, inputs: int, width: int, stride: int, shortcut: str, *, bottleneck: bool, pre: bool, opening: str
    ) -> None:
        """With `pre`, `opening` says what the first BN and ReLU feed: the "branch", "both" ways, or "none"."""
        super().__init__()
        self._pre, self._opening = pre, opening
        self.outputs = width * 4 if bottleneck else width
        narrow = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        shapes = narrow if bottleneck else [(inputs, width, 3, stride), (width, width, 3, 1)]
        self._names = [(f"conv{number}", f"bn{number}") for number in range(1, len(shapes) + 1)]
        for (conv, norm), shape in zip(self._names, shapes, strict=True):
            self.add_module(conv, _convolution(*shape))
            if not (pre and opening == "none" and norm == "bn1"):
                self.add_module(norm, nn.BatchNorm2d(shape[0] if pre else shape[1]))
        self.downsample: nn.Module = nn.Identity()
        if shortcut == "C" or (shortcut == "B" and inputs != self.outputs):
            norms = [] if pre else [nn.BatchNorm2d(self.outputs)]
            self.downsample = nn.Sequential(_convolution(inputs, self.outputs, 1, stride), *norms)
        elif inputs != self.outputs:
            self.downsample = _Widen(self.outputs - inputs, stride)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        branch = values
        for number, (conv, norm) in enumerate(self._names):
            if not self._pre:
                branch = getattr(self, norm)(getattr(self, conv)(branch.relu_() if number else branch))
                continue
            if number or self._opening != "none":
                branch = getattr(self, norm)(branch).relu_()
            if not number and self._opening == "both":
                values = branch
            branch = getattr(self, conv)(branch)
        total = branch.add_(self.downsample(values))
        return total if self._pre else total.relu_()


def _stages(style: str, net_type: str, depth: int) -> tuple[int, ...]:
    if style == "cifar":
        if (depth - 2) % 6 or not 8 <= depth <= DEEPEST:
            raise onward.UsageError(
                f"--depth {depth} does not suit CIFAR. Give 6n + 2, up to {DEEPEST}: 20, 32, 44, 56, 110, 1202…"
            )
        return ((depth - 2) // 6,) * 3
    known = _PRE_ACTIVATION_STAGES if net_type == "preresnet" else STAGES
    if depth not in known:
        raise onward.UsageError(
            f"--depth {depth} does not suit image folders. Give 18, 34, 50, 101 or 152; or 200 with --net-type "
            "preresnet."
        )
    return known[depth]


def resnet(classes: int, *, style: str, net_type: str, depth: int, shortcut: str) -> nn.Sequential:
    """`style` is "cifar" or "imagenet"."""
    stages, pre, small = _stages(style, net_type, depth), net_type == "preresnet", style == "cifar"
    channels = first = 16 if small else 64
    layers: dict[str, nn.Module] = {"conv1": _convolution(3, first, 3) if small else _convolution(3, first, 7, 2)}
    if not (small and pre):
        layers |= {"bn1": nn.BatchNorm2d(first), "relu": nn.ReLU(inplace=True)}
    if not small:
        layers["maxpool"] = nn.MaxPool2d(3, 2, 1)
    for stage, count in enumerate(stages):
        blocks = layers[f"layer{stage + 1}"] = nn.Sequential()
        for number in range(count):
            opening = "branch" if number else "both" if stage or small else "none"
            stride, bottleneck = 2 if stage and not number else 1, not small and depth >= 50
            block = Block(channels, first << stage, stride, shortcut, bottleneck=bottleneck, pre=pre, opening=opening)
            blocks.append(block)
            channels = block.outputs
    if pre:
        layers |= {"last_bn": nn.BatchNorm2d(channels), "last_relu": nn.ReLU(inplace=True)}
    return nn.Sequential(OrderedDict(layers, avgpool=GlobalMean(), fc=classifier(channels, classes)))
