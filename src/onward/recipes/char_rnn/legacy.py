"""torch-rnn's `.t7` checkpoints, in the form in which `onward.load` gives ours."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch

import onward
from onward.recipes.char_rnn.model import CharRNN, Shape
from onward.recipes.formats import torch7, torch_rnn
from onward.recipes.text.tokens import Vocabulary

_GATE_ORDER = [0, 1, 3, 2]
"""Torch7's blocks are input, forget, output, candidate. PyTorch's last two are the other way round."""


class Imported(dict[str, Any]):
    step: int
    config: dict[str, Any]


def _tensor(array: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(array, np.float32))


def _recurrent(layer: torch7.Instance) -> dict[str, torch.Tensor]:
    weight, bias = _tensor(layer.fields["weight"]).T, _tensor(layer.fields["bias"])
    if layer.name == "nn.LSTM":
        weight, bias = (blocks.unflatten(0, (4, -1))[_GATE_ORDER].flatten(0, 1) for blocks in (weight, bias))
    inputs = layer.fields["input_dim"]
    weights = {"weight_ih_l0": weight[:, :inputs], "weight_hh_l0": weight[:, inputs:]}
    return weights | {"bias_ih_l0": bias, "bias_hh_l0": torch.zeros_like(bias)}


def _batch_norm(layer: torch7.Instance) -> dict[str, torch.Tensor]:
    fields = dict(layer.fields)
    if "running_var" not in fields:  # the oldest version stored 1 / sqrt(variance + eps)
        fields["running_var"] = fields["running_std"] ** -2.0 - fields["eps"]
    weights = {name: _tensor(fields[name]) for name in ("weight", "bias", "running_mean", "running_var")}
    return weights | {"num_batches_tracked": torch.tensor(0)}


def _convert(checkpoint: dict[Any, Any]) -> Imported:
    """The architecture comes from the layers: after -init_from, the stored flags do not describe it."""
    model, flags = checkpoint["model"].fields, checkpoint["opt"].pairs
    layers = model["net"].fields["modules"].items_in_order()

    def named(*names: str) -> list[torch7.Instance]:
        return [layer for layer in layers if layer.name in names]

    rnns, norms = named("nn.LSTM", "nn.VanillaRNN"), named("nn.BatchNormalization")
    weights = {"embedding.weight": _tensor(named("nn.LookupTable")[0].fields["weight"])}
    weights |= {f"output.{name}": _tensor(named("nn.Linear")[0].fields[name]) for name in ("weight", "bias")}
    for prefix, group, convert in (("rnns", rnns, _recurrent), ("norms", norms, _batch_norm)):
        for number, layer in enumerate(group):
            weights |= {f"{prefix}.{number}.{name}": value for name, value in convert(layer).items()}
    tokens, as_bytes = torch_rnn.tokens_from_names(model["idx_to_token"].items_in_order())
    widths = weights["embedding.weight"].shape[1], weights["output.weight"].shape[1]
    shape = Shape(
        "lstm" if rnns[0].name == "nn.LSTM" else "rnn", *widths, len(rnns), model.get("dropout", 0), bool(norms)
    )
    with torch.device("meta"):  # checks every shape without trusting one with memory
        CharRNN(len(tokens), shape).load_state_dict(weights, assign=True)
    imported = Imported(model=weights, vocabulary=Vocabulary(tokens).state_dict())
    imported.step = int(checkpoint.get("i", 0))  # the first releases did not store it
    imported.config = vars(shape) | {"as_bytes": as_bytes, "checksum": None, "first_iteration": 0}
    imported.config |= {name: str(flags[name]) for name in ("input_h5", "input_json")}
    imported.config |= {name: max(1, int(flags[name])) for name in ("batch_size", "seq_length")}
    return imported


def load(path: Path) -> Imported:
    root = torch7.load(path)
    try:
        return _convert(root.pairs)
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise onward.UsageError(
            f"{path} is a Torch7 file, but not a checkpoint of torch-rnn ({error!r:.200}). Give one that its "
            "train.lua wrote."
        ) from None
