"""A model with its class names and its way of reading images, from a run, a file or a model hub."""

from __future__ import annotations

import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

import onward
from onward.recipes.common import Record, load_model_state
from onward.recipes.formats import text
from onward.recipes.resnet import imported, model
from onward.recipes.resnet.transforms import INPUTS, Input
from onward.utils import units

RECIPE = "resnet"
_LARGEST_CONFIG = 1 << 26
_FROM_TRANSFORMERS: list[tuple[str, Any]] = [
    (r"^(module|resnet)\.", ""),
    (r"^embedder\.embedder\.", "layer.0."),
    (r"^encoder\.stages\.(\d)\.layers", lambda match: f"layer{int(match[1]) + 1}"),
    (r"layer\.(\d)\.convolution", lambda match: f"conv{int(match[1]) + 1}"),
    (r"layer\.(\d)\.normalization", lambda match: f"bn{int(match[1]) + 1}"),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
    (r"^classifier\.1", "fc"),
]


@dataclass(frozen=True)
class Description:
    architecture: dict[str, Any]
    """The arguments of `model.resnet`, or the "layers" of a Torch7 model."""
    classes: list[str]
    input: Input

    def build(self, weights: dict[str, torch.Tensor] | None = None) -> nn.Sequential:
        if layers := self.architecture.get("layers"):
            network = imported.build(layers)
            network[-1] = model.classifier(layers[-1][1], len(self.classes))
        else:
            network = model.resnet(len(self.classes), **self.architecture)
        network.load_state_dict(weights or {}, strict=False)
        return network

    def record(self) -> Record:
        return Record(asdict(self))

    @classmethod
    def stored_in(cls, state: Any) -> Description:
        stored = Record.read(state["description"])
        return cls(stored["architecture"], stored["classes"], Input(**stored["input"]))

    @property
    def has_names(self) -> bool:
        return self.classes != _numbered(len(self.classes))


@dataclass(frozen=True)
class Source:
    description: Description
    weights: dict[str, torch.Tensor]
    config: dict[str, Any] | None = None
    """A run's."""


def _numbered(count: int) -> list[str]:
    return [f"class {number}" for number in range(count)]


def load(name: str, which: str | None = None, class_names: str | None = None) -> Source:
    source = _load(name, which)
    if class_names is None:
        return source
    names, count = _class_names(class_names), len(source.description.classes)
    if len(names) != count:
        raise onward.UsageError(f"{class_names} has {len(names):,} names, and {name} has {count:,} classes.")
    return replace(source, description=replace(source.description, classes=names))


def _class_names(name: str) -> list[str]:
    if not (path := Path(name)).is_file():
        return _load(name, None).description.classes
    if path.suffix.lower() == ".t7":
        return imported.class_names(path)
    return [line.strip() for line in text.read_text(path, _LARGEST_CONFIG).split("\n") if line.strip()]


def _load(name: str, which: str | None) -> Source:
    path = Path(name)
    path = next((file for file in (path / "model.safetensors", path / "latest.t7") if file.is_file()), path)
    if path.is_dir():
        state = load_model_state(path, which, RECIPE)
        return Source(Description.stored_in(state), state["model"], state.config)
    if not path.exists():
        return _from_safetensors(_downloaded(name), name)
    if path.suffix.lower() in (".t7", ".net"):
        layers, weights = imported.read(path)
        count, large = layers[-1][2], layers[0][3][0] > 3
        how = INPUTS["imagenet" if large else "cifar100" if count == 100 else "cifar10"]
        return Source(Description({"layers": layers}, _numbered(count), replace(how, as_torch7=True)), weights)
    if path.suffix.lower() != ".safetensors":
        raise onward.UsageError(
            f"{path} is not a .safetensors or .t7 file. Pickled weights (.pth, .pt, .bin) can run code, so they are "
            "not read. If you trust them, convert them with safetensors.torch.save_file(torch.load(IN), OUT)."
        )
    return _from_safetensors(path, name)


def _downloaded(name: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or name.endswith((".t7", ".safetensors")):
        raise onward.UsageError(f"{name} does not exist. Give a run's folder, a model file, or a hub's owner/name.")
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, "config.json")
        return Path(hf_hub_download(name, "model.safetensors"))
    except Exception as error:  # its kinds depend on the HTTP library beneath
        raise onward.UsageError(
            f"{name} is not a folder here, and its model.safetensors could not be fetched from the hub "
            f"({type(error).__name__}). Check the name and the network."
        ) from None


def _from_safetensors(path: Path, name: str) -> Source:
    try:
        stored = safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise onward.UsageError(f"{name} is not a whole safetensors file ({error}). Fetch it again.") from None
    weights = {}
    for key, value in stored.items():
        for pattern, replacement in _FROM_TRANSFORMERS:
            key = re.sub(pattern, replacement, key)
        if not key.endswith("num_batches_tracked"):
            weights[key] = value
    beside = path.with_name("config.json")
    config = text.read_json(beside, _LARGEST_CONFIG) if path.stem == "model" and beside.is_file() else {}
    config = config if isinstance(config, dict) else {}
    blocks = tuple(
        sum(bool(re.fullmatch(rf"layer{n}\.\d+\.conv1\.weight", key)) for key in weights) for n in range(1, 5)
    )
    small, pre = not blocks[3], "last_bn.weight" in weights
    architecture: dict[str, Any] = {
        "style": "cifar" if small else "imagenet",
        "net_type": "preresnet" if pre else "resnet",
        "depth": sum(blocks) * (3 if "layer1.0.conv3.weight" in weights else 2) + 2,
        "shortcut": "ABC"[sum(f"layer2.{number}.downsample.0.weight" in weights for number in (0, 1))],
    }
    count = weights["fc.bias"].numel() if "fc.bias" in weights else 1
    try:
        with torch.device("meta"):
            expected = model.resnet(count, **architecture).state_dict()
    except onward.UsageError:
        expected = {}
    shapes = [{key: one[key].shape for key in one if "num_batches" not in key} for one in (expected, weights)]
    misfits = sorted({key for key, _ in shapes[0].items() ^ shapes[1].items()})
    misfits += [key for key in ("downsample_in_bottleneck", "downsample_in_first_stage") if config.get(key)]
    if misfits or not expected:
        raise onward.UsageError(
            f"{name} is not a standard ResNet: {units.some(misfits, 3) or 'it is empty'}. Give one such as "
            "timm/resnet18.a1_in1k or microsoft/resnet-50."
        )
    labels = config.get("id2label") or config.get("label_names")
    labels = [labels.get(str(number)) for number in range(count)] if isinstance(labels, dict) else labels
    names = list(map(str, labels)) if isinstance(labels, list) and len(labels) == count else _numbered(count)
    how = INPUTS["imagenet" if not small else "cifar100" if count == 100 else "cifar10"]
    return Source(Description(architecture, names, _as_configured(how, config.get("pretrained_cfg"))), weights)


def _as_configured(how: Input, timm: Any) -> Input:
    try:
        mean, std = ([255 * float(timm[key][channel]) for channel in range(3)] for key in ("mean", "std"))
    except (TypeError, LookupError, ValueError):
        return how
    return replace(how, mean=mean, std=std)
