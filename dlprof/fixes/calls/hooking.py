"""Routes the calls of a function to a fix, however the function was imported. Use it in workers."""

import functools
import gc
import inspect
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CellType, CodeType, FrameType, FunctionType
from typing import Any

from dlprof.instrument.core.hooks import Wrap, for_good, hook, intercept_once, unhooked
from dlprof.instrument.objects.walk import fields
from dlprof.system.code_owners import Owner, owner_of

_routed: set[tuple[str, Wrap]] = set()


def find(path: str) -> tuple[Any, str] | None:
    """Return the holder and the name of `module:attribute`, or None. It imports nothing."""
    module, _, dotted = path.partition(":")
    *steps, name = dotted.split(".")
    holder: Any = sys.modules.get("numpy.lib._npyio_impl") if module.endswith(".npyio") else None
    holder = holder or sys.modules.get(module)
    for step in steps:
        holder = getattr(holder, "__dict__", {}).get(step)
    return (holder, name) if name in getattr(holder, "__dict__", {}) else None


def function_at(path: str) -> Any:
    """Return the innermost function at `module:attribute`, without any decorators, or None."""
    if not (place := find(path)):
        return None
    found = vars(place[0])[place[1]]
    found = getattr(found, "__func__", found)
    return inspect.unwrap(found, stop=lambda each: unhooked(each) is not each)


def file_of(path: str) -> str:
    return str(unhooked(function_at(path)).__code__.co_filename)


def route(path: str, wrap: Wrap, is_everywhere: bool = True) -> None:
    """Wrap the function at `module:attribute`, if that has been imported.

    Unless it `is_everywhere`, a native one is wrapped only in its module, which is quicker.
    """
    if (path, wrap) in _routed or not (place := find(path)):
        return
    _routed.add((path, wrap))
    if type(function_at(path)) is FunctionType:
        intercept_once(function_at(path), wrap)
    elif isinstance(place[0], type):
        hook(*place, wrap, for_good)
    else:
        is_held_elsewhere = is_everywhere and _is_held_elsewhere(*place)
        _replace_native(*place, function_at(path), wrap, is_held_elsewhere)


class _Calling(functools.partial[Any]):
    """Calls the function itself, even after every other reference to that has been replaced."""


class _NativeStandIn:
    """Like a native function, and unlike one of Python's, it is not bound when a class holds it."""

    __slots__ = ("__weakref__", "__wrapped__", "_call")

    def __init__(self, native: Any, call: Any) -> None:
        self.__wrapped__, self._call = native, call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> Any:
        return self.__wrapped__.__reduce__()

    def __deepcopy__(self, _memo: Any = None) -> Any:
        return self

    __copy__ = __deepcopy__


def _is_held_elsewhere(module: Any, name: str) -> bool:
    """Return whether a native function has more references than the module's least used one."""
    space = vars(module)
    natives = [each for each in space if type(space[each]) is BuiltinFunctionType]
    counts = {each: sys.getrefcount(space[each]) for each in natives}
    return name not in counts or counts[name] > min(counts.values())


def _replace_native(
    module: Any, name: str, native: Any, wrap: Wrap, is_held_elsewhere: bool
) -> None:
    """A native function cannot be edited, so each reference to it is replaced."""
    held = vars(module)[name]  # which may be a hook around it
    stand_in = _NativeStandIn(native, wrap(_Calling(held)))
    setattr(module, name, stand_in)
    if is_held_elsewhere:  # the search is slow
        is_frozen = gc.get_freeze_count()
        gc.unfreeze()  # or it would miss them
        ours = set(map(id, getattr(held, "__closure__", None) or ()))
        for holder in gc.get_referrers(native, held):
            if id(holder) not in ours:
                _replace_in(holder, {id(native), id(held)}, stand_in)
        if is_frozen:
            gc.freeze()


def _replace_in(holder: Any, old: set[int], new: Any) -> None:
    """Replace the objects with these ids in a dict, an instance, a cell, a partial or defaults."""
    if type(holder) is functools.partial and id(holder.func) in old:
        holder.__setstate__((new, holder.args, holder.keywords, vars(holder)))  # type: ignore[attr-defined]
    elif type(holder) is CellType:
        holder.cell_contents = new
    elif type(holder) is tuple:
        for function in gc.get_referrers(holder):
            if type(function) is FunctionType and function.__defaults__ is holder:
                function.__defaults__ = tuple(new if id(each) in old else each for each in holder)
    space = holder if type(holder) is dict else fields(holder)
    names = [name for name, value in space.items() if id(value) in old and name != "__wrapped__"]
    owners = gc.get_referrers(space) if names and "__module__" in space else ()
    if kind := next((each for each in owners if isinstance(each, type)), None):
        for name in names:
            setattr(kind, name, new)
    else:
        space.update(dict.fromkeys(names, new))


@dataclass
class CallTimes:
    """How a function was called while some samples were read."""

    took_s: float = 0.0
    arguments: list[Hashable] = field(default_factory=list)  # of each call
    callers: set[CodeType] = field(default_factory=set)  # direct or not


def costly_functions(
    read: Callable[[], object], share: float, summarize: Callable[[FrameType], Hashable] = type
) -> dict[str, CallTimes]:
    """Return, by path, the functions that take at least this share of `read`, costliest first."""
    times: dict[CodeType, CallTimes] = defaultdict(CallTimes)
    stack: list[tuple[CodeType, float]] = []

    def profile(frame: FrameType, event: str, _: Any) -> None:
        if event == "call":
            if len((own := times[frame.f_code]).arguments) < 256:
                own.arguments.append(summarize(frame))
            stack.append((frame.f_code, time.perf_counter()))
        elif event == "return" and stack:
            code, began = stack.pop()
            times[code].took_s += time.perf_counter() - began
            if len(times[code].arguments) < 3:
                times[code].callers.update(each for each, _ in stack)

    began = time.perf_counter()
    sys.setprofile(profile)
    try:
        read()
    finally:
        sys.setprofile(None)
    least_s = share * (time.perf_counter() - began)
    codes = [
        code
        for code, own in times.items()
        if own.took_s >= least_s
        and not code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE)
        if owner_of(code.co_filename) is not Owner.DLPROF
    ]
    found = {}
    for function in gc.get_referrers(*codes) if codes else ():
        if type(function) is FunctionType and function.__code__ in codes:
            module = function.__globals__.get("__name__", "").replace("__mp_main__", "__main__")
            with suppress(ValueError):  # its decorators wrap each other in a loop
                if unhooked(function_at(path := f"{module}:{function.__qualname__}")) is function:
                    found[path] = times[function.__code__]
    return dict(sorted(found.items(), key=lambda each: -each[1].took_s))
