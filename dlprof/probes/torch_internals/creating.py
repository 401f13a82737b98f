"""The iterator that this thread is creating."""

import threading
from typing import Any

from dlprof.probes.settings import Settings


class _Creating(threading.local):
    loader: Any = None
    settings: Settings | None = None
    clock: Any = None  # of its sampler
    pickled: tuple[int, float] | None = None  # the bytes and the seconds, for its last worker


creating = _Creating()
