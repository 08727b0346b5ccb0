"""What following a script's own loop costs a healthy step, against the same script alone.

Such a script loads, clips and updates as it would alone, so its floor is the time of the calls that must be added.
"""

import builtins
import functools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from array import array
from contextlib import suppress
from pathlib import Path

from measuring import apart, loops_in_turns, show, sized

from onward.channel.heartbeat import ATTACH
from onward.data.observed import draws
from onward.drivers.script import hooks, launching
from onward.outputs import stand_ins
from onward.recipes.common import keep_freed_memory
from onward.utils import digests

SCRIPT = """
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
layers = [one for _ in range({depth}) for one in (nn.Linear({width}, {width}), nn.BatchNorm1d({width}), nn.ReLU())]
model = nn.Sequential(*layers, nn.Linear({width}, 10))
optimizer = torch.optim.Adam(model.parameters(), 1e-4)
count = {batch} * {epoch}
loader = DataLoader(TensorDataset(torch.randn(count, {width}), torch.randint(10, (count,))), {batch}, shuffle=True)
for epoch in range(10**6):
    for inputs, targets in loader:
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(inputs), targets)).backward()
        if {clips}:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        stepped()
"""
CASES = {
    "Eight layers, in epochs of 400 steps": {"depth": 8, "width": 384, "batch": 256, "epoch": 400},
    "Eight layers, in epochs of 20 steps": {"depth": 8, "width": 384, "batch": 256, "epoch": 20},
    "The same with clipping": {"depth": 8, "width": 384, "batch": 256, "epoch": 20, "clips": True},
    "A tiny model": {"depth": 1, "width": 8, "batch": 4, "epoch": 400},
}


def loop(sizes, attached, stepped):
    def check():
        assert (hooks.training is not None) == attached
        stepped()

    builtins.stepped = check
    (script := Path("train.py").absolute()).write_text(SCRIPT.format(**{"clips": False} | sizes))
    if attached:
        multiprocessing.process._parent_process = None  # it stands for a process that `onward run` has started
        os.environ.update({ATTACH: json.dumps({"command": "python train.py"}), "ONWARD_DIR": "run"})
        stand_ins.install()
        launching.install()
    launching.run_as_main(str(script))


def floor(sizes):
    """The share of a step that goes to a copy of the random state, a record of the batch, and a line with the loss."""
    keep_freed_memory()
    script, keys, shares, began = {}, list(range(sizes["batch"])), [], time.perf_counter()

    def stepped():
        nonlocal began
        started = time.perf_counter()
        draws.capture(())
        digest = digests.sampled([script["inputs"], script["targets"]])
        os.write(log.fileno(), array("I", keys).tobytes() + digest.to_bytes(100))
        os.write(log.fileno(), json.dumps({"step": len(shares), "loss": script["loss"].item()}).encode())
        shares.append((time.perf_counter() - started) / (started - began))
        began = time.perf_counter()
        if len(shares) == sized(400, 2):
            raise StopIteration

    script["stepped"] = stepped
    with tempfile.TemporaryFile() as log, suppress(StopIteration):
        exec(SCRIPT.format(**{"clips": False} | sizes), script)
    return statistics.median(shares)


if __name__ == "__main__":
    for name, sizes in CASES.items():
        loops = {kind: functools.partial(loop, sizes, kind == "attached") for kind in ("attached", "alone")}
        times = loops_in_turns(40, 20, **loops) if sizes["depth"] > 1 else loops_in_turns(60, 200, turn=200, **loops)
        show(name, times["attached"], times["alone"], "alone", "ms", 1000)
        print(f"  the floor: {1 + apart(floor, sizes):.3f}")
