"""Keeps a run's files from replacing any that are already there."""

import os
from pathlib import Path

from dlprof.errors import ConfigError
from dlprof.records import STATS_FILE

HYDRAS_KEYS = "hydra.run.dir (hydra.sweep.dir for a sweep)"
RESULTS = (
    STATS_FILE,
    f"*/{STATS_FILE}",
    "results.csv",
    "report.html",
    "tensorboard",
    "trace.json.gz",
    ".hydra",
)


def require_free(directory: Path, option: str = HYDRAS_KEYS) -> None:
    """`option` is how the user would name another folder."""
    if any(next(directory.glob(pattern), None) for pattern in RESULTS):
        raise occupied(directory, option)
    path = directory.absolute()
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise ConfigError(
            f"Results cannot be written to {directory}, since {nearest} is not a writable folder. "
            f"Choose another with {option}."
        )


def occupied(directory: Path, option: str = HYDRAS_KEYS) -> ConfigError:
    return ConfigError(
        f"{directory} already holds results, which dlprof never overwrites. Choose another "
        f"folder with {option}, or move this one."
    )
