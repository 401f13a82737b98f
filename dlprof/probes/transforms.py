"""Finds the transforms that a dataset applies, and makes each one a stage."""

import functools
import re
import types
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from dlprof.probes.stages import current

STEP_LISTS = ("transforms", "_transforms", "augmentations", "augs", "ops", "steps")
TRANSFORM_NAME = re.compile(r"transform|aug|tfm|mapper|preprocess", re.IGNORECASE)
# The search never opens a long list, whose items a forked worker would have to copy.
MAX_ITEMS = 64
MAX_OBJECTS = 20_000
MAX_DEPTH = 10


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
    for holder, is_transform in list(_reachable(roots)):
        fields = _fields(holder)
        if steps := _step_list(holder):
            timed += _wrap_list(fields, steps, undo)
        elif _is_a(holder, "Sequential") and is_transform:
            timed += _wrap_items(fields["_modules"], list(fields["_modules"]), undo)
        if not callable(holder):
            lone = [key for key, value in fields.items() if _is_lone_transform(key, value)]
            timed += _wrap_items(fields, lone, undo)
    return timed


def bypass_transforms(dataset: Any) -> bool:
    """Make the dataset's transforms return what they are given, for good. False if it has none."""
    timed = watch_transforms([dataset], ExitStack())
    for step in timed:
        object.__setattr__(step, "_dlprof_step", _unchanged)
    return bool(timed)


def _unchanged(*args: Any, **kwargs: Any) -> Any:
    return args[0] if len(args) == 1 else args or kwargs


def _reachable(roots: list[Any]) -> Iterator[tuple[Any, bool]]:
    """Objects near the roots, and whether each was reached through a transform's name."""
    queue = deque((root, 0, False) for root in roots)
    seen: dict[int, Any] = {}
    while queue and len(seen) < MAX_OBJECTS:
        item, depth, is_transform = queue.popleft()
        item = _unwrapped(item)
        if id(item) in seen or depth > MAX_DEPTH:
            continue
        if _is_a(item, "Module") and not (is_transform or _step_list(item)):
            continue  # a model, not a transform
        seen[id(item)] = item
        yield item, is_transform
        for name, child in _children(item):
            if type(child) not in (str, bytes, int, float, bool, type(None)):
                queue.append((child, depth + 1, is_transform or bool(TRANSFORM_NAME.search(name))))


def _children(item: Any) -> list[tuple[str, Any]]:
    kind = type(item)
    if issubclass(kind, types.ModuleType | type):
        return []
    if kind in (list, tuple):
        is_short = len(item) <= MAX_ITEMS or _is_a(item[0], "Dataset")
        return [("", child) for child in item] if is_short else []
    if issubclass(kind, dict):
        pairs = dict.items(item) if dict.__len__(item) <= MAX_ITEMS else ()
        return [(str(key), child) for key, child in pairs]
    if kind is functools.partial:
        return [("", item.func), ("", item.args), ("", item.keywords)]
    if kind is types.MethodType:
        return [("", item.__self__), ("", item.__func__)]
    if kind is types.FunctionType:
        # Module-level transforms that the function uses.
        used = [(name, item.__globals__.get(name)) for name in item.__code__.co_names]
        decorated = [("", getattr(item, "__wrapped__", None))]
        return [(name, value) for name, value in used if _step_list(value)] + decorated
    inherited = [
        (name, value)
        for base in kind.__mro__[:-1]
        for name, value in vars(base).items()
        if name in ("__getitem__", "__getitems__", "__iter__", "__call__") or _step_list(value)
    ]
    return [(str(name), value) for name, value in _fields(item).items()] + inherited


def _fields(item: Any) -> dict[str, Any]:
    """Instance attributes, without running the object's own `__getattr__`."""
    if issubclass(type(item), types.ModuleType | type | types.FunctionType):
        return {}
    try:
        fields = object.__getattribute__(item, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return fields if type(fields) is dict else {}


def _step_list(item: Any) -> str | None:
    """The attribute that holds the members of a Compose, or of anything like one."""
    fields = _fields(item)
    for name in STEP_LISTS:
        steps = fields.get(name)
        if type(steps) in (list, tuple) and steps and all(map(_is_step, steps)):
            return name
    return None


def _is_step(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


def _is_lone_transform(name: str, value: Any) -> bool:
    is_named = name in ("transform", "target_transform", "mapper")
    is_container = _step_list(value) or hasattr(type(value), "__getitem__")
    return is_named and _is_step(value) and not is_container


def _is_a(item: Any, class_name: str) -> bool:
    return any(base.__name__ == class_name for base in type(item).__mro__)


def _unwrapped(step: Any) -> Any:
    return step._dlprof_step if type(step) is TimedStep else step


def _wrap_list(fields: dict[str, Any], name: str, undo: ExitStack) -> list[TimedStep]:
    steps = fields[name]
    editable = steps if type(steps) is list else list(steps)
    timed = _wrap_items(editable, list(range(len(steps))), undo)
    if timed and editable is not steps:
        fields[name] = tuple(editable)
        undo.callback(fields.__setitem__, name, steps)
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
