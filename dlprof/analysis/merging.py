"""Merges the parts that a job's nodes wrote into one run, trimming each part as it is read."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any, get_args

from dlprof import units
from dlprof.analysis import derived
from dlprof.analysis.conclusion import UNFINISHED, conclusion, headline_of, trial_record
from dlprof.analysis.steady import thin_windows
from dlprof.analysis.views import is_about
from dlprof.errors import ConfigError
from dlprof.records import KIND_NAMES, Record, group, labelled, ratio, schema, select, total
from dlprof.records.run import Run, summary_of

PROBED = {KIND_NAMES[kind] for kind in get_args(schema.Probed)}
# These are worked out anew, for all nodes together.
CONCLUDED = {
    "run",
    "summary",
    "trial",
    "result",
    "rank",
    "node",
    "worker",
    "interim",
    *derived.KINDS,
}
# With more than a few nodes, these are kept only of the slowest.
DETAIL, FEW_NODES = {"batch", "span", "memory", "process", "fingerprint", "steps"}, 4
OF_EACH_NODE = {"fingerprint", "generator", "slow_sample"}
MOST_WINDOWS, FEWEST_WINDOWS, MOST_EPOCHS = 16_000, 24, 16_000
# A part that fell silent this long before the last one began is of an earlier attempt.
EARLIER_S = 60.0
WORST_FIRST: tuple[schema.Status, ...] = ("hung", "failed", "interrupted", UNFINISHED, "ok")


@dataclass
class NodePart:
    """One node's run, trimmed for merging."""

    header: schema.Header
    started: float  # by its wall clock
    record: schema.Part
    summary: schema.Summary
    world_size: int
    records: list[Any]
    probed: list[Any]


def merge_parts(directory: Path, given: Iterable[NodePart], count: int) -> Run:
    """Merge `count` parts, each made by `trim_part`, into one run."""
    parts: list[NodePart] = []
    for part in given:
        parts.append(part)
        together = [each for each in parts if _are_of_one_attempt(each, part)]
        slowest = slowest_part_first([each.record for each in together])[0]
        for each in together if count > FEW_NODES else ():
            if each.record is not slowest and each.probed:
                each.records = [e for e in each.records if e["kind"] not in DETAIL]
                each.probed = []
    if not parts:
        raise ConfigError(f"No node has written a record to {directory} yet.")
    parts, earlier = _latest_attempt(parts)
    parts.sort(key=lambda each: each.record["ranks"] or [float("inf")])
    _put_on_one_clock(parts)
    first = min(parts, key=lambda each: each.started)
    header = parts[0].header | {"started": first.header["started"], "merged": len(parts)}
    records: list[Record] = [header, *(record for each in parts for record in each.records)]
    records += [each.record for each in parts]
    records += [
        {"kind": "note", "trial": 0, "code": code, "message": message}
        for code, message in dict(_notes(parts, earlier)).items()
    ]
    return _concluded(directory, records, parts)


def slowest_part_first(parts: list[schema.Part]) -> list[schema.Part]:
    return sorted(parts, key=lambda each: (-(each["make_mean_s"] or 0), -(each["wait_share"] or 0)))


def format_ranges(numbers: list[int]) -> str:
    """Format sorted numbers as ranges, such as "0-7, 16"."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda e: e[1] - e[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def trim_part(run: Run, count: int) -> NodePart:
    loaders, windows = run.select(schema.Loader), run.select(schema.Window)
    ranks = sorted({each["rank"] for each in loaders})
    share = count * max(1, len(ranks))
    records: list[Any] = [
        e for e in run.records if _is_kept(e) and e["kind"] not in ("window", "epoch")
    ]
    for own in group(windows, lambda each: (each["loader"], each["rank"])).values():
        records += thin_windows(own, max(FEWEST_WINDOWS, MOST_WINDOWS // share))
    for epochs in group(run.select(schema.Epoch), lambda e: (e["loader"], e["rank"])).values():
        records += epochs[: max(FEWEST_WINDOWS, MOST_EPOCHS // share)]
    probed: list[Any] = [each for each in run.records if each["kind"] in PROBED]
    if not probed:
        latest = {each["loader"]: each["records"] for each in run.select(schema.Interim)}
        probed = [labelled(e, trial=0, loader=name) for name, own in latest.items() for e in own]
    records += [each for each in probed if each["kind"] in OF_EACH_NODE]
    records += [each for each in probed if each["kind"] == "long_waits"]
    probed = [each for each in probed if each["kind"] not in (*OF_EACH_NODE, "long_waits")]
    by_loader = group((e for e in windows if e["phase"] == "body"), lambda each: each["loader"])
    main = max(by_loader.values(), key=lambda own: sum(e["duration_s"] for e in own), default=[])
    ends = [each["time_s"] + each.get("duration_s", 0.0) for each in _timed(run.records)]
    record: schema.Part = {
        "kind": "part",
        "trial": 0,
        "node": run.header["environment"]["host"],
        "folder": str(run.directory),
        "ranks": ranks,
        "status": run.summary["status"],
        "last_heard_s": max(ends, default=0.0),
        "wait_share": ratio(total(e["wait_s"] for e in main), total(e["duration_s"] for e in main)),
        "make_mean_s": ratio(total(e["make_s"] for e in main), total(e["batches"] for e in main)),
    }
    started = datetime.fromisoformat(run.header["started"]).timestamp()
    world_size = max((each.get("world_size", 0) for each in loaders), default=0)
    return NodePart(run.header, started, record, run.summary, world_size, records, probed)


def _timed(records: list[Any]) -> Iterator[Any]:
    return (each for each in records if "time_s" in each)


def _is_kept(record: Any) -> bool:
    if record["kind"] == "note":  # a loader's notes are worked out again from its figures
        return "rank" in record
    return record["kind"] not in CONCLUDED and record["kind"] not in PROBED


def _are_of_one_attempt(first: NodePart, second: NodePart) -> bool:
    ended = min(each.started + each.record["last_heard_s"] for each in (first, second))
    do_overlap = ended > max(first.started, second.started) - EARLIER_S
    are_apart = first is second or set(first.record["ranks"]).isdisjoint(second.record["ranks"])
    return do_overlap and are_apart and first.header.get("job") == second.header.get("job")


def _latest_attempt(parts: list[NodePart]) -> tuple[list[NodePart], int]:
    """Return the parts of a restarted job's latest attempt, and the number of other parts."""
    chosen: list[NodePart] = []
    for each in sorted(parts, key=lambda part: -part.started):
        taken = {rank for part in chosen for rank in part.record["ranks"]}
        is_latest = not chosen or _are_of_one_attempt(each, chosen[0])
        if is_latest and taken.isdisjoint(each.record["ranks"]):
            chosen.append(each)
    return chosen, len(parts) - len(chosen)


