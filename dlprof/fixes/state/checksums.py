"""Checksums an object with all the code and state that it reaches, to name it across processes.

A plan's fingerprint leaves out what may differ between runs. These checksums leave out nothing.
"""

import argparse
import ctypes
import functools
import inspect
import io
import json
import mmap
import os
import pickle
import re
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.data import Dataset, Subset

from dlprof.errors import first_line
from dlprof.fixes.state.attributes import (
    attributes_of,
    base_of,
    has_only_attributes,
    is_a_client,
    is_a_global_generator,
    is_a_native_draw,
    members_of,
    without_clients,
)
from dlprof.fixes.state.code_reading import (
    BY_ANY_NAME,
    MAIN_THREADS_OWN,
    UNREPEATABLE,
    WRITES_FILES,
    is_user_module,
    names_in,
    operands,
    users_imports,
    without_lines,
)
from dlprof.fixes.state.fingerprint import source_of
from dlprof.instrument.core.guard import is_from_signal_handler
from dlprof.instrument.core.hooks import keyword_defaults, unhooked
from dlprof.instrument.objects.walk import MAX_ITEMS, children, fields, is_a, reachable, step_list
from dlprof.system.code_owners import holds_libraries, is_installed, is_library


class TooLarge(Exception):
    pass


class Checksum:
    """A file for pickle to write to, which keeps only a running `sum`."""

    def __init__(self, empty_sum: Any, most_bytes: int) -> None:
        self.sum, self._room = empty_sum, most_bytes

    def write(self, data: Any) -> None:
        self._room -= memoryview(data).nbytes
        if self._room < 0:
            raise TooLarge
        self.sum.update(data.raw() if type(data) is pickle.PickleBuffer else data)


MOST_BYTES = 2 << 30
HEAP_TYPE = 1 << 9  # a flag of every class that is written in Python
# Flags of a script that differ between its ranks and runs. They count only if the code names them.
VOLATILE_FLAG = re.compile(
    r"rank|gpu|device|epoch|step|seed|lr|resume|out|save|log|port|url|name", re.I
)
CACHED_FUNCTION = type(functools.lru_cache(print))


class StatePart(NamedTuple):
    """The checksum of one part of a dataset, and any reasons why it cannot be relied on."""

    checksum: bytes = b""
    unreadable: str | None = None  # such as an open file, which threads must not share either
    unsteady: str | None = None  # it can change while the checksum stays
    unshareable: str | None = None  # what else would go wrong in threads


class _Unreadable(Exception):
    pass


