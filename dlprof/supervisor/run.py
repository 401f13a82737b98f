"""Supervises one run, from its first record to its last."""

import hashlib
import itertools
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from dlprof import units
from dlprof.analysis.conclusion import latest_view
from dlprof.analysis.derived import derive
from dlprof.analysis.diagnosis import forecasts
from dlprof.analysis.result import combine_repeats
from dlprof.config import recipe
from dlprof.config.options import Config
from dlprof.config.sections import Measure
from dlprof.records import SCHEMA, STATS_FILE, Json, Record, labelled, schema
from dlprof.records.progress import Display
from dlprof.records.run import Run, summary_of
from dlprof.records.secrets import Secrets, is_secret_name
from dlprof.records.writer import Writer, as_line, rescue_folder
from dlprof.supervisor.cluster import Cluster
from dlprof.supervisor.follower import Follower
from dlprof.supervisor.nodes import Node
from dlprof.supervisor.processes import interrupts
from dlprof.supervisor.processes.awake import Clock
from dlprof.supervisor.trial import Outcome, Policy


class Supervisor:
    """Runs the trials that a workload asks for, and writes every record of the run."""

    def __init__(
        self,
        directory: Path,
        config: Config,
        environment: schema.Environment,
        display: Display,
        provenance: schema.Provenance | None = None,
        cluster: Cluster | None = None,
    ) -> None:
        self.directory, self.config = directory, config
        self.display, self._cluster = display, cluster or Cluster()
        self._foretold: set[str] = set()
        self._numbers = itertools.count()
        provenance = provenance or {}
        secrets = _secrets_in(
            [config, *map(provenance.get, ("watched", "proved", "fixed", "attached"))]
        )
        self._writer = Writer(directory, secrets)
        self.header: schema.Header = {
            "kind": "run",
            "schema": SCHEMA,
            "started": _now(),
            **provenance,
            "config": config,
            "environment": environment,
            "config_hash": _hash_of(secrets.out_of(config)),
        }
        self.write(self.header)

    @property
    def records(self) -> list[Record]:
        return self._writer.records

    def write(self, record: Record) -> None:
        self._writer.write(record)
        if record["kind"] == "interim" or record["kind"] == "stall":
            self._forecast(record["trial"], record["loader"])

    def as_stored(self, record: Record) -> Json:
        return dict(self._writer.as_stored(record))

    def _forecast(self, trial: int, loader: str) -> None:
        """Warn at once of each new problem that is about to end the run."""
        for finding in forecasts(latest_view(Run(self.directory, self.records), trial, loader)):
            if finding["code"] not in self._foretold:
                self._foretold.add(finding["code"])
                self.write({**finding, "kind": "forecast", "trial": trial})
                self.display.relay([f"dlprof: {finding['message']} Fix: {finding['fix']}"])

    def trial(
        self, label: str, task: Config, overrides: dict[str, Any] | None = None, repeat: int = 0
    ) -> Outcome:
        """Run `task` in fresh processes, on the run's config with some dotted keys changed."""
        if interrupts.is_pending():
            return Outcome("interrupted")
        config = recipe.with_changes(self.config, self.header.get("links", {}), overrides or {})
        spec = {"config": config, "task": task}
        directory = Path(self.header["environment"]["directory"])
        policy, clock = Policy(Measure(**config["measure"]), config["ranks"]), Clock()
        nodes = self._cluster.start(spec, directory, clock)
        return self.follow(label, nodes, policy, clock, repeat, overrides)

    def repeated(
        self, label: str, task: Config, overrides: dict[str, Any] | None = None
    ) -> Outcome:
        """Run `measure.repeats` trials, or up to the first fault, and combine their outcomes."""
        outcomes = []
        for repeat in range(self.config["measure"]["repeats"]):
            outcomes.append(self.trial(label, task, overrides, repeat))
            if outcomes[-1].status != "ok":
                break
        sound = [outcome for outcome in outcomes if outcome.status == "ok"] or outcomes
        results = {
            name: combine_repeats([o.results[name] for o in sound]) for name in sound[0].results
        }
        return replace(outcomes[-1], results=results)

    def follow(
        self,
        label: str,
        nodes: Sequence[Node],
        policy: Policy,
        clock: Clock,
        repeat: int = 0,
        overrides: dict[str, Any] | None = None,
    ) -> Outcome:
        """Record a trial whose processes have been started, until it ends."""
        number = next(self._numbers)

        def write(record: Record) -> None:
            self.write(labelled(record, trial=number))

        shown = f"{label}, repeat {repeat + 1}" if repeat else label
        outcome = Follower(shown, policy, self.header, write, self.display, clock).follow(nodes)
        self.write(
            {
                "kind": "trial",
                "trial": number,
                "label": label,
                "repeat": repeat,
                "overrides": [f"{k}={units.setting(v)}" for k, v in (overrides or {}).items()],
                "status": outcome.status,
                "error": outcome.error,
            }
        )
        results = {
            name: labelled(result, trial=number, loader=name)
            for name, result in outcome.results.items()
        }
        return replace(outcome, results=results)

    def finish(self, outcome: Outcome) -> None:
        ending = summary_of(
            outcome.headline, outcome.status, outcome.error, outcome.is_config, ended=_now()
        )
        for record in [*derive(Run(self.directory, [*self.records, ending])), ending]:
            self.write(record)
        self._writer.close()
        if self._writer.failure:
            self._rescue(self._writer.failure)

    def _rescue(self, failure: OSError) -> None:
        """Save the records from memory to a temporary folder, after writing them has failed."""
        problem = f"dlprof: {self.directory / STATS_FILE} is incomplete: {failure.strerror}."
        try:
            folder = rescue_folder()
            (folder / STATS_FILE).write_bytes(b"".join(map(as_line, self.records)))
        except OSError:
            self.display.relay([f"{problem} Make room, and run it again."])
        else:
            self.display.relay([f"{problem} All records were saved in {folder} instead."])


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="milliseconds")


def _secrets_in(given: Any) -> Secrets:
    variables = (
        value for name, value in os.environ.items() if is_secret_name(name) and name != "PWD"
    )
    return Secrets(given, variables)


def _hash_of(config: Config) -> str:
    return hashlib.sha256(json.dumps(config, sort_keys=True, default=str).encode()).hexdigest()[:16]
