"""What a tapped worker process runs."""

import inspect
import multiprocessing.queues
import os
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter_ns
from types import SimpleNamespace
from typing import Any

from torch.utils.data import get_worker_info

from dlprof.probes import guard, tracebacks
from dlprof.probes.collector import postpone_full_collection
from dlprof.probes.guard import hide_hooks, safely
from dlprof.probes.hooks import Call
from dlprof.probes.lines import Starting
from dlprof.probes.maker import Maker, Receipt
from dlprof.probes.ownership import this_process
from dlprof.probes.proxies import DatasetProxy
from dlprof.probes.settings import Settings
from dlprof.probes.stages import current
from dlprof.probes.torch_internals import hooks
from dlprof.probes.torch_internals.fetcher import FetchProbe, hook_fetchers, this_thread
from dlprof.probes.torch_internals.hooks import Layer
from dlprof.probes.torch_internals.tickets import Ticket, ticket_for
from dlprof.system.procfs import anonymous_bytes
from dlprof.wire.journal import Journal
from dlprof.wire.stacks import offer_stacks


def work(settings: Settings, loop: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """A worker process: its own loop, with a maker around its fetcher."""
    this_process.is_worker = True
    worker = safely(_Worker, settings, loop, args, kwargs)
    if worker is None:
        return loop(*args, **kwargs)
    loop(*worker.call.args, **worker.call.kwargs)
    safely(worker.journal.send, {"event": "leaving", "worker": worker.number})


class _Worker:
    def __init__(self, settings: Settings, loop: Any, args: Any, kwargs: Any) -> None:
        self._settings, self._inherited = settings, anonymous_bytes(os.getpid())
        self.call = inspect.signature(loop).bind(*args, **kwargs)
        arguments = self.call.arguments
        self.number = arguments["worker_id"]
        self.journal = Journal(settings.scratch)
        self._queue, self._users_init = arguments["data_queue"], arguments["init_fn"]
        self._maker: Maker | None = None
        self._starting: Starting | None = None
        self._receipts: deque[Receipt] = deque(maxlen=1)  # of the batch that is to be sent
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
        offer_stacks(self._settings.scratch)  # only now, after torch has set its own handlers
        self.journal.send({"event": "hello", "worker": self.number, "inherited": self._inherited})

    def _watch_start(self) -> None:
        if self.number == 0 and self._settings.probes:
            boundaries = [each.__code__ for each in (Maker.make, self._init, self._create_fetcher)]
            self._starting = Starting(self._settings, "start", boundaries)

    def _report_fault(self, error: BaseException) -> None:
        raised = tracebacks.describe(error)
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
            self._maker = self._maker or Maker(self._settings, self.number, ExitStack())
            self._maker.starting, self._starting = self._starting, None
            FetchProbe(self._maker, fetcher, self._receipts)

    def _put(self, message: Any) -> None:
        self._queue.put(safely(self._with_ticket, message) or message)

    def _with_ticket(self, message: Any) -> Any:
        if not self._receipts:
            return message
        receipt, (task, batch) = self._receipts.pop(), message
        return ticket_for(task, receipt), batch


def _watch_sending(settings: Settings, worker: int) -> None:
    """Time the pickling in the queue's feeder thread, and report the errors that it swallows."""
    queues: Any = multiprocessing.queues
    pickler, journal = queues._ForkingPickler, Journal(settings.scratch)

    def report_unsendable(error: Exception) -> None:
        journal.send({"event": "unsendable", "worker": worker, **tracebacks.describe(error)})

    def dumps(message: Any, *args: Any) -> Any:
        if not (type(message) is tuple and message and type(message[0]) is Ticket):
            return pickler.dumps(message, *args)
        began = perf_counter_ns()
        try:
            pickled = pickler.dumps(message, *args)
        except Exception as error:
            safely(report_unsendable, error)
            safely(hide_hooks, error)
            raise
        if message[0].receipt.is_timed:
            took = perf_counter_ns() - began
            safely(journal.send, {"event": "sent", "loader": settings.loader, "took": took})
        return pickled

    queues._ForkingPickler = SimpleNamespace(dumps=dumps, loads=pickler.loads)
