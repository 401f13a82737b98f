"""Known rates over ranks, a planted hand-over cost, a million records in forked workers, and 256
simulated ranks."""

import io
import time

import numpy as np
from rich.console import Console

from dlprof import units
from dlprof.config.sections import Measure
from dlprof.records import by_label
from dlprof.records.run import Run, fill_missing, summary_of
from dlprof.reports import contents, terminal
from dlprof.supervisor.aggregate.measurement import Measurement
from dlprof.supervisor.trial import Policy

from harness import custom, dlprof, finish, folder, verdict
from simulation import FACTS, HEADER, epoch_rows, stalling

SCREEN = (80, 30)


def total_over_ranks():
    for ranks, workers in ((2, 2), (4, 1)):
        (run,) = dlprof(
            "dataset=synthetic",
            "dataset.sleep_time=0.02",
            f"ranks={ranks}",
            f"loader.num_workers={workers}",
            "loader.batch_size=8",
        )
        error = run.summary["samples_per_s"] / (ranks * workers / 0.02) - 1
        verdict(
            abs(error) <= 0.03, f"{ranks} ranks of {workers} workers: total rate {error:+.2%}", "3%"
        )


def planted_handover():
    """Four workers could make 400 samples/s, and the main process can unpickle 200."""
    (run,) = dlprof(
        "workload=ladder",
        *custom("CostlyHandover", length=10**5, sleep_time=0.01),
        "loader.num_workers=4",
        "loader.batch_size=8",
    )
    rates = {rung["name"]: rung["samples_per_s"] for rung in run.select("rung")}
    top = run.select("loss")[0]
    is_shown = top["part"] == "handover" and rates["no_ipc"] > 1.8 * rates["workers_4"]
    verdict(
        is_shown,
        f"no_ipc {rates['no_ipc']:.0f} (truth 400), workers_4 {rates['workers_4']:.0f} (truth 200); first: {top['message']}",
        "the hand-over is first",
    )


def uss_growth(serialize):
    """Of each worker, from its first reading to the end of the epoch."""
    (run,) = dlprof(
        *custom("MillionRecords", serialize=serialize), "loader.batch_size=64", "measure.epochs=1"
    )
    workers = by_label(run.select("memory", role="worker"), "pid").values()
    return [readings[-1]["uss_bytes"] - readings[0]["uss_bytes"] for readings in workers]


def many_ranks(ranks=256, slow=137):
    records = []
    measurement = Measurement(
        "train",
        Policy(Measure(epochs=1, probes=False), ranks),
        lambda r: records.append(r | {"trial": 0}),
    )
    about = {
        "dataset_type": "Simulated",
        "dataset_length": None,
        "sample_data": False,
        "length": None,
    }
    about |= {"batch_size": 8, "num_workers": 2, "start_method": "fork", "workers": 2}
    for rank in range(ranks):
        node, make_s = (
            f"{rank // 8} (node{rank // 8})",
            stalling(rank, 0.3 if rank == slow else 0.2, 0, 0),
        )
        rows = np.array(list(epoch_rows(0.0, make_s, lambda _: 0.05, 2, 2, 8, 100, 0.2)))
        for event in (
            {
                "event": "loader",
                "facts": FACTS | about | {"node": node},
                "workers": 2,
                "depth": 4,
                "in_order": True,
            },
            {"event": "epoch", "epoch": 0, "cut": None},
            {"event": "iterating"},
            {"event": "rows", "rows": rows},
        ):
            measurement.handle(event | {"rank": rank, "time_s": 0.0})
        sizes = (
            "memory_bytes",
            "peak_memory_bytes",
            "peak_shm_bytes",
            "machine_used_bytes",
            "machine_total_bytes",
        )
        for moment in ("before_loader", "started") if rank % 8 == 0 else ():
            usage = {"kind": "usage", "node": node, "moment": moment, "time_s": 0.0}
            measurement.write(fill_missing(usage | dict.fromkeys(sizes, 2**35)))
    began = time.perf_counter()
    result = measurement.conclude("epochs", HEADER)
    run = Run(
        folder(),
        [
            {"kind": "run", **HEADER},
            *map(fill_missing, records),
            summary_of(result | {"trial": 0, "loader": "train"}, "ok"),
        ],
    )
    screen = Console(file=io.StringIO(), width=SCREEN[0])
    screen.print(terminal.report(contents.run_chapters(run)))
    lines = screen.file.getvalue().count("\n")
    verdict(
        0 < lines <= SCREEN[1] and result["slowest_rank"] == slow,
        f"{ranks} simulated ranks: {lines} lines at {SCREEN[0]} columns, slowest rank {result['slowest_rank']}, made in {time.perf_counter() - began:.1f} s",
        "one screen",
    )


if __name__ == "__main__":
    many_ranks()
    total_over_ranks()
    planted_handover()
    plain, serialized = min(uss_growth(False)), max(uss_growth(True))
    verdict(
        plain >= 10 * serialized,
        f"a worker's USS grows {units.size(plain)} over a million records, and {units.size(serialized)} with serialize",
        "ten times less",
    )
    finish()
