"""Everything that relies on the private parts of torch's DataLoader.

A `Tap` steps in where a DataLoader creates its iterator. In the workers it wraps the fetcher in
a `Maker`, and sends each batch's `Receipt` along on the task's number, so that the batch itself
is never wrapped or copied.
"""

import functools
import inspect
import multiprocessing.connection
import multiprocessing.queues
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from time import perf_counter_ns
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, get_worker_info

from dlprof.probes import tracebacks
from dlprof.probes.maker import Maker, Receipt, Settings
from dlprof.probes.pickles import weighing_pickles
from dlprof.probes.stages import current
from dlprof.probes.structure import count_indices, count_samples
from dlprof.procfs import anonymous_bytes
from dlprof.wire.journal import Journal
from dlprof.wire.rows import NONE
from dlprof.wire.stacks import offer_stacks

# Each private name below torch.utils.data that is used here, with the parameters it must have.
RELIED_ON = {
    "DataLoader._get_iterator": ("self",),
    "_DatasetKind.create_fetcher": ("dataset", "auto_collation", "collate_fn"),
    "_utils.fetch._MapDatasetFetcher.fetch": ("possibly_batched_index",),
    "_utils.fetch._IterableDatasetFetcher.fetch": ("possibly_batched_index",),
    "_utils.worker._worker_loop": ("data_queue", "init_fn", "worker_id"),
    "_utils.pin_memory._pin_memory_loop": ("in_queue", "out_queue"),
    "dataloader._SingleProcessDataLoaderIter._next_data": ("self",),
    "dataloader._MultiProcessingDataLoaderIter._get_data": ("self",),
    "dataloader._MultiProcessingDataLoaderIter._process_data": ("data",),
}

_data: Any = torch.utils.data
_original: dict[str, Any] = {}
_starting = threading.RLock()


def misfit() -> str | None:
    """Why this torch cannot be tapped, or None when it can."""
    for path, parameters in RELIED_ON.items():
        try:
            function = _original.get(path) or functools.reduce(getattr, path.split("."), _data)
            fits = set(parameters) <= set(inspect.signature(function).parameters)
        except (AttributeError, TypeError, ValueError):
            fits = False
        if not fits:
            return f"torch {torch.__version__} has no torch.utils.data.{path} that dlprof knows"
        _original[path] = function
    return None


@contextmanager
def _patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def own_workers(loader: Any) -> Iterator[None]:
    """Set a loader's persistent workers aside, so that probed ones take their place meanwhile."""
    with ExitStack() as undo:
        if isinstance(loader, DataLoader) and "_iterator" in vars(loader):
            undo.enter_context(_patched(loader, "_iterator", None))
        yield


def route(current_tap: Callable[[], "Tap | None"]) -> None:
    """From now on, each DataLoader that starts iterating goes to the tap of that moment."""
    DataLoader._get_iterator = _get_iterator_with(current_tap)  # type: ignore[method-assign]


def _get_iterator_with(current_tap: Callable[[], "Tap | None"]) -> Any:
    def get_iterator(loader: Any) -> Any:
        tap = current_tap()
        if tap is None or tap.is_fetching or os.getpid() != tap.pid:  # a loader inside a dataset
            return _original["DataLoader._get_iterator"](loader)
        with _starting:  # torch's names are patched meanwhile, for every thread
            return tap.iterator(loader)

    return get_iterator


