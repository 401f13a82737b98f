"""The hooks in torch's DataLoader. Whatever needs to see a loader at work subscribes to one.

A subscriber is called as `subscriber(proceed, *arguments)`. It calls `proceed(*arguments)` to run
the layers inside its own, and then torch.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from enum import IntEnum, auto
from typing import Any

from dlprof.instrument.core.guard import hides_frames
from dlprof.instrument.core.hooks import Call, for_good


class Layer(IntEnum):
    """The order in which subscribers are called, from the script's side to the dataset's."""

    SUBCLASSES = auto()
    MONITOR = auto()
    BORROWING = auto()
    SWITCHING = auto()
    FIXES = auto()
    WATCHING = auto()  # inside the fixes, so that it sees a loader as it really runs
    PROBES = auto()
    RECORDING = auto()


class Hook:
    """A hook on one of torch's functions, which is replaced only while there are subscribers."""

    def __init__(self, path: str, *parameters: str, below: Any = None) -> None:
        """Name the function at `path` in `below` or torch.utils.data. It must take `parameters`."""
        self.path, self._parameters, self._below = path, parameters, below
        self._subscribers: dict[Layer, Call] = {}
        self._overrides: dict[type, Hook] = {}
        self._original: Any = None
        self._installed: Call | None = None

    def subscribe(self, layer: Layer, subscriber: Call, undo: ExitStack = for_good) -> None:
        """Add `subscriber` until `undo` is closed, unless the layer already has one."""
        if layer not in self._subscribers:
            undo.callback(self._unsubscribe, layer)
            self._subscribers[layer] = subscriber
            self._link()

    def in_class(self, kind: type) -> "Hook":
        """Return the hook for the method of this name that `kind` itself defines."""
        owner, name = self._place()
        if kind is owner:
            return self
        return self._overrides.setdefault(kind, Hook(name, below=kind))

    def is_defined_by(self, kind: type) -> bool:
        return self.path.rpartition(".")[2] in vars(kind)

    def exists(self) -> bool:
        try:
            taken = inspect.signature(getattr(*self._place())).parameters
        except (AttributeError, TypeError, ValueError):
            return False
        return set(self._parameters) <= set(taken)

    def _place(self) -> tuple[Any, str]:
        *steps, name = self.path.split(".")
        return functools.reduce(
            getattr, steps, self._below or sys.modules["torch"].utils.data
        ), name

    def _link(self) -> None:
        if not self._installed:
            self._call = self._original = getattr(*self._place())
            self._installed = functools.wraps(self._original)(hides_frames(self._dispatch))
            setattr(*self._place(), self._installed)
        call = self._original
        for layer in sorted(self._subscribers, reverse=True):
            call = functools.partial(self._subscribers[layer], call)
        self._call = call

    def _dispatch(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def _unsubscribe(self, layer: Layer) -> None:
        del self._subscribers[layer]
        self._link()
        # Another library may have put its own hook around ours, and then ours has to stay.
        if not self._subscribers and getattr(*self._place()) is self._installed:
            setattr(*self._place(), self._original)
            self._installed = None


ITER = Hook("DataLoader.__iter__", "self")
NEXT = Hook("dataloader._BaseDataLoaderIter.__next__", "self")
CREATE_ITERATOR = Hook("DataLoader._get_iterator", "self")
RESET_ITERATOR = Hook("dataloader._BaseDataLoaderIter._reset", "self", "loader")
NEXT_INDICES = Hook("dataloader._BaseDataLoaderIter._next_index", "self")
NEXT_WITHOUT_WORKERS = Hook("dataloader._SingleProcessDataLoaderIter._next_data", "self")
NEXT_FROM_WORKERS = Hook("dataloader._MultiProcessingDataLoaderIter._next_data", "self")
RECEIVE = Hook("dataloader._MultiProcessingDataLoaderIter._get_data", "self")
STOP_WORKERS = Hook("dataloader._MultiProcessingDataLoaderIter._shutdown_workers", "self")
CREATE_FETCHER = Hook("_DatasetKind.create_fetcher", "dataset", "auto_collation", "collate_fn")
FETCH_BY_INDEX = Hook("_utils.fetch._MapDatasetFetcher.fetch", "possibly_batched_index")
FETCH_FROM_STREAM = Hook("_utils.fetch._IterableDatasetFetcher.fetch", "possibly_batched_index")
START_STREAM = Hook("_utils.fetch._IterableDatasetFetcher.__init__", "dataset")
PIN_LOOP = Hook("_utils.pin_memory._pin_memory_loop", "in_queue", "out_queue")
# Workers are given this function itself, so it is wrapped as each process starts.
WORKER_LOOP = Hook("_utils.worker._worker_loop", "data_queue", "init_fn", "worker_id")
HOOKS = [each for each in globals().values() if type(each) is Hook]


_iterating = threading.local()


def pass_subclasses_through_iter(undo: ExitStack = for_good) -> None:
    """Make `ITER` see a subclass that asks torch for an iterator directly, as ultralytics' does."""
    ITER.subscribe(Layer.SUBCLASSES, _note_iter, undo)
    CREATE_ITERATOR.subscribe(Layer.SUBCLASSES, _through_iter, undo)


def _note_iter(proceed: Call, loader: Any) -> Any:
    before, _iterating.is_inside = getattr(_iterating, "is_inside", False), True
    try:
        return proceed(loader)
    finally:
        _iterating.is_inside = before


def _through_iter(proceed: Call, loader: Any) -> Any:
    base, _ = ITER._place()
    is_its_own = type(loader).__iter__ is not base.__iter__ and not loader.persistent_workers
    is_direct = is_its_own and type(loader)._get_iterator is base._get_iterator
    if is_direct and not getattr(_iterating, "is_inside", False):
        return base.__iter__(loader)
    return proceed(loader)


def incompatibility() -> str | None:
    """Return why this version of torch cannot be probed, or None if it can."""
    for hook in HOOKS:
        if not hook.exists():
            version = sys.modules["torch"].__version__
            return f"torch {version} has no torch.utils.data.{hook.path} that dlprof knows"
    return None


def is_worker_loop(target: Callable[..., Any]) -> bool:
    """Return whether `target` is torch's worker loop, or a library's copy of it."""
    if target is getattr(*WORKER_LOOP._place()):
        return True
    if not inspect.isfunction(target) or target.__name__ != WORKER_LOOP._place()[1]:
        return False
    return set(WORKER_LOOP._parameters) <= set(inspect.signature(target).parameters)
