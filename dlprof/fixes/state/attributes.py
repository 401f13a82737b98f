"""Decides what counts as an object's state. Network clients and global generators do not."""

import functools
import inspect
import random
import re
import threading
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch

from dlprof.instrument.objects.walk import MAX_ITEMS, fields, slots

# Network clients hold no data, and threads may share them. What they fetch is watched instead.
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
    """Drop network clients, and the None or empty values that a worker may replace with one."""
    return {name: value for name, value in values.items() if not _is_client_or_empty(value)}


def _is_client_or_empty(value: Any) -> bool:
    kind: Any = type(value)
    if kind is dict:  # of clients, by process
        return len(value) <= MAX_ITEMS and all(map(is_a_client, map(type, value.values())))
    if kind is threading.local:
        return not without_clients(vars(value))
    return value is None or is_a_client(kind)


@functools.lru_cache(1024)
def is_a_client(kind: Any) -> bool:
    return any(CLIENTS.match(str(base.__module__)) for base in kind.__mro__)


TORCHS_DRAWS = (
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "normal"),
    *("bernoulli", "multinomial", "poisson", "binomial", "_standard_gamma", "_sample_dirichlet"),
    *("dropout", "manual_seed", "seed", "get_rng_state", "set_rng_state"),
)
TENSORS_DRAWS = (
    *("uniform_", "normal_", "random_", "bernoulli", "bernoulli_", "multinomial", "exponential_"),
    *("geometric_", "cauchy_", "log_normal_"),
)


def is_a_global_generator(value: Any) -> bool:
    return any(value is e for e in (random._inst, np.random.mtrand._rand, torch.default_generator))


def is_a_native_draw(value: Any) -> bool:
    kind = type(value)
    if kind is MethodType and type(value.__func__) is FunctionType:
        return False
    is_torchs = kind is BuiltinFunctionType and value.__module__ == "torch"
    if is_torchs and value.__name__ in TORCHS_DRAWS:
        return True
    return kind in (MethodType, BuiltinFunctionType) and is_a_global_generator(value.__self__)
