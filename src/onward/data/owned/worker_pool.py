"""Running loads, here or in worker processes.

The workers are our own, because torch reports a dead one from a signal handler, at whatever line the trainer is on.
"""

from __future__ import annotations

import pickle
import queue
import threading
import time
from collections import deque
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.multiprocessing
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from onward.data.cursor import Interrupted, LoaderContext
from onward.data.failure import NO_SLOT, Failure
from onward.data.owned import worker
from onward.data.owned.worker import JOB, SLOT, TICKS, Work, WorkerInfo
from onward.data.threads import OneThread
from onward.state import rng
from onward.state.devices import ruins_device
from onward.utils import units
from onward.utils.memory import sweep_shared
from onward.utils.spawning import NO_MAIN_GUARD

_FIRST_TIMEOUT, _SHORTEST_TIMEOUT, _TIMEOUT_FACTOR = 600.0, 60.0, 20
_BEATS_APART = 0.01
_GONE = object()


@dataclass(eq=False)
class Job:
    """A request that has been submitted, and in time its result."""

    request: Any
    shard: int = 0
    number: int = 0
    done: bool = False
    result: Any = None
    """What was loaded, or a `Failure`."""


@dataclass
class _DeviceError:
    """What pinning a batch has met, for the trainer's thread to raise."""

    error: Exception


def _pinned(result: Any, device: int | None) -> Any:
    if device is None or isinstance(result, Failure | worker.Unshared):
        return result
    torch.accelerator.set_device_index(device)
    return pin_memory(result)


def _pin_device(loader: DataLoader[Any] | None) -> int | None:
    wanted = loader is not None and loader.pin_memory
    accelerator = torch.accelerator.current_accelerator(check_available=True) if wanted else None
    return None if accelerator is None or accelerator.type == "mps" else torch.accelerator.current_device_index()


class InProcess:
    """Loads when the result is asked for, and leaves the model's random stream alone."""

    workers = 0

    def __init__(self, work: Work, context: LoaderContext, loader: DataLoader[Any] | None) -> None:
        self._work, self._context = work, context
        self._threads: Any = nullcontext if loader is None else OneThread
        self._device = _pin_device(loader)
        self._slot, self._next_beat = NO_SLOT, 0.0

    def submit(self, request: Any, shard: int | None = None) -> Job:
        return Job(request)

    def _note(self, slot: int) -> float:
        self._slot = slot
        if (now := time.monotonic()) > self._next_beat:
            self._next_beat = now + _BEATS_APART
            self._context.beat()
        return self._next_beat

    def result(self, job: Job) -> Any:
        if not job.done:
            self._slot = NO_SLOT
            try:
                with rng.Preserved(getattr(self._work, "borrowed_generators", ())), self._threads():
                    job.result = _pinned(self._work(job.request, self._note), self._device)
            except Exception as error:
                job.result = Failure.of(error, self._slot)
            job.done = True
        return job.result

    def close(self) -> None:
        pass


