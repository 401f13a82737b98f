"""Attaches the probes to a DataLoader when it creates its iterator."""

import functools
import io
import multiprocessing.connection
import multiprocessing.reduction
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data import DataLoader

from dlprof.instrument.core.guard import safely
from dlprof.instrument.core.hooks import Call, around, defining_class, hook
from dlprof.instrument.core.importable import is_importable
from dlprof.instrument.core.ownership import ProbeSettings
from dlprof.instrument.dataloader import hooks, internals
from dlprof.instrument.dataloader.batch_info import (
    follow_deliveries,
    hook_pinning_in_process,
    hook_pinning_thread,
)
from dlprof.instrument.dataloader.hooks import Layer
from dlprof.instrument.dataloader.main_process import SamplerClock, clocks, creating, hook_samplers
from dlprof.instrument.dataloader.worker import (
    FetchProbe,
    hook_fetchers,
    run_probed_worker,
    this_thread,
)
from dlprof.instrument.objects.pickles import pickle_record
from dlprof.instrument.worker.epochs import WorkerEpoch
from dlprof.instrument.worker.probe import BatchInfo, WorkerProbe
from dlprof.records import schema
from dlprof.system.code_owners import is_installed

Route = Callable[[], "LoaderProbe | None"]

_routes: list[Route] = []  # the last one counts


def install_probes(current_probe: Route, undo: ExitStack) -> None:
    """Give each DataLoader that starts iterating to `current_probe()`, until `undo` is closed."""
    _routes.append(current_probe)
    undo.callback(_routes.remove, current_probe)
    hook_fetchers(undo)
    hook_pinning_thread(undo)
    hook_samplers(undo)
    hook(BaseProcess, "start", _start_process, undo)
    hook(multiprocessing.reduction, "dump", _dump, undo)
    hooks.CREATE_ITERATOR.subscribe(Layer.PROBES, _create_iterator, undo)
    hooks.ITER.subscribe(Layer.PROBES, _iter, undo)


def probe_subclass(kind: type, undo: ExitStack) -> None:
    """Probe a library's loader that makes its own iterators. A user's class is left alone."""
    for base in kind.__mro__:
        if hooks.CREATE_ITERATOR.is_defined_by(base) and is_installed(base):
            hooks.CREATE_ITERATOR.in_class(base).subscribe(Layer.PROBES, _create_iterator, undo)


def _create_iterator(proceed: Call, loader: Any) -> Any:
    loader_probe = None if this_thread.is_inside else safely(_probe_for, loader)
    before = this_thread.is_inside, creating.settings, creating.loader, creating.clock
    if loader is not creating.loader:  # else a subclass has called this
        creating.settings, creating.loader = loader_probe.settings if loader_probe else None, loader
        creating.clock = loader_probe.clock if loader_probe else None
    this_thread.is_inside = True
    try:
        # Without workers, torch starts the sampler here and nowhere else.
        if loader_probe and loader_probe.clock and vars(loader).get("num_workers") == 0:
            iterator = loader_probe.clock.run_start(functools.partial(proceed, loader), loader)
        else:
            iterator = proceed(loader)
    finally:
        this_thread.is_inside, creating.settings, creating.loader, creating.clock = before
    if loader_probe:
        safely(loader_probe.follow, loader, iterator)
    return iterator


def _iter(proceed: Call, loader: Any) -> Any:
    """Probe a user's subclass that creates its iterators without torch's `_get_iterator`."""
    return (
        _create_iterator(proceed, loader)
        if safely(_creates_own_iterator, loader)
        else proceed(loader)
    )


def _creates_own_iterator(loader: Any) -> bool:
    creator = defining_class(type(loader), "_get_iterator") or DataLoader
    return not is_installed(creator) and getattr(loader, "_iterator", None) is None


def _probe_for(loader: Any) -> "LoaderProbe | None":
    loader_probe = _routes[-1]() if _routes else None
    return (
        loader_probe
        if loader_probe
        and loader_probe.pid == os.getpid()
        and not internals.has_thread_workers(loader)
        else None
    )


