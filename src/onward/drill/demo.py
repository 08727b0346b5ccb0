"""`onward demo`: the same training twice, once in peace and once under real faults."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics

from onward.drill.trainee import LIFT
from onward.errors import Explained
from onward.record import catalog, lines, metrics
from onward.record.layout import Folder

_LARGEST_FILE = 1 << 20
"""A third of a checkpoint, and far more than the journal needs."""


def _tell(text: str, indent: str = "") -> None:
    print(
        textwrap.fill(text, 100, initial_indent=indent, subsequent_indent=indent + " " * 3 * bool(indent)), flush=True
    )


class _Trainer:
    def __init__(self, scratch: Path, name: str, steps: int) -> None:
        self.folder = Folder(scratch / name)
        self._log = scratch / f"{name}.log"
        self._flags = [str(scratch / "python.txt"), "--dir", str(self.folder.path), "--max-steps", str(steps)]
        self._flags += ["--checkpoint-every", str(steps // 10), "--val-batches", "2", "--batch-size", "32"]
        self._flags += ["--learning-rate", "0.01", "--gpu", "-1", "--no-supervise"]
        self._events_seen = 0
        self.process: subprocess.Popen[bytes] | None = None

    def start(self, largest_file: int = 0) -> None:
        command = [sys.executable, "-m", "onward.drill.trainee", str(largest_file), "char-rnn", "train", *self._flags]
        # A core each. The thread count is part of what makes two runs alike.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("ONWARD_")} | {"OMP_NUM_THREADS": "1"}
        with open(self._log, "ab") as log:
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)

    def kill(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        assert self.process is not None
        while True:
            ended = self.process.poll() is not None
            if condition():
                return
            if ended:
                raise Explained(f"The demo's trainer ended before {what}. Its output:\n{self._log.read_text()[-3000:]}")
            time.sleep(0.02)

    def step(self) -> int:
        return next((int(record["step"]) for _, record in lines.read_backward(self.folder.metrics)), 0)

    def show_until(self, kind: str) -> None:
        """Prints what the trainer says, up to an event of this kind."""

        def has_happened() -> bool:
            for event in list(lines.read(self.folder.journal))[self._events_seen :]:
                self._events_seen += 1
                if event.get("message"):
                    _tell("onward: " + event["message"].replace(f"{self.folder.path.parent}{os.sep}", ""), "     ")
                if event["event"] == kind:
                    return True
            return False

        self.wait_until(has_happened, f"its journal said {kind!r}")

    def finish(self) -> None:
        self.wait_until(lambda: self.process is not None and self.process.poll() == 0, "it was done")


def run_demo(steps: int) -> int:
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="onward-demo-")))
        text = "\n".join(topics[name] for name in sorted(topics))
        (scratch / "python.txt").write_text(text, encoding="utf-8")
        _tell(
            f"Training a character LSTM on Python's own reference ({len(text):,} characters) for {steps:,} steps, "
            "twice at once. One run is left in peace. This is what happens to the other:"
        )
        calm, troubled = _Trainer(scratch, "calm", steps), _Trainer(scratch, "troubled", steps)
        for trainer in (calm, troubled):
            stack.callback(trainer.kill)
            trainer.start()
        _disturb(troubled, steps)
        for trainer in (calm, troubled):
            trainer.finish()
        return _compare(calm.folder, troubled.folder)


def _disturb(trainer: _Trainer, steps: int) -> None:
    trainer.wait_until(
        lambda: trainer.step() >= steps // 4 and len(catalog.find(trainer.folder)) > 2, "it could be killed"
    )
    trainer.kill()
    print()
    _tell(f"1. At step {trainer.step():,} it is killed with SIGKILL.", "  ")
    newest = catalog.find(trainer.folder)[-1]
    with open(newest.path / "state.safetensors", "r+b") as file:
        middle = file.seek(0, os.SEEK_END) // 2
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, middle)[0] ^ 1]), middle)
    _tell(f"2. One bit of its newest checkpoint, of {newest}, is flipped. The same command is run again.", "  ")
    trainer.start(_LARGEST_FILE)
    trainer.show_until("damaged")
    trainer.show_until("resumed")
    _tell("3. Its writes now fail as on a full disk: the kernel lets no file of it grow past 1 MB.", "  ")
    trainer.show_until("save_failed")
    assert trainer.process is not None
    trainer.process.send_signal(LIFT)
    _tell("4. The limit is lifted.", "  ")
    trainer.show_until("saved")
    _tell("5. It is left to finish.", "  ")


def _compare(calm: Folder, troubled: Folder) -> int:
    import onward
    from onward import nested
    from onward.recipes.char_rnn import options, trained

    first, second = onward.load(calm.path), onward.load(troubled.path)
    print()
    for folder in (calm, troubled):
        loss = next(metrics.back_to(folder.metrics, 0))["metrics"]["val_loss"]
        print(f"  {folder.path.name + ' run':<14}validation loss {loss!r}")
    if not nested.same(dict(first), dict(second)):
        print("\nThe two runs DIFFER. That is a fault in Onward, or this machine's arithmetic does not repeat.")
        return 1
    count = sum(tensor.numel() for tensor in first["model"].values())
    print(
        f"\nAll {count:,} weights and the optimizer's state are identical, bit for bit. The model writes:\n", flush=True
    )
    trained.sample(options.Sample(troubled.path, length=400, start_text="The ", temperature=0.6, seed=0, gpu=-1))
    return 0