class Describer:
    """Checksums objects by pickling descriptions of them, which are never unpickled."""

    def __init__(self, apart: dict[int, str], is_brief: bool, kind: type) -> None:
        self._apart, self._is_brief, self._datasets = apart, is_brief, kind.__mro__
        self._names: set[str] = set()  # that the user's code mentions
        self._takes_any_name = False

    def with_named_values(self, part: StatePart, spaces: list[Any]) -> StatePart:
        """Add to `part` the values that the code names in `spaces`. Read all the parts first."""
        size, whole = None, StatePart()
        while spaces and size != (len(spaces), len(self._names)):
            size = len(spaces), len(self._names)
            whole = self.part([self._named_in(each) for each in list(spaces)], spaces)
        return StatePart(
            part.checksum + whole.checksum,
            part.unreadable or whole.unreadable,
            part.unsteady or whole.unsteady,
            part.unshareable or whole.unshareable,
        )

    def _named_in(self, space: Any) -> Any:
        takes_all, is_flags = self._takes_any_name, type(space) is not ModuleType
        return self._held(
            {
                name: value
                for name, value in sorted(vars(space).items())
                if name in self._names
                or (takes_all and not name.startswith("__"))
                or (is_flags and not VOLATILE_FLAG.search(name))
            }
        )

    def part(self, value: Any, spaces: list[Any]) -> StatePart:
        """Checksum `value`. Append the user's modules and flags that it reaches to `spaces`."""
        file, reader = Checksum(xxhash.xxh3_128(), MOST_BYTES), self
        self._seen: dict[int, tuple[int, Any]] = {}
        self._reached = spaces
        self._unsteady: str | None = None
        self._unshareable: str | None = None

        class Pickler(pickle.Pickler):
            def reducer_override(self, each: Any) -> Any:
                described = NotImplemented if each is tuple else reader._described(each)
                return described if described is NotImplemented else (tuple, (described,))

        pickler = Pickler(file, protocol=5)
        pickler.fast = True  # equal values give equal bytes, whichever of them are one object
        try:
            pickler.dump(self._held({"": value}))
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            return StatePart(unreadable=_in_words(error))
        return StatePart(file.sum.digest(), None, self._unsteady, self._unshareable)

    def _held(self, values: dict[str, Any]) -> list[tuple[str, Any]]:
        return [
            (name, self._apart.get(id(value)) or self._shortened(value))
            for name, value in without_clients(values).items()
        ]

    def _shortened(self, value: Any) -> Any:
        is_a_collection = isinstance(value, list | tuple | dict | set) or is_a(value, "Records")
        if self._is_brief and is_a_collection and len(value) > MAX_ITEMS:
            return len(value)
        return sorted(map(repr, value)) if type(value) in (set, frozenset) else value

    def _described(self, value: Any) -> Any:
        kind: Any = type(value)
        if id(value) in self._apart:
            return (self._apart[id(value)],)
        if issubclass(kind, np.generic | os.PathLike):
            return (kind.__name__, str(value) if isinstance(value, os.PathLike) else value.item())
        if id(value) in self._seen:
            return ("again", self._seen[id(value)][0])
        self._seen[id(value)] = len(self._seen), value
        if is_a_client(kind) or is_a_global_generator(value):
            return (kind.__name__,)
        if is_a_native_draw(value):
            self._unshareable = (
                f"{value.__name__}() is imported by its name, so its draws cannot be kept in order"
            )
            return (value.__name__,)
        if _is_obstore_function(value):
            self._unsteady = f"obstore's {value.__name__}(), imported by its name"
            return (value.__name__,)
        if kind is FunctionType:
            return self._function(value)
        if "cython_function" in kind.__name__:
            return _stamp(value.__module__), value.__qualname__
        if kind is CACHED_FUNCTION:
            return value.__wrapped__, self._remembered(value)
        if kind.__module__ == "tokenizers" and kind.__name__ == "Tokenizer":
            return (value.get_vocab_size() if self._is_brief else _without_call_settings(value),)
        if kind is threading.local:
            return (self._held(vars(value)),)
        if kind is CodeType:
            return without_lines(value)
        if kind is MethodType:
            return value.__func__, value.__self__
        if kind in (staticmethod, classmethod, property, functools.cached_property):
            return tuple(getattr(value, name, None) for name in ("__func__", "fget", "func"))
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, ModuleType) and not is_user_module(value):
            return (_stamp(value.__name__),)
        if kind in (ModuleType, argparse.Namespace, SimpleNamespace):
            if all(value is not each for each in self._reached):
                self._reached.append(value)
            return (kind.__name__,)
        if issubclass(kind, torch.Tensor | np.ndarray):
            return self._array(value)
        if kind.__module__.startswith("multiprocessing."):
            self._unsteady = "a value that processes share"
            return (kind.__name__,)
        if issubclass(kind, io.IOBase):
            raise _Unreadable("an open file")
        is_of_the_pipeline = issubclass(kind, Dataset) or callable(value) or step_list(value)
        if has_only_attributes(kind) and (is_of_the_pipeline or not is_library_class(kind)):
            return kind, self._held(attributes_of(value))
        return NotImplemented

    def _function(self, function: FunctionType) -> Any:
        function = unhooked(function)
        inner = inspect.unwrap(function)
        code = getattr(inner, "__code__", None)
        if not code or (is_library(code.co_filename) and "<" not in function.__qualname__):
            return _stamp(function.__module__), function.__qualname__
        cells = {}
        for nth, cell in enumerate(function.__closure__ or ()):
            with suppress(ValueError):  # it is still empty
                cells[str(nth)] = cell.cell_contents
        given = self._held(cells), function.__defaults__, keyword_defaults(function), vars(function)
        if is_library((code := function.__code__).co_filename):
            return _stamp(function.__globals__.get("__name__")), code, given
        source = source_of(code)[0]
        self._takes_any_name |= bool(BY_ANY_NAME.search(source))
        if MAIN_THREADS_OWN.search(source):
            self._unshareable = f"{function.__name__}() uses signals, which only one thread can"
        if WRITES_FILES.search(source):
            self._unshareable = (
                f"{function.__name__}() writes files, and threads may choose one name"
            )
        if found := UNREPEATABLE.search(source):
            self._unsteady = f"{function.__name__}(), which uses {re.split('[(.]', found[0])[0]}"
        self._names.update(names := sorted(set(names_in(code))))
        scope = function.__globals__
        used = {name: scope[name] for name in operands(code, "LOAD_GLOBAL") if name in scope}
        variables = [(name, os.environ[name]) for name in names if name in os.environ]
        return code, given, self._held(used), users_imports(function, names), variables

    def _remembered(self, function: Any) -> Any:
        """Describe an `lru_cache`'s contents, which may be from a file that is no longer read."""
        if not function.cache_info().currsize or is_library(inspect.getfile(function.__wrapped__)):
            return []
        if not inspect.signature(function).parameters:
            return self._held({"": function()})
        self._unsteady = f"the lru_cache of {function.__name__}()"
        return [function.cache_info().currsize]

    def _class(self, kind: type) -> Any:
        if is_library_class(kind):
            return _stamp(kind.__module__), kind.__qualname__
        is_a_dataset = issubclass(kind, Dataset) or kind in self._datasets
        return kind.__qualname__, kind.__bases__, self._held(members_of(kind, is_a_dataset))

    def _array(self, value: Any) -> Any:
        base = base_of(value)
        is_a_tensor = isinstance(base, torch.Tensor)
        if isinstance(base, mmap.mmap | memoryview | ctypes.Array):
            self._unsteady = "mapped or shared memory"
            return (str(value.shape),)
        if is_a_tensor and base.is_shared():
            self._unsteady = "a tensor that processes share"
            return (str(value.shape),)
        form = type(value), str(value.dtype), tuple(value.shape), getattr(value, "__dict__", None)
        if self._is_brief and np.prod(value.shape) > MAX_ITEMS:
            return form
        if isinstance(value, torch.Tensor):
            flat = value.detach().as_subclass(torch.Tensor).contiguous().reshape(-1)
            value = flat.view(torch.uint8).numpy()
        if value.dtype.hasobject:
            return form, value.tolist()
        return form, xxhash.xxh3_128_digest(np.ascontiguousarray(value).reshape(-1).view("u1").data)


