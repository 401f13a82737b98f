"""Augments in its loop, behind a thread that prefetches."""

import queue
import threading
import time

from torch.utils.data import DataLoader

ready = queue.Queue(2)


def fill():
    for batch in DataLoader(range(80)):
        ready.put(batch)


def augment():
    time.sleep(0.02)  # the work on the data


threading.Thread(target=fill).start()
for _ in range(80):
    ready.get()
    augment()
