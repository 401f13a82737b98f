"""Checksums of pickles, which are never held whole."""

import hashlib
import pickle
from contextlib import suppress
from typing import Any

MOST_STATE_BYTES = 64 << 20


def checksum(value: Any) -> bytes | None:
    """None if it is too large, or cannot be pickled."""
    file = Checksum(hashlib.sha256(), MOST_STATE_BYTES)
    with suppress(Exception):
        pickle.Pickler(file, protocol=5).dump(value)
        return bytes(file.sum.digest())
    return None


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
