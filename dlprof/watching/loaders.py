"""Watches every DataLoader that a script iterates, through hooks in torch's own classes.

The script gets torch's own iterator. No fault in here may reach it: see `probes/guard.py`.
"""

import functools
import multiprocessing
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from time import perf_counter_ns
from types import GeneratorType
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from dlprof.probes import torch_internals
from dlprof.probes.guard import failed, hide_hooks, safely
from dlprof.probes.side_table import SideTable
from dlprof.watching import naming
from dlprof.watching.process import Epoch, Process

Iterate = Callable[[Any], Any]


class _Inside(threading.local):
    epoch: Epoch | None = None  # of the loader whose iter() or next() is running
    iterator: Any = None  # the latest of torch's that such an iter() made


_inside = _Inside()
_names = naming.Names()
_epochs: SideTable[Epoch] = SideTable()  # by iterator


def attach() -> None:
    for_good = ExitStack()
    naming.note_constructions()
    on_every_iter(_iter_hook, wanted=naming.is_installed)
    torch_internals.hook("dataloader._BaseDataLoaderIter.__next__", _next_hook, for_good)
    if not torch_internals.incompatibility():
        torch_internals.route(_current_tap, for_good)
        # A script's own __iter__ may go straight to this, and never to DataLoader's.
        torch_internals.hook("DataLoader._get_iterator", _iter_hook, for_good)
        stop = "dataloader._MultiProcessingDataLoaderIter._shutdown_workers"
        torch_internals.hook(stop, _stopping_hook, for_good)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_epochs.clear)


def _current_tap() -> torch_internals.Tap | None:
    return _inside.epoch.observer.meter.tap if _inside.epoch else None


def on_every_iter(wrap: Callable[[Iterate], Iterate], wanted: Callable[[type], bool]) -> None:
    """Put `wrap(__iter__)` in its place, in DataLoader and in the subclasses that are wanted."""

    def replace(kind: Any) -> None:
        if "__iter__" in vars(kind) and (kind is DataLoader or wanted(kind)):
            kind.__iter__ = functools.wraps(kind.__iter__)(wrap(kind.__iter__))

    def on_subclass(kind: Any, **options: Any) -> None:
        super(DataLoader, kind).__init_subclass__(**options)
        safely(replace, kind)

    replace(DataLoader)
    DataLoader.__init_subclass__ = classmethod(on_subclass)  # type: ignore[assignment, method-assign]


def _iter_hook(own_iter: Iterate) -> Iterate:
    def iterate(self: Any) -> Any:
        outer = _inside.epoch
        epoch = None if outer else safely(_begin, self)
        _inside.epoch = outer or epoch
        try:
            iterator = own_iter(self)
        except BaseException as error:
            safely(hide_hooks, error)
            raise
        finally:
            _inside.epoch = outer
        if outer and safely(torch_internals.is_torchs_iterator, iterator):
            _inside.iterator = weakref.ref(iterator)
        followed = safely(_follow, iterator, epoch) if epoch else None
        return iterator if followed is None else followed

    return iterate


def _begin(loader: Any) -> Epoch | None:
    if get_worker_info() is not None and multiprocessing.parent_process() is not None:
        return None  # a loader inside a dataset
    _inside.iterator = None
    earlier = _epochs.get(id(vars(loader).get("_iterator")))  # of persistent workers
    return Process.current().begin_epoch(_names.of(loader), loader, earlier)


def _follow(iterator: Any, epoch: Epoch) -> Any:
    """Returns what the script gets. Of an iterator that is neither torch's nor a generator, only
    the one of torch's inside it can be followed."""
    epoch.begun()
    followed = iterator
    if type(iterator) is GeneratorType:
        followed = relay = _relay(iterator, epoch)
        relay.__name__, relay.__qualname__ = iterator.__name__, iterator.__qualname__  # type: ignore[attr-defined]
        iterator = relay
    else:
        if not torch_internals.is_torchs_iterator(iterator):
            followed = _inside.iterator and _inside.iterator()
        if followed is None:
            return iterator
        is_known = id(followed) in _epochs
        _epochs.put(followed, epoch)
        if is_known:  # persistent workers, whose iterator ends once
            return iterator
    weakref.finalize(followed, safely, epoch.dropped)
    return iterator


def _next_hook(torchs_next: Iterate) -> Iterate:
    def next_batch(self: Any) -> Any:
        try:
            if _inside.epoch is None and (epoch := _epochs.get(id(self))):
                return _timed_next(torchs_next, self, epoch)
            return torchs_next(self)
        except BaseException as error:
            safely(hide_hooks, error)
            raise

    return next_batch


def _stopping_hook(torchs_stop: Iterate) -> Iterate:
    def stop_workers(self: Any) -> None:
        began = perf_counter_ns()
        try:
            torchs_stop(self)
        except BaseException as error:
            safely(hide_hooks, error)
            raise
        if epoch := _epochs.get(id(self)):
            safely(epoch.stopped_workers, began)

    return stop_workers


def _relay(batches: Generator[Any, None, None], epoch: Epoch) -> Iterator[Any]:
    """For a library's loader whose `__iter__` is a generator."""
    try:
        while True:
            yield next(batches) if _inside.epoch else _timed_next(next, batches, epoch)
    except StopIteration:
        return
    except BaseException as error:
        safely(hide_hooks, error)
        raise
    finally:
        batches.close()


def _timed_next(advance: Iterate, iterator: Any, epoch: Epoch) -> Any:
    asked = None
    try:
        asked = epoch.asking()
    except Exception as error:
        failed(error)
    _inside.epoch = epoch
    try:
        batch = advance(iterator)
    except StopIteration:
        safely(epoch.ran_out)
        raise
    finally:
        _inside.epoch = None
    try:
        if asked is not None:
            epoch.got(batch, asked)
    except Exception as error:
        failed(error)
    return batch
