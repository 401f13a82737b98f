"""The rate and the wait share of 13 sleep-bound pipelines, over 0 to 8 workers, fork and spawn,
with and without a step. The known rate leaves out DataLoader's own few milliseconds, so short
batches are compared with a long plain loop."""

import itertools
import time
import warnings

from torch.utils.data import DataLoader

from dlprof.datasets.synthetic import Synthetic

from harness import custom, dlprof, finish, verdict

# Every batch sleeps this long, so that DataLoader's own 1 to 4 ms a batch, which the known rate
# leaves out, stay near 1%. What dlprof adds to short batches is measured against a plain loop.
BATCH_S = 0.4
# Workers, batch size, prefetch factor, start method, step time.
CASES = [
    (0, 4, 2, "fork", 0.0),
    (0, 16, 2, "fork", 0.1),
    (1, 8, 2, "fork", 0.0),
    (1, 16, 4, "spawn", 0.1),
    (2, 8, 1, "fork", 0.1),
    (2, 1, 4, "spawn", 0.0),
    (2, 8, 2, "fork", 0.3),
    (4, 8, 2, "fork", 0.0),
    (4, 16, 1, "fork", 0.05),
    (4, 16, 4, "spawn", 0.0),
    (8, 8, 2, "fork", 0.0),
    (8, 32, 4, "fork", 0.02),
    (8, 16, 2, "spawn", 0.0),
]


def timed(batches, count, step_s):
    began = time.perf_counter()
    for _ in itertools.islice(batches, count):
        if step_s:
            time.sleep(step_s)
    return count / (time.perf_counter() - began)


def naive_rates(workers, batch_size, prefetch, method, step_s):
    """Batches a second: skipping one and timing 10, and then calling iter() again and timing 20."""
    options = {"prefetch_factor": prefetch, "multiprocessing_context": method} if workers else {}
    loader = DataLoader(
        Synthetic(10**5, sleep_time=BATCH_S / batch_size),
        batch_size,
        num_workers=workers,
        **options,
    )
    batches = iter(loader)
    next(batches)
    skipping = timed(batches, 10, step_s)
    del batches
    began = time.perf_counter()
    batches = iter(loader)
    timed(batches, 20, step_s)
    return skipping, 20 / (time.perf_counter() - began)


def judge(label, summary, period_s, batch_size, step_s, beside=""):
    error = summary["samples_per_s"] * period_s / batch_size - 1
    wait_error = summary["wait_share"] - (1 - step_s / period_s)
    line = f"{label}: rate {error:+.2%}, wait share {wait_error:+.3f}{beside}"
    verdict(abs(error) <= 0.02 and abs(wait_error) <= 0.03, line, "2%, and 0.03 in the wait share")


def main():
    warnings.simplefilter("ignore")
    for workers, batch_size, prefetch, method, step_s in CASES:
        (run,) = dlprof(
            "dataset=synthetic",
            f"dataset.sleep_time={BATCH_S / batch_size}",
            f"loader.num_workers={workers}",
            f"loader.batch_size={batch_size}",
            f"loader.prefetch_factor={prefetch}",
            f"mp_context={method}",
            f"workload.step_time={step_s}",
        )
        period_s = max(BATCH_S / workers, step_s) if workers else BATCH_S + step_s
        skipping, restarting = naive_rates(workers, batch_size, prefetch, method, step_s)
        label = f"{workers} workers, batch {batch_size:2}, prefetch {prefetch}, {method:5}, step {step_s:.2f}"
        beside = f" | skip one {skipping * period_s - 1:+.0%}, iter() again {restarting * period_s - 1:+.0%}"
        judge(label, run.summary, period_s, batch_size, step_s, beside)

    for workers in (0, 2, 8):
        (run,) = dlprof("dataset=synthetic", "loader.batch_size=4", f"loader.num_workers={workers}")
        batches = iter(DataLoader(Synthetic(10**5, sleep_time=0.01), 4, num_workers=workers))
        timed(batches, 10 * max(1, workers), 0)
        period_s = 1 / timed(batches, 150 * max(1, workers), 0)
        judge(
            f"{workers} workers, 40 ms batches, against a long plain loop",
            run.summary,
            period_s,
            4,
            0,
        )

    backlog = custom("SlowFirstStep", length=10**5, sleep_time=0.115)
    backlog += ["loader.num_workers=8", "loader.prefetch_factor=4", "loader.batch_size=4"]
    for label, limit in (("draining backlog", "null"), ("the same, cut off while it drains", "2")):
        (run,) = dlprof(*backlog, "workload.step_time=0.05", f"measure.max_seconds={limit}")
        judge(label, run.summary, 4 * 0.115 / 8, 4, 0.05, f" | steady: {run.summary['steady']}")


if __name__ == "__main__":
    main()
    finish()
