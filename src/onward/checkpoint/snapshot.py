"""One rank's part of a checkpoint, in memory."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import torch

from onward.checkpoint import tensor_file
from onward.checkpoint.staging import Staging
from onward.distributed.comm import Communicator
from onward.rundir.checkpoint_index import Manifest
from onward.state.serialization import Encoder
from onward.utils import digests


def part_name(rank: int) -> str:
    return f"rank-{rank}" if rank else "state"


def _unlike_first_rank(encoder: Encoder, comm: Communicator) -> dict[str, torch.Tensor]:
    """Returns the tensors whose bytes differ from rank 0's, as under ZeRO or with a layer of this rank's own."""
    own = {key: digests.of(tensor) for key, tensor in encoder.tensors.items() if key not in encoder.offsets}
    firsts = comm.broadcast(own)
    shared = set() if comm.is_main else {key for key, digest in own.items() if firsts.get(key) == digest}
    return {key: tensor for key, tensor in encoder.tensors.items() if key not in shared}


@dataclass(frozen=True)
class Snapshot:
    """The files of one rank's part of a checkpoint, and the manifest that will list them."""

    manifest: Manifest
    files: dict[str, tensor_file.Contents]
    live: bool = False
    """It refers to the live tensors, so it is void once training goes on."""

    @classmethod
    def take(
        cls,
        state: Any,
        manifest: Manifest,
        comm: Communicator | None = None,
        *,
        live: bool = False,
        staging: Staging | None = None,
    ) -> Snapshot:
        """Copies the state on all ranks of `comm`, and leaves to rank 0 each tensor that equals its own."""
        if comm is not None and comm.rank >= manifest.world:  # the first rank's part stands for all
            return cls(manifest, {}, live)
        encoder = Encoder()
        text = json.dumps({"tree": encoder.encode(state), "offsets": encoder.offsets}, separators=(",", ":"))
        own = encoder.tensors if comm is None or manifest.world == 1 else _unlike_first_rank(encoder, comm)
        part, tensors = part_name(comm.rank if comm else 0), tensor_file.blocks(own)
        return cls(
            manifest,
            {
                f"{part}.json": tensor_file.Contents(text.encode()),
                f"{part}.safetensors": tensors if live else (staging or Staging()).copy(tensors),
            },
            live,
        )

    @property
    def step(self) -> int:
        return self.manifest.step

    @property
    def byte_count(self) -> int:
        return sum(map(len, self.files.values()))
