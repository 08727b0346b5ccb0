"""What the runtime costs a healthy step, against a plain loop, Lightning and Accelerate."""

import itertools
import os
import statistics
from array import array
from dataclasses import dataclass, replace

import torch
import torch._dynamo  # any optimizer imports it, and this way each contender need not
import torch.nn.functional as F
from measuring import loops_in_turns, middle_half, show, sized
from torch import nn
from torch.utils.data import DataLoader, Dataset

import onward
from onward.data.threads import OneThread
from onward.guard import gradients
from onward.state import rng
from onward.utils import digests


class Samples(Dataset):
    """A user's own class, about which nothing can be assumed."""

    def __init__(self, count, width):
        self.inputs, self.labels = torch.randn(count, width), torch.randint(10, (count,))

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.inputs[index], self.labels[index]


def needed_calls(model, optimizer, loader, clip, epochs=10**9, log="steps", vote=bool):
    """The plain loop with only the calls that the promises of `run.step` need, and none of Onward's own logic.

    They are the reseeded load, a copy of the random state, the buffers and the labels, the three checks, and one
    record with a digest of the batch.
    """
    parameters, buffers = list(model.parameters()), [one for one in model.buffers() if one.is_floating_point()]
    log = os.open(log, os.O_WRONLY | os.O_CREAT)
    for keys in itertools.chain.from_iterable(itertools.repeat(loader.batch_sampler, epochs)):
        vote(False)
        with rng.Preserved(), OneThread():
            rng.seed_host(keys[0])
            inputs, labels = loader.collate_fn([loader.dataset[key] for key in keys])
        os.write(log, array("I", keys).tobytes() + digests.sampled([inputs, labels]).to_bytes(100))
        rng.capture_host(), buffers and torch.cat(buffers), labels.clone()
        gradients.clear(optimizer)
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        value = (norm := gradients.norm_of(parameters)).item()
        loss.item(), buffers and torch.cat(buffers).sum().item()
        if clip:
            gradients.clip(parameters, clip, norm, value)
        optimizer.step()
        yield


@dataclass
class Job:
    width: int
    batch_size: int
    clip: float | None
    batches: int = 1000
    epochs: int = 10**9

    def make(self):
        torch.manual_seed(0)
        sizes = [self.width] * 2
        model = nn.Sequential(nn.Linear(*sizes), nn.ReLU(), nn.Linear(*sizes), nn.ReLU(), nn.Linear(self.width, 10))
        loader = DataLoader(Samples(self.batches * self.batch_size, self.width), self.batch_size, shuffle=True)
        return model, torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9), loader

    def plain(self, stepped):
        model, optimizer, loader = self.make()
        for inputs, labels in itertools.chain.from_iterable(itertools.repeat(loader, self.epochs)):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs), labels)
            loss.backward()
            if self.clip:
                nn.utils.clip_grad_norm_(model.parameters(), self.clip)
            optimizer.step()
            loss.item()
            stepped()

    def floor(self, stepped):
        model, optimizer, loader = self.make()
        for _ in needed_calls(model, optimizer, loader, self.clip, self.epochs):
            stepped()

    def guarded(self, stepped):
        model, optimizer, loader = self.make()
        with onward.Run("run", {"model": model, "optimizer": optimizer}) as run:
            for _ in run.epochs(self.epochs):
                for batch in run.batches(loader):
                    run.step(lambda one: F.cross_entropy(model(one[0]), one[1]), batch, clip=self.clip)
                    stepped()

    def unguarded(self, stepped):
        """The loops of a `Run` round a step that nothing checks: what is left if every fault is left to a replay."""
        model, optimizer, loader = self.make()
        onward.ignore(optimizer)
        with onward.Run("run", {"model": model}) as run:
            for _ in run.epochs(self.epochs):
                for inputs, labels in run.batches(loader):
                    optimizer.zero_grad()
                    (loss := F.cross_entropy(model(inputs), labels)).backward()
                    if self.clip:
                        nn.utils.clip_grad_norm_(model.parameters(), self.clip)
                    optimizer.step()
                    loss.item()
                    stepped()

    def accelerate(self, stepped):
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True)
        model, optimizer, loader = accelerator.prepare(*self.make())
        for inputs, labels in itertools.chain.from_iterable(itertools.repeat(loader, self.epochs)):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs), labels)
            accelerator.backward(loss)
            if self.clip:
                accelerator.clip_grad_norm_(model.parameters(), self.clip)
            optimizer.step()
            loss.item()
            stepped()

    def lightning(self, stepped):
        """`barebones` turns off all that costs time, checkpoints included."""
        from lightning import LightningModule, Trainer

        model, optimizer, loader = self.make()

        class Module(LightningModule):
            def training_step(self, batch):
                stepped()
                return F.cross_entropy(model(batch[0]), batch[1])

            def configure_optimizers(self):
                return optimizer

        (module := Module()).model = model
        Trainer(accelerator="cpu", barebones=True, max_epochs=-1, gradient_clip_val=self.clip).fit(module, loader)


class DeepJob(Job):
    def make(self):
        loader, width = super().make()[2], self.width
        model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width)) for _ in range(8)))
        return model, torch.optim.Adam(model.parameters()), loader


def fixed_cost(title, job, peers):
    times = loops_in_turns(60, 100, turn=100, **{name: getattr(job, name) for name in ("plain", "guarded", *peers)})
    for name in ("plain", *peers):
        show(title, times["guarded"], times[name], name, "µs", 1e6)
    for name in ("guarded", *peers):
        extra = [1e6 * (own - plain) for own, plain in zip(times[name], times["plain"], strict=True)]
        low, high = middle_half(extra)
        print(f"  {name}, over the plain loop: {statistics.median(extra):.0f} µs ({low:.0f} to {high:.0f})")


def whole_run(title, job):
    """From the start to the end, with the checkpoints. A round of 20 steps holds any work between short epochs."""
    rounds = sized(60, 1)
    job = replace(job, batches=min(job.batches, 20 * rounds), epochs=max(1, 20 * rounds // job.batches))
    loops = {name: getattr(job, name) for name in ("plain", "floor", "unguarded", "guarded")}
    times = loops_in_turns(rounds, 20, whole=True, **loops)
    show(title, times["guarded"], times["plain"], "plain", "ms", 1e3)
    show("  the floor", times["floor"], times["plain"], "plain", "ms", 1e3)
    show("  the loops alone, with no check of the step", times["unguarded"], times["plain"], "plain", "ms", 1e3)
    print(f"  the whole run of {20 * rounds:,} steps: {sum(times['guarded']) / sum(times['plain']):.3f}")


if __name__ == "__main__":
    fixed_cost("A tiny step that clips", Job(8, 4, 1.0), ("accelerate", "lightning"))
    fixed_cost("A tiny step that does not", Job(8, 4, None), ("floor",))
    for clip, name in ((None, "Eight layers with BatchNorm and Adam"), (1.0, "The same with clipping")):
        for batches in (400, 20):
            whole_run(f"{name}, in epochs of {batches} steps", DeepJob(384, 256, clip, batches))
