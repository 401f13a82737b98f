"""The hooks in DataLoader and the stack sampler serve several subscribers at once."""

import threading
from contextlib import ExitStack
from itertools import permutations

import pytest
import torch

from dlprof.instrument.dataloader.hooks import Hook, Layer
from dlprof.instrument.sampling.sampler import Subscriber, stack_sampler

from support import wait_for

LAYERS = (Layer.MONITOR, Layer.FIXES, Layer.PROBES)


class Loader(torch.utils.data.DataLoader):
    def __iter__(self):
        return ["torch"]


def naming(layer):
    return lambda proceed, loader: [layer, *proceed(loader)]


@pytest.mark.parametrize("order", list(permutations(LAYERS)))
def test_layers_keep_their_order_however_they_come_and_go(order):
    hook, original, undos = Hook("__iter__", below=Loader), Loader.__iter__, {}
    for layer in order:
        hook.subscribe(layer, naming(layer), undos.setdefault(layer, ExitStack()))
    for nth, layer in enumerate(order):
        assert Loader([]).__iter__() == [*sorted(order[nth:]), "torch"]
        undos[layer].close()
    assert Loader.__iter__ is original


def test_another_librarys_hook_outlasts_ours(monkeypatch):
    monkeypatch.setattr(Loader, "__iter__", Loader.__iter__)
    with ExitStack() as undo:
        Hook("__iter__", below=Loader).subscribe(Layer.PROBES, naming(Layer.PROBES), undo)
        ours = Loader.__iter__
        Loader.__iter__ = lambda loader: ["theirs", *ours(loader)]
    assert Loader([]).__iter__() == ["theirs", "torch"]


class Counting(Subscriber):
    def __init__(self, interval_s, wanted):
        self._interval_s, self.wanted, self.threads, self.ends = interval_s, wanted, [], 0

    def interval_s(self):
        return self._interval_s if len(self.threads) < self.wanted else None

    def on_sample(self, sample):
        assert threading.main_thread().ident in sample.frames
        self.threads.append(threading.get_ident())

    def on_end(self):
        self.ends += 1


def test_one_thread_serves_all_and_one_that_fails_ends_alone(capfd):
    failing, steady, quick = Counting(0.001, 5), Counting(0.01, 10**9), Counting(0.001, 5)
    failing.on_sample = lambda _: 1 / 0
    for each in (steady, failing, quick):
        stack_sampler.subscribe(each)
    wait_for(lambda: steady.threads and not (failing.is_subscribed or quick.is_subscribed))
    steady.wanted = 0
    wait_for(lambda: not steady.is_subscribed)
    assert len(quick.threads) == 5 and len({*quick.threads, *steady.threads}) == 1
    assert (failing.ends, steady.ends, quick.ends) == (1, 1, 1)
    assert "ZeroDivisionError" in capfd.readouterr().err
