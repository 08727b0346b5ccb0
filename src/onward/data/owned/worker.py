"""The life of a loader worker."""

from __future__ import annotations

import faulthandler
import io
import multiprocessing.util
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any, Protocol

import torch
from torch.utils.data._utils import worker as torch_worker

from onward.data.failure import NO_SLOT, Failure
from onward.errors import STOP_SIGNALS
from onward.state import rng
from onward.utils.memory import sweep_shared

JOB, SLOT, TICKS = range(3)
"""Places in the array through which a worker shows its progress."""

Note = Callable[[int], float]
"""Is told which sample is being loaded. Returns until when, by the monotonic clock, only a failure need be told."""


class Work(Protocol):
    """Loads what a request asks for, and calls `note` with each slot that it starts on."""

    def __call__(self, request: Any, note: Note) -> Any: ...


@dataclass(frozen=True)
class WorkerInfo:
    """What `torch.utils.data.get_worker_info` tells a dataset."""

    id: int
    num_workers: int
    seed: int
    dataset: Any


@contextmanager
def as_worker(identity: WorkerInfo) -> Iterator[None]:
    before = torch_worker._worker_info
    torch_worker._worker_info = torch_worker.WorkerInfo(**vars(identity))
    try:
        yield
    finally:
        torch_worker._worker_info = before


class Unshared(list[Any]):
    """A result to send by value. Shared memory costs a file descriptor for each tensor."""


class _ByValue(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and not value.is_sparse and value.untyped_storage().nbytes() > value.nbytes:
            return value.clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)  # a row would bring its whole table
        return NotImplemented


def _packed(result: Any) -> bytes | memoryview:
    if not isinstance(result, Unshared):
        return ForkingPickler.dumps(result)
    buffer = io.BytesIO()
    _ByValue(buffer, pickle.HIGHEST_PROTOCOL).dump(result)
    return buffer.getbuffer()


def _die_with_trainer() -> None:
    """Exits once the trainer has gone. Siblings hold copies of every pipe, so no end-of-file tells of that."""
    trainer, parent = multiprocessing.parent_process(), os.getppid()
    with suppress(ProcessLookupError):
        while trainer is not None and trainer.pid and os.getppid() == parent:
            os.kill(trainer.pid, 0)
            time.sleep(0.25)
    multiprocessing.util._run_finalizers()  # type: ignore[attr-defined]  # its socket's folder
    sweep_shared(os.getpid())
    os._exit(1)


def unshare_progress_lock() -> None:
    """Forked processes share tqdm's lock, which `datasets` takes for each row. One that is killed would keep it."""
    kinds = [sys.modules["tqdm.std"].tqdm] if "tqdm.std" in sys.modules else []
    for kind in kinds:
        kind.set_lock(threading.RLock())
        kinds += kind.__subclasses__()


def serve(
    work: Work, identity: WorkerInfo, init: Callable[[int], None] | None, pipe: Connection, progress: Any
) -> None:
    unshare_progress_lock()
    # A signal to the whole group is for the trainer, which finishes its step and then closes the pipe.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    faulthandler.disable()  # a worker's crash is not the trainer's
    sys.stdout, sys.stderr = (getattr(stream, "rich_proxied_file", stream) for stream in (sys.stdout, sys.stderr))
    threading.Thread(target=_die_with_trainer, daemon=True).start()
    torch.set_num_threads(1)
    rng.seed_host(identity.seed)

    def note(slot: int) -> float:
        progress[SLOT] = slot
        progress[TICKS] += 1
        return 0.0  # any sample may kill this process

    with as_worker(identity):
        started = False
        while True:
            try:
                job, request = pipe.recv()
            except (EOFError, OSError):
                return
            if job is None:
                return
            note(NO_SLOT)
            progress[JOB] = job
            try:
                if init is not None and not started:
                    init(identity.id)
                started = True
                result = work(request, note)
                note(NO_SLOT)
                packed = _packed(result)
            except Exception as error:
                packed = _packed(Failure.of(error, progress[SLOT]).portable())
            result = None
            try:
                pipe.send_bytes(packed)
            except OSError:
                return
