"""Until a loader appears, looks for the function that the script gets its batches from."""

import inspect
import os
import re
import threading
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path
from types import CodeType, FrameType

from dlprof.instrument.core.guard import quietly
from dlprof.instrument.core.ownership import is_inside_loader
from dlprof.instrument.core.source import RESUMABLE, stack_of
from dlprof.instrument.sampling.sampler import StackSample, Subscriber, stack_sampler
from dlprof.instrument.script.hooks import seen
from dlprof.instrument.script.loop_sampler import STEP_WORDS, ActivityClassifier, set_up
from dlprof.system.code_owners import is_library
from dlprof.wire import questions, side_files

PERIOD_S, REPORT_EVERY_S = 0.03, 1.0
# It ends once the supervisor has had all that it needs, or if no step ever comes.
STEPS_S, LONGEST_S = 45.0, 3600.0
FETCHING = re.compile(r"batch|next|fetch|sample|load|data|read", re.IGNORECASE)
# A function that is entered anew this often is called in a loop.
MIN_CALLS = 5
MAX_SUGGESTIONS = 3


def start() -> None:
    stack_sampler.subscribe(FetchFinder())


class FetchFinder(Subscriber):
    """Samples the main thread, and ranks the functions that its loop calls outside the model."""

    def __init__(self) -> None:
        self._activities = ActivityClassifier(())
        self._names: dict[CodeType, str] = {}
        self._depths: dict[CodeType, int] = {}
        self._fetching: set[CodeType] = set()  # by its name, or that of one that it calls
        self._seen: Counter[CodeType] = Counter()
        self._entered: Counter[CodeType] = Counter()
        self._before: set[CodeType] = set()
        self._in_steps: set[CodeType] = set()  # on the stack while the model ran
        self._stepping_since: float | None = None
        self._samples = 0
        self._has_trained = False
        self._calls, self._unreported_s, self._end = 0, 0.0, time.monotonic() + LONGEST_S

    def interval_s(self) -> float | None:
        has_a_loader = seen.a_loader or seen.calls >= side_files.FEW_BATCHES or is_inside_loader()
        end = min(self._end, (self._stepping_since or self._end) + STEPS_S)
        return None if has_a_loader or time.monotonic() > end else PERIOD_S

    def on_sample(self, sample: StackSample) -> None:
        if seen.calls > self._calls:
            self._calls, self._stepping_since = seen.calls, None
        quietly(self.see, stack_of(sample.frames.get(threading.main_thread().ident)))
        self._unreported_s += sample.seconds
        if self._stepping_since and self._unreported_s >= REPORT_EVERY_S:
            self._unreported_s = 0.0
            quietly(self._write_report)

    def _write_report(self) -> None:
        file = Path(os.environ["DLPROF_WATCH"], f"{os.getpid()}{side_files.SUFFIX}")
        questions.put(file, self.report())

    def report(self) -> side_files.LikelyFetch:
        def rank(code: CodeType) -> tuple[bool, int, int]:
            """Rank a function that returns a batch above the one that reads a sample for it."""
            return code in self._fetching, self._seen[code], -self._depths[code]

        likely = sorted(self._repeated() - self._in_steps, key=rank, reverse=True)[:MAX_SUGGESTIONS]
        return {
            "stepping_s": time.monotonic() - (self._stepping_since or time.monotonic()),
            "has_trained": self._has_trained,
            "functions": {self._names[code]: self._seen[code] / self._samples for code in likely},
        }

    def _repeated(self) -> set[CodeType]:
        return {code for code, times in self._entered.items() if times >= MIN_CALLS}

    def see(self, frames: list[FrameType]) -> None:
        is_importing = any(frame.f_code.co_name == "_find_and_load" for frame in frames)
        set_up.see([] if is_importing else frames, PERIOD_S)
        if is_importing:
            return
        self._has_trained |= any(frame.f_code.co_name == "backward" for frame in frames)
        callable_here: set[CodeType] = set()
        for nth, (frame, caller) in enumerate(pairwise(frames)):
            code = frame.f_code
            if name := self._names.get(code) or _fetch_name(frame, caller):
                self._names[code], self._depths[code] = name, len(frames) - nth
                if FETCHING.search(name) or callable_here & self._fetching:
                    self._fetching.add(code)
                callable_here.add(code)
        sighting = self._activities.see(frames)
        if is_model := sighting is not None and sighting.doing == "model":
            self._in_steps |= callable_here
        self._entered.update(callable_here - self._before)
        self._before = callable_here
        is_fetching = self._fetching & self._repeated()
        if self._stepping_since or is_model or is_fetching:
            self._stepping_since = self._stepping_since or time.monotonic()
            self._seen.update(callable_here)
            self._samples += 1


def _fetch_name(frame: FrameType, caller: FrameType) -> str | None:
    """Return the frame's name as --fetch takes it, if it is a function of the user's or a library's
    method that they call, and could be a fetch."""
    code = frame.f_code
    name: str = getattr(code, "co_qualname", code.co_name)
    if "<" in name or code.co_flags & RESUMABLE or not code.co_flags & inspect.CO_OPTIMIZED:
        return None
    if STEP_WORDS.search(code.co_name) and not FETCHING.search(code.co_name):
        return None  # a small model may never be seen on the stack
    if not is_library(code.co_filename):
        return name
    is_asked_for = not is_library(caller.f_code.co_filename) and "." in name
    return name if is_asked_for and FETCHING.search(code.co_name) else None
