"""Writes a run's files, whole or not at all, and never over existing results."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dlprof.errors import ConfigError
from dlprof.records import STATS_FILE, Record
from dlprof.records.literals import without_literals, without_tokens
from dlprof.records.secrets import Secrets

PRIVATE = 0o600  # for results that hold a sample of the user's data


@contextmanager
def atomic_path(path: Path, is_private: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` if the block succeeds. A run's
    files are private if its records are."""
    draft, records = path.with_name(f".dlprof-{os.getpid()}.draft"), path.with_name(STATS_FILE)
    try:
        if is_private or (records.exists() and not records.stat().st_mode & 0o077):
            draft.touch(PRIVATE)
        yield draft
        os.replace(draft, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


HYDRAS_KEYS = "hydra.run.dir (hydra.sweep.dir for a sweep)"
RUN_FILES = (STATS_FILE, "results.csv", "report.html", "tensorboard", "trace.json.gz", ".hydra")
# Some commands write these too. A user may have kept one without its run.
KEEPSAKES = ("fixes.yaml", "tuned.yaml", "experiment/tuned.yaml", "sample_[ab].png")
RESULTS = (*RUN_FILES, *KEEPSAKES, f"*/{STATS_FILE}")


def require_free(directory: Path, option: str = HYDRAS_KEYS) -> None:
    """Raise if `directory` holds results or is not writable. Users choose another with `option`."""
    if any(next(directory.glob(pattern), None) for pattern in RESULTS):
        raise occupied_error(directory, option)
    nearest = nearest_existing(directory.absolute())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise ConfigError(
            f"Results cannot be written to {directory}, since {nearest} is not a writable folder. "
            f"Choose another with {option}."
        )


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder))


def rescue_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix="dlprof-rescued-"))


def discard_results(directory: Path) -> None:
    """Delete the files of a run that measured nothing. `require_free` showed that it made them."""
    for path in (directory / name for name in RUN_FILES):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    if not directory.samefile(Path.cwd()):
        with suppress(OSError):  # it holds something else
            directory.rmdir()


def occupied_error(directory: Path, option: str = HYDRAS_KEYS) -> ConfigError:
    return ConfigError(
        f"{directory} already holds results, which dlprof never overwrites. Choose another "
        f"folder with {option}, or move this one."
    )


# The kinds that hold a config or a command's arguments.
WITH_ARGUMENTS = ("run", "loader", "recommendation")


class Writer:
    """Writes each record at once, so that a killed run keeps what it measured."""

    def __init__(self, directory: Path, secrets: Secrets | None = None) -> None:
        self.records: list[Record] = []
        self.failure: OSError | None = None
        self._secrets = secrets or Secrets()
        self._unwritten = b""
        directory.mkdir(parents=True, exist_ok=True)
        try:
            self._file = (directory / STATS_FILE).open("xb", buffering=0)
        except FileExistsError:
            raise occupied_error(directory) from None

    def as_stored(self, record: Record) -> Any:
        """Return `record` as strict JSON values, with its secrets withheld."""
        kind = record["kind"]
        is_given = kind in WITH_ARGUMENTS
        stored = self._strict(self._secrets.out_of(record) if is_given else record, is_given)
        stored["kind"] = kind
        return stored

    def write(self, record: Record) -> None:
        """Append `record`. On a full disk it is buffered until a later write finds room."""
        if record["kind"] == "example":
            os.fchmod(self._file.fileno(), PRIVATE)
        self.records.append(stored := self.as_stored(record))
        self._unwritten += as_line(stored)
        try:
            while self._unwritten:
                self._unwritten = self._unwritten[self._file.write(self._unwritten) :]
            self.failure = None
        except OSError as error:
            self.failure = error

    def close(self) -> None:
        self._file.close()

    def _strict(self, value: Any, is_given: bool, name: str = "") -> Any:
        """What the user has given must stay fit to run again, so its URLs keep more."""
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else None
        if isinstance(value, dict):
            is_code = "function" in value and "line" in value
            return {
                str(key): self._strict(item, is_given, key if is_code else "")
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._strict(item, is_given) for item in value]
        if value is None or isinstance(value, int):
            return value
        text = without_literals(value) if name in ("source", "calls") else str(value)
        return self._secrets.out_of_text(text if is_given else without_tokens(text))


def as_line(record: Record) -> bytes:
    return json.dumps(record, allow_nan=False, separators=(",", ":")).encode() + b"\n"
