"""Votes over sockets between the ranks: Unix sockets on one machine, and TCP between several.

An all-reduce of gloo's wakes two more threads on each rank, and they compete with training for the cores. Here the
trainers write to each other directly (benchmarks/two_ranks.py).
"""

from __future__ import annotations

import os
import secrets
import socket
import struct
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

_MOST_ON_ONE_MACHINE = 128
"""The shortest backlog that systems allow a listener. No rank accepts before all have connected."""
_MOST_OVER_TCP = 32
"""Each rank writes to every other, so gloo's fewer messages are the better choice for many."""
_CONNECT_WAIT, _TOKEN_BYTES = 5.0, 16


def _listen(world: int, host: str | None, stack: ExitStack) -> socket.socket | None:
    with suppress(OSError):  # such as a full disk, or a path too long for a socket
        if world <= _MOST_ON_ONE_MACHINE and os.environ.get("LOCAL_WORLD_SIZE", str(world)) == str(world):
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="onward-"))  # only this user can enter it
            (listener := stack.enter_context(socket.socket(socket.AF_UNIX))).bind(os.path.join(folder, "votes"))
            listener.listen(world)
            return listener
        if world <= _MOST_OVER_TCP and host:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            return stack.enter_context(socket.create_server((host, 0), family=family))
    return None


def _accept(listener: socket.socket, token: bytes, stack: ExitStack) -> socket.socket:
    """Returns the next connection that begins with the token. Anyone on the network may have made the others."""
    deadline = time.monotonic() + _CONNECT_WAIT
    while (left := deadline - time.monotonic()) > 0:
        listener.settimeout(left)
        (caller := stack.enter_context(listener.accept()[0])).settimeout(_CONNECT_WAIT / 5)
        with suppress(OSError):
            if secrets.compare_digest(caller.recv(len(token)), token):
                return caller
        caller.close()
    raise TimeoutError


class Sockets:
    """A socket to each other rank. All ranks send the same count of numbers each time."""

    def __init__(self, sockets: list[socket.socket]) -> None:
        self._sockets = sockets
        self._received = [bytearray() for _ in sockets]
        self._due = 0
        """The bytes still to take from each rank. An interrupted wait leaves those of its own vote."""

    @classmethod
    def connect(
        cls, rank: int, world: int, host: str | None, gather: Callable[[Any], list[Any]], timeout: float
    ) -> Sockets | None:
        """Returns None on all ranks unless each can reach every other. `host` is where they can reach this one."""
        with ExitStack() as meanwhile, ExitStack() as on_failure:
            listener, token, sockets = _listen(world, host, meanwhile), secrets.token_bytes(_TOKEN_BYTES), []
            offers = gather(listener and (listener.family, listener.getsockname(), token))
            if listener is None or not all(offers):
                return None
            with suppress(OSError):
                for family, address, their_token in offers[:rank]:
                    (own := on_failure.enter_context(socket.socket(family))).settimeout(_CONNECT_WAIT)
                    own.connect(address)
                    own.sendall(their_token)
                    sockets.append(own)
            if not all(gather(len(sockets) == rank)):
                return None
            with suppress(OSError):
                sockets += [_accept(listener, token, on_failure) for _ in offers[rank + 1 :]]
            if not all(gather(len(sockets) == world - 1)):
                return None
            on_failure.pop_all()
        for own in sockets:
            own.settimeout(timeout)
            if own.family != socket.AF_UNIX:
                own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return cls(sockets)

    def all_reduce_max(self, values: Sequence[int], while_waiting: Callable[[], None]) -> list[int]:
        """Returns the largest of each number over all ranks. Raises `ConnectionError` if a rank has gone."""
        layout = f"{len(values)}q"
        message = struct.pack(layout, *values)
        self._due += len(message)
        for own in self._sockets:
            own.sendall(message, getattr(socket, "MSG_NOSIGNAL", 0))
        for own, received in zip(self._sockets, self._received, strict=True):
            while len(received) < self._due:
                try:
                    block = own.recv(self._due - len(received))
                except TimeoutError:
                    while_waiting()
                    continue
                if not block:
                    raise ConnectionResetError("Connection closed by peer")
                received += block
        others = [struct.unpack(layout, received[-len(message) :]) for received in self._received]
        self._received, self._due = [bytearray() for _ in self._sockets], 0
        return list(map(max, values, *others))

    def close(self) -> None:
        for own in self._sockets:
            own.close()
