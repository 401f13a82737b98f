"""Finds a dataset's files, leaving out what operating systems and archives add."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from dlprof.errors import ConfigError, DataError
from dlprof.storage.locations import Location, parse_location
from dlprof.storage.remote import RemotePath

# Common formats that the folder datasets may be unable to read.
UNREADABLE_SUFFIXES = {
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


def root_folder(root: str) -> Location:
    try:
        folder = parse_location(root)
        if isinstance(folder, RemotePath):
            return _remote_folder(folder)
    except (ConfigError, DataError) as error:
        end = "." if isinstance(error, DataError) else ""
        raise ConfigError(f"root: {error}{end}") from None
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


def _remote_folder(folder: RemotePath) -> RemotePath:
    if folder.urls_below(1):
        return folder
    if folder.is_file():
        raise DataError(f"{folder} is a file; give the folder that holds the data")
    raise DataError(f"there is nothing under {folder}; check the name, whose letter case matters")


def find_files(
    folder: Location, suffixes: tuple[str, ...], others: Counter[str] | None = None
) -> Iterator[str]:
    """Yield the files below `folder` that have one of `suffixes`, in a fixed order. Follow
    symlinks, and count the other suffixes in `others`."""
    if isinstance(folder, RemotePath):  # in the order of a local walk, so that indices agree
        files: Iterable[str] = sorted(_list_objects(folder), key=lambda url: url.split("/"))
    else:
        files = _walk(str(folder), above=frozenset())
    return _with_suffix(files, suffixes, others)


def _with_suffix(
    files: Iterable[str], suffixes: tuple[str, ...], others: Counter[str] | None
) -> Iterator[str]:
    for file in files:
        if file.lower().endswith(suffixes):
            yield file
        elif others is not None:
            others[os.path.splitext(file)[1].lower()] += 1


def skipped_format_notes(others: Counter[str], medium: str) -> list[str]:
    """Return a note on the files skipped for their format, if any. `medium` is image or video."""
    counts = [
        f"{count:,} {suffix}"
        for suffix, count in others.most_common()
        if suffix in UNREADABLE_SUFFIXES[medium]
    ]
    if not counts:
        return []
    return [
        f"Files that this dataset cannot read were left out: {', '.join(counts)}. Convert them, or "
        "use dataset=custom."
    ]


def require_files(root: str, suffixes: tuple[str, ...], noun: str, layout: str) -> None:
    others: Counter[str] = Counter()
    folder = root_folder(root)
    files = (
        _list_objects(folder) if isinstance(folder, RemotePath) else _walk(str(folder), frozenset())
    )
    if next(_with_suffix(files, suffixes, others), None) is None:
        found = ", ".join(suffix for suffix, _ in others.most_common(3) if suffix)
        sought = f"looked for {', '.join(suffixes)}" + (f"; found {found}" if found else "")
        raise ConfigError(f"root: no {noun} under {root} ({sought}); expected {layout}.")


def _list_objects(folder: RemotePath) -> Iterator[str]:
    prefix = len(f"{folder}/")
    try:
        for url in folder.urls_below():
            if not any(map(_is_clutter, url[prefix:].split("/"))):
                yield url
    except DataError as error:
        raise ConfigError(f"root: {error}.") from None


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "lost+found")


def _walk(folder: str, above: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # a symlink back to a parent
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise _unreadable(folder, error) from None
    for entry in entries:
        if _is_clutter(entry.name):
            continue
        if entry.is_dir():
            yield from _walk(entry.path, above | {real})
        else:
            yield entry.path


def _unreadable(folder: str, error: OSError) -> ConfigError:
    return ConfigError(f"root: {folder} cannot be read ({error.strerror}); check its permissions.")


def labelled_files(
    root: Location, suffixes: tuple[str, ...], others: Counter[str] | None = None
) -> tuple[list[str], list[tuple[str, int]]]:
    """Return the class names (the top-level folders), and each file with its class number."""
    files, prefix = list(find_files(root, suffixes, others)), len(os.path.join(str(root), ""))
    folders = [file[prefix:].partition(os.sep)[0] * (os.sep in file[prefix:]) for file in files]
    numbers = {name: number for number, name in enumerate(sorted(set(folders)))}
    return list(numbers), [(file, numbers[name]) for file, name in zip(files, folders, strict=True)]
