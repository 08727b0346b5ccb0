"""Each recipe's whole step, guard and checkpoints included, against idiomatic eager PyTorch."""

import itertools
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import torch._dynamo  # any optimizer imports it, and this way each contender need not
import torch.nn.functional as F
from inputs import write_pictures, write_speech, write_text
from measuring import in_turns, seconds, show
from torch import nn

from onward.cli import main
from onward.recipes.arithmetic import linear
from onward.recipes.asr.model import TdnnLstm
from onward.recipes.asr.options import Settings
from onward.recipes.char_rnn.model import CharRNN, Shape
from onward.recipes.resnet.model import resnet
from onward.recipes.text import sampling

WARM_UP = 4


def apart(function, *arguments):
    """In a process of its own, since a recipe tunes the allocator."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def recipe(steps, *arguments):
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    with tempfile.TemporaryDirectory() as folder:
        sys.argv = [
            "onward",
            *map(str, arguments),
            "--dir",
            folder,
            "--max-steps",
            str(WARM_UP + steps + 1),
            "--no-supervise",
        ]
        try:
            main()
        except SystemExit as ending:
            assert not ending.code, arguments
        times = [
            one["time"]
            for one in map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
            if "loss" in one["metrics"]
        ]
    return (times[-1] - times[WARM_UP]) / steps


def plain(steps, make):
    parameters, optimizer, loss_fn = make()
    for step in range(WARM_UP + steps):
        if step == WARM_UP:
            started = time.perf_counter()
        optimizer.zero_grad()
        loss = loss_fn()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 5.0)
        optimizer.step()
        loss.item()
    return (time.perf_counter() - started) / steps


def language_model(vocabulary, inputs, width, shape, optimizer):
    parts = nn.ModuleList([nn.Embedding(vocabulary, inputs), nn.LSTM(inputs, width, 2), nn.Linear(width, vocabulary)])

    def loss_fn():
        ids = torch.randint(vocabulary, shape)
        return F.cross_entropy(parts[2](parts[1](parts[0](ids[:-1]))[0]).flatten(0, 1), ids[1:].flatten())

    return list(parts.parameters()), optimizer(parts.parameters()), loss_fn


def pictures():
    """With no augmentation, to the peer's advantage."""
    model = resnet(10, style="cifar", net_type="resnet", depth=20, shortcut="A")
    images, labels = torch.randn(128, 3, 32, 32), torch.randint(10, (128,))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=1e-4, nesterov=True)
    return [], optimizer, lambda: F.cross_entropy(model(images), labels)


def speech():
    """icefall's forward pass on the same layers, with no loading and no padding."""
    model, features, targets = TdnnLstm(9, Settings()), torch.randn(10, 80, 200), torch.randint(1, 9, (10, 12))

    def loss_fn():
        values = model.tdnn(features).permute(2, 0, 1)
        for lstm, norm in zip(model.lstms, model.lstm_bnorms, strict=True):
            values = values + F.dropout(norm(lstm(values)[0].permute(1, 2, 0)).permute(2, 0, 1), 0.2)
        return F.ctc_loss(model.linear(values).log_softmax(2), targets, [67] * 10, [12] * 10, reduction="sum")

    return list(model.parameters()), torch.optim.AdamW(model.parameters(), 1e-4), loss_fn


def peak():
    square = torch.randn(2048, 2048)
    return 2 * 2048**3 / min(seconds(partial(one, square, square)) for one in (linear, torch.mm) for _ in range(5))


@torch.no_grad()
def sampled():
    model, lstm, state, ids = (
        CharRNN(65, Shape("lstm", 64, 128, 2, 0, False)).eval(),
        nn.LSTM(64, 128, 2),
        None,
        torch.zeros(1, 1).long(),
    )
    started = time.perf_counter()
    for _ in range(2000):
        values, state = lstm(model.embedding(ids), state)
        ids = torch.multinomial((model.output(values[0]) / 0.8).softmax(1), 1)
    theirs = time.perf_counter() - started
    drawn = sampling.continuation(model, [0], 0.8, sampling.generator_for(0))
    return seconds(lambda: list(itertools.islice(drawn, 2000))), theirs


def compare(title, steps, arguments, make, operations, most):
    times = in_turns(2, ours=partial(apart, recipe, steps, *arguments), plain=partial(apart, plain, steps, make))
    share = operations / sorted(times["ours"])[0] / most
    show(f"{title} ({share:.0%} of the float32 peak)", times["ours"], times["plain"], "plain PyTorch", "ms", 1000)


if __name__ == "__main__":
    most = apart(peak)
    print(f"The float32 peak of matrix products here: {most / 1e9:.0f} GFLOPS")
    with tempfile.TemporaryDirectory() as scratch:
        folder, os.environ["XDG_CACHE_HOME"] = Path(scratch), scratch
        (letters := folder / "letters.txt").write_text(
            "".join(random.choices(list(map(chr, range(48, 113))), k=400_000))
        )
        make = partial(language_model, 65, 64, 128, (51, 50), torch.optim.Adam)
        compare("char-rnn", 50, ["char-rnn", "train", letters, "--val-batches", 1], make, 6 * 237_696 * 2500, most)
        words = ["word-lm", "train", write_text(folder, 400_000, 10_000), "--val-words", 100, "--precision"]
        images = ["resnet", "train", write_pictures(folder, 512), "--batch-size", 128, "--n-threads", 0, "--precision"]
        make = partial(language_model, 10_000, 200, 200, (21, 20), partial(torch.optim.SGD, lr=1))
        for precision in ("single", "auto"):
            compare(f"word-lm, {precision}", 40, [*words, precision], make, 6 * 2_640_000 * 400, most)
            compare(f"resnet, {precision}", 8, [*images, precision], pictures, 6 * 40_550_000 * 128, most)
        corpus = [
            write_speech(folder, 200, spread=0),
            "--max-duration",
            20,
            "--no-perturb-speed",
            "--dev-frac",
            0,
            "--num-workers",
            0,
        ]
        compare("asr", 6, ["asr", "train", *corpus], speech, 6 * (870_000 * 2000 + 10_755_000 * 670), most)
    show("Sampling 2,000 characters", *zip(*(apart(sampled) for _ in range(3)), strict=True), "an nn.LSTM loop")
