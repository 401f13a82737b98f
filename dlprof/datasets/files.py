"""Finds a dataset's files, leaving out what operating systems and archives add."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from dlprof.errors import ConfigError

# Formats that people have, and that the folder datasets may be unable to read.
UNREAD = {
    "image": (
        ".avif",
        ".heic",
        ".heif",
        ".jxl",
        ".exr",
        ".hdr",
        ".svg",
        ".psd",
        ".ico",
        ".dcm",
        ".dng",
        ".cr2",
        ".cr3",
        ".nef",
        ".arw",
        ".raw",
    ),
    "video": (".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".flv", ".wmv", ".3gp", ".ogv", ".mxf"),
}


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


def find_files(
    folder: Path, suffixes: tuple[str, ...], others: Counter[str] | None = None
) -> Iterator[str]:
    """Every file below `folder` with one of the suffixes, in a fixed order, through symlinks.
    `others` gets a count of the other suffixes."""
    for file in _walk(str(folder), above=frozenset()):
        if file.lower().endswith(suffixes):
            yield file
        elif others is not None:
            others[os.path.splitext(file)[1].lower()] += 1


def left_out(others: Counter[str], medium: str) -> list[str]:
    """A note on the files that hold an `image` or a `video`, but in a format that is not read."""
    counts = [
        f"{count:,} {suffix}" for suffix, count in others.most_common() if suffix in UNREAD[medium]
    ]
    if not counts:
        return []
    return [
        f"Files that this dataset cannot read were left out: {', '.join(counts)}. Convert them, or "
        "use dataset=custom."
    ]


def require_files(root: str, suffixes: tuple[str, ...], noun: str, layout: str) -> None:
    others: Counter[str] = Counter()
    if next(find_files(root_folder(root), suffixes, others), None) is None:
        found = ", ".join(suffix for suffix, _ in others.most_common(3) if suffix)
        sought = f"looked for {', '.join(suffixes)}" + (f"; found {found}" if found else "")
        raise ConfigError(f"root: no {noun} under {root} ({sought}); expected {layout}.")


def _walk(folder: str, above: frozenset[str]) -> Iterator[str]:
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
            yield from _walk(entry.path, above | {real})
        else:
            yield entry.path


def _unreadable(folder: str, error: OSError) -> ConfigError:
    return ConfigError(f"root: {folder} cannot be read ({error.strerror}); check its permissions.")


def labelled_files(
    root: Path, suffixes: tuple[str, ...], others: Counter[str] | None = None
) -> tuple[list[str], list[tuple[str, int]]]:
    """The classes, which are the top folders, and each file with the number of its class."""
    files, prefix = list(find_files(root, suffixes, others)), len(os.path.join(root, ""))
    folders = [file[prefix:].partition(os.sep)[0] * (os.sep in file[prefix:]) for file in files]
    numbers = {name: number for number, name in enumerate(sorted(set(folders)))}
    return list(numbers), [(file, numbers[name]) for file, name in zip(files, folders, strict=True)]
