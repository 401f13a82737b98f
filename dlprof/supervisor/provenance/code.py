"""Checksums of the user's own files that a config names, so that an edit to them shows."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dlprof.config.options import DOTTED_PATH, Config
from dlprof.config.recipe import leaves


def code_of(config: Config, directory: Path) -> dict[str, str]:
    checksums = {}
    for name in sorted({name for _, value in leaves(config) for name in _files_named(value)}):
        with suppress(OSError, ValueError):
            checksums[name] = hashlib.sha256((directory / name).read_bytes()).hexdigest()[:12]
    return checksums


def _files_named(value: object) -> Iterator[str]:
    if isinstance(value, str) and value.endswith(".py"):
        yield value
    elif isinstance(value, str) and DOTTED_PATH.holds(value) and not value.startswith("dlprof."):
        parts = value.split(".")
        for module in ("/".join(parts[:length]) for length in range(1, len(parts))):
            yield from (f"{module}.py", f"{module}/__init__.py")
