"""`onward demo`: a short drill, with all its faults in one run."""

from __future__ import annotations

import os
import sys
import tempfile
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

from onward.drill.comparison import first_difference
from onward.drill.drill import undisturbed
from onward.drill.runner import DrillResult, open_runner
from onward.errors import Explained
from onward.rundir import metrics
from onward.rundir.drill_plan import DrillPlan, InjectedFault

_STORY = {
    "kill": "It is killed with SIGKILL.",
    "damaged-checkpoint": "One bit of its newest checkpoint is flipped, and it is killed again.",
    "failed-write": "A write fails as on a full disk: the kernel lets no file of it grow.",
    "segfault": "It reads a null pointer.",
    "nan": "Its loss is NaN, once.",
}


def _tell(text: str, indent: str = "") -> None:
    print(textwrap.fill(text, 100, initial_indent=indent, subsequent_indent=indent + "   " * bool(indent)), flush=True)


def run_demo(steps: int) -> int:
    text = "\n".join(topics[name] for name in sorted(topics))
    _tell(
        f"Training a character LSTM on Python's own reference ({len(text):,} characters) for {steps:,} steps, twice. "
        "The first run is left in peace."
    )
    with tempfile.TemporaryDirectory(prefix="onward-demo-") as scratch:
        (book := Path(scratch, "python.txt")).write_text(text, encoding="utf-8")
        command = [sys.executable, "-m", "onward", "char-rnn", "train", str(book), "--max-steps", str(steps)]
        command += ["--val-batches", "2", "--batch-size", "32", "--learning-rate", "0.01", "--gpu", "-1"]
        faults = [InjectedFault(fault, steps * number // 6 + 1) for number, fault in enumerate(_STORY, 1)]
        with open_runner(command, scratch=Path(scratch)) as place:
            calm = undisturbed(place, DrillPlan(steps))
            _tell("This is what happens to the second:")
            troubled = place.run("troubled", DrillPlan(steps, faults, save_every=steps // 20))
            if not troubled.finished:
                raise Explained(f"The demo's trainer did not finish. Its output:\n{troubled.output[-3000:]}")
            _narrate(faults, troubled)
            return _compare(calm, troubled)


def _narrate(faults: list[InjectedFault], troubled: DrillResult) -> None:
    events = [event for event in troubled.events() if event.get("message") and "step" in event]
    for number, injected in enumerate(faults, 1):
        print()
        _tell(f"{number}. Step {injected.step:,}: {_STORY[injected.fault]}", "  ")
        while events and (number == len(faults) or events[0]["step"] < faults[number].step):
            _tell("onward: " + events.pop(0)["message"].replace(f"{troubled.folder.path.parent}{os.sep}", ""), "     ")


def _compare(calm: DrillResult, troubled: DrillResult) -> int:
    from onward.recipes.char_rnn import inference, options

    print()
    for folder in (calm.folder, troubled.folder):
        loss = next(metrics.back_to(folder.metrics, 0))["metrics"]["val_loss"]
        print(f"  {folder.path.name + ' run':<14}validation loss {loss!r}")
    if difference := first_difference(calm.traces, troubled.traces, resumed=True):
        print(f"\nThe two runs DIFFER, from step {difference.step:,}: {difference.what}. That is a fault in Onward.")
        return 1
    print(
        "\nAt every step, the weights and the optimizer's state are identical, bit for bit. The model writes:\n",
        flush=True,
    )
    inference.sample(
        options.Sample(troubled.folder.path, length=400, start_text="The ", temperature=0.6, seed=0, gpu=-1)
    )
    return 0
