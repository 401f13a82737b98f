"""The sections that belong to one workload: sample, overview, ladder, train, tune, tensor_load."""

import shlex
from collections.abc import Iterator
from typing import Final

from dlprof import units
from dlprof.analysis.loads import Loads, medians
from dlprof.analysis.times import STATISTICS
from dlprof.analysis.views import View, stage_name, views
from dlprof.records import group, known, schema
from dlprof.records.run import Run
from dlprof.reports import words
from dlprof.reports.blocks import (
    EVERYWHERE,
    Block,
    Cell,
    Chart,
    Facts,
    Heading,
    Lead,
    LoaderSection,
    RunSection,
    Sentence,
    Span,
    SweepSection,
    Table,
)
from dlprof.reports.charts import (
    bars,
    category_axis,
    error_bars,
    figure,
    label,
    zero_based_axis,
)
from dlprof.tensorfiles import CEILING

# As wide as a share, so that a sum's time lines up with those of the stages.
NO_SHARE = " " * 6


def side_by_side(seen: dict[str, View]) -> Iterator[Block]:
    """Yield tables with a column per view, keyed by title. Each view needs a `latency` record."""
    records = [view.select(schema.Latency)[0] for view in seen.values()]
    rows = [[words.statistic(key), *(units.seconds(r[key]) for r in records)] for key in STATISTICS]
    rows.append(["samples", *(f"{r['samples']:,}" for r in records)])
    yield Table(["One sample", *seen], rows)

    stages = [{stage_name(s): s for s in view.select(schema.Stage)} for view in seen.values()]
    names = dict.fromkeys(name for column in stages for name in column)
    if names:
        ordered = sorted(names, key=lambda name: name == "other")
        rows = [[name, *(_stage(column.get(name)) for column in stages)] for name in ordered]
        named_sums = [units.seconds(r["stages_s"]) + NO_SHARE for r in records]
        whole_sums = [units.seconds(r["staged_sample_s"]) + NO_SHARE for r in records]
        rows += [["sum of named stages", *named_sums], ["__getitem__, same samples", *whole_sums]]
        yield Table(["Breakdown", *seen], rows)

    times = [
        {(s["height"], s["width"]): s["mean_s"] for s in view.select(schema.SourceTime)}
        for view in seen.values()
    ]
    if sizes := sorted({size for column in times for size in column}):
        rows = [[units.shape(size), *(units.seconds(t.get(size)) for t in times)] for size in sizes]
        yield Table(["One clip, by source (HxW)", *seen], rows)


def _stage(stage: schema.Stage | None) -> str:
    return f"{units.seconds(stage['mean_s'])} {units.percent(stage['share']):>5}" if stage else ""


def latency(view: View) -> Iterator[Block]:
    if view.select(schema.Latency):
        yield from side_by_side({"time": view})


LATENCY = LoaderSection("One sample", 40, latency, terminal=("sample",))


SIDE_BY_SIDE = 6


def latencies(runs: list[Run]) -> Iterator[Block]:
    sampled = [run for run in runs if run.select(schema.Latency)]
    if sampled and len(sampled) <= SIDE_BY_SIDE:
        titles = [" ".join(map(units.setting, run.swept.values())) for run in sampled]
        if len(set(titles)) < len(titles):  # separate runs, in one folder
            titles = [units.short_path(str(run.directory)) for run in sampled]
        first_views = [next(views(run)) for run in sampled]
        yield from side_by_side(dict(zip(titles, first_views, strict=True)))


LATENCIES = SweepSection("One sample", 10, latencies, is_wide=True)


def overview(run: Run) -> Iterator[Block]:
    for record in run.select(schema.Overview):
        length, sequences = record["length"], record["sequences"]
        size = "unknown" if length is None else units.count(length, "sample")
        rows: list[tuple[str, Cell]] = [
            ("Dataset", record["repr"] + (" (sample data)" if record["sample_data"] else "")),
            ("Length", size + (f" from {units.count(sequences, 'sequence')}" if sequences else "")),
            ("Built in", units.seconds(record["dataset_build_s"])),
            ("A sample", units.size(record["sample_bytes"])),
        ]
        yield Facts([*rows, *(("Note", Span(note, "caution")) for note in record["notes"])])
        fields = list(map(_field, record["fields"]))
        yield Table(["Field", "type", "shape", "bytes"], fields, left=(0, 1, 2), most=40)
        yield _sources(record)


