"""The sections that lead a report: its figures, verdict, findings, notes and any failure."""

from collections.abc import Iterator

from dlprof import units
from dlprof.analysis.diagnosis.spots import place
from dlprof.analysis.loss import slowest_totals, time_lost
from dlprof.analysis.notes import ABOUT_THE_MACHINE
from dlprof.analysis.views import FLAGS, View, built_at, flag_for, measured_views, view_of
from dlprof.analysis.wall_time import rate_over_epochs
from dlprof.records import group, highest, schema
from dlprof.records.run import Run
from dlprof.reports import words
from dlprof.reports.blocks import (
    EVERYWHERE,
    SINGLE_RUNS,
    Bar,
    Block,
    Cell,
    Facts,
    Failure,
    Figure,
    Figures,
    Finding,
    Findings,
    Lead,
    LoaderSection,
    RunSection,
    Span,
    Table,
)

STOP_REASONS = {
    "precise": "stopped when precise",
    "max_seconds": "stopped at the time limit",
    "too_small": "the dataset is too small to settle",
    "epochs": "ran its epochs",
    "exhausted": "the loader ran out",
    "command_ended": "until the command ended",
    "unfinished": "the run has not ended",
    "stop_after": "until --stop-after",
}


def headline(view: View) -> Iterator[Block]:
    result = view.result
    value, detail = _rate(view)
    rows: list[tuple[str, Cell]] = [
        ("Throughput", [Span(f"{value} samples/s", "good"), Span(detail and f"  {detail}")])
    ]
    if not rate_over_epochs(view):
        if result["images_per_s"]:
            rows.append(("", f"{units.number(result['images_per_s'])} images/s"))
        rows += [("", _basis(result)), ("Waiting", _waiting(view))]
    rows.append(("Start-up", _start_up(result)))
    yield Facts([*_source(view.loader), *rows, *_memory(view), *_pauses(view)])


def _rate(view: View) -> tuple[str, str]:
    """Return the one rate that a report gives for a loader, and what qualifies it."""
    if (rate := rate_over_epochs(view)) and (totals := slowest_totals(view)):
        return units.number(
            rate
        ), f"over {units.count(totals['epochs'], 'epoch')}, with their starts"
    interval = view.result["samples_per_s_ci95"]
    return units.number(view.result["samples_per_s"]), units.interval(interval) if interval else ""


def _source(loader: schema.Loader) -> list[tuple[str, str]]:
    if "built_at" not in loader:
        return []
    flags = [f"{flag}{loader.get(key)}" for key in FLAGS if (flag := flag_for(loader, key))]
    given = f", with {' '.join(flags)}" if flags else ""
    return [("Built at" if loader["type"] else "Defined at", built_at(loader) + given)]


def _basis(result: schema.Result) -> str:
    basis = "steady" if result["steady"] else "NOT STEADY"
    if result["measured_s"]:
        basis += f" over {units.seconds(result['measured_s'])}"
    basis += f", {STOP_REASONS.get(result['stop_reason'], result['stop_reason'])}"
    return f"{basis}; mean of {result['repeats']} repeats" if result["repeats"] > 1 else basis


def _waiting(view: View) -> str:
    result = view.result
    waiting = f"{units.percent(result['wait_share'])} of the time"
    if result["device_idle_share"] is not None:
        idle = units.percent(result["device_idle_share"])
        return f"the host {waiting}, which leaves the GPU idle for {idle}"
    if time_lost(view).is_behind_a_thread:
        return f"{waiting}, in a side thread, which is not the training's wait"
    if result["ranks"] > 1:
        waiting += ", on the average rank"
    if result["step_mean_s"] is None and result["transfer_mean_s"] is not None:
        waiting += ", as there is no step (see workload.step_time)"
    return waiting


def _start_up(result: schema.Result) -> str:
    times = {
        "dataset": result["dataset_build_s"],
        "iter()": result["iter_s"],
        "first batch": result["first_batch_s"],
    }
    return ", ".join(f"{name} {units.seconds(s)}" for name, s in times.items() if s is not None)


