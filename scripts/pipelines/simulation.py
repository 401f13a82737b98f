"""A DataLoader on a fake clock, measured by dlprof's real statistics."""

import itertools
from collections import deque

import numpy as np

from dlprof.config.sections import Measure
from dlprof.records import select
from dlprof.supervisor.aggregate.measurement import Measurement
from dlprof.supervisor.trial import Policy
from dlprof.wire.journal import NONE

HEADER = {
    "config": {"measure": {"precision": 0.03}},
    "environment": {"allowed_cores": 2, "usable_cores": 2},
}
FACTS = {"loader_build_s": 0.0, "counted_by": "indices", "probe_problem": None, "notes": []}
FACTS |= {"probes": False, "warmup": 0, "node": "simulated", "is_stream": False}
FACTS |= {"is_training": True}
FACTS |= {"dataset_build_s": None, "num_workers": None}


def epoch_rows(start, make_s, step_s, workers, prefetch, batch_size, length, boot_s):
    """The rows of one in-order epoch. `make_s` and `step_s` take the batch's number."""
    free = [start + boot_s * (worker + 1) for worker in range(workers)]
    tasks, queued = iter(range(length)) if length else itertools.count(), deque()

    def hand_out(now):
        for task in itertools.islice(tasks, 1):
            worker = task % max(1, workers)
            making = max(now, free[worker]) if workers else now
            made = making + make_s(task)
            if workers:
                free[worker] = made
            queued.append((task, worker, making, made))

    for _ in range(max(1, workers * prefetch)):
        hand_out(start)
    asked = start
    while queued:
        task, worker, making, made = queued.popleft()
        arrived, step = max(asked, made) + 1e-5, step_s(task)
        hand_out(arrived if workers else arrived + step)
        ns = [round(s * 1e9) for s in (asked, arrived, arrived + step, step, making, made)]
        yield [0, *ns[:3], 0, ns[3] or NONE, batch_size, worker, *ns[4:], NONE, NONE, 0, NONE, NONE]
        asked = arrived + step


def simulate(
    make_s,
    step_s=lambda _: 0.0,
    *,
    workers,
    prefetch=2,
    batch_size=8,
    length=None,
    boot_s=0.0,
    poll_s=0.1,
    **measure,
):
    """The records of a run, as the supervisor would have written them."""
    records, options = [], Measure(**{"probes": False} | measure)
    measurement = Measurement("train", Policy(options), records.append)
    now = 0.0

    def send(event, **values):
        measurement.handle({"event": event, "rank": 0, "time_s": now, **values})

    shape = {"workers": workers, "depth": workers * prefetch, "in_order": True}
    send("loader", facts=FACTS | {"length": length}, **shape)
    for epoch in range(options.epochs) if options.epochs else itertools.count():
        send("epoch", epoch=epoch, cut=None)
        send("iterating")
        rows = epoch_rows(now, make_s, step_s, workers, prefetch, batch_size, length, boot_s)
        for _, polled in itertools.groupby(rows, lambda row: row[3] // (poll_s * 1e9)):
            polled = np.array(list(polled), np.int64)
            now = polled[-1, 3] / 1e9
            send("rows", rows=polled)
            measurement.review(now)
            if measurement.is_stopped:
                break
        send("epoch_end", is_cut=False, is_stopped=measurement.is_stopped, paused=0, has_more=False)
        if measurement.is_stopped:
            break
    send("finished")
    measurement.conclude(measurement.stop_reason("ok"), HEADER)
    return records


def result_of(records):
    (result,) = select(records, "result")
    return result


def stalling(seed, batch_s, chance, stall_s):
    """Batch times with 5% jitter and rare stalls."""
    random = np.random.default_rng(seed)
    return lambda _: batch_s * random.uniform(0.91, 1.09) + stall_s * (random.random() < chance)


def long_run_rate(make_s, workers, batches=400_000, prefetch=2, batch_size=8):
    """The truth for a random pipeline: samples over time, in a run too long for luck to matter."""
    rows = epoch_rows(0.0, make_s, lambda _: 0.0, workers, prefetch, batch_size, batches, 0.0)
    return batches * batch_size / (deque(rows, maxlen=1)[0][3] / 1e9)
