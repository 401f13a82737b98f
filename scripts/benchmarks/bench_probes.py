"""The probes on stages and lines of known cost, and their own cost outside the burst in which
lines are sampled."""

import functools
import itertools
import math
import os
import sys
import threading
import time
import traceback
from collections import Counter
from contextlib import contextmanager
from statistics import fmean, median

import torch
from hydra import compose, initialize_config_dir
from torch.utils.data import DataLoader

import dlprof
from dlprof import units
from dlprof.analysis.interval import mean_interval
from dlprof.cli.app import CONF
from dlprof.cli.plan import resolved
from dlprof.config import targets
from dlprof.datasets.images import read_image
from dlprof.instrument.core import stages
from dlprof.instrument.core.ownership import ProbeSettings
from dlprof.instrument.dataloader.hooks import incompatibility
from dlprof.instrument.dataloader.probe import LoaderProbe
from dlprof.instrument.sampling import gil
from dlprof.instrument.worker import timing
from dlprof.instrument.worker.readers import READERS
from dlprof.wire.shared import open_board

import harness
import known
from harness import custom, finish, folder, show, verdict

PAIRS = 1000


def stage_shares():
    for workers, method in ((0, "fork"), (1, "fork"), (1, "spawn"), (1, "forkserver")):
        settings = [f"loader.num_workers={workers}", f"mp_context={method}", "loader.batch_size=8"]
        (run,) = harness.dlprof(*custom("KnownStages"), *settings)
        shares = {stage["name"]: stage["share"] for stage in run.select("stage")}
        worst = max(abs(shares[name] - truth) for name, truth in known.KnownStages.SHARES)
        verdict(
            worst <= 0.03,
            f"stage shares, {workers} workers, {method}: worst error {worst:.3f}",
            "0.03",
        )


def sampled_shares(dataset, seconds=3):
    """The alternative to timing calls: a thread charges each millisecond to the running transform."""
    names, charged = dataset.true_shares().keys(), Counter()
    making, until = threading.get_ident(), time.perf_counter() + seconds

    def sample():
        last = time.perf_counter()
        while last < until:
            time.sleep(0.001)
            stack = [frame for frame, _ in traceback.walk_stack(sys._current_frames()[making])]
            running = {frame.f_code.co_name.replace("__call__", "Short") for frame in stack}
            before, last = last, time.perf_counter()
            charged[next(iter(running & names), "other")] += last - before

    usual = sys.getswitchinterval()
    sys.setswitchinterval(gil.SWITCH_INTERVAL_S)
    (sampler := threading.Thread(target=sample)).start()
    while sampler.is_alive():
        dataset[0]
    sys.setswitchinterval(usual)
    return {name: charged[name] / charged.total() for name in names}


def hard_shares():
    """Where each method distorts the most. The dataset times itself with no probes on."""
    places = ("in a transform", "in a helper", "in __getitem__")
    cases = {f"many small calls {place}": known.PythonHeavy(place) for place in places}
    for case, dataset in (cases | {"one of two holds the GIL": known.SharesTheGil()}).items():
        truth = dataset.true_shares()
        result = dlprof.profile(DataLoader(dataset, 8), max_seconds=3)
        timed, sampled = (
            max(abs(shares[name] - share) for name, share in truth.items())
            for shares in ({s.name: s.share for s in result.stages}, sampled_shares(dataset))
        )
        line = f"stage shares, {case}: worst error {timed:.3f}; by sampling stacks, {sampled:.3f}"
        verdict(timed <= 0.08, line, "0.08")


class Truth(list):
    """Hears each batch's running totals, which the planted dataset keeps with its own clock."""

    def __call__(self, batch):
        self[:] = batch[-1].tolist()
        return batch


def hot_lines():
    kinds = ("python_loop", "numpy_operator", "native_call", "sleep")
    for kind, workers in itertools.product(kinds, (0, 2)):
        dataset = known.Planted(kind)
        dataset.dlprof_on_device = truth = Truth()
        top = dlprof.profile(DataLoader(dataset, 8, num_workers=workers), max_seconds=1).hot_lines[
            0
        ]
        share, is_first = truth[0] / truth[1], top.source.endswith("planted")
        line = f"{kind}, {workers} workers: {'first' if is_first else 'NOT first'}, share {top.share:.2f} against {share:.2f}"
        verdict(is_first and abs(top.share - share) <= 0.08, line, "first, and within 0.08")


def loader_probe():
    (scratch := folder()).mkdir()
    open_board(scratch, create=True)
    assert incompatibility() is None
    return LoaderProbe(ProbeSettings(scratch, 0, probes=True), lambda *_: None)


def cpu_seconds(loader, batches):
    began = time.thread_time()
    for _ in itertools.islice(loader, batches):
        pass
    return (time.thread_time() - began) / batches


