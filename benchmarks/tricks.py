"""What each low-level trick gains: the same work with it and without it. One that gains under 10% should go.

python benchmarks/tricks.py [char-rnn] [word-lm] [resnet] [asr] [snapshot] [gradients]
"""

import multiprocessing
import os
import random
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from checkpoint_cost import saves_in, saving, weights
from inputs import write_pictures, write_speech, write_text
from measuring import apart, in_turns, loops_in_turns, show
from recipe_speed import IMAGES, SECONDS, UTTERANCES, recipe

WITHOUT = {
    "the C kernel": lambda: [mock.patch.dict(os.environ, ONWARD_LSTM="torch")],
    "mallopt": lambda: [
        mock.patch("onward.recipes.common._M_MMAP_THRESHOLD", 99),
        mock.patch("onward.recipes.common._M_TRIM_THRESHOLD", 99),
        mock.patch("onward.recipes.common._M_MMAP_MAX", 99),
    ],
    "oneDNN's product": lambda: [mock.patch("onward.recipes.word_lm.softmax.linear", torch.nn.functional.linear)],
    "lstm huge pages": lambda: [mock.patch("onward.utils.hugepages._libc", None)],
    "huge pages": lambda: [mock.patch("mmap.MADV_HUGEPAGE", 0)],
    "wiping on fork": lambda: [mock.patch("onward.checkpoint.staging._MADV_WIPEONFORK", 0)],
    "checking while copying": lambda: [
        mock.patch("onward.checkpoint.staging._copy_and_check", lambda to, one: to.copy_(one) is None)
    ],
    "gradients": lambda: [
        mock.patch(
            "onward.guard.gradients.norm_of",
            lambda ps: torch.nn.utils.get_total_norm([p.grad for p in ps if p.grad is not None]),
        ),
        mock.patch("onward.guard.gradients.clear", lambda o: o.zero_grad()),
        mock.patch("onward.guard.gradients._CLEARLY_BELOW", 0),
    ],
}


def without(trick, function, *arguments):
    with ExitStack() as stack:
        for patch in WITHOUT[trick]():
            stack.enter_context(patch)
        return function(*arguments)


def steps(title, rounds, count, loop, *tricks):
    times = loops_in_turns(rounds, count, ours=loop, **{trick: partial(without, trick, loop) for trick in tricks})
    for trick in tricks:
        show(f"A step of {title}", times["ours"], times[trick], f"without {trick}", "ms", 1000)


def characters(folder):
    (letters := folder / "letters.txt").write_text("".join(random.choices(list(map(chr, range(48, 113))), k=400_000)))
    steps(
        "char-rnn", 15, 8, partial(recipe, ["char-rnn", "train", letters]), "the C kernel", "mallopt", "lstm huge pages"
    )


def words(folder):
    arguments = ["word-lm", "train", write_text(folder, 400_000, 10_000), "--precision", "single"]
    steps("word-lm", 15, 4, partial(recipe, arguments), "oneDNN's product", "mallopt")


def images(folder):
    arguments = ["resnet", "train", write_pictures(folder, 20 * IMAGES), "--batch-size", IMAGES, "--n-threads", 0]
    steps("resnet", 12, 2, partial(recipe, arguments), "mallopt")


def utterances(folder):
    corpus = write_speech(folder, 12 * UTTERANCES, SECONDS, spread=0)
    arguments = ["asr", "train", corpus, "--no-perturb-speed", "--dev-frac", 0, "--num-workers", 0]
    steps(
        "asr",
        4,
        1,
        partial(recipe, [*arguments, "--max-duration", UTTERANCES * (SECONDS + 0.1)]),
        "lstm huge pages",
        "mallopt",
    )


def tiny(stepped):
    import onward

    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
    with onward.Run("run", {"model": model, "optimizer": torch.optim.Adam(model.parameters())}) as run:
        for batch in run.steps([torch.randn(32, 32)] * 1000, 10**9):
            stepped()
            run.step(lambda one: model(one).square().mean(), batch, clip=1.0)


def gradients(_):
    steps("a tiny model", 21, 200, tiny, "gradients")


def stalls(scratch):
    """Of the first snapshot, of a later one, and of one that is taken while a forked worker lives."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder, saving(Path(folder), weights(40)) as stall:
        later = stall()
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        worker.start()
        forked = stall()
        worker.kill()
        return saves_in(Path(folder))[0]["stall"], later, forked


def snapshots(folder):
    titles = {
        "huge pages": "The first snapshot",
        "checking while copying": "A later snapshot",
        "wiping on fork": "A snapshot after a worker was forked",
    }
    contenders = {trick: partial(apart, without, trick, stalls, folder) for trick in titles}
    times = in_turns(5, ours=partial(apart, stalls, folder), **contenders)
    for number, (trick, title) in enumerate(titles.items()):
        show(title, *([one[number] for one in times[name]] for name in ("ours", trick)), f"without {trick}")


if __name__ == "__main__":
    parts = {
        "char-rnn": characters,
        "word-lm": words,
        "resnet": images,
        "asr": utterances,
        "snapshot": snapshots,
        "gradients": gradients,
    }
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        for name in sys.argv[1:] or parts:
            parts[name](Path(scratch))
