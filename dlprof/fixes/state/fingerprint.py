"""Fingerprints what a loader's samples depend on: its code, and the settings that this code sees.

Comments, line numbers, paths and flags that the pipeline never reads are no part of a fingerprint,
so that a plan survives an unrelated edit, and a move to another machine.
"""

import ast
import enum
import functools
import hashlib
import inspect
import os
import re
import sys
import textwrap
from collections import deque
from contextlib import suppress
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from dlprof.fixes.plan import Fingerprint
from dlprof.fixes.settings import usable_cores
from dlprof.fixes.state.code_reading import operands
from dlprof.instrument.loaders.describe import harmless_length, shuffles
from dlprof.instrument.objects.walk import MAX_ITEMS, TRANSFORM_NAME, fields, is_a, slots
from dlprof.system.code_owners import INSTALLED, Owner, is_library, owner_of

MOST_OBJECTS, FEW_VALUES = 5000, 16
SETTINGS = (bool, int, float, str, type(None), enum.Enum, torch.dtype, np.number)
# These differ between the runs, ranks, epochs and machines of one pipeline.
VOLATILE = re.compile(
    r"epoch|seed|rank|world|replica|device|root|dir|path|folder|file|^_?(n|len|length|n(um)?_samples)$",
    re.I,
)
NEVER_READING = ("__init__", "__len__", "__repr__", "__str__")
LIBRARIES = ("torchvision", "PIL")


class _Found(NamedTuple):
    part: str
    path: str
    value: Any
    counts: bool = True  # if it is a setting; an item of a dataset's list is data


class PipelineWalker:
    """Reads the objects and functions that a loader reaches, and runs none of their code."""

    def __init__(self, loader: Any, is_first_form: bool = False) -> None:
        """Walk `loader`. `is_first_form` selects the older fingerprint that stored plans may have.

        That form also counts libraries outside site-packages, globals named like an attribute,
        and the order of dicts.
        """
        self._loader, self._is_first_form = loader, is_first_form
        self._lines: dict[str, list[str]] = {"dataset": [], "transforms": [], "collate": []}
        self._mentioned = {
            "__getitem__",
            "__getattr__",
            "__iter__",
            "__next__",
        }  # by the user's code
        self._unmentioned: list[tuple[str, _Found]] = []
        self._queue = deque(
            [
                _Found("dataset", "dataset", loader.dataset),
                _Found("collate", "collate_fn", loader.collate_fn),
                _Found("dataset", "worker_init_fn", loader.worker_init_fn),
            ]
        )
        self._seen: dict[int, Any] = {}
        while self._queue and len(self._seen) < MOST_OBJECTS:
            self._visit(self._queue.popleft())
            if not self._queue:
                waiting = self._unmentioned
                self._queue += [found for name, found in waiting if name in self._mentioned]
                self._unmentioned = [each for each in waiting if each[0] not in self._mentioned]

    def fingerprint(self) -> Fingerprint:
        loader = self._loader
        digests = {part: _digest("\n".join(lines)) for part, lines in self._lines.items()}
        versions = {name: getattr(sys.modules.get(name), "__version__", "") for name in LIBRARIES}
        return {
            "shuffles": shuffles(loader),
            "dataset": f"{type(loader.dataset).__name__} {digests['dataset']}",
            "transforms": digests["transforms"],
            "collate": digests["collate"],
            "samples": harmless_length(loader.dataset) or 0,
            "settings": f"{loader.num_workers} workers, prefetch {loader.prefetch_factor or 0}",
            "cores": _cores_of_this_rank(),
            "libraries": ", ".join(
                f"{name} {'.'.join(version.split('.')[:2])}"
                for name, version in versions.items()
                if version
            ),
        }

    def _visit(self, found: _Found) -> None:
        part, path, value, _ = found
        kind, lines = type(value), self._lines[part]
        if issubclass(kind, SETTINGS):
            is_a_path = kind is str and (value.startswith(("/", ".", "~")) or "://" in value)
            if found.counts and not is_a_path and not VOLATILE.search(path.rpartition(".")[2]):
                lines.append(f"{path}={value}")
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            if description := self._described(found):
                lines.append(f"{path}: {description}")

    def _described(self, found: _Found) -> str | None:
        """Return a description of the value, or None, and queue the values that it refers to."""
        value, kind = found.value, type(found.value)
        if issubclass(kind, np.ndarray | torch.Tensor):
            if not found.counts:
                return None
            is_a_setting = found.part == "transforms" and np.prod(value.shape) <= FEW_VALUES
            return str(value.tolist() if is_a_setting else value.dtype)
        if issubclass(kind, list | tuple | dict | set | deque) and not is_a(value, "Dataset"):
            self._collection(found)
            return None
        if kind is FunctionType or kind.__name__ == "_lru_cache_wrapper":
            return self._function(found)
        if kind is functools.partial:
            self._follow(found, {"func": value.func, **value.keywords})
            self._follow(found, {str(nth): each for nth, each in enumerate(value.args)})
        elif kind is MethodType:
            self._follow(found, {"__func__": value.__func__, "__self__": value.__self__})
        elif kind in (staticmethod, classmethod, property):
            self._follow(found, {"function": getattr(value, "__func__", None) or value.fget})
        elif kind is BuiltinFunctionType:
            return str(value.__name__)
        elif kind is ModuleType:
            if (file := getattr(value, "__file__", None)) and self._counts(file):
                self._if_mentioned(found, vars(value))
        elif issubclass(kind, type):
            self._follow(found, self._own_members(value))
            return str(value.__name__)
        else:
            return self._object(found)
        return None

    def _collection(self, found: _Found) -> None:
        items = found.value
        is_of_datasets = type(items) is list and items and is_a(items[0], "Dataset")
        if isinstance(items, set | deque) or (len(items) > MAX_ITEMS and not is_of_datasets):
            return
        if isinstance(items, dict):
            named = {str(key): value for key, value in items.items()}
            if not self._is_first_form:  # one that was filled from a set differs at each start
                named = dict(sorted(named.items()))
            self._follow(found, named, counts=False)
            self._if_mentioned(found, {k: v for k, v in named.items() if isinstance(v, SETTINGS)})
        else:
            numbered = {str(nth): each for nth, each in enumerate(items)}
            is_data = found.part == "dataset" and not (type(items) is tuple and len(items) <= 4)
            self._follow(found, numbered, counts=found.counts and not is_data)

    def _function(self, found: _Found) -> str:
        function = inspect.unwrap(found.value)
        if type(function) is not FunctionType or not self._counts(function.__code__.co_filename):
            return str(getattr(function, "__name__", ""))
        source, names = source_of(function.__code__)
        self._mentioned |= names
        read = names if self._is_first_form else set(operands(function.__code__, "LOAD_GLOBAL"))
        used = {name: function.__globals__[name] for name in read & function.__globals__.keys()}
        used |= {
            name: sys.modules[name]
            for name in names & sys.modules.keys() - used.keys()
            if name in function.__code__.co_varnames
        }
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # it is still empty
                used[name] = cell.cell_contents
        defaults = {f"default {n}": each for n, each in enumerate(function.__defaults__ or ())}
        self._follow(found, dict(sorted(used.items())) | defaults | (function.__kwdefaults__ or {}))
        return source

    def _object(self, found: _Found) -> str | None:
        value, kind = found.value, type(found.value)
        own = fields(value) | (slots(value) if self._counts(_file_of(kind)) else {})
        is_a_dataset = found.path == "dataset" or is_a(value, "Dataset")
        if not (is_a_dataset or callable(value)):  # such as the script's arguments
            self._if_mentioned(found, self._own_members(kind) | own)
            return None
        is_private = {name: not self._counts(_file_of(kind)) and name[:1] == "_" for name in own}
        self._follow(found, {k: v for k, v in own.items() if not is_private[k]})
        self._follow(found, {k: v for k, v in own.items() if is_private[k]}, counts=False)
        self._follow(found, self._own_members(kind))
        return kind.__name__

    def _counts(self, file: str) -> bool:
        """Return whether the code in `file` is part of the fingerprint."""
        if self._is_first_form and owner_of(file) is Owner.LIBRARY:
            return not INSTALLED.search(file)
        return not is_library(file)

    def _own_members(self, kind: type) -> dict[str, Any]:
        """Return the methods and class attributes that the user wrote, as `Class.name`."""
        members = {}
        for base in kind.__mro__:
            if not self._counts(_file_of(base)) or base.__module__ in sys.builtin_module_names:
                continue
            for name, value in sorted(vars(base).items()):
                is_pythons = name.startswith(("__", "_abc")) and type(value) is not FunctionType
                if not is_pythons and name not in NEVER_READING:
                    members[f"{base.__name__}.{name}"] = value
        return members

    def _follow(self, holder: _Found, values: dict[str, Any], counts: bool = True) -> None:
        self._queue += [_inside(holder, name, value, counts) for name, value in values.items()]

    def _if_mentioned(self, holder: _Found, values: dict[str, Any]) -> None:
        for name, value in list(values.items()):
            self._unmentioned.append((name.rpartition(".")[2], _inside(holder, name, value, True)))


