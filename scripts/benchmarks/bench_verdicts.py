"""22 watched loops of about 5 s. The truth is the same loop on ready batches, and a plain timer
gives its rate. A GPU's step is 80 kernels that sleep, and without a GPU an imitation of its
events stands in.

Arguments are parts of the loops' names.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

from dlprof.records.run import read_run
from dlprof.system.machine import allowed_cpus

from harness import PIPELINES, finish, folder, show, verdict
from loops import LOOPS

POINTS, RATE = 0.05, 0.03


def printed_rate(*arguments):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=PIPELINES, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return float(done.stdout)


def measure(name):
    out = folder()
    rate = printed_rate("-m", "dlprof", "watch", "--out", out, "loops.py", name)
    return rate, 1 - rate / printed_rate("loops.py", name, "ready"), read_run(out)


def judge(name, rate, lost, run):
    (said,), (whole,) = run.select("verdict"), run.select("wall_time")
    has_epochs = run.select("totals")[0]["epochs"] > 1 and run.summary["steady"]
    error = (whole["training_samples_per_s"] if has_epochs else run.rate) / rate - 1
    least, most = said["least_wait_share"], said["wait_share"]
    share = f"{least:.0%} to {most:.0%}" if said["basis"] == "bounds" else f"{most:.1%}"
    promised = max((each["speedup"] or 1 for each in run.select("finding")), default=1)
    is_true = least - POINTS <= lost <= most + POINTS and abs(error) <= RATE
    is_as_exact_as_it_can_be = (said["basis"] == "bounds") == (name == "a side stream")
    verdict(
        is_true and is_as_exact_as_it_can_be and promised <= said["headroom"],
        f"{name}: loses {share} ({said['basis']}), truly {lost:.1%}; the host waits {run.summary['wait_share']:.0%}; rate {error:+.1%}",
        "5 points, and 3% in the rate",
    )


if __name__ == "__main__":
    names = [name for name in LOOPS if any(part in name for part in sys.argv[1:] or [""])]
    has_gpu = torch.cuda.is_available()
    show(
        f"on {torch.cuda.get_device_name() if has_gpu else 'an imitation of torch.cuda, as there is no GPU'}"
    )
    # Loops that share a GPU would slow each other down. The others need about four cores each.
    on_cpu = names[names.index("rare sync, unseen device") :] if not sys.argv[1:] else []
    for name in names[: len(names) - len(on_cpu)]:
        judge(name, *measure(name))
    with ThreadPoolExecutor(max(1, len(allowed_cpus()) // 4)) as pool:
        for name, measured in zip(on_cpu, pool.map(measure, on_cpu), strict=True):
            judge(name, *measured)
    finish(f"an {torch.cuda.get_device_name()} with " if has_gpu else "")