def describe(value: Any) -> StatePart:
    return Describer({}, False, object).part(value, [])


def describe_with_modules(value: Any, apart: Sequence[Any]) -> StatePart:
    """Also checksum what its code names in the user's modules and flags. Leave out `apart`."""
    describer, spaces = Describer({id(each): "apart" for each in apart}, False, object), list[Any]()
    return describer.with_named_values(describer.part(value, spaces), spaces)


def _in_words(error: Exception) -> str:
    if found := re.search(r"cannot pickle '(.*?)'", str(error)):
        return f"a {found[1]}"
    if isinstance(error, TooLarge):
        return "more than 2 GiB"
    is_ours = isinstance(error, _Unreadable)
    return str(error) if is_ours else f"something that cannot be read ({first_line(error)[:80]})"


def _is_obstore_function(value: Any) -> bool:
    """Return whether `value` is a native obstore function, which bypasses the module's hooks."""
    if type(value) is not BuiltinFunctionType or not (
        native := sys.modules.get("obstore._obstore")
    ):
        return False
    return vars(native).get(value.__name__) is value


@functools.lru_cache(1024)
def is_library_class(kind: Any) -> bool:
    module = sys.modules.get(kind.__module__)
    is_native = not kind.__flags__ & HEAP_TYPE or kind.__module__ in sys.builtin_module_names
    return is_installed(kind) or is_native or (module is None and "." in kind.__module__)


