"""Eight pipelines with different limits, for the model and the tuner."""

import multiprocessing
import os
import random
import time

import torch

from faulty import Clips, Items, Photos, Rows, compute


def jpeg():
    return Photos("small")


def storage_latency():
    return Items(lambda index: time.sleep(0.006) or compute(0.3) or torch.full((64,), index))


def shared_lock():
    connection = multiprocessing.Lock()

    def read(index):
        time.sleep(0.004)
        with connection:
            time.sleep(0.002)
        return torch.full((64,), index)

    return Items(read)


def heavy_tail():
    def read(index):
        time.sleep(0.06 if random.Random(index).random() < 0.02 else 0.002)
        return torch.full((64,), index)

    return Items(read)


def large_batches():
    return Items(lambda index: time.sleep(0.002) or torch.full((3, 512, 512), float(index)))


def tiny_samples():
    return Rows()


def video():
    return Clips("dense.mp4")


def consumer_bound():
    return Items(lambda index: compute(1) or torch.full((64,), index))


def get_workload():
    """For loadtune, which builds the loader itself, and needs a model."""
    from loadtune import Workload

    name, batch_size, step = os.environ["BENCH_PIPELINE"].split()
    return Workload(
        name,
        globals()[name],
        lambda: torch.nn.Linear(1, 1),
        lambda *_: time.sleep(float(step)) or torch.zeros(()),
        lambda model: torch.optim.SGD(model.parameters(), 0.1),
        int(batch_size),
    )


if __name__ == "__main__":
    from loadtune import tune

    result = tune(get_workload(), verbose=False)
    knobs = result.best.knobs if result.speedup > 1 else None
    print(*((knobs.num_workers, knobs.prefetch_factor or 2) if knobs else (0, 2)))
