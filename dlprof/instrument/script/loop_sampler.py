"""Samples a script's main thread: in its set-up, and in its training loop between fetches."""

import dis
import linecache
import re
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from types import CodeType, FrameType
from typing import Literal, NamedTuple

from dlprof.instrument.core.source import (
    USER,
    WAITING_NATIVELY,
    CallPath,
    Place,
    StackLocator,
    call_source,
    describe_lines,
    describe_paths,
    name_of,
    native_callee,
    stack_of,
)
from dlprof.instrument.sampling.sampler import StackSample, Subscriber, stack_sampler
from dlprof.instrument.script.preparation import Line, Preparation
from dlprof.records import schema
from dlprof.wire import events
from dlprof.wire.journal import Journal

LoopWork = schema.LoopActivity | Literal["model", "saving"]
FrameClue = (
    LoopWork | Literal["named"]
)  # named like data work, as a function of the model may also be

DATA_MODULES = re.compile(
    r"(torchvision\.(transforms|io)|torchaudio\.(transforms|compliance)|albumentations|imgaug|PIL"
    r"|kornia\.augmentation|monai\.transforms|timm\.data\.(mixup|random_erasing|auto_augment)"
    r"|librosa|(torch_)?audiomentations|tokenizers|sentencepiece|tiktoken|skimage"
    r"|transformers\.(.*\.)?(tokenization|image_processing|feature_extraction|processing)_\w+)\b"
)
DATA_WORDS = re.compile(
    r"augment|transform(?!er)|tokeni[sz]|pre_?process|collate|mixup|cutmix|^cv2\.", re.IGNORECASE
)
STEP_WORDS = re.compile(r"step|train|loss|criterion|epoch|model", re.IGNORECASE)
MODEL_MODULES = re.compile(r"torch\.(autograd|optim|distributed|amp|_dynamo|_inductor)\b")
COPYING = re.compile(r"to_device|transfer_batch|_prepare_inputs?$|\.(to|cuda|pin_memory)$")
SAVING = re.compile(r"(^|[._])save($|_(file|model|pretrained|state|checkpoint|ckpt))")
BLOCKING = re.compile(r"^(threading\..*(wait|join|acquire|lock)|selectors\..*select)$")
FETCHING = re.compile(r"\s*(for .* in |[\w, ]+= *next\()")


class LoopSample(NamedTuple):
    place: Place  # the innermost line of the user's
    doing: LoopWork | None
    leaf: tuple[CodeType, int]  # the innermost code, and its instruction
    lines: list[Line]  # all of the user's


class ActivityClassifier:
    """Classifies a stack as data work, a copy, waiting, saving or the model."""

    def __init__(self, loop: Collection[CodeType]) -> None:
        """`loop` holds the code that fetches. Its names are ignored: they cover every line."""
        self._places = StackLocator(None)
        self._known: dict[CodeType, FrameClue | None] = dict.fromkeys(loop)

    def see(self, frames: list[FrameType]) -> LoopSample | None:
        """Classify a stack, whose innermost frame comes first."""
        if not (frames := self._places.without_ours(frames)):
            return None
        code, line, instruction, callee = self._places.place(frames)
        doing = _choose_activity([clue for frame in frames if (clue := self._clue(frame))])
        for frame in takewhile(lambda frame: frame.f_code is not code, frames):
            if doing in ("data_work", "copy") and self._clue(frame) == doing:
                callee = name_of(frame)  # in the end the outermost, which is what was asked for
        leaf = frames[0]
        own = [(e.f_code, e.f_lineno) for e in frames if self._places.origin(e) == USER]
        place = code, line, instruction, callee
        return LoopSample(place, doing, (leaf.f_code, leaf.f_lasti), own)

    def _clue(self, frame: FrameType) -> FrameClue | None:
        if frame.f_code not in self._known:
            self._known[frame.f_code] = self._classify(frame)
        return self._known[frame.f_code]

    def _classify(self, frame: FrameType) -> FrameClue | None:
        code, name = frame.f_code, name_of(frame) or ""
        own_name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
        if SAVING.search(name):
            return "saving"
        if DATA_MODULES.match(name):
            return "data_work"
        if COPYING.search(name):
            return "copy"
        if self._places.origin(frame) == USER and _is_data_work(own_name):
            is_a_network = code.co_name == "forward" and "transform" in own_name.lower()
            return "model" if is_a_network else "named"
        if code.co_name in ("forward", "backward") or MODEL_MODULES.match(name):
            return "model"
        return "waiting" if BLOCKING.match(name) else None


