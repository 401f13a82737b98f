"""`dlprof watch --fetch NAME`: times a function as if each call fetched a batch."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from time import monotonic
from types import FrameType, FunctionType
from typing import Any

from dlprof.probes.guard import safely
from dlprof.probes.in_place import intercept

# Looking for the function slows Python code down, so a mistyped name must not do so for ever.
SEARCH_S = 600.0


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.epochs: dict[str, Any] = {}  # by process id and the loader's name


_this_thread = _ThisThread()


def attach(name: str) -> None:
    """The function may not be defined yet, so calls are traced until its first."""
    wanted, deadline = name.rpartition(".")[2], monotonic() + SEARCH_S
    calls = 0

    def trace(frame: FrameType, _event: str, _argument: Any) -> Any:
        nonlocal calls
        calls += 1
        if frame.f_code.co_name == wanted and safely(_is_named, frame, name):
            sys.settrace(None)
            return safely(_take_over, frame, name)
        if not calls % 4096 and monotonic() > deadline:
            sys.settrace(None)
        return None

    if sys.gettrace() is None:
        sys.settrace(trace)


def _is_named(frame: FrameType, name: str) -> bool:
    """Such as `get_batch`, `data.get_batch` or `Loader.next`. A bare name is not a library's."""
    if "." not in name:
        return "-packages" not in frame.f_code.co_filename
    owner = name.split(".")[-2]
    owners = [
        frame.f_globals.get("__name__", "").rpartition(".")[2],
        *(kind.__name__ for kind in _classes(frame)),
    ]
    return owner in owners


def _classes(frame: FrameType) -> tuple[type, ...]:
    names = frame.f_code.co_varnames[: min(1, frame.f_code.co_argcount)]
    return type(frame.f_locals[names[0]]).__mro__ if names else ()


def _take_over(frame: FrameType, name: str) -> Any:
    """Step into the function, which stays the same object, and time this first call."""
    code = frame.f_code
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise RuntimeError(f"--fetch needs a function that returns a batch, and {name} yields")
    holders = (frame.f_globals, *map(vars, _classes(frame)))
    held = (inspect.unwrap(holder[code.co_name]) for holder in holders if code.co_name in holder)
    function = next((f for f in held if type(f) is FunctionType and f.__code__ is code), None)
    if function is None:
        raise RuntimeError(f"--fetch needs a module's function or a method, and {name} is neither")
    intercept(function, functools.partial(_timed, name=name), ExitStack())
    epoch = _epoch_for(
        name, [frame.f_locals[each] for each in code.co_varnames[: code.co_argcount]]
    )
    asked = epoch.asking()

    def on_return(_frame: FrameType, event: str, value: Any) -> Any:
        if event == "return":
            sys.settrace(None)
            safely(epoch.got, value, asked)
        return on_return

    frame.f_trace_lines = False
    sys.settrace(lambda *_: None)  # a frame's own tracer runs only while there is a global one
    return on_return


def _timed(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    def timed(*args: Any, **kwargs: Any) -> Any:
        epoch = safely(_epoch_for, name, [*args, *kwargs.values()])
        asked = epoch and safely(epoch.asking)
        batch = function(*args, **kwargs)
        if epoch and asked:
            safely(epoch.got, batch, asked)
        return batch

    return timed


def _epoch_for(name: str, arguments: list[Any]) -> Any:
    """`get_batch("train")` and `get_batch("val")` are two loaders, each with one long epoch."""
    from dlprof.watching.process import Process  # and so torch

    split = next(
        (a for a in arguments if type(a) is str and a.isidentifier() and len(a) < 12), None
    )
    name, process = f"{name}({split})" if split else name, Process.current()
    key = f"{process.pid} {name}"
    if key not in _this_thread.epochs:
        epoch = _this_thread.epochs[key] = process.begin_epoch(name, None)
        epoch.begun()
    return _this_thread.epochs[key]
