"""How long it takes to get going again."""

import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from measuring import in_turns, show, sized
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import onward

CRASHING = """
import os, sys, time, torch, onward
model = torch.nn.Linear(8, 1)
if int(os.environ.get("WORLD_SIZE", 1)) > 1:  # under a prefix, since torchrun keeps its store for a restart
    store, rank, world = next(torch.distributed.rendezvous("env://"))
    store = torch.distributed.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=world)
    model = torch.nn.parallel.DistributedDataParallel(model)
with onward.Run("run", dict(model=model, optimizer=torch.optim.Adam(model.parameters())), every=1) as run:
    for batch in run.steps([torch.ones(8)], int(sys.argv[1])):
        run.step(lambda one: model(one).sum(), batch)
        if os.environ.get("RANK", "0") != "0":
            continue
        print(time.time(), flush=True)
        time.sleep(0.02)
        if run.position.step % 20 == 19 and not os.path.exists(name := f"died-{run.position.step}"):
            open(name, "w").close()
            print("crash", time.time(), flush=True)
            os.kill(os.getpid(), 9)
"""


def crash_to_step(*launcher):
    """The first restart is left out: in a run of over 20 s the standby is ready before it."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(CRASHING)
        done = subprocess.run(
            [sys.executable, "-m", *launcher, "train.py", sized("100", "41")],
            cwd=folder,
            capture_output=True,
            text=True,
            check=True,
        )
    lines = [line.split() for line in done.stdout.splitlines()]
    return [float(after[0]) - float(before[1]) for before, after in itertools.pairwise(lines) if before[0] == "crash"][
        1:
    ]


def late_resume():
    numbers, size, late = range(1_000_000), 500, 1800

    def ours(folder, steps):
        started = time.perf_counter()
        with onward.Run(folder, {"weight": torch.zeros(1)}, progress=False, seed=0) as run:
            for _ in run.steps(DataLoader(numbers, size, shuffle=True), steps):
                took = time.perf_counter() - started
        return took

    def theirs():
        started, loader = time.perf_counter(), StatefulDataLoader(numbers, size, shuffle=True)
        loader.load_state_dict(state)
        next(iter(loader))
        return time.perf_counter() - started

    loader = StatefulDataLoader(numbers, size, shuffle=True)
    list(itertools.islice(loader, late))
    state, counts = loader.state_dict(), itertools.count(late)
    with tempfile.TemporaryDirectory() as folder:
        times = in_turns(5, ours=lambda: ours(folder, next(counts)), theirs=theirs)
    show("Resume at 90% of a million samples, checkpoint and all", times["ours"], times["theirs"], "StatefulDataLoader")


if __name__ == "__main__":
    torchrun = ["torch.distributed.run", "--max-restarts=9", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    for ranks in sized("12", "1"):
        ours = crash_to_step("onward", "run", "--nproc", ranks, "--")
        theirs = crash_to_step(*torchrun, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}")
        show(f"Crash to next step, world size {ranks}", ours, theirs, "the same script under torchrun")
    late_resume()
