"""One rank's part of a checkpoint, in memory."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from onward.checkpoint import tensor_file
from onward.checkpoint.staging import Staging
from onward.checkpoint.tree import Encoder


def part_name(rank: int) -> str:
    return f"rank-{rank}" if rank else "state"


@dataclass(frozen=True)
class Snapshot:
    facts: dict[str, Any]
    """For the manifest."""
    files: dict[str, tensor_file.Contents]
    live: bool = False
    """It refers to the live tensors, so it is void once training goes on."""

    @classmethod
    def take(
        cls,
        state: Any,
        facts: dict[str, Any],
        rank: int = 0,
        borrowed: Collection[Any] = (),
        *,
        live: bool = False,
        staging: Staging | None = None,
    ) -> Snapshot:
        """Tensors in `borrowed` are referred to and not copied: rank 0 holds the same."""
        encoder = Encoder(borrowed=borrowed)
        text = json.dumps({"tree": encoder.encode(state), "offsets": encoder.offsets}, separators=(",", ":"))
        part, tensors = part_name(rank), tensor_file.blocks(encoder.tensors)
        return cls(
            facts,
            {
                f"{part}.json": tensor_file.Contents(text.encode()),
                f"{part}.safetensors": tensors if live else (staging or Staging()).copy(tensors),
            },
            live,
        )

    @property
    def step(self) -> int:
        return int(self.facts["step"])

    @property
    def byte_count(self) -> int:
        return sum(map(len, self.files.values()))
