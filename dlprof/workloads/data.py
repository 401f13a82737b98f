"""`workload=data`: fetch batches and move them to the device, with an optional emulated step."""

from dataclasses import dataclass

from dlprof.config.options import Seconds
from dlprof.supervisor.run import Supervisor
from dlprof.supervisor.trial import Outcome


@dataclass(frozen=True)
class Data:
    """Times the configured loader, with `step_time` seconds of emulated compute per batch."""

    step_time: Seconds | list[Seconds] = 0.0

    def run(self, supervisor: Supervisor) -> Outcome:
        task = {"_target_": "dlprof.trial.tasks.fetch", "step_time": self.step_time}
        return supervisor.repeated("data", task)
