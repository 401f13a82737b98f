import pytest
import torch

from dlprof.analysis.ladder import losses
from dlprof.errors import ConfigError
from dlprof.trial.model import _load_weights
from dlprof.trial.tiny import tiny

from support import QUICK, custom, unwrapped


def rung(name, rate, workers=0, ranks=1):
    interval = [rate * 0.98, rate * 1.02]
    return {
        "name": name,
        "samples_per_s": rate,
        "samples_per_s_ci95": interval,
        "workers": workers,
        "ranks": ranks,
    }


def test_the_words_follow_the_numbers():
    below = [rung("dataset", 1000), rung("mapper", 250), rung("workers_0", 249)]
    handover = losses([*below, rung("no_ipc", 990, 4), rung("workers_4", 400, 4)], 4)
    assert (handover[0]["part"], handover[0]["share"]) == (
        "handover",
        pytest.approx(0.596, abs=0.001),
    )
    assert [loss["part"] for loss in handover if not loss["significant"]] == [
        "workers",
        "collating",
    ]
    crowded = losses([*below, rung("no_ipc", 400, 4), rung("workers_4", 400, 4)], 4)
    assert (
        crowded[0]["message"]
        == "4 workers contending for cores, storage or a lock: 60% of the time, 5.98 ms a sample."
    )
    assert sum(loss["share"] for loss in crowded) == pytest.approx(1)


@pytest.mark.exhaustive
def test_every_rung_of_the_coco_ladder_runs_in_its_own_process(cli):
    done = cli("workload=ladder", "dataset=coco", "dataset.resolution=64", "ranks=2", *QUICK)
    assert done.code == 0, done.stdout
    rungs = {each["name"]: each for each in done.records("rung")}
    assert list(rungs) == [
        "dataset",
        "mapper",
        "workers_0",
        "workers_1",
        "workers_2",
        "no_ipc",
        "all_ranks",
    ]
    assert all(
        r["samples_per_s"] and r["p1_s"] <= r["p5_s"] <= r["p95_s"] <= r["p99_s"]
        for r in rungs.values()
    )
    assert rungs["dataset"]["p1_s"] < rungs["mapper"]["p1_s"]  # stalls spare the quickest
    assert len({m["pid"] for m in done.records("memory") if m["role"] == "main"}) == 8
    assert done.records("loss")[0]["message"] in unwrapped(done.stdout)


@pytest.mark.parametrize(
    ("name", "reason"), [("Stream", "no transform"), ("NeedsItsTransform", "fails without")]
)
@pytest.mark.slow
def test_a_rung_that_cannot_be_separated_is_left_out_with_the_reason(cli, name, reason):
    done = cli("workload=ladder", *custom(name), "loader.num_workers=0", "measure.epochs=1")
    left_out = {each["name"]: each["left_out"] for each in done.records("rung") if each["left_out"]}
    assert done.code == 0
    assert list(left_out) == ["dataset", "no_ipc", "all_ranks"]
    assert reason in left_out["dataset"]


@pytest.mark.slow
def test_a_detection_model_trains_on_coco(cli):
    small = [
        "dataset.resolution=64",
        "+model.min_size=64",
        "+model.max_size=96",
        "loader.batch_size=2",
    ]
    done = cli(
        "dataset=coco",
        "workload=train",
        "model=detection",
        *small,
        "workload.ceiling=false",
        "measure.epochs=1",
        "measure.max_batches=2",
    )
    assert done.code == 0, done.stdout
    assert done.one("summary")["samples"] == 4


def test_eval_loads_a_checkpoint_and_leaves_the_warm_up_out(cli, tmp_path):
    torch.save(
        {"model": {f"module.{k}": v for k, v in tiny(1000).state_dict().items()}}, tmp_path / "w.pt"
    )
    keys = [
        "workload=eval",
        "model=tiny",
        f"model.checkpoint={tmp_path}/w.pt",
        "workload.warmup_steps=7",
    ]
    done = cli(
        "dataset=synthetic",
        "loader.num_workers=0",
        "loader.batch_size=1",
        *keys,
        "measure.epochs=1",
        "measure.max_batches=20",
    )
    assert done.code == 0, done.stdout
    for trial in (0, 1):
        assert (
            min(
                w["index"]
                for w in done.records("window")
                if (w["trial"], w["phase"]) == (trial, "body")
            )
            == 7
        )
    loaded, cached = done.records("result")
    assert cached["wait_p50_s"] < 0.009 < loaded["wait_p50_s"]  # a sample sleeps for 10 ms
    assert done.one("ceiling")["cached_samples_per_s"] == cached["samples_per_s"]
    with pytest.raises(ConfigError, match="does not hold this model's weights"):
        _load_weights(tiny(10), tmp_path / "w.pt")


@pytest.mark.slow
def test_soak_has_the_rate_and_memory_of_each_round_on_the_same_workers(cli):
    done = cli("experiment=soak", "dataset=synthetic", "dataset.sleep_time=0", "measure.epochs=3")
    rounds = done.records("epoch")
    assert [each["batches"] for each in rounds] == [100] * 3
    assert all(
        0 < r["memory_bytes"] < r["machine_total_bytes"] > r["machine_used_bytes"] for r in rounds
    )
    assert len({m["pid"] for m in done.records("memory") if m["role"] == "worker"}) == 2
