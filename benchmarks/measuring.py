"""Timing something against a peer, in turns, so that both meet the same machine."""

import multiprocessing
import os
import signal
import statistics
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from onward.checkpoint import save_policy
from onward.recipes.common import keep_freed_memory

FORK = multiprocessing.get_context("fork")
QUICK = bool(os.environ.get("QUICK"))
"""Tiny sizes and one round. It shows that a benchmark runs, and its figures mean nothing."""


def sized(full, quick):
    return quick if QUICK else full


def seconds(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def apart(function, *arguments):
    """In a forked process, so that this one never starts torch's threads."""
    with ProcessPoolExecutor(1, FORK) as pool:
        return pool.submit(function, *arguments).result()


def in_turns(rounds, **contenders):
    """Each contender returns its own time. The first round is a warm-up."""
    warm_up, rounds = sized((1, rounds), (0, 1))
    times = [{name: contender() for name, contender in contenders.items()} for _ in range(warm_up + rounds)]
    return {name: [one[name] for one in times[warm_up:]] for name in contenders}


def cadence_among(contenders):
    """Checkpoints go by the clock, which runs on in the others' turns. This gives a step its usual share of them."""
    shortest, share = save_policy._SHORTEST * contenders, save_policy._SHARE_OF_TIME / contenders
    return mock.patch.multiple(save_policy, _SHORTEST=shortest, _SHARE_OF_TIME=share)


def _move_to_first_core():
    """A process wakes on the core that it last had, and a virtual machine's cores can differ in speed by half."""
    if hasattr(os, "sched_setaffinity"):
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {min(cores)})
        os.sched_setaffinity(0, cores)


def _train(loop, steps, took, folder):
    os.chdir(folder)
    log = os.open("log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    keep_freed_memory()  # or the page faults of glibc's trimming, which differ by process, outweigh what is measured
    count, started = 0, time.perf_counter()

    def end_turn():
        nonlocal started
        took.value = time.perf_counter() - started
        signal.raise_signal(signal.SIGSTOP)
        _move_to_first_core()
        started = time.perf_counter()

    def stepped():
        nonlocal count
        if (count := count + 1) % steps == 0:
            end_turn()

    loop(stepped)
    end_turn()


def loops_in_turns(rounds, steps, *, turn=1, whole=False, **loops):
    """Seconds a step, in each round of `steps`. A loop trains in its own process, and calls its argument at each step.

    After each `turn` of steps the whole process is frozen while the others have theirs, so its background work counts
    as its own, and all meet the same machine. Steps that fit the processor's caches need long turns to stay in them.
    With `whole`, each loop ends after that many rounds, and a last figure is the time of its end.
    """
    steps, turn = (steps, turn) if whole else sized((steps, turn), (1, 1))
    with cadence_among(len(loops)), ExitStack() as stack:

        def contender(loop):
            took, folder = FORK.RawValue("d"), stack.enter_context(TemporaryDirectory())
            process = FORK.Process(target=_train, args=(loop, turn, took, folder))
            stack.callback(lambda: process.pid and (process.kill(), process.join()))

            def take_turn():
                os.kill(process.pid, signal.SIGCONT) if process.pid else process.start()
                if not os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1]):
                    raise RuntimeError(f"A loop ended early:\n{Path(folder, 'log').read_text()}")
                return took.value / steps

            return take_turn

        def one_round(turns):
            return list(map(sum, zip(*([one() for one in contenders] for _ in range(turns)), strict=True)))

        contenders, (warm_up, rounds) = list(map(contender, loops.values())), sized((1, rounds), (0, 1))
        times = [one_round(steps // turn) for _ in range(rounds if whole else warm_up + rounds)]
        times = [*times, one_round(1)] if whole else times[warm_up:]
        return dict(zip(loops, map(list, zip(*times, strict=True)), strict=True))


def middle_half(values):
    """Or the whole range, of a few."""
    low, _, high = statistics.quantiles(values) if len(values) > 8 else (min(values), 0, max(values))
    return low, high


def show(title, ours, peer, peer_name, unit="s", scale=1):
    ratios = [a / b for a, b in zip(ours, peer, strict=True)]
    own, other = (scale * statistics.median(times) for times in (ours, peer))
    spread = "{:.3f} to {:.3f}".format(*middle_half(ratios))
    print(
        f"{title}: {own:.4g} {unit}; {peer_name}: {other:.4g} {unit}; ratio {statistics.median(ratios):.3f} ({spread})",
        flush=True,
    )


def run_measured(*command):
    """A process's seconds, and its peak memory in MB."""
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - started, usage.ru_maxrss / 1000
