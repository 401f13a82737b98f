"""Reads this machine's cores and its container's limits, and sleeps accurately."""

import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any


def cgroup_values(controller: str, name: str, root: Path = Path("/")) -> Iterator[list[str]]:
    """Yield the words of a cgroup file, for this process's group and each one above it."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                for level in [Path(group), *Path(group).parents]:
                    with suppress(OSError):
                        folder = root / "sys/fs/cgroup" / controllers / level.relative_to("/")
                        yield (folder / name).read_text().split()


def cpu_quota(root: Path = Path("/")) -> float | None:
    """Return the tightest cgroup CPU quota in cores, or None if there is none."""
    quotas = cgroup_values("cpu", "cpu.cfs_quota_us", root)
    periods = cgroup_values("cpu", "cpu.cfs_period_us", root)
    version_1 = [quota + period for quota, period in zip(quotas, periods, strict=False)]
    limits = [*cgroup_values("cpu", "cpu.max", root), *version_1]
    return min((int(q) / int(period) for q, period in limits if q.isdigit()), default=None)


def throttled_period_counts(root: Path = Path("/")) -> tuple[int, int] | tuple[None, None]:
    """Return running totals of the periods in which the CPU quota ran out, and of all periods."""
    levels = [
        dict(zip(words[::2], words[1::2], strict=False))
        for words in cgroup_values("cpu", "cpu.stat", root)
    ]
    counts = [
        (int(each["nr_throttled"]), int(each["nr_periods"]))
        for each in levels
        if "nr_periods" in each
    ]
    return max(counts) if counts else (None, None)


def memory_limit() -> int | None:
    limits = [
        *cgroup_values("memory", "memory.max"),
        *cgroup_values("memory", "memory.limit_in_bytes"),
    ]
    sizes = (int(limit) for (limit,) in limits if limit.isdigit())
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min((size for size in sizes if size < installed), default=None)


def usable_memory() -> int:
    """Return the bytes that this process can still take, by the machine's limits and its own."""
    import psutil

    room, address_space = psutil.virtual_memory().available, resource.getrlimit(resource.RLIMIT_AS)
    if address_space[0] != resource.RLIM_INFINITY:
        room = min(room, address_space[0] - psutil.Process().memory_info().vms)
    limit = memory_limit()
    return min(room, max(0, limit - held_by_cgroup())) if limit else room


def held_by_cgroup(root: Path = Path("/")) -> int:
    """Return the bytes of this process's cgroup that the kernel cannot take back."""
    words = next(cgroup_values("memory", "memory.stat", root), [])
    sizes = dict(zip(words[::2], words[1::2], strict=False))
    names = ("total_rss", "total_shmem") if "total_rss" in sizes else ("anon", "shmem")
    return sum(int(sizes.get(name, 0)) for name in names)


def mount_of(path: Path) -> Any:
    """Return psutil's entry for the filesystem that holds `path`, or None."""
    import psutil

    real = path.resolve()
    mounts = [e for e in psutil.disk_partitions(all=True) if real.is_relative_to(e.mountpoint)]
    # Of two mounts on one point, the later hides the earlier.
    return max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def default_start_method() -> str:
    return multiprocessing.get_all_start_methods()[0]


def loopback_variables() -> dict[str, str]:
    """Return the variables that keep the ranks of one machine off its network."""
    return {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def signal_name(number: int) -> str:
    """Return a signal's name, or "signal N" if it has none, like most real-time signals."""
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


class _Overshoot(threading.local):
    seconds = 0.0


class Pacer:
    """Sleeps so that the average is exact: each sleep is cut by how late the last one woke."""

    def __init__(self) -> None:
        self._late = _Overshoot()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Pacer, ()

    def sleep_until(self, deadline: float, nominal: float) -> None:
        deadline -= self._late.seconds
        time.sleep(max(0.0, deadline - time.perf_counter()))
        # A long delay is a real stall, not the timer's slack, and is not made up for.
        self._late.seconds = min(time.perf_counter() - deadline, nominal / 2)
