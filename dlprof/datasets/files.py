"""Finds a dataset's files, leaving out what operating systems and archives add."""

import os
from collections.abc import Iterator
from pathlib import Path

from dlprof.errors import ConfigError


def root_folder(root: str) -> Path:
    folder = Path(root).expanduser()
    try:
        os.scandir(folder).close()
    except FileNotFoundError:
        where = "" if folder.is_absolute() else f" (looked in {Path.cwd()})"
        raise ConfigError(
            f"root: {root} does not exist{where}; give a folder, or null for sample data."
        ) from None
    except NotADirectoryError:
        raise ConfigError(f"root: {root} is a file; give the folder that holds the data.") from None
    except OSError as error:
        raise _unreadable(root, error) from None
    return folder


def find_files(folder: Path, suffixes: tuple[str, ...]) -> Iterator[str]:
    """Every file below `folder` with one of the suffixes, in a fixed order, through symlinks."""
    return _walk(str(folder), suffixes, above=frozenset())


def require_files(root: str, suffixes: tuple[str, ...], noun: str, layout: str) -> None:
    if next(find_files(root_folder(root), suffixes), None) is None:
        raise ConfigError(
            f"root: no {noun} under {root} (looked for {', '.join(suffixes)}); expected {layout}."
        )


def _walk(folder: str, suffixes: tuple[str, ...], above: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # a symlink back to a parent
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise _unreadable(folder, error) from None
    for entry in entries:
        if entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir", "lost+found"):
            continue
        if entry.is_dir():
            yield from _walk(entry.path, suffixes, above | {real})
        elif entry.name.lower().endswith(suffixes):
            yield entry.path


def _unreadable(folder: str, error: OSError) -> ConfigError:
    return ConfigError(f"root: {folder} cannot be read ({error.strerror}); check its permissions.")


def labelled_files(
    root: Path, suffixes: tuple[str, ...]
) -> tuple[list[str], list[tuple[str, int]]]:
    """The classes, which are the top folders, and each file with the number of its class."""
    files, prefix = list(find_files(root, suffixes)), len(os.path.join(root, ""))
    folders = [file[prefix:].partition(os.sep)[0] * (os.sep in file[prefix:]) for file in files]
    numbers = {name: number for number, name in enumerate(sorted(set(folders)))}
    return list(numbers), [(file, numbers[name]) for file, name in zip(files, folders, strict=True)]
