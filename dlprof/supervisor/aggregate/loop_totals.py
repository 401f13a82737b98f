"""Adds up the samples of a watched script's main thread, over all its ranks."""

from collections import defaultdict

from dlprof.records import schema
from dlprof.wire import events

LOOP_LINES_KEPT = 20


class LoopTotals:
    def __init__(self) -> None:
        self._seconds = self._blocked_s = 0.0
        self._batches = 0
        # Seconds by activity, file, line, function and source, and then by what was called there.
        self._lines: dict[
            tuple[schema.LoopActivity, str, int, str, str], dict[str | None, float]
        ] = defaultdict(lambda: defaultdict(float))

    def add(self, event: events.LoopLines) -> None:
        self._seconds += event["seconds"]
        self._batches += event["batches"]
        self._blocked_s += event["blocked_s"]
        for activity, lines in event["lines"].items():
            for file, line, function, source, callee, seconds in lines:
                self._lines[activity, file, line, function, source][callee] += seconds

    def records(self) -> list[schema.Probed]:
        if not self._batches or self._seconds <= 0:
            return []
        found: list[schema.Probed] = [
            {
                "kind": "loop",
                "sampled_s": self._seconds,
                "batch_s": self._seconds / self._batches,
                "data_work_s": self._per_batch("data_work") + self._per_batch("freeing"),
                "copy_s": self._per_batch("copy"),
                "waiting_s": self._per_batch("waiting"),
                "blocked_s": self._blocked_s / self._batches,
            }
        ]
        hottest = sorted(self._lines.items(), key=lambda item: -sum(item[1].values()))
        for (activity, file, line, function, source), callees in hottest[:LOOP_LINES_KEPT]:
            found.append(
                {
                    "kind": "loop_line",
                    "activity": activity,
                    "file": file,
                    "line": line,
                    "function": function,
                    "source": source,
                    "calls": max(callees, key=lambda callee: callees[callee]),
                    "mean_s": sum(callees.values()) / self._batches,
                    "share": min(1.0, sum(callees.values()) / self._seconds),
                }
            )
        return found

    def _per_batch(self, activity: schema.LoopActivity) -> float:
        own = (callees for place, callees in self._lines.items() if place[0] == activity)
        return sum(sum(callees.values()) for callees in own) / self._batches
