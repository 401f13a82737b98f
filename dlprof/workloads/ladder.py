"""`workload=ladder`: the pipeline's rate as one part after another is added."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from dlprof.analysis.ladder import losses
from dlprof.analysis.result import trial_figures
from dlprof.config.options import Config, Duration
from dlprof.errors import first_line
from dlprof.records import schema
from dlprof.supervisor.run import Supervisor
from dlprof.supervisor.trial import Outcome

NO_TRANSFORMS = "no transform or mapper was found, so reading cannot be told from mapping"


@dataclass(frozen=True)
class Rung:
    """One step of the ladder. `reach` is how far along the pipeline the data goes."""

    name: str
    reach: str = "consumer"
    workers: int | None = None
    ranks: int = 1
    left_out: str | None = None


@dataclass(frozen=True)
class Ladder:
    """Times each rung, from the bare dataset to all ranks, and records what each part costs."""

    reads = ("dataset", "loader")

    rung_seconds: Duration = 5.0

    def run(self, supervisor: Supervisor) -> Outcome:
        records: list[schema.Rung] = []
        headline = Outcome()
        for rung in _rungs(supervisor.config):
            outcome, left_out = Outcome(), rung.left_out
            if not left_out:
                task = {"_target_": "dlprof.trial.tasks.rung", "reach": rung.reach}
                outcome = supervisor.repeated(
                    rung.name, task, self._overrides(supervisor.config, rung)
                )
                left_out = _why_inseparable(outcome) if rung.reach == "records" else None
            if not left_out and outcome.status != "ok":
                return replace(outcome, results=headline.results or outcome.results)
            if not left_out and rung.reach == "consumer":
                headline = outcome if rung.workers == _workers(supervisor.config) else headline
            records.append(_record(rung, None if left_out else outcome.headline, left_out))
            supervisor.write(records[-1])
        for loss in losses(records, _workers(supervisor.config)):
            supervisor.write(loss)
        return headline

    def _overrides(self, config: Config, rung: Rung) -> dict[str, Any]:
        longest = config["measure"]["max_seconds"] or self.rung_seconds
        overrides = {"ranks": rung.ranks, "measure.probes": False, "measure.max_seconds": longest}
        if rung.workers is not None and "num_workers" in config["loader"]:
            overrides["loader.num_workers"] = rung.workers
        if total := config["loader"].get("total_batch_size"):  # every rung has one rank's batch
            overrides["loader.total_batch_size"] = total // config["ranks"] * rung.ranks
        return overrides


def _workers(config: Config) -> int | None:
    return config["loader"].get("num_workers")  # type: ignore[no-any-return]


def _rungs(config: Config) -> Iterator[Rung]:
    workers, ranks = _workers(config), config["ranks"]
    has_processes = "persistent_workers" in config["loader"]
    yield Rung("dataset", "records", 0)
    yield Rung("mapper", "samples", 0)
    if workers is None:
        yield Rung("workers_0", left_out="the loader has no num_workers to set")
        yield Rung("loader")
    for count in sorted({0, 1, workers}) if workers is not None else ():
        needs_one = "the loader needs at least one worker" if not (count or has_processes) else None
        yield Rung(f"workers_{count}", workers=count, left_out=needs_one)
    in_process = None if workers and has_processes else "no batch passes between processes"
    yield Rung("no_ipc", "collated", workers, left_out=in_process)
    alone = "there is one rank; set ranks=N, or start dlprof with torchrun" if ranks == 1 else None
    yield Rung("all_ranks", workers=workers, ranks=ranks, left_out=alone)


def _why_inseparable(outcome: Outcome) -> str | None:
    """Return why the dataset cannot be timed without its transforms, or None.

    It may need what they return. Any other fault shows on the next rung.
    """
    if outcome.status == "failed" and not outcome.is_config:
        return f"the dataset fails without its transforms ({first_line(outcome.error)})"
    return NO_TRANSFORMS if outcome.status == "ok" and not outcome.results else None


def _record(rung: Rung, result: schema.Result | None, left_out: str | None) -> schema.Rung:
    return {
        "kind": "rung",
        "name": rung.name,
        "workers": rung.workers,
        "ranks": rung.ranks,
        **trial_figures(result),
        "p1_s": result["wait_p1_s"] if result else None,
        "p5_s": result["wait_p5_s"] if result else None,
        "p50_s": result["wait_p50_s"] if result else None,
        "p95_s": result["wait_p95_s"] if result else None,
        "p99_s": result["wait_p99_s"] if result else None,
        "left_out": left_out,
    }
