"""Defers Ctrl-C, SIGTERM and SIGHUP to a point where the run's records can be finished."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]

_pending = threading.Event()


def is_pending() -> bool:
    return _pending.is_set()


@contextmanager
def handled_by(handler: Callable[..., object]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    # nohup ignores SIGHUP so that the run outlives its terminal.
    wanted = [s for s in SIGNALS if s.name != "SIGHUP" or signal.getsignal(s) != signal.SIG_IGN]
    before = {number: signal.signal(number, handler) for number in wanted if is_main}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextmanager
def as_keyboard_interrupt() -> Iterator[None]:
    """Turn each of `SIGNALS` into a KeyboardInterrupt within the block."""
    with handled_by(signal.default_int_handler):
        yield


@contextmanager
def deferred() -> Iterator[None]:
    """Let `SIGNALS` only set `is_pending` within the block, and raise KeyboardInterrupt after."""
    _pending.clear()
    with handled_by(lambda *_: _pending.set()):
        yield
    if is_pending():
        _pending.clear()
        raise KeyboardInterrupt
