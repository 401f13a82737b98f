"""What dlprof itself costs: for a batch, for a job, and over a long run."""

import itertools
import subprocess
import sys
import time
from contextlib import suppress
from statistics import median

import psutil
import torch
from torch.utils.data import DataLoader

from dlprof import units
from dlprof.config.sections import Measure
from dlprof.device import DeviceChoice
from dlprof.instrument.core.session import Session
from dlprof.instrument.dataloader.hooks import incompatibility
from dlprof.instrument.loaders.meter import Meter
from dlprof.trial.loop import time_batches
from dlprof.wire.shared import open_board

from harness import PIPELINES, command, execute, finish, folder, show, size_of, verdict

BATCHES = 20_000
# What any job must do: import, start the workers, get a batch and exit.
FLOOR = "import {}; next(iter(torch.utils.data.DataLoader(range(99), num_workers=2)))"


def seconds_per_batch(run):
    began = time.perf_counter()
    run()
    return (time.perf_counter() - began) / BATCHES


def loop_cost(make_loader):
    (scratch := folder()).mkdir()
    open_board(scratch, create=True)
    session, consume = (
        Session(scratch, Measure(probes=False)),
        DeviceChoice("cpu").open().consumer(None),
    )
    meter = Meter(session)
    meter.follow(make_loader())
    assert incompatibility() is None

    def bare():
        for _ in make_loader():
            pass

    def measured():
        with meter.loader_probe.attached():
            time_batches(iter(make_loader()), consume, meter, session.board)

    return median(seconds_per_batch(measured) - seconds_per_batch(bare) for _ in range(9))


def long_run(batches):
    """The supervisor's peak RSS, the largest that the scratch folder got, and the files left."""
    out, temporary = folder(), folder()
    temporary.mkdir()
    overrides = ["loader=custom", "loader._target_=known.endless", "measure.epochs=1"]
    arguments = [
        "env",
        f"TMPDIR={temporary}",
        *command(out, *overrides, f"measure.max_batches={batches}"),
    ]
    process = psutil.Popen(
        arguments, cwd=PIPELINES, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    rss = scratch = 0
    while process.poll() is None:
        with suppress(psutil.Error, OSError):
            rss, scratch = max(rss, process.memory_info().rss), max(scratch, size_of(temporary))
        time.sleep(0.1)
    assert process.returncode == 0
    return rss, scratch, size_of(out)


def main():
    pair = (torch.zeros(8, 3), torch.zeros(8))
    for label, make_loader in {
        "a DataLoader": lambda: DataLoader(range(8 * BATCHES), 8, collate_fn=len),
        "an iterable with no indices": lambda: itertools.repeat(pair, BATCHES),
    }.items():
        cost = loop_cost(make_loader)
        verdict(
            cost <= 20e-6, f"the timing loop adds {units.seconds(cost)} a batch to {label}", "20 µs"
        )

    short, long = long_run(300_000), long_run(3_000_000)
    for nth, label in enumerate(("supervisor's memory", "scratch files", "results")):
        # Memory is flat, scratch files turn over, and windows widen, so results grow as a logarithm.
        limit = (1.1 * short[0], 4 * 2**20, 2 * short[2])[nth]
        sizes = (
            f"{units.size(short[nth])} at 0.3 million batches, {units.size(long[nth])} at 3 million"
        )
        verdict(long[nth] <= limit, f"{label}: {sizes}", "flat")

    help_s = median(execute([sys.executable, "-m", "dlprof", "--help"]) for _ in range(5))
    verdict(help_s < 1, f"--help takes {units.seconds(help_s)}", "1 s")
    floors = [
        [sys.executable, "-c", FLOOR.format(names)] for names in ("torch, torchvision", "torch")
    ]
    rounds = [[execute(each) for each in (command(folder()), *floors)] for _ in range(5)]
    job = median(times[0] for times in rounds)
    with_vision, torch_only = (median(times[0] - times[n] for times in rounds) for n in (1, 2))
    verdict(
        with_vision <= 8,
        f"a default job takes {job:.1f} s, {with_vision:.1f} s beyond importing torch and torchvision and starting workers",
        "8 s",
    )
    show(f"that is {torch_only:.1f} s beyond the same without torchvision")


if __name__ == "__main__":
    main()
    finish()
