"""Checksums of pickles, which are never held whole."""

import pickle
from typing import Any


class TooLarge(Exception):
    pass


class Checksum:
    """A file for pickle to write to, which keeps only a running `sum`."""

    def __init__(self, empty_sum: Any, most_bytes: int) -> None:
        self.sum, self._room = empty_sum, most_bytes

    def write(self, data: Any) -> None:
        self._room -= memoryview(data).nbytes
        if self._room < 0:
            raise TooLarge
        self.sum.update(data.raw() if type(data) is pickle.PickleBuffer else data)
