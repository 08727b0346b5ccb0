"""How the recipes' memory and start-up grow with their data. It needs about 2 GB of disk."""

import os
import sys
import tempfile
import time
from pathlib import Path

from inputs import write_folders, write_speech, write_text
from measuring import in_turns, run_measured, seconds, show, sized

from onward.recipes.resnet import index


def train(folder, recipe, data, steps, *flags):
    directory = folder / f"{recipe}-{data.name}"
    command = [sys.executable, "-m", "onward", recipe, "train", data, "--dir", directory, "--no-supervise"]
    took, peak = run_measured(*command, "--max-steps", sized(steps, 1), *flags)
    print(f"{recipe} on {data.name}, to step {steps}: {took:.0f} s, {peak:,.0f} MB at most", flush=True)
    return peak


def words(folder):
    peaks = [
        train(folder, "word-lm", write_text(folder, count, sized(250_000, 100)), 10, "--val-words", 2000)
        for count in sized((10**7, 10**8), (10_000, 20_000))
    ]
    print(f"Ten times the tokens take {peaks[1] / peaks[0]:.2f} times the memory.")


def speech(folder):
    flags = ["--preset", "small", "--no-perturb-speed", "--dev-frac", 0, "--num-workers", 0]
    peaks = [train(folder, "asr", write_speech(folder, count, 12), 100, *flags) for count in sized((600, 6000), (2, 3))]
    print(f"Ten times the speech (20 h) takes {peaks[1] / peaks[0]:.2f} times the memory.")


def pictures(folder):
    root = write_folders(folder, sized(1_000_000, 2000))
    time.sleep(2)  # a folder that has only just changed is not cached
    times = in_turns(
        2, scan=lambda: seconds(lambda: index.scan(root)), cached=lambda: seconds(lambda: index.cached(root, folder))
    )
    show("The index of a million images, from the cache", times["cached"], times["scan"], "listing them")
    train(folder, "resnet", root, 2, "--depth", 18, *sized([], ["--batch-size", 2]), "--val-frac", 0)


if __name__ == "__main__":
    for measure in (words, speech, pictures):
        if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["XDG_CACHE_HOME"] = scratch
                measure(Path(scratch))
