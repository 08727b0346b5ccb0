"""Checking ids and targets on the host. On CUDA a bad one would ruin the context before it could be named."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from onward.state import devices, sharding
from onward.state.tracked import Tracked
from onward.utils import pytree

FIRST_STEPS = 3


class OutOfRange(IndexError):
    """An id or a target lies outside its table."""

    def __init__(self, predicate: str, value: int) -> None:
        super().__init__(f"The batch {predicate}. Take the model's size from the data, or mend the data.")
        self.predicate, self.value = predicate, value


def place_of(value: int, batch: Any) -> str:
    """Returns where the batch holds that id, as in "batch[0][3, 5]". Nothing if it was computed from the batch."""
    for path, array in pytree.arrays(batch):
        ids = torch.as_tensor(array) if isinstance(array, torch.Tensor) or array.dtype.kind in "iu" else None
        if ids is not None and not ids.is_floating_point() and ids.ndim and len(places := (ids == value).nonzero()):
            return f"batch{path}[{', '.join(map(str, places[0].tolist()))}]"
    return ""


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], place: int, name: str) -> Any:
    return args[place] if place < len(args) else kwargs.get(name)


def _offender(values: Any, limit: int, ignored: int | None = None) -> int | None:
    if not isinstance(values, torch.Tensor) or values.is_floating_point() or values.is_nested or values.is_meta:
        return None
    if torch._C._functorch.is_functorch_wrapped_tensor(values):
        return None
    values = sharding.local(values).cpu().long()
    bad = values[((values < 0) | (values >= limit)) & (values != (0 if ignored is None else ignored))]
    return int(bad[0]) if bad.numel() else None


class BoundsCheck(TorchFunctionMode):
    """It waits for the device at each check, so it is on only for the first steps and for examinations."""

    def __init__(self, tracked: Tracked) -> None:
        super().__init__()
        self._tracked = tracked

    def __enter__(self) -> BoundsCheck:
        # nn.Transformer leaves its fast path, which has other bits, if this function reports a mode.
        self._has_torch_function: Callable[[Any], bool] = torch.overrides.has_torch_function
        torch.overrides.has_torch_function = self._as_if_absent  # type: ignore[assignment]
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)  # type: ignore[no-untyped-call]
        torch.overrides.has_torch_function = self._has_torch_function  # type: ignore[assignment]

    def _as_if_absent(self, relevant_args: Any, /) -> bool:
        if torch.compiler.is_compiling() or torch.overrides._get_current_function_mode() is not self:
            return self._has_torch_function(relevant_args)
        with torch.overrides._pop_mode_temporarily():
            return bool(self._has_torch_function(relevant_args))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or devices.is_capturing():
            return func(*args, **kwargs)
        if func in (F.embedding, F.embedding_bag):
            weight = _argument(args, kwargs, 1, "weight")
            if (value := _offender(_argument(args, kwargs, 0, "input"), len(weight))) is not None:
                raise OutOfRange(
                    f"has the id {value:,}, and {self._layer_with(weight)} has {len(weight):,} rows (ids 0 to "
                    f"{len(weight) - 1:,})",
                    value,
                )
        elif func in (F.cross_entropy, F.nll_loss):
            scores = _argument(args, kwargs, 0, "input")
            classes = scores.shape[min(1, scores.ndim - 1)] if scores.ndim else 1
            self._targets(func, _argument(args, kwargs, 1, "target"), classes, kwargs.get("ignore_index", -100))
        elif func is F.ctc_loss:
            targets, lengths = _argument(args, kwargs, 1, "targets"), _argument(args, kwargs, 3, "target_lengths")
            if targets.ndim == 2:  # the padding may hold anything
                targets = targets.cpu()[torch.arange(targets.shape[1]) < torch.as_tensor(lengths).cpu()[:, None]]
            self._targets(func, targets, _argument(args, kwargs, 0, "log_probs").shape[-1])
        elif func is F.one_hot and (classes := _argument(args, kwargs, 1, "num_classes") or -1) > 0:
            self._targets(func, args[0], classes)
        return func(*args, **kwargs)

    @staticmethod
    def _targets(func: Callable[..., Any], targets: Any, classes: int, ignored: int | None = None) -> None:
        if (value := _offender(targets, classes, ignored)) is not None:
            raise OutOfRange(
                f"has the target {value:,}, and {func.__name__} has {classes:,} classes (0 to {classes - 1:,})", value
            )

    def _layer_with(self, weight: torch.Tensor) -> str:
        for name, module in self._tracked.layers().items():
            if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.weight is weight:
                return f"{name} ({type(module).__name__})"
        return "the embedding"