def _choose_activity(clues: list[FrameClue]) -> LoopWork | None:
    """Choose saving, else the innermost clue, unless that is only a name inside the model."""
    if not clues:
        return None
    if "saving" in clues:
        return "saving"
    if (first := clues[0]) != "named":
        return first
    return "model" if "model" in clues else "data_work"


def _is_data_work(name: str) -> bool:
    return bool(DATA_WORDS.search(name)) and not STEP_WORDS.search(name.rpartition(".")[2])


def _replaces_a_batch(code: CodeType, instruction: int) -> bool:
    """Return whether the instruction assigns a fetched batch, which is slow only as it frees the
    previous one."""
    if not dis.opname[code.co_code[max(0, instruction)]].startswith("STORE_"):
        return False
    line = next((n for start, end, n in code.co_lines() if start <= instruction < end), None)
    return bool(FETCHING.match(linecache.getline(code.co_filename, line or 0)))


@lru_cache(maxsize=4096)
def native_activity(code: CodeType, instruction: int) -> LoopWork | None:
    """Classify a native call by its text, since it has no frame. This may read the source file."""
    call, name = call_source(code, instruction) or "", native_callee(code, instruction) or ""
    if _replaces_a_batch(code, instruction):
        return "freeing"
    if WAITING_NATIVELY.search(name):
        return "waiting"
    if COPYING.search(name):
        return None if "cpu" in call.removeprefix(name) else "copy"
    return "data_work" if "(" not in name and _is_data_work(name) else None


# A gap is a pause when it is this long, and this many times the usual step.
PAUSE_NS = 250_000_000
PAUSE_FACTOR = 8
# Less will do when another loader ran in it, as for validation.
INTERLUDE_FACTOR = 2
# Shorter gaps are those of batches fetched together, as for gradient accumulation.
BACK_TO_BACK_NS = 200_000
# Long gaps that recur within this many batches are part of the training: a sync, or the step after
# batches that were accumulated. They are alike if they differ by less than this factor.
LONGEST_PERIOD = 200
ALIKE = 3


