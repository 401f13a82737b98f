"""`monitor`, stalls, `attach` and the merging of nodes, mostly on
`scripts/pipelines/long_job.py`.

ONLY=name,name picks some of: monitor, stall, attach, merge, large.
"""

import json
import os
import subprocess
import sys
import time
from statistics import median

import numpy as np
import psutil

from dlprof import units
from dlprof.analysis.drift import drift
from dlprof.analysis.views import views
from dlprof.records import schema
from dlprof.records.run import read_run
from dlprof.supervisor.resources import memory
from dlprof.supervisor.resources.tree import ProcessTree
from dlprof.supervisor.resources.usage import UsageMonitor
from dlprof.supervisor.resources.vitals import Role

from harness import PIPELINES, execute, finish, folder, show, size_of, time_and_memory, verdict

JOB, DLPROF = PIPELINES / "long_job.py", [sys.executable, "-m", "dlprof"]
MINUTES = 10


def monitor():
    import torch

    import dlprof

    class Ready(torch.utils.data.Dataset):
        def __init__(self, steps):
            self.steps, self.batch = steps, [torch.zeros(8, 4), torch.zeros(8)]

        def __len__(self):
            return 8 * self.steps

        def __getitems__(self, indices):
            return self.batch

    def loader_of(steps):
        return torch.utils.data.DataLoader(Ready(steps), 8, collate_fn=list)

    def step_s(loader, each_step=lambda: None):
        began = time.thread_time()
        for _ in loader:
            each_step()
        return (time.thread_time() - began) / len(loader)

    iterator = torch.utils.data.dataloader._BaseDataLoaderIter
    plain, watching = iterator.__next__, dlprof.monitor(loader := loader_of(5000))
    hooked, rounds = iterator.__next__, []
    for _ in range(15):
        iterator.__next__ = plain
        plain_s = step_s(loader)
        iterator.__next__ = hooked
        rounds.append((step_s(loader) - plain_s, step_s(loader, watching.metrics) - plain_s))
    added_s, logging_s = map(median, zip(*rounds, strict=True))
    verdict(
        logging_s < 30e-6,
        f"monitor adds {units.seconds(added_s)} a step, and {units.seconds(logging_s)} with metrics() at each",
        "30 µs",
    )
    watching, process = dlprof.monitor(loader := loader_of(1_000_000)), psutil.Process()
    sizes = [
        process.memory_info().rss for number, _ in enumerate(loader) if number % 100_000 == 99_999
    ]
    assert watching.metrics()["data/batches"] == 1_000_000
    verdict(
        sizes[-1] - sizes[0] < 1 << 20,
        f"its memory grows by {units.size(sizes[-1] - sizes[0])} over a million steps",
        "1 MiB",
    )


def stall():
    """The job sleeps, so it needs hardly any of the machine."""
    seconds, sample = 60 * MINUTES, 5000 * MINUTES + 3
    flags = [f"--seconds={seconds}", f"--stall={sample}", f"--doubles-in={seconds}", "--work=0.008"]
    execute([*DLPROF, "watch", "--out", out := folder(), JOB, *flags])
    run = read_run(out)
    stalls = sorted(run.select(schema.LongWait), key=lambda each: -each["duration_s"])
    is_named = (
        bool(stalls)
        and stalls[0]["sample"] == str(sample)
        and "planted" in stalls[0]["path"][-1]["source"]
    )
    verdict(
        is_named,
        f"of {len(stalls)} stalls in {MINUTES} minutes, the worst is the planted one, with its sample and line",
        "named",
    )
    found = drift(next(views(run)))
    verdict(
        bool(found and "augment" in found.message),
        found.message if found else "no drift was found",
        "named",
    )
    show(f"the run's folder has {units.size((out / 'stats.jsonl').stat().st_size)} of records")


def attach():
    for name, flags in {
        "fed": ["--work=0.002"],
        "waiting": ["--work=0.01"],
        "both cores busy": ["--work=0.01", "--spin"],
    }.items():
        lines = (log := folder()).open("w")
        job = subprocess.Popen([sys.executable, JOB, *flags], stdout=lines)
        while not log.read_text():
            time.sleep(0.2)
        errors, costs, cores = [], [], []
        for _ in range(2):
            moments = [time.monotonic()]
            time.sleep(10)
            moments.append(time.monotonic())
            cpu_s = sum(os.times()[2:4])
            took_s = execute([*DLPROF, "attach", "--out", out := folder(), str(job.pid)])
            cores.append((sum(os.times()[2:4]) - cpu_s) / took_s)
            run = read_run(out)
            (seen,) = run.select(schema.Outside)
            moments += [moments[1] + 2, moments[1] + seen["duration_s"]]
            times, batches, waited = np.array(
                [line.split()[1::2] for line in log.read_text().splitlines()], float
            ).T
            (b0, b1, b2, b3), (*_, w2, w3) = (
                np.interp(moments, times, each) for each in (batches, waited)
            )
            looked_s = moments[3] - moments[2]
            errors.append((seen["wait_share"], (w3 - w2) / looked_s))
            costs.append(1 - (b3 - b2) / looked_s / ((b1 - b0) / 10))
        job.kill()
        for child in psutil.process_iter(["ppid"]):
            if child.info["ppid"] == job.pid:
                child.kill()
        job.wait()
        shown = ", ".join(f"{seen:.1%} for {true:.1%}" for seen, true in errors)
        verdict(
            all(abs(seen - true) <= 0.05 for seen, true in errors),
            f"attach, {name}: {shown}",
            "5 points",
        )
        verdict(
            median(costs) < 0.02,
            f"attach, {name}: the job was {', '.join(f'{each:+.1%}' for each in costs)} slower",
            "2%",
        )
        show(f"attach, {name}: it used {median(cores):.1%} of a core, with its start and report")


