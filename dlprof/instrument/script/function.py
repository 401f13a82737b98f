"""Times a function as if each call fetched a batch: one that `--fetch` names, or one of a usual
name in a script that has no loader."""

import functools
import inspect
import linecache
import os
import re
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from time import monotonic
from types import FrameType, FunctionType
from typing import TYPE_CHECKING, Any

from dlprof.instrument.core import ownership
from dlprof.instrument.core.guard import safely
from dlprof.instrument.core.hooks import for_good, intercept
from dlprof.instrument.core.ownership import is_inside_loader
from dlprof.instrument.core.source import RESUMABLE
from dlprof.instrument.loaders.base import BatchFunction
from dlprof.instrument.script.hooks import seen, watched_process
from dlprof.system.code_owners import is_library

if TYPE_CHECKING:
    from dlprof.instrument.script.process import WatchedEpoch

# Looking for the function slows Python code down, so a mistyped name must not do so for ever.
SEARCH_S = 600.0
USUAL_NAME = re.compile(r"\b((?:get|next|fetch|sample)_(?:next_|train_|random_)?batch)\(")
HAS_A_LOADER = re.compile(r"\bDataLoader\(")


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.epochs: dict[tuple[Any, ...], WatchedEpoch] = {}
        self.is_inside = False


_this_thread = _ThisThread()


@dataclass(frozen=True)
class _Fetcher:
    function: BatchFunction
    is_guessed: bool
    is_method: bool


def attach(name: str) -> None:
    def take(frame: FrameType) -> Any:
        return _hook_function(frame, name, is_guessed=False)

    _search({name.rpartition(".")[2]}, lambda frame: _is_named(frame, name), take, lambda: False)


def attach_to_usual_names() -> None:
    """Time a function with a name like `get_batch`. Search only if the script's text calls one."""
    file = getattr(sys.modules["__main__"], "__file__", None)
    source = "".join(linecache.getlines(file)) if file and not is_library(file) else ""
    names = set(USUAL_NAME.findall(source))
    if not names or HAS_A_LOADER.search(source) or os.environ.get("DLPROF_FETCH"):
        return

    def is_it(frame: FrameType) -> bool:
        code = frame.f_code
        is_plain = not (is_library(code.co_filename) or code.co_flags & RESUMABLE)
        return is_plain and not is_inside_loader() and _function_of(frame) is not None

    def take(frame: FrameType) -> Any:
        return _hook_function(frame, frame.f_code.co_name, is_guessed=True)

    _search(names, is_it, take, is_futile=lambda: seen.a_loader)


def _search(
    names: set[str],
    is_it: Callable[[FrameType], bool],
    take: Callable[[FrameType], Any],
    is_futile: Callable[[], bool],
) -> None:
    """Trace calls until the function's first, since it may not be defined yet. Then `take` it."""
    calls, deadline = 0, monotonic() + SEARCH_S

    def trace(frame: FrameType, _event: str, _argument: Any) -> Any:
        nonlocal calls
        calls += 1
        if frame.f_code.co_name in names and not is_futile() and safely(is_it, frame):
            sys.settrace(None)
            on_return = safely(take, frame)
            # Python now copies f_locals back into the frame, and naming may have emptied them.
            _ = frame.f_locals
            return on_return
        if not calls % 64 and (is_futile() or monotonic() > deadline):
            sys.settrace(None)
        return None

    if sys.gettrace() is None:
        sys.settrace(trace)


def _is_named(frame: FrameType, name: str) -> bool:
    """Return whether the frame's function fits a name such as `get_batch`, `data.get_batch` or
    `Loader.next`. A bare name never means a library's function."""
    if "." not in name:
        return not is_library(frame.f_code.co_filename)
    owner = name.split(".")[-2]
    owners = [
        frame.f_globals.get("__name__", "").rpartition(".")[2],
        *(kind.__name__ for kind in _classes(frame)),
    ]
    return owner in owners


def _classes(frame: FrameType) -> tuple[type, ...]:
    names = frame.f_code.co_varnames[: min(1, frame.f_code.co_argcount)]
    return type(frame.f_locals[names[0]]).__mro__ if names else ()


