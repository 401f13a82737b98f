"""Finds which of a loader's threads are busy in a stack sample, where, and in what stage."""

import re
import threading
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any, NamedTuple

from dlprof.instrument.core.ownership import ProbeSettings, is_owned, this_process
from dlprof.instrument.core.source import (
    COMPREHENSIONS,
    USER,
    WAITING_NATIVELY,
    CallPath,
    Place,
    StackLocator,
    name_of,
    native_callee,
    snapshot_stack,
    stack_of,
)
from dlprof.instrument.core.stages import OTHER
from dlprof.instrument.sampling.sampler import StackSample
from dlprof.system.procfs import thread_cpu
from dlprof.wire import events

# A thread whose innermost frame is in one of these waits for another.
WAITING_MODULES = re.compile(
    r"threading|queue|selectors|asyncio\.\w+|concurrent\.futures\._base"
    r"|multiprocessing\.(connection|queues|synchronize|popen_\w+)"
)
POOLS = ("concurrent.futures.thread", "multiprocessing.pool")
# These threads only hand batches over, and make no samples.
HANDOVER_THREADS = re.compile(r"QueueFeederThread|_pin_memory_loop|\(_serve\)")
TRANSFORM = re.compile(r"(?:transforms|augment\w*)\..*?(\w+)\.(?:__call__|forward)$")
# The ids of the code under which a worker's own probe samples a batch.
probed_codes: set[int] = set()
CONTAINERS = ("Compose", "Transform", "MapTransform", "BasicTransform")


class ThreadSample(NamedTuple):
    """What one thread was doing in a stack sample."""

    thread: threading.Thread
    place: Place
    path: CallPath
    stage: str
    is_blocked: bool
    is_in_users_code: bool
    cpu_s: float | None  # that it has used since the previous sample


class LoaderSample(NamedTuple):
    fetcher: ThreadSample | None  # while it is inside the boundary
    helpers: list[ThreadSample]  # those at work


class SampledTimes:
    """Sampled seconds, by place, by path, by stage and by thread."""

    def __init__(self) -> None:
        self.places: dict[Place, float] = defaultdict(float)
        self.paths: dict[CallPath, float] = defaultdict(float)
        self.threads: dict[threading.Thread, float] = defaultdict(float)
        self._walls: dict[str, float] = defaultdict(float)
        self._cpus: dict[str, float] = {}

    def add(self, seen: ThreadSample, seconds: float, share: float = 1.0) -> None:
        self.places[seen.place] += seconds * share
        self.paths[seen.path] += seconds * share
        self.threads[seen.thread] += seconds * share
        self._walls[seen.stage] += seconds * share
        if seen.cpu_s is not None:
            self._cpus[seen.stage] = self._cpus.get(seen.stage, 0.0) + seen.cpu_s * share

    @property
    def stages(self) -> list[events.SampledStage]:
        return [(name, wall, self._cpus.get(name)) for name, wall in self._walls.items()]


