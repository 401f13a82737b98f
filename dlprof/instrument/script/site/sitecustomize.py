"""Attaches dlprof to a Python that starts, and then runs the user's own `sitecustomize`.

`dlprof watch` and `apply` put this folder first on PYTHONPATH, so every Python that the command
starts runs this file. It must therefore stay valid for all of them, from 2.7 on.
"""

import os
import sys

if sys.version_info[:2] >= (3, 8):  # noqa: UP036
    import _dlprof_attach  # noqa: F401

HERE = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != HERE]
ours = sys.modules.pop("sitecustomize")
try:
    import sitecustomize  # noqa: F401
except ImportError as error:
    if "sitecustomize" not in str(error):
        raise
finally:
    sys.modules.setdefault("sitecustomize", ours)
