"""The typed sections of the config: `measure` and `what_if`."""

import math
from dataclasses import dataclass
from typing import Literal

from dlprof.config.options import Config, Duration, Positive, Seconds, Share
from dlprof.errors import ConfigError

# With `measure.epochs`, memory is read at the end of each epoch, for at most this many.
EPOCHS_WITH_MEMORY = 200


@dataclass(frozen=True)
class Measure:
    """The `measure` section: how long, how often and how precisely a loader is measured."""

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
        """Return the seconds allowed for importing, building the dataset or starting workers."""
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
    """The `what_if` section: another machine or step time to predict the loader for."""

    cores: Positive | None = None
    ranks: Positive | None = None
    step_time: Seconds | None = None
