"""Finds lines of the user's source: the one in a stack to blame, or the one that sets a name."""

import dis
import inspect
import itertools
import linecache
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any, cast

from dlprof.instrument.core.collector import without_collecting
from dlprof.records import schema
from dlprof.system.code_owners import (
    DATASETS,
    Owner,
    is_installed,
    is_library,
    is_plumbing,
    owner_of,
)
from dlprof.wire import events

OURS, LIBRARY, DATASET_PACKAGE, USER = range(4)
RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
WAITING_NATIVELY = re.compile(r"\.(get|put|acquire)$")

# Frames that only pass a call on: nn.Module's before forward(), and common decorators'.
PASS_THROUGH_NAMES = ("_wrapped_call_impl", "_call_impl", "wrapper", "decorate_context")

COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>")
INLINE = (*COMPREHENSIONS, "<genexpr>")  # a call path gives their time to the line around them
CLOUDPICKLED = "<dynamic-code>"  # the file of a function that came to a worker by value

Place = tuple[CodeType, int, int, str | None]  # code, line, instruction, Python callee
CallPath = tuple[tuple[Place, ...], str | None]  # outermost first, and the innermost function


def stack_of(frame: FrameType | None) -> list[FrameType]:
    """Return `frame` and its callers, innermost first.

    Python 3.11 can collect garbage, and so release the GIL, while it creates a frame object. The
    other thread may then leave that frame, or deadlock on the list of threads.
    """
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = without_collecting(getattr, frame, "f_back")
    return frames


class _FrameSnapshot:
    """A snapshot of the attributes of a frame that the samplers read."""

    __slots__ = ("f_back", "f_code", "f_globals", "f_lasti", "f_lineno")

    def __init__(self, frame: FrameType) -> None:
        self.f_lasti, self.f_lineno = frame.f_lasti, frame.f_lineno
        self.f_code, self.f_globals = frame.f_code, frame.f_globals
        self.f_back: _FrameSnapshot | None = None


def snapshot_stack(frame: FrameType | None) -> list[FrameType]:
    """Return a snapshot of another thread's stack, since that thread soon moves on."""
    stills = []
    while frame is not None:
        stills.append(_FrameSnapshot(frame))
        frame = without_collecting(getattr, frame, "f_back")
    for inner, outer in itertools.pairwise(stills):
        inner.f_back = outer
    return cast(list[FrameType], stills)


class StackLocator:
    """Reduces a stack to the line, or the call path, that its time is charged to."""

    def __init__(self, dataset: Any) -> None:
        self._package = _package_of(type(dataset))
        self._origins: dict[str, int] = {}
        self._renamed: dict[CodeType, CodeType] = {}

    def without_ours(self, frames: list[FrameType]) -> list[FrameType]:
        return [frame for frame in frames if self.origin(frame) != OURS]

    def place(self, frames: list[FrameType]) -> Place:
        """Locate the innermost frame of the user's code, or else of the dataset's package."""
        frames = [frame for frame in frames if not _is_inlined_later(frame)] or frames
        chosen = max(frames, key=self.origin)
        if self.origin(chosen) == LIBRARY:  # such as default_collate: name it, not its insides
            chosen = frames[-1]
        callees = frames[: frames.index(chosen)]
        callee = next((name for inner in reversed(callees) if (name := name_of(inner))), None)
        line = chosen.f_lineno or chosen.f_code.co_firstlineno
        return self.with_its_file(chosen), line, chosen.f_lasti, callee

    def path(self, frames: list[FrameType]) -> CallPath:
        """Locate the frames of user code and the dataset's package, or else the outermost."""
        frames = [frame for frame in frames if frame.f_code.co_name not in INLINE] or frames
        places: list[Place] = []
        callee = None
        for frame in frames:
            if self.origin(frame) > LIBRARY or (frame is frames[-1] and not places):
                line = frame.f_lineno or frame.f_code.co_firstlineno
                places.append((self.with_its_file(frame), line, frame.f_lasti, callee))
            callee = name_of(frame) or callee
        inside = name_of(frames[0]) if self.origin(frames[0]) == LIBRARY else None
        return tuple(reversed(places)), inside

    def origin(self, frame: FrameType) -> int:
        file = _file_of(frame)
        if file not in self._origins:
            self._origins[file] = self._classify(file)
        return self._origins[file]

    def with_its_file(self, frame: FrameType) -> CodeType:
        code = frame.f_code
        if code.co_filename == CLOUDPICKLED and code not in self._renamed:
            self._renamed[code] = code.replace(co_filename=_file_of(frame))
        return self._renamed[code] if code.co_filename == CLOUDPICKLED else code

    def _classify(self, file: str) -> int:
        if self._package and Path(file).is_relative_to(self._package):
            return DATASET_PACKAGE
        if owner_of(file) is Owner.DLPROF or is_plumbing(file):
            return OURS
        is_generated = file.startswith(("<string>", "<__array"))
        return LIBRARY if is_library(file) or is_generated else USER


