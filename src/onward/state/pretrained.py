"""What `from_pretrained` needs besides the weights, so that an export can be made without the script."""

from __future__ import annotations

import json
import sys
from contextlib import suppress
from typing import Any

from torch import nn

from onward.state.handlers.wrappers import unwrapped


def describe(module: nn.Module) -> dict[str, Any] | None:
    """Returns the files of the outermost PEFT or transformers model in `module`, if it has one."""
    peft = getattr(sys.modules.get("peft.peft_model"), "PeftModel", ())
    whole = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    for place, model in unwrapped(module).named_modules() if peft or whole else ():
        with suppress(Exception):  # a config that cannot be written must not stop a checkpoint
            if isinstance(model, peft):
                return {"place": place, "opener": "PeftModel.from_pretrained", "files": _adapter_files(model)}
            if isinstance(model, whole):
                return {"place": place, "opener": "from_pretrained", "files": _model_files(model)}
    return None


def _model_files(model: Any) -> dict[str, Any]:
    config = json.loads(model.config.to_json_string(use_diff=True)) | {"architectures": [type(model).__name__]}
    config["dtype"] = str(model.dtype).removeprefix("torch.")
    files = {"config.json": json.dumps(config, indent=2), "model.safetensors": dict(model.state_dict())}
    if getattr(model, "generation_config", None) is not None and model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string()
    return files


def _adapter_files(model: Any) -> dict[str, Any]:
    name = model.active_adapters[0]
    config = model.peft_config[name].to_dict() | {"inference_mode": True}
    # Left to itself, PEFT would ask the hub whether the embeddings have been resized.
    weights = sys.modules["peft"].get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    held = {one.data_ptr() for one in weights.values()}
    trained = ((key, one) for key, one in model.named_parameters() if one.requires_grad and f".{name}" not in key)
    weights |= {key: one.detach() for key, one in trained if one.data_ptr() not in held}
    text = json.dumps(config, indent=2, default=lambda value: sorted(value) if isinstance(value, set) else str(value))
    return {"adapter_config.json": text, "adapter_model.safetensors": dict(weights)}