class Tap:
    """Follows the DataLoaders that one measured loader iterates."""

    def __init__(
        self, settings: Settings, on_iterator: Callable[[Any, dict[str, Any]], None]
    ) -> None:
        self.settings = settings
        self.receipts: deque[Receipt] = deque(maxlen=64)  # of the batches just delivered
        self.undo = ExitStack()
        self._on_iterator = on_iterator
        self._workers: list[Any] = []
        self._makers: dict[int, Maker] = {}
        self.pid = os.getpid()
        self.is_fetching = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Tap every DataLoader that starts iterating meanwhile."""

        with self.undo, _patched(DataLoader, "_get_iterator", _get_iterator_with(lambda: self)):
            yield

    def exits(self, error: BaseException) -> dict[int, int]:
        """The exit code of each worker that has ended badly, by process id."""
        if self._workers and isinstance(error, ConnectionError | EOFError | FileNotFoundError):
            # A dying worker's connection breaks a moment before its exit code is known.
            with suppress(RuntimeError):  # torch's own notice of the same death
                multiprocessing.connection.wait([each.sentinel for each in self._workers], 1.0)
                time.sleep(0.05)
        return {worker.pid: worker.exitcode for worker in self._workers if worker.exitcode}

    def thread_fetcher(
        self, worker: int, dataset: Any, collate: Any
    ) -> Callable[[Any], tuple[Any, Receipt]]:
        """For loaders with threads of their own: makes a batch from indices, as a worker would."""
        maker = Maker(self.settings, worker, dataset, self.undo)
        self.undo.callback(maker.close)
        maker.begin_pass(collate)

        def fetch(indices: Any) -> Any:
            if getattr(dataset, "__getitems__", None):
                maker.all_at_once(indices)
                samples = dataset.__getitems__(indices)
            else:
                samples = [dataset[index] for index in maker.each_quickly(indices)]
            return maker.collate(collate, samples, len(indices))

        return functools.partial(maker.make, fetch)

    @staticmethod
    def pin(batch: Any) -> Any:
        return _data._utils.pin_memory.pin_memory(batch)

    def iterator(self, loader: Any) -> Any:
        def create(*args: Any) -> Any:
            if args[1] is not loader.dataset:
                return _original["_DatasetKind.create_fetcher"](*args)
            return _Fetcher(self._main_maker, *args)

        work = functools.partial(_work, self.settings)
        with (
            _patched(self, "is_fetching", True),
            _patched(_data._DatasetKind, "create_fetcher", create),
            _patched(_data._utils.worker, "_worker_loop", work),
            _patched(_data._utils.pin_memory, "_pin_memory_loop", _pin),
            weighing_pickles(loader.dataset) as pickled,
        ):
            iterator = _original["DataLoader._get_iterator"](loader)
        iterator.__class__ = _tapped(iterator.__class__)
        iterator._dlprof_tap = self
        self._workers = list(getattr(iterator, "_workers", ()))
        self._on_iterator(loader, pickled)
        return iterator

    def _main_maker(self, dataset: Any) -> Maker:
        if id(dataset) not in self._makers:
            maker = Maker(self.settings, 0, dataset, self.undo)
            self._makers = {id(dataset): maker}  # a script's earlier datasets must be freed
            self.undo.callback(maker.close)
        return self._makers[id(dataset)]


class _Envelope(NamedTuple):
    """Holds a batch and its receipt together while the batch waits for its turn."""

    batch: Any
    receipt: Receipt


@functools.cache
def _tapped(base: Any) -> type:
    class InProcess(base):  # type: ignore[misc]
        def _next_data(self) -> Any:
            tap = self._dlprof_tap
            tap.is_fetching = True
            try:
                batch = super()._next_data()
            finally:
                tap.is_fetching = False
            receipt = self._dataset_fetcher.receipt
            tap.receipts.append(receipt)
            if self._pin_memory:
                receipt.pin = perf_counter_ns() - receipt.made
            return batch

    class WithWorkers(base):  # type: ignore[misc]
        def _get_data(self) -> Any:
            task, batch = super()._get_data()
            if type(task) is not _Ticket:
                return task, batch
            task.stamp_received()
            return int(task), _Envelope(batch, task.receipt)

        def _process_data(self, data: Any, *args: Any) -> Any:
            if type(data) is _Envelope:
                data, receipt = data
                self._dlprof_tap.receipts.append(receipt)
            return super()._process_data(data, *args)

    tapped = WithWorkers if hasattr(base, "_process_data") else InProcess
    tapped.__name__ = tapped.__qualname__ = base.__name__
    return tapped


class _Ticket(int):
    """A task's number that also carries its receipt. It is unpickled just before the batch."""

    receipt: Receipt
    issued: int

    def __reduce__(self) -> Any:
        r = self.receipt
        return _ticket, (int(self), r.samples, r.worker, r.making, r.made)

    def stamp_received(self) -> None:
        if self.receipt.receive == NONE:
            self.receipt.receive = perf_counter_ns() - self.issued


def _ticket(task: int, *fields: Any) -> _Ticket:
    ticket = _Ticket(task)
    ticket.receipt, ticket.issued = Receipt(*fields), perf_counter_ns()
    return ticket


def _pin(in_queue: Any, out_queue: Any, *args: Any) -> None:
    """The pinning thread, with its two queues watched."""

    def get(**options: Any) -> Any:
        task, batch = in_queue.get(**options)
        if type(task) is _Ticket:
            task.stamp_received()
        return task, batch

    def put(result: Any, **options: Any) -> None:
        if type(task := result[0]) is _Ticket:
            task.receipt.pin = perf_counter_ns() - task.issued - task.receipt.receive
        out_queue.put(result, **options)

    pin_loop = _original["_utils.pin_memory._pin_memory_loop"]
    pin_loop(SimpleNamespace(get=get), SimpleNamespace(put=put), *args)


class _Indices(list[Any]):
    """A batch's indices that tell the maker as each one is taken."""

    maker: Maker

    def __iter__(self) -> Iterator[Any]:
        return self.maker.each_quickly(self.copy())


