"""Timing something against a peer, in turns, so that both meet the same machine."""

import os
import statistics
import subprocess
import time


def seconds(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def in_turns(rounds, **contenders):
    """Each contender returns its own time. The first round is a warm-up."""
    times = [{name: contender() for name, contender in contenders.items()} for _ in range(rounds + 1)][1:]
    return {name: [one[name] for one in times] for name in contenders}


def show(title, ours, peer, peer_name, unit="s", scale=1):
    ratios = [a / b for a, b in zip(ours, peer, strict=True)]
    own, other = (scale * statistics.median(times) for times in (ours, peer))
    spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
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
