"""Watches the loaders of other libraries, and those that a user has written an adapter for."""

import functools

from dlprof.instrument.core import ownership
from dlprof.instrument.core.hooks import around, for_good
from dlprof.instrument.loaders.adapters import LIBRARY_ADAPTERS
from dlprof.instrument.loaders.base import Adapter, find_if_imported
from dlprof.instrument.script import origins
from dlprof.instrument.script.hooks import watch_batch, watch_iter
from dlprof.instrument.script.methods import for_class_and_subclasses, hook_method, plain_method
from dlprof.system.code_owners import count_as_library, is_installed


def attach(module: str) -> None:
    """Hook the loader classes of `module`, which has just been imported. It may lack them, being a
    script's own module of the same name."""
    for adapter in LIBRARY_ADAPTERS:
        for name in map(str, adapter.classes):
            kind = find_if_imported(name) if name.rpartition(".")[0] == module else None
            if isinstance(kind, type):
                count_as_library(module.partition(".")[0])
                _watch(adapter, kind)


def attach_adapter(adapter: Adapter) -> None:
    for kind in adapter.loaded_classes():
        _watch(adapter, kind)


def _watch(adapter: Adapter, base: type) -> None:
    hooks = dict.fromkeys(adapter.iter_methods, around(functools.partial(watch_iter, adapter)))
    if any(plain_method(base, name) for name in adapter.batch_methods):
        if "__next__" in adapter.batch_methods:  # it is its own iterator
            hooks.clear()
        hooks |= dict.fromkeys(
            adapter.batch_methods, around(functools.partial(watch_batch, adapter))
        )

    def hook_class(kind: type) -> None:
        """Hook one class. Leave a user's subclass alone, unless the adapter is theirs too."""
        if is_installed(kind) or kind is base or adapter not in LIBRARY_ADAPTERS:
            for name, wrap in hooks.items():
                if name in vars(kind) or kind is base:
                    hook_method(kind, name, wrap)

    ownership.hook_starts(for_good)
    if not adapter.is_its_iterator:
        origins.note_constructions(base)
    for_class_and_subclasses(base, hook_class)
