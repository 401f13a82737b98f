"""Checksums of the user's own files, so that an edit to them shows."""

import ast
import hashlib
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path

from dlprof.config.options import DOTTED_PATH, Config
from dlprof.config.recipe import leaves
from dlprof.records import schema
from dlprof.supervisor.provenance.environment import edited_files

MOST_SOURCES, LARGEST_BYTES = 300, 10 << 20


def add_code(machine: schema.Environment, config: Config, directory: Path) -> None:
    """`code` has the files that the config names. `sources` has those that they import from
    beside them, and those with edits that git has not committed."""
    named = sorted({name for _, value in leaves(config) for name in _files_named(value)})
    machine["code"] = _checksums(named, directory)
    others = [*_imported_by(list(machine["code"]), directory), *edited_files(directory)]
    machine["sources"] = _checksums(others[:MOST_SOURCES], directory)


def _checksums(names: list[str], directory: Path) -> dict[str, str]:
    checksums = {}
    for name in names:
        with suppress(OSError, ValueError):
            if (file := directory / name).stat().st_size <= LARGEST_BYTES:
                checksums[name] = hashlib.sha256(file.read_bytes()).hexdigest()[:12]
    return checksums


def _imported_by(names: list[str], directory: Path) -> list[str]:
    roots = dict.fromkeys(["", *map(os.path.dirname, names)])
    found = list(names)
    for name in found:  # which grows meanwhile
        for file in _files_imported(name, directory, roots):
            if file not in found and len(found) < MOST_SOURCES and (directory / file).is_file():
                found.append(file)
    return found[len(names) :]


def _files_imported(name: str, directory: Path, roots: Iterable[str]) -> Iterator[str]:
    """Wherever they might be."""
    nodes: Iterable[ast.AST] = ()
    with suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        nodes = ast.walk(ast.parse((directory / name).read_bytes()))
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            module, level = getattr(node, "module", None), getattr(node, "level", 0)
            places = [os.path.join(name, *[".."] * level)] if level else roots
            for alias, place in product(node.names, places):
                files = _files_of(".".join(filter(None, [module, alias.name, "*"])))
                yield from (os.path.normpath(os.path.join(place, file)) for file in files)


def _files_named(value: object) -> Iterator[str]:
    if isinstance(value, str) and value.endswith(".py"):
        yield value
    elif isinstance(value, str) and DOTTED_PATH.holds(value) and not value.startswith("dlprof."):
        yield from _files_of(value)


def _files_of(dotted: str) -> Iterator[str]:
    """Those that may lead to a name in a module."""
    parts = dotted.split(".")
    for module in ("/".join(parts[:length]) for length in range(1, len(parts))):
        yield from (f"{module}.py", f"{module}/__init__.py")
