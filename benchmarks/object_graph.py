"""What it costs to watch a script that holds a million objects, and ten million. Linux only."""

import pickle
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
import torch
from checkpoint_cost import saves_in
from measuring import apart, in_turns, loops_in_turns, seconds, show, sized

import onward


class Record:
    def __init__(self, number):
        self.path, self.tags = f"images/{number}.jpg", [number]


class Records(torch.utils.data.Dataset):
    """Each record is two objects that can change. An epoch has 20 batches."""

    def __init__(self, objects):
        self.records = [Record(number) for number in range(objects // 2)]

    def __len__(self):
        return 20 * 64

    def __getitem__(self, index):
        return torch.full([1024], self.records[index % len(self.records)].tags[0] / 1000)


def train(objects, stepped, *, watched):
    bytearray(30 << 20)  # once glibc has freed this, it maps no gradient anew, whatever else a contender has freed
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
    optimizer, loader = torch.optim.Adam(model.parameters(), 1e-5), torch.utils.data.DataLoader(Records(objects), 64)
    if not watched:
        onward.ignore(loader.dataset.records)
    with onward.Run("run", {"model": model, "optimizer": optimizer}, progress=False) as run:
        for _ in run.epochs(10**9):
            for batch in run.batches(loader):
                run.step(lambda one: model(one).square().mean(), batch)
                stepped()


def save(folder, objects):
    process = psutil.Process()
    empty, dataset, times = process.memory_info().rss, Records(objects), onward.ignore([])
    before, started = process.memory_info().rss, time.perf_counter()
    with onward.Run(folder, {}, every=10**9, progress=False) as run:
        for _ in run.steps([0], 1 + sized(4, 1)):
            times.append(time.perf_counter() - started)
            dataset.records[run.position.step].tags.append(0)
            while len(saves_in(folder)) < len(times):
                time.sleep(0.02)
            run.save()
            started = time.perf_counter()
        extra = (process.memory_info().rss - before) / (before - empty or 1)
    peer = in_turns(len(times) - 1, peer=lambda: seconds(lambda: pickle.dumps(dataset)))["peer"]
    show(f"The stall of a save with {objects:,} objects", times[1:], peer, "pickle.dumps")
    print(f"  the census and the first save: {times[0]:.1f} s; extra memory: {extra:.2f} of the objects' own")


if __name__ == "__main__":
    for count in sized((10**6, 10**7), (1000,)):
        with tempfile.TemporaryDirectory() as scratch:
            apart(save, Path(scratch), count)
        times = loops_in_turns(
            25, 20, turn=20, on=partial(train, count, watched=True), off=partial(train, count, watched=False)
        )
        show(f"A step with {count:,} objects, in epochs of 20", times["on"], times["off"], "ignored", "ms", 1000)
