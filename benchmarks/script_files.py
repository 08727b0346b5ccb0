"""What it costs to keep a model of 1 GB that the script saves itself: the stall, the disk and the upload.

The run tracks only a tiny model, so that the cost of its own checkpoints does not hide this one.
"""

import logging
import os
import tempfile
import time
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path

import torch
from checkpoint_cost import saves_in, settled, weights
from measuring import apart, in_turns, seconds, show, sized

import onward


@contextmanager
def running(**options):
    """Gives a function that takes a checkpoint, waits for it, and returns how long training stood still."""
    logging.getLogger("onward").setLevel(logging.ERROR)  # it is never resumed, so it may take its steps by `next`
    with onward.Run("run", {"model": torch.nn.Linear(1, 1)}, every=10**9, progress=False, **options) as run:
        steps = run.steps(range(1000), 1000)
        for _ in range(5):  # past the first steps' checks
            next(steps)

        def checkpoint():
            count = len(saves_in(Path("run")))
            run.save()
            took = seconds(lambda: next(steps))
            while len(saves_in(Path("run"))) == count:
                time.sleep(0.02)
            return took

        yield checkpoint


def saver():
    """Each call saves other weights."""
    state = weights().state_dict()

    def save(path):
        state["0"] += 1
        return seconds(lambda: torch.save(state, path))

    return save


def stall():
    save, own = saver(), []
    with running(keep=1, exclude="excluded*") as checkpoint:

        def saved_as(name):
            took = save(name)
            own.extend([stood := checkpoint()] * (name == "kept.pt"))
            return took + stood

        def saved_beside():
            took = saved_as("excluded-new.pt")
            os.replace("excluded-new.pt", "excluded-old.pt")
            return took

        contenders = {"kept": partial(saved_as, "kept.pt"), "over": partial(saved_as, "excluded.pt")}
        contenders["beside"] = saved_beside
        times = in_turns(9, **{name: partial(settled, one) for name, one in contenders.items()})
    for name, peer in {"over": "excluded, over the old file", "beside": "excluded, beside the old file"}.items():
        show("The script's save and the next checkpoint", times["kept"], times[name], peer)
    print(f"  of which the checkpoint: {1e3 * sorted(own)[len(own) // 2]:.0f} ms")


def bytes_under(folder):
    """A file with several names counts once."""
    found = {(status := path.stat()).st_ino: status.st_size for path in Path(folder).rglob("*") if path.is_file()}
    return sum(found.values())


def disk(title, saves_at):
    save = saver()
    with running(keep=4) as checkpoint:
        for number in range(12):
            if number in saves_at:
                save("model.pt")
            checkpoint()
        time.sleep(sized(2, 0))  # the older checkpoints are deleted after the save
        share, kept = bytes_under(".") / os.path.getsize("model.pt") - 1, sorted(os.listdir("run/checkpoints"))
    print(f"Extra disk, {title}: {share:.3f} of the model's size, with {', '.join(kept[1:])}")


def upload():
    save, sent = saver(), {}
    with running(keep=4, mirror=Path(".mirror").absolute().as_uri()) as checkpoint:
        for number in range(8):
            if number % 4 == 0:
                save("model.pt")
            checkpoint()
            newest = saves_in(Path("run"))[-1]["step"]
            while not any(Path(".mirror/checkpoints").glob(f"step-{newest:09}*/manifest.json")):
                time.sleep(0.05)
            sent |= {path: path.stat().st_size for path in Path(".mirror/checkpoints/outputs").iterdir()}
    share = sum(sent.values()) / os.path.getsize("model.pt")
    print(f"Uploaded, for 2 models over 8 checkpoints: {share:.3f} of the model's size")


if __name__ == "__main__":
    cases = [(disk, "saved once", [0]), (disk, "saved anew before each checkpoint", range(12))]
    for function, *arguments in [(stall,), *cases, (upload,)]:
        with tempfile.TemporaryDirectory(dir=sized(".", None)) as scratch, chdir(scratch):
            apart(function, *arguments)
