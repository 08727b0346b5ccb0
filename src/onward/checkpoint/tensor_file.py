"""Writes and reads the safetensors format.

The library cannot checksum as it goes, and its writer hides the errno that tells a full disk from a broken one.
"""

from __future__ import annotations

import json
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash

from onward.rundir.checkpoint_index import FileEntry
from onward.state.serialization import DTYPE_CODES, as_bytes
from onward.utils import digests
from onward.utils.files import sync_file

_BLOCK, _READERS = 1 << 22, 2
Stretch = tuple[int, list[memoryview]]
"""A place in a file, and the memory that it is read into."""
ALL_CODES = DTYPE_CODES | {torch.complex64: "C64", torch.uint16: "U16", torch.uint32: "U32", torch.uint64: "U64"}
"""An export may also have these. A checkpoint keeps them as bytes, for older releases of safetensors."""


@dataclass(frozen=True)
class Contents:
    """A file's bytes. A tensor that is not yet contiguous and on the host is copied only while it is written."""

    head: bytes
    tensors: Sequence[torch.Tensor] = ()
    wait: Callable[[], None] = lambda: None
    """Returns once the tensors have arrived from their device."""

    def __len__(self) -> int:
        return len(self.head) + sum(tensor.nbytes for tensor in self.tensors)

    def __iter__(self) -> Iterator[memoryview]:
        self.wait()
        yield memoryview(self.head)
        for tensor in self.tensors:
            yield digests.as_array(as_bytes(tensor.cpu())).data


def blocks(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None = None) -> Contents:
    header: dict[str, Any] = {"__metadata__": {**(metadata or {}), "format": "pt"}}
    data, offset = [], 0
    # The widest types go first, so that each tensor is aligned without padding.
    for key, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        span = [offset, offset + tensor.nbytes]
        header[key] = {"dtype": ALL_CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
        offset = span[1]
        if tensor.numel():
            data.append(tensor)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return Contents(len(text).to_bytes(8, "little") + text, data)


def write_synced(path: Path, views: Iterable[memoryview], progress: Callable[[], None] = lambda: None) -> FileEntry:
    """Writes and syncs a file, calls `progress` after each block, and returns the file's entry for a manifest."""
    digest, length = xxhash.xxh3_128(), 0
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    try:
        for block in (view[start : start + _BLOCK] for view in views for start in range(0, len(view), _BLOCK)):
            digest.update(block)
            length += len(block)
            while block:  # a short write is not an error, but the next one may be
                block = block[os.write(descriptor, block) :]
            progress()
        sync_file(descriptor)
    finally:
        os.close(descriptor)
    return {"bytes": length, "xxh3_128": digest.hexdigest()}


def _stretches(tensors: Iterable[torch.Tensor], offset: int) -> Iterator[Stretch]:
    """Yields their memory in stretches of about a block."""
    views, size = [], 0
    for whole in (digests.as_array(as_bytes(one)).data for one in tensors if one.numel()):
        for start in range(0, len(whole), _BLOCK):
            views.append(view := whole[start : start + _BLOCK])
            if (size := size + len(view)) >= _BLOCK:
                yield offset, views
                offset, views, size = offset + size, [], 0
    yield offset, views


def _fill(path: Path, stretch: Stretch) -> list[memoryview]:
    with open(path, "rb") as file:
        file.seek(stretch[0])
        return [view[: file.readinto(view)] for view in stretch[1]]


def _read_ahead(path: Path, stretches: Iterable[Stretch]) -> Iterator[memoryview]:
    """Threads share the first touch of each page, which takes most of the time. They stay within the cache's reach."""
    with ThreadPoolExecutor(_READERS) as pool:
        reading = deque[Future[list[memoryview]]]()
        for stretch in stretches:
            reading.append(pool.submit(_fill, path, stretch))
            yield from reading.popleft().result() if len(reading) > _READERS else ()
        for last in reading:
            yield from last.result()


def read_verified(path: Path, entry: FileEntry) -> dict[str, torch.Tensor] | None:
    """Reads each byte once, into its tensor and the checksum. Returns None unless the file is as `entry` says."""
    dtypes, digest, tensors = {code: dtype for dtype, code in ALL_CODES.items()}, xxhash.xxh3_128(), {}
    with suppress(OSError, ValueError, LookupError, TypeError, RuntimeError, AttributeError), open(path, "rb") as file:
        size, length = os.fstat(file.fileno()).st_size, int.from_bytes(start := file.read(8), "little")
        if size != entry["bytes"] or (left := size - 8 - length) < 0:
            return None
        digest.update(start + (text := file.read(length)))
        (header := json.loads(text)).pop("__metadata__", None)
        for key, one in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if (left := left - math.prod(one["shape"]) * dtypes[one["dtype"]].itemsize) < 0:
                return None
            tensors[key] = torch.empty(one["shape"], dtype=dtypes[one["dtype"]], device="cpu")
        for view in _read_ahead(path, _stretches(tensors.values(), 8 + length)):
            digest.update(view)
        return tensors if not left and digest.hexdigest() == entry["xxh3_128"] else None
    return None
