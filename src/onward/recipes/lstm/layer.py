"""An `nn.LSTM` of one layer, run by the compiled kernel. It does no work for padding."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from onward.recipes.lstm import building

State = tuple[torch.Tensor, torch.Tensor]


def _struct(*fields: torch.Tensor | int | None) -> Any:
    words = (one.data_ptr() if isinstance(one, torch.Tensor) else one for one in fields)
    return (ctypes.c_void_p * len(fields))(*words)


def _floats(need: str, layer: Any) -> torch.Tensor:
    count = getattr(building.library(), f"{need}_floats")
    count.restype = ctypes.c_int64
    return torch.empty(count(layer), dtype=torch.float32, device="cpu")


def _described(starts: Any, *arrays: Any) -> Any:
    """kernel.c's `layer`."""
    _, _, _, weight_ih, weight_hh, *_ = arrays
    counts = torch.get_num_threads(), len(starts) - 2, weight_hh.shape[1], weight_ih.shape[1]
    return _struct(*counts, ctypes.addressof(starts), *arrays)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, sizes: Sequence[int], ids: torch.Tensor | None, state: State, *factors: torch.Tensor
    ) -> torch.Tensor:
        starts = ctx.starts = _struct(*itertools.accumulate([0, *sizes, 0]))
        first_hidden, cells = state
        hidden, outputs = (cells.new_empty(starts[-1], factors[-1].shape[1]) for _ in range(2))
        hidden[: sizes[0]] = first_hidden
        arrays = ids, *factors, hidden
        memory = _floats("memory", _described(starts, *arrays))
        layer = _described(starts, *arrays, memory)
        more = cells, outputs, _floats("scratch", layer)
        building.library().forward(layer, *map(ctypes.c_void_p, _struct(*more)))
        ctx.save_for_backward(*arrays, memory)
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, by_outputs: torch.Tensor) -> Any:
        _, table, *factors, hidden, _ = arrays = ctx.saved_tensors
        layer, gradients = _described(ctx.starts, *arrays), (torch.zeros_like(table), *map(torch.empty_like, factors))
        more = by_outputs.contiguous(), hidden.new_zeros(ctx.starts[1], hidden.shape[1]), _floats("scratch", layer)
        building.library().backward(layer, _struct(*gradients), *map(ctypes.c_void_p, _struct(*more)))
        return None, None, None, *gradients


def recur(
    lstm: Any, values: torch.Tensor, sizes: Sequence[int], state: State | None = None, ids: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's output, and each stream's last cell state. States are shaped as torch's, and get no gradient.

    Rows and `sizes` are as in a `PackedSequence`. With `ids`, a row is `values[id]`, and `values` is projected once.
    """
    shape, rows = (1, sizes[0], lstm.hidden_size), len(values if ids is None else ids)
    hidden, cells = state or [values.new_zeros(shape)] * 2
    cells = cells.detach().clone(memory_format=torch.contiguous_format)
    table, weight_ih, weight_hh = lstm.bias_ih_l0 + lstm.bias_hh_l0, lstm.weight_ih_l0, lstm.weight_hh_l0
    # The kernel trusts all that is checked here, and would write out of bounds.
    ordered = sizes[-1] > 0 and list(sizes) == sorted(sizes, reverse=True)
    if values.shape[1:] != (lstm.input_size,) or cells.shape != shape or sum(sizes) != rows or not ordered:
        raise ValueError("The values must fit the layer, and the sizes must add up to the rows and never grow.")
    if ids is not None:
        ids = ids.long().contiguous()
        if ids.numpy().view("u8").max() >= len(values):  # a negative id is a huge one here
            F.embedding(ids, values)  # raises, in a way that the guard can name
        table = F.linear(values, weight_ih, table)
        values, weight_ih = values.new_empty(rows, 0), values.new_empty(len(weight_ih), 0)
    factors = [one.contiguous() for one in (table, values, weight_ih, weight_hh)]
    if any(not one.is_cpu or one.dtype != torch.float32 for one in (cells, *factors)):
        raise TypeError("The compiled LSTM takes float32 on the CPU.")
    return _Layer.apply(sizes, ids, (hidden, cells), *factors), cells  # type: ignore[no-untyped-call]
