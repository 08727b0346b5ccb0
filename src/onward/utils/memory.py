"""How much memory is left, on the machine and under each cgroup above this process."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_ROOT = Path("/sys/fs/cgroup")
# The limit, the usage, and what of the usage is cache that the kernel can drop.
_V2 = ("memory.max", "memory.current", ("active_file", "inactive_file"))
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))


@contextmanager
def collector_paused() -> Iterator[None]:
    """For a block that makes many small objects, each few hundred of which would start a search of all others."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}


def sweep_shared(pid: int) -> None:
    """Removes the shared memory that torch names for an instant, which a process killed just then leaves."""
    with suppress(OSError):
        for path in Path("/dev/shm").glob(f"torch_{pid}_*"):
            path.unlink()


class Memory:
    """Reads the memory limits of the machine and of this process's cgroups."""

    def __init__(self, membership: Path = Path("/proc/self/cgroup"), root: Path = _ROOT) -> None:
        self._groups: list[Path] = []
        with suppress(OSError, ValueError):
            for line in membership.read_text().splitlines():
                _, controllers, name = line.split(":", 2)
                if not controllers or "memory" in controllers.split(","):
                    top = root / "memory" if controllers else root
                    # Slurm limits the job, which is above the step. In a container only the top may exist.
                    self._groups += [top / part for part in (Path(name[1:]), *Path(name[1:]).parents)]

    def _limits(self) -> Iterator[tuple[int, int]]:
        machine = psutil.virtual_memory()
        yield machine.available, machine.total
        for group in self._groups:
            for limit_file, usage_file, cache in (_V2, _V1):
                with suppress(OSError, ValueError):  # "max" is no limit
                    limit, usage = (int((group / name).read_text()) for name in (limit_file, usage_file))
                    counters = _counters(group / "memory.stat")
                    yield limit - usage + sum(counters.get(name, 0) for name in cache), limit

    def room(self) -> tuple[int, int]:
        """Returns what is free, and the whole, under the tightest limit."""
        return min(self._limits())

    def oom_kills(self) -> int:
        for path in (
            *(g / name for g in self._groups for name in ("memory.events", "memory.oom_control")),
            Path("/proc/vmstat"),
        ):
            with suppress(OSError, ValueError, KeyError):
                return _counters(path)["oom_kill"]
        return 0