def _field(field: schema.Field) -> list[str]:
    shape = units.shape(field["shape"] or ())
    return [field["path"], field["dtype"] or field["type"], shape, units.size(field["bytes"])]


def _sources(record: schema.Overview) -> Block:
    if not record["sources"]:
        missing = "No local image or video files were found; a dlprof_files() method can list them."
        return Sentence(missing, "soft")
    counted = f"of {record['files_inspected']} seen ({record['files']:,} in all)"
    headers = ["Source (HxW)", "codec", "keyframes every", counted]
    return Table(headers, list(map(_source, record["sources"])), left=(0, 1), most=12)


def _source(source: schema.Source) -> list[str]:
    height, width, spacing = source["height"], source["width"], source["keyframe_spacing"]
    return [
        units.shape([height, width]) if height and width else units.UNKNOWN,
        source["codec"],
        units.count(spacing, "frame") if spacing else units.UNKNOWN,
        str(source["files"]),
    ]


OVERVIEW = RunSection("The dataset", 10, overview, terminal=EVERYWHERE, jobs="each")


SHOWN: Final = ("p1_s", "p5_s", "p95_s", "p99_s")


def ladder(run: Run) -> Iterator[Block]:
    if not (rungs := run.select(schema.Rung)):
        return
    climbed = [rung for rung in rungs if not rung["left_out"]]
    if climbed:
        rates = {"samples/s": [rung["samples_per_s"] for rung in climbed]}
        names = [rung["name"] for rung in climbed]
        yield Chart(bars(names, rates, "samples/s", error_x=error_bars(climbed)))
    rows = [
        [rung["name"], words.rate(rung, rung["steady"]), *(units.seconds(rung[k]) for k in SHOWN)]
        for rung in climbed
    ]
    yield Table(["Rung", "samples/s", "wait per batch, p1", "p5", "p95", "p99"], rows)
    remarks: list[tuple[str, Cell]] = [
        ("", loss["message"]) if nth else ("Where it goes", Span(loss["message"], "strong"))
        for nth, loss in enumerate(run.select(schema.Loss))
    ]
    remarks += [("Left out", f"{r['name']}: {r['left_out']}") for r in rungs if r["left_out"]]
    if any(rung["samples_per_s"] and not rung["steady"] for rung in rungs):
        remarks.append(("~", "Not a steady-state rate, so the comparison is rough. Use more data."))
    yield Facts(remarks)


LADDER = RunSection("The ladder", 110, ladder, is_wide=True, jobs="each")


def ceiling(run: Run) -> Iterator[Block]:
    for record in run.select(schema.Ceiling):
        cached = schema.Rate(
            samples_per_s=record["cached_samples_per_s"],
            samples_per_s_ci95=record["cached_samples_per_s_ci95"],
        )
        fed = units.number(record["samples_per_s"])
        rates = f"{words.rate(cached, is_steady=True)} samples/s on cached batches, against {fed}"
        yield Facts([("Ceiling", rates), ("", Span(_headroom(record), "strong"))])


def _headroom(record: schema.Ceiling) -> str:
    headroom, interval = record["headroom"], record["headroom_ci95"]
    if headroom is None:
        return "The run was too short to compare them."
    factor = units.times(headroom)
    bounds = f" ({units.interval(interval, units.ratio)})" if interval else ""
    caveat = "" if record["steady"] else " The rates are not steady, so this is rough."
    if (interval[0] if interval else headroom) <= 1:
        return f"A perfect loader would gain nothing beyond noise: {factor}{bounds}.{caveat}"
    return f"A perfect loader would make this {factor} faster{bounds}.{caveat}"


MODEL_CEILING = RunSection("With a perfect loader", 120, ceiling)


