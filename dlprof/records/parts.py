"""Finds the live status of a watched run, and the folders that hold each node's records."""

import json
import time
from contextlib import suppress
from pathlib import Path

from typing_extensions import TypedDict

from dlprof.records import STATS_FILE, Json

NODES = "nodes"
NOW_FILE, NOW_VERSION = "now.json", 1
SILENT_S = 15.0


class LiveStatus(TypedDict):
    """A run's live status. Its file is replaced every few seconds, and removed at the end."""

    version: int
    written: float  # by the wall clock
    results: str  # the folder that the records are meant for
    silence_s: float
    memory_bytes: int | None
    rates: list[float]  # samples a second, of each of the latest ticks
    tick_s: float
    records: list[Json]  # fresher `interim` records than those in the file


def read_live_status(folder: Path) -> LiveStatus | None:
    with suppress(OSError, ValueError, AttributeError):
        now: LiveStatus = json.loads((folder / NOW_FILE).read_bytes())
        return now if now.get("version") == NOW_VERSION else None
    return None


def is_status_stale(now: LiveStatus) -> bool:
    """Return whether the status is stale, because its run was killed or suspended."""
    return time.time() > now["written"] + SILENT_S


def staged_runs(cache: Path) -> dict[Path, Path]:
    """Return the cache folders that live runs write to, by their final results folders.

    A run writes there to keep out of its command's way.
    """
    found = ((read_live_status(folder), folder) for folder in sorted(cache.glob("watch-*")))
    return {Path(now["results"]).resolve(): folder for now, folder in found if now}


def part_folders(directory: Path, cache: Path) -> list[Path]:
    nodes = directory.resolve() / NODES
    found = {meant: folder for meant, folder in staged_runs(cache).items() if meant.parent == nodes}
    found |= {file.parent: file.parent for file in nodes.glob(f"*/{STATS_FILE}")}
    return [found[meant] for meant in sorted(found)]
