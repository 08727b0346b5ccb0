"""`--compile`: fused kernels, and on a GPU one CUDA graph in place of many launches."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from onward.recipes.common import note


def compile_in_place(model: nn.Module, device: torch.device) -> bool:
    """Returns False where that cannot be done."""
    try:
        torch.compile(torch.sin)(torch.ones(2, device=device))
    except Exception as error:
        note(f"torch.compile does not work here, so training goes on without it: {str(error).splitlines()[0][:200]}")
        return False
    # Or it would pick kernels by timing them and by the shapes seen so far, and a resume would differ.
    options = {"deterministic": True, "triton.cudagraphs": device.type == "cuda"}
    model.compile(dynamic=False, options=options)
    return True


def eagerly(compiled: bool) -> AbstractContextManager[Any]:
    return torch.compiler.set_stance("force_eager") if compiled else nullcontext()
