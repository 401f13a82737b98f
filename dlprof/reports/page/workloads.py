"""The panels on a run as a whole: tuning, predictions, the ladder and checkpoint loads."""

from collections.abc import Iterator

from dlprof import units
from dlprof.analysis.loads import medians
from dlprof.analysis.result import PERCENTILES
from dlprof.records import Record, group
from dlprof.records.run import Run
from dlprof.reports import tuning, words
from dlprof.reports.page.panels import INK, Panel, amounts, bars, errors, figure, label, named


def panels(run: Run) -> Iterator[Panel]:
    if tried := run.select("candidate"):
        headers, rows = tuning.candidate_rows(tried)
        reasons = " ".join(
            f"{tuning.name(each)}: {each['ruled_out']}" for each in tried if each["ruled_out"]
        )
        yield Panel("Settings tried", reasons, headers=headers, rows=rows)
    yield from _ladder(run)
    yield from _loads(run)
    for record in run.select("latency"):
        names = ["mean", *(f"p{percent}" for percent in PERCENTILES)]
        yield Panel(
            "One sample",
            headers=names,
            rows=[[units.seconds(record[f"{n}_s"]) for n in names]],
            left=(),
        )
    for record in run.select("overview"):
        fields = list(map(words.field_row, record["fields"]))
        yield Panel(
            "One sample",
            record["repr"],
            headers=["Field", "Type", "Shape", "Bytes"],
            rows=fields,
            left=(0, 1, 2),
        )


def predictions(run: Run) -> Iterator[Panel]:
    if curve := run.select("prediction", varied="num_workers"):
        caption = (
            "From this one run, so blind to limits that more workers would share, such as a disk's."
        )
        yield Panel("Predicted for other worker counts", caption, _curve(curve, _measured(run)))
    for record in run.select("what_if"):
        caption = f"{record['message']} {tuning.assumptions(record)}"
        yield Panel(
            "What if (extrapolated)",
            caption,
            _curve(run.select("prediction", varied="what_if"), []),
        )


def _measured(run: Run) -> list[tuple[int, Record]]:
    loader = run.select("loader", trial=run.summary["trial"], loader=run.summary["loader"])[0]
    tried = (each for each in run.select("candidate", label="candidate") if each["samples_per_s"])
    others = [(run.select("loader", trial=each["trial"])[0]["num_workers"], each) for each in tried]
    return [(loader["num_workers"], run.summary), *others]


def _curve(curve: list[Record], measured: list[tuple[int, Record]]) -> Record:
    counts = sorted({each["num_workers"] for each in curve} | {count for count, _ in measured})
    predicted = {
        "name": "predicted",
        "mode": "lines+markers",
        "line": {"dash": "dash"},
        "x": [counts.index(each["num_workers"]) for each in curve],
        "y": [each["samples_per_s"] for each in curve],
        "hovertext": [
            f"{units.number(each['samples_per_s'])} samples/s, waiting "
            f"{units.percent(each['wait_share'])}, {units.size(each['peak_memory_bytes'])}"
            for each in curve
        ],
        "hoverinfo": "text",
    }
    results = [result for _, result in measured]
    points = {
        "name": "measured",
        "mode": "markers",
        "marker": {"color": INK, "size": 9},
        "error_y": errors(results),
    }
    points |= {
        "x": [counts.index(count) for count, _ in measured],
        "y": [r["samples_per_s"] for r in results],
    }
    return figure(
        [predicted] + [points] * bool(measured),
        named(counts, "workers a rank"),
        amounts("samples/s"),
    )


def _ladder(run: Run) -> Iterator[Panel]:
    if rungs := [rung for rung in run.select("rung") if not rung["left_out"]]:
        rates = {"samples/s": [rung["samples_per_s"] for rung in rungs]}
        caption = " ".join(loss["message"] for loss in run.select("loss"))
        chart = bars([rung["name"] for rung in rungs], rates, "samples/s", error_x=errors(rungs))
        yield Panel("The ladder", caption, chart, is_wide=True)


def _loads(run: Run) -> Iterator[Panel]:
    for cache, cells in group(medians(run.select("load")), "cache").items():
        sizes = sorted({cell["size_bytes"] for cell in cells})
        traces = (
            {
                "name": label(reader),
                "mode": "lines+markers",
                "line": {"dash": "dot" if own[0]["maps_page_cache"] else "solid"},
            }
            | {
                "x": [sizes.index(c["size_bytes"]) for c in own],
                "y": [c["bytes_per_s"] / 2**30 for c in own],
            }
            for reader, own in group(cells, "reader").items()
        )
        chart = figure(traces, named([units.size(size) for size in sizes]), amounts("GiB/s"), 340)
        caption = f"From {cells[0]['fs_name']}, until every byte is in memory."
        caption += " Dotted readers only map the page cache."
        yield Panel(f"Loading checkpoints, {cache} cache", caption, chart)
