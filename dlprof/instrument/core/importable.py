"""Checks that a new process can import dlprof, which may reach a script only by its environment."""

import os
import sys

from dlprof.system.code_owners import PACKAGE, SITE


def is_importable() -> bool:
    """Return whether a Python that multiprocessing starts now could import dlprof."""
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if str(SITE) in paths and os.environ.get("DLPROF_WATCH"):
        return True
    finders = [finder for finder in sys.meta_path if not hasattr(finder, "lends_dlprof")]
    specs = (finder.find_spec("dlprof", None) for finder in finders if hasattr(finder, "find_spec"))
    return any(spec and spec.origin == str(PACKAGE / "__init__.py") for spec in specs)
