"""Watches every DataLoader that a script iterates."""

import functools
import os
from time import perf_counter_ns
from typing import Any

from torch.utils.data import DataLoader

from dlprof.instrument.core import ownership
from dlprof.instrument.core.guard import safely
from dlprof.instrument.core.hooks import Call, around, for_good, on_every_subclass
from dlprof.instrument.dataloader import hooks
from dlprof.instrument.dataloader.hooks import Layer
from dlprof.instrument.dataloader.probe import LoaderProbe, install_probes, probe_subclass
from dlprof.instrument.script import fetch_finder, function, origins, recording
from dlprof.instrument.script.hooks import epochs, inside, watch_iter, watch_next
from dlprof.instrument.script.methods import hook_method
from dlprof.instrument.script.process import WatchedProcess  # noqa: F401 (so that no first iter() pays for it)
from dlprof.system.code_owners import is_installed

_watch_iter = functools.partial(watch_iter, None)


def attach() -> None:
    """Start watching, once torch has been imported."""
    ownership.hook_starts(for_good)
    hooks.NEXT.subscribe(Layer.WATCHING, watch_next)
    if not hooks.incompatibility():
        if recording.FOLDER:
            from dlprof.instrument.script import recording_hooks

            recording_hooks.attach()
        install_probes(_current_probe, for_good)
        hooks.STOP_WORKERS.subscribe(Layer.WATCHING, _time_stopping)
    origins.note_constructions(DataLoader)
    on_every_subclass(DataLoader, _watch_class)
    os.register_at_fork(after_in_child=epochs.clear)
    safely(function.attach_to_usual_names)
    fetch_finder.start()


def _watch_class(kind: type) -> None:
    if is_installed(kind):
        if not hooks.incompatibility():
            probe_subclass(kind, for_good)
        # A script's own __iter__ may create an iterator without calling DataLoader's.
        for hook in (hooks.ITER, hooks.CREATE_ITERATOR):
            if hook.is_defined_by(kind):
                hook.in_class(kind).subscribe(Layer.WATCHING, _watch_iter)
    elif recording.FOLDER and "__iter__" in vars(kind):  # what it does to a batch must be seen
        hook_method(kind, "__iter__", around(_watch_iter))


def _current_probe() -> LoaderProbe | None:
    epoch = None if ownership.this_process.is_unwatched else inside.epoch
    return epoch.observer.meter.loader_probe if epoch else None


def _time_stopping(proceed: Call, iterator: Any) -> None:
    began = perf_counter_ns()
    proceed(iterator)
    if epoch := epochs.get(id(iterator)):
        safely(epoch.stopped_workers, began)
