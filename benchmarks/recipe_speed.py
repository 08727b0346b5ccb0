"""Each recipe's whole step, with its loading, checks and checkpoints, against idiomatic eager PyTorch.

    python benchmarks/recipe_speed.py [char-rnn] [word-lm] [resnet] [asr] [sampling]

The peers get ready batches with no augmentation, and save nothing.
"""

import itertools
import os
import random
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torch._dynamo  # any optimizer imports it, and this way each contender need not
import torch.nn.functional as F
from inputs import write_pictures, write_speech, write_text
from measuring import apart, loops_in_turns, seconds, show, sized
from torch import nn

import onward
from onward.cli import main
from onward.recipes.asr.model import TdnnLstm
from onward.recipes.asr.options import Settings
from onward.recipes.char_rnn.model import CharRNN, Shape
from onward.recipes.resnet.model import resnet
from onward.recipes.text import sampling

IMAGES, CHARACTERS = sized((128, 2000), (2, 20))
UTTERANCES, SECONDS = sized((16, 12), (2, 1))
RATES, PEAKS = {}, []
"""Of the plain model's arithmetic in each recipe's time, and of a large product after it."""


def recipe(arguments, stepped):
    step = onward.Run.step
    onward.Run.step = lambda *given, **options: stepped() or step(*given, **options)
    sys.argv = ["onward", *map(str, arguments), "--dir", "run", "--no-supervise"]
    main()


def plain(make, dtype, stepped):
    parameters, optimizer, loss_fn = make()
    while True:
        stepped()
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = loss_fn()
        loss.backward()
        if parameters:
            nn.utils.clip_grad_norm_(parameters, 5.0)
        optimizer.step()
        loss.item()


def language_model(vocabulary, inputs, width, shape, optimizer):
    parts = nn.ModuleList([nn.Embedding(vocabulary, inputs), nn.LSTM(inputs, width, 2), nn.Linear(width, vocabulary)])

    def loss_fn():
        ids = torch.randint(vocabulary, shape)
        return F.cross_entropy(parts[2](parts[1](parts[0](ids[:-1]))[0]).flatten(0, 1), ids[1:].flatten())

    return list(parts.parameters()), optimizer(parts.parameters()), loss_fn


def pictures():
    model = resnet(10, style="cifar", net_type="resnet", depth=20, shortcut="A")
    images, labels = torch.randn(IMAGES, 3, 32, 32), torch.randint(10, (IMAGES,))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=1e-4, nesterov=True)
    return [], optimizer, lambda: F.cross_entropy(model(images), labels)


def speech():
    """icefall's forward pass on the same layers."""
    model, features = TdnnLstm(9, Settings()), torch.randn(UTTERANCES, 80, 100 * SECONDS)
    targets = torch.randint(1, 9, (UTTERANCES, 6 * SECONDS))

    def loss_fn():
        values = model.tdnn(features).permute(2, 0, 1)
        for lstm, norm in zip(model.lstms, model.lstm_bnorms, strict=True):
            values = values + F.dropout(norm(lstm(values)[0].permute(1, 2, 0)).permute(2, 0, 1), 0.2)
        lengths = [len(values)] * UTTERANCES, [6 * SECONDS] * UTTERANCES
        return F.ctc_loss(model.linear(values).log_softmax(2), targets, *lengths, reduction="sum")

    return list(model.parameters()), torch.optim.AdamW(model.parameters(), 1e-4), loss_fn


def peak():
    square = torch.randn(sized((2048, 2048), (8, 8)))
    return 2 * len(square) ** 3 / min(seconds(partial(torch.mm, square, square)) for _ in range(5))


@torch.no_grad()
def sampled():
    model, lstm, state, ids = (
        CharRNN(65, Shape("lstm", 64, 128, 2, 0, False)).eval(),
        nn.LSTM(64, 128, 2),
        None,
        torch.zeros(1, 1).long(),
    )
    started = time.perf_counter()
    for _ in range(CHARACTERS):
        values, state = lstm(model.embedding(ids), state)
        ids = torch.multinomial((model.output(values[0]) / 0.8).softmax(1), 1)
    theirs = time.perf_counter() - started
    drawn = sampling.continuation(model, [0], 0.8, sampling.generator_for(0))
    return seconds(lambda: list(itertools.islice(drawn, CHARACTERS))), theirs


def compare(title, rounds, steps, arguments, make, operations=0, dtype=None, **more):
    loops = {name: partial(recipe, [*arguments, *flags]) for name, flags in {"ours": [], **more}.items()}
    times = loops_in_turns(rounds, steps, turn=steps, plain=partial(plain, make, dtype), **loops)
    show(title, times["ours"], times["plain"], "plain PyTorch", "ms", 1000)
    for name in more:
        show(f"  {name}", times[name], times["plain"], "plain PyTorch", "ms", 1000)
    if operations:
        RATES[title] = operations / statistics.median(times["ours"])
        PEAKS.append(apart(peak))


def characters(folder):
    (letters := folder / "letters.txt").write_text("".join(random.choices(list(map(chr, range(48, 113))), k=400_000)))
    make = partial(language_model, 65, 64, 128, (51, 50), torch.optim.Adam)
    compare("char-rnn", 30, 10, ["char-rnn", "train", letters], make, 6 * 237_696 * 2500)


def words(folder):
    arguments = ["word-lm", "train", write_text(folder, 400_000, 10_000), "--precision"]
    make = partial(language_model, 10_000, 200, 200, (21, 20), partial(torch.optim.SGD, lr=1))
    compare("word-lm", 15, 5, [*arguments, "single"], make, 6 * 2_640_000 * 400)
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():  # or torch's own LSTM fails
        compare("word-lm, both in bfloat16", 15, 5, [*arguments, "bfloat16"], make, dtype=torch.bfloat16)


def images(folder):
    arguments = [
        "resnet",
        "train",
        write_pictures(folder, 20 * IMAGES),
        "--batch-size",
        IMAGES,
        "--n-threads",
        0,
        "--precision",
    ]
    compiled = sized({"with --compile": ["--compile"]}, {})
    compare("resnet", 12, 2, [*arguments, "single"], pictures, 6 * 40_550_000 * IMAGES, **compiled)
    compare("resnet, both in bfloat16", 12, 2, [*arguments, "bfloat16"], pictures, dtype=torch.bfloat16)


def utterances(folder):
    """All of one length, so that no time is won on padding."""
    corpus = write_speech(folder, 12 * UTTERANCES, SECONDS, spread=0)
    arguments = ["asr", "train", corpus, "--no-perturb-speed", "--dev-frac", 0, "--num-workers", 0]
    arguments += ["--max-duration", UTTERANCES * (SECONDS + 0.1)]
    compare("asr", 6, 1, arguments, speech, 6 * (870_000 + 10_755_000 // 3) * UTTERANCES * SECONDS * 100)


def draws(_):
    show("Sampling 2,000 characters", *zip(*(apart(sampled) for _ in range(3)), strict=True), "an nn.LSTM loop")


if __name__ == "__main__":
    parts = {"char-rnn": characters, "word-lm": words, "resnet": images, "asr": utterances, "sampling": draws}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        for name in sys.argv[1:] or parts:
            parts[name](Path(scratch))
    for name, rate in RATES.items():
        print(f"{name}: {rate / max(PEAKS):.0%} of the best float32 product, {max(PEAKS) / 1e9:.0f} GFLOPS")