class _Worker:
    def __init__(self, work: Work, identity: WorkerInfo, loader: DataLoader[Any]) -> None:
        context: Any = loader.multiprocessing_context or torch.multiprocessing
        self.progress = context.RawArray("q", [-1, NO_SLOT, 0])
        self.pipe, theirs = context.Pipe()
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        arguments = (work, identity, loader.worker_init_fn, theirs, self.progress)
        self.process = context.Process(target=worker.serve, args=arguments, name="onward-worker", daemon=True)
        with theirs:
            self.process.start()
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        # Either direction can block for good on a stuck worker, so neither runs on the trainer's thread.
        self._threads = [
            threading.Thread(target=self._receive, args=(_pin_device(loader),), name="onward-load", daemon=True),
            threading.Thread(target=self._send, name="onward-ask", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def ask(self, job: Job) -> None:
        self._outbox.put(pickle.dumps((job.number, job.request)))

    def _send(self) -> None:
        with suppress(OSError):
            while (message := self._outbox.get()) is not None:
                self.pipe.send_bytes(message)
            self.pipe.send((None, None))

    def _receive(self, device: int | None) -> None:
        while True:
            try:
                message = self.pipe.recv_bytes()
            except (EOFError, OSError):
                self.inbox.put(_GONE)
                return
            try:
                self.inbox.put(_pinned(pickle.loads(message), device))  # from our own child, never from a file
            except Exception as error:
                if ruins_device(error):
                    self.inbox.put(_DeviceError(error))
                    return
                failure = Failure.of(error)
                # Tensors are fetched from the worker itself, so this is how its death often shows first.
                lost = isinstance(error, OSError | EOFError) and not failure.shortage
                self.inbox.put(_GONE if lost else failure.portable())

    def dismiss(self) -> None:
        self._outbox.put(None)

    def end(self, patience: float) -> int | None:
        self.dismiss()
        self.process.join(patience)
        if self.process.exitcode is None:
            self.process.kill()
            self.process.join(5)
        for thread in self._threads:
            thread.join(1)
        self.pipe.close()
        exit_code: int | None = self.process.exitcode
        if exit_code and torch.multiprocessing.get_sharing_strategy() == "file_descriptor":  # else names are in use
            sweep_shared(self.process.pid)
        if exit_code is not None:
            self.process.close()
        return exit_code


class WorkerPool:
    """Runs requests in worker processes, and replaces a worker that dies or hangs."""

    def __init__(
        self, work: Work, context: LoaderContext, loader: DataLoader[Any], workers: int, seed: int, *, late: bool
    ) -> None:
        """Starts no worker yet. `late` is for a pool that is made after the pass's first batch."""
        self._late, self._started = late, set[int]()
        self._work, self._context, self._loader, self._seed = work, context, loader, seed
        self.workers = workers
        self._workers: list[_Worker | None] = [None] * workers
        self._waiting: list[deque[Job]] = [deque() for _ in range(workers)]
        self._submitted = 0
        self._had_a_hang = False

    def submit(self, request: Any, shard: int | None = None) -> Job:
        job = Job(request, self._submitted % self.workers if shard is None else shard, self._submitted)
        self._submitted += 1
        self._dispatch(job)
        return job

    def _dispatch(self, job: Job) -> None:
        shard = job.shard
        if (serving := self._workers[shard]) is None:
            identity = WorkerInfo(shard, self.workers, self._seed + shard, self._loader.dataset)
            try:
                # A worker that starts later, after a crash or a resume, must not see what the body has changed since.
                with self._context.source.as_opened() if self._late or shard in self._started else nullcontext():
                    serving = self._workers[shard] = _Worker(self._work, identity, self._loader)
                self._started.add(shard)
            except (OSError, EOFError) as error:
                # A spawned worker, or the fork server, that ends while it imports the script breaks the pipe.
                failure = (
                    Failure.of_death(NO_MAIN_GUARD, NO_SLOT)
                    if isinstance(error, ConnectionError | EOFError)
                    else Failure.of(error)
                )
                job.done, job.result = True, replace(failure, shortage=failure.shortage or "processes")
                return
        self._waiting[shard].append(job)
        serving.ask(job)

    def _timeout(self) -> float:
        slowest = self._context.slowest_load
        learnt = max(_SHORTEST_TIMEOUT, _TIMEOUT_FACTOR * slowest) if slowest else _FIRST_TIMEOUT
        # What looked like a hang may have been a slow sample, so the retry gets longer.
        given = self._context.policy.load_timeout or self._loader.timeout or self._context.hints.hang_timeout
        return float(given) if given else learnt * (3 if self._had_a_hang else 1)

    def result(self, job: Job) -> Any:
        """Waits for a job. A worker is hung when it stays on one sample for too long, however long its batch takes."""
        ticks, quiet = -1, 0.0
        while not job.done:
            serving = self._workers[job.shard]
            assert serving is not None
            try:
                message = serving.inbox.get(timeout=0.1)
            except queue.Empty:
                if self._context.stopping():
                    raise Interrupted from None
                if serving.progress[TICKS] != ticks:
                    self._context.slowest_load = max(self._context.slowest_load, quiet if ticks > 0 else 0)
                    ticks, quiet = serving.progress[TICKS], 0.0
                # Counted in polls and not by the clock, so that a suspended laptop does not wake to a hang.
                quiet += 0.1
                self._context.beat()
                if quiet > (self._timeout() if ticks else _FIRST_TIMEOUT):
                    self._replace(job.shard, hung_for=quiet)
                elif serving.process.exitcode is not None and quiet > 1:  # a child of its own holds the pipe open
                    self._replace(job.shard)
                continue
            if isinstance(message, _DeviceError):
                raise message.error
            if message is _GONE:
                self._replace(job.shard)
            else:
                finished = self._waiting[job.shard].popleft()
                finished.done, finished.result = True, message
                self._context.slowest_load = max(self._context.slowest_load, quiet, 0.1)
            ticks, quiet = -1, 0.0
        return job.result

    def _replace(self, shard: int, hung_for: float = 0.0) -> None:
        serving, jobs = self._workers[shard], list(self._waiting[shard])
        assert serving is not None
        exit_code = serving.end(patience=0 if hung_for else 2)
        self._workers[shard] = None
        self._waiting[shard].clear()
        current = next((job for job in jobs if job.number == serving.progress[JOB]), None)
        slot = NO_SLOT if current is None else serving.progress[SLOT]
        failed = current or jobs[0]
        failed.done, failed.result = True, Failure.of_death(exit_code, slot)
        if hung_for:
            self._had_a_hang = True
            failed.result = Failure(f"made no progress for {units.duration(hung_for)}", slot, raised=False, hung=True)
        for job in jobs:
            if job is not failed:
                self._dispatch(job)

    def close(self) -> None:
        workers = [serving for serving in self._workers if serving is not None]
        self._workers = [None] * self.workers
        for serving in workers:
            serving.dismiss()
        deadline = time.monotonic() + 2
        for serving in workers:
            serving.end(patience=max(0.0, deadline - time.monotonic()))
