"""Keeps a watched run's results out of the command's way until that has ended.

A script may create, list or clear the very folder that the results are meant for.
"""

import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from dlprof.records import STATS_FILE, Record
from dlprof.records.files import drafted
from dlprof.records.writer import as_line
from dlprof.storage.folders import cache_folder


def folder_while_running(directory: Path, is_in_the_way: bool) -> Path:
    """Not a temporary folder if it can be helped: a job's is wiped when the job is killed."""
    if not is_in_the_way:
        return directory
    with suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=f"watch-{directory.name}-", dir=cache_folder()))
    return Path(tempfile.mkdtemp(prefix="dlprof-watch-"))


def publish(records: list[Record], written_in: Path, directory: Path) -> Path:
    """Returns where the records are now. They come from memory, as the file may have gone."""
    content = b"".join(map(as_line, records))
    try:
        _write(content, directory)
    except OSError as error:
        with suppress(OSError):
            if written_in == directory:
                written_in = Path(tempfile.mkdtemp(prefix="dlprof-rescued-"))
            _write(content, written_in)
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


def _write(content: bytes, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    file = directory / STATS_FILE
    present = file.read_bytes() if file.exists() else b""
    if not content.startswith(present):
        raise FileExistsError(f"it has another {STATS_FILE} by now")
    if present != content:
        with drafted(file) as draft:
            draft.write_bytes(content)
