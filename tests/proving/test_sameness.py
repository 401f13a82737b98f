"""Real runs of scripts with planted changes. Each is forked with torch already imported."""

from contextlib import closing

import pytest

from dlprof.records.progress import Display
from dlprof.supervisor.processes.launch import Launcher
from dlprof.supervisor.provenance.environment import environment
from dlprof.supervisor.run import Supervisor
from dlprof.wire.recordings import Plan
from dlprof.workloads.prove.commands import Commands
from dlprof.workloads.prove.sameness import SamenessCheck

import changed

QUICK = ("nothing", "more workers", "a reduced-size decode", "one wrong label in 50")
SAID = {
    "a reduced-size decode": "grey levels on average",
    "boxes not rescaled": "batch['target']['box']: its values differ",
    "swapped channels": "B has swapped channels",
    "one wrong label in 50": "batch['target']['label']",
    "one damaged image in 50": "batch['image']",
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
def photos(tmp_path_factory):
    changed.generate(root := tmp_path_factory.mktemp("photos"))
    return root


@pytest.fixture
def judge(tmp_path):
    def judged(a, b, samples=100):
        supervisor = Supervisor(tmp_path, {}, environment(tmp_path, None, None), Display())
        with closing(Launcher()) as guardian:
            commands = Commands(supervisor, {"A": a, "B": b}, None, 600, guardian.scratch, print)
            judgement = SamenessCheck(commands, Plan(samples, seconds=1e9)).judgement()
        said = judgement.difference["message"] if judgement.difference else judgement.reason
        return judgement, said or ""

    return judged


def marked(names, quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", marked(changed.SAMENESS, QUICK))
def test_a_planted_change_gets_its_sameness(name, judge, photos):
    both, only_b, truth = changed.SAMENESS[name]
    a = f"warm {changed.__file__} {photos} {both}"
    judgement, said = judge(a, f"{a} {only_b}", samples=500 if "in 50" in name else 100)
    assert judgement.sameness == truth, said
    assert SAID.get(name, "") in said
    if truth in ("identical", "equivalent", "close"):
        assert judgement.samples >= 50
