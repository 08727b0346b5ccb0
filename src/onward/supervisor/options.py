"""What the user asks of the supervisor."""

from __future__ import annotations

import ipaddress
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onward.errors import UsageError


def _own_address(endpoint: str) -> str | None:
    """Returns this machine's address on the way to a numeric endpoint, since then names may not resolve."""
    with suppress(OSError, ValueError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((str(ipaddress.IPv4Address(endpoint.partition(":")[0])), 1))  # this sends nothing
        return str(probe.getsockname()[0])
    return None


@dataclass(frozen=True)
class Options:
    """The flags of `onward run`."""

    directory: Path | None = None
    max_restarts: int = 5
    hang_timeout: float | None = None
    time_limit: float | None = None
    memory_limit: int | None = None
    notify: str | None = None
    requeue: bool = True
    standby: bool = True
    nproc: int = 1
    nnodes: int = 1
    least_nnodes: int | None = None
    """With how few machines it goes on, if with fewer than `nnodes`."""
    mirror: str | None = field(default=None, repr=False)
    rdzv_endpoint: str | None = None
    node_rank: int | None = None
    attach: bool = True
    settings: dict[str, Any] = field(default_factory=dict)
    """Those of `every`, `keep`, `spare`, `outputs` and `exclude` that were given."""
    restart_args: tuple[str, ...] = ()
    deterministic: bool = False
    fresh: str | None = None
    """The token of `--fresh`."""
    invocation: tuple[str, ...] = ()
    """The words that the user typed before the command."""

    def __post_init__(self) -> None:
        if self.nnodes > 1 and not self.rdzv_endpoint:
            raise UsageError("--nnodes needs --rdzv-endpoint HOST:PORT, the same on every machine, naming the first.")
        if self.fresh and self.nnodes > 1:
            raise UsageError(
                "With several machines, each would move the others' run aside. Leave out --fresh, and choose another "
                "--dir."
            )
        if self.least_nnodes and self.node_rank is not None:
            raise UsageError("--node-rank fixes the machines' order, which --nnodes MIN:MAX cannot keep. Leave it out.")
        if self.node_rank is not None and self.node_rank >= self.nnodes:
            raise UsageError(
                f"--node-rank is {self.node_rank}, but with --nnodes {self.nnodes} the last is {self.nnodes - 1}."
            )

    @property
    def distributed(self) -> bool:
        return self.nproc > 1 or self.nnodes > 1

    def launch_line(self, command: list[str]) -> list[str]:
        """Returns the command, under torchrun for several ranks.

        Restarts stay here, where bugs are told from crashes.
        """
        if command[0].endswith(".py"):
            command = [sys.executable, *command]
        if not self.distributed:
            return command
        nnodes = f"{self.least_nnodes}:{self.nnodes}" if self.least_nnodes else self.nnodes
        flags = [f"--nproc-per-node={self.nproc}", f"--nnodes={nnodes}", "--max-restarts=0", "--no-python"]
        if self.nnodes == 1:
            flags += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        elif self.node_rank is None:
            flags += ["--rdzv-backend=c10d", f"--rdzv-endpoint={self.rdzv_endpoint}", "--rdzv-id=onward"]
            flags += [f"--local-addr={address}"] if (address := _own_address(self.rdzv_endpoint or "")) else []
        else:
            flags += ["--rdzv-backend=static", f"--rdzv-endpoint={self.rdzv_endpoint}", f"--node-rank={self.node_rank}"]
        return [
            sys.executable,
            "-m",
            "onward.supervisor.torchrun",
            "--signals-to-handle=SIGINT,SIGHUP,SIGQUIT",
            *flags,
            "--",
            *command,
        ]
