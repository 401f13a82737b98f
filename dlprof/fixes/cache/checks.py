"""The cache's second guard against stale entries."""

import time

from dlprof.fixes.notices import give_up, print_once
from dlprof.storage.store import CacheDir

# A worker checks its first hit, and then one in this many, within this share of its time.
ONE_IN, SHARE_OF_TIME = 100, 0.05
# Calls and frames, of which a sample has many, are checked by the clock alone.
CHECKING_SHARE, CHECKS_APART_S = 0.01, 2.0


class SpotChecks:
    """Chooses the cache hits that are made again and compared with their entries."""

    def __init__(self, cache_dir: CacheDir, fix_name: str) -> None:
        self._fix_name = fix_name
        self._cache_dir, self._hits, self._due = cache_dir, ONE_IN, 0.0
        self.has_failed, self._checked_at = False, time.monotonic()

    def is_due(self, hits: int) -> bool:
        self._hits += hits
        if is_due := self._hits >= ONE_IN and time.monotonic() >= self._due:
            self._hits = 0
        return is_due

    def is_time(self, cost_s: float) -> bool:
        """Return whether a check that takes `cost_s` is affordable now. If so, it must be made."""
        now = time.monotonic()
        if is_time := now > self._checked_at + max(cost_s / CHECKING_SHARE, CHECKS_APART_S):
            self._checked_at = now
        return is_time

    def judge(self, is_same: bool, what: str, took_s: float) -> None:
        """Record a check. A mismatch turns the cache directory off for all processes and runs."""
        self._due = time.monotonic() + took_s / SHARE_OF_TIME
        if not is_same:
            self.has_failed = True
            self._cache_dir.turn_off(reason := f"{what} was not what the cache held for it")
            why = f"{reason}, though nothing that it watches had changed"
            print_once(
                f"WARNING: the cache is now off: {why}. Earlier hits may have been stale too."
            )
            give_up(self._fix_name, reason)
