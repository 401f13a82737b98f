"""What the probes know about an object, kept beside it and not on it."""

import weakref
from typing import Any, TypeVar

from dlprof.probes.callbacks import advancing

Value = TypeVar("Value")


class SideTable(dict[int, Value]):
    """Read it with `get(id(owner))`, which cannot fail and runs no Python code. An entry goes with
    its owner, so it must not hold that."""

    def __init__(self) -> None:
        self._owners: dict[int, weakref.ref[Any]] = {}

    def put(self, owner: Any, value: Value) -> None:
        key = id(owner)
        forget = advancing(map(self.pop, [key], [None]), map(self._owners.pop, [key], [None]))
        self[key], self._owners[key] = value, weakref.ref(owner, forget)
