"""Detects whether anything that a dataset reaches has changed, quickly enough for every batch.

Small objects are compared by what they refer to, and large ones by their memory. The records of a
long list are compared when a batch reads them. `large_values.py` does the last two.
"""

import builtins
import gc
import inspect
import io
import mmap
import operator
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, compress
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from dlprof.fixes.state import kinds
from dlprof.fixes.state.attributes import base_of, is_a_client, members_of, without_clients
from dlprof.fixes.state.checksums import CACHED_FUNCTION, describe, is_library_class, name_of
from dlprof.fixes.state.code_reading import (
    ASKS_FOR_A_TYPE,
    BY_ANY_NAME,
    is_user_module,
    names_in,
    operands,
    users_imports,
)
from dlprof.fixes.state.fingerprint import source_of
from dlprof.fixes.state.kinds import SCALARS, View
from dlprof.fixes.state.large_values import Contents, LongCollection, held_by
from dlprof.instrument.core.guard import quietly
from dlprof.instrument.core.hooks import keyword_defaults, unhooked
from dlprof.instrument.objects.walk import fields, is_a, step_list
from dlprof.system.code_owners import is_library

MOST_OBJECTS, MOST_BYTES = 20_000, 2 << 30
UNREADABLE = "something that cannot be read"


def call_or_default(failure: Any, look: Callable[..., Any], *args: Any) -> Any:
    """Return `look(*args)`, or `failure` if that raises, so that a guard can fail closed."""
    found = quietly(lambda: [look(*args)])
    return found[0] if found else failure


