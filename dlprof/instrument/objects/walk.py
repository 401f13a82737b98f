"""Walks the objects reachable from a dataset, without running any of their code."""

import functools
import re
import types
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

STEP_LISTS = ("transforms", "transform", "_transforms", "augmentations", "augs", "ops", "steps")
TRANSFORM_NAME = re.compile(r"transform|aug|tfm|mapper|preprocess", re.IGNORECASE)
# The search never opens a long list, whose items a forked worker would have to copy.
MAX_ITEMS = 64
MAX_OBJECTS = 20_000
MAX_DEPTH = 10
GENERATORS = ("Random", "RandomState", "Generator")
# The last two get their __dict__ only when it is asked for, and then pickle differently.
NOT_LOOKED_INTO = (types.ModuleType, type, types.FunctionType, functools.partial, BaseException)


def reachable(roots: list[Any]) -> Iterator[tuple[Any, bool]]:
    """Yield the objects near the roots, each with whether a transform-like name led to it."""
    queue = deque((root, 0, False) for root in roots)
    seen: dict[int, Any] = {}
    while queue and len(seen) < MAX_OBJECTS:
        item, depth, is_transform = queue.popleft()
        if id(item) in seen or depth > MAX_DEPTH:
            continue
        if is_a(item, "Module") and not (is_transform or step_list(item)):
            continue  # a model, not a transform
        seen[id(item)] = item
        yield item, is_transform
        for name, child in children(item):
            if type(child) not in (str, bytes, int, float, bool, type(None)):
                queue.append((child, depth + 1, is_transform or bool(TRANSFORM_NAME.search(name))))


def children(item: Any) -> list[tuple[str, Any]]:
    kind = type(item)
    if issubclass(kind, types.ModuleType | type):
        return []
    if kind in (list, tuple):
        is_short = len(item) <= MAX_ITEMS or is_a(item[0], "Dataset")
        return [("", child) for child in item] if is_short else []
    if issubclass(kind, dict):
        pairs = dict.items(item) if dict.__len__(item) <= MAX_ITEMS else ()
        return [(str(key), child) for key, child in pairs]
    if kind is functools.partial:
        return [("", item.func), ("", item.args), ("", item.keywords)]
    if kind is types.MethodType:
        return [("", item.__self__), ("", item.__func__)]
    if kind is types.FunctionType:
        # Module-level transforms, generators and data that the function uses.
        used = [(name, item.__globals__.get(name)) for name in item.__code__.co_names]
        decorated = [("", getattr(item, "__wrapped__", None))]
        return [(name, value) for name, value in used if _is_sought(value)] + decorated
    inherited = [
        (name, value)
        for base in kind.__mro__[:-1]
        for name, value in vars(base).items()
        if name in ("__getitem__", "__getitems__", "__iter__", "__call__") or _is_sought(value)
    ]
    return [(str(name), value) for name, value in fields(item).items()] + inherited


def fields(item: Any) -> dict[str, Any]:
    """Return an object's instance attributes, without running its own `__getattr__`."""
    if issubclass(type(item), NOT_LOOKED_INTO):
        return {}
    try:
        found = object.__getattribute__(item, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return found if type(found) is dict else {}


def slots(item: Any) -> dict[str, Any]:
    """Return the attributes stored in `__slots__`, which `fields` misses."""
    found = {}
    for base in type(item).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is types.MemberDescriptorType:
                with suppress(AttributeError):  # it is not set
                    found[name] = slot.__get__(item)
    return found


def first_items(collection: Any, count: int) -> list[Any]:
    """Return the first `count` items. Bypass overrides, which may load data or use randomness."""
    kind = type(collection)
    if issubclass(kind, dict):
        return list(islice(dict.values(collection), count))
    base: Any = next((each for each in (list, tuple, set) if issubclass(kind, each)), None)
    return list(islice(base.__iter__(collection) if base else collection, count))


def pipeline_stages(item: Any) -> list[Any]:
    """Return a WebDataset's stages. A `pipeline` that is no list may be data, so it is ignored."""
    stages = fields(item).get("pipeline")
    return stages if type(stages) is list else []


def step_list(item: Any) -> str | None:
    """Return the name of the attribute that lists the members of a Compose or the like."""
    found = fields(item)
    for name in STEP_LISTS:
        steps = found.get(name)
        if type(steps) in (list, tuple) and steps and all(map(is_step, steps)):
            return name
    return None


def is_step(value: Any) -> bool:
    return callable(value) and not issubclass(type(value), type)


def is_a(item: Any, class_name: str) -> bool:
    return any(base.__name__ == class_name for base in type(item).__mro__)


def _is_sought(value: Any) -> bool:
    is_large = type(value) in (list, dict) and len(value) > MAX_ITEMS
    return is_large or bool(step_list(value)) or type(value).__name__ in GENERATORS
