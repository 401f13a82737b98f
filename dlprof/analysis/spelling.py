"""A loader's settings as its user writes them."""

import re
from collections.abc import Iterator
from typing import Any

from dlprof import units
from dlprof.records import schema

# What the flags that set a DataLoader's arguments are usually called.
FLAGS = {
    "num_workers": r"j|w|nw|nj|.*(workers?|worker_count|threads|n_?jobs)",
    "batch_size": r"b|bs|.*batch(_?size)?",
    "prefetch_factor": r".*prefetch(_factor)?",
}
FLAG = re.compile(r"(-\w)(\d+)|([-+]*[\w.-]+=)(.*)")
OF_EVALUATION = re.compile(r"val|test", re.IGNORECASE)


def spelled(loader: schema.Loader, name: str, value: Any) -> str:
    if flag := flag_for(loader, name):
        return f"{flag}{value} in place of {flag}{loader.get(name)}"
    return loader.get("spelling", {}).get(name, f"{name}={{}}").format(value)


def with_place(loader: schema.Loader, settings: str) -> str:
    if "built_at" not in loader or " in place of -" in settings:
        return settings
    return f"{settings} ({built_at(loader)})"


def built_at(loader: schema.Loader) -> str:
    file, _, line = loader["built_at"].rpartition(":")
    return f"{units.short_path(file)}:{line}"


def flag_for(loader: schema.Loader, name: str) -> str | None:
    """All that comes before the value, such as `-j ` or `--workers=`, if only one flag has it."""
    if name not in FLAGS or "script" not in loader:
        return None
    found = {
        flag
        for flag, value in _flags(loader["script"]["args"])
        if value == str(loader.get(name))
        and re.fullmatch(FLAGS[name], flag.strip("-+= ").replace("-", "_"), re.IGNORECASE)
    }
    fitting = {f for f in found if bool(OF_EVALUATION.search(f)) != loader["is_training"]}
    candidates = fitting or (set() if loader["is_training"] else found)
    return candidates.pop() if len(candidates) == 1 else None


def _flags(args: list[str]) -> Iterator[tuple[str, str]]:
    for word, following in zip(args, [*args[1:], ""], strict=False):
        if match := FLAG.fullmatch(word):
            yield match[1] or match[3], match[2] or match[4]
        elif word.startswith("-"):
            yield f"{word} ", following
