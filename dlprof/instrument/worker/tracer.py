"""Follows the user's code line by line through a few batches: how often each line runs, what it
reads and makes, and whether that is the same for every sample.

That slows Python down, so it runs only in the burst that the supervisor leaves out of the rate.
"""

import inspect
import linecache
import re
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from time import perf_counter_ns
from types import CodeType, FrameType, NoneType
from typing import Any

from dlprof.instrument.core.guard import quietly, report_failure
from dlprof.instrument.core.source import (
    INLINE,
    LIBRARY,
    OURS,
    RESUMABLE,
    StackLocator,
    frame_at,
    name_of,
    resizes_in_place,
)
from dlprof.instrument.objects.digests import (
    Digest,
    combine_digests,
    digest,
    dtype_of_largest,
    oversized_storage_bytes,
)
from dlprof.instrument.objects.walk import fields
from dlprof.system.procfs import ThreadCounter
from dlprof.wire import events

# Each batch is followed until that has cost about this long.
BUDGET_NS, EVENT_NS = 60_000_000, 700
# A line is looked at closely on its first runs in a sample, and compared in the first samples.
CLOSE_RUNS, COMPARED = 2, 12
# What a quicker line makes is of no interest.
SLOW_NS = 50_000
SETS_UP = re.compile(
    r"(__init__|open|loadtxt|load(_\w+)?|fromfile|read_(csv|json|parquet|table|pickle|feather)"
    r"|from_(file|pretrained)|connect|client|resource|compile|listdir|glob)$",
    re.IGNORECASE,
)
BUILDS = re.compile(r"\s*\w+ = [\w.]*(client|session|connection|resource)\(.*\)", re.IGNORECASE)
VARIES = re.compile(r"rand|next|choice|temp", re.IGNORECASE)
ACTS = re.compile(r"read|recv|grab|seek|write|send|wait|acquire|pop|\.get\(\)|yield|\bfor\b")
TEXT = re.compile(r"""#.*|("[^"{]*"|'[^'{]*')""")  # in which a word is no variable
ASSIGNMENT = re.compile(r"^\s*([\w, ]+=(?!=)|with |return )")
# Before Python 3.13, reading f_locals keeps the variables alive, which these calls would notice.
WOULD_NOTICE = frozenset(("getrefcount", "locals", "vars", "exec", "eval"))
VARIABLE = re.compile(r"(?<![\w.])(\w+)(?:\.(\w+))?")

Path = tuple[tuple[CodeType, int], ...]


@dataclass
class _Tally:
    """The totals for one line, or for one call on that line."""

    runs: int = 0
    sample: int = -1  # the latest that it ran in
    runs_in_sample: int = 0
    close_runs: int = 0
    took: int = 0
    read: int = 0
    previous: int | None = None  # the line that ran before it
    made: list[int] = field(default_factory=list)
    storage: int = 0
    dtype: str = ""
    largest_input: tuple[int, str] = (0, "")
    results: list[int | None] = field(default_factory=list)
    setups: list[int | None] = field(default_factory=list)
    returns: bool = False

    def count(self, sample: int) -> bool:
        """Count a run, and return whether to measure it closely."""
        self.runs_in_sample = self.runs_in_sample + 1 if sample == self.sample else 1
        self.runs, self.sample = self.runs + 1, sample
        return self.runs_in_sample <= CLOSE_RUNS

    def wants_result(self, began: int) -> bool:
        is_first = self.runs_in_sample == 1 and len(self.results) < COMPARED
        return is_first and perf_counter_ns() - began >= SLOW_NS

    def add_result(self, result: Digest, setup: int | None) -> None:
        self.made.append(result.bytes)
        self.results.append(result.checksum)
        self.setups.append(setup)


