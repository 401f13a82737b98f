"""`workload=sample` and `workload=overview`: the dataset alone, with no loader around it."""

from dataclasses import dataclass

from dlprof.analysis.result import PERCENTILES
from dlprof.config.options import Positive
from dlprof.records import select, total
from dlprof.supervisor.run import Supervisor
from dlprof.supervisor.trial import Outcome

ALONE = {"ranks": 1}


@dataclass(frozen=True)
class Sample:
    reads = ("dataset",)

    samples: Positive | None = None

    def run(self, supervisor: Supervisor) -> Outcome:
        limit = {"measure.epochs": 1, "measure.max_batches": self.samples} if self.samples else {}
        outcome = supervisor.repeated(
            "sample", {"_target_": "dlprof.trial.tasks.sample"}, ALONE | limit
        )
        if (result := outcome.headline).get("make_mean_s"):
            own = {key: result[key] for key in ("trial", "loader")}
            stages = select(supervisor.records, "stage", **own)
            named = [stage for stage in stages if stage["parents"] or stage["name"] != "other"]
            statistics = ("mean", "std", *(f"p{percent}" for percent in PERCENTILES))
            supervisor.write(
                {"kind": "latency", **own, "samples": result["samples"]}
                | {f"{name}_s": result[f"make_{name}_s"] for name in statistics}
                | {"stages_s": total(named, "mean_s"), "staged_sample_s": total(stages, "mean_s")}
            )
        return outcome


@dataclass(frozen=True)
class Overview:
    reads = ("dataset",)

    def run(self, supervisor: Supervisor) -> Outcome:
        return supervisor.trial("overview", {"_target_": "dlprof.trial.tasks.describe"}, ALONE)
