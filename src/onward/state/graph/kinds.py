"""Whose code a class or a file is, and so what the walk does with an object."""

from __future__ import annotations

import argparse
import array
import ctypes
import datetime
import enum
import functools
import io
import random
import socket
import sys
import threading
import types
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from multiprocessing.sharedctypes import Synchronized
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from onward.state import State, rng
from onward.state.third_party import package_of
from onward.utils import pytree
from onward.utils.origins import is_runtime, is_users_file

SOURCES = (DataLoader, Dataset, Sampler)
AS_TEXT: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    datetime.datetime: (datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.date: (datetime.date.isoformat, datetime.date.fromisoformat),
    datetime.timedelta: (
        lambda one: [one.days, one.seconds, one.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    Decimal: (str, Decimal),
    Fraction: (str, Fraction),
    UUID: (str, UUID),
}
"""The values that a checkpoint has no tag for, and how to spell and read each."""
_VALUES = (complex, range, PurePath, np.generic, np.dtype, torch.dtype, torch.device, torch.Size, enum.Enum)
CONTAINERS = (OrderedDict, defaultdict, dict, list, deque, set, frozenset, tuple)
_CODE = (
    type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType, functools.partial,
    staticmethod, classmethod, property, weakref.ref, slice,
)  # fmt: skip
_BAGS = (types.SimpleNamespace, argparse.Namespace, types.CellType, Synchronized, State)
RESOURCES = (
    io.IOBase,
    socket.socket,
    threading.Thread,
    threading.Event,
    type(threading.Lock()),
    type(threading.RLock()),
)
_PLAIN_BASES = ("builtins", "abc", "typing", "collections", "contextlib", "types", "argparse")
_REPORTING = (
    "tqdm", "rich", "loguru", "wandb", "mlflow", "tensorboard", "tensorboardX", "comet_ml", "neptune", "clearml", "aim",
    "matplotlib", "IPython", "ipykernel", "ipywidgets", "_pytest", "optuna", "ray", "fsspec", "boto3", "botocore",
    "requests", "httpx", "psutil", "filelock", "deepspeed", "h5py", "lmdb", "accelerate.state", "accelerate.tracking",
    "torch.utils.tensorboard", "torch.distributed", "torch._dynamo", "torch._inductor", "torch.profiler", "torch.cuda",
    "torch.amp.autocast_mode", "torch.autograd", "torch._C", "torch._ops", "torch.utils.hooks",
)  # fmt: skip
"""Packages whose objects stand for something outside the script, such as a server, a display or a device."""
_READ_ONLY = ("pyarrow", "tokenizers", "sentencepiece", "tiktoken", "numpy", "regex", "torch", "PIL", "cv2")
"""Packages whose native objects a training only reads."""
_SHARDED = ("FullyShardedDataParallel", "DeepSpeedEngine")


class Kind(enum.Enum):
    """What the walk does with the objects of a class."""

    VALUE = enum.auto()
    """It cannot change, and holds no other object."""
    ARRAY = enum.auto()
    GENERATOR = enum.auto()
    """A random generator or a buffer of bytes, whose state is read and set whole."""
    ITERATOR = enum.auto()
    """It can be seen to have advanced, and cannot be set."""
    CODE = enum.auto()
    OBJECT = enum.auto()
    """A container, or an instance whose state is its attributes."""
    HANDLE = enum.auto()
    """It stands for something outside, such as a file or a logger. It is never stored, and the live one is kept."""
    OPAQUE = enum.auto()
    """Its state is out of Python's sight."""


def _file_of(kind: type) -> str | None:
    return getattr(sys.modules.get(kind.__module__), "__dict__", {}).get("__file__")


def is_users_class(kind: type) -> bool:
    if package_of(kind) in sys.stdlib_module_names or native_base(kind) is kind:
        return False
    known = kind.__module__ in sys.modules or package_of(kind) not in sys.modules
    return known and is_users_file(_file_of(kind))


def is_in(module: str | None, packages: tuple[str, ...]) -> bool:
    return f"{module}.".startswith(tuple(f"{one}." for one in packages))


def native_base(kind: type) -> type:
    """Returns the class that lays the instances out in memory."""
    for base in kind.__mro__:
        is_compiled = not base.__flags__ & (1 << 9) or type(vars(base).get("__new__")) is types.BuiltinFunctionType
        if is_compiled or base in CONTAINERS:
            return base
    return object


def is_sharded(kind: type) -> bool:
    return any(base.__name__ in _SHARDED for base in kind.__mro__)


@functools.lru_cache(256)
def is_sharded_in_place(kind: type) -> bool:
    """Tells whether FSDP2 swaps the parameters of the layers in it."""
    return any(base.__name__ == "FSDPModule" for base in kind.__mro__)


def is_only_read(kind: type) -> bool:
    return package_of(kind) in _READ_ONLY and not issubclass(kind, nn.Module)


def _is_handle(base: type) -> bool:
    if package_of(base) in sys.stdlib_module_names:
        return package_of(base) not in _PLAIN_BASES
    return is_in(base.__module__, _REPORTING) or is_runtime(_file_of(base) or "")


def _is_a_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def kind_of(kind: type) -> Kind:
    if kind in pytree.ATOMS or kind in AS_TEXT or (issubclass(kind, _VALUES) and kind is not np.void):
        return Kind.VALUE
    if issubclass(kind, torch.Tensor | np.ndarray):
        return Kind.ARRAY
    if issubclass(kind, random.SystemRandom):
        return Kind.HANDLE
    if issubclass(kind, (*rng.GENERATOR_TYPES, bytearray, array.array)):
        return Kind.GENERATOR
    if issubclass(kind, _CODE):
        return Kind.CODE
    if kind in CONTAINERS or kind is Counter or issubclass(kind, _BAGS) or _is_a_named_tuple(kind):
        return Kind.OBJECT
    if (
        issubclass(kind, torch.jit.ScriptModule | ctypes.Array | ctypes.Structure)
        or is_sharded(kind)
        or package_of(kind) == "pandas"
    ):
        return Kind.OPAQUE
    if issubclass(kind, _BaseDataLoaderIter):
        return Kind.ITERATOR
    native = native_base(kind)
    if not issubclass(kind, (nn.Module, torch.optim.Optimizer, *SOURCES)) and any(map(_is_handle, kind.__mro__)):
        return Kind.ITERATOR if package_of(kind) == "itertools" else Kind.HANDLE
    if issubclass(kind, Iterator) and (native is not object or is_in(kind.__module__, ("torch.utils.data",))):
        return Kind.ITERATOR
    if native is object or native in CONTAINERS:
        return Kind.HANDLE if kind is object else Kind.OBJECT
    return Kind.HANDLE if package_of(kind) in _PLAIN_BASES else Kind.OPAQUE
