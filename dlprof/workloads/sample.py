"""`workload=sample` and `workload=overview`: the dataset alone, with no loader around it."""

from dataclasses import dataclass

from dlprof.analysis.times import distribution
from dlprof.config.options import Positive
from dlprof.records import Record, schema, select, total
from dlprof.supervisor.run import Supervisor
from dlprof.supervisor.trial import Outcome

ONE_RANK = {"ranks": 1}


@dataclass(frozen=True)
class Sample:
    """Times single samples and their stages."""

    reads = ("dataset",)

    samples: Positive | None = None

    def run(self, supervisor: Supervisor) -> Outcome:
        limit = {"measure.epochs": 1, "measure.max_batches": self.samples} if self.samples else {}
        outcome = supervisor.repeated(
            "sample", {"_target_": "dlprof.trial.tasks.sample"}, ONE_RANK | limit
        )
        if outcome.headline and outcome.headline["make_mean_s"]:
            supervisor.write(_latency(outcome.headline, supervisor.records))
        return outcome


@dataclass(frozen=True)
class Overview:
    """Describes the dataset, one of its samples and its files."""

    reads = ("dataset",)

    def run(self, supervisor: Supervisor) -> Outcome:
        return supervisor.trial("overview", {"_target_": "dlprof.trial.tasks.describe"}, ONE_RANK)


def _latency(result: schema.Result, records: list[Record]) -> schema.Latency:
    stages = select(records, schema.Stage, trial=result["trial"], loader=result["loader"])
    named = [stage for stage in stages if stage["parents"] or stage["name"] != "other"]
    return {
        "kind": "latency",
        "trial": result["trial"],
        "loader": result["loader"],
        "samples": result["samples"],
        **distribution(result, "make"),
        "stages_s": total(stage["mean_s"] for stage in named),
        "staged_sample_s": total(stage["mean_s"] for stage in stages),
    }
