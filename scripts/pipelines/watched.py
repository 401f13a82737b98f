"""A training loop with nothing to do, which prints its own time per step."""

import itertools
import sys
import time

import torch
from torch.utils.data import DataLoader

import gpus

steps, step_s = int(sys.argv[1]), float(sys.argv[2])
context = None
if "--traceml" in sys.argv:
    import traceml_ai

    traceml_ai.init(mode="auto")
    model = torch.nn.Linear(1, 1)
    context = traceml_ai.trace_step

if "--gpu" in sys.argv:
    gpus.best()

loader = DataLoader(range(8 * (steps + 100)), 8, collate_fn=len)
batches, spent = iter(loader), 0.0
for _ in itertools.islice(batches, 100):
    pass
began = time.perf_counter()
for _ in batches:
    if context:
        with context(model):
            pass
    start = time.perf_counter()
    while time.perf_counter() < start + step_s:
        pass
    spent += time.perf_counter() - start
print(f"seconds per step: {(time.perf_counter() - began - spent) / steps}")
