"""Writes checkpoints of a chosen size."""

import os
from pathlib import Path

import numpy as np
import torch

from dlprof.tensorfiles.checkpoints import Format

# A transformer block's tensors, by their share of it: a few matrices, and several small vectors.
BLOCK = {
    "qkv.weight": 3000,
    "qkv.bias": 3,
    "out.weight": 1000,
    "norm.weight": 1,
    "up.weight": 4000,
    "down.weight": 4000,
}


def random_state_dict(size: int, count: int, seed: int) -> dict[str, torch.Tensor]:
    """Return `count` tensors of `size` bytes in all. They are random, to defeat compression."""
    parts = [list(BLOCK.items())[nth % len(BLOCK)] for nth in range(count)]
    shares = np.cumsum([share for _, share in parts])
    floats = np.diff([0, *(shares * (size // 4) // shares[-1])])
    # Not NumPy, which would leave huge pages in the heap for the first reader that asks for memory.
    random = torch.Generator().manual_seed(seed)
    tensors = {
        f"blocks.{nth // len(BLOCK)}.{name}": torch.rand(int(length), generator=random)
        for nth, ((name, _), length) in enumerate(zip(parts, floats, strict=True))
    }
    return tensors | ({"rest": torch.ones(size % 4, dtype=torch.uint8)} if size % 4 else {})


def save(tensors: dict[str, torch.Tensor], path: Path, kind: Format) -> None:
    if kind == "pt":
        torch.save(tensors, path)
    else:
        from safetensors.torch import save_file

        save_file(tensors, path)
    with path.open("r+b") as file:  # or its write-back would compete with the first reads
        os.fsync(file.fileno())
