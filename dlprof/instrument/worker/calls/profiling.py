"""Times transforms with a profile function, the only source of call events before Python 3.12."""

import linecache
import os
import re
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from itertools import repeat
from time import perf_counter_ns, thread_time_ns
from types import BuiltinFunctionType, CodeType, FrameType
from typing import Any

from dlprof.instrument.core.guard import report_failure
from dlprof.instrument.core.side_table import native_callback, readings
from dlprof.instrument.core.source import RESUMABLE, resizes_in_place
from dlprof.instrument.core.stages import (
    MARKED,
    TRANSFORM,
    Moment,
    OpenStage,
    Stopwatch,
    current,
    stage,
)
from dlprof.instrument.objects.transforms import TransformIndex, TransformStep
from dlprof.instrument.objects.walk import fields
from dlprof.instrument.worker.calls import Switch
from dlprof.system.code_owners import INSTRUMENT

CALL = re.compile(r"(self\.)?(\w+)\(")


def has_eventless_transform(steps: TransformIndex) -> bool:
    return any(_is_eventless(places[0]) for places in steps.natives.values())


def _is_eventless(step: TransformStep) -> bool:
    return type(step.transform) is not BuiltinFunctionType


class LineTracer:
    """Times native transforms that cause no profile event, such as ufuncs and partials of torch's
    operators. It traces their holders' methods, and times each line whose only call is to one."""

    def __init__(
        self,
        stopwatch: Stopwatch,
        steps: TransformIndex,
        enter: Callable[[TransformStep, FrameType], OpenStage],
    ) -> None:
        self._stopwatch, self._steps, self._enter = stopwatch, steps, enter
        self._open: tuple[int, OpenStage] | None = None  # with the id of its frame

    def __call__(self, frame: FrameType, event: str, _argument: Any) -> Any:
        try:
            if event == "call":
                return self if id(frame.f_code) in self._steps.callers else None
            if self._open and self._open[0] == id(frame):
                self._stopwatch.leave(self._open[1])
                self._open = None
            if event == "line" and (step := self._called_by(frame)):
                self._open = id(frame), self._enter(step, frame)
        except Exception as error:
            report_failure(error)
        return self

    def _called_by(self, frame: FrameType) -> TransformStep | None:
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        calls = CALL.findall(line)
        if len(calls) != 1 or "for " in line:  # a loop's variable is still that of the last turn
            return None
        (is_attribute, name), variables = calls[0], frame.f_locals
        callee = (fields(variables.get("self")) if is_attribute else variables).get(name)
        places = self._steps.natives.get(id(callee))
        return self._steps.in_turn(places) if places and _is_eventless(places[0]) else None


# A function or a marked stage is looked into this often, to see whether it leads to a transform.
PATIENCE = 4
PATIENT_EVENTS = 2_000  # and only once, in a batch that has already had this many
LONGEST_EVENT_NS = 100_000  # to handle one call event; any more was a wait for a core
# Never looked into: torch.compile would try to compile the profile function, and imports are long.
COMPILER = os.path.join("torch", "_dynamo")
CLOSED_FILES = (COMPILER, "<frozen importlib", str(INSTRUMENT))

# What is done about a call of some code. Code that is still being tried has no ruling yet.
FOLLOW, SKIP, MARK = range(3)


