"""How much memory and how many cores this process may use, container limits included."""

import ctypes
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def available_memory_bytes(root: Path = Path("/")) -> int:
    available: int = psutil.virtual_memory().available
    for group in _cgroups(root, "memory"):
        # Past `memory.high` a process is not killed, but it is slowed until it all but stops.
        names = ("memory.max", "memory.high", "memory.limit_in_bytes")
        limits = [int(word) for name in names for word in _words(group / name) if word.isdigit()]
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limits and used:
            stat = _words(group / "memory.stat")
            counts = dict(zip(stat[::2], stat[1::2], strict=False))
            # Usage counts the page cache, which gives way when memory is wanted.
            cache = sum(
                int(counts.get(f"total_{n}", counts.get(n, 0))) for n in ("active_file", "inactive_file")
            )
            available = min(available, max(min(limits) - int(used[0]) + cache, 0))
    return available


def return_freed_memory() -> None:
    """Give freed memory back to the system. After a large load, glibc would keep gigabytes of it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def return_large_blocks_when_freed() -> None:
    """Have glibc map each large allocation by itself, so that freeing it returns the memory.

    By default it comes to put those of up to 32 MiB in its heap, where a flood of request bodies leaves holes.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, 1 << 19)
        mallopt(M_TRIM_THRESHOLD, 1 << 20)  # each thread's heap may keep this much that is free at its top


def available_cores(root: Path = Path("/")) -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Physical cores only, since the hyperthreads of a core share its multipliers.
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    for group in _cgroups(root, "cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(
            group / "cpu.cfs_period_us"
        )
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return max(cores, 1)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups and their ancestors, in cgroup v1 and v2. Any of them may set the limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / ancestor for ancestor in (group, *group.parents))


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