class Tracer:
    """Traces the user's lines for one batch, in the thread that makes it."""

    def __init__(self, dataset: Any, sample: Callable[[], int], io: ThreadCounter) -> None:
        self.places, self.sample = StackLocator(dataset), sample
        self.functions: list[_Function] = []  # those that are running, the outermost first
        self.is_on = False
        self._tallies: dict[tuple[Path, str | None], _Tally] = {}
        self._io = io
        self._own_reads = self._cost_ns = 0
        self._first_sample = self._last_sample = sample()
        self._is_cut = False

    def start(self) -> None:
        """Start tracing, unless a debugger or a coverage tool already traces this thread."""
        if sys.gettrace() is None:
            self.is_on = True
            sys.settrace(self)

    def __call__(self, frame: FrameType, event: str, arg: Any) -> Any:
        try:
            listener = self._enter(frame)
            if listener and _shares_variables(frame.f_code):
                frame.f_locals  # noqa: B018 (as in _Listener)
            return listener
        except Exception as error:
            self.is_on = False
            report_failure(error)

    def _enter(self, frame: FrameType) -> Any:
        code, origin = frame.f_code, self.places.origin(frame)
        if not self.spend(EVENT_NS) or origin == OURS:
            return None
        # The compiler would try to compile the tracer.
        if "_dynamo" in code.co_filename or resizes_in_place(code):
            self._stop_early()
            return None
        if code.co_name in INLINE:
            return None
        # Python 3.10 looks at the variables of every frame that is traced.
        if sys.version_info < (3, 11) and not _can_read_locals(code):
            return None
        caller = self.functions[-1] if self.functions else None
        call = caller.begin_call(frame) if caller else None
        if origin == LIBRARY or not code.co_flags & inspect.CO_OPTIMIZED:
            frame.f_trace_lines = call is None
            return call
        self.functions.append(function := _Function(self, frame, caller, call))
        return function

    def spend(self, nanoseconds: int) -> bool:
        self._cost_ns += nanoseconds
        if self.is_on and self._cost_ns > BUDGET_NS:
            self._stop_early()
        return self.is_on

    def _stop_early(self) -> None:
        self.is_on, self._is_cut, self._last_sample = False, True, self.sample()
        sys.settrace(None)

    def tally(self, path: Path, call: str | None) -> _Tally:
        if (found := self._tallies.get((path, call))) is None:
            found = self._tallies[path, call] = _Tally()
        return found

    def bytes_read(self) -> int:
        """Return the bytes that this thread has read, apart from reads of the counter itself."""
        counters, own = self._io.read(), self._own_reads
        self._own_reads += sum(len(word) + 1 for word in counters)
        return int(counters[1]) - own if counters else 0

    def report(self, loader: int, samples: int) -> events.Traced:
        """Return the trace as an event. `samples` is the size of the whole batch."""
        if self._is_cut:
            samples = min(samples, self._last_sample - self._first_sample) or samples
        lines: list[events.TracedCounts] = [
            {
                "frames": [frame_at(code, line) for code, line in path],
                "call": call,
                "runs": each.runs,
                "previous": each.previous,
                "took": each.took * each.runs / max(1, each.close_runs),
                "read": each.read * each.runs / max(1, each.close_runs),
                "made": sum(each.made) * each.runs / max(1, len(each.made)),
                "storage": each.storage,
                "dtype": each.dtype,
                "largest_input": each.largest_input,
                "results": each.results,
                "setups": each.setups,
                "least_bytes": min(each.made, default=0),
                "returns": each.returns,
            }
            for (path, call), each in self._tallies.items()
            # A line that the trace was cut off in would seem to take no time.
            if (each.close_runs if call is None else each.results)
        ]
        return {"event": "traced", "loader": loader, "samples": samples, "lines": lines}


