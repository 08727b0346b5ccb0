"""fb.resnet.torch's models, rebuilt from their module tree: the released ResNet-50 is not what its code builds."""

from __future__ import annotations

import functools
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import onward
from onward.recipes.formats import torch7
from onward.recipes.resnet.model import GlobalMean

MOST_MODULES, DEEPEST = 100_000, 40
Layer = list[Any]
"""A kind, and then its arguments or its children."""


class _Branches(nn.Sequential):
    def forward(self, values: torch.Tensor) -> list[torch.Tensor]:
        return [branch(values) for branch in self]


class _Concatenated(nn.Sequential):
    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return torch.cat([branch(values) for branch in self], 1)


class _Sum(nn.Module):
    def forward(self, values: list[torch.Tensor]) -> torch.Tensor:
        return functools.reduce(torch.add, values)


class _Scale(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self._factor = factor

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return values * self._factor


_CONTAINERS = {"Sequential": nn.Sequential, "ConcatTable": _Branches, "Concat": _Concatenated}
_LEAVES: dict[str, Any] = {
    "ReLU": nn.ReLU,
    "Identity": nn.Identity,
    "CAddTable": _Sum,
    "View": nn.Flatten,
    "Reshape": nn.Flatten,
    "Convolution": nn.Conv2d,
    "BatchNormalization": nn.BatchNorm2d,
    "Linear": nn.Linear,
    "Mean": GlobalMean,
    "MaxPooling": nn.MaxPool2d,
    "AveragePooling": nn.AvgPool2d,
    "MulConstant": _Scale,
    "Dropout": nn.Dropout,
}


def _module(layer: Layer) -> nn.Module:
    kind, *rest = layer
    return _CONTAINERS[kind](*map(_module, rest)) if kind in _CONTAINERS else _LEAVES[kind](*rest)


def build(layers: list[Layer]) -> nn.Sequential:
    names = [*map(str, range(len(layers) - 1)), "fc"]
    return nn.Sequential(OrderedDict(zip(names, map(_module, layers), strict=True)))


class _Reader:
    def __init__(self, path: Path) -> None:
        self.weights: list[torch.Tensor] = []
        self._path, self._modules = path, 0
        self._room = 4 * path.stat().st_size  # references and strides let a small file describe a huge model

    def _keep(self, *arrays: Any) -> None:
        for array in arrays:
            self._room -= array.size
            if self._room < 0:
                raise ValueError("it describes more weights than it holds")
            self.weights.append(torch.from_numpy(np.array(array, np.float32)))

    def layer(self, module: torch7.Instance, depth: int = 0) -> Layer:
        self._modules += 1
        if self._modules > MOST_MODULES or depth > DEEPEST:
            raise ValueError(f"it has over {MOST_MODULES:,} modules or {DEEPEST} levels")
        kind, fields = module.name.rpartition(".")[2].removeprefix("Spatial").removesuffix("MM"), module.fields
        if kind == "DataParallelTable":
            return self.layer(fields["modules"].pairs[1], depth + 1)
        if kind in _CONTAINERS and fields.get("dimension", 2) == 2:
            return [kind, *(self.layer(child, depth + 1) for child in fields["modules"].items_in_order())]
        if kind not in _LEAVES or kind == "Mean":
            raise onward.UsageError(f"{self._path} has a {module.name}, which no model of fb.resnet.torch has.")
        return [kind, *self._arguments(kind, fields)]

    def _arguments(self, kind: str, fields: dict[str, Any]) -> list[Any]:
        kernel, stride, pad = ([int(fields.get(name + axis, 0)) for axis in "HW"] for name in ("k", "d", "pad"))
        biases = [fields["bias"]] if np.size(fields.get("bias", ())) else []
        if kind == "Convolution":
            inputs, outputs, groups = fields["nInputPlane"], fields["nOutputPlane"], fields.get("groups", 1)
            self._keep(fields["weight"].reshape(outputs, inputs // groups, *kernel), *biases)
            return [inputs, outputs, kernel, stride, pad, 1, groups, bool(biases)]
        if kind == "BatchNormalization":
            eps, mean, affine = float(fields["eps"]), fields["running_mean"], "weight" in fields
            variance = fields["running_var"] if "running_var" in fields else fields["running_std"] ** -2.0 - eps
            self._keep(*([fields["weight"], *biases] if affine else []), mean, variance, np.zeros(()))
            return [len(mean), eps, float(fields["momentum"]), affine]
        if kind == "Linear":
            self._keep(fields["weight"], *biases)
            return [*reversed(fields["weight"].shape), bool(biases)]
        if kind.endswith("Pooling"):
            return [kernel, stride, pad, *([1] if kind == "MaxPooling" else []), bool(fields.get("ceil_mode"))]
        number = {"MulConstant": "constant_scalar", "Dropout": "p"}.get(kind)
        return [float(fields[number])] if number else []


def resume_point(pointer: Path) -> tuple[Path, int]:
    """The model that a `latest.t7` names, and the epochs that it has had."""
    table = torch7.load(pointer)
    pairs = table.pairs if isinstance(table, torch7.Table) else {}
    if not isinstance(pairs.get("modelFile"), str) or not isinstance(pairs.get("epoch"), int):
        raise onward.UsageError(f"{pointer} names no model and epoch. Give a model_N.t7.")
    return pointer.with_name(Path(pairs["modelFile"]).name or "model.t7"), pairs["epoch"]


def read(path: Path) -> tuple[list[Layer], dict[str, torch.Tensor]]:
    if path.name == "latest.t7":
        path = resume_point(path)[0]
    root, reader = torch7.load(path), _Reader(path)
    try:
        if not isinstance(root, torch7.Instance):
            raise ValueError("it holds no network")
        kind, *layers = reader.layer(root)
        if kind != "Sequential" or layers[0][0] != "Convolution" or layers[-1][0] != "Linear":
            raise ValueError("it does not run from a convolution to a linear layer")
        if layers[-3][0] == "AveragePooling":  # the same at the size that it was made for
            layers[-3] = ["Mean"]
        with torch.device("meta"):
            empty = build(layers).eval()
            empty(torch.empty(1, 3, 224, 224))
        weights = dict(zip(empty.state_dict(), reader.weights, strict=True))
        if any(weights[name].shape != value.shape for name, value in empty.state_dict().items()):
            raise ValueError("its weights do not fit its layers")
    except onward.UsageError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError, ArithmeticError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        raise onward.UsageError(
            f"{path} is not a model of fb.resnet.torch ({reason}). Give a model_N.t7 or a resnet-N.t7."
        ) from None
    return layers, weights


def class_names(path: Path) -> list[str]:
    """From the index that the original keeps in gen/."""
    table = torch7.load(path)
    names = table.pairs.get("classList") if isinstance(table, torch7.Table) else None
    if not isinstance(names, torch7.Table):
        raise onward.UsageError(f"{path} has no classList. Give the original's gen/imagenet.t7.")
    return [str(name) for name in names.items_in_order()]
