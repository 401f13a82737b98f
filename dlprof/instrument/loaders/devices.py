"""Moves batches to a device, and times transfers and steps when they are really done."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from time import perf_counter_ns
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from dlprof.errors import ConfigError
from dlprof.wire.journal import NONE

Step = Callable[[Any], object]
# Takes a batch, and returns the nanoseconds of its transfer and of its step.
Consume = Callable[[Any], tuple[int, int]]


class Device:
    """Moves batches and times steps on the CPU. It is also the base class of other devices."""

    def __init__(self, name: str, non_blocking: bool, skip_keys: Sequence[str]) -> None:
        self.torch = torch.device(name)
        self._non_blocking = non_blocking
        self._skip_keys = set(skip_keys)

    @property
    def name(self) -> str:
        return str(self.torch)

    def synchronize(self) -> None:
        """Wait for the work that has been queued on the device."""

    def empty_caches(self) -> None:
        """Give back the memory that torch keeps for reuse, which a first load would not find."""

    def consumer(self, step: Step | None, finish: Callable[[Any], Any] | None = None) -> Consume:
        """Return a function that moves a batch, runs `step` on it, and times both. `finish` is the
        part of the pipeline that runs on the device, and counts as transfer."""
        transfer, synchronize = self.transfer(finish), self.synchronize

        def consume(batch: Any) -> tuple[int, int]:
            began = perf_counter_ns()
            batch = transfer(batch)
            synchronize()
            moved = perf_counter_ns()
            if step is None:
                return moved - began, NONE
            step(batch)
            synchronize()
            return moved - began, perf_counter_ns() - moved

        return consume

    def transfer(self, finish: Callable[[Any], Any] | None) -> Callable[[Any], Any]:
        move: Step = (lambda batch: batch) if self.torch.type == "cpu" else self.move
        return move if finish is None else lambda batch: finish(move(batch))

    def move(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(self.torch, non_blocking=self._non_blocking)
        if isinstance(value, PackedSequence):  # a tuple, whose batch sizes must stay on the CPU
            return value._replace(
                data=self.move(value.data),
                sorted_indices=self.move(value.sorted_indices),
                unsorted_indices=self.move(value.unsorted_indices),
            )
        if isinstance(value, Mapping):
            moved = {k: v if k in self._skip_keys else self.move(v) for k, v in value.items()}
            if type(value) is dict or not isinstance(value, MutableMapping):
                return moved
            value = copy.copy(value)
            value.update(moved)
        elif isinstance(value, list | tuple):
            items = [self.move(item) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = copy.copy(value)
            for name in {field.name for field in dataclasses.fields(value)} - self._skip_keys:
                object.__setattr__(value, name, self.move(getattr(value, name)))
        elif callable(getattr(value, "to", None)):
            return value.to(self.torch)
        return value


class Mps(Device):
    """Apple's GPU, timed by synchronizing."""

    def synchronize(self) -> None:
        torch.mps.synchronize()

    def empty_caches(self) -> None:
        torch.mps.empty_cache()

    def move(self, value: Any) -> Any:
        is_double = isinstance(value, torch.Tensor) and value.dtype is torch.float64
        return super().move(value.float() if is_double else value)  # MPS has no float64


class Cuda(Device):
    """A CUDA GPU, timed with events."""

    @property
    def name(self) -> str:
        return f"{self.torch} ({torch.cuda.get_device_name(self.torch)})"

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch)

    def empty_caches(self) -> None:
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()  # of pinned memory; older releases have no public name for it

    def consumer(self, step: Step | None, finish: Callable[[Any], Any] | None = None) -> Consume:
        """Time the copy and the step with events. The host waits once a step, as with `item()`."""
        transfer = self.transfer(finish)
        began, moved, done = (torch.cuda.Event(enable_timing=True) for _ in range(3))

        def consume(batch: Any) -> tuple[int, int]:
            began.record()
            batch = transfer(batch)
            moved.record()
            if step is not None:
                step(batch)
            done.record()
            done.synchronize()
            step_ns = NONE if step is None else round(moved.elapsed_time(done) * 1e6)
            return round(began.elapsed_time(moved) * 1e6), step_ns

        return consume


def open_device(
    kind: str,
    non_blocking: bool = True,
    skip_keys: Sequence[str] = (),
    tf32: bool | None = None,
    cudnn_benchmark: bool = False,
    index: int = 0,
) -> Device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if kind == "auto":
        kind = next((name for name, is_present in present.items() if is_present), "cpu")
    if kind == "cpu":
        return Device(kind, non_blocking, skip_keys)
    if not present[kind]:
        raise ConfigError(
            f"device={kind}: torch {torch.__version__} finds no {kind.upper()} device on this "
            "machine. Use device=cpu, or device=auto to take the best one there is."
        )
    if kind == "mps":
        return Mps(kind, non_blocking, skip_keys)
    if index >= torch.cuda.device_count():
        raise ConfigError(
            f"Local rank {index} needs a GPU of its own, and torch sees only "
            f"{torch.cuda.device_count()}. Start fewer ranks, or use device=cpu."
        )
    torch.cuda.set_device(index)
    torch.backends.cudnn.benchmark = cudnn_benchmark
    if tf32 is not None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    device = Cuda(f"cuda:{index}", non_blocking, skip_keys)
    device.move(torch.zeros(1))  # creating the context is not the first batch's transfer
    return device
