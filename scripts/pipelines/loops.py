"""Training loops whose verdict is easy to get wrong. `loops.py NAME [ready]` prints one's rate, by
a plain timer. With `ready`, all its data is there in advance."""

import itertools
import multiprocessing
import os
import queue
import sys
import tempfile
import threading
import time
from functools import partial

import torch
from torch import distributed
from torch.utils.data import DataLoader

import gpus

BATCH, STEP_S, LAUNCHING_S = 8, 0.03, 0.003
IS_READY = sys.argv[2:] == ["ready"]


class Paced:
    def __init__(self, times):
        self.times = times

    def __len__(self):
        return len(self.times) * BATCH

    def __getitems__(self, indices):
        time.sleep(self.times[indices[0] // BATCH])
        return [torch.full((4,), float(index)) for index in indices]


def data(make_s, workers=1, batches=None):
    times = (
        make_s
        if isinstance(make_s, list)
        else [make_s] * (batches or round(5 / max(STEP_S, make_s)))
    )
    if IS_READY:
        return [torch.zeros(BATCH, 4)] * min(len(times), 50)
    return DataLoader(Paced(times), BATCH, num_workers=workers)


def rate(batches, step, finish=lambda: None):
    began = None
    for count, batch in enumerate(batches, start=1):  # noqa: B007
        began = began or time.perf_counter()
        step(batch)
    finish()
    return BATCH * count / (time.perf_counter() - began)


def on_the_cpu(_batch):
    time.sleep(STEP_S)


def augment(seconds):
    if not IS_READY:
        time.sleep(seconds)


def on_a_gpu(
    make_s, workers=1, syncs_first=False, syncs_every=0, work_s=0, gpu=None, step_s=STEP_S
):
    gpu, steps = gpu or gpus.best(), itertools.count(1)

    def step(_batch):
        if work_s:
            augment(work_s)
        if syncs_first:
            gpu.sync()  # as a blocking batch.to("cuda") does
        gpu.launch(step_s)
        time.sleep(LAUNCHING_S)
        if syncs_every and next(steps) % syncs_every == 0:
            gpu.sync()  # as loss.item() does

    return rate(data(make_s, workers), step, gpu.sync)


def on_a_side_stream():
    gpu = gpus.best()
    gpu.use_a_side_stream()
    return on_a_gpu(0.02, workers=0, syncs_first=True, gpu=gpu)


def behind_a_thread(make_s):
    loader, ready = data(make_s), queue.Queue(4)

    def fill():
        for batch in loader:
            ready.put(batch)

    threading.Thread(target=fill, daemon=True).start()
    return rate((ready.get() for _ in range(len(loader))), on_the_cpu)


def in_a_thread():
    found = []
    thread = threading.Thread(target=lambda: found.append(rate(data(0.05), on_the_cpu)))
    thread.start()
    thread.join()
    return found[0]


def jittering():
    from torchvision.transforms import v2

    torch.set_num_threads(1)
    jitter, images = v2.ColorJitter(0.4, 0.4, 0.4, 0.1), torch.rand(BATCH, 3, 160, 160)

    def step(batch):
        if not IS_READY:
            jitter(images)
        on_the_cpu(batch)

    return rate(data(0.002, batches=100), step)


def tokenize(text):
    """Pure Python, which holds the GIL."""
    end = time.perf_counter() + 0.04
    while time.perf_counter() < end:
        text.split()


def tokenizing():
    return rate(
        data(0.002, batches=80), lambda batch: (IS_READY or tokenize("a b"), on_the_cpu(batch))
    )


def new_iterators():
    loader = data(0.03, batches=10)
    return rate((next(iter(loader)) for _ in range(50)), on_the_cpu)


def short_epochs():
    loader = data(0.06, workers=4, batches=12)
    return rate((batch for _ in range(10) for batch in loader), on_the_cpu)


def two_loaders():
    labelled = data(0.01, workers=0, batches=90)
    unlabelled = data(0.02, workers=0, batches=90)
    return rate(zip(labelled, unlabelled, strict=True), on_the_cpu)


def over_ranks(times_of):
    """Its steps are longer, as gloo takes some milliseconds more when both ranks come at once."""

    def step(batch):
        time.sleep(3 * STEP_S)
        distributed.all_reduce(batch)

    def join(rank):
        distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
        distributed.all_reduce(torch.zeros(1))  # which connects them
        found = rate(data(times_of(rank), workers=0), step)
        distributed.destroy_process_group()
        return 2 * found

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        (other := multiprocessing.get_context("fork").Process(target=join, args=[1])).start()
        found = join(0)
        other.join()
    return found


def unbalanced(rank):
    return [0.12 if step % 3 == rank else 0.002 for step in range(72)]


LOOPS = {
    "fed, sync after": partial(on_a_gpu, 0.01, syncs_every=1),
    "starved, sync after": partial(on_a_gpu, 0.06, syncs_every=1),
    "fed, sync before": partial(on_a_gpu, 0.022, workers=0, syncs_first=True),
    "starved, sync before": partial(on_a_gpu, 0.05, workers=0, syncs_first=True),
    "fed, rare sync": partial(on_a_gpu, 0.004, syncs_every=10),
    "starved, rare sync": partial(on_a_gpu, 0.04, workers=0, syncs_every=10),
    "fed, no sync": partial(on_a_gpu, 0.02),
    "starved, no sync": partial(on_a_gpu, 0.05),
    "work hidden by the GPU": partial(on_a_gpu, 0.004, work_s=0.02),
    "work that outlasts the GPU": partial(on_a_gpu, 0.004, work_s=0.045),
    "a side stream": on_a_side_stream,
    "rare sync, unseen device": partial(
        on_a_gpu, 0.004, syncs_every=10, gpu=gpus.Unseen(), step_s=0.04
    ),
    "fed behind a thread": partial(behind_a_thread, 0.02),
    "starved behind a thread": partial(behind_a_thread, 0.05),
    "training in a thread": in_a_thread,
    "augmenting in the loop": jittering,
    "tokenizing in the loop": tokenizing,
    "a new iterator each step": new_iterators,
    "short epochs": short_epochs,
    "two loaders": two_loaders,
    "a slow rank": partial(over_ranks, lambda rank: [0.12 if rank else 0.004] * 36),
    "unbalanced ranks": partial(over_ranks, unbalanced),
}

if __name__ == "__main__":
    print(LOOPS[sys.argv[1]]())
