"""Runs torch's own worker loop and fetcher under a worker probe."""

import functools
import inspect
import multiprocessing.queues
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from time import perf_counter_ns
from types import SimpleNamespace
from typing import Any

from torch.utils.data import get_worker_info

from dlprof.instrument.core import guard, session
from dlprof.instrument.core.collector import postpone_full_collection
from dlprof.instrument.core.guard import hide_hooks, quietly, safely
from dlprof.instrument.core.hooks import Call
from dlprof.instrument.core.ownership import ProbeSettings, this_process
from dlprof.instrument.core.proxies import DatasetProxy
from dlprof.instrument.core.stages import current
from dlprof.instrument.dataloader import hooks
from dlprof.instrument.dataloader.batch_info import BatchEnvelope, envelope_for
from dlprof.instrument.dataloader.hooks import Layer
from dlprof.instrument.objects.batches import count_indices, count_samples
from dlprof.instrument.objects.datasets import reads_batches
from dlprof.instrument.sampling.lines import StartupSampler
from dlprof.instrument.worker.epochs import WorkerEpoch
from dlprof.instrument.worker.probe import BatchInfo, WorkerProbe
from dlprof.system.procfs import anonymous_bytes
from dlprof.wire.journal import NONE, Journal
from dlprof.wire.side_files import enable_stack_dumps

Fetch = Callable[[Any, Any], Any]


class _ThisThread(threading.local):
    is_inside = False  # a probed loader, so that any other loader is nested in its dataset


this_thread = _ThisThread()


class _Indices(list[Any]):
    """A batch's indices, which notify the worker probe as each one is taken."""

    worker_probe: WorkerProbe

    def __iter__(self) -> Iterator[Any]:
        return self.worker_probe.each_quickly(self.copy())


class FetchProbe:
    """Runs a fetcher under a worker probe. The fetcher owns it, so the two are freed together."""

    def __init__(
        self, worker_probe: WorkerProbe, fetcher: Any, batch_infos: deque[BatchInfo]
    ) -> None:
        self._worker_probe, self._epoch = (
            worker_probe,
            WorkerEpoch(fetcher.dataset, fetcher.collate_fn),
        )
        self._takes_one_by_one = self._epoch.is_stream or not reads_batches(fetcher.dataset)
        self.batch_infos = batch_infos
        fetcher._dlprof_probe = self

    def fetch(self, torchs_fetch: Fetch, fetcher: Any, index: Any) -> Any:
        worker_probe = self._worker_probe
        if not worker_probe.turn.acquire(False):
            return torchs_fetch(fetcher, index)
        collate = fetcher.collate_fn
        try:
            way = self._fetch_batched if fetcher.auto_collation else self._fetch_unbatched
            fetch = functools.partial(way, torchs_fetch, fetcher, collate)
            batch, batch_info = worker_probe.make(self._epoch, fetch, index)
            if batch_info:
                self.batch_infos.append(batch_info)
            return batch
        finally:
            fetcher.collate_fn = collate
            worker_probe.turn.release()

    def _fetch_batched(self, torchs_fetch: Fetch, fetcher: Any, collate: Any, index: Any) -> Any:
        worker_probe, thread = self._worker_probe, threading.get_ident()

        def collate_with_probe(data: Any) -> Any:
            if threading.get_ident() != thread:
                return collate(data)
            counted = data if self._takes_one_by_one else index
            samples = len(counted) if type(counted) is list else quietly(len, counted)
            return worker_probe.collate(collate, data, NONE if samples is None else samples)

        fetcher.collate_fn = collate_with_probe
        if not self._takes_one_by_one:
            safely(worker_probe.all_at_once, index)
            return torchs_fetch(fetcher, index)
        if type(index) not in (list, tuple, range) and not hasattr(index, "ndim"):
            return torchs_fetch(fetcher, index)  # a generator, say, must be read when torch would
        indices = _Indices(index)
        indices.worker_probe = worker_probe
        return torchs_fetch(fetcher, indices)

    def _fetch_unbatched(self, torchs_fetch: Fetch, fetcher: Any, collate: Any, index: Any) -> Any:
        worker_probe, thread = self._worker_probe, threading.get_ident()
        samples = safely(count_indices, index) or 1
        reading = worker_probe.each([index] if samples == 1 else [])
        if samples == 1:
            next(reading)
        else:
            safely(worker_probe.all_at_once, index)

        def convert_with_probe(data: Any) -> Any:
            if threading.get_ident() != thread:
                return collate(data)
            next(reading, None)
            counted = safely(count_samples, data) if self._epoch.is_stream else samples
            return worker_probe.collate(collate, data, counted or 1)

        fetcher.collate_fn = convert_with_probe
        return torchs_fetch(fetcher, index)


def hook_fetchers(undo: ExitStack) -> None:
    for hook in (hooks.FETCH_BY_INDEX, hooks.FETCH_FROM_STREAM):
        hook.subscribe(Layer.PROBES, _fetch, undo)


