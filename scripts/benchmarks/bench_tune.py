"""The model's predictions and the tuner's choice on eight pipelines, against a grid of 21 jobs.
Where samples compute, repeats differ by 6% to 12%.

Arguments name some pipelines.
"""

import os
import subprocess
import sys
import time
from dataclasses import replace
from importlib.util import find_spec
from statistics import fmean, median

from dlprof.analysis.interval import ratio_of_means
from dlprof.analysis.model.costs import costs_of
from dlprof.analysis.model.predict import LoaderModel
from dlprof.analysis.views import views

from bench_diagnosis import make_data
from harness import PIPELINES, dlprof, finish, show, verdict

# A batch size and a step's seconds.
CASES = {
    "jpeg": (16, 0),
    "storage_latency": (8, 0.008),
    "shared_lock": (8, 0),
    "heavy_tail": (8, 0.005),
    "large_batches": (8, 0),
    "tiny_samples": (64, 0),
    "video": (4, 0),
    "consumer_bound": (8, 0.03),
}
SHARED_LIMIT = "shared_lock"
WORKERS, PREFETCH, CORES = (1, 2, 4, 8, 16), (2, 8), len(os.sched_getaffinity(0))
START, RIVAL_PATIENCE_S = (2, 2), 60
BRIEF = ("measure.probes=false", "measure.min_seconds=1.5", "measure.max_seconds=2")


def keys(name):
    size, step = CASES[name]
    return [
        "dataset=custom",
        f"dataset._target_=tunable.{name}",
        f"loader.batch_size={size}",
        f"workload.step_time={step}",
    ]


def cell(run):
    loader = run.header["config"]["loader"]
    return loader["num_workers"], loader["prefetch_factor"] if loader["num_workers"] else 2


def rates_by_cell(runs):
    rates = {}
    for run in runs:
        rates.setdefault(cell(run), []).append(run.summary["samples_per_s"])
    return rates


def grid(name):
    """Persistence does not change a steady rate, so those cells are repeats of each other."""
    axes = [
        f"loader.num_workers={','.join(map(str, WORKERS))}",
        f"loader.prefetch_factor={','.join(map(str, PREFETCH))}",
    ]
    runs = dlprof("-m", *keys(name), *BRIEF, *axes, "loader.persistent_workers=false,true")
    return rates_by_cell(runs + dlprof(*keys(name), *BRIEF, "loader.num_workers=0"))


def afresh(name, cells):
    """Two rounds over the cells."""
    runs = []
    for workers, prefetch in [*cells, *reversed(cells)]:
        runs += dlprof(
            *keys(name),
            *BRIEF,
            f"loader.num_workers={workers}",
            f"loader.prefetch_factor={prefetch}",
        )
    return rates_by_cell(runs)


def loadtune_choice(name):
    pipeline = {"BENCH_PIPELINE": " ".join(map(str, (name, *CASES[name])))}
    command = ["timeout", str(RIVAL_PATIENCE_S), sys.executable, "tunable.py"]
    done = subprocess.run(
        command, cwd=PIPELINES, env=os.environ | pipeline, capture_output=True, text=True
    )
    if done.returncode:
        show(f"{name}: loadtune failed or hung, so its user keeps the starting settings")
        return START
    workers, prefetch = map(int, done.stdout.split()[-2:])
    return workers, prefetch


def timed(function, *arguments):
    began = time.perf_counter()
    return function(*arguments), time.perf_counter() - began


def main(names):
    make_data()
    errors, noise, shares, times, worse = [], [], {}, [], 0
    for name in names or CASES:
        (tuned,), tune_s = timed(dlprof, *keys(name), "workload=tune")
        rates, grid_s = timed(grid, name)
        model = LoaderModel(costs_of(next(views(tuned))))
        own = {
            (workers, prefetch): model.predict(
                replace(model.measured, workers=workers, prefetch=prefetch)
            ).samples_per_s
            / median(values)
            - 1
            for (workers, prefetch), values in rates.items()
        }
        errors += [abs(error) for error in own.values() if name != SHARED_LIMIT]
        spread = [abs(values[0] / values[1] - 1) for values in rates.values() if len(values) > 1]
        noise += spread
        settings = tuned.header["config"]["loader"] | {
            key[7:]: value for key, value in tuned.select("recommendation")[0]["changes"].items()
        }
        choices = {"grid": max(rates, key=lambda each: median(rates[each])), "start": START}
        choices |= {
            "dlprof": (settings["num_workers"], settings["prefetch_factor"]),
            "4 workers": (4, 2),
            "one per core": (CORES, 2),
        }
        if find_spec("loadtune"):
            choices["loadtune"] = loadtune_choice(name)
        # A cell that was not picked for its rate in the grid has no luck to lose.
        unbiased = {
            each: values
            for each, values in rates.items()
            if len(values) > 1 and each not in (choices["grid"], choices["dlprof"])
        }
        fresh = unbiased | afresh(
            name, [each for each in dict.fromkeys(choices.values()) if each not in unbiased]
        )
        for who, choice in choices.items():
            shares.setdefault(who, []).append(fmean(fresh[choice]) / fmean(fresh[choices["grid"]]))
        worse += (
            choices["dlprof"] != choices["start"]
            and ratio_of_means(fresh[choices["dlprof"]], fresh[choices["start"]])[1][1] < 1
        )
        times.append(tune_s / grid_s)
        drift = tuned.summary["samples_per_s"] / median(rates[START]) - 1
        worst = max(own, key=lambda each: abs(own[each]))
        show(
            f"{name}: prediction off by {median(map(abs, own.values())):.1%}, at worst {own[worst]:+.0%} at {worst}; repeats differ by {median(spread):.1%}, and the probed run from its own cell by {drift:+.0%}"
        )
        show(
            f"    tuned in {tune_s:.0f} s and {len(tuned.select('trial'))} trials, grid {grid_s:.0f} s; "
            + ", ".join(f"{who} {choices[who]} {shares[who][-1]:.0%}" for who in choices)
        )
    verdict(
        median(errors) <= 0.05,
        f"median error of {len(errors)} predictions {median(errors):.1%}; two repeats differ by {median(noise):.1%}",
        "5%",
    )
    verdict(
        max(errors) <= 0.15,
        f"worst error {max(errors):.0%}; two repeats differ by up to {max(noise):.0%}",
        "15%",
    )
    for who in [who for who in shares if who not in ("grid", "dlprof")]:
        show(
            f"{who}: {fmean(shares[who]):.0%} of the grid's winner on average, {min(shares[who]):.0%} at worst"
        )
    verdict(
        min(shares["dlprof"]) >= 0.95,
        f"tuned: {fmean(shares['dlprof']):.0%} of the grid's winner on average, {min(shares['dlprof']):.0%} at worst",
        "95%",
    )
    verdict(
        max(times) <= 0.2,
        f"in {min(times):.2f} to {max(times):.2f} of the time of a grid of {2 * len(WORKERS) * len(PREFETCH) + 1}",
        "0.2",
    )
    verdict(not worse, f"significantly worse than the start on {worse} pipelines", "none")
    finish()


if __name__ == "__main__":
    main(sys.argv[1:])
