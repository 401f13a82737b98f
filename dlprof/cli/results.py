"""Finds, moves and merges the records of a watched run, live or ended, on one node or many.

A script may create, list or clear the very folder that the results are meant for, so they can be
kept elsewhere until it has ended.
"""

import gc
import json
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import cast

from dlprof.analysis.merging import NodePart, merge_parts, trim_part
from dlprof.errors import ConfigError
from dlprof.records import STATS_FILE, Record
from dlprof.records.parts import part_folders, read_live_status, staged_runs
from dlprof.records.run import Run, read_run
from dlprof.records.writer import as_line, atomic_path, rescue_folder
from dlprof.storage.folders import cache_folder
from dlprof.system.machine import allowed_cpus


def folder_while_running(directory: Path, is_in_the_way: bool) -> Path:
    """Return where to record for now. Avoid temporary folders: a killed job's are wiped."""
    if not is_in_the_way:
        return directory
    with suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=f"watch-{directory.name}-", dir=cache_folder()))
    return Path(tempfile.mkdtemp(prefix="dlprof-watch-"))


def publish(records: list[Record], written_in: Path, directory: Path) -> Path:
    """Write the records from memory, as their file may be gone. Return the folder they are in."""
    try:
        _write(records, directory)
    except OSError as error:
        with suppress(OSError):
            if written_in == directory or not written_in.is_relative_to(cache_folder()):
                written_in = rescue_folder()
            _write(records, written_in)
        with suppress(OSError):
            print(
                f"dlprof: the results could not go to {directory}: {error.strerror or error}. They "
                f"are in {written_in} instead.",
                file=sys.stderr,
            )
        return written_in
    if written_in != directory:
        shutil.rmtree(written_in, ignore_errors=True)
    return directory


def _write(records: list[Record], directory: Path) -> None:
    content = b"".join(map(as_line, records))
    directory.mkdir(parents=True, exist_ok=True)
    file = directory / STATS_FILE
    present = file.read_bytes() if file.exists() else b""
    if not content.startswith(present):
        raise FileExistsError(f"it has another {STATS_FILE} by now")
    if present != content:
        with atomic_path(file, any(each["kind"] == "example" for each in records)) as draft:
            draft.write_bytes(content)


MOST_PROCESSES, PARTS_A_PROCESS = 4, 8


def parts_of(directory: Path) -> list[Path]:
    return part_folders(directory, cache_folder())


def current_folder(directory: Path) -> Path:
    """Return where the records meant for `directory` are now, which may be the cache directory."""
    if (directory / STATS_FILE).exists():
        return directory
    return staged_runs(cache_folder()).get(directory.resolve(), directory)


def read_live_run(folder: Path) -> Run:
    """Read a run. If it is unfinished, add the fresher records from its `now.json`."""
    run, now = read_run(folder), read_live_status(folder)
    if now is None or run.summary["status"] != "unfinished":
        return run
    return Run(folder, [*run.records, *cast(list[Record], now["records"])])


def merged_run(directory: Path, folders: list[Path]) -> Run:
    problems: list[str] = []

    def readable(found: Iterable[NodePart | str]) -> Iterator[NodePart]:
        for each in found:
            if isinstance(each, str):  # a damaged part must not lose the others
                problems.append(each)
            else:
                yield each

    read = partial(_read_part, count=len(folders))
    processes = min(MOST_PROCESSES, len(allowed_cpus()), len(folders) // PARTS_A_PROCESS)
    with _gc_disabled(), ExitStack() as stack:
        parts: Iterable[NodePart | str] = map(read, folders)
        if processes > 1:
            ignoring = signal.signal, (signal.SIGINT, signal.SIG_IGN)
            pool = get_context("spawn").Pool(processes, *ignoring)
            stack.callback(pool.join)
            stack.callback(pool.close)  # under watch, its processes ignore SIGTERM
            parts = pool.imap(read, folders)
        run = merge_parts(directory, readable(parts), len(folders))
    notes: list[Record] = [
        {"kind": "note", "trial": 0, "code": "damaged_part", "message": f"Left out: {problem}"}
        for problem in problems[:3]
    ]
    return Run(directory, [*run.records[:-1], *notes, run.records[-1]])


def _read_part(folder: Path, count: int) -> NodePart | str:
    try:
        with _gc_disabled():
            return trim_part(read_live_run(folder), count)
    except ConfigError as error:
        return str(error)


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """Turn off garbage collection, which would take a third of the time: records have no cycles."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def store_merged(run: Run) -> None:
    """Save a merged run for other commands to read. Overwrite only an earlier merge."""
    file = run.directory / STATS_FILE
    with suppress(FileNotFoundError, ValueError), file.open("rb") as present:
        if "merged" not in json.loads(present.readline()):
            raise FileExistsError(f"{file} is another run's, so it stays")
    run.directory.mkdir(parents=True, exist_ok=True)
    with atomic_path(file) as draft, draft.open("wb") as new:
        new.writelines(map(as_line, run.records))