def _put_on_one_clock(parts: list[NodePart]) -> None:
    """Shift all times to one origin, and name a host's parts apart: each has its own memory."""
    origin, hosts = min(each.started for each in parts), [each.record["node"] for each in parts]
    for nth, part in enumerate(parts):
        shift_s, host = part.started - origin, part.record["node"]
        name = part.record["node"] = host if hosts.count(host) == 1 else f"{nth} ({host})"
        part.record["last_heard_s"] += shift_s
        periods = (e for each in part.probed if each["kind"] == "trend" for e in each["periods"])
        for record in _timed([*part.records, *periods]):
            record["time_s"] += shift_s
        for totals in select(part.records, schema.Totals):
            totals["started_s"] += shift_s
            totals["ended_s"] += shift_s
        for record in (each for each in part.records if "node" in each):
            record["node"] = name


def _notes(parts: list[NodePart], earlier: int) -> Iterator[tuple[str, str]]:
    seen = {rank for each in parts for rank in each.record["ranks"]}
    if missing := sorted(set(range(max(each.world_size for each in parts))) - seen):
        per_node = max(len(each.record["ranks"]) for each in parts)
        numbers = sorted({rank // per_node for rank in missing})
        which = f"node{'s' if len(numbers) > 1 else ''} {format_ranges(numbers)}"
        yield (
            "missing_nodes",
            f"There are no records of rank{'s' if len(missing) > 1 else ''} "
            f"{format_ranges(missing)} "
            f"({which}), so the totals are the others' alone. Without a shared disk, copy each "
            "machine's nodes/ folder here, and run dlprof report on it.",
        )
    lost = [each.record["node"] for each in parts if each.record["status"] == UNFINISHED]
    if 0 < len(lost) < len(parts):
        yield (
            "lost_nodes",
            f"The records of {', '.join(lost[:8])}{' and more' if lost[8:] else ''} have no end: "
            "killed, or still going. What they had written is counted.",
        )
    if earlier:
        yield "earlier_parts", f"Left out: {units.count(earlier, 'part')} of an earlier attempt."


def _concluded(directory: Path, records: list[Record], parts: list[NodePart]) -> Run:
    worst = min(parts, key=lambda each: WORST_FIRST.index(each.record["status"]))
    status, error = worst.summary["status"], worst.summary["error"]
    error = error and f"Node {worst.record['node']}: {error}"
    by_name = {each.record["node"]: each for each in parts}
    order = [by_name[each["node"]] for each in slowest_part_first([each.record for each in parts])]
    probed = next((each.probed for each in order if each.probed), [])
    header, stalls = select(records, schema.Header)[0], select(records, schema.LongWaits)
    records = [each for each in records if each["kind"] != "long_waits"]
    reason = worst.summary["stop_reason"] or status
    for name in dict.fromkeys(each["loader"] for each in select(records, schema.Loader)):
        own = [each for each in records if is_about(each, 0, name)]
        seen = [each for each in probed if each["loader"] == name]
        seen += _merge_stalls(select(stalls, schema.LongWaits, loader=name), len(parts))
        records += [
            labelled(e, trial=0, loader=name) for e in conclusion(own, seen, reason, header)
        ]
    records.append(trial_record(0, "watch", status, error))
    ended = max((each.summary["ended"] or "" for each in parts), default="") or None
    summary = summary_of(headline_of(records), status, error, ended=ended)
    return derived.rederive(Run(directory, [*records, summary]))


def _merge_stalls(stalls: list[schema.LongWaits], nodes: int) -> list[schema.LongWaits]:
    """Join the nodes' stalls into one record, with the period of the node that had the most."""
    if not stalls:
        return []
    count, lost_s = sum(each["count"] for each in stalls), sum(each["lost_s"] for each in stalls)
    return [max(stalls, key=lambda e: e["count"]) | {"count": count, "lost_s": lost_s / nodes}]