class _Fetcher:
    """Runs torch's own fetcher under a maker."""

    def __init__(self, maker_for: Callable[[Any], Maker], *args: Any) -> None:
        _, dataset, self._is_batched, self._collate, *_ = args
        self._maker = maker_for(dataset)
        self._maker.begin_pass(self._collate)  # before a stream's __iter__ runs
        self._inner = _original["_DatasetKind.create_fetcher"](*args)
        self._is_stream = isinstance(dataset, IterableDataset)
        self._takes_one_by_one = self._is_stream or _reads_one_by_one(dataset)
        self.receipt: Receipt | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def fetch(self, index: Any) -> Any:
        self.receipt = None
        batch, self.receipt = self._maker.make(self._fetch, index)
        return batch

    def _fetch(self, index: Any) -> Any:
        maker, inner, collate = self._maker, self._inner, self._collate
        if not self._is_batched:
            return self._fetch_unbatched(index)
        if self._is_stream:
            inner.collate_fn = lambda data: maker.collate(collate, data, len(data))
        else:
            index = index if hasattr(index, "__len__") else list(index)
            inner.collate_fn = lambda data: maker.collate(collate, data, len(index))
        if not self._takes_one_by_one:
            maker.all_at_once(index)
            return inner.fetch(index)
        indices = _Indices(index)
        indices.maker = maker
        return inner.fetch(indices)

    def _fetch_unbatched(self, index: Any) -> Any:
        maker, collate, is_stream = self._maker, self._collate, self._is_stream
        samples = count_indices(index)
        reading = maker.each([index] if samples == 1 else [])
        if samples == 1:
            next(reading)
        else:
            maker.all_at_once(index)

        def convert(data: Any) -> Any:
            next(reading, None)
            return maker.collate(collate, data, count_samples(data) if is_stream else samples)

        self._inner.collate_fn = convert
        return self._inner.fetch(index)


def _reads_one_by_one(dataset: Any) -> bool:
    if getattr(type(dataset), "__getitems__", None) is Subset.__getitems__:
        dataset = dataset.dataset  # a Subset just passes the question on
    return not getattr(dataset, "__getitems__", None)


def _work(settings: Settings, *args: Any, **kwargs: Any) -> None:
    """A worker process: torch's own loop, with a maker around its fetcher."""
    inherited = anonymous_bytes(os.getpid())
    misfit()  # a spawned worker has yet to note the originals
    current.stopwatch = None
    work_loop = _original["_utils.worker._worker_loop"]
    call = inspect.signature(work_loop).bind(*args, **kwargs)
    worker, queue, users_init = (call.arguments[k] for k in ("worker_id", "data_queue", "init_fn"))
    journal = Journal(settings.scratch)
    makers: list[Maker] = []
    fetchers: list[_Fetcher] = []

    def init(worker_id: int) -> None:
        offer_stacks(settings.scratch)  # only now, after torch has set its own handlers
        journal.send("hello", role="worker", worker=worker, inherited=inherited)
        if users_init is not None:
            try:
                users_init(worker_id)
            except BaseException as error:
                fault = tracebacks.describe(error)
                journal.send("fault", pid=os.getpid(), worker=worker, activity="starting", **fault)
                raise
        journal.send("ready", worker=worker)

    def maker_for(dataset: Any) -> Maker:
        makers[:] = makers or [Maker(settings, worker, dataset, ExitStack())]
        return makers[0]

    def create_fetcher(*args: Any) -> Any:
        if args[1] is not getattr(get_worker_info(), "dataset", None):  # a nested loader
            return _original["_DatasetKind.create_fetcher"](*args)
        fetchers[:] = [_Fetcher(maker_for, *args)]
        return fetchers[0]

    def put(result: Any) -> None:
        task, batch = result
        if fetchers and (receipt := fetchers[0].receipt):
            task, fetchers[0].receipt = _Ticket(task), None
            task.receipt = receipt
        queue.put((task, batch))

    _data._DatasetKind.create_fetcher = create_fetcher
    _watch_sending(settings, worker)
    call.arguments["init_fn"] = init
    call.arguments["data_queue"] = SimpleNamespace(
        put=put, close=queue.close, cancel_join_thread=queue.cancel_join_thread
    )
    work_loop(*call.args, **call.kwargs)


def _watch_sending(settings: Settings, worker: int) -> None:
    """Time the pickling in the queue's feeder thread, and report the errors that it swallows."""
    queues: Any = multiprocessing.queues
    pickler, journal = queues._ForkingPickler, Journal(settings.scratch)

    def dumps(message: Any, *args: Any) -> Any:
        if not (type(message) is tuple and message and type(message[0]) is _Ticket):
            return pickler.dumps(message, *args)
        began = perf_counter_ns()
        try:
            pickled = pickler.dumps(message, *args)
        except Exception as error:
            journal.send("unsendable", worker=worker, **tracebacks.describe(error))
            raise
        if message[0].receipt.is_timed:
            journal.send("sent", loader=settings.loader, took=perf_counter_ns() - began)
        return pickled

    queues._ForkingPickler = SimpleNamespace(dumps=dumps, loads=pickler.loads)
