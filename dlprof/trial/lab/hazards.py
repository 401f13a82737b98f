"""What would change a dataset's samples if other processes made them.

A comparison of some batches would miss these, since they show only later in the training.
"""

import ast
import random
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from dlprof import units
from dlprof.fixes.base import Specimen
from dlprof.fixes.runtime.checksums import checksum
from dlprof.fixes.runtime.fingerprint import SETTINGS, Pipeline
from dlprof.probes.generators import Generators
from dlprof.probes.places import is_library
from dlprof.probes.search import fields
from dlprof.probes.sources import layers
from dlprof.probes.structure import leaves
from dlprof.watching.recording.draws import reseed

SEEDS = "the dataset seeds a global generator"
BEFORE_AN_EPOCH = ("__init__", "__post_init__", "__setstate__", "setup", "set_epoch")


def snapshot(dataset: Any, collate: Any) -> dict[str, Any]:
    pipeline = Pipeline(SimpleNamespace(dataset=dataset, collate_fn=collate, worker_init_fn=None))
    values = {path: repr(value) for path, value in pipeline.values.items()}
    return values | {path: checksum(_plain(data)) for path, data in pipeline.data.items()}


def _plain(data: Any) -> Any:
    """A tensor's pickle has its address in it."""
    with suppress(TypeError, RuntimeError):
        return data.numpy() if isinstance(data, torch.Tensor) else data
    return None


def changing_state(specimen: Specimen, is_reseeded: bool) -> str | None:
    """The first batch has been made, so what is only opened once is no change."""
    assert specimen.read
    parts = specimen.dataset, specimen.collate
    before, generators = snapshot(*parts), Generators(list(parts))
    specimen.collate(specimen.read())
    after = snapshot(*parts)
    if changed := [path for path in before if before[path] != after.get(path)]:
        return f"{changed[0]} changes as samples are read"
    if owned := [] if is_reseeded else generators.owned_and_used():
        return f"each worker would repeat the draws of {owned[0]}"
    return None


def reaching_the_loop(specimen: Specimen) -> str | None:
    """How the dataset and the training loop would affect each other in one process."""
    assert specimen.read
    batches, draws = [], []
    for seed in (1, 2):
        reseed(seed)
        batches.append(specimen.collate(specimen.read()))
        draws.append((random.random(), np.random.random(), torch.rand(()).item()))
    if any(first == second for first, second in zip(*draws, strict=True)):
        return SEEDS
    if _addresses(batches[0]) & _addresses(batches[1]):
        return "its batches share their memory with the dataset"
    return None


def _addresses(batch: Any) -> set[int]:
    parts = list(leaves(batch))
    tensors = (each for each in parts if type(each) is torch.Tensor and not each.is_sparse)
    arrays = (each for each in parts if isinstance(each, np.ndarray) and each.size)
    return {each.data_ptr() for each in tensors if each.numel()} | {a.ctypes.data for a in arrays}


def steering(dataset: Any) -> str | None:
    """A line that sets one of the dataset's settings. Workers would see that only in the next
    epoch, which is soon enough for the epoch's number alone."""
    names = {
        name
        for layer in layers(dataset)
        for name, value in (vars(type(layer)) | fields(layer)).items()
        if isinstance(value, SETTINGS) and value is not None and "epoch" not in name.lower()
        if name not in ("__doc__", "__module__")
    }
    for file, tree in _users_modules():
        for node in _outside_set_up(tree):
            is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_set and node.attr in names and "args" not in ast.unparse(node.value):
                return (
                    f"{units.short_path(file)}:{node.lineno} may change its {node.attr} mid-epoch"
                )
    return None


def _users_modules() -> Iterator[tuple[str, ast.Module]]:
    for file in {
        getattr(each, "__dict__", {}).get("__file__") for each in list(sys.modules.values())
    }:
        if type(file) is str and file.endswith(".py") and not is_library(file):
            with suppress(OSError, SyntaxError):
                yield file, ast.parse(Path(file).read_bytes())


def _outside_set_up(node: ast.AST) -> Iterator[Any]:
    for child in ast.iter_child_nodes(node):
        name = child.name if isinstance(child, ast.FunctionDef) else ""
        if name not in BEFORE_AN_EPOCH:
            yield child
            yield from _outside_set_up(child)
