"""Choosing the cursor for a source."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from onward.data.cursor import DataCursor, LoaderContext
from onward.data.observed.stateful import is_torchdatas
from onward.data.owned.iterable import IterableCursor
from onward.data.owned.map_style import FunctionCursor, MapStyleCursor, SequenceCursor
from onward.errors import UsageError


def is_function(source: Any) -> bool:
    return callable(source) and not isinstance(source, Iterable) and not hasattr(source, "__getitem__")


def _only_loads(source: Any) -> bool:
    """Tells whether it is a `DataLoader` that only loads. A subclass with an `__iter__` of its own may do more."""
    if not issubclass(type(source), DataLoader):  # Accelerate's only claims to be one
        return False
    # torchdata's adds only a state, which leaves out its workers' random draws.
    return type(source).__iter__ is DataLoader.__iter__ or is_torchdatas(source)


def open_cursor(source: Any, context: LoaderContext, *, epoch: int, part: int, step: int, group: int) -> DataCursor:
    if _only_loads(source):
        if isinstance(source.dataset, IterableDataset):
            return IterableCursor(source, source, context, epoch, part)
        return MapStyleCursor(source, context, epoch, part)
    if is_function(source):
        return FunctionCursor(source, context, step, group)
    if not isinstance(source, str | bytes | Mapping):
        indexable = hasattr(source, "__getitem__") and hasattr(source, "__len__") and not isinstance(source, Iterable)
        if indexable or isinstance(source, Sequence | torch.Tensor | np.ndarray):
            return SequenceCursor(source, context, epoch, part)
        if isinstance(source, Iterable):
            return IterableCursor(source, None, context, epoch, part)
    raise UsageError(
        f"Batches cannot be taken from a {type(source).__name__}. Give a DataLoader, a sequence of batches, "
        "another iterable or, to run.steps, a function of the step."
    )
