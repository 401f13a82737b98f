"""Named steps in the making of a batch, and the stopwatch that times them."""

import functools
import threading
from collections import Counter
from collections.abc import Callable
from time import perf_counter_ns, thread_time_ns
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from dlprof.instrument.core.guard import report_failure

Function = TypeVar("Function", bound=Callable[..., Any])

OTHER = "other"
# Names built from data, such as f"load {path}", must not grow the tree without end.
MAX_BRANCHES = 48
OVERFLOW = "(more stages)"
# The CPU clock costs a system call. It is skipped for spans too brief to hold a sleep.
BRIEF_NS = 10_000
# The kinds of stage: a reader or collate, a transform that was found, and one that the user named.
BUILT_IN, TRANSFORM, MARKED = range(3)

Path = tuple[str, ...]
Moment = tuple[int, int]  # by the wall clock, and by the thread's CPU clock


class StageTiming(NamedTuple):
    """What one stage took in one batch."""

    path: Path
    wall: int
    cpu: int
    calls: float


class OpenStage:
    """One node of the stopwatch's tree. Its times leave out those of the stages inside it."""

    __slots__ = ("branches", "calls", "cpu", "kind", "name", "ours", "parent", "wall")

    def __init__(self, parent: "OpenStage | None", name: str, kind: int) -> None:
        self.parent, self.name, self.kind = parent, name, kind
        self.branches: dict[str, OpenStage] = {}
        self.wall = self.cpu = self.calls = 0
        self.ours = 0  # the part of its time that our profile function took

    def walk(
        self, found: list[tuple[Path, "OpenStage"]], path: Path
    ) -> list[tuple[Path, "OpenStage"]]:
        """Append the stages inside this one to `found`, parents first, and return that list."""
        for name, branch in self.branches.items():
            found.append((inner := (*path, name), branch))
            if branch.branches:
                branch.walk(found, inner)
        return found


class MarkListener(Protocol):
    """Is notified when a stage that the user named is entered or left."""

    def entered(self, marked: OpenStage) -> None: ...

    def left(self, marked: OpenStage) -> None: ...


class Stopwatch:
    """Charges every nanosecond of one thread to exactly one stage."""

    __slots__ = (
        "_cpu",
        "_wall",
        "active",
        "frames",
        "is_in_a_decoder",
        "listener",
        "pixels",
        "root",
    )

    def __init__(self) -> None:
        self.root = self.active = OpenStage(None, OTHER, BUILT_IN)
        self.pixels = 0  # decoded by the watched readers
        self.frames: Counter[str] = Counter()  # of videos, by the names that `effort` has
        self.is_in_a_decoder = False
        self.listener: MarkListener | None = None
        self._wall, self._cpu = perf_counter_ns(), thread_time_ns()

    def enter(self, name: str, kind: int = BUILT_IN) -> OpenStage:
        branches = self.active.branches
        branch = branches.get(name)
        if branch is None:
            name = name if len(branches) < MAX_BRANCHES else OVERFLOW
            branch = branches.setdefault(name, OpenStage(self.active, name, kind))
        branch.calls += 1
        self.switch(branch)
        return branch

    def leave(self, stage: OpenStage, at: Moment | None = None) -> None:
        """Close `stage`, and any stage inside it that an exception has left open."""
        inner: OpenStage | None = self.active
        while inner is not stage:
            if inner is None:
                return
            inner = inner.parent
        self.switch(stage.parent or stage, at)

    def leave_transforms(self) -> OpenStage:
        """Close any transforms that an exception left open. Return the stage around them."""
        stage = self.active
        while stage.kind == TRANSFORM and stage.parent:
            stage = stage.parent
        if stage is not self.active:
            self.switch(stage)
        return stage

    def switch(self, to: OpenStage, at: Moment | None = None) -> None:
        if at:
            wall, cpu = at
        elif (wall := perf_counter_ns()) > self._wall + BRIEF_NS:
            cpu = thread_time_ns()
        else:
            cpu = self._cpu + wall - self._wall
        active = self.active
        active.wall += wall - self._wall
        active.cpu += cpu - self._cpu
        self._wall, self._cpu, self.active = wall, cpu, to

    def stop(self) -> list[StageTiming]:
        self.switch(self.root)
        stages = self.root.walk([], ())
        stages.append(((OTHER,), self.root))
        return [
            StageTiming(
                path, max(0, each.wall - each.ours), max(0, each.cpu - each.ours), each.calls
            )
            for path, each in stages
        ]

    def transforms(self) -> set[Path]:
        return {path for path, each in self.root.walk([], ()) if each.kind == TRANSFORM}


class _Current(threading.local):
    stopwatch: Stopwatch | None = None  # set only while a batch is being timed
    file: str | None = None  # the first file that a watched reader opened for this sample


current = _Current()


class stage:
    """Name a step of a dataset: `with dlprof.stage("decode"):`, or as a decorator.

    Outside a profile it does nothing, so it can stay in the code.
    """

    __slots__ = ("_name",)

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        if stopwatch := current.stopwatch:
            try:
                marked = stopwatch.enter(str(self._name), MARKED)
                if stopwatch.listener:
                    stopwatch.listener.entered(marked)
            except Exception as error:
                report_failure(error)

    def __exit__(self, *_: object) -> None:
        if stopwatch := current.stopwatch:
            try:
                marked = stopwatch.active
                if marked.kind == TRANSFORM:
                    marked = stopwatch.leave_transforms()
                stopwatch.switch(marked.parent or marked)
                if stopwatch.listener:
                    stopwatch.listener.left(marked)
            except Exception as error:
                report_failure(error)

    def __call__(self, function: Function) -> Function:
        @functools.wraps(function)
        def staged(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return cast(Function, staged)
