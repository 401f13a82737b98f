"""Predicts a loader's figures from a batch's costs, by simulating DataLoader's dispatch."""

import functools
import heapq
import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dlprof.analysis.model.costs import Costs, Setting


@dataclass(frozen=True)
class Flow:
    batches_per_s: float
    most_ready: int  # batches that were finished and not yet taken


def speed(active: int, cpu_share: float, cores: float) -> float:
    """Return how fast each of `active` workers runs, relative to having a core to itself.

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


def simulate_dispatch(
    makes: list[float],
    workers: int,
    prefetch: int,
    in_order: bool,
    consumer_s: float,
    speed_of: Callable[[int], float],
) -> Flow:
    """Simulate DataLoader's dispatch, cycling through `makes`, the batches' times at full speed."""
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


BATCHES_PLAYED = 400
# A worker's memory and start time, for a trial that had no workers to measure them on.
WORKER_BYTES, WORKER_START_S = 24 << 20, 0.02
# The model is scaled to agree with the trial that it came from, within this factor.
CALIBRATION = 1.35
# A setting is as good as the best if it gets within this share of it.
ENOUGH = 0.95
WORKER_COUNTS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)


@dataclass(frozen=True)
class Prediction:
    setting: Setting
    samples_per_s: float  # of all the machine's ranks
    wait_share: float
    first_batch_s: float
    make_s: float  # with all workers at work
    peak_memory_bytes: int | None
    read_bytes_per_s: float | None


class LoaderModel:
    """Predicts a loader's figures under any `Setting`, scaled to agree with the measured trial."""

    def __init__(self, costs: Costs) -> None:
        self.costs, self.measured = costs, costs.measured
        self._predictions: dict[Setting, Prediction] = {}
        seconds, counts = np.array(costs.makes).T
        quantiles = (np.arange(BATCHES_PLAYED) + 0.5) / BATCHES_PLAYED * counts.sum()
        drawn = np.random.default_rng(0).permutation(
            seconds[np.searchsorted(counts.cumsum(), quantiles)]
        )
        self._spread = drawn / drawn.mean() - 1
        self._as_measured = self._flow(self.measured)
        result = costs.result
        rate = costs.samples_per_s / result["ranks"] / self.measured.batch_size
        # Whole epochs include their start-up, which is no error of the model's.
        error = (
            rate / self._as_measured.batches_per_s if result["basis"] in ("steady", "body") else 1
        )
        self._scale = min(CALIBRATION, max(1 / CALIBRATION, error))

    def predict(self, setting: Setting) -> Prediction:
        if setting not in self._predictions:
            self._predictions[setting] = self._predict(setting)
        return self._predictions[setting]

    def unscaled_rate(self, setting: Setting) -> float:
        """Return batches a second without calibration, to compare with a model of other costs."""
        return self._flow(setting).batches_per_s

    def gain(self, costs: Costs, setting: Setting | None = None) -> float:
        """Return the speed-up with other costs, and optionally another setting."""
        rate = LoaderModel(costs).unscaled_rate(setting or self.measured)
        return rate / self.unscaled_rate(self.measured)

    def fewest_workers(self, setting: Setting, most: int) -> Prediction:
        """Predict for the fewest workers that are about as fast as any count up to `most`."""
        counts = [count for count in WORKER_COUNTS if count <= most]
        ends = (self.predict(replace(setting, workers=count)) for count in (0, counts[-1]))
        best = max(option.samples_per_s for option in ends)  # in the model, a worker never hurts
        options = (self.predict(replace(setting, workers=count)) for count in counts)
        return next(option for option in options if option.samples_per_s >= ENOUGH * best)

    def fewest_cores(self, setting: Setting, wait_share: float) -> Prediction | None:
        """Predict for the fewest cores, then workers, that keep the waiting within `wait_share`."""

        def fed(cores: float) -> Prediction | None:
            options = [replace(setting, cores=cores, workers=count) for count in WORKER_COUNTS]
            nth = bisect_left(options, True, key=lambda e: self.predict(e).wait_share <= wait_share)
            return self.predict(options[nth]) if nth < len(options) else None

        counts = [count * setting.ranks for count in WORKER_COUNTS if count]
        nth = bisect_left(counts, True, key=lambda cores: fed(cores) is not None)
        return fed(counts[nth]) if nth < len(counts) else None

    def _predict(self, setting: Setting) -> Prediction:
        costs, flowing = self.costs, self._flow(setting)
        busy_s = setting.step_s + costs.transfer_s * self._size(setting)
        batches_per_s = 1 / max(busy_s, 1 / (flowing.batches_per_s * self._scale))
        rate = batches_per_s * setting.batch_size * setting.ranks
        return Prediction(
            setting,
            samples_per_s=rate,
            wait_share=max(0.0, 1 - busy_s * batches_per_s),
            make_s=self._crowded_make_s(setting),
            first_batch_s=self._first_batch_s(setting),
            peak_memory_bytes=self._memory(setting, flowing),
            read_bytes_per_s=costs.sample_read_bytes and rate * costs.sample_read_bytes,
        )

    def _size(self, setting: Setting) -> float:
        return setting.batch_size / self.measured.batch_size

    def _make_s(self, setting: Setting) -> float:
        change = bool(setting.workers) - bool(self.measured.workers)
        return (self.costs.make_s + change * self.costs.sharing_s) * self._size(setting)

    def _speed(self, setting: Setting, active: int) -> float:
        costs, make = self.costs, self._make_s(setting)
        handing_over = costs.other_cpu_s + costs.consumer_cpu_s if setting.workers else 0.0
        cpu = make * costs.cpu_share + handing_over
        wanting = max(1, active) * setting.ranks
        saturated = setting.cores / max(cpu, 1e-9) * make / wanting
        return min(speed(wanting, costs.cpu_share, setting.cores), saturated)

    def _crowded_make_s(self, setting: Setting) -> float:
        return self._make_s(setting) / self._speed(setting, setting.workers)

    def _flow(self, setting: Setting) -> Flow:
        costs, size, make = self.costs, self._size(setting), self._make_s(setting)
        consumer_s = setting.step_s + costs.transfer_s * size
        if not setting.workers:
            return Flow(1 / (make / self._speed(setting, 1) + consumer_s + costs.pin_s * size), 0)
        # Larger batches average their samples' times out.
        makes = np.maximum(0.05, 1 + self._spread / size**0.5)
        return simulate_dispatch(
            (makes * make / makes.mean()).tolist(),
            setting.workers,
            setting.prefetch,
            setting.in_order,
            max(consumer_s + costs.handling_s, costs.pin_s * size),  # a thread pins meanwhile
            functools.cache(functools.partial(self._speed, setting)),
        )

    def _first_batch_s(self, setting: Setting) -> float:
        result, measured = self.costs.result, self.measured

        def crowding(each: Setting) -> float:
            return max(1.0, each.workers * each.ranks / each.cores)

        launching = result["iter_s"] or 0.0
        booting = max(0.0, self.costs.first_batch_s - launching - self._crowded_make_s(measured))
        if measured.workers:
            launching *= setting.workers / measured.workers
            booting *= crowding(setting) / crowding(measured) if setting.workers else 0.0
        else:
            launching += WORKER_START_S * setting.workers
        return float(launching + booting + self._crowded_make_s(setting))

    def _memory(self, setting: Setting, flowing: Flow) -> int | None:
        result, measured, batch = self.costs.result, self.measured, self.costs.batch_bytes
        if result["peak_memory_bytes"] is None:
            return None

        def batches(each: Setting, ready: int) -> float:
            """Return the bytes in batches: two for each worker, and up to two for the loop."""
            return (2 * max(1, each.workers) + ready + 1) * batch * self._size(each)

        peak = result["peak_memory_bytes"] / result["ranks"]
        rest = peak - batches(measured, self._as_measured.most_ready)
        each_worker = float(WORKER_BYTES)
        if measured.workers and result["memory_before_bytes"]:
            added = rest - result["memory_before_bytes"] / result["ranks"]
            each_worker = max(each_worker / 4, added / measured.workers)
        rest += each_worker * (setting.workers - measured.workers)
        return int((rest + batches(setting, flowing.most_ready)) * setting.ranks)