def _is_inlined_later(frame: FrameType) -> bool:
    """Return whether this is a comprehension on its caller's line. Python 3.12 inlines those."""
    is_comprehension = frame.f_code.co_name in COMPREHENSIONS
    return is_comprehension and frame.f_lineno == getattr(frame.f_back, "f_lineno", None)


def _file_of(frame: FrameType) -> str:
    file = frame.f_code.co_filename
    return str(frame.f_globals.get("__file__", file)) if file == CLOUDPICKLED else file


def _package_of(kind: type) -> Path | None:
    """Return the path of the package that defines `kind`, if that is a library or dlprof."""
    name = kind.__module__.partition(".")[0]
    if name == "dlprof":
        return DATASETS
    file = getattr(sys.modules.get(name), "__file__", None)
    if file is None or not is_library(file) or name in sys.stdlib_module_names:
        return None
    return Path(file).parent if Path(file).stem == "__init__" else Path(file)


def name_of(frame: FrameType) -> str | None:
    code = frame.f_code
    if code.co_name in PASS_THROUGH_NAMES:
        return None
    return f"{frame.f_globals.get('__name__')}.{getattr(code, 'co_qualname', code.co_name)}"


def describe_lines(places: dict[Place, float]) -> list[events.SampledLine]:
    seconds: dict[tuple[str, int, str, str, str | None], float] = defaultdict(float)
    for (code, line, instruction, callee), spent in places.items():
        source = linecache.getline(code.co_filename, line).strip()[:200]
        callee = callee or native_callee(code, instruction)
        seconds[code.co_filename, line, code.co_name, source, callee] += spent
    return [(*place, spent) for place, spent in seconds.items()]


def describe_paths(paths: dict[CallPath, float]) -> list[events.SampledPath]:
    def described(code: CodeType, line: int, instruction: int, callee: str | None) -> schema.Frame:
        return frame_at(code, line, callee or native_callee(code, instruction))

    return [
        ([described(*place) for place in places], inside, seconds)
        for (places, inside), seconds in paths.items()
    ]


def frame_at(code: CodeType, line: int, calls: str | None = None) -> schema.Frame:
    file, function = code.co_filename, code.co_name
    source = linecache.getline(file, line).strip()[:200]
    return {"file": file, "line": line, "function": function, "source": source, "calls": calls}


