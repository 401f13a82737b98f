import os
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from torch import zeros

from dlprof.instrument.objects.batches import count_indices, count_samples, weigh
from dlprof.system.procfs import ThreadCounter
from dlprof.wire.journal import Journal


@dataclass
class Batch:
    image: object
    name: object


@pytest.mark.parametrize(
    ("batch", "expected", "samples"),
    [
        (zeros(16, 3, 8, 8), None, 16),
        (zeros(3, 32, 32), None, 1),
        (np.zeros((64, 64, 3)), None, 1),
        ((zeros(16, 3, 8, 8), zeros(16)), None, 16),
        ((zeros(3, 32, 32), 7), None, 1),
        ((zeros(100), zeros(())), None, 1),
        ({"image": zeros(5, 2), "name": list("abcde"), "epoch": 3}, None, 5),
        ({"image": zeros(5, 3, 8, 8), "source": "shard"}, None, 5),
        ({"inputs": {"ids": zeros(6, 9), "mask": zeros(6, 9)}}, None, 6),
        (Batch(zeros(4, 2), ["a"] * 4), None, 4),
        ([{"image": zeros(3, 9, 9)}] * 7, None, 7),
        ([{"image": zeros(6, 3, 9, 9)}] * 2, 6, 6),
        ([(zeros(3, 9, 9), 1)] * 2, None, 2),
        (((zeros(3, 9, 9),) * 5, ({"boxes": 1},) * 5), None, 5),
        ([zeros(10), zeros(12), zeros(10)], None, 3),
        ((zeros(16, 128),) * 3, None, 16),
        ([zeros(128)] * 8, None, 8),
        ([zeros(3, 32, 32)] * 4, None, 4),
        (["a", "b", "c"], None, 3),
        ("one line", None, 1),
    ],
)
def test_samples_are_judged_by_structure(batch, expected, samples):
    assert count_samples(batch, expected) == samples


@pytest.mark.parametrize(
    ("index", "samples"),
    [(3, 1), ((3, 0, 2), 1), ("key", 1), ([1, 2], 2), (np.arange(5), 5), (slice(4, 10), 6)],
)
def test_a_samplers_item_stands_for_so_many_samples(index, samples):
    assert count_indices(index) == samples


def test_views_of_one_storage_weigh_once():
    whole = zeros(100)
    assert weigh({"a": whole[:2], "b": [whole[2:], zeros(5)], "c": np.zeros(2)}) == (436, 2, 420, 0)
    assert weigh(whole[:10]) == (400, 1, 400, 360)


def test_a_journal_and_a_counter_close_their_files_without_any_python_code(tmp_path):
    """A signal handler's error would be dropped there."""
    journal, counter, called = Journal(tmp_path), ThreadCounter("io"), []
    journal.write(b"1\n")
    counter.read()
    number = journal._file.number
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    del journal, counter
    sys.setprofile(None)
    assert not called
    assert "journal" not in os.path.realpath(f"/proc/self/fd/{number}")
