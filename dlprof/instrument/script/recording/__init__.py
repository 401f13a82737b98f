"""The untimed runs of `dlprof prove`, which record every batch that the loop receives.

Unlike watching, this changes the run: it seeds it, may choose its samples, and ends it early.
"""

import functools
import os
from pathlib import Path

from dlprof.wire.recordings import VARIABLE, Plan

FOLDER = Path(os.environ[VARIABLE]) if os.environ.get(VARIABLE) else None


@functools.cache
def plan() -> Plan:
    assert FOLDER
    return Plan.read(FOLDER)
