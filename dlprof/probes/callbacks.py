"""Callbacks that run no Python code.

Python runs a pending signal handler in whatever code comes next, and drops any error that a
finaliser or a collector's callback raises. One written in Python could so swallow a Ctrl-C.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any


def readings(clock: Callable[[], int]) -> Iterator[int]:
    return iter(clock, None)


def advancing(*actions: Iterator[Any]) -> Callable[..., bool]:
    """Each call takes an item from every iterator, such as `map(log.append, readings(clock))`."""
    return partial(next, map(bool, zip(*actions, strict=False)))
