"""Decides when a rank's epochs begin and end: on its own, or in step with the other ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter_ns
from typing import Any

import torch
from torch import distributed

from dlprof.instrument.core.session import Session
from dlprof.instrument.loaders.devices import Consume
from dlprof.wire.shared import STOPPED, WAITING


class EpochOver(Exception):
    """Another rank has no batch for this step."""


@contextmanager
def waiting_for_ranks(session: Session) -> Iterator[None]:
    """Tell the supervisor that a silence or an error inside the block is another rank's doing."""
    session.board[WAITING] = 1
    yield
    session.board[WAITING] = 0


def barrier(session: Session) -> None:
    """Wait until every rank is here."""
    if session.ranks > 1:
        with waiting_for_ranks(session):
            distributed.all_reduce(torch.zeros(1))


class Pace:
    """Paces a rank that depends on no other."""

    def __init__(self, session: Session, loader: int) -> None:
        self._session, self._loader = session, loader
        self.was_cut = False  # by another rank, in this epoch

    @property
    def is_stopped(self) -> bool:
        return bool(self._session.board[STOPPED] > self._loader)

    def paced(self, consume: Consume) -> Consume:
        return consume

    def may_begin_epoch(self) -> bool:
        return not self.is_stopped

    def end_epoch(self) -> None:
        """Note that this rank will take no more batches from the epoch."""


class Lockstep(Pace):
    """Paces ranks that share gradients, which deadlock unless they take equally many steps. Before
    each step they agree that all have a batch, and that none has been told to stop."""

    _has_stopped = False

    @property
    def is_stopped(self) -> bool:
        return self._has_stopped

    def paced(self, consume: Consume) -> Consume:
        def consume_together(batch: Any) -> tuple[int, int]:
            began = perf_counter_ns()
            if not self._all_go_on(True):
                self.was_cut = True
                raise EpochOver
            agreeing = perf_counter_ns() - began
            transfer, step = consume(batch)
            return transfer, step + agreeing

        return consume_together

    def may_begin_epoch(self) -> bool:
        self.was_cut = False
        return self._all_go_on(True)

    def end_epoch(self) -> None:
        if not self.was_cut:
            self._all_go_on(False)

    def _all_go_on(self, can: bool) -> bool:
        objections = torch.tensor([not can, super().is_stopped], dtype=torch.int32)
        with waiting_for_ranks(self._session):
            distributed.all_reduce(objections)
        self._has_stopped |= bool(objections[1])
        return not objections.any()
