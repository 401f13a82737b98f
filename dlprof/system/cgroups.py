"""The limits that a container or a batch job puts on this process."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def cgroup_values(controller: str, name: str, root: Path = Path("/")) -> Iterator[list[str]]:
    """The words of a cgroup file, for this process's group and each one above it."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                for level in [Path(group), *Path(group).parents]:
                    with suppress(OSError):
                        folder = root / "sys/fs/cgroup" / controllers / level.relative_to("/")
                        yield (folder / name).read_text().split()


def cpu_quota(root: Path = Path("/")) -> float | None:
    """In cores."""
    quotas = cgroup_values("cpu", "cpu.cfs_quota_us", root)
    periods = cgroup_values("cpu", "cpu.cfs_period_us", root)
    version_1 = [quota + period for quota, period in zip(quotas, periods, strict=False)]
    limits = [*cgroup_values("cpu", "cpu.max", root), *version_1]
    return min((int(q) / int(period) for q, period in limits if q.isdigit()), default=None)


def throttling(root: Path = Path("/")) -> tuple[int, int] | tuple[None, None]:
    """Running totals of the periods in which the quota was used up, and of all periods."""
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
    return min((size for size in sizes if size < psutil.virtual_memory().total), default=None)
