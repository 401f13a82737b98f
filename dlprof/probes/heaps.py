"""The largest collection of Python objects in a dataset, which forked workers copy by reading."""

import sys
from itertools import islice
from types import FunctionType
from typing import Any

import numpy as np

from dlprof.probes.guard import quietly
from dlprof.probes.holdings import made_at
from dlprof.probes.search import children, fields, first_items, reachable
from dlprof.records import schema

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
    if frame := quietly(made_at, type(holder), largest["name"].rpartition(".")[2], COLLECTS):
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
    """Of the objects' own memory. Reading an array or a long text writes only to its first page."""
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
