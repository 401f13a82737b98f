"""Names a script's loaders as its author would."""

import functools
import inspect
import linecache
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader

from dlprof.capture.describe import harmless_length
from dlprof.probes.guard import hide_hooks, quietly, safely

NOT_TRAINING = re.compile(r"(^|[\W_])(val|eval|test|predict)", re.IGNORECASE)
LIBRARIES = (str(Path(__file__).parents[1]), sysconfig.get_path("stdlib"), "<frozen")
ASSIGNMENT = re.compile(r"\s*(?:self\.)?(\w+)\s*(?::[^=]+)?=[^=]")
ROLE = re.compile(r"(?:get_)?((?:train|val|eval|test|predict)\w*?_?(?:data)?loader)$")


class Origin(NamedTuple):
    place: str  # file and line of the user's code that led to its construction
    name: str | None  # that line's variable, or a function such as val_dataloader


_origins: WeakKeyDictionary[Any, Origin] = WeakKeyDictionary()


def note_constructions() -> None:
    construct = DataLoader.__init__

    @functools.wraps(construct)  # frameworks read its signature
    def noting(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            construct(self, *args, **kwargs)
        except BaseException as error:
            safely(hide_hooks, error)
            raise
        quietly(lambda: _origins.update({self: _origin()}))

    DataLoader.__init__ = noting  # type: ignore[method-assign]


def constructed() -> list[Any]:
    return list(_origins)


class Names:
    """Gives each loader a name of its own, which a loader that is built anew inherits."""

    def __init__(self) -> None:
        self._named: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
        self._known: dict[str, tuple[_Kind, int | None, str]] = {}  # also length, and loop

    def of(self, loader: Any) -> str:
        if (name := self._named.get(loader)) is None:
            settings = (getattr(loader, key, None) for key in ("batch_size", "num_workers"))
            kind = _Kind(
                suggested_name(loader), _origin_of(loader).place, type(loader.dataset), *settings
            )
            name = self._choose(kind, harmless_length(loader.dataset), _origin().place)
            self._named[loader] = name
        return name

    def _choose(self, kind: "_Kind", size: int | None, loop: str) -> str:
        """From copies, as other threads may be naming loaders too."""
        known, in_use = self._known.copy(), set(self._named.data.copy().values())  # type: ignore[attr-defined]
        alike = [(name, was, where) for name, (other, was, where) in known.items() if other == kind]
        # A loader of another length is the next shard if it takes over the same loop.
        heirs = [name for name, was, _ in alike if was == size]
        heirs += [name for name, _, where in alike if where == loop and name not in in_use]
        nth = 1 + sum(other.name == kind.name for other, _, _ in known.values())
        numbered = kind.name if nth == 1 else f"{kind.name} #{nth}"
        name = heirs[0] if heirs else numbered
        self._known[name] = kind, size, loop
        return name


class _Kind(NamedTuple):
    name: str
    place: str
    dataset: type
    batch_size: Any = None
    workers: Any = None


def suggested_name(loader: Any) -> str:
    """The outermost variable that holds it; else what its construction suggests."""
    origin = _origin_of(loader)
    held = [
        name
        for frame in reversed(list(_users_frames()))
        for name, value in _variables(frame)
        if value is loader or _wraps(value, loader)
    ]
    fallback = f"{type(getattr(loader, 'dataset', None)).__name__}@{Path(origin.place).name}"
    if origin.name in held or (origin.name and ROLE.match(origin.name)):
        return str(origin.name)
    return next(iter(held), origin.name or fallback)


def _origin_of(loader: Any) -> Origin:
    return _origins.get(loader, Origin("", None))


def _variables(frame: FrameType) -> Iterator[tuple[str, Any]]:
    """With the entries of small dicts first, as in `for loader in loaders.values()`."""
    variables = frame.f_globals | _locals_of(frame)
    for name, value in variables.items():
        if type(value) is dict and len(value) <= 8:
            entries = value.copy().items()
            yield from ((f"{name}[{key}]", item) for key, item in entries if type(key) is str)
    yield from variables.items()


def _locals_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, reading them fills the dict that `locals()` gives in that function. It
    would keep alive what the function later deletes, such as a model on the GPU."""
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    if "locals" in code.co_names or "exec" in code.co_names:  # it may be using that dict
        return {}
    snapshot = frame.f_locals
    copy = dict(snapshot)
    if sys.getrefcount(snapshot) <= 3:  # the frame's, this variable's and this call's
        snapshot.clear()
    return copy


def _wraps(value: Any, loader: Any) -> bool:
    """As accelerate's prepared loaders and WebDataset's do."""
    if "Loader" not in type(value).__name__:
        return False
    fields = getattr(value, "__dict__", {})
    return any(
        inner is loader for inner in (fields.get("base_dataloader"), *fields.get("pipeline", ()))
    )


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _users_frames() -> Iterator[FrameType]:
    for frame in _frames():
        if not _is_library(frame.f_code.co_filename):
            yield frame


def _is_library(file: str) -> bool:
    return file.startswith(LIBRARIES) or "site-packages" in file or "dist-packages" in file


def is_installed(kind: type) -> bool:
    """Whether a class is a library's, and not one of the user's own."""
    return _is_library(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")


def users_iter(loader: Any) -> type | None:
    """The user's own class that gives this loader its `__iter__`, if one does."""
    kind = next((base for base in type(loader).__mro__ if "__iter__" in vars(base)), DataLoader)
    return None if kind is DataLoader or is_installed(kind) else kind


def _origin() -> Origin:
    role = next((match[1] for f in _frames() if (match := ROLE.match(f.f_code.co_name))), None)
    lines = [
        (f.f_code.co_filename, f.f_lineno)
        for f in _users_frames()
        if f.f_code.co_name != "__init__"
    ]
    lines = lines or [(f.f_code.co_filename, f.f_lineno) for f in _users_frames()] or [("", 0)]
    assigned = (ASSIGNMENT.match(linecache.getline(*line)) for line in lines[:2])
    return Origin("{}:{}".format(*lines[0]), role or next((m[1] for m in assigned if m), None))
