"""Tells a hang from a slow start."""

from dlprof import units
from dlprof.config.measure import Measure
from dlprof.wire import events
from dlprof.wire.shared import Activity

# An epoch's first batches open files, fill caches and compile the model.
OPENING_BATCHES = 2
OPENING_ALLOWANCE = 4
# At an epoch's end, DataLoader waits up to this long for each worker in turn to exit.
WORKER_EXIT_S = 5.0


class Watchdog:
    """For one rank. Progress is any event, any batch, and any sample that a worker begins."""

    def __init__(self, measure: Measure) -> None:
        self._measure = measure
        self.phase: str | None = "starting Python"  # None while batches should be flowing
        self._progress_s = 0.0
        self._workers_awaited = 0
        self._workers_leaving: set[int] = set()
        self._is_tapped = False
        self._batches = 0
        self._activities: dict[str, tuple[Activity, float, bool]] = {}

    @property
    def is_starting_workers(self) -> bool:
        return self.phase == "starting the workers" or self._workers_awaited > 0

    def see_event(self, event: events.Event, now_s: float) -> None:
        match event["event"]:
            case "lines" | "sampled" | "late":  # the sampler reports on a stuck worker too
                return
            case "phase":
                self.phase = event["phase"]
            case "epoch":
                self.phase, self._batches = "starting the workers", 0
                self._workers_leaving.clear()
            case "iterating":
                self.phase = None
            case "pipeline":
                self._workers_awaited += event["workers"]
                self._is_tapped = True
            case "ready":
                self._workers_awaited -= 1
            case "leaving":
                self._workers_leaving.add(event["worker"])
            case "rows":
                self._batches += len(event["rows"])
        self._progress_s = now_s

    def excuse(self, until_s: float) -> None:
        """Do not count the silence until then, when the rank was waiting or working."""
        self._progress_s = max(self._progress_s, until_s)

    def see_activities(self, activities: dict[str, Activity], now_s: float) -> None:
        earlier, self._activities = self._activities, {}
        for name, activity in activities.items():
            if name in earlier and earlier[name][0] == activity:
                self._activities[name] = earlier[name]
            else:
                self._activities[name] = activity, now_s, self._is_opening
                self._progress_s = now_s

    def silence(self, now_s: float) -> float:
        return now_s - self._progress_s

    def stuck(self, now_s: float) -> list[tuple[float, str, Activity]]:
        """How long each busy slot has shown the same work, the longest first."""
        busy = [(now_s - since, n, a) for n, (a, since, _) in self._activities.items() if a.doing]
        return sorted(busy, key=lambda each: -each[0])

    def verdict(self, now_s: float) -> str | None:
        """Why this is a hang, if it is one."""
        stall, silence = self._measure.stall_seconds, self.silence(now_s)
        # Where the workers cannot be seen, their start lasts until the first batch.
        if self.phase or self._workers_awaited > 0 or not (self._is_tapped or self._batches):
            if silence <= self._measure.startup_limit:
                return None
            return (
                f"No progress for {units.seconds(silence)} while "
                f"{self.phase or 'starting the workers'}. If that is only slow, raise "
                "measure.startup_seconds."
            )
        # With in_order=false the other workers carry on past one that is stuck.
        activities = self._activities.values()
        stuck = [(now_s - since, opening, 0.0) for a, since, opening in activities if a.doing]
        exits_s = WORKER_EXIT_S * len(self._workers_leaving)
        for seconds, is_opening, excused_s in [(silence, self._is_opening, exits_s), *stuck]:
            if seconds > excused_s + stall * (OPENING_ALLOWANCE if is_opening else 1):
                return (
                    f"No progress for {units.seconds(seconds)}. If a sample or a step can take "
                    "that long, raise measure.stall_seconds."
                )
        return None

    @property
    def _is_opening(self) -> bool:
        return self._batches < OPENING_BATCHES or self._workers_awaited > 0
