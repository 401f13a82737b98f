"""Chooses a loader's workers, from one block in the script's loop for each setting."""

import math
from collections.abc import Callable
from typing import NamedTuple

from dlprof.analysis.pairs import MARGIN
from dlprof.system.machine import usable_memory
from dlprof.workloads.fix.trials import Timing

# One block is a rough measure, so a setting has to gain this much on a cheaper one.
WORTH_MORE = 1.1
SPARE_WORKERS = 1.2  # times those that would just keep up
BUSY = 0.7  # of the cores, over a block with its start
SHARE_OF_MEMORY = 0.5
DEEPER = 4  # times the loader's own prefetch factor


class WorkerSetting(NamedTuple):
    workers: int
    prefetch: int | None = None  # None for the loader's own


def best_workers(
    time: Callable[[WorkerSetting], Timing | None],
    start: int,
    cores: int,
    deeper: int | None,
    batches: int | None = None,
) -> WorkerSetting | None:
    """Return the setting to try, or None if the loader's `start` workers are best.

    `time` returns None for a setting that fails, or once there is no time left. `deeper` is a
    prefetch factor to try as well. No more workers are tried than an epoch has `batches`.
    """
    best = WorkerSetting(start)
    if (timing := time(best)) is None:
        return None
    start_s = timing.time.batch_s

    def is_better(setting: WorkerSetting, factor: float) -> bool:
        nonlocal best, timing
        assert timing
        if (tried := time(setting)) is None or tried.time.batch_s * factor > timing.time.batch_s:
            return False
        best, timing = setting, tried
        return True

    while timing.time.waiting > MARGIN and (more := _more(best.workers, cores, timing)):
        if (more := min(more, batches or more)) <= best.workers:
            break
        # Cores that the script leaves idle are always worth the pairs that will judge them.
        is_on_idle_cores = best.workers == start and more <= cores
        if not is_better(WorkerSetting(more), 0 if is_on_idle_cores else WORTH_MORE):
            break
    if timing.time.batch_s * WORTH_MORE > start_s:
        for fewer in (each for each in (cores, 0) if each < start):
            is_better(WorkerSetting(fewer), WORTH_MORE * max(1, timing.time.batch_s / start_s))
    if deeper and best.workers and timing.time.waiting > MARGIN:
        is_better(WorkerSetting(best.workers, deeper), 1 + MARGIN)
    return None if best == WorkerSetting(start) else best


def _more(workers: int, cores: int, timing: Timing) -> int | None:
    """Return as many workers as would keep up with the step, up to the cores. Beyond those only
    waiting samples can gain, so the number is doubled. Return None if cores or memory are short."""
    if workers >= cores and timing.busy_cores > BUSY * cores:
        return None
    time = timing.time
    needed = math.ceil(SPARE_WORKERS * max(1, workers) * time.batch_s / max(time.step_s, 1e-6))
    more = min(cores, max(workers + 1, needed)) if workers < cores else 2 * workers
    if workers and timing.worker_bytes:
        room = int(SHARE_OF_MEMORY * usable_memory() * workers / timing.worker_bytes)
        more = min(more, room)
    return more if more > workers else None
