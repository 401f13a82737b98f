"""The one thread that samples this process's stacks, on behalf of any number of subscribers."""

import _thread
import atexit
import os
import random
import sys
import threading
from dataclasses import dataclass
from functools import cached_property
from time import perf_counter
from types import FrameType

from dlprof.instrument.core.collector import without_collecting
from dlprof.instrument.core.guard import safely

CLOSING_S = 2.0
_jitter = random.Random()  # its own stream, since the script's must not move


NOT_SAMPLED = (
    "Lines are not sampled, since reading another thread's stack is unsafe without the GIL. To "
    "see them, run with PYTHON_GIL=1."
)


def has_a_gil() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


@dataclass
class StackSample:
    """The stacks at one moment. Do not store one: its frames keep the script's objects alive."""

    seconds: float  # since the subscriber's last sample
    late_s: float  # of those, that the sampler waited for the GIL or for a core

    @cached_property
    def frames(self) -> dict[int | None, FrameType]:
        """The innermost frame of each other thread, by its `ident`."""
        if not has_a_gil():
            return {}
        frames: dict[int | None, FrameType] = without_collecting(sys._current_frames)
        frames.pop(threading.get_ident(), None)  # it would make a cycle that keeps them all
        return frames


class Subscriber:
    """Receives stack samples, in the sampler's thread. An exception ends the subscription."""

    is_subscribed = False

    def interval_s(self) -> float | None:
        """Return the mean time until the next sample, or None to end the subscription."""
        raise NotImplementedError

    def on_sample(self, sample: StackSample) -> None:
        raise NotImplementedError

    def on_end(self) -> None:
        """Clean up after the subscription, however that has ended."""


@dataclass
class _Subscription:
    subscriber: Subscriber
    last: float
    due: float | None = None  # None until the subscriber has given an interval


class StackSampler:
    """Takes samples for each subscriber, in a thread that runs only while there are any."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._subscriptions: list[_Subscription] = []
        self._lock, self._alarm = threading.RLock(), threading.Lock()
        self._running = threading.Lock()
        self._is_closed = False
        self.thread: int | None = None

    def close(self) -> None:
        """End the thread before Python ends. It may be freeing a tensor, and if Python then ended
        it inside torch, the process would abort."""
        with self._lock:
            self._is_closed = True
            if self._alarm.locked():
                self._alarm.release()
        if self._running.acquire(timeout=CLOSING_S):
            self._running.release()

    def subscribe(self, subscriber: Subscriber) -> None:
        with self._lock:
            if subscriber.is_subscribed or self._is_closed:
                return
            # Not as a threading.Thread: a script may count those, or join them all.
            self.thread = self.thread or _thread.start_new_thread(safely, (self._run,))
            self._subscriptions.append(_Subscription(subscriber, perf_counter()))
            subscriber.is_subscribed = True
            if self._alarm.locked():
                self._alarm.release()

    def _run(self) -> None:
        try:
            with self._running:
                while self._serve_subscriber():
                    pass
        except BaseException:
            with self._lock:  # so that none is left with a short switch interval, say
                subscriptions, self._subscriptions, self.thread = self._subscriptions, [], None
            for each in subscriptions:
                safely(each.subscriber.on_end)
            raise

    def _serve_subscriber(self) -> bool:
        """Wait for the subscriber that is due first, and serve it. Return False if none is left."""
        with self._lock:
            if self._is_closed or not self._subscriptions:
                self.thread = None
                return False
            self._alarm.acquire(blocking=False)
            first = min(self._subscriptions, key=lambda each: each.due or 0.0)
        if first.due and self._alarm.acquire(timeout=max(0.0, first.due - perf_counter())):
            return True  # a new subscriber has come
        if not safely(self._take_turn, first):
            safely(first.subscriber.on_end)
            with self._lock:
                self._subscriptions.remove(first)
                first.subscriber.is_subscribed = False
        return True

    def _take_turn(self, subscription: _Subscription) -> bool:
        subscriber, now = subscription.subscriber, perf_counter()
        if subscription.due:
            last, subscription.last = subscription.last, now
            subscriber.on_sample(StackSample(now - last, now - subscription.due))
        interval_s = subscriber.interval_s()
        # At random moments, so that the samples do not fall in step with a loop.
        subscription.due = perf_counter() + (interval_s or 0) * _jitter.uniform(0.5, 1.5)
        return interval_s is not None


stack_sampler = StackSampler()
atexit.register(stack_sampler.close)
os.register_at_fork(after_in_child=stack_sampler.forget)
