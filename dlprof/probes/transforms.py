"""Finds the transforms that a dataset applies, and makes each one a stage."""

import functools
import types
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from dlprof.probes.search import fields, is_a, is_step, reachable, step_list
from dlprof.probes.stages import current


class TimedStep:
    """Stands in for a transform. It has its attributes and class, and pickles as it."""

    __slots__ = ("_dlprof_name", "_dlprof_step")
    _dlprof_name: str
    _dlprof_step: Callable[..., Any]

    def __init__(self, step: Callable[..., Any], name: str) -> None:
        object.__setattr__(self, "_dlprof_step", step)
        object.__setattr__(self, "_dlprof_name", name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        stopwatch = current.stopwatch
        if stopwatch is None:
            return self._dlprof_step(*args, **kwargs)
        stopwatch.enter(self._dlprof_name)
        try:
            return self._dlprof_step(*args, **kwargs)
        finally:
            stopwatch.leave()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._dlprof_step)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dlprof_step, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dlprof_step, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return next, (iter([self._dlprof_step]),)

    def __eq__(self, other: object) -> bool:
        return bool(self._dlprof_step == _unwrapped(other))

    def __hash__(self) -> int:
        return hash(self._dlprof_step)

    def __repr__(self) -> str:
        return repr(self._dlprof_step)


def watch_transforms(roots: list[Any], undo: ExitStack) -> list[TimedStep]:
    """Time every transform that can be reached from `roots`, and return those not timed before."""
    timed = []
    for holder, is_transform in list(reachable(roots)):
        attributes = fields(holder)
        if steps := step_list(holder):
            timed += _wrap_list(attributes, steps, undo)
        elif is_a(holder, "Sequential") and is_transform:
            timed += _wrap_items(attributes["_modules"], list(attributes["_modules"]), undo)
        if not callable(holder):
            lone = [key for key, value in attributes.items() if _is_lone_transform(key, value)]
            timed += _wrap_items(attributes, lone, undo)
    return timed


def bypass_transforms(dataset: Any) -> bool:
    """Make the dataset's transforms return what they are given, for good. False if it has none."""
    timed = watch_transforms([dataset], ExitStack())
    for step in timed:
        object.__setattr__(step, "_dlprof_step", _unchanged)
    return bool(timed)


def _unchanged(*args: Any, **kwargs: Any) -> Any:
    return args[0] if len(args) == 1 else args or kwargs


def _is_lone_transform(name: str, value: Any) -> bool:
    is_named = name in ("transform", "target_transform", "mapper")
    is_container = step_list(value) or hasattr(type(value), "__getitem__")
    return is_named and is_step(value) and not is_container


def _unwrapped(step: Any) -> Any:
    return step._dlprof_step if type(step) is TimedStep else step


def _wrap_list(attributes: dict[str, Any], name: str, undo: ExitStack) -> list[TimedStep]:
    steps = attributes[name]
    editable = steps if type(steps) is list else list(steps)
    timed = _wrap_items(editable, list(range(len(steps))), undo)
    if timed and editable is not steps:
        attributes[name] = tuple(editable)
        undo.callback(attributes.__setitem__, name, steps)
    return timed


def _wrap_items(container: Any, keys: list[Any], undo: ExitStack) -> list[TimedStep]:
    times_named: Counter[str] = Counter()
    timed = []
    for key in keys:
        step = _unwrapped(container[key])
        name = _name_of(step)
        times_named[name] += 1
        if step is container[key] and not hasattr(type(step), "__getitem__"):
            nth = times_named[name]
            container[key] = TimedStep(step, name if nth == 1 else f"{name} #{nth}")
            timed.append(container[key])
    if timed:
        undo.callback(_unwrap_items, container)
    return timed


def _unwrap_items(container: Any) -> None:
    for key in list(container) if isinstance(container, dict) else range(len(container)):
        container[key] = _unwrapped(container[key])


def _name_of(step: Any) -> str:
    if isinstance(step, functools.partial):
        return _name_of(step.func)
    is_function = isinstance(
        step, types.FunctionType | types.MethodType | types.BuiltinFunctionType
    )
    return str(step.__name__ if is_function else type(step).__name__)
