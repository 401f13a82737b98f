"""The released place of `dlprof.config.options`, which users' own targets import."""

from dlprof.config.options import *  # noqa: F403
