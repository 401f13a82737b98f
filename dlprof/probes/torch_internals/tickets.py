"""How a receipt travels from a worker, through the pinning thread, to the consumer."""

import functools
from time import perf_counter_ns
from types import SimpleNamespace
from typing import Any, NamedTuple

from dlprof.probes.maker import Receipt
from dlprof.probes.torch_internals.originals import original
from dlprof.wire.rows import NONE


class _Envelope(NamedTuple):
    """Holds a batch and its receipt together while the batch waits for its turn."""

    batch: Any
    receipt: Receipt


@functools.cache
def tapped_class(base: Any) -> type:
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
            if type(task) is not Ticket:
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


class Ticket(int):
    """A task's number that also carries its receipt. It is unpickled just before the batch."""

    receipt: Receipt
    issued: int

    def __reduce__(self) -> Any:
        r = self.receipt
        return _ticket, (int(self), r.samples, r.worker, r.making, r.made)

    def stamp_received(self) -> None:
        if self.receipt.receive == NONE:
            self.receipt.receive = perf_counter_ns() - self.issued


def _ticket(task: int, *fields: Any) -> Ticket:
    ticket = Ticket(task)
    ticket.receipt, ticket.issued = Receipt(*fields), perf_counter_ns()
    return ticket


def pin_loop(in_queue: Any, out_queue: Any, *args: Any) -> None:
    """The pinning thread, with its two queues watched."""

    def get(**options: Any) -> Any:
        task, batch = in_queue.get(**options)
        if type(task) is Ticket:
            task.stamp_received()
        return task, batch

    def put(result: Any, **options: Any) -> None:
        if type(task := result[0]) is Ticket:
            task.receipt.pin = perf_counter_ns() - task.issued - task.receipt.receive
        out_queue.put(result, **options)

    torchs_loop = original["_utils.pin_memory._pin_memory_loop"]
    torchs_loop(SimpleNamespace(get=get), SimpleNamespace(put=put), *args)
