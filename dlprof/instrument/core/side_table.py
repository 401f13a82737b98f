"""Keeps data about an object without touching the object, using callbacks that run no Python.

Python runs a pending signal handler in whatever code comes next, and drops any error that a
finaliser or a collector's callback raises. A callback written in Python could swallow a Ctrl-C.
"""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar


def readings(clock: Callable[[], int]) -> Iterator[int]:
    return iter(clock, None)


def native_callback(*actions: Iterator[Any]) -> Callable[..., bool]:
    """Return a native callable that takes one item from each iterator whenever it is called.

    An example of such an iterator is `map(log.append, readings(clock))`.
    """
    return partial(next, map(bool, zip(*actions, strict=False)))


Value = TypeVar("Value")


class SideTable(dict[int, Value]):
    """Maps `id(owner)` to a value until the owner dies, so a value must not refer to its owner.

    Read it with `get(id(owner))`, which cannot fail and runs no Python code.
    """

    def __init__(self) -> None:
        self._owners: dict[int, weakref.ref[Any]] = {}

    def put(self, owner: Any, value: Value) -> None:
        key = id(owner)
        forget = native_callback(map(self.pop, [key], [None]), map(self._owners.pop, [key], [None]))
        self[key], self._owners[key] = value, weakref.ref(owner, forget)
