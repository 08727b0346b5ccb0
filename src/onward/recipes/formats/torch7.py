"""Torch7's `.t7` files, binary or ASCII. No Lua is run, and no length is trusted."""

from __future__ import annotations

import math
import os
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onward import UsageError
from onward.utils import units

DEEPEST = 250
LARGEST = 1 << 34
_MOST_AXES = 32
_MOST_EXPANDED = 1 << 24
_ELEMENTS = {"Byte": "u1", "Char": "i1", "Short": "<i2", "Int": "<i4", "Half": "<f2", "Float": "<f4", "Double": "<f8"}
_ARRAY_CLASS = re.compile(r"torch\.(?:Cuda(?=\w))?(Byte|Char|Short|Int|Long|Half|Float|Double|)(Tensor|Storage)")
_WORD = re.compile(rb"[ ]?([^ \n]{1,64})")


class Table:
    """Compared by identity, as in Lua. Whole numbers are ints, and the key true is `(True,)`, to differ from 1."""

    def __init__(self) -> None:
        self.pairs: dict[Any, Any] = {}

    def items_in_order(self) -> list[Any]:
        """The values under 1, 2, 3 and so on."""
        values: list[Any] = []
        while len(values) + 1 in self.pairs:
            values.append(self.pairs[len(values) + 1])
        return values


@dataclass(eq=False)
class Instance:
    """An object of a Lua class, or an inert stand-in for a function. The name is only a label."""

    name: str
    version: int = 0
    payload: Any = None

    @property
    def fields(self) -> dict[Any, Any]:
        return self.payload.pairs if isinstance(self.payload, Table) else {}


class _Malformed(Exception):
    pass


