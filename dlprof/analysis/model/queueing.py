"""DataLoader's rules of dispatch and order, played out on a clock of its own."""

import heapq
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Flow:
    batches_per_s: float
    most_ready: int  # batches that were finished and not yet taken


def speed(active: int, cpu_share: float, cores: float) -> float:
    """How fast each of `active` workers runs, against having a core to itself.

    They go back and forth between the cores, which they share, and waiting, which they do not.
    That is the machine-repair model, whose result does not depend on how the times are spread.
    """
    if active <= cores or cpu_share < 1e-6:
        return 1.0
    odds = math.log(cpu_share / max(1e-9, 1 - cpu_share))
    weights = [0.0]  # logarithms, by how many want a core
    for wanting in range(1, active + 1):
        weights.append(weights[-1] + odds + math.log((active - wanting + 1) / min(wanting, cores)))
    most = max(weights)
    chances = [math.exp(weight - most) for weight in weights]
    busy = sum(min(wanting, cores) * chance for wanting, chance in enumerate(chances))
    return min(1.0, busy / sum(chances) / (active * cpu_share))


def flow(
    makes: list[float],
    workers: int,
    prefetch: int,
    in_order: bool,
    consumer_s: float,
    speed_of: Callable[[int], float],
) -> Flow:
    """`makes` has each batch's time at full speed, and is gone through again as needed."""
    depth = workers * prefetch
    warm = 2 * depth
    batches = warm + max(len(makes), 8 * depth) // workers * workers
    queues: list[deque[int]] = [deque() for _ in range(workers)]
    finishing: list[tuple[float, int]] = []  # by the work done, which all workers do at one speed
    ready: dict[int, int] = {}  # each finished batch's worker, in the order of finishing
    now = work = free_at = 0.0
    handed = taken = most_ready = 0
    marks = []

    def hand_out(worker: int) -> None:
        nonlocal handed
        queues[worker].append(handed)
        if len(queues[worker]) == 1:
            heapq.heappush(finishing, (work + makes[handed % len(makes)], worker))
        handed += 1

    for nth in range(depth):
        hand_out(nth % workers)
    while taken <= batches:
        wanted = taken if in_order else next(iter(ready), None)
        pace = speed_of(len(finishing))
        finish_at = now + (finishing[0][0] - work) / pace if finishing else math.inf
        if wanted in ready and free_at <= finish_at:
            work, now = work + max(0.0, free_at - now) * pace, max(now, free_at)
            hand_out(ready.pop(wanted))
            if taken in (warm, batches):
                marks.append(now)
            taken, free_at = taken + 1, now + consumer_s
        else:
            now, (work, worker) = finish_at, heapq.heappop(finishing)
            ready[queues[worker].popleft()] = worker
            most_ready = max(most_ready, len(ready))
            if queues[worker]:
                heapq.heappush(finishing, (work + makes[queues[worker][0] % len(makes)], worker))
    return Flow((batches - warm) / (marks[1] - marks[0]), most_ready)