class ThreadReader:
    """Picks a loader's fetching thread and its busy helper threads out of a stack sample."""

    def __init__(
        self,
        settings: ProbeSettings,
        boundaries: Collection[CodeType],
        dataset: Any = None,
        names: Sequence[str] = (),
    ) -> None:
        """Ignore the frames from any of the `boundaries` outwards. Count a thread whose name
        contains one of `names` as the loader's, whoever started it."""
        self._settings, self._names = settings, names
        self._boundaries = set(map(id, boundaries))  # a code object is slow to hash
        self._skips_probed = self._boundaries.isdisjoint(probed_codes)
        self._places = StackLocator(dataset)
        self._cpu: dict[int | None, int | None] = {}  # by native id, at the previous sample

    def look(
        self, sample: StackSample, fetcher_id: int | None, is_prefetched: bool
    ) -> LoaderSample:
        """Return what the fetching thread and the busy helper threads are doing.

        Unless `is_prefetched`, helpers count only while the fetcher waits for them. A sample is
        kept even if a thread moves on meanwhile, or else Python's time would go to the next sleep.
        """
        frames = sample.frames
        stack = snapshot_stack(frames.get(fetcher_id))
        threads, before = threading.enumerate(), self._cpu
        self._cpu = {each.native_id: thread_cpu(each.native_id) for each in threads}
        fetcher, others = None, []
        for thread in threads:
            if thread.ident == fetcher_id:
                inside = self._inside(stack)
                if len(inside) < len(stack):
                    fetcher = self._see(thread, inside, before, is_fetcher=True)
            elif not HANDOVER_THREADS.search(thread.name):
                others.append(thread)
        is_waited_for = fetcher is not None and fetcher.is_blocked
        if not (is_prefetched or is_waited_for):
            return LoaderSample(fetcher, [])
        own = [thread for thread in others if self._is_own(thread)]
        helpers = self._at_work(own, frames, before)
        if is_waited_for and not helpers:  # a pool may be older than the loader
            pooled = [t for t in others if t not in own and _is_pooled(frames.get(t.ident))]
            helpers = self._at_work(pooled, frames, before)
        return LoaderSample(fetcher, helpers)

    def _is_own(self, thread: threading.Thread) -> bool:
        if thread is threading.main_thread():
            return this_process.is_worker
        return is_owned(thread, self._settings) or any(name in thread.name for name in self._names)

    def _inside(self, stack: list[FrameType]) -> list[FrameType]:
        """Return the frames inside the boundary, or none if a worker probe samples them itself."""
        inside = list(takewhile(lambda frame: id(frame.f_code) not in self._boundaries, stack))
        is_taken = self._skips_probed and any(id(f.f_code) in probed_codes for f in inside)
        return [] if is_taken else inside

    def _at_work(
        self, threads: list[threading.Thread], frames: Any, before: Any
    ) -> list[ThreadSample]:
        found = []
        for thread in threads:
            if (leaf := frames.get(thread.ident)) and not _is_idle_pool(leaf):
                stack = self._inside(stack_of(leaf))
                if (seen := self._see(thread, stack, before)) and self._is_working(seen, stack):
                    found.append(seen)
        return found

    def _is_working(self, seen: ThreadSample, stack: list[FrameType]) -> bool:
        """Return whether a thread is busy. A library's call of user code counts even if blocked."""
        if not seen.is_in_users_code:
            return not (seen.is_blocked or _called_natively(stack[0]).endswith("sleep"))
        target = next((f for f in reversed(stack) if _module(f) != "threading"), stack[0])
        return not seen.is_blocked or self._places.origin(target) != USER

    def _see(
        self,
        thread: threading.Thread,
        stack: list[FrameType],
        before: Any,
        is_fetcher: bool = False,
    ) -> ThreadSample | None:
        if not (own := self._places.without_ours(stack)):
            return None
        now, then = self._cpu[thread.native_id], before.get(thread.native_id)
        return ThreadSample(
            thread,
            self._places.place(_without_plumbing(own)),
            self._places.path(_without_plumbing(own)),
            self._stage(own[:-1] if is_fetcher else own),  # its outermost frame is the loader
            _is_blocked(own[0]),
            any(self._places.origin(frame) == USER for frame in own),
            None if now is None else (now - (then or now)) / 1e9,
        )

    def _stage(self, frames: list[FrameType]) -> str:
        """Name the stage after a library's transform, or else the innermost user callback."""
        transform = function = None
        for frame in frames:
            if self._places.origin(frame) == USER:
                function = function if frame.f_code.co_name in COMPREHENSIONS else frame.f_code
            elif function:
                break
            elif (match := TRANSFORM.search(name_of(frame) or "")) and match[1] not in CONTAINERS:
                transform = match[1]
        return transform or (_plain_name(function) if function else OTHER)


def _plain_name(code: CodeType) -> str:
    name: str = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    if name.endswith(">"):
        return f"lambda, line {code.co_firstlineno}" if name.endswith("<lambda>") else OTHER
    return name.removesuffix(".__call__").removesuffix(".forward")


def _without_plumbing(frames: list[FrameType]) -> list[FrameType]:
    """Drop the frames of `threading` and of pools, which only show how the thread was started."""
    return [frame for frame in frames if _module(frame) not in ("threading", *POOLS)] or frames


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_idle_pool(leaf: FrameType) -> bool:
    return _module(leaf) in POOLS and leaf.f_code.co_name != "run"


def _is_pooled(leaf: FrameType | None) -> bool:
    return any(_module(frame) in POOLS for frame in stack_of(leaf)[-5:])


def _is_blocked(leaf: FrameType) -> bool:
    return bool(
        WAITING_MODULES.fullmatch(_module(leaf)) or WAITING_NATIVELY.search(_called_natively(leaf))
    )


def _called_natively(leaf: FrameType) -> str:
    return native_callee(leaf.f_code, leaf.f_lasti) or ""
