"""Sorts the objects that a dataset reaches by how a change to one would show."""

import datetime
import decimal
import enum
import gc
import inspect
import logging
import re
import socket
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import PurePath
from types import (
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch

from dlprof.fixes.state.attributes import is_a_global_generator, without_clients
from dlprof.instrument.objects.walk import MAX_ITEMS, fields, is_a

SCALARS = (str, bytes, int, float, bool, type(None))
CONSTANTS = (
    *(*SCALARS, complex, range, slice, enum.Enum, PurePath, re.Pattern, decimal.Decimal, CodeType),
    *(datetime.date, datetime.timedelta, np.generic, np.dtype, np.ufunc, torch.dtype, torch.device),
)
# What they hold does not reach a sample.
BYSTANDERS = (logging.Logger, type(threading.Lock()), type(threading.RLock()))
# The garbage collector sees all of their state.
TRANSPARENT = (tuple, list, dict, set, frozenset, deque, partial, SimpleNamespace)
REFERENCES = (MethodType, CellType, MappingProxyType, staticmethod, classmethod, property)


View = Callable[[], list[Any]]  # gives the parts of an object that count


def is_constant(value: Any) -> bool:
    kind = type(value)
    return (
        issubclass(kind, CONSTANTS + BYSTANDERS)
        or is_a_global_generator(value)
        or (kind.__module__.startswith(("pyarrow", "torch._ops", "typing")))
    )


def are_constant(items: list[Any]) -> bool:
    while items:
        kinds = set(map(type, items))
        if not all(issubclass(kind, CONSTANTS) or _is_a_plain_tuple(kind) for kind in kinds):
            return False
        if kinds != {tuple}:
            is_nested = any(issubclass(kind, tuple) for kind in kinds)
            items = [each for each in items if isinstance(each, tuple)] if is_nested else []
        items = list(chain.from_iterable(items))
    return True


def _is_a_plain_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and not kind.__dictoffset__


def is_long(collection: Any) -> bool:
    """Return whether `collection` is too long to walk. Lists of datasets or steps never are."""
    if type(collection).__module__ not in ("builtins", "collections"):
        return len(gc.get_referents(collection)) > MAX_ITEMS and not fields(collection)
    first = next(iter(collection), None)
    return len(collection) > MAX_ITEMS and not (is_a(first, "Dataset") or callable(first))


def is_transparent(kind: Any) -> bool:
    """Return whether `kind` has no native state that the garbage collector cannot see."""
    if kind in REFERENCES or issubclass(kind, TRANSPARENT):
        return True
    slots = sum(inspect.ismemberdescriptor(e) for base in kind.__mro__ for e in vars(base).values())
    room = object.__basicsize__ + (slots + 2) * tuple.__itemsize__  # also for a dict and weakrefs
    has_attributes = kind.__new__ is object.__new__ or "__dict__" in dir(kind)
    return has_attributes and kind.__basicsize__ <= room


def library_view(value: Any) -> View | None:
    """Return a `View` of a library object whose state is hidden or changes on reading, or None."""
    kind = type(value)
    if kind.__module__.startswith("pandas"):
        if is_a(value, "NDFrame"):
            return lambda: [*(block.values for block in value._mgr.blocks), *value._mgr.axes]
        if is_a(value, "ExtensionArray"):
            names = ("_ndarray", "_pa_array", "_data", "_mask")
            return lambda: [getattr(value, name, None) for name in names]
        return list  # an index, which cannot change
    if kind.__module__.startswith("omegaconf"):
        return lambda: [fields(value).get(name) for name in ("_content", "_val", "_parent")]
    if kind.__module__ == "tokenizers" and kind.__name__ == "Tokenizer":
        parts = ("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor")
        return lambda: [value.get_vocab_size(), *(repr(getattr(value, each)) for each in parts)]
    if is_a(value, "PreTrainedTokenizerBase"):  # each call sets up the native one inside it anew
        passing = ("_tokenizer", "deprecation_warnings", "cache", "_in_target_context_manager")
        return lambda: (
            [each for name, each in vars(value).items() if name not in passing]
            + ([value._tokenizer.get_vocab_size()] if "_tokenizer" in vars(value) else [])
        )
    if kind is weakref.ref:
        return lambda: [value()]
    if kind is threading.local:
        return lambda: list(without_clients(vars(value)).values())
    return None


def has_a_socket(client: Any) -> bool:
    """Return whether `client` has an open socket, on which forked workers would mix up replies."""
    level, seen = [client], set[int]()
    for _ in range(16):
        new = {id(each): each for each in level if id(each) not in seen}
        level, seen = list(new.values()), seen | new.keys()
        if any(issubclass(type(each), socket.socket) and each.fileno() >= 0 for each in level):
            return True
        shared = (ModuleType, type, FunctionType, *BYSTANDERS)
        level = gc.get_referents(*(each for each in level if not issubclass(type(each), shared)))
    return False
