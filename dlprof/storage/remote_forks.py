"""Keeps obstore working after a fork.

obstore starts its network threads once. A forked DataLoader worker inherits none of them, and its
first request would wait forever. So a forked process loads a second copy of obstore's extension
module, which starts threads of its own, and the functions in `FORWARDED` pass their calls to it.
"""

import functools
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType
from typing import Any

from dlprof.errors import ConfigError, first_line

FORWARDED = ("get", "get_range", "get_ranges", "head", "list", "list_with_delimiter")
EXTENSION = "obstore._obstore"

# All by process id. What a child inherits stays untouched, since freeing it could hang too.
_locks: dict[int, threading.Lock] = {}
_extensions: dict[int, ModuleType] = {}
_twins: dict[tuple[int, int], tuple[Any, Any]] = {}


@functools.cache
def fork_safe_obstore() -> Any:
    """The obstore module. Call this before hooking its functions, or forks will skip the hooks."""
    import obstore

    for name in FORWARDED:
        setattr(obstore, name, _forwarding(name, getattr(obstore, name), os.getpid()))
    return obstore


def _forwarding(name: str, original: Callable[..., Any], home: int) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(store: Any, *arguments: Any, **options: Any) -> Any:
        process = os.getpid()
        if process == home or type(store).__name__ == "MemoryStore":  # which needs no threads
            return original(store, *arguments, **options)
        twin = _twin_of(store, process)
        return getattr(_extensions[process], name)(twin, *arguments, **options)

    call.__module__ = "obstore"  # where pickle looks for it
    return call


def _twin_of(store: Any, process: int) -> Any:
    """The same store, made by this process's copy of the extension."""
    key = process, id(store)
    with _locks.setdefault(process, threading.Lock()):
        if process not in _extensions:
            _extensions[process] = _load_copy()
        if key not in _twins:
            native_class = type(store).__mro__[-2]
            arguments, options = store.__getnewargs_ex__()
            twin_class = getattr(_extensions[process]._store, native_class.__name__)
            _twins[key] = store, twin_class(*arguments, **options)  # the store keeps its id taken
    return _twins[key][1]


def _load_copy() -> ModuleType:
    """From a new file, since the system loads each file only once."""
    source = str(sys.modules[EXTENSION].__file__)
    modules = {name: sys.modules[name] for name in list(sys.modules) if name.startswith("obstore")}
    try:
        with tempfile.TemporaryDirectory(prefix="dlprof-") as folder:
            spec = spec_from_file_location(EXTENSION, shutil.copy(source, folder))
            assert spec and spec.loader
            del sys.modules[EXTENSION]  # or Python may fill the original with the copy's contents
            copy = module_from_spec(spec)
            spec.loader.exec_module(copy)
            return copy
    except (ImportError, OSError) as error:
        raise ConfigError(
            f"A forked worker cannot load its own copy of obstore ({first_line(error)}). Set "
            "TMPDIR to a folder that programs may run from, or start workers by spawn."
        ) from None
    finally:
        sys.modules.update(modules)  # the copy registers itself under the same names
