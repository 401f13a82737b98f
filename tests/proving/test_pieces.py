"""Whole batches are taken apart, and any changed value shows in its own field and sample."""

import dataclasses
import threading
from collections import UserDict, deque, namedtuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.tv_tensors import BoundingBoxes

from dlprof.instrument.objects.pieces import pieces_of

Named = namedtuple("Named", "x y")


@dataclasses.dataclass(slots=True)
class Slotted:
    x: object


class Plain:
    def __init__(self, x):
        self.x, self.itself = x, self


def pieces(batch, samples=3):
    return {(piece.field, piece.sample): piece for piece, _ in pieces_of(batch, samples)}


def differing(a, b, samples=3):
    ours, theirs = pieces(a, samples), pieces(b, samples)
    assert all(piece.checksum for piece in ours.values())
    return [place for place in ours | theirs if ours.get(place) != theirs.get(place)]


@pytest.mark.parametrize(
    ("wrap", "field"),
    [
        (torch.tensor, "batch"),
        (lambda v: torch.tensor(v, dtype=torch.bfloat16), "batch"),
        (lambda v: torch.tensor(v).to_sparse(), "batch"),
        (lambda v: torch.nested.nested_tensor([torch.ones(n) for n in v]), "batch[:]"),
        (lambda v: Named(np.array(v), None), "batch[0]"),
        (lambda v: UserDict(ids=[[n] * 900 for n in v]), "batch['ids'][:]"),
        (lambda v: Slotted([f"text {n}" for n in v]), "batch.x[:]"),
        (lambda v: Plain(np.array(["a" * n for n in v])), "batch.x"),
        (lambda v: [{"boxes": torch.ones(2, 4) * n} for n in v], "batch[:]['boxes']"),
        (lambda v: [Image.new("RGB", (4, 4), n) for n in v], "batch[:]"),
        (lambda v: [bytes([n]) for n in v], "batch[:]"),
        (lambda v: [10**30 + n for n in v], "batch[:]"),
        (deque, "batch.items[:]"),
        (lambda v: pd.DataFrame({"a": v, "b": "text"}), "batch['a']"),
        (lambda v: pa.table({"a": v}), "batch['a'][:]"),
        (lambda v: np.ma.masked_greater(v, 5), "batch.data"),
    ],
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_changed_sample_is_found_in_any_container(wrap, field):
    assert differing(wrap([1, 2, 3]), wrap([1, 2, 3])) == []
    assert differing(wrap([1, 2, 3]), wrap([1, 2, 4])) == [(field, 2)]


@given(st.integers(0, 2), st.integers(0, 9999))
def test_no_value_is_passed_over(sample, position):
    changed = (batch := torch.zeros(3, 10_000)).clone()
    changed[sample, position] = 1e-30
    assert differing(batch, changed) == [("batch", sample)]


def test_what_is_no_part_of_the_data_does_not_count():
    images = torch.rand(3, 3, 4, 4)
    images[0, 0, 0, 0] = float("nan")
    laid_out = images.to(memory_format=torch.channels_last)
    assert differing({"x": (images,), "y": 1}, {"y": 1, "x": [laid_out]}) == []


def test_two_fields_of_two_samples_are_not_two_samples():
    assert set(pieces([torch.ones(2, 5), torch.ones(2)], 2)) == {
        (f"batch[{field}]", sample) for field in (0, 1) for sample in (0, 1)
    }


@pytest.mark.parametrize(
    "thing", [object(), threading.Lock(), iter([1]).__class__, (n for n in "")]
)
def test_only_what_hides_its_contents_has_no_checksum(thing):
    (piece,) = pieces(thing).values()
    assert (piece.checksum is None) == (not isinstance(thing, type))


def test_the_format_of_boxes_is_part_of_them():
    a, b = (BoundingBoxes(torch.ones(3, 4), format=f, canvas_size=(8, 8)) for f in ("XYXY", "XYWH"))
    assert differing(a, b) == [("batch.format", None)]