class PauseDetector:
    """Tells pauses between fetches, such as validation or a checkpoint, from training steps."""

    def __init__(self) -> None:
        self.period: int | None = None  # in batches, of the long gaps that are part of training
        self.long_gap = 0  # the one before the period was known, which was taken for a pause
        self.saves_checkpoints = False  # so long gaps may recur without being steps
        self._steps: deque[int] = deque(maxlen=64)
        self._had_interlude = False
        self._since_long = 0  # gaps after the latest long one
        self._before_long: int | None = None

    def begin_epoch(self) -> None:
        """Restart the count of gaps, so that what happens once an epoch is not seen as periodic."""
        self._since_long, self._before_long = 0, None

    def is_long(self, gap: int) -> bool:
        return gap > PAUSE_NS and bool(self._steps) and gap > PAUSE_FACTOR * self._usual()

    def is_pause(self, gap: int, is_interlude: bool) -> bool:
        """Add a gap, and return whether it is a pause. Another loader's batches belong to the step
        if they come in every gap, or cost little."""
        is_rare, self._had_interlude = is_interlude and not self._had_interlude, is_interlude
        if is_rare:
            return not self._steps or gap > INTERLUDE_FACTOR * self._usual()
        self._since_long += 1
        is_long = gap > PAUSE_NS and self.is_long(gap)
        is_pause = is_long and not self._is_periodic(gap)
        if gap > BACK_TO_BACK_NS:
            self._steps.append(gap)
        return is_pause

    def _usual(self) -> int:
        return sorted(self._steps)[len(self._steps) // 2]

    def _is_periodic(self, gap: int) -> bool:
        distance, self._since_long = self._since_long, 0
        if self.period:
            return gap < ALIKE * self.long_gap
        is_alike = self.long_gap / ALIKE < gap < self.long_gap * ALIKE
        is_on_time = self._before_long in (distance - 1, distance, distance + 1)
        if is_alike and is_on_time and distance <= LONGEST_PERIOD and not self.saves_checkpoints:
            self.period = distance
            return True
        self.long_gap, self._before_long = gap, distance
        return False


MAX_PATHS, NOTICEABLE_S = 2000, 1.0


class SetUpLines:
    """Sums the time that a script spends on each call path before it iterates a loader."""

    def __init__(self) -> None:
        self._places: StackLocator | None = None
        self._paths: dict[CallPath, float] = defaultdict(float)
        self._last: float | None = None

    def see(self, frames: list[FrameType], period_s: float) -> None:
        """Add the time since the last sample to this stack, or drop it if `frames` is empty."""
        last, self._last = self._last, time.perf_counter()
        self._places = self._places or StackLocator(None)
        if last and (own := self._places.without_ours(frames)) and len(self._paths) < MAX_PATHS:
            places, inside = self._places.path(own)
            # Native code that held the GIL is seen after its end, so only its caller is known.
            if self._last - last > 1.5 * period_s + 2 * sys.getswitchinterval() and len(places) > 1:
                places, inside = places[:-1], None
            self._paths[places, inside] += self._last - last

    def take(self, loader: int) -> events.Lines | None:
        paths, self._paths = dict(self._paths), defaultdict(float)
        if sum(paths.values()) < NOTICEABLE_S:
            return None
        return {
            "event": "lines",
            "loader": loader,
            "work": "set_up",
            "lines": [],
            "paths": describe_paths(paths),
            "helped": [],
        }


set_up = SetUpLines()


# Samples are this far apart at first, and later this share of the time so far.
PERIOD_S, WIDENING = 0.01, 1 / 500
# Each sample takes the GIL for a moment, which a loop of quick steps would feel.
QUICK_STEP_S, QUICK_PERIOD_S = 0.004, 0.04
REPORT_EVERY_S = 0.5
# The first steps compile and allocate. After the budget, a long job runs with no thread of ours.
FIRST_BATCHES = 3
BUDGET_S = 30.0
# A sample that is later than this had to wait for the GIL, or for a core.
LATE_S = 0.001


@dataclass
class LoopState:
    """The state of the training loop, which an observer shares with its sampler."""

    pauses: PauseDetector
    is_open: bool = False
    is_stepping: bool = False
    is_in_main_thread: bool = True
    is_on_gpu: bool = False
    thread: int = 0  # that fetches
    batches: int = 0


@dataclass
class _Report:
    batches_before: int
    seconds: float = 0.0
    blocked_s: float = 0.0  # of a side thread that fetches
    places: dict[schema.LoopActivity, dict[Place, float]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(float))
    )


