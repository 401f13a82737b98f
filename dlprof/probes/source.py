"""Finds lines in the user's source: the one that is running, or that makes or changes something."""

import dis
import linecache
import re
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType

from dlprof.probes.places import frame_at, stack_of
from dlprof.records import schema
from dlprof.system.code_owners import is_installed, is_library

# Looking through a large code base's text would hold a worker up.
MAX_FILES = 200


def users_stack() -> list[tuple[CodeType, int]]:
    """The code and line of the user's running functions, the innermost first."""
    running = ((frame.f_code, frame.f_lineno) for frame in stack_of(sys._getframe(1)))
    return [(code, line) for code, line in running if not is_library(code.co_filename)]


def running_line() -> schema.Frame | None:
    return next((frame_at(code, line) for code, line in users_stack()), None)


def methods(kind: type) -> dict[str, CodeType]:
    """A class's own come after those that it inherits, and replace them."""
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
    """In its methods. Those that only clear it are left out."""
    assigned = rf"\.{re.escape(attribute)}\s*(:[^=]+|[-+*/])?=(?!=|\s*None\s*$)"
    return [] if is_installed(owner) else matching(assigned, lines_of(methods(owner).values()))


def resizes_in_place(code: CodeType) -> bool:
    """Before Python 3.12, a traced call holds its object once more, and ndarray.resize() refuses
    that. A picture's resize() is told apart by the use of its result."""
    return "resize" in code.co_names and _drops_a_resize(code)


@lru_cache(maxsize=256)
def _drops_a_resize(code: CodeType) -> bool:
    is_inside = False  # a statement that has named it
    for instruction, after in pairwise(dis.get_instructions(code)):
        if is_inside:
            is_call = instruction.opname.startswith("CALL")
            if is_call and after.opname == "POP_TOP":
                return True
            is_inside = not instruction.opname.startswith(("STORE", "RETURN"))
        is_inside |= instruction.argrepr.endswith("resize")
    return False


def only_mention(pattern: str) -> schema.Frame | None:
    """In all the user's modules, unless there are several to choose from."""
    found = [
        schema.Frame(file=file, line=number, function="", source=text.strip()[:200], calls=None)
        for file in _users_files()
        for number, text in enumerate(linecache.getlines(file), start=1)
        if re.search(pattern, text.partition("#")[0])
    ]
    return found[0] if len(found) == 1 else None


def _users_files() -> set[str]:
    """Without getattr(), which would load a lazy module."""
    modules = (each for each in list(sys.modules.values()) if type(each) is type(sys))
    files = {vars(module).get("__file__") for module in modules}
    own = {file for file in files if type(file) is str and not is_library(file)}
    return own if len(own) <= MAX_FILES else set()
