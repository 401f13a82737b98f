from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from dlprof.instrument.loaders.devices import Cuda, Device, Mps
from dlprof.trial.build import Pipeline, Trial

from support import config

Pair = namedtuple("Pair", ["image", "name"])


@dataclass(frozen=True)
class Views:
    image: torch.Tensor
    stays: torch.Tensor


def test_every_structure_moves_apart_from_the_skipped_keys():
    x = torch.zeros(2)
    batch = [{"image": x, "stays": x}, Pair(x, "a"), Views(x, x), UserDict(image=(x, 3))]
    plain, pair, views, mapping = Device("meta", True, ["stays"]).move(batch)
    assert all(t.is_meta for t in (plain["image"], pair.image, views.image, mapping["image"][0]))
    assert plain["stays"] is views.stays is x
    assert (type(mapping), pair.name, batch[3]["image"][0] is x) == (UserDict, "a", True)


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host():
    moved = Device("meta", True, []).move(pack_sequence([torch.ones(2), torch.ones(3)], False))
    assert (moved.data.is_meta, moved.sorted_indices.is_meta, moved.batch_sizes.is_cpu) == (
        True,
    ) * 3


def test_mps_is_given_no_float64():
    moved = Mps("meta", True, []).move({"x": torch.ones(1).double(), "y": torch.ones(1).long()})
    assert [each.dtype for each in moved.values()] == [torch.float32, torch.int64]


@pytest.mark.parametrize(
    ("kind", "has_device", "pins"),
    [("auto", True, True), ("cpu", True, False), ("auto", False, False)],
)
def test_batches_are_pinned_only_for_a_device(kind, has_device, pins, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    keys = config("dataset=synthetic", "loader.pin_memory=true", f"device={kind}")
    trial = Trial(SimpleNamespace(announce=print, rank=0, ranks=1), keys, 0)
    loader = Pipeline(trial, keys["dataset"], keys["loader"], has_device).loader()
    assert loader.pin_memory is pins


def test_cuda_reads_its_events_only_after_waiting_for_them(monkeypatch):
    calls, clock = [], iter([0, 2, 7])

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            calls.append("record")
            self.at = next(clock)

        def synchronize(self):
            calls.append("wait")

        def elapsed_time(self, later):
            assert "wait" in calls
            return later.at - self.at

    monkeypatch.setattr(torch.cuda, "Event", Event)
    consume = Cuda("meta", True, []).consumer(lambda batch: calls.append(batch.device.type))
    assert consume(torch.zeros(1)) == (2_000_000, 5_000_000)
    assert calls == ["record", "record", "meta", "record", "wait"]
