"""How often the 95% interval holds the truth, in 200 simulated runs of each pipeline with the
default stopping rule."""

from statistics import median

from dlprof.analysis.interval import half_width

from harness import finish, show, verdict
from simulation import long_run_rate, result_of, simulate, stalling

RUNS = 200
# Workers, batch time, the chance that a batch stalls, and for how long.
CASES = [
    (0, 0.010, 0.00, 0.0),
    (0, 0.010, 0.01, 0.2),
    (2, 0.020, 0.02, 0.2),
    (4, 0.040, 0.01, 0.4),
    (4, 0.080, 0.02, 0.5),
    (8, 0.040, 0.005, 1.0),
]
# A stall every 10 s, where a default run lasts 3 or 4: no interval can know of what it never met.
BEYOND_REACH = (2, 0.100, 0.005, 1.0)


def coverage(workers, *stalls, **measure):
    truth = long_run_rate(stalling(RUNS, *stalls), workers)
    results = [
        result_of(simulate(stalling(seed, *stalls), workers=workers, **measure))
        for seed in range(RUNS)
    ]
    intervals = [result["samples_per_s_ci95"] for result in results]
    covered = sum(low <= truth <= high for low, high in intervals) / RUNS
    width = median(half_width(r["samples_per_s"], r["samples_per_s_ci95"]) for r in results)
    batch_s, chance, stall_s = stalls
    label = f"{workers} workers, {batch_s * 1000:.0f} ms a batch, {chance:.1%} stall {stall_s} s"
    return covered, f"{label}: covered in {covered:.1%} of {RUNS} runs, median ±{width:.1%}"


if __name__ == "__main__":
    for case in CASES:
        covered, line = coverage(*case)
        verdict(covered >= 0.9, line, "90%")
    show("stalls rarer than the window: " + coverage(*BEYOND_REACH)[1])
    show("the same with min_seconds=40: " + coverage(*BEYOND_REACH, min_seconds=40, poll_s=1.0)[1])
    finish()
