"""Caches the fixed work of MONAI and of Hugging Face datasets, which have ways of their own."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from dlprof.fixes.cache import codec
from dlprof.fixes.calls import hooking
from dlprof.fixes.calls.readers import serve_watched
from dlprof.fixes.calls.serving import CallStore, active
from dlprof.fixes.state import files, native_opens
from dlprof.fixes.state.checksums import is_library_class
from dlprof.instrument.core.hooks import around

MONAI, ROWS = "monai.Compose", "datasets.Dataset"
BY_HAND = {
    MONAI: """\
from monai.data import PersistentDataset
dataset = PersistentDataset(files, transform, cache_dir="cache")""",
    ROWS: """\
dataset = dataset.map(transform, batched=True).with_format("torch")  # in place of set_transform""",
}


def install_hooks(names: set[str] | None) -> None:
    if names is None or MONAI in names:
        hooking.route("monai.transforms.compose:Compose.__call__", _compose)
    if names is None or ROWS in names:
        hooking.route("datasets.formatting.formatting:format_table", _format_table)
        hooking.route("datasets.arrow_dataset:Dataset.__getitems__", _rows)


@around
def _compose(
    proceed: Callable[..., Any], compose: Any, data: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Cache a Compose's transforms up to the first that MONAI marks as random."""
    store, monai = active.get(), sys.modules["monai.transforms"]
    if not (store and store.wants(MONAI)) or args or kwargs or compose.lazy is not False:
        return proceed(compose, data, *args, **kwargs)
    count = compose.get_index_of_first(
        lambda each: (
            isinstance(each, monai.RandomizableTrait) or not isinstance(each, monai.Transform)
        )
    )
    steps = compose.transforms[:count]
    if not steps:
        return proceed(compose, data)

    def run() -> Any:
        result = monai.utils.reset_ops_id(proceed(compose, data, end=len(steps)))
        if "itk" in sys.modules:  # whose readers may open any files
            files.doubt(native_opens.NATIVE)
        return result

    own = [e for e in steps if is_library_class(e.__class__) and "Lambda" not in type(e).__name__]
    users = [each for each in steps if not any(each is other for other in own)]
    subjects = [store.subjects.of(*part) for part in (own, users) if part]
    options = [type(each).__name__ for each in steps], compose.map_items, compose.unpack_items
    result = serve_watched(store, MONAI, run, (data, options), subjects)
    return result if count is None else proceed(compose, result, start=count)


@around
def _format_table(proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Cache the decoding and the transform of some rows, by what those rows hold."""
    run, store = functools.partial(proceed, *args, **kwargs), active.get()
    if not (store and store.wants(ROWS) and len(args) == 2 and "formatter" in kwargs):
        return run()
    (table, place), options = args, dict(kwargs)
    formatter = options.pop("formatter")
    if isinstance(place, str) or not (transform := getattr(formatter, "transform", None)):
        return run()
    rows = [each.serialize().to_pybytes() for each in table.combine_chunks().to_batches()]
    is_one_row = isinstance(place, int | np.integer)
    inputs = rows, is_one_row, table.column_names, repr(formatter.features), options
    return serve_watched(store, ROWS, run, inputs, [store.subjects.of(transform)])


@around
def _rows(proceed: Callable[..., Any], dataset: Any, indices: Any, /) -> Any:
    """Read a batch one row at a time, since the same batch will not come again.

    A transform that pads would give other rows in a batch. So rows may differ in shape only in
    columns that have been seen to differ within a real batch.
    """
    store = active.get()
    if not (store and store.wants(ROWS)) or dataset._format_type != "custom":
        return proceed(dataset, indices)
    subject = store.subjects.of(dataset._format_kwargs["transform"])
    try:
        name, mark = f"ragged {subject.checksum().hex()}", subject.generators.mark()
    except codec.Unstorable:
        return proceed(dataset, indices)
    alone = [proceed(dataset, [index]) for index in indices]
    rows = [row for each in alone for row in each]
    is_steady = all(len(each) == 1 for each in alone) and not subject.generators.has_moved(mark)
    ragged = _ragged(rows)
    known = set((ragged and store.recall(name)) or ())
    if is_steady and ragged <= known and not store.is_observing:
        return rows
    subject.generators.rewind(mark)
    with store.inside():
        real = proceed(dataset, indices)
    store.remember(name, sorted(known | _ragged(real)))
    _compare(store, rows, real)
    return real


def _compare(store: CallStore, rows: Any, real: Any) -> None:
    try:
        if store.is_observing and codec.checksum(rows) != codec.checksum(real):
            raise codec.Unstorable
    except codec.Unstorable:
        store.obstacles[ROWS] = "its transform gives other rows in a batch than alone"


def _ragged(rows: list[dict[str, Any]]) -> set[str]:
    return {name for name in (rows or [{}])[0] if len({_shape(row.get(name)) for row in rows}) > 1}


def _shape(value: Any) -> Any:
    if isinstance(value, np.ndarray | torch.Tensor):
        return tuple(value.shape)
    if isinstance(value, list | tuple):
        return len(value), *map(_shape, value[:1])
    if hasattr(value, "items"):
        return tuple(_shape(part) for _, part in value.items())
    return getattr(value, "size", None)
