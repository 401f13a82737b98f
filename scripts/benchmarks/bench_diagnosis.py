"""A faulty pipeline for each finding, its repaired twin, and look-alikes that are no fault. The
rules were developed on these, so expect less on others.

Arguments name some codes.
"""

import os
import subprocess
import sys
from statistics import median

from PIL import Image

from dlprof.analysis.diagnosis import RULES
from dlprof.datasets.sample_data import synthetic_photo
from dlprof.datasets.sample_videos import synthetic_frames, write_video
from dlprof.records.run import read_runs

from harness import PIPELINES, command, finish, folder, show, verdict

REPEATS = int(os.environ.get("REPEATS", 3))
BRIEF = ("measure.min_seconds=1.5", "measure.max_seconds=2")
LONG = ("measure.min_seconds=3", "measure.max_seconds=3")


def rate(run):
    return run.summary["samples_per_s"]


def less(kind, key):
    return lambda run: 1 / max(record[key] or 0 for record in run.select(kind))


def epoch_rate(run):
    return median(epoch["samples_per_s"] for epoch in run.select("epoch")[1:])


def slowest_rank(run):
    return min(rank["samples_per_s"] for rank in run.select("rank"))


# A step's seconds, the figure that the fix must raise (wrong data has none), and other overrides.
CASES = {
    "too_few_workers": (0.06, rate, *BRIEF),
    "cpu_saturated": (0.03, rate, *BRIEF),
    "hot_spot": (0.02, rate, *BRIEF),
    "repeated_work": (0.015, rate, *BRIEF),
    "wasted_reads": (0.015, rate, *BRIEF),
    "slow_collate": (0.02, rate, *BRIEF),
    "tiny_samples": (0.0004, rate, *BRIEF),
    "io_bound": (0.015, rate, *BRIEF),
    "oversized_source": (0.1, rate, *BRIEF),
    "sparse_keyframes": (0.025, rate, *BRIEF),
    "many_tensors": (0.02, rate, *BRIEF),
    "view_handover": (0.01, rate, *BRIEF),
    "wide_dtype": (0.02, rate, *BRIEF),
    "large_pickle": (0.01, less("result", "first_batch_s"), *BRIEF),
    "worker_restart": (0.01, epoch_rate, "measure.epochs=3"),
    "slow_start": (0.01, less("result", "first_batch_s"), *BRIEF),
    "slow_sampler": (0.008, rate, *BRIEF),
    "kept_batches": (None, less("process", "descriptors")),
    "copy_on_access": (0.02, less("memory", "copied_bytes"), *LONG),
    "memory_growth": (0.01, less("process", "heap_bytes"), *LONG),
    "descriptor_growth": (0.01, less("process", "descriptors"), *LONG),
    "shm_shortage": (0.03, None, *BRIEF),
    "thread_oversubscription": (0.014, rate, *BRIEF),
    "narrow_affinity": (0.028, rate, *BRIEF),
    "gil_bound": (0.022, rate, *BRIEF),
    "idle_workers": (0.022, rate, *BRIEF),
    "head_of_line": (0.006, rate, *LONG),
    "gc_pauses": (0.015, rate, *BRIEF),
    "worker_hang": (0.01, None, "measure.stall_seconds=0.5", *BRIEF),
    "duplicate_samples": (0.01, None, *BRIEF),
    "repeated_randomness": (0.01, None, *BRIEF),
    "same_order": (None, None),
    "shared_offset": (0.01, None, *BRIEF),
    "stale_epoch": (None, None),
    "mutated_samples": (0.02, None, "measure.epochs=3"),
    "work_in_loop": (None, rate),
    "slow_pinning": (0.01, rate, *BRIEF),
    "rank_straggler": (0.03, slowest_rank, "ranks=2", *BRIEF),
    "uneven_ranks": (0.02, None, "ranks=2", "measure.epochs=1"),
}
INNOCENT = {"constant_labels": 1, "with_replacement": 1, "duplicate_files": 1, "rank_0_reads": 2}
SMALL_SHM = [
    "unshare",
    "--map-root-user",
    "--mount",
    "sh",
    "-c",
    'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"',
    "-",
]


