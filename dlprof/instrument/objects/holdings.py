"""Lists what a dataset holds, in its objects, classes and modules, and finds the largest part."""

import re
import sys
from collections.abc import Iterator
from itertools import islice
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from dlprof.instrument.core.guard import quietly
from dlprof.instrument.core.source import assignments
from dlprof.instrument.objects.walk import children, fields, first_items, reachable
from dlprof.records import schema
from dlprof.system.code_owners import is_installed, is_library

ENTRY_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")


class Holding(NamedTuple):
    owner: type | None  # None for a module's variable
    attribute: str
    value: Any

    @property
    def name(self) -> str:
        return f"{self.owner.__name__}.{self.attribute}" if self.owner else self.attribute


def holdings(roots: list[Any]) -> Iterator[Holding]:
    """Yield the attributes of reachable objects, and the user's class and module variables.

    The items of a short list or dict are yielded too, under the container's name.
    """
    kinds: dict[type, None] = {}
    modules: dict[int, dict[str, Any]] = {}
    for holder, _ in reachable(roots):
        if type(holder) is FunctionType and not is_library(holder.__code__.co_filename):
            modules[id(holder.__globals__)] = holder.__globals__
        kinds |= dict.fromkeys(type(holder).__mro__)
        for attribute, value in list(fields(holder).items()):
            inner = children(value) if type(value) in (list, tuple, dict) else ()
            for each in (value, *(item for _, item in inner)):
                yield Holding(type(holder), str(attribute), each)
    for kind in kinds:
        module = sys.modules.get(kind.__module__)
        if getattr(module, "__file__", None) and not is_installed(kind):
            modules[id(vars(module))] = vars(module)
            for attribute, value in list(vars(kind).items()):
                yield Holding(kind, attribute, value.__func__ if _is_static(value) else value)
    for variables in modules.values():
        yield from (Holding(None, name, value) for name, value in list(variables.items()))


def names_used_per_sample(held: list[Holding], roots: list[Any]) -> set[str]:
    """Return the names in the user's functions that make a sample, following calls by name."""
    functions = [(each.attribute, each.value) for each in held if type(each.value) is FunctionType]
    names = {*ENTRY_METHODS, *(each.__name__ for each in roots if type(each) is FunctionType)}
    while called := [function for name, function in functions if name in names]:
        functions = [(name, function) for name, function in functions if name not in names]
        codes = [function.__code__ for function in called]
        for code in codes:
            codes += [each for each in code.co_consts if type(each) is CodeType]
            names.update(code.co_names)
    return names


def find_assignment(owner: type | None, attribute: str, like: str = "") -> schema.Frame | None:
    """Return the line that sets an attribute. Prefer `__init__`, then a match of `like`."""

    def order(line: schema.Frame) -> tuple[bool, bool]:
        return line["function"] != "__init__", not re.search(like, line["source"])

    return min(assignments(owner, attribute) if owner else [], key=order, default=None)


def _is_static(value: Any) -> bool:
    return type(value) in (staticmethod, classmethod)


MIN_ITEMS = 1000
ITEMS_WEIGHED = 8
DEPTH = 4
COLLECTS = r"list|dict|lines|json|sorted|= *[\[{]"


def largest_collection(dataset: Any) -> schema.Collection | None:
    found = [(each, None) for each in quietly(_weighed, "the dataset", dataset) or []]
    for holder, _ in quietly(lambda: list(reachable([dataset]))) or ():
        owner = "" if type(holder) is FunctionType else f"{type(holder).__name__}."
        for name, child in quietly(children, holder) or ():
            found += [(each, holder) for each in quietly(_weighed, owner + name, child) or []]
    if not found:
        return None
    largest, holder = max(found, key=lambda each: each[0]["bytes"])
    if frame := quietly(
        find_assignment, type(holder), largest["name"].rpartition(".")[2], COLLECTS
    ):
        largest["frame"] = frame
    return largest


def _weighed(name: str, value: Any) -> list[schema.Collection]:
    if type(value).__name__ == "DataFrame" and len(value) >= MIN_ITEMS:
        size = _size(
            value[:ITEMS_WEIGHED].select_dtypes(include=[np.object_]).to_numpy().ravel(), 2
        )
        return [
            {"name": name, "items": len(value), "bytes": round(size * len(value) / ITEMS_WEIGHED)}
        ]
    if _is_collection(value) and len(value) >= MIN_ITEMS:
        return [{"name": name, "items": len(value), "bytes": round(_size(value, DEPTH))}]
    return []


def _is_collection(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, list | tuple | dict) or (
        kind is np.ndarray and value.dtype.hasobject and value.ndim > 0
    )


def _size(value: Any, depth: int) -> float:
    """Estimate a value's memory. Count one page of an array or text, all that a read dirties."""
    if not _is_collection(value):
        inner = (
            sum(_size(each, depth - 1) for each in islice(fields(value).values(), 16))
            if depth
            else 0
        )
        is_shared = value is None or (type(value) is int and 0 <= value <= 256)
        return 0 if is_shared else min(sys.getsizeof(value), 4096) + inner
    items = first_items(value, ITEMS_WEIGHED if depth else 0)
    distinct = {id(item): item for item in items}.values()
    each = sum(_size(item, depth - 1) for item in distinct) / max(1, len(items))
    is_one_object_repeated = len(distinct) == 1 and len(value) > 1
    return min(sys.getsizeof(value), 4096) + (0 if is_one_object_repeated else each * len(value))
