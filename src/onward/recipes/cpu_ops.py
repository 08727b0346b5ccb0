"""The fastest way to multiply on this machine. It goes by the processor, never by a timing, so a resume agrees."""

from __future__ import annotations

import functools
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F


@functools.cache
def _processor() -> frozenset[str]:
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        return frozenset(file.read(1 << 13).split())
    return frozenset()


def _is_amd() -> bool:
    return "AuthenticAMD" in _processor() and bool(torch.backends.mkldnn.is_available())


def working_type(precision: str, device: torch.device) -> torch.dtype:
    """For products and convolutions. The weights stay float32."""
    if precision != "auto":
        return torch.bfloat16 if precision == "bfloat16" else torch.float32
    if device.type == "cuda":
        gains = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        # Intel's avx512_bf16, without AMX, is slower than its float32.
        gains = device.type == "cpu" and ("amx_bf16" in _processor() or (_is_amd() and "avx512_bf16" in _processor()))
    return torch.bfloat16 if gains else torch.float32


def linear(values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Computes `F.linear` without a gradient. Runs that began on AMD need the bits of oneDNN's product to resume."""
    if values.is_cpu and values.dtype == torch.float32 and _is_amd():
        product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(values, weight, bias, "none", [], "")
        return product
    return F.linear(values, weight, bias)


def dropout(values: torch.Tensor, share: float) -> torch.Tensor:
    """Drops a share, rounded to 1 in 65,536, with one draw for four elements. Stored runs need these masks."""
    dropped = round(share * 2**16)
    if not values.is_cpu or not 0 < dropped < 2**16:
        return F.dropout(values, share)
    draws = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-values.numel() // 4)).view(np.uint16)
    kept = torch.from_numpy(draws[: values.numel()] >= dropped).view(values.shape)
    return values * kept.to(values.dtype).mul_(2**16 / (2**16 - dropped))
