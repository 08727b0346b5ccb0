"""A corpus as token ids, and its batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

_BLOCK = 1 << 16


class Vocabulary:
    """Tracked, so that it is stored with the model."""

    def __init__(self, tokens: Sequence[str] = ()) -> None:
        self.tokens = list(tokens)

    def __len__(self) -> int:
        return len(self.tokens)

    def ids(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self.tokens)}

    def state_dict(self) -> dict[str, Any]:
        # One string, since a list of a quarter of a million would be walked at each checkpoint.
        return {"text": "".join(self.tokens), "lengths": np.fromiter(map(len, self.tokens), np.int32, len(self.tokens))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        ends = np.cumsum(state["lengths"]).tolist()
        self.tokens = [state["text"][start:end] for start, end in zip([0, *ends], ends, strict=False)]

    @classmethod
    def stored_in(cls, state: dict[str, Any]) -> Vocabulary:
        vocabulary = cls()
        vocabulary.load_state_dict(state["vocabulary"])
        return vocabulary


class Tokens:
    """Ids in blocks. One with few distinct ids takes a byte for each, so text needs no more memory than its file."""

    def __init__(self) -> None:
        self._blocks: list[tuple[NDArray[Any], NDArray[np.int32] | None]] = []
        self._tail = np.empty(0, np.int32)
        self._digest = xxhash.xxh3_64()

    def __len__(self) -> int:
        return len(self._blocks) * _BLOCK + len(self._tail)

    def digest(self) -> str:
        return self._digest.hexdigest()

    def extend(self, ids: NDArray[Any]) -> None:
        ids = np.ascontiguousarray(ids, np.int32)
        self._digest.update(ids.data)
        ids = np.concatenate([self._tail, ids])
        whole = len(ids) - len(ids) % _BLOCK
        self._blocks += [_packed(ids[start : start + _BLOCK]) for start in range(0, whole, _BLOCK)]
        self._tail = ids[whole:].copy()

    def read(self, start: int, count: int) -> NDArray[np.int64]:
        ids, done = np.empty(count, np.int64), 0
        while done < count:
            number, offset = divmod(start + done, _BLOCK)
            block, table = self._blocks[number] if number < len(self._blocks) else (self._tail, None)
            piece = block[offset : offset + count - done]
            if not len(piece):
                raise IndexError(f"token {start + done} of {len(self)}")
            ids[done : done + len(piece)] = piece if table is None else table[piece]
            done += len(piece)
        return ids


def _packed(ids: NDArray[np.int32]) -> tuple[NDArray[Any], NDArray[np.int32] | None]:
    if (highest := ids.max()) < 256:
        return ids.astype(np.uint8), None
    present = np.zeros(highest + 1, bool)
    present[ids] = True
    if len(table := np.flatnonzero(present)) <= 256:
        codes = np.zeros(highest + 1, np.uint8)
        codes[table] = np.arange(len(table))
        return codes[ids], table.astype(np.int32)
    return ids.astype(np.uint16 if highest < 1 << 16 else np.int32), None


@dataclass(frozen=True)
class Span:
    """A split of a corpus."""

    tokens: Tokens
    start: int
    length: int

    @classmethod
    def all_of(cls, tokens: Tokens) -> Span:
        return cls(tokens, 0, len(tokens))

    def blocks(self) -> Iterator[NDArray[np.int64]]:
        for offset in range(0, self.length, 16 * _BLOCK):
            yield self.tokens.read(self.start + offset, min(16 * _BLOCK, self.length - offset))


class Windows:
    """Batch b holds the b-th window of each stream, so that a recurrent state carries from one batch to the next."""

    def __init__(self, span: Span, starts: Sequence[int], width: int, count: int, fingerprint: str = "") -> None:
        self._tokens, self._width, self._count = span.tokens, width, count
        self.starts = [span.start + start for start in starts]
        self.fingerprint = fingerprint

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, batch: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Inputs and targets, each as time × stream."""
        if not 0 <= batch < self._count:
            raise IndexError(batch)
        rows = [self._tokens.read(start + batch * self._width, self._width + 1) for start in self.starts]
        window = torch.from_numpy(np.stack(rows, axis=1))
        return window[:-1], window[1:]
