"""Named steps in the making of a batch, and the stopwatch that times them."""

import functools
import threading
from collections.abc import Callable, Iterator
from time import perf_counter_ns, thread_time_ns
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

OTHER = "other"
# Names built from data, such as f"load {path}", must not grow the tree without end.
MAX_BRANCHES = 48
OVERFLOW = "(more stages)"


class Stage:
    """One node of the stopwatch's tree. Its times leave out those of the stages inside it."""

    __slots__ = ("branches", "calls", "cpu", "marked", "parent", "wall")

    def __init__(self, parent: "Stage | None", marked: bool) -> None:
        self.parent = parent or self
        self.marked = marked
        self.branches: dict[str, Stage] = {}
        self.wall = self.cpu = self.calls = 0

    def walk(self, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], "Stage"]]:
        for name, branch in self.branches.items():
            yield (*path, name), branch
            yield from branch.walk((*path, name))


class Stopwatch:
    """Charges every nanosecond of one thread to exactly one stage."""

    __slots__ = ("_cpu", "_wall", "active", "pixels", "root")

    def __init__(self) -> None:
        self.root = self.active = Stage(None, marked=False)
        self.pixels = 0  # decoded by the watched readers
        self._wall, self._cpu = perf_counter_ns(), thread_time_ns()

    def enter(self, name: str, marked: bool = False) -> None:
        branches = self.active.branches
        branch = branches.get(name)
        if branch is None:
            name = name if len(branches) < MAX_BRANCHES else OVERFLOW
            branch = branches.setdefault(name, Stage(self.active, marked))
        branch.calls += 1
        self.switch(branch)

    def leave(self) -> None:
        self.switch(self.active.parent)

    def switch(self, to: Stage) -> None:
        wall, cpu = perf_counter_ns(), thread_time_ns()
        active = self.active
        active.wall += wall - self._wall
        active.cpu += cpu - self._cpu
        self._wall, self._cpu, self.active = wall, cpu, to

    def stop(self) -> list[tuple[tuple[str, ...], int, int, int]]:
        """Path, wall time, CPU time and calls of each stage."""
        self.switch(self.root)
        stages = [*self.root.walk(), ((OTHER,), self.root)]
        return [(path, each.wall, each.cpu, each.calls) for path, each in stages]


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
            stopwatch.enter(str(self._name), marked=True)

    def __exit__(self, *_: object) -> None:
        if stopwatch := current.stopwatch:
            stopwatch.leave()

    def __call__(self, function: Function) -> Function:
        @functools.wraps(function)
        def staged(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return cast(Function, staged)
