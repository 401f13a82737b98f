"""A run, seen one loader at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from dlprof.analysis.result import over_repeats
from dlprof.records import Record, group
from dlprof.records.run import Run


@dataclass(frozen=True)
class View:
    """One loader's result, with the records of the trial that it stands on."""

    result: Record
    records: list[Record]
    header: Record

    @cached_property
    def _kinds(self) -> dict[str, list[Record]]:
        return group(self.records, "kind")

    def select(self, kind: str) -> list[Record]:
        return self._kinds.get(kind, [])

    def one(self, kind: str) -> Record:
        """The first record of a kind; an empty one if there is none."""
        return next(iter(self.select(kind)), {})

    @property
    def loader(self) -> Record:
        return self.one("loader")

    @property
    def workers(self) -> int:
        return int(self.loader["num_workers"] or 0)

    @property
    def local_ranks(self) -> int:
        return len(group(self.select("loader"), "node")[self.loader["node"]])

    @property
    def cores(self) -> float:
        return float(self.header["environment"]["usable_cores"])

    @property
    def batch_size(self) -> float:
        return float(self.result["samples"] / max(1, self.result["batches"]))

    @property
    def epoch_batches(self) -> int | None:
        """Of a whole epoch, even where the run cut it short."""
        complete = (epoch["batches"] for epoch in self.select("epoch") if epoch["complete"])
        return self.loader["length"] or max(complete, default=None)

    def config(self, section: str) -> Record:
        return dict(self.header["config"].get(section) or {})


def view_of(run: Run, result: Record) -> View:
    trial, name = result["trial"], result["loader"]
    own = [
        record
        for record in run.records
        if record.get("trial") == trial
        and record.get("loader") in ((name,) if record["kind"] == "note" else (name, None))
    ]
    return View(result, own, run.header)


def views(run: Run) -> Iterator[View]:
    """The headline trial's loaders, each combined with its repeats. The headline comes first."""
    trials, headline = run.select("trial"), run.summary.get("trial")
    label = next((trial["label"] for trial in trials if trial["trial"] == headline), None)
    sound = {each["trial"] for each in trials if each["label"] == label and each["status"] == "ok"}
    results = [each for each in run.select("result") if each["trial"] in (sound or {headline})]
    results.sort(key=lambda each: each["loader"] != run.summary.get("loader"))
    for repeats in group(results, "loader").values():
        yield view_of(run, over_repeats(repeats))


def stage_name(stage: Record) -> str:
    return " > ".join([*stage["parents"], stage["name"]])
