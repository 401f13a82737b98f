"""Builds the records that sum up a loader, at the end of its trial or for an unfinished run."""

from typing import Final

from dlprof.analysis import ranks
from dlprof.analysis.notes import notes
from dlprof.analysis.result import (
    FAULTS,
    helper_worker_records,
    result,
    with_receiving,
    worker_records,
)
from dlprof.analysis.views import View, is_about
from dlprof.records import Record, group, labelled, schema, select
from dlprof.records.run import Run, summary_of

UNFINISHED: Final = "unfinished"


def conclusion(
    records: list[Record], probed: list[schema.Probed], stop_reason: str, header: schema.Header
) -> list[Record]:
    """Sum up the `records` of one trial and loader. `probed` holds what its probes measured."""
    outcome = result(records, stop_reason)
    found: list[Record] = [
        with_receiving(each, records) if each["kind"] == "handover" else each for each in probed
    ]
    if select(probed, schema.Handover):
        found += worker_records(records)
    elif crews := select(probed, schema.Crew):
        found += helper_worker_records(crews[0], select(records, schema.Loader)[0], outcome)
    if outcome["ranks"] > 1:
        each_rank = list(ranks.rank_records(records))
        outcome["slowest_rank"] = ranks.slowest_first(each_rank)[0]["rank"]
        found += each_rank
        found += ranks.node_records(records)
    found.append(outcome)
    if stop_reason not in FAULTS:  # a fault says more than any note on its figures
        found += list(notes(View(outcome, records + found, header)))
    return found


def latest_view(run: Run, trial: int, loader: str) -> View:
    """Return a view of a loader that is still being measured, from its records so far."""
    own = [record for record in run.records if is_about(record, trial, loader)]
    interims = select(own, schema.Interim)
    probed = interims[-1]["records"] if interims else []
    found = [
        labelled(record, trial=trial, loader=loader)
        for record in conclusion(own, probed, UNFINISHED, run.header)
    ]
    return View(select(found, schema.Result)[0], own + found, run.header)


def complete_run(run: Run) -> Run:
    """Return `run` with the final records that it lacks if it was killed or is still going."""
    if run.select(schema.Summary):
        return run
    records, stored = list(run.records), set(map(id, run.records))
    for trial, loaders in group(run.select(schema.Loader), lambda each: each["trial"]).items():
        for name in dict.fromkeys(each["loader"] for each in loaders):
            if not run.select(schema.Result, trial=trial, loader=name):
                view = latest_view(run, trial, name)
                records += [record for record in view.records if id(record) not in stored]
        if not run.select(schema.Trial, trial=trial):
            records.append(trial_record(trial, UNFINISHED, UNFINISHED))
    return Run(run.directory, [*records, summary_of(headline_of(records), UNFINISHED)])


def trial_record(
    trial: int, label: str, status: schema.Status, error: str | None = None
) -> schema.Trial:
    """Build the `trial` record for a trial whose supervisor wrote none."""
    return {
        "kind": "trial",
        "trial": trial,
        "label": label,
        "repeat": 0,
        "overrides": [],
        "status": status,
        "error": error,
    }


def headline_of(records: list[Record]) -> schema.Result | None:
    """Return the result of the loader that ran longest in the first trial."""
    results, windows = select(records, schema.Result), select(records, schema.Window)

    def time_spent(result: schema.Result) -> float:
        own = select(windows, schema.Window, trial=result["trial"], loader=result["loader"])
        return sum(window["duration_s"] for window in own)

    first_trial = [each for each in results if each["trial"] == results[0]["trial"]]
    return max(first_trial, key=time_spent, default=None)