def _memory(view: View) -> list[tuple[str, str]]:
    result = view.result
    if not result["peak_memory_bytes"]:
        return []
    is_estimate = any(each.get("is_estimate") for each in view.select(schema.Usage))
    peak = f"peak {'about ' if is_estimate else ''}{units.size(result['peak_memory_bytes'])}"
    shm = result["peak_shm_bytes"]
    shared = f", shared memory up to {units.size(shm)}" if shm else ""
    if not result["memory_before_bytes"]:
        return [("Memory", f"{peak} in the whole command{shared}")]
    increase = units.size(result["memory_increase_bytes"])
    before = units.size(result["memory_before_bytes"])
    started = units.size(result["memory_started_bytes"])
    return [
        ("Memory", f"{peak}, {increase} more than before the loader"),
        ("", f"before {before}, started {started}{shared}"),
    ]


def _pauses(view: View) -> Iterator[tuple[str, str]]:
    for pause in view.select(schema.Pause):
        if not pause["rank"]:
            other, seconds = pause["other_loader"], units.seconds(pause["duration_s"])
            cause = f"while {other} ran" if other else "such as checkpoints"
            yield "Pauses", f"{pause['count']} {cause}, {seconds} in all, left out"


HEADLINE = LoaderSection("Result", 10, headline, terminal=("full", "minor", "tuning"))


def figures(run: Run) -> Iterator[Block]:
    result = run.result
    if not (result and result["batches"]):
        return
    view = view_of(run, result)
    (value, detail), step_s = _rate(view), time_lost(view).step_s
    is_sound = result["steady"] or rate_over_epochs(view)
    added = result["memory_increase_bytes"]
    rate = "samples/s before tuning" if run.select(schema.Candidate) else "samples/s"
    yield Figures(
        [
            Figure(value, rate, detail if is_sound else "not a steady rate"),
            Figure(
                words.lost_share(run) if step_s else units.UNKNOWN,
                "lost to data",
                f"a step takes {units.seconds(step_s)}" if step_s else "there is no step",
            ),
            Figure(
                units.seconds(result["first_batch_s"]),
                "first batch",
                f"iter() takes {units.seconds(result['iter_s'])}",
            ),
            Figure(
                units.size(result["peak_memory_bytes"]),
                "peak memory",
                f"{units.size(added)} for the loader" if added else "",
            ),
        ]
    )


FIGURES = RunSection("At a glance", 190, figures, terminal=(), is_conclusion=True)


def diagnosis(run: Run) -> Iterator[Block]:
    for verdict in run.select(schema.Verdict):
        yield Lead(verdict["message"], is_good=verdict["healthy"])
    found = [
        Finding(
            each["code"],
            each["severity"],
            words.finding_weight(each, run),
            each["message"],
            each["fix"],
            _path(each),
        )
        for each in run.select(schema.Finding)
    ]
    if found:
        yield Findings(found)
    if gaps := run.select(schema.Unchecked):
        yield Facts([("Not checked", Span(_describe_unchecked(each), "soft")) for each in gaps])


def _path(finding: schema.Finding) -> list[str]:
    return [f"{place(frame)}: {frame['source']}" for frame in finding.get("path", ())]


def _describe_unchecked(unchecked: schema.Unchecked) -> str:
    codes = f"{', '.join(unchecked['codes'])}: " if unchecked["codes"] else ""
    remedy = f" To check: {unchecked['fix']}" if unchecked["fix"] else ""
    return f"{codes}{unchecked['reason']}.{remedy}"


DIAGNOSIS = RunSection("Diagnosis", 150, diagnosis, terminal=EVERYWHERE, is_conclusion=True)


def failure(run: Run) -> Iterator[Block]:
    if run.summary["status"] != "ok":
        headline, _, evidence = (run.summary["error"] or "").partition("\n")
        job = f"{run.directory.name} ({words.settings(run.swept)})" if run.swept else ""
        yield Failure(run.summary["status"], job, headline, evidence)


FAILURE = RunSection(
    "Failure", 140, failure, (*SINGLE_RUNS, "fix"), is_conclusion=True, jobs="each"
)


def notes(run: Run) -> Iterator[Block]:
    """Yield each note once, with its loaders' names if the run has several loaders."""
    measured = measured_views(run)
    own = [note for view in measured for note in view.select(schema.Note)]
    messages = []
    for alike in group(own, _subject).values():
        names = list(dict.fromkeys(note["loader"] for note in alike))
        is_named = len(measured) > 1 and alike[0]["code"] not in ABOUT_THE_MACHINE
        prefix = f"{units.listed(names)}: " if is_named else ""
        messages.append(prefix + alike[0]["message"])
    messages += [note["message"] for note in run.select(schema.Note, loader=None)]
    if messages:
        yield Facts([("Note", Span(each, "caution")) for each in dict.fromkeys(messages)])


