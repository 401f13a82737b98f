"""Keeps a run's files from replacing any that are already there."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from dlprof.errors import ConfigError
from dlprof.records import STATS_FILE

HYDRAS_KEYS = "hydra.run.dir (hydra.sweep.dir for a sweep)"
OWN = (STATS_FILE, "results.csv", "report.html", "tensorboard", "trace.json.gz", ".hydra")
RESULTS = (*OWN, f"*/{STATS_FILE}")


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


def discard(directory: Path) -> None:
    """Takes back a run that measured nothing. `require_free` has shown that these are its own."""
    for path in (directory / name for name in OWN):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    if not directory.samefile(Path.cwd()):
        with suppress(OSError):  # it holds something else
            directory.rmdir()


def occupied(directory: Path, option: str = HYDRAS_KEYS) -> ConfigError:
    return ConfigError(
        f"{directory} already holds results, which dlprof never overwrites. Choose another "
        f"folder with {option}, or move this one."
    )
