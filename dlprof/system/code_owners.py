"""Decides whose code a file holds: dlprof's, a library's or the user's."""

import csv
import functools
import os
import re
import sys
from enum import Enum, auto
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
INSTRUMENT = PACKAGE / "instrument"
SITE = INSTRUMENT / "script" / "site"  # has the sitecustomize.py that attaches to a script
DATASETS = PACKAGE / "datasets"
INSTALLED = re.compile(r"/((site|dist)-packages|lib(64)?/python3[.\d]*t?|[^/]+\.egg)/|^<frozen")
TORCHS_FETCHER = "/torch/utils/data/_utils/fetch.py"
# They count as libraries even where they were built from a checkout.
_known_libraries = {"torch", "torchvision", "numpy", "PIL"}


class Owner(Enum):
    DLPROF = auto()
    LIBRARY = auto()
    USER = auto()


@functools.cache
def owner_of(file: str) -> Owner:
    """Return who wrote `file`. A package that is installed as editable is the user's."""
    path = Path(file)
    if path.is_relative_to(PACKAGE):
        return Owner.DLPROF
    homes = [os.path.dirname(os.__file__)]
    for name in tuple(_known_libraries):
        homes += getattr(sys.modules.get(name), "__path__", [])
    if INSTALLED.search(file) or any(map(path.is_relative_to, homes)):
        return Owner.LIBRARY
    for folder in filter(path.is_relative_to, _import_folders()):
        if "".join(path.relative_to(folder).parts[:1]) in _installed_names(folder):
            return Owner.LIBRARY
    return Owner.USER


def count_as_library(package: str) -> None:
    """Treat an imported package as a library from now on, wherever it lies."""
    _known_libraries.add(package)
    owner_of.cache_clear()


def is_library(file: str) -> bool:
    """Return whether `file` is not the user's. dlprof counts as a library."""
    return owner_of(file) is not Owner.USER


def is_installed(kind: type) -> bool:
    """Return whether a class was defined by a library."""
    return is_library(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")


def is_plumbing(file: str) -> bool:
    """Return whether the frames of `file` only pass a call on, so that a stack can omit them."""
    is_ours = owner_of(file) is Owner.DLPROF and not Path(file).is_relative_to(DATASETS)
    return is_ours or file.endswith(TORCHS_FETCHER)


def holds_libraries(folder: str) -> bool:
    """Return whether anything is installed in this folder of `sys.path`."""
    return bool(INSTALLED.search(f"{folder}/") or _installed_names(os.path.abspath(folder)))


def scan_import_path() -> None:
    """Read now what `owner_of` needs from the disk, so that it need not do so later."""
    for folder in _import_folders():
        holds_libraries(folder)


def _import_folders() -> list[str]:
    return [os.path.abspath(each) for each in sys.path if isinstance(each, str)]


@functools.cache
def _installed_names(folder: str) -> frozenset[str]:
    """Return the packages and modules that an installer put there, as with `pip --target`."""
    names = set()
    for record in Path(folder).glob("*.dist-info/RECORD"):
        rows = csv.reader(record.read_text(errors="replace").splitlines())
        names |= {row[0].partition("/")[0] for row in rows if row}
    return frozenset(names)
