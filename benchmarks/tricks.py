"""What each low-level trick gains: the same work with it and without it. One that gains under 10% should go."""

import multiprocessing
import os
import random
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from checkpoint_cost import saving, weights
from inputs import write_text
from measuring import apart, in_turns, loops_in_turns, show
from recipe_speed import recipe
from step_cost import Job

WITHOUT = {
    "the C kernel": mock.patch.dict(os.environ, ONWARD_LSTM="torch"),
    "mallopt": mock.patch("onward.recipes.common.keep_freed_memory"),
    "madvise": mock.patch("onward.checkpoint.staging._MADV_WIPEONFORK", 0),
    "the cached random states": mock.patch("onward.state.generator_cache.CachedState.get", lambda own: own._read()),
    "its own gradient functions": mock.patch.multiple(
        "onward.guard.gradients",
        norm_of=lambda parameters: torch.nn.utils.get_total_norm([one.grad for one in parameters]),
        clear=lambda optimizer: optimizer.zero_grad(),
        _CLEARLY_BELOW=0,
    ),
}


def without(trick, function, *arguments):
    with WITHOUT[trick]:
        return function(*arguments)


def steps(title, count, loop, trick):
    times = loops_in_turns(15, count, turn=count, ours=loop, other=partial(without, trick, loop))
    show(f"A step of {title}", times["ours"], times["other"], f"without {trick}", "ms", 1000)


def stall_beside_a_worker(scratch):
    with tempfile.TemporaryDirectory(dir=scratch) as folder, saving(Path(folder), weights(40)) as stall:
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        worker.start()
        took = stall()
        worker.kill()
        return took


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        letters = Path(scratch, "letters.txt")
        letters.write_text("".join(random.choices(list(map(chr, range(48, 113))), k=400_000)))
        steps("char-rnn", 8, partial(recipe, ["char-rnn", "train", letters]), "the C kernel")
        words = ["word-lm", "train", write_text(Path(scratch), 400_000, 10_000), "--precision", "single"]
        steps("word-lm", 4, partial(recipe, words), "mallopt")
        steps("a tiny model", 200, Job(8, 4, 1.0).guarded, "its own gradient functions")
        steps("a tiny model", 200, Job(8, 4, 1.0).guarded, "the cached random states")
        stall = partial(stall_beside_a_worker, scratch)
        times = in_turns(5, ours=partial(apart, stall), other=partial(apart, without, "madvise", stall))
        show("The stall for 400 MB after a worker was forked", times["ours"], times["other"], "without madvise")