class LoopSampler(Subscriber):
    """Samples the main thread between fetches, and also any side thread that fetches, which is then
    the one that may be waiting.

    It leaves the switch interval alone, so the script cannot notice it. A stretch of pure Python is
    therefore seen only once it has lasted that long.
    """

    def __init__(self, loop: LoopState, scratch: Path, loader: int) -> None:
        self._loop, self._loader = loop, loader
        self._journal = Journal(scratch)
        self._activities: ActivityClassifier | None = None
        self._preparation = Preparation(())
        self._left_s = BUDGET_S
        self._report, self._sampled_step = _Report(0), 0
        self._previous: LoopSample | None = None
        self._step: list[tuple[Place, LoopWork | None, float]] = []  # samples of the present one
        self._after_model: set[Place] = set()

    def step_begins(self, is_in_main_thread: bool, is_on_gpu: bool) -> None:
        loop = self._loop
        loop.batches += 1
        loop.is_stepping = True
        if self._left_s <= 0 or loop.batches < FIRST_BATCHES:
            return
        loop.thread, loop.is_in_main_thread = threading.get_ident(), is_in_main_thread
        loop.is_on_gpu = is_on_gpu
        if not self.is_subscribed:
            if not self._activities:
                running = [(each.f_code, each.f_lineno) for each in stack_of(sys._getframe(1))]
                self._activities = ActivityClassifier([code for code, _ in running])
                self._preparation = Preparation(running)
            self._report, self._sampled_step = _Report(loop.batches), loop.batches
            self._previous = None
            stack_sampler.subscribe(self)

    def interval_s(self) -> float | None:
        if not self._loop.is_open or self._left_s <= 0:
            return None
        sampled_s = BUDGET_S - self._left_s
        is_quick = sampled_s < QUICK_STEP_S * (self._loop.batches - FIRST_BATCHES)
        return max(QUICK_PERIOD_S if is_quick else PERIOD_S, sampled_s * WIDENING)

    def on_sample(self, sample: StackSample) -> None:
        batches, main, fetcher = self._look(sample)
        previous, self._previous, own_s = self._previous, main, sample.seconds
        # A sample that had to wait for the GIL or a core is let in as the thread leaves its
        # work, unless it waited so long that Python forced a switch.
        if previous and LATE_S < sample.late_s < sys.getswitchinterval():
            self._step.append((previous.place, self._work_of(previous), sample.late_s))
            own_s -= sample.late_s
        if batches != self._sampled_step:
            self._end_step(batches)
            self._sampled_step = batches
        if main:
            self._step.append((main.place, self._work_of(main), own_s))
            self._loop.pauses.saves_checkpoints |= main.doing == "saving"
        if fetcher and _activity_of(fetcher) == "waiting":
            self._report.blocked_s += own_s
        self._report.seconds += sample.seconds
        self._left_s -= sample.seconds

    def on_end(self) -> None:
        self._end_step(self._loop.batches, is_last=True)

    def _look(self, sample: StackSample) -> tuple[int, LoopSample | None, LoopSample | None]:
        """Return the number of the step, and what the main and the fetching thread are doing."""
        loop, activities = self._loop, self._activities
        assert activities is not None
        batches, is_stepping = loop.batches, loop.is_stepping
        main = stack_of(sample.frames.get(threading.main_thread().ident))
        if loop.is_in_main_thread:
            return batches, activities.see(main) if is_stepping else None, None
        fetcher = stack_of(sample.frames.get(loop.thread)) if is_stepping else []
        return batches, activities.see(main), activities.see(fetcher)

    def _end_step(self, batches: int, is_last: bool = False) -> None:
        samples, self._step, report = self._step, [], self._report
        seconds = sum(spent for *_, spent in samples)
        if self._loop.is_in_main_thread and self._loop.pauses.is_long(round(seconds * 1e9)):
            samples = []
            report.seconds -= seconds
            report.batches_before += 1
        has_launched = False
        for place, doing, spent in samples:
            has_launched = has_launched or doing == "model"
            # A copy then waits for the work that was just queued, and other work overlaps with it.
            if has_launched and (
                doing == "copy" or (doing == "data_work" and self._loop.is_on_gpu)
            ):
                self._after_model.add(place)
            report.places[self._activity(place, doing)][place] += spent
        if is_last or report.seconds >= REPORT_EVERY_S:
            self._report = _Report(batches)
            self._journal.send(
                {
                    "event": "loop_lines",
                    "loader": self._loader,
                    "seconds": report.seconds,
                    "batches": max(0, batches - report.batches_before),
                    "blocked_s": report.blocked_s,
                    "lines": {
                        name: describe_lines(places) for name, places in report.places.items()
                    },
                }
            )

    def _work_of(self, sighting: LoopSample) -> LoopWork | None:
        if (doing := _activity_of(sighting)) == "model":
            self._preparation.saw_the_model(sighting.lines)
        return doing or ("data_work" if self._preparation.holds(sighting.lines) else None)

    def _activity(self, place: Place, doing: LoopWork | None) -> schema.LoopActivity:
        if doing is None or doing == "model" or doing == "saving" or place in self._after_model:
            return "step"
        return doing


def _activity_of(sighting: LoopSample) -> LoopWork | None:
    return sighting.doing or native_activity(*sighting.leaf)
