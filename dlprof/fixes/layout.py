"""Tells where, and in what order, an array's or a tensor's numbers lie in memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch


def byte_strides(array: Any) -> tuple[int, ...]:
    if isinstance(array, torch.Tensor):
        return tuple(array.element_size() * each for each in array.stride())
    return tuple(array.strides)


def span(array: Any) -> tuple[int, int]:
    """Return the addresses between which the numbers lie."""
    is_a_tensor = isinstance(array, torch.Tensor)
    start = array.data_ptr() if is_a_tensor else array.__array_interface__["data"][0]
    if not all(array.shape):
        return start, start
    reaches = [(n - 1) * step for n, step in zip(array.shape, byte_strides(array), strict=True)]
    low, high = sum(min(0, each) for each in reaches), sum(max(0, each) for each in reaches)
    return start + low, start + high + array.itemsize


def memory_order(strides: Sequence[int]) -> list[int]:
    """Return the axes, outermost first. Copies keep it, as sums and `randn_like` depend on it."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def packed_bytes(tensor: torch.Tensor) -> np.ndarray:
    """Return a tensor's bytes in memory order, without the gaps between them."""
    packed = tensor.permute(memory_order(tensor.stride())).contiguous()
    return packed.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
