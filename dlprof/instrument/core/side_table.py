"""Keeps data about an object without touching the object, using callbacks that run no Python."""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

# Callbacks that run no Python code.
#
# Python runs a pending signal handler in whatever code comes next, and drops any error that a
# finaliser or a collector's callback raises. One written in Python could so swallow a Ctrl-C.


def readings(clock: Callable[[], int]) -> Iterator[int]:
    return iter(clock, None)


def advancing(*actions: Iterator[Any]) -> Callable[..., bool]:
    """Each call takes an item from every iterator, such as `map(log.append, readings(clock))`."""
    return partial(next, map(bool, zip(*actions, strict=False)))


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