def candidates(run: Run) -> Iterator[Block]:
    tried = run.select(schema.Candidate)
    if tried:
        yield Table(["Tried", "samples/s", "epoch", "expected", "memory"], list(map(_row, tried)))
    if ruled_out := [each for each in tried if each["ruled_out"]]:
        yield Facts(
            [("Ruled out", f"{_candidate_name(each)}: {each['ruled_out']}") for each in ruled_out]
        )


def _row(candidate: schema.Candidate) -> list[str]:
    return [
        _candidate_name(candidate),
        "ruled out" if candidate["ruled_out"] else words.rate(candidate, candidate["steady"]),
        units.seconds(candidate["epoch_s"]),
        units.seconds(candidate["expected_epoch_s"]),
        units.size(candidate["peak_memory_bytes"]),
    ]


def _candidate_name(candidate: schema.Candidate) -> str:
    if candidate["label"] != "candidate":
        return candidate["label"]
    return " ".join(each.removeprefix("loader.") for each in candidate["overrides"])


CANDIDATES = RunSection("Settings tried", 170, candidates, jobs="each")


NEED_WORKERS = ("prefetch_factor", "persistent_workers")
ARGUMENTS = ("num_workers", *NEED_WORKERS, "pin_memory")
PERSISTENCE = (
    "Persistent workers keep their copy of the dataset, so changes to it between epochs do not "
    "reach them."
)


def recommendation(run: Run) -> Iterator[Block]:
    for record in run.select(schema.Recommendation):
        yield Lead(record["message"], is_good=record["confirmed"])
        if record["overrides"]:
            yield Facts(_how_to_apply(run, record))


def _how_to_apply(run: Run, record: schema.Recommendation) -> list[tuple[str, str]]:
    changes, loader = record["changes"], run.header["config"]["loader"]
    changed = {
        key.removeprefix("loader."): v for key, v in changes.items() if key.startswith("loader.")
    }
    arguments = {key: loader[key] for key in ARGUMENTS if loader.get(key) is not None} | changed
    if not arguments["num_workers"]:  # torch refuses these then
        arguments = {k: v for k, v in arguments.items() if k not in NEED_WORKERS}
    if "mp_context.method" in changes:
        arguments["multiprocessing_context"] = changes["mp_context.method"]
    pasted = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
    kind = next((each["type"] for each in run.select(schema.Loader)), None)
    name = kind.rpartition(".")[2] if kind and loader.get("subclass") else "DataLoader"
    rows = [("Paste", f"{name}(..., {pasted})"), ("Overrides", shlex.join(record["overrides"]))]
    if changes.get("loader.persistent_workers"):
        rows.append(("Mind", PERSISTENCE))
    return rows


RECOMMENDATION = RunSection("Recommendation", 180, recommendation, is_conclusion=True)


SLOW_PRIMING, SLOW_PRIMING_S = 10, 0.1  # times the best, and at least this long
NOT_AS_WANTED = {
    "cold": "the cache could not be dropped (tmpfs, a file in use, or not Linux)",
    "warm": "the file does not stay in the page cache",
}
MAPS_ONLY = "Only maps the page cache: nothing is copied, and the tensors depend on the file."


def loads(run: Run) -> Iterator[Block]:
    cells = medians(run.select(schema.Load))
    if not cells:
        return
    first, repeats = cells[0].first, max(cell.repeats for cell in cells)
    pinned = ", through pinned memory" if first["pin_memory"] else ""
    yield Heading(
        f"Loading from {first['fs_name']} to {first['device']}{pinned}: median of {repeats}"
    )
    for cache, own in group(cells, lambda cell: cell.cache).items():
        yield _chart(cache, own)
    for state, own in group(cells, _state).items():
        yield _by_size(state, own)
        yield _largest(own)
    notes: list[tuple[str, Cell]] = [("ready", "Every byte is in memory. Rates are by this time.")]
    if slow := _slow_priming(run.select(schema.Load)):
        notes.append(("Note", Span(slow, "caution")))
    if any(cell.maps_page_cache for cell in cells):
        notes.append(("*", MAPS_ONLY))
    yield Facts(notes)
    yield from _winners(cells)