def call_source(code: CodeType, instruction: int) -> str | None:
    """Return the source of the call at `instruction`, with its arguments, if it is on one line."""
    positions: Any = getattr(code, "co_positions", tuple)()  # from Python 3.11
    line, end_line, start, end = next(
        itertools.islice(positions, max(0, instruction // 2), None), (None,) * 4
    )
    if line is None or line != end_line or start is None:
        return None
    text = linecache.getline(code.co_filename, line).encode()[start:end].decode(errors="replace")
    return text if text.endswith(")") and not text.startswith("yield") else None


@lru_cache(maxsize=4096)
def native_callee(code: CodeType, instruction: int) -> str | None:
    """Return the name called at `instruction`, from the source, as a native call has no frame."""
    text, depth = call_source(code, instruction) or "", 0
    for position in reversed(range(len(text))):
        depth += {")": 1, "(": -1}.get(text[position], 0)
        if depth == 0:
            name = text[:position]
            return name if name[-1:].isidentifier() or name[-1:].isdigit() else None
    return None


# Looking through a large code base's text would hold a worker up.
MAX_FILES = 200


def users_stack() -> list[tuple[CodeType, int]]:
    """Return the code and line of each of the user's running functions, innermost first."""
    running = ((frame.f_code, frame.f_lineno) for frame in stack_of(sys._getframe(1)))
    return [(code, line) for code, line in running if not is_library(code.co_filename)]


def running_line() -> schema.Frame | None:
    return next((frame_at(code, line) for code, line in users_stack()), None)


def methods(kind: type) -> dict[str, CodeType]:
    """Return the code of a class's methods and properties by name, inherited ones first."""
    members = (item for base in reversed(kind.__mro__) for item in vars(base).items())
    functions = ((name, each.fget if type(each) is property else each) for name, each in members)
    return {name: each.__code__ for name, each in functions if type(each) is FunctionType}


def lines_of(codes: Iterable[CodeType]) -> Iterator[schema.Frame]:
    for code in codes:
        if not is_library(code.co_filename):
            numbers = sorted({line for *_, line in code.co_lines() if line})
            yield from (frame_at(code, line) for line in numbers)


def matching(pattern: str, lines: Iterable[schema.Frame]) -> list[schema.Frame]:
    return [line for line in lines if re.search(pattern, line["source"].partition("#")[0])]


def assignments(owner: type, attribute: str) -> list[schema.Frame]:
    """Return the lines of `owner`'s methods that set `attribute` to anything but None."""
    assigned = rf"\.{re.escape(attribute)}\s*(:[^=]+|[-+*/])?=(?!=|\s*None\s*$)"
    return [] if is_installed(owner) else matching(assigned, lines_of(methods(owner).values()))


def resizes_in_place(code: CodeType) -> bool:
    """Return whether `code` calls `resize()` and, unlike with an image, drops the result.

    Before Python 3.12, tracing adds a reference to the array, so `ndarray.resize()` would raise.
    """
    return "resize" in code.co_names and _drops_a_resize(code)


@lru_cache(maxsize=256)
def _drops_a_resize(code: CodeType) -> bool:
    is_inside = False  # a statement that has named `resize`
    for instruction, after in pairwise(dis.get_instructions(code)):
        if is_inside:
            is_call = instruction.opname.startswith("CALL")
            if is_call and after.opname == "POP_TOP":
                return True
            is_inside = not instruction.opname.startswith(("STORE", "RETURN"))
        is_inside |= instruction.argrepr.endswith("resize")
    return False


def find_unique_line(pattern: str) -> schema.Frame | None:
    """Return the line of the user's modules that matches `pattern`, if exactly one does."""
    found = matching(pattern, users_lines())
    return found[0] if len(found) == 1 else None


def users_lines() -> Iterator[schema.Frame]:
    for file in sorted(_users_files()):
        for number, text in enumerate(linecache.getlines(file), start=1):
            yield schema.Frame(
                file=file, line=number, function="", source=text.strip()[:200], calls=None
            )


def _users_files() -> set[str]:
    """Return the files of the user's modules. Avoid getattr(), which would load a lazy module."""
    modules = (each for each in list(sys.modules.values()) if type(each) is type(sys))
    files = {vars(module).get("__file__") for module in modules}
    own = {file for file in files if type(file) is str and not is_library(file)}
    return own if len(own) <= MAX_FILES else set()
