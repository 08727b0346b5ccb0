"""What the ranks' votes cost a step, against plain DDP and FSDP2."""

import itertools
import os
import statistics
import tempfile
from collections import deque
from contextlib import closing
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from measuring import cadence_among, in_turns, seconds, show, sized
from step_cost import DeepJob, Job, needed_calls
from torch.distributed.fsdp import fully_shard

import onward
from onward.distributed import step_sync
from onward.distributed.comm import Communicator
from onward.recipes.common import keep_freed_memory


def _made(job, sharded):
    model, optimizer, loader = job.make()
    if not sharded:
        return model, torch.nn.parallel.DistributedDataParallel(model), optimizer, loader
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    return model, model, torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9), loader


def _plain(job, sharded):
    """It has a model of its own, since the run checks every update of the one that it tracks."""
    model, network, optimizer, loader = _made(job, sharded)
    for inputs, labels in itertools.chain.from_iterable(itertools.repeat(loader)):
        optimizer.zero_grad()
        F.cross_entropy(network(inputs), labels).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield


def _guarded(job, sharded, folder):
    model, network, optimizer, loader = _made(job, sharded)
    with onward.Run(folder, {"model": model, "optimizer": optimizer}, progress=False) as run:
        for _ in run.epochs(10**6):
            for batch in run.batches(loader):
                yield run.step(lambda one: F.cross_entropy(network(one[0]), one[1]), batch, clip=1.0)


def _without_votes(timed, steps):
    """Gives the most that reading the ranks' vote a step late could gain. It leaves out the checkpoints too."""
    with mock.patch.object(step_sync, "after_fetch", lambda *given: ("", given[3]._replace(may_save=False), given[4])):
        return timed(steps)


def _compare(title, job, turn, folder, *, sharded=False, unvoted=False):
    """The loops take turns of that many steps, and each round has 20 steps or one turn."""
    turns = sized(max(1, 20 // turn), 1)

    def timed(steps):
        return seconds(lambda: deque(itertools.islice(steps, sized(turn, 2)), 0)) / sized(turn, 2)

    with closing(Communicator(print)) as ranks, closing(_guarded(job, sharded, folder)) as ours:
        loops = {"plain": _plain(job, sharded), "ours": ours}
        if not sharded:
            loops["floor"] = needed_calls(
                *_made(job, False)[1:], 1.0, log=f"{folder}-{dist.get_rank()}", vote=ranks.any
            )
        contenders = {name: partial(timed, onward.ignore(steps)) for name, steps in loops.items()}
        contenders |= {"unvoted": partial(_without_votes, timed, ours)} if unvoted else {}
        with cadence_among(len(contenders)):
            times = in_turns(60 * turns, **contenders)
    times = {
        name: [statistics.mean(own[n : n + turns]) for n in range(0, len(own), turns)] for name, own in times.items()
    }
    if dist.get_rank() == 0:
        show(title, times["ours"], times["plain"], "plain FSDP2" if sharded else "plain DDP", "ms", 1e3)
        if not sharded:
            show("  the floor: the needed calls, and one vote", times["floor"], times["plain"], "plain", "ms", 1e3)
        if unvoted:
            show("  with no vote at all", times["unvoted"], times["plain"], "plain", "ms", 1e3)


def _rank(rank, scratch):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{scratch}/meeting", rank=rank, world_size=2)
    keep_freed_memory()
    larger = DeepJob(256, 256, 1.0, 200)
    _compare("A tiny step on two ranks", Job(8, 4, 1.0), 50, f"{scratch}/tiny")
    _compare("Eight layers", larger, 2, f"{scratch}/larger", unvoted=True)
    _compare("The same in epochs of 20 steps", DeepJob(256, 256, 1.0, 20), 2, f"{scratch}/short")
    _compare("A sharded MLP", Job(512, 384, 1.0, 200), 2, f"{scratch}/sharded", sharded=True)
    os.environ["LOCAL_WORLD_SIZE"] = "1"  # as on two machines
    _compare("Eight layers, with the votes over TCP", larger, 2, f"{scratch}/larger-tcp")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.spawn(_rank, (meeting,), 2)
