"""One rank's part of a checkpoint, in memory."""

from __future__ import annotations

import json
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from onward.checkpoint import tensor_file
from onward.checkpoint.frozen import FrozenFile, FrozenWeights
from onward.checkpoint.save_policy import SaveReason
from onward.checkpoint.staging import Staging
from onward.distributed.comm import Communicator
from onward.outputs.storing import Capture
from onward.rundir.checkpoint_index import Manifest
from onward.state.flaws import CheckedCopies
from onward.state.serialization import Encoder
from onward.utils import digests

Tensors = dict[str, torch.Tensor]
_WORTH_SHARING = 1 << 18


def part_name(rank: int) -> str:
    return f"rank-{rank}" if rank else "state"


def _unlike_first_rank(tensors: Tensors, sharded: Container[str], comm: Communicator) -> Tensors:
    """Returns the tensors whose bytes differ from rank 0's, as under ZeRO or with a layer of this rank's own."""
    # Beside shards, small tensors stay with each rank, which then need not read the first rank's file.
    least = _WORTH_SHARING if sharded else 0
    own = digests.on_their_devices(
        {key: one for key, one in tensors.items() if key not in sharded and one.nbytes >= least}
    )
    firsts = comm.broadcast(own)
    shared = set() if comm.is_main else {key for key, digest in own.items() if firsts.get(key) == digest}
    return {key: tensor for key, tensor in tensors.items() if key not in shared}


@dataclass(frozen=True)
class Snapshot:
    """The files of one rank's part of a checkpoint, and the manifest that will list them."""

    manifest: Manifest
    files: dict[str, tensor_file.Contents]
    live: bool = False
    """It refers to the live tensors, so it is void once training goes on."""
    frozen: Sequence[FrozenFile] = ()
    """The files that it shares with other checkpoints, as far as it is this rank that sees to them."""
    outputs: Capture | None = None
    """The script's own files."""

    @classmethod
    def take(
        cls,
        state: Any,
        manifest: Manifest,
        comm: Communicator | None = None,
        *,
        live: bool = False,
        staging: Staging | None = None,
        frozen: FrozenWeights | None = None,
        checked: CheckedCopies | None = None,
    ) -> Snapshot:
        """Copies the state on all ranks of `comm`, and leaves to rank 0 each tensor that equals its own."""
        encoder = Encoder()
        tree = {"tree": encoder.encode(state), "offsets": encoder.offsets}
        files = frozen.files_in(encoder, live=live) if frozen else []
        names, shared = [one.name for one in files], {key for one in files for key in one.keys}
        tree |= {"frozen": names} if names else {}
        tree |= {"frozen_on_device": frozen.on_device} if frozen and frozen.on_device else {}
        text = json.dumps(tree, separators=(",", ":"))
        own = {key: one for key, one in encoder.tensors.items() if key not in shared}
        if comm is not None and manifest.world > 1:
            own = _unlike_first_rank(own, encoder.offsets, comm)
            taken = {name for others in comm.all_gather(names)[: comm.rank] for name in others}
            files = [one for one in files if one.name not in taken]
        part, tensors = part_name(comm.rank if comm else 0), tensor_file.blocks(own)
        if not live:
            dispensable = manifest.reason == SaveReason.CADENCE.stored and not manifest.best
            tensors = (staging or Staging()).copy(tensors, dispensable=dispensable, checked=checked)
        return cls(
            manifest,
            {
                f"{part}.json": tensor_file.Contents(text.encode()),
                f"{part}.safetensors": tensors,
            },
            live,
            files,
        )

    @property
    def step(self) -> int:
        return self.manifest.step

    @property
    def byte_count(self) -> int:
        return sum(map(len, self.files.values()))
