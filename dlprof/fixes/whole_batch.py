"""Speeds up a dataset that only indexes arrays in memory."""

import ast
import inspect
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dlprof.fixes.base import Candidate, Collated, Fix, FixContext, LoaderHooks, Read

BY_HAND = """\
batches = BatchSampler(RandomSampler(dataset), batch_size, drop_last)  # or your own sampler
DataLoader(dataset, sampler=batches, batch_size=None)"""
# These do to each row of a batch what they do to that row alone.
CONVERSIONS = ("float", "double", "half", "long", "int", "bool", "clone", "copy")
CONSTRUCTORS = ("torch.from_numpy", "torch.as_tensor", "torch.tensor")


@dataclass(frozen=True)
class WholeBatch(Fix):
    """Calls `__getitem__` once, with all of a batch's indices."""

    name = "whole_batch"
    depends_on = ("dataset", "collate")
    needs_workers = False
    needs_indices = True

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        if _takes_lists(context.dataset, context.collate):
            yield Candidate(cls(), "index a whole batch at once", "loader", BY_HAND)

    def refusal(self, loader: Any) -> str | None:
        if not _takes_lists(loader.dataset, loader.collate_fn):
            return "it needs the default collate_fn, and a __getitem__ that only indexes arrays"
        return super().refusal(loader)

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks:
        return LoaderHooks(read=_read_at_once, reads_whole_batches=True)


def _read_at_once(_read: Read, dataset: Any) -> Read:
    from torch.utils.data import Subset, default_convert

    def read(indices: Any) -> Collated:
        rows = Collated(indices)
        source, chosen = dataset, list(rows)
        while type(source) is Subset:
            chosen = [source.indices[each] for each in chosen]
            source = source.dataset
        rows.batch = _as_if_stacked(default_convert(source[list(map(int, chosen))]), set())
        return rows

    return read


def _as_if_stacked(batch: Any, addresses: set[int]) -> Any:
    """Return `batch` as collation would: each field contiguous, and with memory of its own."""
    if isinstance(batch, dict):
        return {key: _as_if_stacked(value, addresses) for key, value in batch.items()}
    if isinstance(batch, list):
        return [_as_if_stacked(value, addresses) for value in batch]
    field = (batch.clone() if batch.data_ptr() in addresses else batch).contiguous()
    addresses.add(field.data_ptr())
    return field


def _takes_lists(dataset: Any, collate: Any) -> bool:
    from torch.utils.data import Subset, TensorDataset, default_collate

    while type(dataset) is Subset:
        dataset = dataset.dataset
    if collate is not default_collate or hasattr(dataset, "__getitems__"):
        return False
    if type(dataset) is TensorDataset:
        return all(map(_is_an_array, dataset.tensors))
    try:
        source = textwrap.dedent(inspect.getsource(type(dataset).__getitem__))
        (function,) = ast.parse(source).body
    except (AttributeError, OSError, TypeError, SyntaxError):
        return False
    return isinstance(function, ast.FunctionDef) and _only_indexes(function, dataset)


def _is_an_array(value: Any) -> bool:
    import numpy as np
    import torch

    if type(value) is torch.Tensor:
        return value.layout is torch.strided and not value.requires_grad
    return type(value) in (np.ndarray, np.memmap) and value.dtype.kind in "biuf"


def _only_indexes(function: ast.FunctionDef, dataset: Any) -> bool:
    """Return whether `function` only indexes the dataset's arrays.

    It reads the source, since no check of a few batches could rule out a rare branch.
    """
    names = [argument.arg for argument in function.args.args]
    rows: set[str] = set()  # the local variables that hold rows

    def is_rows(node: ast.expr | None) -> bool:
        match node:
            case ast.Subscript(ast.Attribute(ast.Name(owner), field), ast.Name(index)):
                return [owner, index] == names and _is_an_array(vars(dataset).get(field))
            case ast.Name(name):
                return name in rows
            case ast.Tuple(parts) | ast.List(parts):
                return all(map(is_rows, parts))
            case ast.Dict(keys, parts):
                return all(isinstance(k, ast.Constant) for k in keys) and all(map(is_rows, parts))
            case ast.Call(ast.Attribute(subject, method), [], []):
                return method in CONVERSIONS and is_rows(subject)
            case ast.Call(called, [subject], keywords) if ast.unparse(called) in CONSTRUCTORS:
                are_types = (ast.unparse(each).startswith("dtype=torch.") for each in keywords)
                return all(are_types) and is_rows(subject)
        return False

    for statement in function.body:
        match statement:
            case ast.Expr(ast.Constant()):  # a docstring
                pass
            case ast.Assign([target], value) if is_rows(value):
                targets = target.elts if isinstance(target, ast.Tuple) else [target]
                is_unpacking = targets != [target] and not isinstance(value, ast.Tuple)
                if is_unpacking or not all(isinstance(each, ast.Name) for each in targets):
                    return False
                rows.update(map(ast.unparse, targets))
            case ast.Return(value):
                return is_rows(value) and not (function.decorator_list or rows & set(names))
            case _:
                return False
    return False