class ProfilingTimer:
    """A `CallTimer` that uses a profile function, which slows all Python code down.

    So it is on only in the code that leads from the loader to the transforms. It is off inside a
    transform, and inside any function or marked stage that has led to none. It then misses the
    return too, so the frame is given an object that dies with it and switches the timer back on.
    """

    slows_code = True

    def __init__(self) -> None:
        self.events = 0
        self._stopwatch: Any = None
        self._steps: Any = None
        self._natives: dict[int, list[TransformStep]] = {}
        self._inside: list[tuple[object, OpenStage]] = []  # transforms whose end will be an event
        # Why it is off, if it is: until a frame ends, or for a marked stage.
        self._frame_end: weakref.ref[Any] | None = None  # dropping it cancels its callback
        self._transform: OpenStage | None = None  # that the frame is the call of
        self._is_marking = False
        self._marked: OpenStage | None = None
        self._ended_at: list[Moment] = []
        self._wire(None)
        self._batches = 0
        self._codes: list[CodeType] = []  # kept, since the rulings go by their ids
        self._rulings = {id(code): ruling for code, ruling in _OWN_RULINGS}
        self._leading_marks: set[str] = set()
        self._looks: Counter[int | str] = Counter()
        self._has_doubts = False  # code that has no ruling yet may be on the stack

    def start(self, stopwatch: Stopwatch, steps: TransformIndex) -> bool:
        if sys.getprofile() is not None or sys.gettrace() is not None:
            return False
        self._stopwatch, self._steps, self._natives = stopwatch, steps, steps.natives
        stopwatch.listener, self.events = self, 0
        self._batches += 1
        if self._batches >= PATIENCE and self._batches.bit_count() == 1:
            self._look_again()
        if steps.natives and has_eventless_transform(steps):
            self._wire(LineTracer(stopwatch, steps, self._enter))
        self.switch_on()
        return True

    def settle(self) -> None:
        self._frame_end = self._marked = None
        self._inside.clear()
        self._ended_at.clear()
        self._stopwatch.leave_transforms()

    def stop(self) -> None:
        self.settle()
        self._stopwatch.listener = self._stopwatch = self._steps = None
        self._natives = {}
        if self._traces_lines:
            self._wire(None)

    def entered(self, marked: OpenStage) -> None:
        if self._is_marking:
            self._is_marking = False
            if marked.name in self._leading_marks or self._has_patience_with(marked.name):
                self.switch_on()
            else:
                self._marked = marked

    def left(self, marked: OpenStage) -> None:
        if self._marked is marked:
            self._marked = None
            self.switch_on()

    def _wire(self, tracer: LineTracer | None) -> None:
        on, off = [map(sys.setprofile, repeat(self._hear))], [map(sys.setprofile, repeat(None))]
        self._traces_lines = tracer is not None
        if tracer:
            on.append(map(sys.settrace, repeat(tracer)))
            off.append(map(sys.settrace, repeat(None)))
        clocks = zip(readings(perf_counter_ns), readings(thread_time_ns), strict=False)
        self._after_function = native_callback(*on)
        self._after_transform = native_callback(map(self._ended_at.append, clocks), *on)
        self.switch_on: Switch = native_callback(*on)
        self.switch_off: Switch = native_callback(*off)

    def _look_again(self) -> None:
        """Retry skipped functions, ever more rarely: some reach a transform only at times."""
        for suspect, looks in self._looks.items():
            if looks > 1 and self._rulings.get(suspect) != FOLLOW:  # type: ignore[arg-type]
                self._rulings.pop(suspect, None)  # type: ignore[arg-type]
                self._looks[suspect] = 1

    def _hear(self, frame: FrameType, event: str, callee: Any) -> None:
        try:
            self.events += 1
            if self._ended_at:
                self._catch_up()
            if event == "call":
                if current.stopwatch is not self._stopwatch or self._stopwatch is None:
                    self.switch_off()  # a frame that a traceback held has ended somewhere else
                    return
                began, around = perf_counter_ns(), self._stopwatch.active
                self._on_call(frame)
                around.ours += min(perf_counter_ns() - began, LONGEST_EVENT_NS)
            elif event == "c_call":
                places = self._natives.get(id(callee))
                if places and id(frame.f_code) in self._steps.callers:
                    self._inside.append((callee, self._enter(self._steps.in_turn(places), frame)))
            elif self._inside and self._inside[-1][0] is (frame if event == "return" else callee):
                self._stopwatch.leave(self._inside.pop()[1])
        except Exception as error:
            self.switch_off()
            report_failure(error)

    def _catch_up(self) -> None:
        self._stopwatch.leave(self._transform, self._ended_at.pop())

    def _on_call(self, frame: FrameType) -> None:
        code = frame.f_code
        entry = self._steps.entries.get(id(code))
        if entry and (step := self._steps.begun_by(entry, frame)):
            is_followed = step.holds_others and COMPILER not in code.co_filename
            self._transform = self._enter(step, frame.f_back)
            if is_followed:
                self._inside.append((frame, self._transform))
                return
            afterwards = self._after_transform
        else:
            ruling = self._rulings.get(id(code))
            ruling = self._try(code) if ruling is None else ruling
            if ruling == FOLLOW:
                return
            if ruling == MARK:
                self.switch_off()
                self._is_marking = True
                return
            afterwards = self._after_function
        self.switch_off()
        frame.f_trace = lambda *_: None  # nothing calls it, unless a debugger is started
        self._frame_end = weakref.ref(frame.f_trace, afterwards)

    def _enter(self, step: TransformStep, caller: FrameType | None) -> OpenStage:
        if self._ended_at:  # a line event came before any profile event
            self._catch_up()
        if self._has_doubts:
            self._acquit(caller)
        return self._stopwatch.enter(step.name, TRANSFORM)  # type: ignore[no-any-return]

    def _try(self, code: CodeType) -> int:
        if not self._looks[id(code)]:
            self._codes.append(code)
        if resizes_in_place(code):
            ruling = SKIP
        elif code.co_flags & RESUMABLE:  # its frame does not end when it yields
            ruling = FOLLOW
        elif any(part in code.co_filename for part in CLOSED_FILES):
            ruling = SKIP
        elif id(code) in self._steps.ways_in or self._steps.attributes.intersection(code.co_names):
            ruling = FOLLOW
        elif self._has_patience_with(id(code)):
            return FOLLOW
        else:
            ruling = SKIP
        self._rulings[id(code)] = ruling
        return ruling

    def _has_patience_with(self, suspect: int | str) -> bool:
        self._looks[suspect] += 1
        is_patient = self._looks[suspect] <= (PATIENCE if self.events < PATIENT_EVENTS else 1)
        self._has_doubts |= is_patient
        return is_patient

    def _acquit(self, frame: FrameType | None) -> None:
        """Record that the running functions and open marked stages lead to a transform."""
        self._has_doubts = False
        while frame is not None:
            if id(frame.f_code) in self._looks:
                self._rulings[id(frame.f_code)] = FOLLOW
            frame = frame.f_back
        opened = self._stopwatch.active
        while opened is not None:
            if opened.kind == MARKED:
                self._leading_marks.add(opened.name)
            opened = opened.parent


_OWN_RULINGS = (
    (stage.__init__.__code__, FOLLOW),  # too short to be worth switching off
    (stage.__enter__.__code__, MARK),
    (stage("")(print).__code__, FOLLOW),  # of every function that `stage` decorates
)
