"""Real runs of scripts with planted changes. Each is forked with torch already imported."""

import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from dlprof.analysis.proof import proof_record
from dlprof.analysis.sameness import pools
from dlprof.analysis.sameness.positions import compare_in_order
from dlprof.records.progress import Display
from dlprof.supervisor.processes.launch import Launcher
from dlprof.supervisor.provenance import environment
from dlprof.supervisor.run import Supervisor
from dlprof.wire.recordings import Plan
from dlprof.workloads.prove.commands import Commands
from dlprof.workloads.prove.sameness import SamenessCheck

import changed
import libraries
from support import TESTS

KINDS = TESTS / "proving/programs/kinds.py"
QUICK = ("more workers",)
SAID = {
    "a reduced-size decode": "grey levels on average",
    "boxes not rescaled": "batch['target']['box']: its values differ",
    "swapped channels": "B has swapped channels",
    "one wrong label in 50": "batch['target']['label']",
    "one damaged image in 50": "batch['image']",
    "more workers, own generator": "B repeats its random draws",
    "a dropped flip": "B has a mirror image",
    "a dropped faint noise": "a random step was dropped",
    "a dropped last batch": "5,001 batches in A, and 5,000 in B",
    "another dtype": "torch.float32 in A, and torch.float16 in B",
    "another mean": "a channel's mean moves by 7.",
    "a shifted mask": "batch['target']['mask']",
    "sampling with replacement": "sampler chooses other samples",
    "a stream that each worker reads whole": "B repeats samples",
    "noise from the system": "A does not repeat itself",
    "noise from the system in B": "B does not repeat itself",
    "an object that cannot be compared": "batch[1] of loader is of type object",
}


@pytest.fixture(scope="module")
def scratch():
    with closing(Launcher()) as guardian:
        yield guardian.scratch


RECORDED = {}


class SharingCommands(Commands):
    """Many cases have the same script A. Each asks for as many runs, but they record them once."""

    def __init__(self, supervisor, lines, fetch, scratch):
        super().__init__(supervisor, lines, fetch, 600, Path(tempfile.mkdtemp(dir=scratch)), print)
        self.asked = Counter()

    def record(self, side, plan):
        self.asked[key := (self._lines[side], repr(plan))] += 1
        if (key, self.asked[key]) not in RECORDED:
            RECORDED[key, self.asked[key]] = super().record(side, plan)
        return RECORDED[key, self.asked[key]]


@pytest.fixture
def check(tmp_path, scratch):
    supervisor = Supervisor(tmp_path, {}, environment(tmp_path, None, None), Display())

    def checked(a, b, samples=500, fetch=None, **plan):
        commands = SharingCommands(supervisor, {"A": a, "B": b}, fetch, scratch)
        return SamenessCheck(commands, Plan(samples, seconds=1e9, **plan))

    return checked


def said(judgement):
    return judgement.difference["message"] if judgement.difference else judgement.reason or ""


def marked(names, quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


@pytest.mark.table
@pytest.mark.parametrize("name", marked(changed.SAMENESS, QUICK))
def test_a_planted_change_gets_its_sameness(name, check, photos):
    both, only_b, truth = changed.SAMENESS[name]
    a = f"warm {changed.__file__} {photos} {both}"
    judgement = check(a, f"{a} {only_b}", samples=500 if "in 50" in name else 100).judgement()
    assert judgement.sameness == truth, said(judgement)
    assert SAID.get(name, "") in said(judgement)
    if truth in ("identical", "equivalent", "close"):
        assert judgement.samples >= 50


@pytest.mark.slow
@pytest.mark.table
@pytest.mark.parametrize(
    ("kind", "change", "truth", "words"),
    [
        ("own_iter", "wrong", "different", "batch[0]"),
        ("validation", "wrong", "different", "batch[0]"),
        ("validation", "peek", "equivalent", ""),
        ("relisted", "reversed", "equivalent", "only their order"),
        ("relisted", "reversed wrong", "different", "batch[1]"),
        ("relisted long", "reversed", "equivalent", "only their order"),
        ("noisy exact", "in_place", "different", "its values differ"),
        ("noisy", "cached", "different", "its values differ"),
        ("noisy lazy", "workers", "equivalent", ""),
        ("subsets", "workers", "equivalent", ""),
        ("subsets arrays", "workers", "equivalent", ""),
        ("subsets", "once", "different", "chooses other samples"),
        ("subsets", "larger", "different", "4 samples, and B's 16"),
        ("unshuffled", "in_order", "different", "A shuffles its samples, and B does not"),
        ("noisy", "workers reseeded", "different", "B repeats its random draws"),
        ("reshuffled", "once", "different", "all begin with the same samples"),
        ("padded_stream", "workers", "unknown", "on their batch"),
    ],
)
def test_scripts_of_other_shapes(kind, change, truth, words, check):
    judgement = check(f"warm {KINDS} {kind}", f"warm {KINDS} {kind} {change}").judgement()
    assert judgement.sameness == truth, said(judgement)
    assert words in said(judgement)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "reach_s", "words"),
    [
        ("persistent", 1e9, "are different"),
        ("", 1e9, "identical (72 samples compared)"),
        ("persistent", 1e-9, "identical (40 samples compared, and none of a second epoch)"),
    ],
)
def test_a_second_epoch_is_reached_or_the_headline_says_so(change, reach_s, words, check):
    a = f"warm {KINDS} curriculum long"
    judgement = check(a, f"{a} {change}", samples=40, second_epoch_s=reach_s).judgement()
    assert words in proof_record(None, judgement, None)["message"]


@pytest.mark.exhaustive
def test_a_function_is_compared_call_by_call(check):
    a = f"{sys.executable} {KINDS} function"
    judgement = check(a, f"{a} wrong", fetch="draw").judgement()
    assert (judgement.sameness, judgement.difference["loader"]) == ("different", "draw")


@pytest.mark.exhaustive
def test_the_loaders_of_every_library_are_recorded_whole(check, tmp_path):
    a = f"HF_HUB_OFFLINE=1 {sys.executable} {libraries.__file__} {tmp_path} 64"
    pairs = check(a, f"DAMAGED=17 {a}").loaders()
    assert len(pairs) == len(libraries.LOADERS)
    for ours, theirs in pairs:
        compared = compare_in_order(ours, theirs)
        assert (compared.samples, compared.opaque) == (64, None), ours.name
        (damaged,) = pools.compare_paired(ours, theirs, pools.pool_of(ours)[0].pieces).mismatches
        assert damaged.piece.field.startswith("batch['x']"), ours.name
