"""Where a script's main thread spends the time before its first loader is iterated."""

import sys
import time
from collections import defaultdict
from types import FrameType

from dlprof.probes.places import CallPath, Places, describe_paths
from dlprof.wire import events

MAX_PATHS, NOTICEABLE_S = 2000, 1.0


class SetUp:
    def __init__(self) -> None:
        self._places: Places | None = None
        self._paths: dict[CallPath, float] = defaultdict(float)
        self._last: float | None = None

    def see(self, frames: list[FrameType], period_s: float) -> None:
        """Without frames, the time since the last look is left out."""
        last, self._last = self._last, time.perf_counter()
        self._places = self._places or Places(None)
        if last and (own := self._places.without_ours(frames)) and len(self._paths) < MAX_PATHS:
            places, inside = self._places.path(own)
            # Native code that held the GIL is seen after its end, so only its caller is known.
            if self._last - last > 1.5 * period_s + 2 * sys.getswitchinterval() and len(places) > 1:
                places, inside = places[:-1], None
            self._paths[places, inside] += self._last - last

    def take(self, loader: int) -> events.Lines | None:
        paths, self._paths = dict(self._paths), defaultdict(float)
        if sum(paths.values()) < NOTICEABLE_S:
            return None
        return {
            "event": "lines",
            "loader": loader,
            "work": "set_up",
            "lines": [],
            "paths": describe_paths(paths),
            "helped": [],
        }


set_up = SetUp()
