"""Makes a call once in each worker, where the dataset makes it anew for every sample.

Samples then share its result. If one changes that result, or puts it into the batch, the batch is
stopped, and the script's own loader makes it. A stream cannot make a batch twice, so its samples
get copies. Files that are open for reading, and network clients, are shared in either case.
"""

import copy
import functools
import inspect
import tarfile
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import PurePath
from types import FrameType
from typing import Any

from dlprof.fixes.base import Candidate, FixContext, LoaderHooks, Read, SpoiledBatch, has_indices
from dlprof.fixes.cache.codec import Unstorable
from dlprof.fixes.calls import Hoist, hooking
from dlprof.fixes.calls.keys import SCALARS, SPELLED_OUT, Key, Subjects
from dlprof.fixes.guards.reports import shares_with_dataset
from dlprof.fixes.state import files
from dlprof.fixes.state.attributes import has_only_attributes, is_a_client
from dlprof.fixes.state.checksums import describe
from dlprof.fixes.state.snapshot import Snapshot
from dlprof.instrument.core.hooks import Wrap, around, unhooked
from dlprof.instrument.objects.walk import is_a

LEAST_SHARE, MOST_KEPT = 0.08, 64
H5PY, ZIP = "h5py._hl.files:File.__init__", "zipfile:ZipFile.__init__"
CHANGED = "a sample changed the result of {}, or put it into its batch"
BY_HAND = """\
@functools.cache  # each worker then does it once. Samples must not change or close the result
def shared(*arguments):
    return {}(*arguments)"""

_open_ids: list[Any] = []  # of h5py's files, which closing would close for all their users


class _AnyKey(Key):
    """Also takes small objects, such as a client's configuration."""

    def _other(self, value: Any) -> Any:
        part = describe(value)
        is_plain = has_only_attributes(type(value)) and not hasattr(value, "__next__")
        if part.unreadable or part.unsteady or not is_plain:
            return super()._other(value)
        return part.checksum


@dataclass
class _Kept:
    """A result, or the attributes that an `__init__` has set."""

    path: str
    value: Any
    stamps: Any
    position: Any  # at which the call left its open file
    snapshot: Snapshot | None  # None for a handle
    records: list[Any] = field(default_factory=list)

    def read_records(self) -> list[Any]:
        collections = self.snapshot.collections if self.snapshot else ()
        return [each.checksum(None) or object() for each in collections]

    def is_spoiled(self, batch: Any) -> bool:
        if not self.snapshot:
            return False
        if self.snapshot.change() or self.read_records() != self.records:
            return True
        return shares_with_dataset(batch, self.snapshot, [])


