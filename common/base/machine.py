"""The cores and memory that this process may use, containers' limits included."""

import math
import os
import sys
from pathlib import Path

import psutil


def _numbers_in(path: str) -> list[int]:
    try:
        return [int(word) for word in Path(path).read_text().split()]
    except (OSError, ValueError):  # No such control group, or the word "max".
        return []


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _numbers_in("/sys/fs/cgroup/cpu.max")
    return min(count, math.ceil(quota[0] / quota[1])) if len(quota) == 2 else count


def total_memory() -> int:
    limits = _numbers_in("/sys/fs/cgroup/memory.max") + _numbers_in("/sys/fs/cgroup/memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *limits])


def available_memory() -> int:
    return min(psutil.virtual_memory().available, max(total_memory() - psutil.Process().memory_info().rss, 0))


class MemoryBudget:
    """Bytes that several caches share. Whether one is granted changes the speed, never a result."""

    def __init__(self, size: int) -> None:
        self.left = size

    def take(self, size: int) -> bool:
        granted = size <= self.left
        if granted:
            self.left -= size
        return granted


def peak_memory() -> int:
    """The most that this process has used."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
