"""One run: its first and last records, and the trials that its workload asks for between."""

import hashlib
import itertools
import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from dlprof import units
from dlprof.analysis.conclusion import latest_view
from dlprof.analysis.derived import derive
from dlprof.analysis.diagnosis import forecasts
from dlprof.analysis.result import over_repeats
from dlprof.config import recipe
from dlprof.config.measure import Measure
from dlprof.config.options import Config
from dlprof.records import SCHEMA, STATS_FILE, Record
from dlprof.records.progress import Display
from dlprof.records.run import Run
from dlprof.records.secrets import Secrets, is_secret_name
from dlprof.records.writer import Writer, as_line
from dlprof.supervisor.cluster import Cluster
from dlprof.supervisor.nodes.node import Node
from dlprof.supervisor.processes import interrupts
from dlprof.supervisor.trial import Outcome, TrialFollower

HEADLINE_KEYS = (
    *("samples", "batches", "samples_per_s", "samples_per_s_ci95", "steady", "stop_reason"),
    *("first_batch_s", "wait_share", "peak_pss_bytes", "peak_shm_bytes", "peak_memory_bytes"),
)


class Supervisor:
    def __init__(self, directory: Path, header: Record, display: Display, cluster: Cluster) -> None:
        """`header` has the run's `config`, its `environment`, and what else tells it apart."""
        self.directory = directory
        self.config: Config = header["config"]
        self._display, self._cluster = display, cluster
        self._foretold: set[str] = set()
        self._numbers = itertools.count()
        secrets = _secrets_of(header)
        self._writer = Writer(directory, secrets)
        self.header: Record = {"kind": "run", "schema": SCHEMA, "started": _now()} | header
        self.header["config_hash"] = _hash_of(secrets.out_of(self.config))
        self.write(self.header)

    @property
    def records(self) -> list[Record]:
        return self._writer.records

    def write(self, record: Record) -> None:
        self._writer.write(record)
        if record["kind"] in ("interim", "stall"):
            self._forecast(record["trial"], record["loader"])

    def _forecast(self, trial: int, loader: str) -> None:
        """Say at once what is about to end the run."""
        for finding in forecasts(latest_view(self.records, trial, loader)):
            if finding["code"] not in self._foretold:
                self._foretold.add(finding["code"])
                self.write(finding | {"kind": "forecast", "trial": trial})
                self._display.relay([f"dlprof: {finding['message']} Fix: {finding['fix']}"])

    def trial(
        self, label: str, task: Config, overrides: dict[str, Any] | None = None, repeat: int = 0
    ) -> Outcome:
        """Run `task` in fresh processes, on the run's config with some dotted keys changed."""
        config = recipe.changed(self.config, self.header.get("links", {}), overrides or {})
        spec = {"config": config, "task": task}
        directory = Path(self.header["environment"]["directory"])
        return self.follow(
            label,
            lambda: self._cluster.start(spec, directory),
            Measure(**config["measure"]),
            config["ranks"],
            repeat=repeat,
            overrides=[f"{key}={units.setting(value)}" for key, value in (overrides or {}).items()],
        )

    def repeated(
        self, label: str, task: Config, overrides: dict[str, Any] | None = None
    ) -> Outcome:
        """`measure.repeats` trials as one outcome. The first fault ends them."""
        outcomes = []
        for repeat in range(self.config["measure"]["repeats"]):
            outcomes.append(self.trial(label, task, overrides, repeat))
            if outcomes[-1].status != "ok":
                break
        sound = [outcome for outcome in outcomes if outcome.status == "ok"] or outcomes
        results = {
            name: over_repeats([o.results[name] for o in sound]) for name in sound[0].results
        }
        return replace(outcomes[-1], results=results)

    def follow(
        self,
        label: str,
        start: Callable[[], list[Node]],
        measure: Measure,
        ranks: int,
        **about: Any,
    ) -> Outcome:
        if interrupts.is_pending():
            return Outcome("interrupted")
        number = next(self._numbers)
        write = self.writer_for_trial(number)
        shown = f"{label}, repeat {about['repeat'] + 1}" if about.get("repeat") else label
        follower = TrialFollower(shown, ranks, measure, self.header, write, self._display)
        return self.end_trial(number, label, follower.follow(start()), **about)

    def writer_for_trial(self, number: int) -> Callable[[Record], None]:
        return lambda record: self.write({"kind": record["kind"], "trial": number} | record)

    def end_trial(self, number: int, label: str, outcome: Outcome, **about: Any) -> Outcome:
        ending = {"status": outcome.status, "error": outcome.error}
        self.write({"kind": "trial", "trial": number, "label": label} | about | ending)
        results = {
            name: r | {"trial": number, "loader": name} for name, r in outcome.results.items()
        }
        return replace(outcome, results=results)

    def finish(self, outcome: Outcome) -> None:
        ending: Record = {"kind": "summary", "status": outcome.status, "error": outcome.error}
        ending |= {"config_error": outcome.is_config, "ended": _now()}
        ending |= dict.fromkeys(HEADLINE_KEYS) | outcome.headline
        for record in [*derive(Run(self.directory, [*self.records, ending])), ending]:
            self.write(record)
        self._writer.close()
        if self._writer.failure:
            self._rescue(self._writer.failure)

    def _rescue(self, failure: OSError) -> None:
        """The records are all still in memory, so they go to another disk if one has room."""
        problem = f"dlprof: {self.directory / STATS_FILE} is incomplete: {failure.strerror}."
        try:
            folder = Path(tempfile.mkdtemp(prefix="dlprof-rescued-"))
            (folder / STATS_FILE).write_bytes(b"".join(map(as_line, self.records)))
        except OSError:
            self._display.relay([f"{problem} Make room, and run it again."])
        else:
            self._display.relay([f"{problem} All records were saved in {folder} instead."])


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="milliseconds")


def _secrets_of(header: Record) -> Secrets:
    variables = (
        value for name, value in os.environ.items() if is_secret_name(name) and name != "PWD"
    )
    return Secrets([header["config"], header.get("watched")], variables)


def _hash_of(config: Config) -> str:
    return hashlib.sha256(json.dumps(config, sort_keys=True, default=str).encode()).hexdigest()[:16]
