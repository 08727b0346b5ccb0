"""What the runtime costs a healthy run, against plain PyTorch."""

import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from measuring import in_turns, seconds, show
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import onward


def step_cost(title, width, batch_size, steps, rounds, wrap=lambda model: model, scratch=None):
    model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))
    network, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    size = 100 * batch_size
    loader = DataLoader(TensorDataset(torch.randn(size, width), torch.randint(10, (size,))), batch_size, shuffle=True)
    folders = iter(range(rounds + 1))

    def loss_fn(batch):
        return F.cross_entropy(network(batch[0]), batch[1])

    def plain():
        started = time.perf_counter()
        for _ in range(steps // 100):
            for batch in loader:
                optimizer.zero_grad()
                loss = loss_fn(batch)
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                loss.item()
        return (time.perf_counter() - started) / steps

    def guarded():
        with tempfile.TemporaryDirectory() as own:
            folder = Path(scratch or own, str(next(folders)))
            with onward.Run(folder, {"model": model, "optimizer": optimizer}, progress=False) as run:
                for batch in run.steps(loader, steps + 6):
                    if run.position.step == 5:  # the first checkpoint and the first steps' checks are paid once
                        started = time.perf_counter()
                    elif run.position.step == steps + 5:
                        took = time.perf_counter() - started
                    run.step(loss_fn, batch, clip=1.0)
        return took / steps

    times = in_turns(rounds, plain=plain, guarded=guarded)
    if not dist.is_initialized() or dist.get_rank() == 0:
        show(title, times["guarded"], times["plain"], "plain loop", "µs", 1e6)


def checkpoint_cost():
    model = nn.ParameterList(torch.randn(2_500_000) for _ in range(100))
    copies = [torch.zeros_like(parameter) for parameter in model]
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        folder, pickled = Path(scratch, "run"), Path(scratch, "model.pt")

        def torch_save():
            with open(pickled, "wb") as file:
                torch.save(model.state_dict(), file)
                file.flush()
                os.fsync(file.fileno())

        def saved():
            return [event for event in map(json.loads, (folder / "journal.jsonl").open()) if event["event"] == "saved"]

        with onward.Run(folder, {"model": model}, every=10**9, keep=1, progress=False) as run, torch.no_grad():
            steps = run.steps([0], 100)
            next(steps)

            def stall():
                count = len(saved())
                run.save()
                took = seconds(lambda: next(steps))
                while len(saved()) == count:
                    time.sleep(0.05)
                return took

            copy = lambda: seconds(lambda: torch._foreach_copy_(copies, list(model)))  # noqa: E731
            times = in_turns(4, copy=copy, stall=stall, save=lambda: seconds(torch_save))
        show("Stall for a 1 GB checkpoint", times["stall"], times["copy"], "one memory copy")
        show("Stall for a 1 GB checkpoint", times["stall"], times["save"], "torch.save and fsync")
        print(f"Its write in the background: {statistics.median(event['seconds'] for event in saved()):.2f} s")
        times = in_turns(
            4, ours=lambda: seconds(lambda: onward.load(folder)), peer=lambda: seconds(lambda: torch.load(pickled))
        )
        show("Verified load of it", times["ours"], times["peer"], "torch.load")


def _rank(rank, scratch):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{scratch}/meeting", rank=rank, world_size=2)
    step_cost("A tiny step on two ranks", 8, 4, 300, 3, nn.parallel.DistributedDataParallel, scratch)
    dist.destroy_process_group()


if __name__ == "__main__":
    step_cost("A tiny step", 8, 4, 2000, 5)
    step_cost("A larger step", 1024, 256, 300, 3)
    checkpoint_cost()
    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.spawn(_rank, (meeting,), 2)
