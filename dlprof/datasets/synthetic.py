"""`dataset=synthetic`: samples of a chosen cost and size."""

import time
from typing import Any, Literal

from dlprof.config.options import Config, Positive, Resolution, Seconds, parse_resolution
from dlprof.errors import ConfigError
from dlprof.instrument.core.stages import stage
from dlprof.system.machine import Pacer

CLASSES = 10


class Synthetic:
    """A sample takes `cpu_time` of computing and then `sleep_time`, so that W workers with
    cores to spare make W / (cpu_time + sleep_time) samples a second."""

    def __init__(
        self,
        length: Positive,
        cpu_time: Seconds = 0.0,
        sleep_time: Seconds = 0.0,
        resolution: Resolution = 32,
        channels: Positive = 3,
        dtype: Literal["uint8", "float16", "float32", "float64"] = "float32",
    ) -> None:
        import torch

        self._length, self._cpu_time, self._sleep_time = length, cpu_time, sleep_time
        self._sample = torch.ones(
            channels, *parse_resolution(resolution) or (), dtype=getattr(torch, dtype)
        )
        self._pacer = Pacer()

    @staticmethod
    def check(options: Config) -> None:
        if options.get("resolution") == "native":
            raise ConfigError(
                "resolution: synthetic data has no native size; give one such as 224."
            )

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[Any, int]:
        if not 0 <= index < self._length:
            raise IndexError(f"no sample {index} among {self._length}")
        began = time.perf_counter()
        sample = self._sample.clone()
        if self._cpu_time:
            with stage("compute"):
                until = time.thread_time() + self._cpu_time
                while time.thread_time() < until:
                    pass
            began = time.perf_counter()
        if self._sleep_time:
            with stage("sleep"):
                self._pacer.sleep_until(began + self._sleep_time, self._sleep_time)
        return sample, index % CLASSES