def make_data():
    photos, videos = folder(), folder()
    for name, size in {"small": (500, 375), "large": (4000, 3000)}.items():
        (photos / name).mkdir(parents=True)
        for seed in range(2):
            Image.fromarray(synthetic_photo(500, 375, seed)).resize(size).save(
                photos / name / f"{seed}.jpg"
            )
    for name, spacing in {"sparse": 250, "dense": 4}.items():
        write_video(videos / f"{name}.mp4", synthetic_frames(640, 360, 250, 0), spacing)
    os.environ.update(BENCH_PHOTOS=str(photos), BENCH_VIDEOS=str(videos))


def runs_of(arguments, out, launcher=()):
    done = subprocess.run([*launcher, *arguments], cwd=PIPELINES, capture_output=True, text=True)
    if not out.exists():
        sys.exit(done.stderr)
    return read_runs(out)


def measure(code):
    """The faulty run, then the twins."""
    step, _, *overrides = CASES[code]
    fixed = ["false", *["true"] * REPEATS]
    if step is None:
        watch = [sys.executable, "-m", "dlprof", "watch", "--out"]
        return [
            runs_of([*watch, out := folder(), "faulty.py", code, each], out)[0] for each in fixed
        ]
    overrides += [
        "loader=custom",
        f"loader._target_=faulty.{code}",
        f"+loader.fixed={','.join(fixed)}",
    ]
    arguments = command(
        out := folder(), "-m", *overrides, f"workload.step_time={step}", "dataset=synthetic"
    )
    return runs_of(arguments, out, SMALL_SHM if code == "shm_shortage" else ())


def alarms(run):
    codes = [f["code"] for f in run.select("finding") if f["severity"] != "info"]
    return codes if run.summary["status"] == "ok" else [*codes, run.summary["status"]]


def main(codes):
    assert set(CASES) == {rule.__name__ for rule in RULES}
    make_data()
    found = first = false_alarms = unimproved = 0
    for code in codes or CASES:
        faulty, *twins = measure(code)
        named = [f"{f['code']} ({f['severity']})" for f in faulty.select("finding")]
        ranked = [f["code"] for f in faulty.select("finding")]
        found, first = found + (code in ranked), first + (ranked[:1] == [code])
        raised = [alarm for twin in twins for alarm in alarms(twin)]
        false_alarms += len(raised)
        figure = CASES[code][1]
        gain = figure and median(map(figure, twins)) / figure(faulty)
        is_gone = all(f["code"] != code for twin in twins for f in twin.select("finding"))
        unimproved += not (gain > 1.05 if figure else is_gone)
        promised = next((f["speedup"] for f in faulty.select("finding", code=code)), None)
        fix = (f"{gain:.2f}x better" if figure else f"gone: {is_gone}") + (
            f", {promised:.2f}x foreseen" if promised else ""
        )
        show(
            f"{code}: {', '.join(named) or 'nothing'}; {fix}; on twins: {', '.join(raised) or 'no warning'}"
        )
        if codes:
            for finding in faulty.select("finding") + twins[0].select("finding"):
                show(f"    {finding['message']} Fix: {finding['fix']}")
    for kind, ranks in () if codes else INNOCENT.items():
        keys = [
            "loader=custom",
            "loader._target_=faulty.innocent",
            f"+loader.kind={kind}",
            f"ranks={ranks}",
            "workload.step_time=0.03",
        ]
        (run,) = runs_of(command(out := folder(), *keys, "dataset=synthetic", *BRIEF), out)
        false_alarms += len(alarms(run))
        show(f"{kind}: {', '.join(alarms(run)) or 'no warning'}")
    count = len(codes or CASES)
    verdict(found >= 0.95 * count, f"{found} of {count} faults found", "95%")
    verdict(first >= 0.9 * count, f"{first} of {count} ranked first", "90%")
    verdict(
        not false_alarms,
        f"{false_alarms} warnings on {count * REPEATS} runs of twins, and on the look-alikes",
        "none",
    )
    verdict(not unimproved, f"{count - unimproved} of {count} fixes improved their figure", "all")
    finish()


if __name__ == "__main__":
    main(sys.argv[1:])
