"""Derives a job's training processes, data wait and hot lines from its sampled stacks."""

import linecache
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from typing_extensions import TypedDict

from dlprof.records import group, ratio, schema
from dlprof.system.code_owners import TORCHS_FETCHER, is_library
from dlprof.workloads.attach.spy import Frame, Thread

LOADERS = re.compile(
    r"/(torch/utils/data/dataloader|torchdata/(nodes|stateful_dataloader)/\w+|spdl/\w+/\w+"
    r"|grain/_src/.*|webdataset/pipeline|datasets/iterable_dataset)\.py$"
)
FETCHING = re.compile(r"__(next|iter)__$|get_item$")
HOT_LINES_KEPT = 20
SIDE_THREAD = "its batches are fetched in a side thread, whose wait is not the training's"
NO_LOADER = "no loader that dlprof knows was at work meanwhile"


class JobFigures(TypedDict):
    looks: int
    trainers: int
    workers: int
    wait_share: float | None
    wait_share_ci95: schema.Interval | None
    why_unknown: str | None
    worker_busy_share: float | None


class StackTally:
    """Sorts a job's processes into trainers, workers and helpers, and counts their stacks."""

    def __init__(self, threads: list[Thread], folder: Path, parents: dict[int, int]) -> None:
        """`folder` is the job's working directory, and `parents` maps each pid to its parent."""
        self._folder, self._threads = folder, threads
        processes = group(threads, lambda each: each.pid)
        self._workers = {
            pid: [stack for each in own for stack in each.stacks if _is_worker_stack(stack)]
            for pid, own in processes.items()
            if any(_is_worker_stack(stack) for each in own for stack in each.stacks)
        }
        others = [own for pid, own in processes.items() if pid not in self._workers]
        fetching = [own for own in others if any(map(_fetches, own))]
        self._has_side_thread = any(not _fetches(_main_thread(own)) for own in fetching)
        # A trainer that is never seen to wait is recognised as the parent of workers.
        served = {parents.get(pid) for pid in self._workers}
        fed = [own for own in others if own[0].pid in served and _runs_a_script(_main_thread(own))]
        self._trainers = [_main_thread(own) for own in others if own in fetching or own in fed]

    def role_of(self, pid: int) -> schema.Role:
        if pid in self._workers:
            return "worker"
        return "main" if any(each.pid == pid for each in self._trainers) else "helper"

    def figures(self) -> JobFigures:
        stacks = [stack for each in self._trainers for stack in each.stacks]
        working = [stack for own in self._workers.values() for stack in own]
        unknown = SIDE_THREAD if self._has_side_thread else None if stacks else NO_LOADER
        share = None if unknown else sum(map(_is_fetching, stacks)) / len(stacks)
        return {
            "looks": len(stacks),
            "trainers": len(self._trainers),
            "workers": len(self._workers),
            "wait_share": share,
            "wait_share_ci95": None if share is None else _wilson_interval(share, len(stacks)),
            "why_unknown": unknown,
            "worker_busy_share": ratio(
                sum(bool(_fetcher_frames(each)) for each in working), len(working)
            ),
        }

    def hot_lines(self, rate: int) -> Iterator[schema.HotLine]:
        making = filter(
            None, (_fetcher_frames(stack) for each in self._threads for stack in each.stacks)
        )
        places = list(map(_blamed_line, making))
        lines = Counter(frame for frame, _ in places)
        for frame, count in lines.most_common(HOT_LINES_KEPT):
            callees = Counter(callee for own, callee in places if own == frame)
            file = str(self._folder / frame.file)
            yield {
                "kind": "hot_line",
                "file": file,
                "line": frame.line,
                "function": frame.function,
                "source": linecache.getline(file, frame.line).strip()[:200],
                "calls": callees.most_common(1)[0][0],
                "share": count / len(places),
                "sampled_s": len(places) / rate,
            }


def _is_worker_stack(stack: list[Frame]) -> bool:
    return any(each.function == "_worker_loop" for each in stack)


def _is_fetching(stack: list[Frame]) -> bool:
    return any(FETCHING.match(each.function) and LOADERS.search(each.file) for each in stack)


def _fetches(thread: Thread) -> bool:
    return any(map(_is_fetching, thread.stacks))


def _main_thread(threads: list[Thread]) -> Thread:
    """Return the main thread, which `threading` did not start. Its name may be unreadable."""
    return max(threads, key=lambda e: (not _is_started(e), e.name == "MainThread", len(e.stacks)))


def _is_started(thread: Thread) -> bool:
    return any(stack[0].file.endswith("/threading.py") for stack in thread.stacks if stack)


def _runs_a_script(thread: Thread) -> bool:
    return any(_is_user_frame(each) for stack in thread.stacks for each in stack)


def _fetcher_frames(stack: list[Frame]) -> list[Frame]:
    """Return the frames inside torch's fetcher, or none if the stack is not making a batch."""
    inside = [nth for nth, each in enumerate(stack) if each.file.endswith(TORCHS_FETCHER)]
    return (stack[inside[-1] + 1 :] or stack[-1:]) if inside else []


def _blamed_line(frames: list[Frame]) -> tuple[Frame, str | None]:
    """Return the innermost user frame, or else the dataset's, and the function that it called."""
    own = [nth for nth, each in enumerate(frames) if _is_user_frame(each)]
    at = own[-1] if own else 0
    called = [each for each in frames[at + 1 :] if "call_impl" not in each.function]
    return frames[at], f"{Path(called[0].file).stem}.{called[0].function}" if called else None


def _wilson_interval(share: float, looks: int) -> schema.Interval:
    """Return Wilson's 95% interval, which holds since py-spy samples at random moments."""
    z = 1.96
    middle, scale = share + z * z / (2 * looks), 1 + z * z / looks
    half = z * math.sqrt(share * (1 - share) / looks + z * z / (4 * looks**2))
    return max(0.0, (middle - half) / scale), min(1.0, (middle + half) / scale)


def _is_user_frame(frame: Frame) -> bool:
    return not (is_library(frame.file) or frame.file.startswith("<"))
