"""What a checkpoint of 1 GB costs: the stall, the memory and the load. Linux only."""

import ctypes
import json
import logging
import os
import re
import statistics
import tempfile
import time
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
from measuring import apart, in_turns, seconds, show, sized

import onward
from onward.utils.memory import Memory


def weights(tensors=100, each=2_500_000):
    return torch.nn.ParameterList(torch.full([sized(each, min(each, 1000))], number / 7) for number in range(tensors))


def saves_in(folder):
    return [
        one for one in map(json.loads, (folder / "journal.jsonl").read_text().splitlines()) if one["event"] == "saved"
    ]


@contextmanager
def saving(folder, model):
    """Gives a function that makes a checkpoint, waits for it, and returns how long training stood still."""
    logging.getLogger("onward").setLevel(logging.ERROR)  # it is never resumed, so it may take its steps by `next`
    with onward.Run(folder, {"model": model}, every=10**9, keep=1, progress=False) as run:
        steps = run.steps(range(1000), 1000)
        for _ in range(5):  # past the first steps' checks
            next(steps)

        def stall():
            count = len(saves_in(folder))
            run.save()
            took = seconds(lambda: next(steps))
            while len(saves_in(folder)) == count:
                time.sleep(0.02)
            return took

        yield stall


def async_save(model, writer):
    warnings.simplefilter("ignore")
    started = time.perf_counter()
    written = dcp.async_save(model.state_dict(), storage_writer=writer, no_dist=True)
    took = time.perf_counter() - started
    written.result()
    return took


def settled(contender):
    """What the last one left for the kernel to write and to free is kept out of this one's time."""
    os.sync()
    ctypes.CDLL(None).malloc_trim(0)  # whoever frees the heap's top would pay for giving back async_save's copy
    time.sleep(sized(1, 0))
    return contender()


@torch.no_grad()
def stalls(scratch):
    model, folder, pickled = weights(), scratch / "run", scratch / "model.pt"
    copies = [torch.zeros_like(parameter) for parameter in model]
    pieces = [
        pair
        for to, one in zip(copies, model, strict=True)
        for pair in zip(to.split(1 << 20), one.split(1 << 20), strict=True)
    ]
    onward.ignore(copies), onward.ignore(pieces)
    with saving(folder, model) as stall:
        contenders = {
            "copy": lambda: seconds(lambda: torch._foreach_copy_(copies, list(model))),
            "read": lambda: seconds(lambda: [one.sum() for one in model]),
            "both": lambda: seconds(lambda: [(one.sum(), to.copy_(one)) for to, one in pieces]),
            "stall": stall,
            "save": lambda: seconds(lambda: torch.save(model.state_dict(), pickled)),
            "async_save": partial(async_save, model, dcp.FileSystemWriter(scratch / "dcp")),
        }
        times = in_turns(9, **{name: partial(settled, contender) for name, contender in contenders.items()})
    for name, peer in {"copy": "one memory copy", "save": "torch.save", "async_save": "async_save"}.items():
        show("Stall", times["stall"], times[name], peer)
    show("  the check for NaNs alone", times["read"], times["copy"], "one memory copy")
    show("  the floor: each 4 MB checked, and copied from the cache", times["both"], times["copy"], "one memory copy")
    first, *others = saves_in(folder)
    print(f"  the first snapshot, into fresh memory: {first['stall']:.2f} s")
    print(f"  the write, in the background: {statistics.median(event['seconds'] for event in others):.2f} s")


def _loading(load, path, *, warm):
    if warm:
        load(path)
    return seconds(lambda: load(path))


def loads(scratch):
    """Each load has a process of its own."""
    contenders = {"ours": (onward.load, scratch / "run"), "peer": (torch.load, scratch / "model.pt")}
    for warm, title in {False: "Verified load", True: "  after an earlier load in the same process"}.items():
        timed = partial(_loading, warm=warm)
        times = in_turns(9, **{name: partial(apart, timed, *given) for name, given in contenders.items()})
        show(title, times["ours"], times["peer"], "torch.load")


def _status(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def extra_memory(folder, *, fits):
    model = weights()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, size = _status("VmRSS"), sum(parameter.nbytes for parameter in model)
    told_of_no_room = mock.patch.object(Memory, "room", lambda _: (size // 2, 2 * size))
    with nullcontext() if fits else told_of_no_room, saving(folder, model) as stall:
        took = stall()
    return (_status("VmHWM") - before) / size, took


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sized(".", None)) as scratch:
        apart(stalls, Path(scratch))
        loads(Path(scratch))
        for fits, title in {True: "Extra memory", False: "The same where a copy does not fit"}.items():
            share, took = apart(partial(extra_memory, fits=fits), Path(scratch, f"fits-{fits}"))
            print(f"{title}: {share:.3f} of its size, with a stall of {took:.2f} s")
