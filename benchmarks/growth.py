"""How the costs grow with ten times the steps, samples, tensors and bytes. The peer is the smaller job."""

import io
import itertools
import tempfile
import time
from contextlib import ExitStack, redirect_stderr
from functools import partial
from pathlib import Path

import psutil
import torch
from checkpoint_cost import saves_in, saving, weights
from measuring import apart, in_turns, loops_in_turns, seconds, show, sized
from torch.utils.data import DataLoader

import onward


def compare(title, times, unit="ms", scale=1e3):
    show(title, times["large"], times["small"], "a tenth", unit, scale)


def train(folder, source, steps, tensors=2, stepped=lambda: None):
    """Returns the time to its last step, and the process's memory then."""
    started, model = time.perf_counter(), weights(tensors, 16)
    parameters, optimizer = list(model), torch.optim.SGD(model.parameters(), 1e-9, foreach=True)
    with onward.Run(folder, {"model": model, "optimizer": optimizer}, progress=False, seed=0) as run:
        for batch in run.steps(source, steps):
            run.log(loss=run.step(lambda _: torch.stack(parameters).sum(), batch).loss)
            took = time.perf_counter() - started
            stepped()
    return took, psutil.Process().memory_info().rss


def resume_times(scratch, jobs):
    def resume(name, steps):
        with redirect_stderr(io.StringIO()):
            return train(scratch / name, jobs[name][0], next(steps))[0]

    return in_turns(9, **{name: partial(resume, name, itertools.count(job[1] + 1)) for name, job in jobs.items()})


def resumes(scratch, title, small, large):
    """Each job is a source, and a step to resume at."""
    jobs = {"small": small, "large": large}
    memory = {name: [apart(train, scratch / name, *job)[1]] for name, job in jobs.items()}

    compare(f"{title}, memory", memory, "MB", 1e-6)
    compare(f"{title}, a resume", apart(resume_times, scratch, jobs))  # a fork after torch's threads would hang
    loops = {name: partial(train, scratch / name, job[0], 10**9, 2) for name, job in jobs.items()}
    compare(f"{title}, a step", loops_in_turns(20, 50, turn=50, **loops))


def checkpoints(scratch, title, small, large):
    with ExitStack() as stack:
        shapes = {"small": small, "large": large}
        stalls = {name: stack.enter_context(saving(scratch / name, weights(*shape))) for name, shape in shapes.items()}
        compare(f"{title}, the stall", in_turns(4, **stalls))
    compare(f"{title}, the write", {name: [one["seconds"] for one in saves_in(scratch / name)] for name in shapes})
    loads = {name: partial(seconds, partial(onward.load, scratch / name)) for name in shapes}
    compare(f"{title}, a load", in_turns(4, **loads))


def in_scratch(function, *arguments):
    with tempfile.TemporaryDirectory(dir=sized(".", None)) as scratch:
        apart(function, Path(scratch).absolute(), *arguments)


if __name__ == "__main__":
    in_scratch(resumes, "30,000 steps", ([0] * 100, sized(3000, 3)), ([0] * 100, sized(30_000, 30)))
    loaders = [
        (DataLoader(range(size), 500, shuffle=True), size * 9 // 5000)
        for size in sized((100_000, 1_000_000), (1000, 10_000))
    ]
    in_scratch(resumes, "A million samples", *loaders)
    few, many = sized((300, 3000), (3, 30))
    loops = {name: partial(train, "run", [0], 10**9, count) for name, count in {"small": few, "large": many}.items()}
    compare("3,000 tensors, a step", loops_in_turns(9, 10, turn=10, **loops))
    in_scratch(checkpoints, "3,000 tensors", (few, 16), (many, 16))
    in_scratch(checkpoints, "1 GB", (100, 250_000), (100, 2_500_000))
