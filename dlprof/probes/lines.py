"""A stack sampler that charges a worker's wall time to lines of the user's code.

It needs a short switch interval to see inside Python loops, which changes how the process's
threads share the GIL. So it runs only in a burst that the supervisor leaves out of the rate.
"""

import _thread
import inspect
import itertools
import linecache
import os
import random
import site
import sys
import sysconfig
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from dlprof.probes.collector import without_collecting
from dlprof.probes.guard import PACKAGE, safely
from dlprof.wire import events
from dlprof.wire.journal import Journal

PERIOD_S = 0.001
SWITCH_INTERVAL_S = 5e-5
ROUNDING_S = 5e-7  # Python cuts an interval down to whole microseconds
REPORT_EVERY_S = 0.1

OURS, LIBRARY, DATASET_PACKAGE, USER = range(4)

Place = tuple[CodeType, int, int, str | None]  # code, line, instruction, Python callee


class _SwitchInterval:
    """It is short only while a sampled batch is being made, so the training loop never meets it."""

    def __init__(self) -> None:
        self._usual: float | None = None
        self._short = 0.0  # as Python rounds it
        self._threads: set[int] = set()
        self._lock = threading.RLock()

    def shorten(self) -> None:
        with self._lock:
            self._threads.add(threading.get_ident())
            if self._usual is None:
                self._usual = sys.getswitchinterval()
                sys.setswitchinterval(SWITCH_INTERVAL_S)
                self._short = sys.getswitchinterval()

    def restore(self) -> None:
        with self._lock:
            self._threads.discard(threading.get_ident())
            if self._usual is not None and not self._threads:
                usual, self._usual = self._usual, None
                if sys.getswitchinterval() == self._short:  # else the script has set its own
                    sys.setswitchinterval(usual + ROUNDING_S)

    def after_fork(self) -> None:
        self._threads, self._lock = set(), threading.RLock()
        self.restore()


switch_interval = _SwitchInterval()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=switch_interval.after_fork)


class LineSampler:
    """Samples the thread that creates it, whenever `is_busy()`, for as long as `is_wanted()`."""

    def __init__(
        self,
        report: Callable[[Journal, list[events.SampledLine]], None],
        journal: Journal,
        boundary: CodeType,
        dataset: Any,
        is_wanted: Callable[[], bool],
        is_busy: Callable[[], bool],
    ) -> None:
        self.thread_id = threading.get_ident()
        self._report, self._journal, self._boundary = report, journal, boundary
        self._is_wanted, self._is_busy = is_wanted, is_busy
        self._package = _package_of(type(dataset))
        self._origins: dict[str, int] = {}
        self._libraries = _library_folders()
        self._is_alive = False

    def start(self) -> None:
        """Not as a threading.Thread: a script may count those, or join them all."""
        self._is_alive = True
        _thread.start_new_thread(safely, (self._run,))

    def is_alive(self) -> bool:
        return self._is_alive

    def _run(self) -> None:
        try:
            while self._is_wanted():
                self._report(self._journal, _describe(self._sample_for(REPORT_EVERY_S)))
        finally:
            self._is_alive = False

    def _sample_for(self, seconds: float) -> dict[Place, float]:
        jitter = random.Random()  # its own stream; the dataset's must not move
        places: dict[Place, float] = {}
        start = last = time.perf_counter()
        while last < start + seconds and self._is_wanted():
            time.sleep(PERIOD_S * jitter.uniform(0.5, 1.5))
            place = self._place() if self._is_busy() else None
            now = time.perf_counter()
            if place:  # weighted, since a call that holds the GIL delays the sample
                places[place] = places.get(place, 0.0) + now - last
            last = now
        return places

    def _place(self) -> Place | None:
        """The innermost frame of the user's code, else of the dataset's package."""
        frames: list[FrameType] = []
        # Python 3.11 can collect, and so give up the GIL, halfway through making a frame's object.
        # The other thread may then leave that frame, or deadlock on the list of threads.
        frame: FrameType | None = without_collecting(sys._current_frames).get(self.thread_id)
        while frame is not None and frame.f_code is not self._boundary:
            if self._origin(frame) != OURS:
                frames.append(frame)
            frame = without_collecting(getattr, frame, "f_back")
        if frame is None or not frames:
            return None
        chosen = max(frames, key=self._origin)
        if self._origin(chosen) == LIBRARY:  # such as default_collate: name it, not its insides
            chosen = frames[-1]
        callees = frames[: frames.index(chosen)]
        callee = next((name for inner in reversed(callees) if (name := _name(inner))), None)
        return (
            chosen.f_code,
            chosen.f_lineno or chosen.f_code.co_firstlineno,
            chosen.f_lasti,
            callee,
        )

    def _origin(self, frame: FrameType) -> int:
        file = frame.f_code.co_filename
        if file not in self._origins:
            self._origins[file] = self._classify(file)
        return self._origins[file]

    def _classify(self, file: str) -> int:
        path = Path(file)
        if self._package and path.is_relative_to(self._package):
            return DATASET_PACKAGE
        if path.is_relative_to(PACKAGE) or path.parts[-2:] == ("_utils", "fetch.py"):
            return OURS
        is_installed = {"site-packages", "dist-packages"} & set(path.parts)
        is_generated = file.startswith(("<frozen", "<string>", "<__array"))
        is_library = is_installed or is_generated or any(map(path.is_relative_to, self._libraries))
        return LIBRARY if is_library else USER


def _library_folders() -> list[Path]:
    torch = Path(inspect.getfile(sys.modules["torch"])).parent
    return [torch, *map(Path, [sysconfig.get_path("stdlib"), site.getusersitepackages()])]


def _package_of(kind: type) -> Path | None:
    """Where the dataset's class lives, if that is an installed package or dlprof itself."""
    name = kind.__module__.partition(".")[0]
    if name == "dlprof":
        return PACKAGE / "datasets"
    file = getattr(sys.modules.get(name), "__file__", None)
    if file is None or not {"site-packages", "dist-packages"} & set(Path(file).parts):
        return None
    return Path(file).parent if Path(file).stem == "__init__" else Path(file)


def _name(frame: FrameType) -> str | None:
    code = frame.f_code
    if code.co_name in ("_wrapped_call_impl", "_call_impl"):  # nn.Module's way to forward()
        return None
    return f"{frame.f_globals.get('__name__')}.{getattr(code, 'co_qualname', code.co_name)}"


def _describe(places: dict[Place, float]) -> list[events.SampledLine]:
    seconds: dict[tuple[str, int, str, str, str | None], float] = defaultdict(float)
    for (code, line, instruction, callee), spent in places.items():
        source = linecache.getline(code.co_filename, line).strip()[:200]
        callee = callee or _native_callee(code, instruction)
        seconds[code.co_filename, line, code.co_name, source, callee] += spent
    return [(*place, spent) for place, spent in seconds.items()]


def _native_callee(code: CodeType, instruction: int) -> str | None:
    """A native call has no frame, so its name is read from the running expression's text."""
    positions: Any = getattr(code, "co_positions", tuple)()  # from Python 3.11
    line, end_line, start, end = next(
        itertools.islice(positions, max(0, instruction // 2), None), (None,) * 4
    )
    if line is None or line != end_line or start is None:
        return None
    text = linecache.getline(code.co_filename, line).encode()[start:end].decode(errors="replace")
    if not text.endswith(")"):
        return None
    depth = 0
    for position in reversed(range(len(text))):
        depth += {")": 1, "(": -1}.get(text[position], 0)
        if depth == 0:
            name = text[:position]
            return name if name[-1:].isidentifier() or name[-1:].isdigit() else None
    return None