@dataclass
class Hoister:
    """One worker's kept results."""

    paths: list[str]
    gives_copies: bool
    kept: dict[bytes, _Kept] = field(default_factory=dict)
    used: dict[int, _Kept] = field(default_factory=dict)  # in this batch
    reuses: Counter[str] = field(default_factory=Counter)
    misses: Counter[str] = field(default_factory=Counter)
    subjects: Subjects = field(default_factory=Subjects)

    def start(self, read: Read, _dataset: Any) -> Read:
        self.kept.clear()
        return functools.partial(self.call, read)

    def call(self, function: Callable[[Any], Any], argument: Any) -> Any:
        for path in self.paths:
            hooking.route(path, _hook_of(path))
        if H5PY in self.paths:
            hooking.route("h5py._hl.files:File.close", _close)
        token = _active.set(self)
        try:
            return function(argument)
        except Exception:
            self._check(None)  # an earlier sample may be to blame
            raise
        finally:
            _active.reset(token)

    def collate(self, collate: Callable[[Any], Any], samples: Any) -> Any:
        batch = self.call(collate, samples)
        self._check(batch)
        return batch

    def _check(self, batch: Any) -> None:
        used, self.used = self.used, {}
        for each in () if self.gives_copies else used.values():
            if each.is_spoiled(batch):
                raise SpoiledBatch(f"{Hoist.name}: {CHANGED.format(_name_of(each.path))}")

    def serve(self, path: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        made = args[0] if path.endswith(".__init__") else None
        if made is not None and (vars(made) or not has_only_attributes(type(made))):
            return function(*args, **kwargs)
        if self.misses[path] > MOST_KEPT + self.reuses[path]:  # its arguments do not repeat
            return function(*args, **kwargs)
        if made is None:
            subject, given = self.subjects.of_call(function, args)
        else:
            subject, given = self.subjects.of(unhooked(function), type(made)), args[1:]
        try:
            key = _AnyKey((given, kwargs), ())
            key.add(path.encode() + subject.checksum())
        except Unstorable:
            self.misses[path] += 1
            return function(*args, **kwargs)
        if (kept := self.kept.get(key.name)) and files.are_current(kept.stamps):
            self.reuses[path] += 1
            if sources := files.current_sources():
                sources.files |= kept.stamps
            if key.stream is not None:
                key.stream.seek(kept.position)
            return self._lend(kept, made)
        self.misses[path] += 1
        with files.unnoted():
            files.install_hooks()
        mark, token = subject.generators.mark(), _active.set(None)
        try:
            with files.noting() as sources:
                sources.add(key.sources)
                result = function(*args, **kwargs)
        finally:
            _active.reset(token)
        is_pure = not (subject.generators.has_moved(mark) or subject.has_changed or sources.doubt)
        is_pure = is_pure and (key.stream is not None or key.still_fits((given, kwargs)))
        if is_pure and sources.is_settled and len(self.kept) < MOST_KEPT and not key.arrays:
            with suppress(Exception):  # it cannot be shared, or copied
                kept = _keep(path, made, result, key, sources)
                result, self.kept[key.name] = self._lend(kept, made), kept
        return result

    def _lend(self, kept: _Kept, made: Any) -> Any:
        self.used[id(kept)], value = kept, kept.value
        if kept.snapshot and self.gives_copies:
            value = copy.deepcopy(value)
        if made is not None:
            return vars(made).update(value)
        return copy.copy(value) if type(value) in (list, tarfile.TarFile) else value


_active: ContextVar[Hoister | None] = ContextVar("hoister", default=None)


def _keep(path: str, made: Any, result: Any, key: Key, sources: files.Sources) -> _Kept:
    is_a_handle = _keep_open(path, result if made is None else made)
    value = result if made is None else dict(vars(made))
    snapshot = None if is_a_handle else Snapshot({"result": value})
    if value is None or (snapshot and (snapshot.obstacle or hasattr(value, "__next__"))):
        raise Unstorable
    kept = _Kept(path, value, sources.files, key.stream and key.stream.tell(), snapshot)
    kept.records = kept.read_records()
    return kept


def _keep_open(path: str, handle: Any) -> bool:
    """Return whether this is a client, or a file open for reading, which then stays open."""
    if path == H5PY and handle.mode == "r":
        _open_ids.append(handle.id)
    elif path == ZIP and handle.mode == "r" and not handle._filePassed:
        handle._filePassed = 1
    elif type(handle) is tarfile.TarFile and handle.mode == "r" and handle.name:
        handle.getmembers()
        handle._extfileobj = True  # type: ignore[attr-defined]
    else:
        return is_a_client(handle.__class__)
    return True


@around
def _close(proceed: Callable[..., Any], file: Any, /) -> None:
    if not any(file.id is each for each in _open_ids):
        proceed(file)


@functools.cache
def _hook_of(path: str) -> Wrap:
    @around
    def call(proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (hoister := _active.get()) and path in hoister.paths:
            return hoister.serve(path, proceed, args, kwargs)
        return proceed(*args, **kwargs)

    return call


def install(fix: Hoist, loader: Any) -> LoaderHooks:
    # A worker that outlives its epoch would hold HDF5's lock while the script writes to the file.
    paths = [each for each in fix.calls if each != H5PY or not loader.persistent_workers]
    hoister = Hoister(paths, gives_copies=not has_indices(loader))
    return LoaderHooks(read=hoister.start, collate=hoister.collate)


def best(context: FixContext) -> Candidate | None:
    """Return the outermost costly calls whose arguments repeat, and whose result can be shared."""
    earlier, costly = (
        hooking.costly_functions(
            functools.partial(context.read_at, indices), LEAST_SHARE, _arguments
        )
        for indices in (context.unread()[:2], context.unread()[:2])
    )
    paths: list[str] = []
    for path, times in costly.items():
        outer = {unhooked(hooking.function_at(each)).__code__ for each in paths}
        if (
            _repeat(earlier.get(path), times)
            and outer.isdisjoint(times.callers)
            and _can_be_shared(context, path)
        ):
            paths.append(path)
    if not paths:
        return None
    names = list(map(_name_of, paths))
    by_hand = BY_HAND.format(names[0])
    return Candidate(Hoist(paths), f"call {', '.join(names)} only once", "dataset", by_hand)


def _repeat(earlier: hooking.CallTimes | None, later: hooking.CallTimes) -> bool:
    """Return whether most of the later samples' calls were made for the earlier samples too."""
    known = set(earlier.arguments if earlier else ())
    plain = [each for each in later.arguments if each is not None]
    return 4 * sum(each in known for each in plain) > 3 * len(plain)


def _can_be_shared(context: FixContext, path: str) -> bool:
    hoisters = [Hoister([path], gives_copies=not context.indices) for _ in range(2)]
    try:
        for hoister in hoisters:
            hoister.collate(
                context.collate_if_it_can, hoister.call(context.read_at, context.unread())
            )
            context.beat()
    except Exception:
        return False
    one, other = ({k: describe(v.value) for k, v in e.kept.items() if v.snapshot} for e in hoisters)
    return bool(+hoisters[1].reuses) and all(
        one[key] == other[key] for key in one.keys() & other.keys()
    )


def _arguments(frame: FrameType) -> Hashable:
    """Summarize a call's arguments, or return None if one of them is a sample's own data."""
    code, given = frame.f_code, frame.f_locals
    spread = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + spread]
    try:
        owner = _Same(given.get("self")) if code.co_name != "__init__" else None
        return owner, *(_summary(given.get(name)) for name in names if name != "self")
    except Unstorable:
        return None


@dataclass(frozen=True, eq=False)
class _Same:
    """Equals only what holds the same object, whose id no other can take meanwhile."""

    held: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.held is self.held

    def __hash__(self) -> int:
        return id(self.held)


def _summary(value: Any, depth: int = 3) -> Hashable:
    kind = type(value)
    if kind in SCALARS or issubclass(kind, (*SPELLED_OUT, type, PurePath)):
        return hash(value)
    if kind in (tuple, list, dict) and depth and len(value) <= 32:
        return tuple(_summary(e, depth - 1) for e in (value.items() if kind is dict else value))
    if kind.__module__ == "_io" and isinstance(getattr(value, "name", None), str):
        return hash(value.name)
    if is_a(value, "Config") or kind.__name__ in ("function", "builtin_function_or_method"):
        return kind.__name__
    raise Unstorable


def _name_of(path: str) -> str:
    module, _, name = path.removesuffix(".__init__").partition(":")
    return name if module == "__main__" else f"{module.partition('.')[0]}.{name}"
