import json

import pytest
import torch

from support import QUICK, custom, unwrapped


def test_real_epochs_are_counted_from_the_samplers_indices(cli, tmp_path):
    log = tmp_path / "log"
    done = cli(
        *custom("Epochs", log=log),
        f"loader.sampler={{_target_:pipelines.EpochSampler,log:{log}}}",
        f"loader.batch_sampler={{_target_:pipelines.EpochBatches,log:{log}}}",
        "loader.collate_fn=pipelines.time_major",
        "measure.epochs=3",
        "measure.log_every=1",
    )
    epochs = [(e["epoch"], e["batches"], e["samples"]) for e in done.records("epoch")]
    assert epochs == [(epoch, 10, 50) for epoch in range(3)]
    assert [b["samples"] for b in done.records("batch")][:10] == [1, 2, 3, 4, 5, 6, 7, 8, 9, 5]
    assert done.one("summary")["stop_reason"] == "epochs"
    told = sorted(map(json.loads, log.read_text().splitlines()))
    assert told == [[who, n] for who in ("batch_sampler", "dataset", "sampler") for n in range(3)]
    assert "batches" in done.stderr


@pytest.mark.slow
def test_repeats_are_fresh_trials_under_one_summary(cli):
    short = ["measure.epochs=2", "measure.max_batches=30", "measure.probes=false"]
    done = cli(
        "dataset=synthetic",
        "loader.batch_size=2",
        "workload.step_time=0.002",
        "measure.repeats=2",
        *short,
    )
    results = done.records("result")
    assert [trial["repeat"] for trial in done.records("trial")] == [0, 1]
    assert len({m["pid"] for m in done.records("memory") if m["role"] == "main"}) == 2
    assert [result["samples"] for result in results] == [120, 120]
    assert done.one("summary")["samples_per_s"] == pytest.approx(
        sum(r["samples_per_s"] for r in results) / 2
    )
    assert 0 < results[0]["wait_share"] < 1
    assert not {"stage", "span", "hot_line"} & {record["kind"] for record in done.records()}


def test_a_factory_may_build_its_own_data(cli):
    done = cli(
        "loader=custom",
        "loader._target_=pipelines.own_data",
        "+loader.batch_size=16",
        "measure.epochs=1",
    )
    assert done.one("summary")["samples"] == 40
    assert (done.one("loader")["sample_data"], done.one("result")["dataset_build_s"]) == (
        False,
        None,
    )


@pytest.mark.slow
def test_resnet_trains_on_a_users_folder_with_a_cold_cache(cli, images):
    small = [
        "dataset.resolution=32",
        "loader.batch_size=4",
        "measure.epochs=1",
        "measure.cache=cold",
    ]
    done = cli(f"dataset.root={images}", "workload=train", *small)
    assert done.code == 0, done.stdout
    assert done.one("summary")["samples"] == 12
    assert done.one("summary")["step_mean_s"] > 0
    assert done.one("ceiling")["headroom"] > 0
    cache = done.records("cache")[0]
    assert cache["files"] == 12
    assert (cache["cached_share"] < 0.1) != ("The cache is not cold" in done.stdout)
    assert "sample data" not in done.stdout


@pytest.mark.slow
def test_a_small_folder_is_said_to_be_too_small(cli, images):
    done = cli(f"dataset.root={images}", "dataset.pipeline=fast", *QUICK)
    assert (done.one("summary")["steady"], done.one("summary")["stop_reason"]) == (
        False,
        "too_small",
    )
    assert "dataset.copies=N" in unwrapped(done.stdout)


def test_a_loader_with_no_batches_is_a_config_error(cli):
    done = cli("dataset=synthetic", "dataset.length=3", "loader.drop_last=true")
    assert done.code == 2
    assert "Lower the batch size" in done.one("summary")["error"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_times_transfers_steps_and_pinning(cli):
    done = cli("dataset=synthetic", "device=cuda", "workload=train", "model=tiny", *QUICK)
    assert done.one("summary")["transfer_mean_s"] > 0
    assert done.one("summary")["step_mean_s"] > 0
    assert done.records("handover")[0]["pin_s"] > 0


@pytest.mark.slow
def test_pinned_memory_counts_beside_the_batches_in_shared_memory(cli):
    keys = ["loader.num_workers=1", "loader.batch_size=64", "workload.step_time=0.1"]
    done = cli(*custom("Pins", megabytes=300), *keys, "measure.epochs=1", "measure.max_batches=6")
    (last,) = [each for each in done.records("usage") if each["moment"] == "end"]
    before = done.one("summary")["memory_before_bytes"]
    assert last["shm_bytes"] >= 64 << 20
    assert last["memory_bytes"] - before >= (290 << 20) + last["shm_bytes"]
