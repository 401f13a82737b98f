"""The time, memory and size of `dlprof report`, for a sweep of 200 jobs and for a million
batches."""

import sys

from dlprof import units
from dlprof.records import STATS_FILE
from dlprof.records.writer import as_line

from harness import dlprof, finish, folder, time_and_memory, verdict

JOBS = 200


def large_sweep():
    """Four real jobs of the usual length, each copied under 50 seeds."""
    runs = dlprof("-m", "loader.num_workers=1,2", "loader.batch_size=4,32")
    out = folder()
    for job in range(JOBS):
        run = runs[job % len(runs)]
        header = run.header | {"swept": run.swept | {"seed": job // len(runs)}}
        (out / str(job)).mkdir(parents=True)
        lines = map(as_line, [header, *run.records[1:]])
        (out / str(job) / STATS_FILE).write_bytes(b"".join(lines))
    return out


def long_run():
    keys = ["loader=custom", "loader._target_=known.endless", "measure.epochs=1"]
    return dlprof(*keys, "measure.max_batches=1000000")[0].directory


def main():
    for label, make in {f"{JOBS} jobs": large_sweep, "a million batches": long_run}.items():
        directory = make()
        seconds, memory = time_and_memory(
            [sys.executable, "-m", "dlprof", "report", directory], with_children=True
        )
        size = (directory / "report.html").stat().st_size
        verdict(
            seconds < 10 and memory < 500e6 and size < 15e6,
            f"{label}: {seconds:.1f} s, {units.size(memory)}, a page of {units.size(size)}",
            "10 s, 500 MB, 15 MB",
        )


if __name__ == "__main__":
    main()
    finish()
