"""Names a call by all that its result depends on: arguments, files, code and state."""

import ast
import enum
import functools
import inspect
import io
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePath
from types import FunctionType
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import xxhash

from dlprof.fixes.cache.codec import Unstorable
from dlprof.fixes.layout import packed_bytes
from dlprof.fixes.state import checksums, files
from dlprof.fixes.state.fingerprint import source_of
from dlprof.fixes.state.snapshot import Snapshot
from dlprof.instrument.core.hooks import unhooked
from dlprof.instrument.core.side_table import SideTable
from dlprof.instrument.objects.generators import RandomStates
from dlprof.instrument.objects.walk import fields

SCALARS = (str, int, float, bool, type(None))
SPELLED_OUT = (enum.Enum, PurePath, np.generic, np.dtype, torch.dtype, torch.device, range)
PLAIN_FILES = ("FileIO", "BufferedReader", "TextIOWrapper", "LocalFileOpener")
LARGEST_BYTES, LONGEST_PATH, MOST_SUBJECTS = 256 << 20, 4096, 32


class WholeFile(NamedTuple):
    """An open file or a descriptor, from which a call reads at places of its own."""

    file: Any
    path: str | None = None


class Opened(NamedTuple):
    """An object that was given a file earlier."""

    reader: Any


opened: "SideTable[Key]" = SideTable()  # the arguments with which each such object was made


def digest(array: Any) -> bytes:
    """Checksum an array's or a tensor's numbers, in the order in which they lie in memory."""
    if isinstance(array, torch.Tensor):
        array = packed_bytes(array)
    return xxhash.xxh3_128_digest(array.ravel("K").view("u1").data)


def form_of(array: Any) -> tuple[Any, ...]:
    strides = array.stride() if isinstance(array, torch.Tensor) else array.strides
    return type(array).__name__, str(array.dtype), tuple(array.shape), strides


def is_a_path_in_bytes(value: Any) -> bool:
    is_short = isinstance(value, bytes) and len(value) < LONGEST_PATH and b"\0" not in value
    return is_short and os.path.exists(value)


def content_of(file: Any, start: Any = 0) -> Any:
    """Return an open file's bytes or text from `start` on, and leave its position alone."""
    try:
        position = file.tell()
        file.seek(start)
        content = file.read(LARGEST_BYTES)
        file.seek(position)
    except (AttributeError, OSError, ValueError):
        raise Unstorable("it reads a stream that cannot be read twice") from None
    if len(content) == LARGEST_BYTES:
        raise Unstorable("it reads a very large stream")
    return content


class Key:
    """Checksums of a call's first input and of the rest, with the stamps of the files they name."""

    def __init__(self, first: Any, rest: Any, names_files: bool = True) -> None:
        """Raise `Unstorable` unless every input is plain data, an array or a file."""
        self.sources = files.Sources()
        self.stream: Any = None  # an open file that the call reads on from
        self.arrays: list[Any] = []
        self.reads_an_open_file = False
        self._names_files = names_files
        self.first, self.rest = self._checksum(first), self._checksum(rest)

    @property
    def name(self) -> bytes:
        return self.first + self.rest

    def still_fits(self, first: Any) -> bool:
        """Return whether the first input is as it was, after a call that could have changed it."""
        with suppress(Unstorable):
            return type(self)(first, ()).first == self.first
        return False

    def add(self, checksum: bytes) -> None:
        self.rest = xxhash.xxh3_128_digest(self.rest + checksum)

    def _checksum(self, value: Any) -> bytes:
        return xxhash.xxh3_128_digest(ascii(self._described(value)).encode())

    def _described(self, value: Any) -> Any:
        kind = type(value)
        if kind is str and len(value) > LONGEST_PATH:
            return xxhash.xxh3_128_digest(value.encode(errors="surrogatepass"))
        if self._names_files and issubclass(kind, str | PurePath) and os.path.isfile(value):
            files.note(value, self.sources)
        if self._names_files and is_a_path_in_bytes(value):
            files.note(value, self.sources)
        if kind in SCALARS or value is ... or issubclass(kind, SPELLED_OUT):
            return repr(value)
        self.reads_an_open_file |= kind in (WholeFile, Opened) or hasattr(kind, "read")
        if kind is WholeFile:
            return self._file(*value) or xxhash.xxh3_128_digest(content_of(value.file))
        if kind is Opened:
            return self._opened(value.reader)
        if kind in (tuple, list, torch.Size):
            return kind.__name__, *map(self._described, value)
        if kind is dict:
            return [(self._described(k), self._described(v)) for k, v in value.items()]
        if kind is slice:
            return "slice", *map(self._described, (value.start, value.stop, value.step))
        if kind in (bytes, bytearray):
            return xxhash.xxh3_128_digest(value)
        if (kind is np.ndarray and not value.dtype.hasobject) or _is_a_plain_tensor(value):
            self.arrays.append(value)
            return *form_of(value), digest(value)
        if issubclass(kind, type) and checksums.is_library_class(value):
            return value.__module__, value.__qualname__
        if hasattr(kind, "read") and hasattr(kind, "seek") and self.stream is None:
            return self._stream(value)
        return self._other(value)

    def _other(self, value: Any) -> Any:
        raise Unstorable(f"it is given a {type(value).__name__}")

    def _stream(self, file: Any) -> Any:
        try:
            self.stream, position = file, file.tell()
        except (OSError, ValueError):
            raise Unstorable("it reads a stream that cannot be read twice") from None
        if path := self._file(file):
            return path, position, *(getattr(file, e, None) for e in ("encoding", "errors"))
        return position, Key(content_of(file, position), (), names_files=False).first

    def _file(self, file: Any, path: Any = None) -> str | None:
        """Return the path of a plain open file that still has that path, or None."""
        if type(file) is not int:
            inner = file.buffer if type(file) is io.TextIOWrapper else file
            inner = inner.raw if type(inner) is io.BufferedReader else inner
            if type(inner).__name__ not in PLAIN_FILES or file.closed:
                return None
            path, file = getattr(file, "path", None) or file.name, file.fileno()
        if not (isinstance(path, str | PurePath) and os.path.isfile(path)):
            return None
        files.note(path, self.sources)
        if not os.path.samestat(os.fstat(file), os.stat(path)):
            raise Unstorable("its file has been replaced")
        return str(path)

    def _opened(self, reader: Any) -> bytes:
        if (key := opened.get(id(reader))) is None or not files.are_current(key.sources.files):
            raise Unstorable("its file was opened unseen, or has changed since")
        self.sources.add(key.sources)
        return key.name