@functools.cache
def _stamp(module: str | None) -> tuple[str | None, int]:
    """Return a module's name with its file's mtime, since a library can be edited too."""
    with suppress(OSError, TypeError, AttributeError, KeyError):
        return module, os.stat(sys.modules[module or ""].__file__ or "").st_mtime_ns
    return module, 0


def _without_call_settings(tokenizer: Any) -> Any:
    """Return a tokenizer's state without padding and truncation, which each call sets anew."""
    return json.loads(tokenizer.to_str()) | {"padding": None, "truncation": None}


CODE = "the dataset's code, or a global that it uses"


class StepList(NamedTuple):
    """The members of a Compose, or of anything like one."""

    holder: Any
    attribute: str
    steps: list[Any]


def innermost(dataset: Any) -> Any:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset


def step_lists(dataset: Any) -> list[StepList]:
    """Return the dataset's lists of transforms, except those nested inside a transform."""
    found = [
        StepList(each, name, [fields(e).get("dlprof_stands_for", e) for e in fields(each)[name]])
        for each, _ in reachable([dataset])
        if (name := step_list(each))
    ]
    inner = {
        id(child)
        for each, _ in reachable([step for each in found for step in each.steps])
        for child in (each, *(child for _, child in children(each)))
    }
    return [each for each in found if id(each.holder) not in inner or each.holder is dataset]


def name_of(step: Any) -> str:
    """Return a transform's name in the user's code: that of its function or class."""
    return step.__name__ if type(step) is FunctionType else type(step).__name__


def step_name(nth_list: int, nth: int, step: Any) -> str:
    place = f"transform {nth + 1}" + (f" of list {nth_list + 1}" if nth_list else "")
    return f"{name_of(step)} ({place})"


def _attribute_name(name: str, value: Any) -> str:
    """Name an attribute of a dataset. A library's Compose may have a state of its own."""
    kind: Any = type(value)
    if step_list(value) and is_library_class(kind):
        return f"dataset.{name} ({kind.__module__.partition('.')[0]}'s {kind.__name__})"
    return f"dataset.{name}"


def parts_of(dataset: Any, is_brief: bool = False) -> dict[str, StatePart]:
    """Return a checksum for the dataset's code, for each attribute and for each transform.

    With `is_brief`, long collections count by length only: it is quick, and a fork copies no pages.
    """
    dataset = innermost(dataset)
    lists = step_lists(dataset)
    apart = {id(dataset): "dataset"} | {
        id(fields(each.holder)[each.attribute]): f"{len(each.steps)} steps" for each in lists
    }
    values: dict[str, Any] = {CODE: type(dataset)}
    if not has_only_attributes(type(dataset)):  # such as a list
        values["the dataset"] = dataset
        del apart[id(dataset)]
    values |= {
        _attribute_name(name, value): value for name, value in attributes_of(dataset).items()
    }
    for nth_list, each in enumerate(lists):
        values |= {step_name(nth_list, nth, step): step for nth, step in enumerate(each.steps)}
    describer = Describer(apart, is_brief, type(dataset))
    spaces: dict[str, list[Any]] = {name: [] for name in values}
    parts = {name: describer.part(value, spaces[name]) for name, value in values.items()}
    return {name: describer.with_named_values(part, spaces[name]) for name, part in parts.items()}


def changed(before: dict[str, StatePart], after: dict[str, StatePart]) -> list[str]:
    return [name for name in before | after if before.get(name) != after.get(name)]


def installed_packages() -> list[tuple[str, int]]:
    """Return each package's metadata name and mtime, since any install may change results."""
    found = []
    for folder in filter(holds_libraries, sys.path):
        with suppress(OSError), os.scandir(folder) as entries:
            found += [(e.name, e.stat().st_mtime_ns) for e in entries if e.name.endswith("-info")]
    return sorted(set(found))
