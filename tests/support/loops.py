"""Unedited scripts under the real supervisor. Each attempt is forked from a warm process, as from its standby."""

import atexit
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import textwrap
import time
import traceback
import types
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from processes import wait_for_checkpoint
from training import events

from onward.drivers.script import launching
from onward.outputs import scope, stand_ins
from onward.rundir import identity
from onward.supervisor import fork_server_main, supervise
from onward.supervisor.fork_server import ForkServer
from onward.supervisor.options import Options

PRELUDE = """\
import copy, hashlib, itertools, os, random, sys, time
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

def seed(n=0):
    random.seed(n); np.random.seed(n); torch.manual_seed(n)

class Points(torch.utils.data.Dataset):
    def __init__(self, count=22, bad={}):
        self.samples, self.bad = [(f"points/{row}.npy", 0) for row in range(count)], bad
    def __len__(self):
        return len(self.samples)
    def __getitem__(self, row):
        if self.bad.get(row) == "unreadable":
            raise OSError("truncated file")
        x = torch.randn(4, generator=torch.Generator().manual_seed(row))
        y = x.sum()
        x = x + 0.01 * (torch.rand(4) + random.random() + np.random.rand())
        return (x * torch.nan if self.bad.get(row) == "nan" else x), y

def network():
    layers = nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 1)
    return nn.Sequential(*layers, nn.Flatten(0))

def update(model, optimizer, batch):
    loss = F.mse_loss(model(batch[0]), batch[1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()

def report(*values):
    digest = hashlib.sha256()
    for value in [*values, torch.rand(1), random.random(), np.random.rand()]:
        for one in value.state_dict().values() if isinstance(value, nn.Module) else [value]:
            one = one.full_tensor() if hasattr(one, "full_tensor") else one
            digest.update(repr(one.tolist() if hasattr(one, "tolist") else one).encode())
    with open(f"../result-{os.environ.get('RANK', 0)}", "w") as file:
        file.write(digest.hexdigest())

seed()
"""
USUAL = """\
model = network()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
"""
_SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGTERM, "segv": signal.SIGSEGV}


