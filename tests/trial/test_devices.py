from collections import UserDict, namedtuple
from dataclasses import dataclass

import torch

from dlprof.capture.devices import Cuda, Device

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
