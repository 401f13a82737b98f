"""`dlprof.register_adapter`: adds support for a user's own kind of loader."""

import os
from typing import TypeVar

from dlprof.instrument.loaders.adapters import ADAPTERS
from dlprof.instrument.loaders.base import Adapter
from dlprof.instrument.script import libraries

Kind = TypeVar("Kind", bound=type[Adapter])


def register_adapter(kind: Kind) -> Kind:
    """Register the decorated `Adapter` subclass. Its loaders are hooked only by `dlprof watch`."""
    if not (isinstance(kind, type) and issubclass(kind, Adapter)):
        raise TypeError(f"register_adapter() needs a subclass of dlprof.Adapter, not {kind!r}")
    adapter = kind()
    classes = adapter.classes
    if not (isinstance(classes, list | tuple) and all(isinstance(c, type) for c in classes or [0])):
        raise TypeError(f"{kind.__name__} needs its loader's class, as in: classes = [MyLoader]")
    ADAPTERS.insert(0, adapter)
    if os.environ.get("DLPROF_WATCH"):
        libraries.attach_adapter(adapter)
    return kind
