"""Native transforms of which a profile function hears nothing, such as NumPy's ufuncs and partials
of torch's operators. Their time is that of the line which does nothing but call them."""

import linecache
import re
from collections.abc import Callable
from types import BuiltinFunctionType, FrameType
from typing import Any

from dlprof.probes.guard import failed
from dlprof.probes.search import fields
from dlprof.probes.stages import Stage, Stopwatch
from dlprof.probes.transforms import Step, Steps

CALL = re.compile(r"(self\.)?(\w+)\(")


def has_silent(steps: Steps) -> bool:
    return any(_is_silent(places[0]) for places in steps.natives.values())


def _is_silent(step: Step) -> bool:
    return type(step.transform) is not BuiltinFunctionType


class LineTracer:
    """A trace function, for the lines of the methods that hold such transforms."""

    def __init__(
        self, stopwatch: Stopwatch, steps: Steps, enter: Callable[[Step, FrameType], Stage]
    ) -> None:
        self._stopwatch, self._steps, self._enter = stopwatch, steps, enter
        self._open: tuple[int, Stage] | None = None  # with the id of its frame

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
            failed(error)
        return self

    def _called_by(self, frame: FrameType) -> Step | None:
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        calls = CALL.findall(line)
        if len(calls) != 1 or "for " in line:  # a loop's variable is still that of the last turn
            return None
        (is_attribute, name), variables = calls[0], frame.f_locals
        callee = (fields(variables.get("self")) if is_attribute else variables).get(name)
        places = self._steps.natives.get(id(callee))
        return self._steps.in_turn(places) if places and _is_silent(places[0]) else None
