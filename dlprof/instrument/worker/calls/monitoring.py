"""Times transforms with sys.monitoring (Python 3.12 and later), which slows no other code down."""

import os
import sys
import threading
from collections import Counter
from functools import partial
from types import CodeType, FrameType
from typing import Any

from dlprof.instrument.core.guard import report_failure
from dlprof.instrument.core.stages import TRANSFORM, OpenStage, Stopwatch
from dlprof.instrument.objects.transforms import TransformIndex, TransformStep
from dlprof.instrument.worker.calls import Switch

monitoring: Any = getattr(sys, "monitoring", None)
TOOL_NAME = "dlprof"
# Python sets the other numbers aside for debuggers, coverage, profilers and optimisers.
TOOL_NUMBERS = (4, 3)


class _ThisThread(threading.local):
    timer: "MonitoringTimer | None" = None


_this_thread = _ThisThread()


class _Tool:
    """Our sys.monitoring tool. Its events apply to all threads, so it counts each code's users."""

    def __init__(self) -> None:
        self._number: int | None = None
        self._users: Counter[int] = Counter()
        self.renew_lock()

    def renew_lock(self) -> None:
        self._lock = threading.RLock()

    def watch(self, steps: TransformIndex) -> bool:
        with self._lock:
            if self._number is None and not self._register():
                return False
            events = monitoring.events
            for key, code in _code_of(steps).items():
                wanted = monitoring.get_local_events(self._number, code)
                if key in steps.entries:
                    wanted |= events.PY_START | events.PY_RETURN
                if key in steps.callers:
                    wanted |= events.CALL
                monitoring.set_local_events(self._number, code, wanted)
                self._users[key] += 1
            return True

    def unwatch(self, steps: TransformIndex) -> None:
        with self._lock:
            for key, code in _code_of(steps).items():
                self._users[key] -= 1
                if not self._users[key]:
                    del self._users[key]
                    monitoring.set_local_events(self._number, code, 0)

    def _register(self) -> bool:
        self._number = next((n for n in TOOL_NUMBERS if monitoring.get_tool(n) is None), None)
        if self._number is None:
            return False
        monitoring.use_tool_id(self._number, TOOL_NAME)
        events = monitoring.events
        for event, method in {
            events.PY_START: "on_start",
            events.PY_RETURN: "on_return",
            events.CALL: "on_call",
            events.C_RETURN: "on_native_end",
            events.C_RAISE: "on_native_end",
        }.items():
            monitoring.register_callback(self._number, event, _callback(method))
        return True


def _code_of(steps: TransformIndex) -> dict[int, CodeType]:
    return steps.callers | {key: entry.code for key, entry in steps.entries.items()}


def _callback(method: str) -> Any:
    def callback(_code: CodeType, _offset: int, value: Any = None, _argument: Any = None) -> None:
        if timer := _this_thread.timer:
            try:
                timer.events += 1
                getattr(timer, method)(sys._getframe(1), value)
            except Exception as error:
                report_failure(error)

    return callback


_tool = _Tool()
os.register_at_fork(after_in_child=_tool.renew_lock)


class MonitoringTimer:
    """A `CallTimer` that uses sys.monitoring."""

    slows_code = False

    def __init__(self) -> None:
        self.events = 0
        self._stopwatch: Any = None
        self._steps: Any = None
        self.switch_on: Switch = partial(setattr, _this_thread, "timer", self)
        self.switch_off: Switch = partial(setattr, _this_thread, "timer", None)
        self._inside: list[tuple[FrameType, TransformStep, OpenStage]] = []

    def start(self, stopwatch: Stopwatch, steps: TransformIndex) -> bool:
        if not _tool.watch(steps):
            return False
        self._stopwatch, self._steps, self.events = stopwatch, steps, 0
        self.switch_on()
        return True

    def settle(self) -> None:
        self._inside.clear()
        self._stopwatch.leave_transforms()

    def stop(self) -> None:
        self.settle()
        steps, self._stopwatch, self._steps = self._steps, None, None
        _tool.unwatch(steps)

    def on_start(self, frame: FrameType, _: Any) -> None:
        entry = self._steps.entries.get(id(frame.f_code))
        if entry and self._may_enter(frame) and (step := self._steps.begun_by(entry, frame)):
            self._enter(frame, step)

    def on_return(self, frame: FrameType, _: Any) -> None:
        for nth, (owner, _step, stage) in enumerate(self._inside):
            if owner is frame:
                self._stopwatch.leave(stage)
                del self._inside[nth:]

    def on_call(self, frame: FrameType, callee: Any) -> None:
        if (places := self._steps.natives.get(id(callee))) and self._may_enter(frame):
            self._enter(frame, self._steps.in_turn(places))

    def on_native_end(self, _frame: FrameType, callee: Any) -> None:
        if self._inside and self._inside[-1][1].transform is callee:
            self._stopwatch.leave(self._inside.pop()[2])

    def _enter(self, frame: FrameType, step: TransformStep) -> None:
        self._inside.append((frame, step, self._stopwatch.enter(step.name, TRANSFORM)))

    def _may_enter(self, frame: FrameType) -> bool:
        """Return False inside a plain transform, which may call another's function itself."""
        while self._inside and not _is_within(frame, self._inside[-1][0]):  # it has raised
            self._stopwatch.leave(self._inside.pop()[2])
        return not self._inside or self._inside[-1][1].holds_others


def _is_within(frame: FrameType | None, outer: FrameType) -> bool:
    while frame is not None and frame is not outer:
        frame = frame.f_back
    return frame is not None
