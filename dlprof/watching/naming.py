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


def origin_of(loader: Any) -> Origin:
    with suppress(TypeError, KeyError):
        return _origins[loader]
    return Origin("", None)


def name_of(loader: Any) -> str:
    """The outermost variable that holds it; else what its construction suggests."""
    origin = origin_of(loader)
    held = [
        name
        for frame in reversed(list(_users_frames()))
        for name, value in (frame.f_globals | dict(frame.f_locals)).items()
        if value is loader or _wraps(value, loader)
    ]
    fallback = f"{type(getattr(loader, 'dataset', None)).__name__}@{Path(origin.place).name}"
    if origin.name in held or (origin.name and ROLE.match(origin.name)):
        return str(origin.name)
    return next(iter(held), origin.name or fallback)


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
