"""`dlprof compare` on a sleep-bound pipeline, with 3 repeats a side."""

from itertools import pairwise

from dlprof.analysis.comparison import NOISE, compare

from harness import dlprof, finish, verdict

TRIES, NEEDED = 20, 17
BRIEF = (
    "measure.repeats=3",
    "measure.min_seconds=1",
    "measure.max_seconds=1.5",
    "measure.probes=false",
)
SLEEPING = ("dataset=synthetic", "loader.batch_size=4")
SLEEP_S = 0.005


def throughput(before, after):
    (pair,) = compare([before], [after])["pairs"]
    return next(figure for figure in pair["figures"] if figure["name"] == "throughput")


def tally(label, expected, pairs):
    figures = [throughput(before, after) for before, after in pairs]
    right = sum(figure["verdict"] == expected for figure in figures)
    ratios = [figure["ratio"] for figure in figures]
    verdict(
        right >= NEEDED,
        f"{label}: {expected} in {right} of {len(figures)}; ratios {min(ratios):.3f} to {max(ratios):.3f}",
        f"{NEEDED}",
    )


def main():
    """Each run is compared with the next, so 21 of them make 20 tries."""
    seeds = f"seed=range({TRIES + 1})"
    runs = dlprof("-m", *SLEEPING, *BRIEF, seeds, f"dataset.sleep_time={SLEEP_S},{SLEEP_S * 1.1:g}")
    plain, slowed = runs[0::2], runs[1::2]
    tally("a sleep-bound pipeline against itself", NOISE, pairwise(plain))
    tally("with 10% more sleep", "slower", zip(plain[:TRIES], slowed, strict=False))


if __name__ == "__main__":
    main()
    finish()
