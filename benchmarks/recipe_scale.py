"""How the recipes' memory and start-up grow with their data. It needs about 2 GB of disk."""

import os
import sys
import tempfile
import time
from pathlib import Path

from inputs import write_folders, write_speech, write_text
from measuring import in_turns, run_measured, seconds, show

from onward.recipes.resnet import index


def train(folder, recipe, data, steps, *flags):
    directory = folder / f"{recipe}-{data.name}"
    command = [sys.executable, "-m", "onward", recipe, "train", data, "--dir", directory, "--no-supervise"]
    took, peak = run_measured(*command, "--max-steps", steps, *flags)
    print(f"{recipe} on {data.name}, to step {steps}: {took:.0f} s, {peak:,.0f} MB at most", flush=True)
    return peak


def words(folder):
    peaks = [
        train(folder, "word-lm", write_text(folder, count, 250_000), 10, "--val-words", 2000)
        for count in (10**7, 10**8)
    ]
    print(f"Ten times the tokens take {peaks[1] / peaks[0]:.2f} times the memory.")


def speech(folder):
    flags = ["--preset", "small", "--no-perturb-speed", "--dev-frac", 0, "--num-workers", 0]
    peaks = [train(folder, "asr", write_speech(folder, count, 12), 100, *flags) for count in (600, 6000)]
    print(f"Ten times the speech (20 h) takes {peaks[1] / peaks[0]:.2f} times the memory.")


def pictures(folder):
    root = write_folders(folder, 1_000_000)
    time.sleep(2)  # a folder that has only just changed is not cached
    times = in_turns(
        2, scan=lambda: seconds(lambda: index.scan(root)), cached=lambda: seconds(lambda: index.cached(root, folder))
    )
    show("The index of a million images, from the cache", times["cached"], times["scan"], "listing them")
    train(folder, "resnet", root, 2, "--depth", 18, "--val-frac", 0)


if __name__ == "__main__":
    for measure in (words, speech, pictures):
        if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["XDG_CACHE_HOME"] = scratch
                measure(Path(scratch))