class _Binary:
    def __init__(self, data: bytes, long_bytes: int) -> None:
        self.data, self.place, self.long = data, 0, np.dtype(f"<i{long_bytes}")

    def array(self, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
        if not 0 <= count * dtype.itemsize <= len(self.data) - self.place:
            raise _Malformed(f"{count:,} values are announced, and {len(self.data) - self.place:,} bytes are left")
        self.place += count * dtype.itemsize
        return np.frombuffer(self.data, dtype, count, self.place - count * dtype.itemsize)

    def number(self, code: str) -> Any:
        code = "<" + (code if code != "l" else "q" if self.long.itemsize == 8 else "i")
        if (length := struct.calcsize(code)) > len(self.data) - self.place:
            raise _Malformed("it ends early")
        self.place += length
        return struct.unpack_from(code, self.data, self.place - length)[0]


class _Ascii(_Binary):
    def array(self, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
        if dtype.itemsize == 1 or not 0 <= count <= len(self.data) - self.place:  # bytes stay raw
            values = super().array(dtype, count)
        else:
            values = np.fromiter((self._word(float if dtype.kind == "f" else int) for _ in range(count)), dtype, count)
        self.place += count > 0 and self.data[self.place : self.place + 1] == b"\n"
        return values

    def _word(self, kind: type) -> Any:
        if not (match := _WORD.match(self.data, self.place)):
            raise _Malformed("a number is missing")
        self.place = match.end()
        return kind(match[1])

    def number(self, code: str) -> Any:
        return self.array(np.dtype(np.float64 if code == "d" else np.int64), 1)[0].item()


class _Parser:
    def __init__(self, source: _Binary) -> None:
        self._source = source
        self._seen: dict[int, Any] = {}

    def _string(self) -> str:
        return self._source.array(np.dtype("u1"), self._source.number("i")).tobytes().decode("utf-8", "surrogateescape")

    def value(self, depth: int = 0) -> Any:
        if depth > DEEPEST:
            raise _Malformed(f"it is nested more than {DEEPEST} levels deep")
        tag = self._source.number("i")
        if tag in (0, 2):
            return self._string() if tag else None
        if tag == 1:
            number = self._source.number("d")
            return int(number) if number.is_integer() else number
        if tag == 5:
            return self._source.number("i") == 1
        if tag not in (3, 4, 6, 7, 8):
            raise _Malformed(f"{tag} is no kind of value")
        index = None if tag == 6 else self._source.number("i")
        if index in self._seen:
            return self._seen[index]
        if tag == 3:
            return self._fill(self._register(index, Table()), self._source.number("i"), depth)
        if tag == 4:
            return self._instance(index, depth)
        function = self._register(index, Instance("function"))
        self._string()
        self.value(depth + 1)  # what it captured can define objects that later data refers to
        return function

    def _register(self, index: int | None, value: Any) -> Any:
        if index is not None:
            self._seen[index] = value
        return value

    def _fill(self, table: Table, count: int, depth: int, *, keyed: bool = True) -> Table:
        if count < 0:
            raise _Malformed(f"a table has {count} entries")
        for number in range(1, count + 1):
            key = self.value(depth + 1) if keyed else number
            key = (key,) if isinstance(key, bool) else ("array", id(key)) if isinstance(key, np.ndarray) else key
            table.pairs[key] = self.value(depth + 1)
        return table

    def _instance(self, index: int | None, depth: int) -> Any:
        name, version = self._string(), 0
        if match := re.fullmatch(r"V (\d{1,9})", name):
            name, version = self._string(), int(match[1])
        if match := _ARRAY_CLASS.fullmatch(name):
            dtype = self._source.long if match[1] == "Long" else np.dtype(_ELEMENTS[match[1] or "Float"])
            array = (
                self._tensor(dtype, depth)
                if match[2] == "Tensor"
                else self._source.array(dtype, self._source.number("l"))
            )
            return self._register(index, array)
        instance = self._register(index, Instance(name, version))
        if name in ("tds.Vec", "tds.Hash"):
            instance.payload = self._fill(Table(), self._source.number("l"), depth, keyed=name == "tds.Hash")
            return instance
        if name == "nn.GPU" or (name == "nn.DataParallelTable" and version >= 2):
            self.value(depth + 1)  # the devices
        instance.payload = self.value(depth + 1)
        return instance

    def _tensor(self, dtype: np.dtype[Any], depth: int) -> NDArray[Any]:
        source = self._source
        if not 0 <= (axes := source.number("i")) <= _MOST_AXES:
            raise _Malformed(f"a tensor has {axes} axes")
        sizes, strides = (source.array(source.long, axes).tolist() for _ in range(2))
        start, storage = source.number("l") - 1, self.value(depth + 1)
        if not axes or min(sizes) == 0:
            return np.empty(0, dtype)
        if (
            not isinstance(storage, np.ndarray)
            or storage.dtype != dtype
            or storage.ndim != 1
            or not storage.flags.contiguous
        ):
            raise _Malformed("a tensor has no storage of its type")
        last = start + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        if (
            min(start, *sizes, *strides) < 0
            or last >= len(storage)
            or math.prod(sizes) > max(len(storage), _MOST_EXPANDED)
        ):
            raise _Malformed(f"a tensor of {units.shape(sizes)} reaches beyond its {len(storage):,} stored values")
        steps = [stride * dtype.itemsize * (size > 1) for size, stride in zip(sizes, strides, strict=True)]
        return np.lib.stride_tricks.as_strided(storage[start:], sizes, steps, writeable=False)


def parse(data: bytes, name: str) -> Any:
    """Tensors and storages become read-only arrays that share the file's bytes."""
    problems = []
    # The file does not say how wide its writer's `long` was.
    for source in [_Ascii(data, 8)] if re.match(rb"\d\n", data) else [_Binary(data, 8), _Binary(data, 4)]:
        try:
            return _Parser(source).value()
        except (_Malformed, ValueError, OverflowError) as error:
            problems.append(f"at byte {source.place:,}, {error}")
    raise UsageError(
        f"{name} is not a whole Torch7 file: {problems[0]}. A failed save leaves such files; try an earlier one."
    )


def load(path: Path) -> Any:
    try:
        if os.path.getsize(path) > LARGEST:
            raise UsageError(f"{path} is larger than {units.size(LARGEST)}, the most that a Torch7 file may be.")
        return parse(path.read_bytes(), str(path))
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