@around
def _start_process(proceed: Call, process: Any) -> None:
    if creating.settings:
        safely(_probe_worker, process, creating.settings)
    proceed(process)


def _probe_worker(process: Any, settings: ProbeSettings) -> None:
    """Wrap the process's target, if it is a loop like torch's and dlprof is importable there."""
    is_forked = (process._start_method or multiprocessing.get_start_method()) == "fork"
    if hooks.is_worker_loop(process._target) and (is_forked or is_importable()):
        process._target = functools.partial(run_probed_worker, settings, process._target)


@around
def _dump(proceed: Call, obj: Any, file: Any, *args: Any, **kwargs: Any) -> None:
    began = time.perf_counter()
    proceed(obj, file, *args, **kwargs)
    if creating.settings and type(file) is io.BytesIO:
        creating.pickled = file.tell(), time.perf_counter() - began


class LoaderProbe:
    """Probes the DataLoaders that one measured loader iterates, and collects their batch info."""

    def __init__(
        self, settings: ProbeSettings, on_iterator: Callable[[Any, schema.Pickled | None], None]
    ) -> None:
        self.settings = settings
        self.batch_infos: deque[BatchInfo] = deque(maxlen=64)  # of the batches just delivered
        self._undo = ExitStack()
        self._on_iterator = on_iterator
        self._workers: list[Any] = []
        self._worker_probe: WorkerProbe | None = None  # for loaders with no workers
        self.pid = os.getpid()
        self.clock = SamplerClock(settings) if settings.probes else None

    def expect(self, loader: Any) -> None:
        """Hook the loader's class if it creates its own iterators. Call this before `iter()`."""
        if _routes:
            probe_subclass(type(loader), self._undo)

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Probe every DataLoader that starts iterating inside the block."""
        with self._undo:
            install_probes(lambda: self, self._undo)
            yield

    def exits(self, error: BaseException) -> dict[int, int]:
        """Return the exit code of each worker that has failed, by process id."""
        if self._workers and isinstance(error, ConnectionError | EOFError | FileNotFoundError):
            # A dying worker's connection breaks a moment before its exit code is known.
            with suppress(RuntimeError):  # torch's own notice of the same death
                multiprocessing.connection.wait([each.sentinel for each in self._workers], 1.0)
                time.sleep(0.05)
        return {worker.pid: worker.exitcode for worker in self._workers if worker.exitcode}

    def thread_fetcher(
        self, worker: int, dataset: Any, collate: Any
    ) -> Callable[[Any], tuple[Any, BatchInfo | None]]:
        """Return a probed function from indices to a batch, for a loader's own worker thread."""
        worker_probe = self._new_worker_probe(worker)

        def fetch(indices: Any) -> Any:
            if getattr(dataset, "__getitems__", None):
                worker_probe.all_at_once(indices)
                samples = dataset.__getitems__(indices)
            else:
                samples = [dataset[index] for index in worker_probe.each_quickly(indices)]
            return worker_probe.collate(collate, samples, len(indices))

        return functools.partial(worker_probe.make, WorkerEpoch(dataset, collate), fetch)

    def follow(self, loader: Any, iterator: Any) -> None:
        pickled, creating.pickled = creating.pickled, None
        workers = vars(iterator).get("_workers", ())
        self._workers = [each for each in workers if isinstance(each, BaseProcess)]
        if self._workers:
            if not follow_deliveries(iterator, self.batch_infos, self._undo):
                return
        elif "_dataset_fetcher" not in vars(iterator):
            return
        else:
            self._worker_probe = self._worker_probe or self._new_worker_probe(0)
            FetchProbe(self._worker_probe, iterator._dataset_fetcher, self.batch_infos)
            if self.clock:
                clocks.put(iterator, self.clock)
            if iterator._pin_memory:
                hook_pinning_in_process(self._undo)
        self._on_iterator(loader, pickle_record(loader.dataset, *pickled) if pickled else None)

    def _new_worker_probe(self, worker: int) -> WorkerProbe:
        worker_probe = WorkerProbe(self.settings, worker, self._undo)
        self._undo.callback(worker_probe.close)
        return worker_probe
