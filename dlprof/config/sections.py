"""The typed sections of the config: `measure` and `what_if`."""

import math
from dataclasses import dataclass
from typing import Literal

from dlprof.config.options import Config, Duration, Positive, Seconds, Share
from dlprof.errors import ConfigError

# In a run of so many epochs, the memory is read at the end of each, up to this one.
EPOCHS_WITH_MEMORY = 200


@dataclass(frozen=True)
class Measure:
    precision: Share = 0.03
    min_seconds: Seconds = 3.0
    max_seconds: Duration | None = None
    epochs: Positive | None = None
    max_batches: Positive | None = None
    repeats: Positive = 1
    stall_seconds: Duration = 60.0
    startup_seconds: Duration | None = None
    cache: Literal["as_is", "warm", "cold"] = "as_is"
    probes: bool = True
    log_every: Positive | None = None
    samples_per_batch: Positive | None = None

    @property
    def startup_limit(self) -> float:
        """How long importing, building the dataset or starting the workers may take."""
        return self.startup_seconds or max(60.0, 10 * self.stall_seconds)

    @staticmethod
    def check(options: Config) -> None:
        # Lowering only the maximum is a natural way to ask for a short run, and it wins.
        longest = options["max_seconds"] or math.inf
        is_minimum_chosen = options["min_seconds"] != Measure.min_seconds
        if is_minimum_chosen and longest < options["min_seconds"]:
            raise ConfigError(
                f"min_seconds: {options['min_seconds']} is more than measure.max_seconds "
                f"({options['max_seconds']}). Raise that too."
            )


@dataclass(frozen=True)
class WhatIf:
    cores: Positive | None = None
    ranks: Positive | None = None
    step_time: Seconds | None = None
