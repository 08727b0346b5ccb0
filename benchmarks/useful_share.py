"""The share of wall time that goes into steps which are kept, when the trainer is killed once a minute.

    python benchmarks/useful_share.py [KILLS]

The peers are started again the moment they die. A step's time is useful if the step is not redone, up to one and a
half times the usual: what is beyond that went into saving.
"""

import itertools
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import sized

WIDTH, BATCH, STEPS_AN_EPOCH = 1024, 256, 800


def train(name):
    import torch
    import trainers

    class Samples(torch.utils.data.Dataset):
        points = torch.randn(1000, WIDTH)

        def __len__(self):
            return BATCH * STEPS_AN_EPOCH

        def __getitem__(self, index):
            return {"points": self.points[index % 1000], "labels": index % 10}

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            hidden = [one for _ in range(2) for one in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU())]
            self.layers = torch.nn.Sequential(*hidden, torch.nn.Linear(WIDTH, 10))
            self.register_buffer("step", torch.zeros(()))

        def forward(self, points, labels):
            print(os.getpid(), int(self.step.add_(1)), time.time(), file=log)
            # Fresh labels, since a loss of zero would slow the steps with denormals.
            return {"loss": torch.nn.functional.cross_entropy(self.layers(points), torch.randint_like(labels, 10))}

    with open(".steps", "a", buffering=1) as log:  # a resume does not cut a dot-file back
        getattr(trainers, name)(trainers.Job(Network(), Samples(), BATCH, epochs=10**6))


def steps_in(folder):
    lines = Path(folder, ".steps").read_text().split("\n")[:-1]
    return [(int(pid), int(step), float(at)) for pid, step, at in map(str.split, lines)]


def shares(name, lives):
    """For each life, from its first step to the first of the next."""
    command = [sys.executable, os.path.abspath(__file__), name]
    supervised = [sys.executable, "-m", "onward", "run", "--", *command] if name == "onward" else None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, ".steps").touch()
        process, pid, killed_at = None, None, None
        for life in [*lives, 0]:
            if process is None or not supervised:
                process = subprocess.Popen(
                    supervised or command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
                )
            while not (steps := steps_in(folder)) or steps[-1][0] == pid:
                assert process.poll() is None, f"{name} ended by itself"
                time.sleep(0.5)
            pid, killed_at = steps[-1][0], (killed_at or time.time()) + life
            time.sleep(max(0, killed_at - time.time()))
            os.kill(pid, signal.SIGKILL) if life else process.terminate()
            if not supervised or not life:
                process.wait()
        attempts = [list(own) for _, own in itertools.groupby(steps_in(folder), lambda entry: entry[0])]
    found = []
    for own, following in itertools.pairwise(attempts):
        kept = [entry for entry in own if entry[1] <= following[0][1]]
        gaps = [after[2] - before[2] for before, after in itertools.pairwise(kept)]
        longest = 1.5 * statistics.median(gaps) if gaps else 0
        found.append((sum(min(gap, longest) for gap in gaps), following[0][2] - own[0][2]))
    return found


def main(kills):
    draws = random.Random(0)  # so that no cadence is in step with the kills
    lives = [60 + offset for _ in range(kills) for one in [draws.uniform(0, 8)] for offset in (one, -one)][:kills]
    for name in ("onward", "plain", "lightning"):
        useful, wall = zip(*shares(name, sized(lives, [0.1])), strict=True)
        each = [a / b for a, b in zip(useful, wall, strict=True)]
        print(f"Useful share, {name}: {sum(useful) / sum(wall):.1%} ({min(each):.1%} to {max(each):.1%})", flush=True)


if __name__ == "__main__":
    argument = sys.argv[1] if sys.argv[1:] else "3"
    main(int(argument)) if argument.isdecimal() else train(argument)
