"""Presents a run one loader at a time, and spells a loader's settings as its user writes them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from dlprof import units
from dlprof.analysis.result import combine_repeats
from dlprof.config.options import Config
from dlprof.records import Kind, Record, by_label, group, has_labels, name_of, schema, select
from dlprof.records.run import Origin, Run, origin_of

TURNS = 4


@dataclass(frozen=True)
class View:
    """One loader's result, with the records of its trial."""

    result: schema.Result
    records: list[Record]
    header: schema.Header

    @cached_property
    def _kinds(self) -> dict[str, list[Record]]:
        return by_label(self.records, "kind")

    def select(self, kind: type[Kind]) -> list[Kind]:
        return cast(list[Kind], self._kinds.get(name_of(kind), []))

    def one(self, kind: type[Kind]) -> Kind | None:
        """Return the first record of a kind, or None."""
        return next(iter(self.select(kind)), None)

    @property
    def origin(self) -> Origin:
        return origin_of(self.header)

    @property
    def loader(self) -> schema.Loader:
        return self.select(schema.Loader)[0]

    @property
    def workers(self) -> int:
        return self.loader["num_workers"] or 0

    @property
    def working_workers(self) -> int | None:
        """Return how many of a stream's workers make batches, on its best rank. Return None until
        each has had a few turns."""
        spans = self.select(schema.Span)
        if not (self.loader["is_stream"] and self.workers > 1 and self.one(schema.Worker)):
            return None
        if len(spans) < TURNS * self.workers * self.result["ranks"] or not self.loader["in_order"]:
            return None
        by_rank = group(spans, lambda span: span["rank"]).values()
        return max(len({span["worker"] for span in own}) for own in by_rank)

    @property
    def works_in_the_loop(self) -> bool:
        """Return whether the fetching thread, not helper threads, does most of a fetch's work."""
        crew = self.one(schema.Crew)
        if crew is None or crew["own_s"] <= crew["fetching_s"] / 2:
            return False
        return crew["own_s"] > max(crew["busy_s"], default=0.0) / 2

    @property
    def local_ranks(self) -> int:
        return len(select(self.select(schema.Loader), schema.Loader, node=self.loader["node"]))

    @property
    def cores(self) -> float:
        return float(self.header["environment"]["usable_cores"])

    @property
    def batch_size(self) -> float:
        return self.result["samples"] / max(1, self.result["batches"])

    @property
    def batch_s(self) -> float | None:
        """Return the seconds from one batch to the next, on one rank."""
        rate = self.result["samples_per_s"]
        return self.batch_size * self.result["ranks"] / rate if rate else None

    @property
    def cores_of_others(self) -> float | None:
        """Return how many of the usable cores other programs take. Under a CPU quota, they are
        taken to fill the cores beyond the quota first."""
        others, allowed = (
            self.result["other_busy_cores"],
            self.header["environment"]["allowed_cores"],
        )
        return None if others is None else max(0.0, others - max(0.0, allowed - self.cores))

    @property
    def epoch_batches(self) -> int | None:
        """Return the number of batches in a whole epoch, even if the run cut it short."""
        complete = (epoch["batches"] for epoch in self.select(schema.Epoch) if epoch["complete"])
        return self.loader["length"] or max(complete, default=None)

    def config(self, section: str) -> Config:
        return dict(self.header["config"].get(section) or {})


def is_about(record: Record, trial: int, loader: str) -> bool:
    """Return whether `record` applies to this loader. One without a loader applies to all of its
    trial's, unless it is a note."""
    is_shared = record["kind"] != "note" and has_labels(record, trial=trial, loader=None)
    return is_shared or has_labels(record, trial=trial, loader=loader)


def view_of(run: Run, result: schema.Result) -> View:
    trial, name = result["trial"], result["loader"]
    return View(result, [each for each in run.records if is_about(each, trial, name)], run.header)


def views(run: Run) -> Iterator[View]:
    """Yield a view of each loader of the headline trial, over its repeats, the headline first."""
    if not (headline := run.result):
        return
    trials = run.select(schema.Trial)
    label = next((each["label"] for each in trials if each["trial"] == headline["trial"]), None)
    sound = {each["trial"] for each in trials if each["label"] == label and each["status"] == "ok"}
    shown = sound or {headline["trial"]}
    results = [each for each in run.select(schema.Result) if each["trial"] in shown]
    results.sort(key=lambda each: each["loader"] != headline["loader"])
    for repeats in group(results, lambda each: each["loader"]).values():
        yield view_of(run, combine_repeats(repeats))


def stage_name(stage: schema.Stage) -> str:
    return " > ".join([*stage["parents"], stage["name"]])


def measured_views(run: Run) -> list[View]:
    """Return the views of the loaders that gave at least one batch."""
    return [view for view in views(run) if view.result["batches"]]


# What the flags that set a DataLoader's arguments are usually called.
FLAGS = {
    "num_workers": r"j|w|nw|nj|.*(workers?|worker_count|threads|n_?jobs)",
    "batch_size": r"b|bs|.*batch(_?size)?",
    "prefetch_factor": r".*prefetch(_factor)?",
}
FLAG = re.compile(r"(-\w)(\d+)|([-+]*[\w.-]+=)(.*)")
OF_EVALUATION = re.compile(r"val|test", re.IGNORECASE)


def spell_setting(loader: schema.Loader, name: str, value: Any) -> str:
    if flag := flag_for(loader, name):
        return f"{flag}{value} in place of {flag}{loader.get(name)}"
    return loader.get("spelling", {}).get(name, f"{name}={{}}").format(value)


def with_place(loader: schema.Loader, settings: str) -> str:
    if "built_at" not in loader or " in place of -" in settings:
        return settings
    return f"{settings} ({built_at(loader)})"


def built_at(loader: schema.Loader) -> str:
    file, _, line = loader["built_at"].rpartition(":")
    return f"{units.short_path(file)}:{line}"


def flag_for(loader: schema.Loader, name: str) -> str | None:
    """Return the script's flag for `name`, such as `-j ` or `--workers=`, if exactly one fits."""
    if name not in FLAGS or "script" not in loader:
        return None
    found = {
        flag
        for flag, value in _flags(loader["script"]["args"])
        if value == str(loader.get(name))
        and re.fullmatch(FLAGS[name], flag.strip("-+= ").replace("-", "_"), re.IGNORECASE)
    }
    fitting = {f for f in found if bool(OF_EVALUATION.search(f)) != loader["is_training"]}
    candidates = fitting or (set() if loader["is_training"] else found)
    return candidates.pop() if len(candidates) == 1 else None


def _flags(args: list[str]) -> Iterator[tuple[str, str]]:
    for word, following in zip(args, [*args[1:], ""], strict=False):
        if match := FLAG.fullmatch(word):
            yield match[1] or match[3], match[2] or match[4]
        elif word.startswith("-"):
            yield f"{word} ", following
