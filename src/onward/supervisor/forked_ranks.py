"""Forking one machine's ranks from the fork server, with the variables and the ending that torchrun gives them."""

from __future__ import annotations

import os
import signal
import socket
import time
import uuid
from contextlib import suppress

_POLL, _GRACE = 0.1, 30.0


def _variables(count: int) -> dict[str, str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return {
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(count)),
        **dict.fromkeys(("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), "0"),
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": str(uuid.uuid4()),
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
    }


def become_ranks(count: int) -> None:
    """Returns in each of `count` new processes. The calling one waits for them, and exits."""
    os.environ.update(_variables(count))
    ranks: dict[int, int] = {}
    for rank in range(count):
        if not (pid := os.fork()):
            os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)))
            return
        ranks[pid] = rank
    while ranks:
        pid, status = os.wait()
        rank = ranks.pop(pid)
        if code := os.waitstatus_to_exitcode(status):
            # The supervisor reads torchrun's words for it.
            os.write(2, f"A rank failed (exitcode: {code}) local_rank: {rank} (pid: {pid})\n".encode())
            _end(set(ranks))
            os._exit(1)
    os._exit(0)


def _end(left: set[int]) -> None:
    for number, patience in ((0, _POLL), (signal.SIGTERM, _GRACE), (signal.SIGKILL, 0.0)):
        for pid in left:
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        deadline = time.monotonic() + patience
        while left and time.monotonic() < deadline:
            time.sleep(_POLL / 10)
            left.discard(os.waitpid(-1, os.WNOHANG)[0])
