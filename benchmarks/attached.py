"""What attaching costs a healthy step of the Hugging Face Trainer and of Lightning, against the script alone."""

import functools
import io
import os
import tempfile
from array import array
from contextlib import chdir, redirect_stdout

import lightning
import psutil
import torch
import torch.nn.functional as F
from measuring import apart, loops_in_turns, show, sized
from torch import nn
from torch.utils.data import DataLoader, Dataset
from transformers import Trainer, TrainerCallback, TrainingArguments

import onward
from onward.data.observed import draws
from onward.guard import gradients
from onward.state import rng
from onward.utils import digests

WIDTH = 512


class Samples(Dataset):
    def __init__(self):
        self.inputs, self.labels = torch.randn(4096, WIDTH), torch.randint(10, (4096,))

    def __len__(self):
        return 200_000

    def __getitem__(self, index):
        return {"inputs": self.inputs[index % 4096], "labels": self.labels[index % 4096]}


class Network(nn.Module):
    """Each sample stands for a sequence of `length` tokens."""

    def __init__(self, length):
        super().__init__()
        self.places = nn.Parameter(torch.randn(length, WIDTH))
        self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 10))

    def forward(self, inputs, labels):
        return {"loss": F.cross_entropy(self.layers(inputs[:, None] + self.places).mean(1), labels)}


def trainer(network, stepped, **options):
    class Count(TrainerCallback):
        def on_step_end(self, *_, **__):
            stepped()

    options = options or {"save_strategy": "no"}
    arguments = TrainingArguments("out", per_device_train_batch_size=16, use_cpu=True, report_to=[], **options)
    Trainer(network, arguments, train_dataset=Samples(), callbacks=[Count()]).train()


def fit(network, stepped, clip=None):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            self.log("loss", loss := self.network(**batch)["loss"])
            return loss

        def on_train_batch_end(self, *_):
            stepped()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 5e-5)

    (module := Module()).network = network
    looping = lightning.Trainer(
        max_epochs=3, accelerator="cpu", logger=False, enable_checkpointing=False, gradient_clip_val=clip
    )
    looping.fit(module, DataLoader(Samples(), 16, shuffle=True))


def loop(train, length, attached, stepped):
    torch.manual_seed(0)
    if attached:
        onward.attach("run")
    train(Network(length), stepped)


def floor(train, length, stepped):
    """The script alone, with only the calls that the promises need, and none of Onward's own logic.

    They are a copy of the random state before the load and before the pass, a copy of the labels, one record with a
    digest of the batch, and a look at the loss and at the gradients' norm.
    """
    torch.manual_seed(0)
    network, log = Network(length), os.open("steps", os.O_WRONLY | os.O_CREAT)
    parameters = list(network.parameters())

    def before(_, __, batch):
        os.write(log, array("I", range(16)).tobytes() + digests.sampled(batch).to_bytes(100))
        rng.capture_host(), batch["labels"].clone()

    def backward(loss, *given, own=torch.Tensor.backward, **named):
        own(loss, *given, **named)
        loss.item(), gradients.norm_of(parameters).item()

    network.register_forward_pre_hook(before, with_kwargs=True)
    torch.Tensor.backward = backward
    train(network, lambda: (draws.capture(()), stepped()))


def bytes_written(attached):
    """By a `Trainer` that saves its own checkpoints, with Onward's default cadence."""
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch), redirect_stdout(io.StringIO()):
        options = {"max_steps": sized(1500, 4), "save_steps": sized(300, 2), "disable_tqdm": True}
        loop(functools.partial(trainer, **options), 48, attached, lambda: None)
    return psutil.Process().io_counters().write_chars


if __name__ == "__main__":
    clipping = functools.partial(fit, clip=1.0)
    for name, train in (("The Trainer", trainer), ("Lightning", fit), ("Lightning with clipping", clipping)):
        for length, turn in ((1, 20), (48, 1)):
            loops = {kind: functools.partial(loop, train, length, kind == "attached") for kind in ("attached", "alone")}
            times = loops_in_turns(40, 20, turn=turn, floor=functools.partial(floor, train, length), **loops)
            show(f"{name}, {length} tokens a sample, attached", times["attached"], times["alone"], "alone", "ms", 1000)
            show("  the floor", times["floor"], times["alone"], "alone", "ms", 1000)
    written = [[apart(bytes_written, attached)] for attached in (True, False)]
    show("Written by an attached Trainer", *written, "alone", "MB", 1e-6)
