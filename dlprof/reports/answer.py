"""The answer of a run as a little JSON, for scripts and coding agents."""

import json
from pathlib import Path
from typing import Any

from dlprof import units
from dlprof.analysis.derived import about_training
from dlprof.analysis.views import view_of
from dlprof.analysis.wall_time import rate_over_epochs
from dlprof.errors import first_line
from dlprof.fixes import plan
from dlprof.records import Json, schema
from dlprof.records.run import FIX, Run
from dlprof.reports import sweep
from dlprof.reports.next_steps import best_step

MOST_BYTES, LONGEST_TEXT = 8000, 600
LISTS = ("notes", "hot_lines", "fixes", "findings")  # each has its most important entry first


def as_json(directory: Path, runs: list[Run]) -> str:
    """Return the answer of a run, or of a sweep's best job, cut to `MOST_BYTES`."""
    answer = _plain(_answer(directory, sweep.best(runs) or runs[0]))
    while len(text := json.dumps(answer)) >= MOST_BYTES and any(map(answer.get, LISTS)):
        longest = max(LISTS, key=lambda name: len(json.dumps(answer.get(name) or 0)))
        answer[longest].pop()
        answer["left_out"] = answer.get("left_out", 0) + 1
    return text


def _answer(directory: Path, run: Run) -> Json:
    watched = about_training(run) if run.origin is FIX else run
    verdict = next(iter(watched.select(schema.Verdict)), None)
    answer = {
        "status": run.summary["status"],
        "error": first_line(run.summary["error"]) or None,
        "verdict": verdict and _without_labels(verdict),
        "samples_per_s": _rate(watched),
        "findings": list(map(_finding, watched.select(schema.Finding))),
        "hot_lines": _hot_lines(watched),
        "notes": list(dict.fromkeys(each["message"] for each in watched.select(schema.Note))),
        "next": dict(best_step(run.directory, run)).get("Next"),
        "results": str(directory.absolute()),
    }
    if run.swept:
        answer["best_job"] = run.swept
    for proof in run.select(schema.Proof):
        keys = ("message", "outcome", "speedup", "speedup_ci95", "sameness")
        answer["proof"] = {key: value for key, value in proof.items() if key in keys}
    for remedy in run.select(schema.Remedy):
        steps, file = remedy["next_steps"], run.directory.absolute() / plan.FILE
        tried = sorted(run.select(schema.Fix), key=lambda each: not each["kept"])
        answer |= {
            "message": remedy["message"],
            "plan": str(file) if file.exists() else None,
            "fixes": list(map(_fix, tried)),
            "next": steps.get("Measure") or steps.get("Train with") or steps.get("After a change"),
        }
    return answer


def _rate(run: Run) -> float | None:
    over_epochs = rate_over_epochs(view_of(run, run.result)) if run.result else None
    return over_epochs or run.summary["samples_per_s"]


def _without_labels(record: Any) -> Json:
    return {key: value for key, value in record.items() if key not in ("kind", "trial", "loader")}


def _finding(finding: schema.Finding) -> Json:
    return {
        "code": finding["code"],
        "severity": finding["severity"],
        "file": finding.get("file"),
        "line": finding.get("line"),
        "message": finding["message"],
        "fix": finding["fix"] or None,
        "speedup": finding["speedup"],
    }


def _hot_lines(run: Run) -> list[Json]:
    """Return the parts of the account, or for a job that was seen from outside, its lines."""
    parts = [
        {key: value for key, value in cost["lines"][0].items() if key != "calls"}
        | {key: value for key, value in _without_labels(cost).items() if key != "lines"}
        for cost in run.select(schema.Cost)
        if cost["lines"]
    ]
    return parts or list(map(_without_labels, run.select(schema.HotLine)))


def _fix(fix: schema.Fix) -> Json:
    file, _, line = (fix["location"] or "").rpartition(":")
    keys = ("loader", "name", "title", "kept", "speedup", "sameness", "reason")
    return {key: value for key, value in fix.items() if key in keys} | {
        "file": file or None,
        "line": int(line) if line.isdigit() else None,
        "by_hand": fix["by_hand"] if fix["kept"] or fix["is_offered"] else None,
    }


def _plain(value: Any, name: str = "") -> Any:
    """Round numbers and shorten texts. Commands and paths stay whole, to be used as they are."""
    if isinstance(value, dict):
        return {key: _plain(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, str) and name not in ("next", "results", "plan", "file"):
        return value[:LONGEST_TEXT]
    return units.rounded(value) if isinstance(value, float) else value