class Snapshot:
    """The state of all that some objects reach, recorded without running the user's code.

    `obstacle` says why a change might go unseen, if one might.
    """

    def __init__(
        self, roots: dict[str, Any], earlier: "Snapshot | None" = None, apart: Sequence[Any] = ()
    ) -> None:
        """Record `roots`, except the objects in `apart`. Reuse `earlier`'s large-object state."""
        self.obstacle: str | None = None
        self.asks_for_types: str | None = None  # a function that could detect a lazy image
        self.reaches_user_code = False
        self.collections: list[LongCollection] = []
        self._earlier = earlier._large if earlier else {}
        # With whether the items of a collection are constants. An array of numbers has None.
        self._large: dict[int, tuple[str, Contents, bool | None]] = {}
        self._objects: list[Any] = []
        self._views: list[View] = []
        self._labels: dict[int, str] = {}  # of the objects and views, by id
        self._step_names: dict[int, str] = {}  # of transforms, by id: better labels than a path
        self._names: set[str] = set()  # that the user's code mentions
        self._modules: list[tuple[str, ModuleType, set[str]]] = []
        self._trainers: list[tuple[str, Any]] = []  # which Lightning gives to every data module
        self._takes_any_name = False
        self._change: str | None = None
        self._walk(roots, apart)
        self._earlier = {}
        self._remember()
        _snapshots.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as None, since a spawned worker's objects are not the ones recorded."""
        return _no_snapshot, ()

    def change(self, skips_items: bool = False) -> str | None:
        """Return the name of something that has changed, or None.

        With `skips_items`, the caller compares the items of `collections` itself.
        """
        self._change = self._change or call_or_default(UNREADABLE, self._changed_object)
        self._change = self._change or call_or_default(
            UNREADABLE, self._changed_memory, skips_items
        )
        return self._change

    def _changed_memory(self, skips_items: bool = False) -> str | None:
        for label, contents, is_constant in self._large.values():
            is_brief = skips_items and is_constant is not None
            if contents.has_moved() if is_brief else contents.has_changed():
                self._change = self._change or label
        return self._change

    def holds(self, address: int) -> bool:
        """Return whether `address` is the id of a recorded object, or lies in a recorded array."""
        return address in self._labels or any(e.holds(address) for _, e, _ in self._large.values())

    def _flat(self) -> list[Any]:
        viewed = chain.from_iterable(view() for view in self._views)
        return [*gc.get_referents(*self._objects), *viewed]

    def _remember(self) -> None:
        self._flat_before = self._flat()
        self._before = list(map(_contents, self._objects)) + [view() for view in self._views]

    def _changed_object(self) -> str | None:
        """Return the name of a changed object. Equal scalars and new clients are no change."""
        if _are_same(self._flat(), self._flat_before):
            return None
        now = list(map(_contents, self._objects)) + [view() for view in self._views]
        for owner, old, new in zip(self._objects + self._views, self._before, now, strict=True):
            label = self._labels[id(owner)]
            if isinstance(old, dict):
                old, new = without_clients(old), without_clients(new)
                for key in old | new:
                    if not _are_same([old.get(key)], [new.get(key)]):
                        return f"{label}.{key}"
            elif not _are_same(old, new):
                return label
        self._remember()
        return None

    def _walk(self, roots: dict[str, Any], apart: Sequence[Any]) -> None:
        self._queue: deque[tuple[str, Any, Any]] = deque((*root, None) for root in roots.items())
        seen = {id(each): each for each in apart}
        while self._queue and len(seen) < MOST_OBJECTS:
            label, value, holder = self._queue.popleft()
            label = self._step_names.get(id(value), label)
            if is_a(value, "Records") and "_original" in fields(value):  # of `shared_records`
                value = value._original
            if id(value) not in seen and not kinds.is_constant(value):
                seen[id(value)] = value
                if call_or_default(True, self._visit, label, value):
                    self._refuse(label, UNREADABLE)
            for collection in self.collections:
                if collection.original is value:
                    collection.holders.append(holder)
            if not self._queue:
                self._follow_named_attributes()
        if self._queue or sum(each.size for _, each, _ in self._large.values()) > MOST_BYTES:
            self._refuse("the dataset", "more than can be checked at every batch")

    def _visit(self, label: str, value: Any) -> None:
        kind: Any = type(value)
        if kind is FunctionType:
            self._function(label, value)
        elif kind is CACHED_FUNCTION:
            if not is_library(inspect.getfile(inspect.unwrap(value))):
                self._watch(label, lambda: [value.cache_info().currsize, value.__wrapped__])
        elif kind is BuiltinFunctionType or "cython_function" in kind.__name__:
            self._follow(label, [getattr(value, "__self__", None)])
        elif issubclass(kind, ModuleType):
            self._modules.append((value.__name__, value, set()))
        elif issubclass(kind, type):
            self._class(value)
        elif issubclass(kind, np.ndarray | torch.Tensor):
            self._array(label, value)
        elif is_a_client(kind):
            if kinds.has_a_socket(value):
                self._refuse(label, "an open connection")
        elif issubclass(kind, io.IOBase | mmap.mmap) and kind not in (io.BytesIO, io.StringIO):
            if value not in (sys.stdout, sys.stderr) and not value.closed:
                self._refuse(label, "an open file")
        elif kind.__module__.startswith("multiprocessing."):
            self._refuse(label, "a value that processes share")
        elif is_a(value, "Trainer") and is_library_class(kind):
            self._trainers.append((label, value))
        elif view := kinds.library_view(value):
            self._watch(label, view)
        elif issubclass(kind, list | tuple | dict) and kinds.is_long(value):
            self._long(label, value)
        elif kinds.is_transparent(kind):
            self._object(label, value)
        else:
            self._opaque(label, value)

    def _object(self, label: str, value: Any) -> None:
        own = fields(value)  # asking for it gives the object a dict
        if steps := step_list(value):
            self._step_names |= {id(step): name_of(step) for step in own[steps]}
        if issubclass(type(value), dict):
            self._queue += [(f"{label}.{k}", v, (value, k)) for k, v in dict.items(value)]
        else:
            self._follow(label, [each for each in gc.get_referents(value) if each is not own])
        self._follow(label, [own, type(value)] if type(value).__dictoffset__ else [type(value)])
        if is_a(value, "Dataset"):
            self._watch_files(own.values())
        if type(value) not in (tuple, frozenset, MethodType):
            self._objects.append(value)
            self._labels[id(value)] = label

    def _opaque(self, label: str, value: Any) -> None:
        part = describe(value)
        if reason := part.unreadable or part.unsteady:
            self._refuse(label, reason)
        else:
            self._watch(label, lambda: [describe(value).checksum])

    def _function(self, label: str, function: FunctionType) -> None:
        function = unhooked(function)
        given = function.__closure__, function.__defaults__, keyword_defaults(function)
        code, scope = function.__code__, function.__globals__
        if is_library(code.co_filename):
            self._follow(label, [function.__closure__] if "<" in function.__qualname__ else [])
            return
        source, self.reaches_user_code = source_of(code)[0], True
        self._takes_any_name |= bool(BY_ANY_NAME.search(source))
        if ASKS_FOR_A_TYPE.search(source):
            self.asks_for_types = f"{function.__name__}()"
        self._names.update(names := list(names_in(code)))
        self._follow(label, [*given, *users_imports(function, names)])
        self._watch(label, lambda: [function.__code__])
        self._watch_names("the global ", scope, set(operands(code, "LOAD_GLOBAL")))
        self._watch_files(code.co_consts)

    def _class(self, kind: Any) -> None:
        if not is_library_class(kind):
            is_a_dataset = issubclass(kind, Dataset) or hasattr(kind, "__getitem__")
            self._watch_names(f"{kind.__name__}.", vars(kind), set(members_of(kind, is_a_dataset)))
            self._follow(kind.__name__, list(kind.__bases__))

    def _array(self, label: str, array: Any) -> None:
        base = base_of(array)
        is_a_tensor = isinstance(array, torch.Tensor)
        if isinstance(array, np.memmap) and not array.flags.writeable:
            self._watch_files([array.filename])
        elif is_a_tensor and not (array.is_cpu and array.layout is torch.strided):
            self._refuse(label, "a tensor that is sparse, or on a device")
        elif isinstance(base, mmap.mmap) or (isinstance(base, torch.Tensor) and base.is_shared()):
            self._refuse(label, "mapped or shared memory")
        elif not is_a_tensor and array.dtype.hasobject:
            self._long(label, array)
        elif array.nbytes > MOST_BYTES:
            self._refuse(label, "more than can be checked at every batch")
        else:
            self._large[id(array)] = self._earlier.get(id(array)) or (label, Contents(array), None)
            self._follow(label, list(fields(array).values()))  # such as a mask

    def _long(self, label: str, collection: Any) -> None:
        if not (known := self._earlier.get(id(collection))):
            contents = Contents(collection)
            known = label, contents, kinds.are_constant(contents.items())
        self._large[id(collection)] = known
        self.collections.append(LongCollection(label, collection, known[1], bool(known[2])))

    def _follow_named_attributes(self) -> None:
        """Watch the module attributes that the code names. Of a library's, only scalars count."""
        while self._trainers and ("trainer" in self._names or self._takes_any_name):
            self._object(*self._trainers.pop())
        for name, module, followed in self._modules:
            own, is_its_own = vars(module), is_user_module(module)
            takes_all = is_its_own and self._takes_any_name
            names = {each for each in own if each[:2] != "__"} if takes_all else self._names
            new = {each for each in names & own.keys() if is_its_own or type(own[each]) in SCALARS}
            self._watch_names(f"{name}.", own, new - followed)
            followed |= new

    def _watch_names(self, prefix: str, space: Any, names: set[str]) -> None:
        for name in sorted(names):
            if name in space or not hasattr(builtins, name):
                self._views.append(view := partial(_named, space, name))
                self._labels[id(view)] = prefix + name
                holder = (space, name) if type(space) is dict else None
                self._queue.append((prefix + name, space.get(name), holder))

    def _watch_files(self, values: Any) -> None:
        """Watch the files that `values` name, since native code may open them unseen."""
        for path in values:
            if isinstance(path, str | PurePath) and os.path.isfile(path):
                self._watch(f"the file {path}", partial(_stamp, path))

    def _watch(self, label: str, view: View) -> None:
        self._views.append(view)
        self._labels[id(view)] = label
        self._follow(label, view())

    def _follow(self, label: str, values: list[Any]) -> None:
        self._queue += [(label, each, None) for each in values]

    def _refuse(self, label: str, what: str) -> None:
        self.obstacle = self.obstacle or f"{label} holds {what}"


_snapshots: "weakref.WeakSet[Snapshot]" = weakref.WeakSet()


def _before_a_fork() -> None:
    for snapshot in list(_snapshots):
        snapshot._changed_memory()


os.register_at_fork(before=_before_a_fork)


def _no_snapshot() -> None:
    return None


def _named(space: Any, name: str) -> list[Any]:
    return [space.get(name)]


def _stamp(path: Any) -> list[Any]:
    with suppress(OSError):
        found = os.stat(path)
        return [found.st_mtime_ns, found.st_ctime_ns, found.st_size, found.st_ino]
    return []


def _contents(value: Any) -> Any:
    return dict(dict.items(value)) if isinstance(value, dict) else gc.get_referents(value)


def _are_same(ours: list[Any], theirs: list[Any]) -> bool:
    if len(ours) != len(theirs):
        return False
    others = compress(zip(ours, theirs, strict=True), map(operator.is_not, ours, theirs))
    return all(
        held_by(a) is held_by(b) or (type(a) is type(b) and type(a) in SCALARS and a == b)
        for a, b in others
    )
