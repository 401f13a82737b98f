"""The records that sum a loader up, at the end of its trial or from a run that has no end."""

from collections.abc import Iterable

from dlprof.analysis import ranks, workers
from dlprof.analysis.notes import notes
from dlprof.analysis.result import FAULTS, result
from dlprof.analysis.views import View
from dlprof.records import Record, group, select, total
from dlprof.records.run import Run

UNFINISHED = "unfinished"


def conclusion(
    records: list[Record], probed: list[Record], stop_reason: str, header: Record
) -> list[Record]:
    """`records` are those of one trial and loader, and `probed` are what its probes saw."""
    outcome = result(records, stop_reason)
    found = [r | workers.handover(records) if r["kind"] == "handover" else r for r in probed]
    found += _of_kind("worker", workers.worker_records(records) if probed else ())
    if outcome["ranks"] > 1:
        each_rank = list(ranks.rank_records(records))
        outcome["slowest_rank"] = ranks.slowest_first(each_rank)[0]["rank"]
        found += _of_kind("rank", each_rank) + _of_kind("node", ranks.node_records(records))
    found += _of_kind("result", [outcome])
    if stop_reason not in FAULTS:  # a fault says more than any note on its figures
        found += _of_kind("note", notes(View(outcome, records + found, header)))
    return found


def latest_view(records: list[Record], trial: int, loader: str) -> View:
    """Of a loader that is still being measured."""
    own = [r for r in records if r.get("trial") == trial and r.get("loader") in (loader, None)]
    found = [{"trial": trial, "loader": loader} | r for r in _so_far(own, records[0])]
    return View(select(found, "result")[0], own + found, records[0])


def completed(run: Run) -> Run:
    """A run that was killed, or is still going, with the records that its end would have added."""
    if run.select("summary"):
        return run
    records = list(run.records)
    for trial, loaders in group(run.select("loader"), "trial").items():
        for name in group(loaders, "loader"):
            if not run.select("result", trial=trial, loader=name):
                view = latest_view(run.records, trial, name)
                known = set(map(id, run.records))
                records += [record for record in view.records if id(record) not in known]
        if not run.select("trial", trial=trial):
            ending = {"label": UNFINISHED, "status": UNFINISHED, "error": None}
            records.append({"kind": "trial", "trial": trial, "repeat": 0, "overrides": []} | ending)

    def time_spent(each: Record) -> float:
        return (
            total(run.select("window", trial=each["trial"], loader=each["loader"]), "duration_s")
            or 0
        )

    first_trial = next(iter(group(select(records, "result"), "trial").values()), [])
    headline = max(first_trial, key=time_spent, default={})
    ending = {"kind": "summary", "status": UNFINISHED, "error": None}
    return Run(run.directory, [*records, {"samples_per_s": None} | headline | ending])


def _so_far(records: list[Record], header: Record) -> list[Record]:
    interims = select(records, "interim")
    return conclusion(records, interims[-1]["records"] if interims else [], UNFINISHED, header)


def _of_kind(kind: str, records: Iterable[Record]) -> list[Record]:
    return [{"kind": kind} | record for record in records]
