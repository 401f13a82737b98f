"""Stands in for a generator or a native iterator, whose `__next__` cannot be hooked."""

from collections.abc import Callable, Generator
from types import GeneratorType
from typing import Any

from dlprof.probes.guard import hide_hooks, hides_frames, safely

Fetch = Callable[[Callable[[Any], Any], Any], Any]


def relayed(batches: Any, fetch: Fetch) -> Any:
    """Its batches come from `fetch(next, batches)`."""
    if type(batches) is not GeneratorType:
        return _Relay(batches, fetch)
    generator: Any = _delegating(_GeneratorRelay(batches, fetch))
    generator.__name__, generator.__qualname__ = batches.__name__, batches.__qualname__
    return generator


class _Relay:
    """Unlike a generator, it goes on after an error, and pickles."""

    def __init__(self, batches: Any, fetch: Fetch) -> None:
        self._batches, self._fetch = batches, fetch

    def __iter__(self) -> Any:
        return self

    @hides_frames
    def __next__(self, advance: Callable[[Any], Any] = next) -> Any:
        return self._fetch(advance, self._batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._batches.__reduce_ex__(protocol)


class _GeneratorRelay(_Relay):
    def __init__(self, batches: Any, fetch: Fetch) -> None:
        super().__init__(batches, fetch)
        self.close, self.throw = batches.close, batches.throw

    def send(self, value: Any) -> Any:
        return self.__next__(lambda batches: batches.send(value))


def _delegating(relay: Any) -> Generator[Any, Any, Any]:
    try:
        return (yield from relay)
    except BaseException as error:
        safely(hide_hooks, error)
        raise