@contextmanager
def timing_every_batch():
    budget, timing.TIMING_BUDGET = timing.TIMING_BUDGET, 1e3
    yield
    timing.TIMING_BUDGET = budget


def added_cpu(loader, batches):
    """CPU seconds that the probes add to a batch whose stages they time."""
    differences = []
    for _ in range(9):
        bare = cpu_seconds(loader, batches)
        with loader_probe().attached(), timing_every_batch():
            differences.append(cpu_seconds(loader, batches) - bare)
    return median(differences)


def stage_cost(count=50_000):
    def mark():
        began = time.perf_counter()
        for _ in range(count):
            with dlprof.stage("step"):
                pass
        return (time.perf_counter() - began) / count

    outside = median(mark() for _ in range(5))
    stages.current.stopwatch = stages.Stopwatch()
    inside = median(mark() for _ in range(5))
    stages.current.stopwatch = None
    verdict(
        inside <= 5e-6,
        f"a stage costs {units.seconds(inside)}, and {units.seconds(outside)} outside a profile",
        "5 µs",
    )


def image_pipeline():
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return targets.create(resolved(compose("config"))["dataset"])


def library_readers():
    """The probes step into these for the whole process, so the bare loader needs them put back."""
    found = []
    for module, path, _ in READERS:
        *steps, name = path.split(".")
        if module in sys.modules:
            owner = functools.reduce(getattr, steps, sys.modules[module])
            reader = getattr(owner, name)
            found.append((owner, name, reader))
            found += [
                (reader, part, getattr(reader, part)) for part in ("__code__", "__kwdefaults__")
            ]
    return found


def put_in_place(readers, is_on):
    for owner, name, value in readers[is_on]:
        setattr(owner, name, value)


def paired_ratios(bare, observed, switch, pairs=PAIRS):
    """Logarithms of the CPU and wall ratios of the same batches, taken in turn from two loaders."""
    ratios = []
    for pair in range(pairs):
        times = {}
        for batches in (bare, observed)[:: -1 if pair % 2 else 1]:
            switch(batches is observed)
            began = time.perf_counter()
            times[batches is observed] = cpu_seconds(batches, 1), time.perf_counter() - began
        ratios.append([math.log(a / b) for a, b in zip(times[True], times[False], strict=True)])
    return zip(*ratios[10:], strict=True)


@contextmanager
def without_stderr():
    """torch.profiler logs a line each time it is switched."""
    kept = os.dup(2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    try:
        yield
    finally:
        os.dup2(kept, 2)


def describe(logs):
    low, high = (math.exp(end - 1) for end in mean_interval([1 + value for value in logs]))
    return f"{math.exp(fmean(logs)):.3f} ({low:.3f} to {high:.3f})"


def costs():
    stage_cost()
    per_batch = added_cpu(DataLoader(torch.zeros(2000, 4), 1), 2000)
    verdict(per_batch <= 100e-6, f"a timed batch costs {units.seconds(per_batch)}", "100 µs")

    # The same stages around no work: the difference is then large enough to resolve.
    images, hollow = image_pipeline(), image_pipeline()

    def load_nothing(index):
        size = read_image(hollow.samples[index][0], len)
        for transform in hollow.transforms:
            size = transform(size)
        return size

    hollow._load, hollow.transforms = load_nothing, [abs] * len(images.transforms)
    added = added_cpu(DataLoader(hollow, 32), 100)
    share = added / cpu_seconds(DataLoader(images, 32), 20)
    verdict(
        share <= 0.01,
        f"image pipeline: {units.seconds(added / 32)} a sample, {share:.2%} of its CPU time",
        "1%",
    )


def paired_costs():
    def batches(size=8):
        return iter(DataLoader(image_pipeline(), size))

    for size in (8, 32):
        bare, unwatched = batches(size), library_readers()
        with loader_probe().attached():
            observed = batches(size)
            next(bare), next(observed)  # the probes find the readers at the first batch
            switch = functools.partial(put_in_place, {False: unwatched, True: library_readers()})
            cpu, wall = paired_ratios(bare, observed, switch, PAIRS * 8 // size)
        line = f"with dlprof over without, batches of {size}: wall {describe(wall)}, CPU {describe(cpu)}"
        verdict(math.exp(fmean(cpu)) <= 1.01, line, "1.01")
    activities = [torch.profiler.ProfilerActivity.CPU]
    with without_stderr(), torch.profiler.profile(activities=activities) as profiler:
        cpu, wall = paired_ratios(
            batches(), batches(), lambda on: profiler.toggle_collection_dynamic(on, activities)
        )
    show(f"with torch.profiler over without: wall {describe(wall)}, CPU {describe(cpu)}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    stage_shares()
    hard_shares()
    hot_lines()
    costs()
    paired_costs()
    finish()
