"""`workload=tune`: searches the loader's settings, and confirms the winner."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from dlprof.config.options import (
    ByteSize,
    Config,
    Duration,
    Positive,
    Rule,
    Seconds,
    flattened,
    parse_bytes,
)
from dlprof.errors import ConfigError
from dlprof.supervisor.run import Supervisor
from dlprof.supervisor.trial import Outcome
from dlprof.workloads.tune.bench import Bench, Interrupted
from dlprof.workloads.tune.recommend import recommend
from dlprof.workloads.tune.search import Search

Choices = Annotated[
    Any,
    Rule(
        "keys with a list of values each, such as +workload.search.loader.batch_size=[32,64]",
        lambda v: (
            isinstance(v, dict)
            and all(isinstance(each, list) and each for each in flattened(v).values())
        ),
    ),
]


@dataclass(frozen=True)
class Tune:
    """Finds the loader settings that give the shortest epoch, within a time budget."""

    step_time: Seconds | list[Seconds] = 0.0
    budget_seconds: Duration = 180.0
    max_memory: ByteSize | None = None
    epochs: Positive = 10
    search: Choices = field(default_factory=dict)

    @staticmethod
    def variants(config: Config) -> list[dict[str, Any]]:
        """Return the config changes that the search may make, to check before the job starts."""
        if "num_workers" not in config["loader"]:
            raise ConfigError(
                "workload=tune needs a loader with num_workers to set. Use loader=torch, or add "
                "+loader.num_workers=N if yours takes it."
            )
        known, listed = flattened(config), flattened(config["workload"]["search"])
        for key in listed.keys() - known.keys():
            raise ConfigError(f"workload.search: the config has no {key}.")
        return [{key: value} for key, values in listed.items() for value in values]

    def run(self, supervisor: Supervisor) -> Outcome:
        limit = parse_bytes(self.max_memory) if self.max_memory else None
        bench = Bench(supervisor, self.step_time, self.budget_seconds, limit, self.epochs)
        try:
            winner = Search(bench, flattened(self.search)).run()
            if winner:
                supervisor.write(recommend(bench, winner))
        except Interrupted:
            return Outcome("interrupted", results=bench.headline.results)
        if winner is None and bench.headline.status == "ok":
            reason = bench.seen[0].problem
            return Outcome(
                "failed",
                f"No setting was found that works: {reason}",
                results=bench.headline.results,
            )
        return bench.headline