def _winners(cells: list[Loads]) -> Iterator[Lead]:
    """Name the fastest reader of the largest checkpoint, for each state of the page cache."""
    size = max(cell.size_bytes for cell in cells)
    largest = group((cell for cell in cells if cell.size_bytes == size), lambda cell: cell.cache)
    winners = [
        f"{best.reader} in {units.seconds(best.ready_s)} ({cache} cache)"
        for cache, own in largest.items()
        if (best := _fastest(own))
    ]
    if winners:
        yield Lead(f"The fastest copy of {units.size(size)} is by {', '.join(winners)}.")


def _fastest(cells: list[Loads]) -> Loads | None:
    """Return the fastest of the readers whose tensors own their memory."""
    copying = (cell for cell in cells if not cell.maps_page_cache and cell.reader != CEILING)
    return max(copying, key=lambda cell: cell.bytes_per_s, default=None)


def _slow_priming(records: list[schema.Load]) -> str | None:
    size = max(load["size_bytes"] for load in records)
    times = known(load["priming_s"] for load in records if load["size_bytes"] == size)
    if not times or max(times) < max(SLOW_PRIMING_S, SLOW_PRIMING * min(times)):
        return None
    return (
        f"Touching idle memory took this machine up to {units.seconds(max(times))}, against "
        f"{units.seconds(min(times))} at best, as on a virtual machine that gives it back to its "
        "host. That is left out above. A real load may pay it, most of all with huge pages."
    )


def _state(cell: Loads) -> str:
    wanted, cache = cell.first["cache_wanted"], cell.cache
    if cache == wanted:
        return f"{cache.capitalize()} cache"
    why = "this system does not say what it caches" if cache == "unknown" else NOT_AS_WANTED[wanted]
    return f"Not {wanted}: {why}"


def _reader_name(cell: Loads) -> str:
    return f"{cell.reader}*" if cell.maps_page_cache else cell.reader


def _by_size(state: str, cells: list[Loads]) -> Table:
    names = {cell.reader: _reader_name(cell) for cell in cells}
    rows: list[list[Cell]] = []
    for size, own in group(cells, lambda cell: cell.size_bytes).items():
        best = _fastest(own)
        rates = {
            cell.reader: Span(
                units.number(cell.bytes_per_s / 2**30), "good" if cell is best else "plain"
            )
            for cell in own
        }
        rows.append([units.size(size), *(rates.get(name, units.UNKNOWN) for name in names)])
    return Table(["GiB/s", *names.values()], rows, title=state)


def _largest(cells: list[Loads]) -> Table:
    size = max(cell.size_bytes for cell in cells)
    rows = [
        [
            _reader_name(cell),
            units.seconds(cell.returned_s),
            units.seconds(cell.ready_s),
            units.span(cell.ready_range_s, units.seconds),
            units.percent(cell.ceiling_share),
            units.size(cell.peak_memory_bytes),
        ]
        for cell in sorted(cells, key=lambda cell: cell.ready_s)
        if cell.size_bytes == size
    ]
    headers = [f"At {units.size(size)}", "returned", "ready", "range", "of raw", "peak memory"]
    return Table(headers, rows)


def _chart(cache: str, cells: list[Loads]) -> Chart:
    sizes = sorted({cell.size_bytes for cell in cells})
    traces = (
        {
            "name": label(reader),
            "mode": "lines+markers",
            "line": {"dash": "dot" if own[0].maps_page_cache else "solid"},
            "x": [sizes.index(cell.size_bytes) for cell in own],
            "y": [cell.bytes_per_s / 2**30 for cell in own],
        }
        for reader, own in group(cells, lambda cell: cell.reader).items()
    )
    return Chart(
        figure(
            traces,
            category_axis([units.size(size) for size in sizes]),
            zero_based_axis("GiB/s"),
            340,
        ),
        "Until every byte is in memory. Dotted readers only map the page cache.",
        title=f"Loading checkpoints, {cache} cache",
    )


LOADS = RunSection("Readers", 20, loads, terminal=EVERYWHERE, is_wide=True, jobs="each")