def _function_of(frame: FrameType) -> FunctionType | None:
    code, holders = frame.f_code, (frame.f_globals, *map(vars, _classes(frame)))
    held = (inspect.unwrap(holder[code.co_name]) for holder in holders if code.co_name in holder)
    return next((f for f in held if type(f) is FunctionType and f.__code__ is code), None)


def _hook_function(frame: FrameType, name: str, is_guessed: bool) -> Any:
    """Hook the function in place, so that it stays the same object, and time this first call."""
    code = frame.f_code
    if code.co_flags & RESUMABLE:
        raise RuntimeError(f"--fetch needs a function that returns a batch, and {name} yields")
    if (function := _function_of(frame)) is None:
        raise RuntimeError(f"--fetch needs a module's function or a method, and {name} is neither")
    place = f"{code.co_filename}:{code.co_firstlineno}"
    fetcher = _Fetcher(BatchFunction(name, place), is_guessed, code.co_varnames[:1] == ("self",))
    ownership.hook_starts(for_good)
    intercept(function, functools.partial(_timed, fetcher=fetcher), ExitStack())
    arguments = [frame.f_locals[each] for each in code.co_varnames[: code.co_argcount]]
    if (epoch := _epoch_for(fetcher, arguments)) is None:
        return None
    asked, owner = epoch.asking(), ownership.this_thread.owner

    def on_return(_frame: FrameType, event: str, value: Any) -> Any:
        if event == "return":
            sys.settrace(None)
            _this_thread.is_inside, ownership.this_thread.owner = False, owner
            safely(_record_batch, fetcher, epoch, value, asked)
        return on_return

    _this_thread.is_inside, ownership.this_thread.owner = True, epoch.owner
    frame.f_trace_lines = False
    sys.settrace(lambda *_: None)  # a frame's own tracer runs only while there is a global one
    return on_return


def _timed(function: Callable[..., Any], fetcher: _Fetcher) -> Callable[..., Any]:
    def timed(*args: Any, **kwargs: Any) -> Any:
        epoch = safely(_epoch_for, fetcher, [*args, *kwargs.values()])
        if not (epoch and epoch.helpers and (asked := safely(epoch.asking))):
            return function(*args, **kwargs)
        owner = ownership.this_thread.owner
        _this_thread.is_inside, ownership.this_thread.owner = True, epoch.owner
        try:
            batch = epoch.helpers.fetch(lambda _: function(*args, **kwargs), None)
        finally:
            _this_thread.is_inside, ownership.this_thread.owner = False, owner
        safely(_record_batch, fetcher, epoch, batch, asked)
        return batch

    return timed


def _record_batch(fetcher: _Fetcher, epoch: "WatchedEpoch", batch: Any, asked: int | None) -> None:
    if asked and not (fetcher.is_guessed and seen.a_loader):
        seen.calls += 1
        epoch.got(batch, asked)


def _epoch_for(fetcher: _Fetcher, arguments: list[Any]) -> "WatchedEpoch | None":
    """Return the epoch that a call belongs to, or None if it serves another fetch or a loader.
    `get_batch("train")` and `get_batch("val")` are two loaders, each with one long epoch."""
    is_nested = _this_thread.is_inside or ownership.present_owner() or is_inside_loader()
    if is_nested or (fetcher.is_guessed and seen.a_loader):
        return None
    process = watched_process()
    from dlprof.instrument.script.naming import NOT_TRAINING, suggested_name  # imports torch

    split = next(
        (a for a in arguments if type(a) is str and a.isidentifier() and len(a) < 12), None
    )
    receiver = arguments[0] if fetcher.is_method and arguments else None
    is_evaluating = not (sys.modules["torch"].is_grad_enabled() or NOT_TRAINING.search(split or ""))
    key = process.pid, split, id(receiver), is_evaluating
    if key not in _this_thread.epochs:
        name = fetcher.function.name
        if receiver is not None:
            name = f"{suggested_name(receiver)}.{name.rpartition('.')[2]}"
        if is_evaluating and not NOT_TRAINING.search(name):
            split = f"{split}, no_grad" if split else "no_grad"
        epoch = process.begin_epoch(fetcher.function, f"{name}({split})" if split else name)
        epoch.owner.is_a_function = True
        epoch.begun()
        _this_thread.epochs[key] = epoch
    return _this_thread.epochs[key]
