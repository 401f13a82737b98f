"""Hooks a loader's iter() and next(), whatever its library.

The script gets the loader's own iterator, unless that is a generator or native. No fault in here
may reach the script: see `instrument/core/guard.py`. Nothing imports torch before a loader is
iterated.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Generator
from importlib import import_module
from types import GeneratorType
from typing import TYPE_CHECKING, Any

from dlprof.instrument.core import ownership
from dlprof.instrument.core.guard import hide_hooks, hides_frames, report_failure, safely
from dlprof.instrument.core.hooks import Call, around, defining_class
from dlprof.instrument.core.ownership import is_inside_loader
from dlprof.instrument.core.side_table import SideTable
from dlprof.instrument.dataloader import internals
from dlprof.instrument.loaders.base import Adapter
from dlprof.instrument.objects.walk import is_a
from dlprof.instrument.script.methods import hook_method, plain_method
from dlprof.system.code_owners import Owner, is_installed, owner_of

Fetch = Callable[[Callable[[Any], Any], Any], Any]


def relay_iterator(batches: Any, fetch: Fetch) -> Any:
    """Return a stand-in for the iterator `batches` that gets each from `fetch(next, batches)`."""
    if type(batches) is not GeneratorType:
        return _Relay(batches, fetch)
    generator: Any = _delegating(_GeneratorRelay(batches, fetch))
    generator.__name__, generator.__qualname__ = batches.__name__, batches.__qualname__
    return generator


class _Relay:
    """An iterator's proxy. Unlike a generator, it goes on after an error, and can be pickled."""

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


if TYPE_CHECKING:
    from dlprof.instrument.script.process import WatchedEpoch, WatchedProcess

Iterate = Callable[[Any], Any]


class _RunningFetch(threading.local):
    epoch: "WatchedEpoch | None" = None  # of the loader whose iter() or next() is running
    iterator: Any = None  # the latest of torch's that such an iter() made


class _Seen:
    a_loader = False
    calls = 0  # of a function that is timed as a loader


inside, seen = _RunningFetch(), _Seen()
epochs: "SideTable[WatchedEpoch]" = SideTable()  # by iterator


def watch_iter(adapter: Adapter | None, proceed: Call, loader: Any, /, *a: Any, **k: Any) -> Any:
    """Begin an epoch in a method that returns an iterator. A DataLoader needs no adapter."""
    outer, owner, epoch = inside.epoch, ownership.this_thread.owner, None
    is_wanted = not outer and safely(_is_a_loader, adapter)
    is_late = adapter is not None and adapter.is_its_iterator
    if is_wanted and not is_late and (epoch := safely(_begin, loader, adapter)):
        inside.epoch, ownership.this_thread.owner = epoch, epoch.owner
    try:
        iterator = proceed(loader, *a, **k)
    finally:
        inside.epoch, ownership.this_thread.owner = outer, owner
    if outer:
        safely(_note_inner, iterator)
    elif is_wanted and is_late:
        epoch = safely(_begin, iterator, adapter)
    followed = safely(_hook_iterator, iterator, epoch, adapter is not None) if epoch else None
    return iterator if followed is None else followed


def watch_batch(adapter: Adapter, proceed: Call, loader: Any, /, *a: Any, **k: Any) -> Any:
    """Time a method that returns a batch, of an object that may never be iterated."""
    if inside.epoch is None and (epoch := safely(_epoch_of, loader, adapter)):
        return timed_next(lambda own: proceed(own, *a, **k), loader, epoch)
    return proceed(loader, *a, **k)


def watch_next(proceed: Call, iterator: Any) -> Any:
    if inside.epoch is None and (epoch := epochs.get(id(iterator))):
        return timed_next(proceed, iterator, epoch)
    return proceed(iterator)


_watching_next = around(watch_next)