class _Trainer:
    """As much of `Popen` as the supervisor uses."""

    def __init__(self, pid):
        self.pid, self.returncode = pid, None

    def poll(self):
        if self.returncode is None and (found := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(found[1])
            with suppress(ProcessLookupError):  # the supervisor knows them by an environment that a fork lacks
                os.killpg(self.pid, signal.SIGKILL)
        return self.returncode

    def wait(self, timeout=None):
        deadline = time.monotonic() + (timeout or 1e9)
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("the trainer", timeout)
            time.sleep(0.005)
        return self.returncode


def _count_backwards(trouble, ranks):
    """Counts the last rank's calls over all attempts, in a file. `trouble` befalls the call with that number."""
    original, counter = torch.Tensor.backward, os.open("../backwards", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def backward(loss, *given, **named):
        if int(os.environ.get("RANK", 0)) == ranks - 1:
            os.write(counter, b".")
            if (kind := trouble.get(os.fstat(counter).st_size)) in _SIGNALS:
                wait_for_checkpoint()
                os.kill(os.getpid(), _SIGNALS[kind])
            loss = loss * torch.nan if kind == "nan" else loss
        return original(loss, *given, **named)

    torch.Tensor.backward = torch._dynamo.disable(backward)


class _Warm(ForkServer):
    def __init__(self, arguments, channel, ranks, trouble):
        super().__init__(["python", *arguments], channel, enabled=False)
        self._arguments, self._ranks, self._trouble = arguments, ranks, trouble

    def fork(self, environment, out, err):
        if pid := os.fork():
            return _Trainer(pid)
        code = 1
        try:
            atexit._clear()
            sys.modules["__main__"] = types.ModuleType("__main__")
            multiprocessing.process._parent_process = None
            multiprocessing.current_process().name = "MainProcess"
            multiprocessing.process._children = set()
            handlers = dict.fromkeys(supervise.STOPS, signal.SIG_DFL) | {signal.SIGINT: signal.default_int_handler}
            fork_server_main.become_trainer(environment, [os.dup(out), os.dup(err)], self._ranks, handlers)
            random.seed()
            identity._LIBRARIES += (str(Path(__file__).parents[1]),)  # the tests' own loops are no sweep
            scope._FIRST_FOLDER = os.getcwd()
            stand_ins.install()
            launching.install()
            _count_backwards(self._trouble, self._ranks)
            fork_server_main.run_script(self._arguments, ".")
            code = 0
        except SystemExit as end:
            code = end.code if isinstance(end.code, int) else int(bool(end.code))
        except BaseException:
            traceback.print_exc()
        finally:
            atexit._run_exitfuncs()
            sys.stdout.flush()
            os._exit(code)


def _supervise(arguments, trouble, options):
    os.chdir("work")
    options = Options(**options)
    with open("../out", "ab") as out:
        os.dup2(out.fileno(), 1)
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    with supervise.supervisor_resources(["script"], options) as idle:
        warm = _Warm(arguments, idle.channel, options.nproc, trouble)
        sys.exit(supervise.supervise(["python", *arguments], options, warm))


@dataclass
class Outcome:
    code: int
    err: str
    folder: Path

    def ok(self):
        assert self.code == 0, self.err
        return self

    @property
    def result(self):
        self.ok()
        return [one.read_text() for one in sorted(self.folder.glob("result-*"))] or None

    @property
    def out(self):
        return (self.folder / "out").read_text()

    @property
    def backwards(self):
        return (self.folder / "backwards").stat().st_size

    @property
    def files(self):
        found = (
            one for one in (self.folder / "work").rglob("*") if one.is_file() and one.suffix not in (".py", ".pyc")
        )
        return {str(one.relative_to(self.folder / "work")): one.read_bytes() for one in found}

    @property
    def run(self):
        return self.folder / "run"

    def events(self, kind):
        runs = [self.run, *sorted(self.run.glob("run-*"))]
        return [one for run in runs if (run / "journal.jsonl").exists() for one in events(run, kind)]

    def is_exact(self):
        assert not self.events("inexact") and "will not" not in self.err, self.err
        return True


class Script:
    """A script's text, run in folders of its own."""

    def __init__(self, scripts, text, *, prelude=PRELUDE, ranks=1, **modules):
        self._scripts, self._ranks = scripts, ranks
        self.files = {"train": prelude + textwrap.dedent(text).replace("USUAL\n", USUAL)}
        self.files |= {name: textwrap.dedent(one) for name, one in modules.items()}

    def edit(self, old, new):
        assert old in self.files["train"]
        self.files["train"] = self.files["train"].replace(old, new)

    def start(self, name="attached", trouble=None, *, every=2, attach=True, arguments=("train.py",), **options):
        """Runs `onward run` once."""
        (folder := Path(name).absolute()).joinpath("work").mkdir(parents=True, exist_ok=True)
        for module, text in self.files.items():
            (folder / "work" / f"{module}.py").parent.mkdir(exist_ok=True)
            (folder / "work" / f"{module}.py").write_text(text)
        options = {"directory": folder / "run", "attach": attach, "nproc": self._ranks} | options
        options["settings"] = {"every": every} | options.get("settings", {})
        ended = self._scripts.call(_in_folder, str(folder), list(arguments), trouble or {}, options)
        return Outcome(ended.code, ended.err, folder)

    def alone(self, name="alone", **options):
        return self.start(name, attach=False, **options).ok()

    def through(self, trouble, name="attached", **options):
        """Runs it to its end, and again after each stop."""
        said = ""
        for _ in range(len(trouble) + 1):
            outcome = self.start(name, trouble, **options)
            outcome.err = said = said + outcome.err
            if outcome.code != 128 + signal.SIGTERM:
                break
        return outcome

    def assert_resumes(self, *, every=1, again=2, **options):
        """Kills and stops it all over its length. Each costs at most `again` calls of `backward`."""
        alone = self.alone()
        places = [max(1, alone.backwards * share // 100) for share in (2, 25, 42, 63, 88)]
        trouble = {place + n: ("kill", "stop")[n % 2] for n, place in enumerate(places)}
        outcome = self.through(trouble, every=every, **options)
        assert outcome.result == alone.result and alone.result, outcome.err + json.dumps(trouble)
        assert outcome.is_exact() and len(outcome.events("resumed")) >= len(trouble) - 1
        assert outcome.files == alone.files
        assert outcome.backwards <= alone.backwards + again * len(trouble)
        return outcome


def _in_folder(folder, *given):
    os.chdir(folder)
    _supervise(*given)
