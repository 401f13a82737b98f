"""Watches every DataLoader that a script iterates. No fault in here may reach the script."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from dlprof.probes import torch_internals
from dlprof.watching import naming
from dlprof.watching.observer import Observer, Process


class _Inside(threading.local):
    observer: Observer | None = None  # of the loader whose iter() or next() is running


_inside = _Inside()
_names = naming.Names()
_said: set[str] = set()


def attach() -> None:
    naming.note_constructions()
    on_every_iter(_watched)
    if not torch_internals.misfit():
        torch_internals.route(lambda: _inside.observer.meter.tap if _inside.observer else None)


def on_every_iter(handle: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """Have `handle(loader, its own iter)` stand in for `__iter__`, in subclasses too."""

    def wrap(kind: type) -> None:
        if (own := vars(kind).get("__iter__")) is not None:

            @functools.wraps(own)
            def handled(self: Any) -> Any:
                return handle(self, lambda: own(self))

            kind.__iter__ = handled  # type: ignore[attr-defined]

    def on_subclass(kind: Any, **options: Any) -> None:
        super(DataLoader, kind).__init_subclass__(**options)
        wrap(kind)

    wrap(DataLoader)
    DataLoader.__init_subclass__ = classmethod(on_subclass)  # type: ignore[arg-type, assignment, method-assign]


@contextmanager
def harmlessly() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        complain(error)


def complain(error: Exception) -> None:
    if repr(error) not in _said and len(_said) < 10:
        _said.add(repr(error))
        print(
            f"dlprof: a probe failed, and training goes on without it: {error!r}", file=sys.stderr
        )


def _watched(loader: Any, own_iter: Callable[[], Any]) -> Any:
    observer = None
    if _inside.observer is None and get_worker_info() is None:  # else it is inside a loader
        with harmlessly():
            found = Process.current().observer(_names.of(loader))
            found.follow(loader)
            found.begin_epoch()
            observer = found
    if observer is None:
        return own_iter()
    _inside.observer = observer
    try:
        iterator = own_iter()
    finally:
        _inside.observer = None
    observer.meter.tap.undo.pop_all()  # the probes stay, and must not keep old datasets alive
    observer.meter.send("iterating")
    return _WatchedIterator(iterator, observer)


class _WatchedIterator:
    """Has the class and the attributes of the iterator inside it."""

    __slots__ = ("__weakref__", "_dlprof_iterator", "_dlprof_observer", "_dlprof_pass")

    def __init__(self, iterator: Any, observer: Observer) -> None:
        self._dlprof_iterator, self._dlprof_observer = iterator, observer
        self._dlprof_pass: int | None = observer.passes  # None once it has run out

    def __iter__(self) -> "_WatchedIterator":
        return self

    def __next__(self) -> Any:
        observer = self._dlprof_observer
        if _inside.observer is not None or self._dlprof_pass is None:
            return next(self._dlprof_iterator)  # such as a subclass's inner iterator
        asked = observer.asking()
        self._dlprof_pass = observer.passes
        _inside.observer = observer
        try:
            batch = next(self._dlprof_iterator)
        except StopIteration:
            self._dlprof_pass = None
            observer.end_epoch(is_complete=True)
            raise
        finally:
            _inside.observer = None
        try:
            observer.got(batch, asked)
        except Exception as error:
            complain(error)
        return batch

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._dlprof_iterator)

    def __len__(self) -> int:
        return len(self._dlprof_iterator)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name in self.__slots__:
            raise AttributeError(name)
        return getattr(self._dlprof_iterator, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self._dlprof_iterator, name, value)

    def __del__(self) -> None:
        try:
            if self._dlprof_pass == self._dlprof_observer.passes:
                self._dlprof_observer.end_epoch(is_complete=False)
        except Exception:  # as Python exits, even suppress() may already be gone
            pass