def timed_next(advance: Iterate, iterator: Any, epoch: "WatchedEpoch") -> Any:
    if ownership.this_process.is_unwatched:
        return advance(iterator)
    asked, owner = None, ownership.this_thread.owner
    try:
        asked = epoch.asking()
    except Exception as error:
        report_failure(error)
    inside.epoch, ownership.this_thread.owner = epoch, epoch.owner
    try:
        batch = epoch.helpers.fetch(advance, iterator) if epoch.helpers else advance(iterator)
    except StopIteration:
        safely(epoch.ran_out)
        raise
    finally:
        inside.epoch, ownership.this_thread.owner = None, owner
    try:
        if asked is None and epoch.is_over:
            asked = epoch.rewound()
        if asked is not None and not ownership.this_process.is_unwatched:
            epoch.got(batch, asked)
    except Exception as error:
        report_failure(error)
    return batch


def _is_a_loader(adapter: Adapter | None) -> bool:
    """Return whether this iteration is the script's. A loader's own work is not, nor is a library's
    use of its datasets, as in Hugging Face's map()."""
    if ownership.this_process.is_unwatched or is_inside_loader():
        return False
    if adapter is None:
        return True
    frame = sys._getframe()
    while frame.f_back and owner_of(frame.f_code.co_filename) is Owner.DLPROF:
        frame = frame.f_back
    caller = frame.f_globals.get("__name__", "").partition(".")[0]
    return not any(type(name) is str and name.startswith(f"{caller}.") for name in adapter.classes)


def watched_process() -> "WatchedProcess":
    """Return this process's link to the supervisor, importing torch if the script has not."""
    import_module("torch")  # first, since that attaches `loaders.py`, which needs the next whole
    from dlprof.instrument.script.process import WatchedProcess

    return WatchedProcess.current()


def _begin(loader: Any, adapter: Adapter | None) -> "WatchedEpoch | None":
    if adapter and not adapter.matches(loader):
        return None
    seen.a_loader, inside.iterator = True, None
    process = watched_process()
    earlier = epochs.get(id(internals.persistent_iterator(loader)))
    return process.begin_epoch(loader, earlier=earlier)


def _epoch_of(fetcher: Any, adapter: Adapter) -> "WatchedEpoch | None":
    epoch = epochs.get(id(fetcher))
    if epoch and not epoch.is_over:
        return epoch
    is_main = threading.current_thread() is threading.main_thread()
    if not (is_main and _is_a_loader(adapter) and (epoch := _begin(fetcher, adapter))):
        return None
    epoch.begun()
    epochs.put(fetcher, epoch)
    return epoch


def _note_inner(iterator: Any) -> None:
    if internals.is_torch_iterator(iterator):
        inside.iterator = weakref.ref(iterator)


def _hook_iterator(iterator: Any, epoch: "WatchedEpoch", is_adapted: bool) -> Any:
    """Arrange for the iterator's next() to be timed. Return the iterator that the script gets."""
    epoch.begun()
    followed, kind = iterator, defining_class(type(iterator), "__next__")
    if kind is None:
        return iterator  # Python will refuse it
    if kind is GeneratorType or (is_adapted and not plain_method(kind, "__next__")):
        followed = iterator = relay_iterator(iterator, functools.partial(_fetch, epoch))
    elif is_adapted or (is_installed(kind) and inside.iterator is None):
        is_hooked = internals.is_torch_iterator(iterator) or is_a(iterator, "BaseNode")
        if not is_hooked:
            hook_method(kind, "__next__", _watching_next)
    elif not internals.is_torch_iterator(iterator):  # only torch's iterator inside it can be timed
        followed = inside.iterator and inside.iterator()
        if followed is None:
            return iterator
    is_known = id(followed) in epochs  # persistent workers reuse an iterator: finalize it once
    epochs.put(followed, epoch)
    if not is_known:
        weakref.finalize(followed, safely, epoch.dropped)
    return iterator


def _fetch(epoch: "WatchedEpoch", advance: Iterate, iterator: Any) -> Any:
    return advance(iterator) if inside.epoch else timed_next(advance, iterator, epoch)