def merge(nodes=64, ranks=8, windows=770):
    """One real rank's records, stretched to the windows of a day's run, stand for each rank."""
    execute([*DLPROF, "watch", "--out", real := folder(), JOB, "--seconds=25"])
    records, out = read_run(real).records, folder()
    body = [each for each in records if each["kind"] == "window" and each["phase"] == "body"][-20:]
    more = [
        body[n % 20] | {"time_s": 30 + n * 0.4}
        for n in range(windows - sum(e["kind"] == "window" for e in records))
    ]
    end = next(nth for nth, each in enumerate(records) if each["kind"] == "steps")
    for node in range(nodes):
        (part := out / "nodes" / str(node)).mkdir(parents=True)
        with (part / "stats.jsonl").open("w") as file:
            for each in [*records[:end], *more, *records[end:]]:
                each = each | ({"world_size": nodes * ranks} if each["kind"] == "loader" else {})
                if each["kind"] == "run":
                    each["environment"] = each["environment"] | {"host": f"node{node}"}
                is_detail = each["kind"] in ("batch", "span")  # of which a node has only so many
                own = range(node * ranks, node * ranks + (1 if is_detail else ranks))
                for copy in (each | {"rank": n} for n in own) if "rank" in each else [each]:
                    print(json.dumps(copy, separators=(",", ":")), file=file)
    size = size_of(out)
    took_s, peak = time_and_memory([*DLPROF, "report", out], with_children=True)
    assert read_run(out).summary["ranks"] == nodes * ranks
    verdict(
        took_s < 30 and peak < 1e9,
        f"{nodes} nodes of {ranks} ranks ({units.size(size)}) are merged and reported in {took_s:.1f} s and {units.size(peak)}",
        "30 s, 1 GB",
    )


FORKS = """
import os, signal, sys
heap, workers = bytearray(b"x") * (3 << 30), []
for _ in sys.stdin:
    for pid in workers:
        os.kill(pid, signal.SIGKILL), os.waitpid(pid, 0)
    workers = []
    while len(workers) < 100:
        if not (pid := os.fork()):
            heap[: 20 << 20 : 4096], own = bytes(5120), bytearray(b"x") * (30 << 20)
            signal.pause()
        workers.append(pid)
    print(flush=True)
for pid in workers:
    os.kill(pid, signal.SIGKILL)
"""


def large():
    """100 forked workers of 3 GiB, which are started anew half-way."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FORKS], text=True, **pipes) as main:
        role = Role("worker", 0, 3 << 30)
        usage, began, cpu_s, totals = (
            UsageMonitor(ProcessTree({main.pid: 0}), lambda _: role),
            time.monotonic(),
            0.0,
            [],
        )
        for _ in range(2):
            print(file=main.stdin, flush=True)
            main.stdout.readline()
            time.sleep(2)
            before, until = time.thread_time(), time.monotonic() + 20
            while time.monotonic() < until:
                found = usage.poll(time.monotonic() - began)
                totals += [each["memory_bytes"] for each in found if each["kind"] == "usage"]
                time.sleep(0.05)
            cpu_s += time.thread_time() - before
        scanning, top = time.monotonic(), psutil.Process(main.pid)
        truth = sum(memory.scan(each).pss for each in [top, *top.children()])
        scan_s = time.monotonic() - scanning
    errors = [abs((each or 0) / truth - 1) for each in totals]
    verdict(
        None not in totals and cpu_s / 40 < 0.035,
        f"{len(totals)} totals in 40 s, none missing, for {cpu_s / 40:.1%} of a core. One whole scan takes {scan_s:.1f} s",
        "3.5%",
    )
    show(
        f"they are within {max(errors):.1%} of that scan's {units.size(truth)}, and {median(errors):.1%} in the median"
    )


if __name__ == "__main__":
    for chosen in os.environ.get("ONLY", "monitor,stall,attach,merge,large").split(","):
        globals()[chosen]()
    finish()
