"""The attributes of an object that count as its state. Network clients do not."""

import functools
import inspect
import re
import threading
from typing import Any

import numpy as np

from dlprof.probes.search import MAX_ITEMS, fields, slots

# They hold no data, and may be used by several threads. What they fetch is watched instead.
CLIENTS = re.compile(
    r"(botocore\.(client|session)|boto3\.session|requests\.sessions|urllib3\.poolmanager|httpx2?"
    r"|obstore\._?store|fsspec\.asyn|google\.cloud\.storage|azure\.storage\.blob)(\.|$)"
)
NEVER_READING = ("__init__", "__repr__", "__str__", "__getstate__", "__setstate__", "__del__")


def has_only_attributes(kind: Any) -> bool:
    return kind.__new__ is object.__new__


def attributes_of(value: Any) -> dict[str, Any]:
    return without_clients(fields(value) | slots(value))


def members_of(kind: type, is_a_dataset: bool) -> dict[str, Any]:
    """Return the methods and class attributes that a sample may depend on."""
    return {
        name: value
        for name, value in sorted(vars(kind).items())
        if inspect.isfunction(value) or not name.startswith(("__", "_abc"))
        if not (is_a_dataset and name in NEVER_READING)
        if not (inspect.ismemberdescriptor(value) or type(value).__name__ == "_tuplegetter")
    }


def base_of(array: Any) -> Any:
    """Return the object whose memory an array is a view of."""
    while isinstance(array, np.ndarray) and array.base is not None:
        array = array.base
    return array


def without_clients(values: dict[str, Any]) -> dict[str, Any]:
    """A client is often None, or absent, until a worker makes it."""
    return {name: value for name, value in values.items() if not _is_idle(value)}


def _is_idle(value: Any) -> bool:
    kind: Any = type(value)
    if kind is dict:  # of clients, by process
        return len(value) <= MAX_ITEMS and all(map(is_a_client, map(type, value.values())))
    if kind is threading.local:
        return not without_clients(vars(value))
    return value is None or is_a_client(kind)


@functools.lru_cache(1024)
def is_a_client(kind: Any) -> bool:
    return any(CLIENTS.match(str(base.__module__)) for base in kind.__mro__)
