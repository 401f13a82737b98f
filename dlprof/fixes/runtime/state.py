"""Checksums of all that a dataset's samples can depend on in this process: its code and its state.

A plan's fingerprint leaves out what may differ between runs. These leave out nothing.
"""

import os
import sys
from contextlib import suppress
from typing import Any, NamedTuple

from torch.utils.data import Subset

from dlprof.fixes.runtime.attributes import attributes_of, has_only_attributes
from dlprof.fixes.runtime.describing import Describer, Part
from dlprof.probes.search import children, fields, reachable, step_list
from dlprof.system.code_owners import holds_libraries

CODE = "the dataset's code, or a global that it uses"


class StepList(NamedTuple):
    """The members of a Compose, or of anything like one."""

    holder: Any
    attribute: str
    steps: list[Any]


def innermost(dataset: Any) -> Any:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset


def step_lists(dataset: Any) -> list[StepList]:
    """Those that are not themselves inside a step."""
    found = [
        StepList(each, name, [fields(e).get("dlprof_stands_for", e) for e in fields(each)[name]])
        for each, _ in reachable([dataset])
        if (name := step_list(each))
    ]
    inner = {
        id(child)
        for each, _ in reachable([step for each in found for step in each.steps])
        for child in (each, *(child for _, child in children(each)))
    }
    return [each for each in found if id(each.holder) not in inner or each.holder is dataset]


def step_name(nth_list: int, nth: int) -> str:
    return f"transform {nth + 1}" + (f" of list {nth_list + 1}" if nth_list else "")


def parts_of(dataset: Any, is_brief: bool = False) -> dict[str, Part]:
    """Its code, each attribute and each transform. A brief look takes only the lengths of long
    collections, which is quick, and makes a forked worker copy nothing."""
    dataset = innermost(dataset)
    lists = step_lists(dataset)
    apart = {id(dataset): "dataset"} | {
        id(fields(each.holder)[each.attribute]): f"{len(each.steps)} steps" for each in lists
    }
    values: dict[str, Any] = {CODE: type(dataset)}
    if not has_only_attributes(type(dataset)):  # such as a list
        values["the dataset"] = dataset
        del apart[id(dataset)]
    values |= {f"dataset.{name}": value for name, value in attributes_of(dataset).items()}
    for nth_list, each in enumerate(lists):
        values |= {step_name(nth_list, nth): step for nth, step in enumerate(each.steps)}
    describer = Describer(apart, is_brief, type(dataset))
    spaces: dict[str, list[Any]] = {name: [] for name in values}
    parts = {name: describer.part(value, spaces[name]) for name, value in values.items()}
    return {name: describer.with_named_values(part, spaces[name]) for name, part in parts.items()}


def changed(before: dict[str, Part], after: dict[str, Part]) -> list[str]:
    return [name for name in before | after if before.get(name) != after.get(name)]


def installed_packages() -> list[tuple[str, int]]:
    """Installing anything may change what a library computes."""
    found = []
    for folder in filter(holds_libraries, sys.path):
        with suppress(OSError), os.scandir(folder) as entries:
            found += [(e.name, e.stat().st_mtime_ns) for e in entries if e.name.endswith("-info")]
    return sorted(set(found))
