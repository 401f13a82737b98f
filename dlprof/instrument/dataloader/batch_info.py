"""Carries each batch's `BatchInfo` from a worker, through the pinning thread, to the consumer."""

from collections import deque
from contextlib import ExitStack
from time import perf_counter_ns
from types import SimpleNamespace
from typing import Any

from dlprof.instrument.core.guard import safely
from dlprof.instrument.core.hooks import Call
from dlprof.instrument.core.side_table import SideTable
from dlprof.instrument.dataloader import hooks
from dlprof.instrument.dataloader.hooks import Layer
from dlprof.instrument.worker.probe import BatchInfo
from dlprof.system.code_owners import is_installed
from dlprof.wire.journal import NONE


class BatchEnvelope(int):
    """A task number that also carries its batch info. It is unpickled just before the batch."""

    batch_info: BatchInfo
    issued: int

    def __reduce__(self) -> Any:
        r = self.batch_info
        return _arrive, (int(self), r.samples, r.worker, r.making, r.made)

    def stamp_received(self) -> None:
        if self.batch_info.receive == NONE:
            self.batch_info.receive = perf_counter_ns() - self.issued

    def stamp_pinned(self) -> None:
        self.batch_info.pin = perf_counter_ns() - self.issued - self.batch_info.receive


def envelope_for(task: int, batch_info: BatchInfo) -> BatchEnvelope:
    envelope = BatchEnvelope(task)
    envelope.batch_info, envelope.issued = batch_info, perf_counter_ns()
    return envelope


def _arrive(task: int, *fields: Any) -> int:
    envelope = safely(lambda: envelope_for(task, BatchInfo(*fields)))
    return task if envelope is None else envelope


class Delivery:
    """Passes on the batch info from one iterator's workers, in the order of its batches."""

    def __init__(self, batch_infos: deque[BatchInfo]) -> None:
        self._batch_infos = batch_infos
        self._waiting: dict[int, BatchInfo] = {}  # by task; their batches came before their turn
        self._latest = NONE

    def received(self, task: int) -> None:
        self._latest = task
        if type(task) is BatchEnvelope:
            task.stamp_received()
            self._waiting[int(task)] = task.batch_info
        elif type(task) is int:
            self._waiting.pop(task, None)  # one that an earlier epoch left

    def delivered(self, iterator: Any) -> None:
        task = iterator._rcvd_idx - 1 if iterator._in_order else self._latest
        if batch_info := self._waiting.pop(task, None):
            self._batch_infos.append(batch_info)


deliveries: SideTable[Delivery] = SideTable()  # by iterator


def hook_pinning_in_process(undo: ExitStack) -> None:
    hooks.NEXT_WITHOUT_WORKERS.subscribe(Layer.PROBES, _next_without_workers, undo)


def hook_pinning_thread(undo: ExitStack) -> None:
    hooks.PIN_LOOP.subscribe(Layer.PROBES, _pin_loop, undo)


def follow_deliveries(iterator: Any, batch_infos: deque[BatchInfo], undo: ExitStack) -> bool:
    """Collect an iterator's batch info. Return False if it does not receive as torch's does.

    A user's subclass is not hooked, so it is followed only as far as it calls the library's class.
    """
    subscribers = {hooks.NEXT_FROM_WORKERS: _next_from_workers, hooks.RECEIVE: _receive}
    kinds = [kind for kind in type(iterator).__mro__ if is_installed(kind)]
    owners = {hook: list(filter(hook.is_defined_by, kinds)) for hook in subscribers}
    if not (all(owners.values()) and {"_rcvd_idx", "_in_order"} <= vars(iterator).keys()):
        return False
    for hook, subscriber in subscribers.items():
        hook.in_class(owners[hook][0]).subscribe(Layer.PROBES, subscriber, undo)
    deliveries.put(iterator, Delivery(batch_infos))
    return True


def _next_without_workers(proceed: Call, iterator: Any) -> Any:
    batch = proceed(iterator)
    if iterator._pin_memory:
        safely(_stamp_pinned, iterator)
    return batch


def _stamp_pinned(iterator: Any) -> None:
    probe = getattr(iterator._dataset_fetcher, "_dlprof_probe", None)
    if probe and probe.batch_infos:
        batch_info = probe.batch_infos[-1]
        batch_info.pin = perf_counter_ns() - batch_info.made


def _next_from_workers(proceed: Call, iterator: Any) -> Any:
    batch = proceed(iterator)
    if delivery := deliveries.get(id(iterator)):
        safely(delivery.delivered, iterator)
    return batch


def _receive(proceed: Call, iterator: Any) -> Any:
    message = proceed(iterator)
    if delivery := deliveries.get(id(iterator)):
        safely(delivery.received, message[0])
    return message


def _pin_loop(proceed: Call, in_queue: Any, out_queue: Any, *args: Any, **kwargs: Any) -> None:
    """Run the pinning thread's loop, and time each batch as it enters and leaves."""

    def get(*args: Any, **kwargs: Any) -> Any:
        message = in_queue.get(*args, **kwargs)
        if type(message[0]) is BatchEnvelope:
            safely(message[0].stamp_received)
        return message

    def put(message: Any, *args: Any, **kwargs: Any) -> None:
        if type(message[0]) is BatchEnvelope:
            safely(message[0].stamp_pinned)
        out_queue.put(message, *args, **kwargs)

    proceed(SimpleNamespace(get=get), SimpleNamespace(put=put), *args, **kwargs)