def _cores_of_this_rank() -> int:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    ranks = torch.distributed.get_world_size() if is_distributed else 1
    if (local := os.environ.get("LOCAL_WORLD_SIZE", "")).isdigit():
        ranks = int(local)
    elif ranks > 1:
        ranks = min(ranks, torch.cuda.device_count() or ranks)
        if int(os.environ.get("SLURM_NTASKS", 1)) > 1:  # each task may have been given its own
            return max(1, int(min(usable_cores(), (os.cpu_count() or 1) / ranks)))
    return max(1, int(usable_cores() / max(1, ranks)))


def _inside(holder: _Found, name: str, value: Any, counts: bool) -> _Found:
    is_a_step = TRANSFORM_NAME.search(name) or ".transforms" in type(value).__module__
    part = "transforms" if holder.part == "dataset" and is_a_step else holder.part
    return _Found(part, f"{holder.path}.{name}", value, counts)


def _file_of(kind: type) -> str:
    return getattr(sys.modules.get(kind.__module__), "__file__", None) or ""


@functools.cache
def source_of(code: CodeType) -> tuple[str, frozenset[str]]:
    """Return the source without comments or layout, and the names and strings that it mentions."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):  # typed at a prompt, or a lambda inside a longer statement
        constants = [each for each in code.co_consts if isinstance(each, SETTINGS)]
        texts = (each for each in constants if isinstance(each, str))
        return f"{code.co_code.hex()} {code.co_names} {constants}", frozenset(
            {*code.co_names, *texts}
        )
    words = (getattr(n, key, None) for n in ast.walk(tree) for key in ("id", "attr", "value"))
    return ast.unparse(tree), frozenset(word for word in words if isinstance(word, str))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