def _is_a_plain_tensor(value: Any) -> bool:
    is_dense = type(value) is torch.Tensor and value.layout is torch.strided
    return is_dense and value.is_cpu and not value.requires_grad


class Subject:
    """The code and objects that a call uses, checksummed anew only when they have changed."""

    def __init__(self, roots: list[Any], apart: Sequence[Any] = ()) -> None:
        """Leave out `apart`, and any generators, whose draws are watched instead."""
        self.generators = RandomStates(roots)
        self._roots, self._apart = roots, [*apart, *self.generators.owned]
        self._describe()

    def _describe(self) -> None:
        with files.unnoted():
            self._part = checksums.describe_with_modules(self._roots, self._apart)
            self.accept()

    def accept(self) -> None:
        """Take the present state for the one that was checksummed."""
        self._snapshot = Snapshot({"": tuple(self._roots)}, apart=self._apart)

    @property
    def has_changed(self) -> bool:
        return bool(self._snapshot.change())

    @property
    def reaches_user_code(self) -> bool:
        return self._snapshot.reaches_user_code

    def checksum(self) -> bytes:
        if self.has_changed:
            self._describe()
        if what := self._part.unreadable or self._part.unsteady or self._snapshot.obstacle:
            raise Unstorable(f"it uses {what}")
        return self._part.checksum


class Subjects(dict[tuple[int, ...], Subject]):
    """A worker's subjects, by their objects."""

    def of(self, *roots: Any) -> Subject:
        if (key := tuple(map(id, roots))) not in self:
            if len(self) >= MOST_SUBJECTS:
                del self[next(iter(self))]
            self[key] = Subject(list(roots))
        return self[key]

    def of_call(self, function: Any, args: tuple[Any, ...]) -> tuple[Subject, tuple[Any, ...]]:
        """Return a function's subject and other arguments. `self` counts as far as it is used."""
        function = unhooked(function)
        if not (args and function.__code__.co_varnames[:1] in (("self",), ("cls",))):
            return self.of(function), args
        if (used := _used_by(function, cast(Any, type(args[0])))) is None:
            return self.of(function, args[0]), args[1:]
        values = (fields(args[0]).get(name, member) for name, member in used.items())
        return self.of(function, *values), args[1:]


@functools.cache
def _used_by(method: FunctionType, kind: Any) -> dict[str, Any] | None:
    """Return the names of `self`'s attributes that a method uses, directly or through others, each
    with the class's own value. Return None if it may use any."""
    used: dict[str, Any] = {}
    waiting = [method]
    if issubclass(kind, type) or vars(kind).get("__slots__"):
        return None
    while waiting:
        code = inspect.unwrap(waiting.pop()).__code__
        try:
            nodes = list(ast.walk(ast.parse(source_of(code)[0])))
        except SyntaxError:
            return None
        own = code.co_varnames[0]
        uses = [e for e in nodes if isinstance(e, ast.Name) and e.id in (own, "super")]
        named = [e for e in nodes if isinstance(e, ast.Attribute) and e.value in uses]
        if len(named) != len(uses) or not all(isinstance(e.ctx, ast.Load) for e in named):
            return None
        for name in sorted({each.attr for each in named} - used.keys()):
            used[name] = member = inspect.getattr_static(kind, name, None)
            if name.startswith("__") or (member is None and hasattr(kind, "__getattr__")):
                return None
            inner = getattr(member, "fget", member)
            if inspect.isfunction(inner) or hasattr(inner, "cache_info"):
                waiting.append(inner)
            elif hasattr(type(member), "__get__") and type(member) is not staticmethod:
                return None
    return used
