"""Batches from a function, as in nanoGPT."""

import time

import torch


def get_batch(split):
    time.sleep(0.002)
    return torch.zeros(6, 9), torch.zeros(6, 9)


for step in range(50):
    get_batch("val" if step % 10 == 9 else "train")
    time.sleep(0.002)
