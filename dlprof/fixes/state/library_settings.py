"""Tracks the libraries' global settings that a sample reads, such as LOAD_TRUNCATED_IMAGES."""

import copy
import enum
import functools
import sys
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

import torch
import xxhash

from dlprof.fixes.state.code_reading import is_user_module, operands

PLAIN = (bool, int, float, str, type(None), enum.Enum)
FEW_ITEMS = 16
# torch's loaders keep the worker's own details in globals.
NO_SETTINGS = ("dlprof", "torch.utils.data")

Calls = dict[int, tuple[CodeType, dict[str, Any]]]  # by the code's id, with its globals


_latest: list[tuple[Calls, str]] = [({}, "")]  # most samples run the same code as the one before


def read_by(calls: Calls) -> str:
    """Return the names of the settings that some functions mention."""
    earlier, joined = _latest[0]
    if calls.keys() != earlier.keys():
        found = (_mentioned(code, scope.get("__name__")) for code, scope in calls.values())
        joined = " ".join(sorted({name for names in found for name in names}))
        _latest[0] = dict(calls), joined
    return joined


def checksum(names: str) -> int:
    values = [_plain_repr(space.get(name, ...)) for space, name in _places(names)]
    return xxhash.xxh3_64_intdigest(repr((values, native())).encode(errors="replace"))


class LibrarySettings:
    """The current values of some settings. Comparing them is quicker than a checksum."""

    def __init__(self, names: str) -> None:
        self._places = _places(names)
        self._values = [copy.copy(each) if _plain_repr(each) else each for each in self._read()]

    def have_changed(self) -> bool:
        return self._read() != self._values

    def _read(self) -> list[Any]:
        return [space.get(name) for space, name in self._places] + native()


def _places(names: str) -> list[tuple[dict[str, Any], str]]:
    parts = (each.partition(":") for each in names.split())
    return [(getattr(sys.modules.get(module), "__dict__", {}), name) for module, _, name in parts]


def native() -> list[Any]:
    """Return the settings that are kept outside Python."""
    opencv = getattr(sys.modules.get("cv2"), "useOptimized", None)
    return [torch.get_default_dtype(), opencv is None or opencv()]


@functools.lru_cache(4096)
def _mentioned(code: CodeType, module: Any) -> list[str]:
    own = getattr(sys.modules.get(module), "__dict__", {})
    found = list(_settings_of(sys.modules.get(module), operands(code, "LOAD_GLOBAL")))
    for name in (*operands(code, "LOAD_GLOBAL"), *operands(code, "IMPORT_NAME")):
        found += _settings_of(own.get(name, sys.modules.get(name)), code.co_names)
    return found


def _settings_of(module: Any, names: Any, depth: int = 3) -> Iterator[str]:
    if not (depth and issubclass(type(module), ModuleType)) or is_user_module(module):
        return
    package = module.__name__
    if package.partition(".")[0] in sys.stdlib_module_names or package.startswith(NO_SETTINGS):
        return
    for name in vars(module).keys() & set(names):
        value = vars(module)[name]
        if _plain_repr(value) is not None and not name.startswith("__"):
            yield f"{package}:{name}"
        elif getattr(value, "__package__", None) if type(value) is ModuleType else None:
            yield from _settings_of(value, names, depth - 1)


def _plain_repr(value: Any) -> str | None:
    """Return the repr of a plain value or of a few plain values, and None for anything else."""
    if type(value) in (dict, list, tuple) and len(value) <= FEW_ITEMS:
        items = [*value, *value.values()] if type(value) is dict else value
        return repr(value) if all(issubclass(type(each), PLAIN) for each in items) else None
    return repr(value) if issubclass(type(value), PLAIN) else None
