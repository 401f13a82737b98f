"""`dlprof watch --fetch NAME`: times a function as if each call fetched a batch."""

import atexit
import functools
import inspect
import sys
from collections.abc import Callable
from time import monotonic
from types import FrameType
from typing import Any

# Looking for the function slows Python code down, so a mistyped name must not do so for ever.
SEARCH_S = 600.0


def attach(name: str) -> None:
    """The function may not be defined yet, so calls are traced until its first."""
    wanted, deadline = name.rpartition(".")[2], monotonic() + SEARCH_S
    calls = 0

    def trace(frame: FrameType, _event: str, _argument: Any) -> Any:
        nonlocal calls
        calls += 1
        if frame.f_code.co_name == wanted and _is_named(frame, name):
            sys.settrace(None)
            return _take_over(frame, name)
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
    """Replace the function wherever a module or a class holds it, and time this first call."""
    from dlprof.watching.loaders import harmlessly

    with harmlessly():
        code, replaced = frame.f_code, 0
        if code.co_flags & inspect.CO_GENERATOR:
            raise RuntimeError(f"--fetch needs a function that returns a batch, and {name} yields")
        for holder in (*_classes(frame), *list(sys.modules.values())):
            found: Any = getattr(holder, "__dict__", {}).get(code.co_name)
            is_it = getattr(inspect.unwrap(found), "__code__", None) is code
            if is_it and not hasattr(found, "dlprof_timed"):
                setattr(holder, code.co_name, _timed(found, name))
                replaced += 1
        if not replaced:
            raise RuntimeError(
                f"--fetch needs a module's function or a method, and {name} is neither"
            )
        arguments = [frame.f_locals[each] for each in code.co_varnames[: code.co_argcount]]
        finish = _begin(name, arguments)

        def on_return(_frame: FrameType, event: str, value: Any) -> Any:
            if event == "return":
                sys.settrace(None)
                finish(value)
            return on_return

        frame.f_trace_lines = False
        sys.settrace(lambda *_: None)  # a frame's own tracer runs only while there is a global one
        return on_return
    return None


def _timed(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def timed(*args: Any, **kwargs: Any) -> Any:
        finish = _begin(name, [*args, *kwargs.values()])
        batch = function(*args, **kwargs)
        finish(batch)
        return batch

    timed.dlprof_timed = True  # type: ignore[attr-defined]
    return timed


def _begin(name: str, arguments: list[Any]) -> Callable[[Any], None]:
    """`get_batch("train")` and `get_batch("val")` are two loaders."""
    from dlprof.watching.loaders import harmlessly
    from dlprof.watching.observer import Process

    split = next(
        (a for a in arguments if type(a) is str and a.isidentifier() and len(a) < 12), None
    )
    with harmlessly():
        observer = Process.current().observer(f"{name}({split})" if split else name)
        if not observer.passes:
            observer.follow(None)
            atexit.register(observer.end_epoch, is_complete=False)
        asked = observer.asking()

        def finish(batch: Any) -> None:
            with harmlessly():
                observer.got(batch, asked)

        return finish
    return lambda _batch: None
