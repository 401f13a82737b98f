"""Receipts for a loader that splits or joins the batches of a DataLoader inside it."""

from collections import defaultdict, deque

from dlprof.probes.maker import Receipt


class Rebatcher:
    """Each batch is put down to the worker that has most of its time still unaccounted for."""

    def __init__(self) -> None:
        self._owed: dict[int, float] = defaultdict(float)
        self._sample_ns = 0.0
        self._receive_ns = 0.0
        self.latest: Receipt | None = None

    def take(self, inner: deque[Receipt]) -> None:
        taken = [inner.popleft() for _ in range(len(inner))]
        for each in taken:
            self._owed[each.worker] += each.made - each.making
        if samples := sum(max(1, each.samples) for each in taken):
            self._sample_ns = sum(each.made - each.making for each in taken) / samples
            self._receive_ns = sum(max(0, each.receive) for each in taken) / samples
            self.latest = taken[-1]

    def receipt(self, samples: int, made: int) -> Receipt:
        worker = max(self._owed, key=self._owed.__getitem__)
        self._owed[worker] -= (took := round(self._sample_ns * samples))
        receipt = Receipt(samples, worker, made - took, made)
        receipt.receive = round(self._receive_ns * samples) or receipt.receive
        return receipt