class _Listener:
    """The trace function of one frame, until that returns or yields."""

    tracer: Tracer

    def __call__(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "return" or not self.tracer.is_on:
            frame.f_trace, frame.f_trace_lines = None, True  # a generator's frame lives on
        try:
            if self.tracer.spend(EVENT_NS):
                self.hear(frame, event, arg)
            if _can_read_locals(frame.f_code):
                # Python writes this copy back to the variables, so it must be as fresh as can be.
                frame.f_locals  # noqa: B018
        except Exception as error:
            self.tracer.is_on = False
            report_failure(error)

    def hear(self, frame: FrameType, event: str, arg: Any) -> None:
        raise NotImplementedError


class _TracedCall(_Listener):
    """Traces a direct call from one of the user's lines into another function."""

    def __init__(self, caller: "_Function", frame: FrameType, name: str) -> None:
        self.tracer, self._caller = caller.tracer, caller
        self._tally = self.tracer.tally(caller.path, name)
        self._tally.count(self.tracer.sample())
        self._setup: int | None = None
        is_wanted = self._tally.runs_in_sample == 1 and len(self._tally.results) < COMPARED
        if is_wanted and SETS_UP.match(frame.f_code.co_name) and not VARIES.search(name):
            self._setup = quietly(_arguments, frame)
        self._began = perf_counter_ns()

    def hear(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "return":
            self._caller.is_calling = False
            if self._tally.wants_result(self._began):
                began = perf_counter_ns()
                is_users = self.tracer.places.origin(frame) != LIBRARY
                is_built = is_users and frame.f_code.co_name == "__init__"
                result = quietly(_built, frame) if is_built else quietly(digest, arg)
                self._tally.add_result(result or Digest(None, 0), self._setup)
                self.tracer.spend(perf_counter_ns() - began)


class _Function(_Listener):
    """Traces the lines of one call of a user's function."""

    def __init__(
        self, tracer: Tracer, frame: FrameType, caller: "_Function | None", call: _TracedCall | None
    ) -> None:
        self.tracer, self._call = tracer, call
        self._above: Path = caller.path if caller else ()
        self._code = tracer.places.with_its_file(frame)
        self.path: Path = (*self._above, (self._code, frame.f_lineno))
        self.is_calling = self._has_called = False
        self._tally = tracer.tally(self.path, None)
        self._before: dict[str, int] | None = None  # the variables' ids, during a close run
        self._began = self._read = 0

    def begin_call(self, frame: FrameType) -> _TracedCall | None:
        if self.is_calling or (name := name_of(frame)) is None:
            return None
        self.is_calling = self._has_called = True
        return _TracedCall(self, frame, name)

    def hear(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "exception":
            return
        if self._before is not None:
            self._end_line(frame, self._before, [arg] if event == "return" else [])
        if event == "line":
            self._begin_line(frame)
        else:
            self._tally.returns = True
            self.tracer.functions.pop()
            if self._call:
                self._call.hear(frame, event, arg)

    def _begin_line(self, frame: FrameType) -> None:
        previous, self.path = self.path[-1][1], (*self._above, (self._code, frame.f_lineno))
        self._tally, self._has_called = self.tracer.tally(self.path, None), False
        self._tally.previous = previous
        if self._tally.count(self.tracer.sample()):
            began = perf_counter_ns()
            self._before = {name: id(value) for name, value in _variables(frame).items()}
            self._read, self._began = self.tracer.bytes_read(), perf_counter_ns()
            self.tracer.spend(self._began - began)

    def _end_line(self, frame: FrameType, before: dict[str, int], returned: list[Any]) -> None:
        tally, began, self._before = self._tally, perf_counter_ns(), None
        is_wanted, variables = tally.wants_result(self._began), _variables(frame)
        tally.close_runs += 1
        tally.took += began - self._began
        tally.read += max(0, self.tracer.bytes_read() - self._read)
        bound = {name: value for name, value in variables.items() if id(value) != before.get(name)}
        made = [*bound.values(), *(each for each in returned if each is not None)]
        fresh = [*made, *(item for each in returned if type(each) is tuple for item in each)]
        tally.storage = max(
            [tally.storage, *(quietly(oversized_storage_bytes, v) or 0 for v in fresh)]
        )
        if is_wanted and made:
            text = linecache.getline(self._code.co_filename, self.path[-1][1])
            result = quietly(combine_digests, map(digest, made)) or Digest(None, 0)
            is_a_lookup = result.checksum is not None and _is_a_lookup(text, made)
            is_native = not self._has_called and _sets_up_natively(text)
            is_compared = is_a_lookup or is_native or BUILDS.match(text)
            inputs = quietly(_inputs, text, variables, bound) if is_compared else None
            if not tally.results:
                tally.dtype = quietly(dtype_of_largest, made) or ""
                tally.largest_input = quietly(_largest_input, text, variables) or (0, "")
            tally.add_result(result, inputs)
        self.tracer.spend(perf_counter_ns() - began)


def _can_read_locals(code: CodeType) -> bool:
    """Return whether reading `f_locals` is harmless. A generator would keep the copy alive."""
    is_harmless = WOULD_NOTICE.isdisjoint(code.co_names) and not code.co_flags & RESUMABLE
    is_function = bool(code.co_flags & inspect.CO_OPTIMIZED)
    return is_function and (sys.version_info >= (3, 13) or is_harmless)


def _shares_variables(code: CodeType) -> bool:
    return bool(code.co_freevars or code.co_cellvars) and _can_read_locals(code)


def _variables(frame: FrameType) -> Any:
    return frame.f_locals if _can_read_locals(frame.f_code) else {}


def _arguments(frame: FrameType) -> int | None:
    """Return the checksum of a new call's arguments, including a closure's variables."""
    values = list(_variables(frame).values())
    if frame.f_code.co_name == "__init__" and values:
        values[0] = type(values[0])
    return combine_digests(map(digest, values)).checksum if values else None


def _built(frame: FrameType) -> Digest:
    """Return the digest of the comparable attributes of the object that `__init__` built."""
    built = next(iter(_variables(frame).values()), None)
    parts = [each for each in map(digest, fields(built).values()) if each.checksum is not None]
    return combine_digests(parts) if parts else Digest(None, 0)


def _sets_up_natively(text: str) -> bool:
    call = re.search(r"(\w+)\([^()]+\)", text)
    return bool(call and text.count("(") == 1 and SETS_UP.match(call[1]))


def _is_a_lookup(text: str, made: list[Any]) -> bool:
    """Return whether the line is a whole statement that is run for its value, not its effects."""
    is_whole = ASSIGNMENT.match(text) and text.count("(") == text.count(")")
    has_a_value = not all(type(each) in (bool, NoneType) for each in made)
    return bool(is_whole and has_a_value and not (VARIES.search(text) or ACTS.search(text)))


def _largest_input(text: str, variables: Any) -> tuple[int, str]:
    """Return the bytes and the name of the largest variable or attribute that a line reads."""
    sizes = [(0, "")]
    for name, attribute in VARIABLE.findall(ASSIGNMENT.sub("", TEXT.sub("", text))):
        if name in variables and attribute in (own := fields(variables[name])):
            sizes.append((digest(own[attribute]).bytes, f"{name}.{attribute}"))
        elif name in variables:
            sizes.append((digest(variables[name]).bytes, name))
    return max(sizes)


def _inputs(text: str, variables: dict[str, Any], bound: Collection[str]) -> int | None:
    """Return the checksum of the variables that a line names, since a native call has no frame.

    An attribute of `self` that has no checksum is represented by its class.
    """
    parts = []
    for name, attribute in VARIABLE.findall(ASSIGNMENT.sub("", TEXT.sub("", text))):
        if name in bound and f" as {name}" not in text:  # the line has replaced it
            return None
        if name in variables:
            value = fields(variables[name]).get(attribute, variables[name])
            part = digest(value)
            is_kept = name == "self" and part.checksum is None
            parts.append(digest(type(value)) if is_kept else part)
    return combine_digests(parts).checksum
