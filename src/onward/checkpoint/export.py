"""Plain weights, for programs that know nothing of Onward."""

from __future__ import annotations

import io
from pathlib import Path

import torch

from onward.checkpoint import loading, tensor_file
from onward.errors import UsageError
from onward.state.serialization import DTYPE_CODES
from onward.utils import units
from onward.utils.atomic_write import replacing


def export_weights(source: Path, out: Path, which: str, name: str | None) -> str:
    """Returns what was done. `out` is replaced only by a whole file."""
    if out.suffix not in (".safetensors", ".pt", ".pth", ".bin") or out.is_dir():
        raise UsageError(f"{out} must be a file whose name ends in .safetensors, or in .pt for torch.load.")
    if out.resolve().parent.joinpath("manifest.json").exists() and out.name.startswith(("state.", "rank-")):
        raise UsageError(f"{out} is part of a checkpoint. Choose another name.")
    stored = loading.choose(source, which)
    modules = [key for key, notes in stored.state.get("notes", {}).items() if notes["kind"] == "module"]
    name = name or (modules[0] if len(modules) == 1 else "model")
    if name not in modules:
        raise UsageError(
            f"{source} has no module named {name!r}. Choose with --name: {', '.join(modules) or 'there is none'}."
        )
    weights = stored.state["tracked"][name]
    if out.suffix == ".safetensors":
        for key, value in weights.items():
            if not isinstance(value, torch.Tensor) or value.is_sparse or value.dtype not in DTYPE_CODES:
                raise UsageError(f"{name}.{key} is nothing that safetensors can hold. Export to a .pt file.")
        data = tensor_file.blocks(weights)
    else:
        buffer = io.BytesIO()
        torch.save(weights, buffer)
        data = tensor_file.Contents(buffer.getvalue())
    with replacing(out, advice=f"It needs {units.size(len(data))}.") as (draft,):
        written = tensor_file.write_synced(draft, data)["bytes"]
    return f"Wrote {name} at {stored.checkpoint} to {out} ({units.size(written)})."
