"""Sees whether a command that is about to be ended is still saving a file."""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

LOOK_S = 0.5
GROWTH_BYTES = 1 << 16  # between two looks; a log grows by less


class Saves:
    def __init__(self, scratch: Path) -> None:
        """Files in `scratch` are thrown away, so they do not count."""
        self._scratch = scratch.resolve()
        self._logs: set[str] = set()
        self._sizes: dict[str, int] = {}
        self._next_look_s = 0.0
        self._file: str | None = None

    def note_logs(self, processes: Iterable[psutil.Process]) -> None:
        """Call it as training begins. What is open then is a log, and may never be closed."""
        self._logs = {path for _, path in self._open_for_writing(processes)}

    def in_progress(
        self, processes: Iterable[psutil.Process], now_s: float, held: Collection[int] = ()
    ) -> str | None:
        """Return a file that is being saved. The `held` processes will never close theirs."""
        if now_s >= self._next_look_s:
            self._next_look_s, self._file = now_s + LOOK_S, None
            before, self._sizes = self._sizes, {}
            for pid, path in self._open_for_writing(processes):
                with suppress(OSError):
                    self._sizes[path] = os.stat(path).st_size
                is_growing = self._sizes.get(path, 0) >= before.get(path, 0) + GROWTH_BYTES
                if is_growing or not (path in self._logs or pid in held):
                    self._file = path
        return self._file

    def _open_for_writing(self, processes: Iterable[psutil.Process]) -> list[tuple[int, str]]:
        found = []
        for process in processes:
            with suppress(psutil.Error):
                found += [
                    (process.pid, file.path)
                    for file in process.open_files()
                    if getattr(file, "mode", "w") != "r"  # only Linux tells
                    and file.fd not in (1, 2)
                    and not file.path.startswith("/dev/shm/")
                    and not Path(file.path).is_relative_to(self._scratch)
                ]
        return found
