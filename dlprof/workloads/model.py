"""`workload=train` and `workload=eval`: feed a real model, then find its ceiling."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from dlprof.analysis.interval import ratio_interval
from dlprof.config.options import Count
from dlprof.records import TORCH_TRACE_FILE, schema
from dlprof.supervisor.run import Supervisor
from dlprof.supervisor.trial import Outcome

# In a run of fixed length, the replay is as long, within these bounds.
REPLAYED_STEPS = (4, 100)


@dataclass(frozen=True)
class Train:
    """Trains a model on the loader, and then on cached batches to find its highest rate."""

    reads: ClassVar = ("dataset", "loader", "device", "model")
    trains: ClassVar = True

    amp: bool | Literal["bf16", "fp16"] = False
    warmup_steps: Count = 3
    ceiling: bool = True
    trace_steps: Count = 0

    def run(self, supervisor: Supervisor) -> Outcome:
        task = {"_target_": "dlprof.trial.tasks.feed_model", "trains": self.trains}
        task |= {"amp": self.amp, "warmup_steps": self.warmup_steps}
        tracing = {
            "trace_steps": self.trace_steps,
            "trace_file": str(supervisor.directory / TORCH_TRACE_FILE),
        }
        fed = supervisor.repeated("train" if self.trains else "eval", task | tracing)
        if fed.status != "ok" or not (self.ceiling and fed.headline):
            return fed
        overrides = self._replay_overrides(supervisor, fed.headline)
        cached = supervisor.repeated("cached", task | {"replayed": True}, overrides)
        if cached.status != "ok" or not cached.headline:
            return replace(cached, results=fed.results)
        supervisor.write(_ceiling(fed.headline, cached.headline))
        return fed

    def _replay_overrides(self, supervisor: Supervisor, fed: schema.Result) -> dict[str, Any]:
        overrides = {"measure.probes": False, "measure.cache": "as_is", "measure.max_batches": None}
        if supervisor.config["measure"]["epochs"] is None:
            return overrides
        steps = min(max(fed["batches"] // fed["ranks"], REPLAYED_STEPS[0]), REPLAYED_STEPS[1])
        return overrides | {"measure.epochs": 1, "measure.max_batches": self.warmup_steps + steps}


@dataclass(frozen=True)
class Eval(Train):
    """Like `Train`, but only evaluates the model."""

    trains: ClassVar = False


def _ceiling(fed: schema.Result, cached: schema.Result) -> schema.Ceiling:
    real, best = fed["samples_per_s"], cached["samples_per_s"]
    return {
        "kind": "ceiling",
        "samples_per_s": real,
        "cached_samples_per_s": best,
        "cached_samples_per_s_ci95": cached["samples_per_s_ci95"],
        "headroom": best / real if best and real else None,
        "headroom_ci95": ratio_interval(cached, fed),
        "steady": fed["steady"] and cached["steady"],
    }
