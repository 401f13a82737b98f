"""Finds the user's lines that set up a library's transforms and datasets, which run none."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from dlprof.instrument.core.source import lines_of, methods, users_lines
from dlprof.instrument.objects.datasets import layers
from dlprof.instrument.objects.transforms import find_steps
from dlprof.records import schema
from dlprof.system.code_owners import is_installed

MOST = 32
CALL = re.compile(r"(?<!def )(?<!class )(?<!random\.)\b(\w+)\(")
BUILDER = re.compile(r"load_(dataset|from_disk)|from_(parquet|json|csv|dict|list|pandas|generator)")


def library_clues(roots: list[Any]) -> Iterator[schema.Clue]:
    calls: dict[str, list[schema.Frame]] = defaultdict(list)
    for line in users_lines():
        for name in set(CALL.findall(line["source"].partition("#")[0])):
            calls[name].append(line)
    yield from _transforms(roots, calls)
    yield from _dataset_calls(roots[0], calls)


def _transforms(roots: list[Any], calls: dict[str, list[schema.Frame]]) -> Iterator[schema.Clue]:
    """Of several lines that build one kind, choose the nearest to the dataset's own code, or to a
    transform that has only one."""
    kinds = {type(step.transform) for step in find_steps(roots)}
    packages = {e.__name__: e.__module__.partition(".")[0] for e in kinds if is_installed(e)}
    sure = [calls[name][0] for name in packages if len(calls[name]) == 1]
    own = (methods(type(each)).get("__init__") for each in layers(roots[0]))
    sure += lines_of(filter(None, own))

    def distance(line: schema.Frame) -> int:
        near = (abs(e["line"] - line["line"]) for e in sure if e["file"] == line["file"])
        return min(near, default=1 << 30)

    for name, package in sorted(packages.items())[:MOST]:
        line = min(calls[name], key=distance, default=None)
        yield schema.Clue(kind="clue", remark="transform", name=name, detail=package, frame=line)


def _dataset_calls(dataset: Any, calls: dict[str, list[schema.Frame]]) -> Iterator[schema.Clue]:
    kinds = {type(each) for each in layers(dataset) if is_installed(type(each))}
    kinds = {each for each in kinds if not each.__module__.startswith(("torch.", "dlprof."))}
    # Several libraries have a class called Dataset, so a function that builds one says more.
    builders = [*filter(BUILDER.match, calls if kinds else ()), *sorted(e.__name__ for e in kinds)]
    own = {name for each in kinds for name in methods(each) if not name.startswith("_")}
    found = [name for name in builders if calls[name]]
    found += [name for name in sorted(own.difference(builders)) if len(calls[name]) == 1]
    for name in found[:MOST]:
        detail = "builder" if name in builders else "method"
        line = calls[name][0]
        yield schema.Clue(kind="clue", remark="dataset_call", name=name, detail=detail, frame=line)
