"""What a tapped worker process runs."""

import inspect
import multiprocessing.connection
import multiprocessing.queues
import os
from contextlib import ExitStack
from time import perf_counter_ns
from types import SimpleNamespace
from typing import Any

from torch.utils.data import get_worker_info

from dlprof.probes import tracebacks
from dlprof.probes.collector import postpone_full_collection
from dlprof.probes.maker import Maker, Settings
from dlprof.probes.stages import current
from dlprof.probes.torch_internals.fetcher import Fetcher
from dlprof.probes.torch_internals.originals import misfit, original, torch_data
from dlprof.probes.torch_internals.tickets import Ticket
from dlprof.procfs import anonymous_bytes
from dlprof.wire.journal import Journal
from dlprof.wire.stacks import offer_stacks


def work(settings: Settings, *args: Any, **kwargs: Any) -> None:
    """A worker process: torch's own loop, with a maker around its fetcher."""
    inherited = anonymous_bytes(os.getpid())
    misfit()  # a spawned worker has yet to note the originals
    current.stopwatch = None
    work_loop = original["_utils.worker._worker_loop"]
    call = inspect.signature(work_loop).bind(*args, **kwargs)
    worker, queue, users_init = (call.arguments[k] for k in ("worker_id", "data_queue", "init_fn"))
    journal = Journal(settings.scratch)
    makers: list[Maker] = []
    fetchers: list[Fetcher] = []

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
        postpone_full_collection()
        journal.send("ready", worker=worker)

    def maker_for(dataset: Any) -> Maker:
        makers[:] = makers or [Maker(settings, worker, dataset, ExitStack())]
        return makers[0]

    def create_fetcher(*args: Any) -> Any:
        if args[1] is not getattr(get_worker_info(), "dataset", None):  # a nested loader
            return original["_DatasetKind.create_fetcher"](*args)
        fetchers[:] = [Fetcher(maker_for, *args)]
        return fetchers[0]

    def put(result: Any) -> None:
        task, batch = result
        if fetchers and (receipt := fetchers[0].receipt):
            task, fetchers[0].receipt = Ticket(task), None
            task.receipt = receipt
        queue.put((task, batch))

    torch_data._DatasetKind.create_fetcher = create_fetcher
    _watch_sending(settings, worker)
    call.arguments["init_fn"] = init
    call.arguments["data_queue"] = SimpleNamespace(
        put=put, close=queue.close, cancel_join_thread=queue.cancel_join_thread
    )
    work_loop(*call.args, **call.kwargs)
    journal.send("leaving", worker=worker)


def _watch_sending(settings: Settings, worker: int) -> None:
    """Time the pickling in the queue's feeder thread, and report the errors that it swallows."""
    queues: Any = multiprocessing.queues
    pickler, journal = queues._ForkingPickler, Journal(settings.scratch)

    def dumps(message: Any, *args: Any) -> Any:
        if not (type(message) is tuple and message and type(message[0]) is Ticket):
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
