from itertools import cycle
from types import SimpleNamespace

import pytest

from dlprof.analysis.tuning import EpochShape, Observation
from dlprof.analysis.views import views
from dlprof.records.run import read_run
from dlprof.workloads.tune.bench import Bench
from dlprof.workloads.tune.recommend import recommend
from dlprof.workloads.tune.search import Search

import support


class Scripted(Bench):
    """The model comes from a recorded pipeline, by default one that waits for storage. `truth`
    gives a candidate's rate as a multiple of that run's, or its error."""

    def __init__(self, stored, truth, trials=100, recorded="io_bound"):
        self.view = next(views(read_run(stored / "faulty" / recorded)))
        config = support.config(
            "mp_context=fork", f"loader.num_workers={self.view.loader['num_workers']}"
        )
        super().__init__(SimpleNamespace(config=config, header=self.view.header), 0, 1, None, 10)
        self.truth, self.trials, self.labels = truth, trials, []

    def has_time_for(self, trials):
        return len(self.labels) + trials <= self.trials

    def measure(self, label, candidate, probes=False, repeat=0, expected_s=None):
        self.labels.append(label)
        if isinstance(truth := self.truth(candidate, label), str):
            return Observation(candidate, truth, has_hung=truth == "hang"), None
        self.first, self.epoch = self.view, EpochShape(1e6, 10)
        rate = truth * self.view.result["samples_per_s"]
        return Observation(candidate, None, False, rate, 1e6 / rate, 0.01, 1 << 20), self.view

    def tune(self):
        return recommend(self, Search(self, {}).run())


def scaling(most):
    return lambda candidate, _: min(max(1, candidate.workers), most) / 2


def test_a_shared_limit_is_found_by_measuring_and_the_cheapest_setting_taken(stored):
    bench = Scripted(stored, scaling(most=4))
    found = bench.tune()
    assert (found["overrides"], found["speedup"]) == (["loader.num_workers=4"], pytest.approx(2))
    turns = [label.removeprefix("confirm ") for label in bench.labels[-6:]]
    assert turns == ["start", "tuned", "tuned", "start", "start", "tuned"]


def test_without_a_gain_it_says_to_keep_the_settings(stored):
    found = Scripted(stored, scaling(most=2)).tune()
    assert (found["overrides"], found["confirmed"]) == ([], False)
    assert found["message"].startswith("Keep the settings that you have")


@pytest.mark.parametrize(("recorded", "is_tried"), [("wide_dtype", True), ("hot_spot", False)])
def test_no_workers_are_measured_where_the_hand_over_is_costly(recorded, is_tried, stored):
    bench = Scripted(stored, lambda c, _: 1 if c.workers else 2, recorded=recorded)
    assert (bench.tune()["overrides"] == ["loader.num_workers=0"]) == is_tried


def test_a_lucky_winner_is_not_recommended(stored):
    found = Scripted(stored, lambda _, label: 1.5 if label == "candidate" else 1).tune()
    assert (found["overrides"], "no gain beyond noise" in found["message"]) == ([], True)


@pytest.mark.parametrize(("trials", "way_out"), [(100, "idle machine"), (10, "budget_seconds=")])
def test_a_gain_that_stalls_hide_is_not_called_no_gain(trials, way_out, stored):
    luck = cycle([1.3, 0.3, 1.2, 1, 0.55])

    def truth(candidate, label):
        return scaling(4)(candidate, label) * (next(luck) if label == "confirm tuned" else 1)

    found = Scripted(stored, truth, trials).tune()
    assert (found["overrides"], found["confirmed"]) == ([], False)
    for words in ("loader.num_workers=4 gave", "varied too much", way_out):
        assert words in found["message"]


def test_a_crash_rules_out_all_that_asks_for_more(stored):
    bench = Scripted(stored, lambda c, label: "crash" if c.workers > 4 else scaling(4)(c, label))
    assert bench.tune()["overrides"] == ["loader.num_workers=4"]
    crashed = [each.candidate.workers for each in bench.seen if each.problem]
    assert crashed and crashed == sorted(crashed, reverse=True)


def test_a_hang_under_fork_leads_to_spawn(stored):
    def truth(candidate, label):
        is_forked = candidate.workers and candidate.method == "fork"
        return "hang" if is_forked else scaling(4)(candidate, label)

    found = Scripted(stored, truth).tune()
    assert "mp_context=spawn" in found["overrides"]
    assert found["message"].startswith("Your settings are ruled out: hang")


def test_settings_that_hang_are_not_to_be_kept_when_the_alternative_fails(stored):
    def truth(candidate, label):
        is_bad = (candidate.workers and candidate.method == "fork") or label == "confirm tuned"
        return "hang" if is_bad else scaling(4)(candidate, label)

    found = Scripted(stored, truth).tune()
    assert found["message"].startswith("Your settings are ruled out") and not found["confirmed"]


@pytest.mark.parametrize("trials", [1, 7, 8])
def test_the_budget_holds_and_leaves_time_to_confirm(trials, stored):
    bench = Scripted(stored, scaling(most=4), trials)
    assert bench.tune()["confirmed"] == (trials == 8)
    assert len(bench.labels) <= trials


@pytest.mark.slow
def test_a_real_search_writes_an_experiment_that_runs(cli, tmp_path):
    """Two workers repeat this stream, so the advice does not hang on how fast the trials ran."""
    keys = [*support.custom("Unsharded"), "loader.batch_size=2", "measure.epochs=1"]
    done = cli(*keys, "workload=tune", "workload.step_time=0.007", "workload.budget_seconds=3000")
    found, (start, *_, last) = done.one("recommendation"), done.records("candidate")
    assert (done.code, found["confirmed"]) == (0, True), done.stdout
    assert "yield the same samples" in start["ruled_out"]
    assert (last["label"], last["overrides"]) == ("confirm tuned", found["overrides"])
    workers = found["changes"]["loader.num_workers"]
    assert workers < 2
    assert f"DataLoader(..., num_workers={workers}," in done.stdout
    tuned = cli("--config-dir", str(done.out), "experiment=tuned", out=tmp_path / "tuned")
    assert (tuned.one("loader")["num_workers"], tuned.one("loader")["batch_size"]) == (workers, 2)
    assert tuned.one("run")["config"]["workload"]["step_time"] == 0.007


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+workload.search.loader.batch=[1,2]", "has no loader.batch"),
        ("+workload.search.loader.batch_size=[0]", "loader.batch_size"),
        ("workload.max_memory=plenty", "workload.max_memory"),
    ],
)
def test_a_wrong_search_is_refused_before_it_starts(override, message, cli):
    done = cli("workload=tune", override)
    assert (done.code, message in done.stderr, done.out.exists()) == (2, True, False)
