"""Names a script's loaders as its author would."""

import functools
import linecache
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader

from dlprof.trial.describe import length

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
        construct(self, *args, **kwargs)
        with suppress(Exception):
            _origins[self] = _origin()

    DataLoader.__init__ = noting  # type: ignore[method-assign]


def constructed() -> list[Any]:
    return list(_origins)


class Names:
    """Gives each loader a name of its own, which a loader that is built anew inherits."""

    def __init__(self) -> None:
        self._named: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
        self._known: dict[str, tuple[_Kind, int | None, str]] = {}  # also length, and loop

    def of(self, loader: Any) -> str:
        if loader not in self._named:
            settings = (getattr(loader, key, None) for key in ("batch_size", "num_workers"))
            kind = _Kind(
                suggested_name(loader), _origin_of(loader).place, type(loader.dataset), *settings
            )
            size, loop = length(loader.dataset), _origin().place
            alike = [(name, *rest) for name, (other, *rest) in self._known.items() if other == kind]
            # A loader of another length is the next shard if it takes over the same loop.
            in_use = set(self._named.values())
            heirs = [name for name, was, _ in alike if was == size]
            heirs += [name for name, _, where in alike if where == loop and name not in in_use]
            nth = 1 + sum(other.name == kind.name for other, _, _ in self._known.values())
            name = str(heirs[0]) if heirs else kind.name + f" #{nth}" * (nth > 1)
            self._named[loader], self._known[name] = name, (kind, size, loop)
        return self._named[loader]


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
    variables = frame.f_globals | dict(frame.f_locals)
    for name, value in variables.items():
        if type(value) is dict and len(value) <= 8:
            yield from ((f"{name}[{key}]", item) for key, item in value.items() if type(key) is str)
    yield from variables.items()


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
        file = frame.f_code.co_filename
        if not (file.startswith(LIBRARIES) or "site-packages" in file or "dist-packages" in file):
            yield frame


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
