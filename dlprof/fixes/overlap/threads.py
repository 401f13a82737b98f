"""Makes a batch's samples in threads, with the random draws that they would get one by one.

A thread runs freely until it first draws from a global generator, or writes a file. There it waits
until all the samples before its own are done.
"""

import contextvars
import random
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from dlprof.fixes.base import Read, copy_indices
from dlprof.fixes.notices import give_up
from dlprof.fixes.state import files
from dlprof.fixes.state.attributes import TENSORS_DRAWS, TORCHS_DRAWS
from dlprof.fixes.state.checksums import parts_of
from dlprof.fixes.state.snapshot import Snapshot
from dlprof.instrument.core.hooks import for_good, hook
from dlprof.instrument.objects.generators import RandomStates

# An earlier sample may need a lock that a waiting one holds, so that one gives up in the end. It
# has drawn nothing yet, and is made anew in its turn.
PATIENCE_S = 30.0
WRITES = "it writes files or runs programs, and threads may choose the same name"


@dataclass
class _Turn:
    has_come: threading.Event = field(default_factory=threading.Event)
    is_cancelled: bool = False


class _ThisThread(threading.local):
    turn: _Turn | None = None


_this_thread = _ThisThread()


def read_overlapped(threads: int, earlier: Snapshot | None, read: Read, dataset: Any) -> Read:
    """Return a `Read` that uses threads for as long as that is seen to be safe."""
    pool = ThreadPoolExecutor(threads, "dlprof overlap")
    snapshot = Snapshot({"dataset": dataset}, earlier)
    is_safe: bool | None = None

    def judge(sources: files.Sources) -> bool:
        nonlocal is_safe
        is_first, change = is_safe is None, snapshot.change()
        if (
            reason := why_not_threads(dataset, change, sources)
            if is_first
            else _side_effect(change, sources)
        ):
            give_up("overlap", reason)
        elif is_first:
            _prepare(threads)
        return (is_safe := not reason)

    def overlapped(indices: Any) -> Any:
        if is_safe is None:
            files.install_hooks()
            return _in_threads(pool, read, indices, judge)
        if not is_safe:
            return read(indices)
        with files.noting() as sources:
            samples = _in_threads(pool, read, indices)
        judge(sources)
        return samples

    return overlapped


def why_not_threads(dataset: Any, change: str | None, sources: files.Sources) -> str | None:
    """Return why threads must not share a dataset whose reading has made that `change`, or None."""
    for name, part in parts_of(dataset, is_brief=True).items():
        if part.unreadable:
            return f"{name} holds {part.unreadable}, which threads cannot share"
        if part.unshareable:
            return part.unshareable
    return _side_effect(change, sources)


def _side_effect(change: str | None, sources: files.Sources) -> str | None:
    if sources.writes:
        return WRITES
    return change and f"{change} changes as samples are read, so threads cannot share it"


def has_ungated_draws(read: Callable[[], Any]) -> bool:
    """Return whether `read` draws past the hooks, as after `from random import random`.

    The hooks on this process's generators stay installed.
    """
    _prepare(1)
    generators, turn = RandomStates([]), _Turn(is_cancelled=True)
    mark = generators.mark()
    turn.has_come.set()
    _this_thread.turn = turn
    try:
        read()
    except _Cancelled:
        pass
    finally:
        _this_thread.turn = None
    return generators.has_moved(mark)


def _in_threads(
    pool: ThreadPoolExecutor,
    read: Read,
    indices: Any,
    may_go_on: Callable[[files.Sources], bool] | None = None,
) -> list[Any]:
    """Read in `pool`. Given `may_go_on`, make the first sample alone: it may import and connect."""
    wanted, has_grad = copy_indices(indices), torch.is_grad_enabled()
    turns = [_Turn() for _ in wanted]

    def make(nth: int) -> Any:
        _this_thread.turn = turns[nth]
        with torch.set_grad_enabled(has_grad):
            try:
                samples = read([wanted[nth]])
            except _Cancelled:
                return None
        return None if turns[nth].is_cancelled else samples  # the dataset may have caught that

    def started(first: int) -> dict[int, Any]:
        rest = range(first, len(wanted))
        return {nth: pool.submit(contextvars.copy_context().run, make, nth) for nth in rest}

    samples: list[Any] = []
    jobs = {} if may_go_on else started(0)
    try:
        for nth, index in enumerate(indices):
            turns[nth].has_come.set()
            if may_go_on and not nth:
                with files.noting() as sources:
                    samples += read([index])
                jobs = started(1) if may_go_on(sources) else {}
            else:
                samples += (jobs.pop(nth).result() if nth in jobs else None) or read([index])
    finally:
        for nth, job in jobs.items():  # after an error, they would never have been made
            job.cancel()
            turns[nth].is_cancelled = True
            turns[nth].has_come.set()
        wait([job for job in jobs.values() if not job.cancelled()])
    return samples


class _Cancelled(BaseException):
    pass


def _gated(draw: Callable[..., Any]) -> Callable[..., Any]:
    def in_turn(*args: Any, **kwargs: Any) -> Any:
        if turn := _this_thread.turn:
            _this_thread.turn = None  # or a bare `except` that tries again would never end
            if not turn.has_come.wait(PATIENCE_S) or turn.is_cancelled:
                turn.is_cancelled = True
                raise _Cancelled
        return draw(*args, **kwargs)

    return in_turn


def _prepare(threads: int) -> None:
    """Make draws and file writes wait their turn. It patches libraries, so call it in a worker."""
    files.before_a_write[:] = [_gated(bool)]
    pythons, numpys = random._inst, np.random.mtrand._rand
    for module, generator in ((random, pythons), (np.random, numpys)):
        for name, value in list(vars(module).items()):
            if getattr(value, "__self__", None) is generator:
                hook(module, name, _gated, for_good)
    for name in ("random", "getrandbits"):  # which its other methods are made of
        hook(pythons, name, _gated, for_good)
    for owner, names in ((torch, TORCHS_DRAWS), (torch.Tensor, TENSORS_DRAWS)):
        for name in names:
            hook(owner, name, _gated, for_good)
    if urllib3 := sys.modules.get("urllib3"):
        _pool_size[0] = max(_pool_size[0], threads)
        hook(urllib3.HTTPConnectionPool, "_put_conn", _keeping_connections, for_good)


_pool_size = [0]


def _keeping_connections(put: Callable[..., Any]) -> Callable[..., Any]:
    """Enlarge urllib3's pool, as boto3 and requests keep ten connections and reopen the rest."""

    def put_back(self: Any, connection: Any) -> Any:
        if self.pool is not None and not self.block:
            self.pool.maxsize = max(self.pool.maxsize, 2 * _pool_size[0])
        return put(self, connection)

    return put_back