def _fetch(proceed: Fetch, fetcher: Any, possibly_batched_index: Any) -> Any:
    probe, was_inside = fetcher.__dict__.get("_dlprof_probe"), this_thread.is_inside
    if probe is None:
        return proceed(fetcher, possibly_batched_index)
    this_thread.is_inside = True
    try:
        return probe.fetch(proceed, fetcher, possibly_batched_index)
    finally:
        this_thread.is_inside = was_inside


def run_probed_worker(
    settings: ProbeSettings, loop: Callable[..., None], /, *args: Any, **kwargs: Any
) -> None:
    """Run a worker process's `loop`, with a worker probe around its fetcher."""
    this_process.is_worker = True
    worker = safely(_Worker, settings, loop, args, kwargs)
    if worker is None:
        return loop(*args, **kwargs)
    loop(*worker.call.args, **worker.call.kwargs)
    safely(worker.journal.send, {"event": "leaving", "worker": worker.number})


class _Worker:
    def __init__(self, settings: ProbeSettings, loop: Any, args: Any, kwargs: Any) -> None:
        self._settings, self._inherited = settings, anonymous_bytes(os.getpid())
        self.call = inspect.signature(loop).bind(*args, **kwargs)
        arguments = self.call.arguments
        self.number = arguments["worker_id"]
        self.journal = Journal(settings.scratch)
        self._queue, self._users_init = arguments["data_queue"], arguments["init_fn"]
        self._worker_probe: WorkerProbe | None = None
        self._starting: StartupSampler | None = None
        self._batch_infos: deque[BatchInfo] = deque(maxlen=1)  # of the batch that is to be sent
        arguments["init_fn"] = self._init
        arguments["data_queue"] = SimpleNamespace(
            put=self._put,
            close=self._queue.close,
            cancel_join_thread=self._queue.cancel_join_thread,
        )
        current.stopwatch, this_thread.is_inside = None, True
        guard.report_to(settings.scratch)
        hook_fetchers(ExitStack())
        hooks.CREATE_FETCHER.subscribe(Layer.PROBES, self._create_fetcher)
        _watch_sending(settings, self.number)

    def _init(self, worker_id: int) -> None:
        safely(self._say_hello)
        safely(self._watch_start)
        try:
            if self._users_init is not None:
                self._users_init(worker_id)
        except BaseException as error:
            safely(self._report_fault, error)
            safely(hide_hooks, error)
            raise
        safely(postpone_full_collection)
        safely(self.journal.send, {"event": "ready", "worker": self.number})

    def _say_hello(self) -> None:
        enable_stack_dumps(self._settings.scratch)  # only now, after torch has set its own handlers
        self.journal.send({"event": "hello", "worker": self.number, "inherited": self._inherited})

    def _watch_start(self) -> None:
        if self.number == 0 and self._settings.probes:
            boundaries = [
                each.__code__ for each in (WorkerProbe.make, self._init, self._create_fetcher)
            ]
            self._starting = StartupSampler(self._settings, "start", boundaries)

    def _report_fault(self, error: BaseException) -> None:
        raised = session.describe_error(error)
        self.journal.send(
            {"event": "fault", "worker": self.number, "activity": "starting", **raised}
        )

    def _create_fetcher(self, proceed: Call, *args: Any, **kwargs: Any) -> Any:
        fetcher = proceed(*args, **kwargs)
        safely(self._follow, fetcher)
        return fetcher

    def _follow(self, fetcher: Any) -> None:
        dataset = fetcher.dataset
        dataset = dataset.dataset if type(dataset) is DatasetProxy else dataset
        if dataset is getattr(get_worker_info(), "dataset", None):  # else it is nested
            self._worker_probe = self._worker_probe or WorkerProbe(
                self._settings, self.number, ExitStack()
            )
            self._worker_probe.starting, self._starting = self._starting, None
            FetchProbe(self._worker_probe, fetcher, self._batch_infos)

    def _put(self, message: Any) -> None:
        self._queue.put(safely(self._with_envelope, message) or message)

    def _with_envelope(self, message: Any) -> Any:
        if not self._batch_infos:
            return message
        batch_info, (task, batch) = self._batch_infos.pop(), message
        return envelope_for(task, batch_info), batch


def _watch_sending(settings: ProbeSettings, worker: int) -> None:
    """Time the pickling in the queue's feeder thread, and report the errors that it swallows."""
    queues: Any = multiprocessing.queues
    pickler, journal = queues._ForkingPickler, Journal(settings.scratch)

    def report_unsendable(error: Exception) -> None:
        journal.send({"event": "unsendable", "worker": worker, **session.describe_error(error)})

    def dumps(message: Any, *args: Any) -> Any:
        if not (type(message) is tuple and message and type(message[0]) is BatchEnvelope):
            return pickler.dumps(message, *args)
        began = perf_counter_ns()
        try:
            pickled = pickler.dumps(message, *args)
        except Exception as error:
            safely(report_unsendable, error)
            safely(hide_hooks, error)
            raise
        if message[0].batch_info.is_timed:
            took = perf_counter_ns() - began
            safely(journal.send, {"event": "sent", "loader": settings.loader, "took": took})
        return pickled

    queues._ForkingPickler = SimpleNamespace(dumps=dumps, loads=pickler.loads)
