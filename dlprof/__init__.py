"""A profiler for PyTorch data loading. Importing it does not import torch."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from dlprof.errors import NOT_ON_WINDOWS, ConfigError, DataError
from dlprof.instrument.core.stages import stage

if TYPE_CHECKING:
    from dlprof.adapters import register_adapter
    from dlprof.fixes.apply import apply
    from dlprof.instrument.loaders.base import Adapter
    from dlprof.instrument.script.monitor import Monitor, monitor
    from dlprof.notebook.fixing import Fixes, fix
    from dlprof.notebook.profiling import Profile, ProfileError, profile
    from dlprof.records.tables import Tables, load
    from dlprof.tensorfiles.parallel import load_tensors

__version__ = "0.1.0"
__all__ = [
    "Adapter",
    "ConfigError",
    "DataError",
    "Fixes",
    "Monitor",
    "Profile",
    "ProfileError",
    "Tables",
    "apply",
    "fix",
    "load",
    "load_tensors",
    "monitor",
    "profile",
    "register_adapter",
    "stage",
]

# Every worker imports this package, so whatever is heavy loads on first use.
_HOMES = {
    "Adapter": "dlprof.instrument.loaders.base",
    "register_adapter": "dlprof.adapters",
    "apply": "dlprof.fixes.apply",
    "Fixes": "dlprof.notebook.fixing",
    "fix": "dlprof.notebook.fixing",
    "Monitor": "dlprof.instrument.script.monitor",
    "monitor": "dlprof.instrument.script.monitor",
    "Profile": "dlprof.notebook.profiling",
    "ProfileError": "dlprof.notebook.profiling",
    "profile": "dlprof.notebook.profiling",
    "Tables": "dlprof.records.tables",
    "load": "dlprof.records.tables",
    "load_tensors": "dlprof.tensorfiles.parallel",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dlprof' has no attribute {name!r}")
    if sys.platform == "win32" and name not in ("load", "Tables"):
        raise ConfigError(NOT_ON_WINDOWS)
    return getattr(import_module(_HOMES[name]), name)