def _subject(note: schema.Note) -> str:
    return note["code"] if note["code"] in ABOUT_THE_MACHINE else note["message"]


# In a sweep, the footnotes show the notes of all jobs instead.
NOTES = RunSection("Notes", 130, notes, is_conclusion=True, jobs="none")


def changes(run: Run) -> Iterator[Block]:
    if "rerun_of" in run.header and (found := run.header["rerun_of"]["changes"]):
        yield Facts([("Changed", words.difference(change)) for change in found])


CHANGES = RunSection("Changes", 135, changes, terminal=(), is_conclusion=True)


LINES, LEAST_SHARE = 8, 0.01
UNKNOWN = (
    "samples/s, stages, stalls and causes; whether a GPU is at work while the host waits; "
    "data work in the loop itself. dlprof watch measures those."
)


def outside(run: Run) -> Iterator[Block]:
    for seen in run.select(schema.Outside):
        yield Facts([*_facts(run, seen), ("Not known", Span(UNKNOWN, "soft"))])
        lines = [each for each in run.select(schema.HotLine) if each["share"] >= LEAST_SHARE]
        if rows := [[words.line_spans(e), Span(units.percent(e["share"]))] for e in lines[:LINES]]:
            yield Table(["Hot lines, in making samples", "share"], rows)  # type: ignore[arg-type]
        if readings := run.select(schema.Memory):
            yield _processes(readings)


def _facts(run: Run, seen: schema.Outside) -> Iterator[tuple[str, Cell]]:
    trainers = units.count(seen["trainers"], "training process", "training processes")
    yield "Job", " ".join(run.header.get("attached", []))[:200]
    yield "Seen", f"{trainers} for {units.seconds(seen['duration_s'])}, in {seen['looks']:,} looks"
    if seen["workers"]:
        busy = units.percent(seen["worker_busy_share"])
        yield "Workers", f"{seen['workers']:,} seen, making samples {busy} of the time"
    if seen["busy_cores"] is not None:
        cores = units.count(run.header["environment"]["usable_cores"], "core")
        yield "CPU", f"{units.brief(seen['busy_cores'])} of {cores}"
    if seen["peak_memory_bytes"]:
        yield "Memory", f"peak {units.size(seen['peak_memory_bytes'])} in the whole job"


def _processes(readings: list[schema.Memory]) -> Table:
    by_process = sorted(
        group(readings, lambda each: each["pid"]).items(),
        key=lambda item: (("main", "worker", "helper").index(item[1][0]["role"]), item[0]),
    )
    rows = [
        [
            f"{own[0]['role']} (pid {pid})",
            units.size(highest(each["pss_bytes"] for each in own)),
            units.size(highest(each["uss_bytes"] for each in own)),
            units.size(max(each["rss_bytes"] for each in own)),
        ]
        for pid, own in by_process
    ]
    return Table(["Process", "peak PSS", "peak USS", "peak RSS"], rows, most=12)


OUTSIDE = RunSection("From outside", 30, outside, is_wide=True)


LEAST_OUTSIDE = 0.01  # of the whole run, for a part to be named


def wall_time(run: Run) -> Iterator[Block]:
    """Draw only the training, so that the bar shows the share that the verdict gives."""
    for whole in run.select(schema.WallTime):
        training = {
            "waiting for data": whole["waiting_s"],
            "data work in the loop": whole["data_work_s"],
            "epoch restarts": whole["restarts_s"],
            "the step": whole["step_s"],
        }
        parts = {
            "training": sum(training.values()),
            "start-up": whole["start_up_s"],
            "evaluation": whole["evaluation_s"],
            "other pauses": whole["pauses_s"],
        }
        least_s = LEAST_OUTSIDE * whole["total_s"]
        said = ", ".join(f"{name} {units.seconds(s)}" for name, s in parts.items() if s >= least_s)
        yield Facts([("Whole run", f"{units.seconds(whole['total_s'])}: {said}")])
        if whole["step_s"]:
            yield Bar(training)


WALL_TIME = RunSection(
    "Where the time went", 145, wall_time, terminal=("full",), is_conclusion=True
)
