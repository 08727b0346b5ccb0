"""What the ranks' votes cost a step, against plain DDP."""

import itertools
import tempfile
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from measuring import in_turns, show, sized
from step_cost import Job

import onward

STEPS = sized(200, 2)


def _rank(rank, scratch):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{scratch}/meeting", rank=rank, world_size=2)
    model, optimizer, loader = Job(8, 4, 1.0).make()
    network = torch.nn.parallel.DistributedDataParallel(model)

    def loss_fn(batch):
        return F.cross_entropy(network(batch[0]), batch[1])

    def plain(batch):
        optimizer.zero_grad()
        loss_fn(batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    def timed(step, batches):
        started = time.perf_counter()
        for batch in itertools.islice(batches, STEPS):
            step(batch)
        return (time.perf_counter() - started) / STEPS

    with onward.Run(f"{scratch}/run", {"model": model, "optimizer": optimizer}, progress=False) as run:
        steps = run.steps(loader, 10**6)
        times = in_turns(
            5,
            plain=lambda: timed(plain, loader),
            ours=lambda: timed(lambda one: run.step(loss_fn, one, clip=1.0), steps),
        )
    if rank == 0:
        show("A tiny step on two ranks", times["ours"], times["plain"], "plain DDP", "ms", 1e3)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.spawn(_rank, (meeting,), 2)
