"""Real processes, forked from one that has already imported torch."""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

SUPPORT = Path(__file__).parent
ROOT, SCRIPTS = SUPPORT.parents[1], SUPPORT / "scripts"
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "torch",
        "torch._dynamo",
        "numpy.ma",
        "onward.drivers.run.run",
        "pytest",
        "hypothesis.strategies",
        "filelock",
        "onward.cli.app",
    ]
)


def _main(function, args, kwargs, out, err, environment, directory):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    for descriptor, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    multiprocessing.set_start_method("fork", force=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # the suite may run in the background, or under nohup
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        function(*args, **kwargs)
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(1)


class Forked:
    def __init__(self, function, *args, **kwargs):
        self._files = [tempfile.NamedTemporaryFile() for _ in range(2)]  # noqa: SIM115
        arguments = (function, args, kwargs, *(file.name for file in self._files), dict(os.environ), os.getcwd())
        self._process = _context.Process(target=_main, args=arguments)
        self._process.start()
        self.pid = self._process.pid

    def wait(self, timeout=120):
        self._process.join(timeout)
        self.code = self._process.exitcode
        if self.code is None:
            self.kill()
        self.out, self.err = self.output()
        assert self.code is not None, f"still running after {timeout} s:\n{self.err}"
        return self

    def output(self):
        return [os.pread(file.fileno(), 1 << 24, 0).decode(errors="replace") for file in self._files]

    def is_alive(self):
        return self._process.is_alive()

    def kill(self):
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)
        self._process.join()

    def ok(self):
        assert self.wait().code == 0, self.err
        return self


def _command(arguments):
    from onward.cli import main

    sys.argv = ["onward", *arguments]
    main()


def start_cli(*arguments):
    return Forked(_command, list(map(str, arguments)))


def cli(*arguments):
    return start_cli(*arguments).wait()


def on_two_ranks(function, *args):
    """As torchrun would start them. Returns both, ended."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    ranks = []
    for rank in "01":
        with mock.patch.dict(os.environ, meeting, RANK=rank, LOCAL_RANK=rank):
            ranks.append(Forked(function, *args))
    return [rank.wait() for rank in ranks]


class Recipe:
    def __init__(self, name):
        self.name = name

    def __call__(self, *arguments):
        return cli(self.name, *arguments).ok()

    def on_two_ranks(self, *arguments):
        first, second = on_two_ranks(_command, [self.name, *map(str, arguments)])
        return second.ok() and first.ok()

    def refuses(self, *arguments, code=2):
        process = cli(self.name, *arguments)
        assert process.code == code and "Traceback" not in process.err, process.err
        return process.err

    def killed(self, condition, *arguments):
        process = start_cli(self.name, *arguments)
        until(condition)
        process.kill()
        assert process.wait().code == -signal.SIGKILL


def until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def wait_for_checkpoint():
    """A checkpoint is written in the background, so a kill that must come after it waits for that."""
    for thread in threading.enumerate():
        if thread.name == "onward-save":
            thread.join()


def die(number=signal.SIGKILL):
    import faulthandler

    if "ONWARD_CHANNEL" not in os.environ:
        faulthandler.disable()
    os.kill(os.getpid(), number)
    time.sleep(10)


def first_time(marker):
    """True once, across all processes."""
    try:
        os.close(os.open(marker, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True
