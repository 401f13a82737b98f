"""Inspects a function's code, without running it, for its names, imports and hazards."""

import dis
import functools
import re
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from dlprof.system.code_owners import is_library

UNREPEATABLE = re.compile(
    r"\b(time\(\)|time_ns|now\(|today\(|urandom|uuid[14]|secrets\.|SystemRandom|get_worker_info"
    r"|(default_rng|RandomState|Random|seed)\((None)?\)|initial_seed|get_rank|globals\(|eval\(\w"
    r"|set_?(rng_)?state\(|fork_rng)"
)
BY_ANY_NAME = re.compile(r"getattr\([^,]+, [^'\"]|vars\(|__dict__")
# A call of type() is harmless if it is only to show a name, or is compared with a type of no image.
ASKS_FOR_A_TYPE = re.compile(
    r"to_dlpack|(?<![\w.])type\((?!self\b)(?![\w.\[\]]+\)(\.__name__(?! (==|!=|in|not) )|"
    r" (is|is not|==|!=|in|not in) [(\[]?(int|float|bool|str|bytes|list|tuple|dict|slice|np\.)))"
)
WRITES_FILES = re.compile(r"\.(save|savez\w*|imwrite|imsave|tofile|to_csv|save_file|write_\w+)\(")
MAIN_THREADS_OWN = re.compile(r"signal\.(signal|alarm|setitimer)\(")


def without_lines(code: CodeType) -> tuple[Any, ...]:
    """Describe the bytecode that runs, not its source file, which may have been edited since."""
    constants = [sorted(map(repr, e)) if type(e) is frozenset else e for e in code.co_consts]
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    counts = code.co_argcount, code.co_kwonlyargcount, code.co_flags
    return code.co_code, constants, names, counts, getattr(code, "co_exceptiontable", None)


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from names_in(constant)
        elif type(constant) is str and constant.isidentifier():
            yield constant


@functools.cache
def operands(code: CodeType, operation: str) -> list[str]:
    """Return the names that an operation takes in `code`, and in the code nested in it."""
    own = [name for each, name in _named_operations(code) if each == operation]
    inner = (each for each in code.co_consts if type(each) is CodeType)
    return own + [name for each in inner for name in operands(each, operation)]


@functools.lru_cache(4096)  # disassembling is slow, and a new worker's first batch waits for it
def _named_operations(code: CodeType) -> list[tuple[str, str]]:
    return [(e.opname, e.argval) for e in dis.get_instructions(code) if e.opcode in dis.hasname]


def is_user_module(module: Any) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__")
    return type(module) is ModuleType and type(file) is str and not is_library(file)


def users_imports(function: FunctionType, names: list[str]) -> list[Any]:
    """Return the user's modules that `function` imports. Any of `names` may be a submodule."""
    package = function.__globals__.get("__package__") or ""
    imported = [
        f"{parent}.{name}".strip(".")
        for name in operands(function.__code__, "IMPORT_NAME")
        for parent in ("", package)
    ]
    imported += [f"{module}.{name}" for module in imported for name in names]
    return list(filter(is_user_module, map(sys.modules.get, imported)))
