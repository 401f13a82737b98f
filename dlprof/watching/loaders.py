"""Watches every DataLoader that a script iterates, through hooks in torch's own classes."""

import os
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from torch.utils.data import DataLoader

from dlprof.probes import ownership, torch_internals
from dlprof.probes.guard import hide_hooks, safely
from dlprof.probes.hooks import for_good, hook, on_every_subclass
from dlprof.probes.places import is_installed
from dlprof.watching import function, origins, recording, scout
from dlprof.watching.hooks import epochs, inside, iter_hook, next_hook
from dlprof.watching.methods import hook_method
from dlprof.watching.process import Process  # noqa: F401 (so that no first iter() pays for it)


def attach() -> None:
    ownership.hook_starts(for_good)
    torch_internals.hook("dataloader._BaseDataLoaderIter.__next__", next_hook, for_good)
    if not torch_internals.incompatibility():
        if recording.FOLDER:
            from dlprof.watching import recording_hooks

            recording_hooks.attach()
        torch_internals.route(_current_tap, for_good)
        stop = "dataloader._MultiProcessingDataLoaderIter._shutdown_workers"
        torch_internals.hook(stop, _stopping_hook, for_good)
    origins.note_constructions(DataLoader)
    on_every_subclass(DataLoader, _hook_class)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=epochs.clear)
    safely(function.attach_to_usual_names)
    scout.start()


def _hook_class(kind: type) -> None:
    """A script's own __iter__ may go straight to _get_iterator, and never to DataLoader's."""
    if is_installed(kind) or kind is DataLoader:
        if not torch_internals.incompatibility():
            torch_internals.route_subclass(kind, for_good)
        for name in {"__iter__", "_get_iterator"} & vars(kind).keys():
            hook(kind, name, iter_hook, for_good)
    elif recording.FOLDER and "__iter__" in vars(kind):  # what it does to a batch must be seen
        hook_method(kind, "__iter__", iter_hook)


def _current_tap() -> torch_internals.Tap | None:
    return inside.epoch.observer.meter.tap if inside.epoch else None


def _stopping_hook(torchs_stop: Callable[[Any], None]) -> Callable[[Any], None]:
    def stop_workers(self: Any) -> None:
        began = perf_counter_ns()
        try:
            torchs_stop(self)
        except BaseException as error:
            safely(hide_hooks, error)
            raise
        if epoch := epochs.get(id(self)):
            safely(epoch.stopped_workers, began)

    return stop_workers
