"""A script's environment may lack dlprof, and the script may clear the variables that lend it."""

import os
import sys

from dlprof.system.code_owners import PACKAGE, SITE


def is_importable() -> bool:
    """Whether a Python that multiprocessing starts now could import dlprof."""
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if str(SITE) in paths and os.environ.get("DLPROF_WATCH"):
        return True
    finders = [finder for finder in sys.meta_path if not hasattr(finder, "lends_dlprof")]
    specs = (finder.find_spec("dlprof", None) for finder in finders if hasattr(finder, "find_spec"))
    return any(spec and spec.origin == str(PACKAGE / "__init__.py") for spec in specs)
