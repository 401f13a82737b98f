"""How often to look at a job, so that looking takes little from it."""

from typing import NamedTuple

import psutil

from dlprof.system.machine import allowed_cpus

# Looks a second at all processes together. Each costs about a millisecond of a core.
LOOKS, LOOKS_A_BUSY_CORE = 120, 12
FEWEST_LOOKS, MOST_LOOKS = 5, 40  # a second, at each process
# The default time is long enough for this many looks, which place a share within about 4 points.
ENOUGH_LOOKS, SHORTEST_S, LONGEST_S = 500, 20.0, 60.0
SPARE_CORES, SETTLING_S = 0.5, 0.3
READING_S, BUSY_READING_S = 0.25, 5.0


class Pace(NamedTuple):
    rate: int  # looks a second, at each process
    seconds: float
    reading_s: float  # between two readings of memory and CPU


def pace_for(processes: int, cores: int, spare_cores: float, seconds: float | None) -> Pace:
    is_busy = spare_cores < SPARE_CORES
    looks = min(LOOKS, LOOKS_A_BUSY_CORE * cores) if is_busy else LOOKS
    rate = min(MOST_LOOKS, max(FEWEST_LOOKS, looks // processes))
    seconds = seconds or min(LONGEST_S, max(SHORTEST_S, ENOUGH_LOOKS / rate))
    return Pace(rate, seconds, min(seconds / 4, BUSY_READING_S if is_busy else READING_S))


def pace_here(job: psutil.Process, seconds: float | None) -> Pace:
    cpus, busy = allowed_cpus(), psutil.cpu_percent(SETTLING_S, percpu=True)
    spare = sum(1 - percent / 100 for cpu, percent in enumerate(busy) if cpu in cpus)
    return pace_for(1 + len(job.children(recursive=True)), len(cpus), spare, seconds)
