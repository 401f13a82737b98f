"""The `what_if` section of the config: another machine to predict for."""

from dataclasses import dataclass

from dlprof.config.options import Positive, Seconds


@dataclass(frozen=True)
class WhatIf:
    cores: Positive | None = None
    ranks: Positive | None = None
    step_time: Seconds | None = None
