"""`workload=train`: feed a real model."""

from dataclasses import dataclass

from dlprof.supervisor.run import Supervisor
from dlprof.supervisor.trial import Outcome


@dataclass(frozen=True)
class Train:
    reads = ("dataset", "loader", "device", "model")

    def run(self, supervisor: Supervisor) -> Outcome:
        return supervisor.repeated("train", {"_target_": "dlprof.trial.tasks.train"})
