import csv
import gzip
import json
import shutil
import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import (
    SESSION_START_INFO_TAG,
    parse_session_start_info_plugin_data,
)

import dlprof

from support import strays


def test_every_job_is_ok_and_nothing_is_left_running(sweep):
    assert sweep.code == 0, sweep.stderr
    for job in range(4):
        records = sweep.records(job=job)
        assert (records[0]["kind"], records[0]["schema"]) == ("run", 1)
        assert (records[-1]["kind"], records[-1]["status"]) == ("summary", "ok")
        assert records[-1]["samples"] == 8 * records[-1]["batches"] > 0
        low, high = records[-1]["samples_per_s_ci95"]
        assert low <= records[-1]["samples_per_s"] <= high
    assert not strays(sweep.out)


def test_options_that_need_workers_are_dropped_for_none(sweep):
    without, spawned = sweep.one("loader", 1), sweep.one("loader", 3)
    assert {"prefetch_factor", "persistent_workers"} <= set(without["dropped_options"])
    assert (without["start_method"], without["prefetch_factor"]) == (None, None)
    assert (spawned["start_method"], spawned["persistent_workers"]) == ("spawn", True)


@pytest.mark.parametrize("job", [2, 3])
def test_the_first_batch_includes_starting_the_workers(sweep, job):
    epoch, making = sweep.records("epoch", job)[0], sweep.records("span", job)[0]
    result, worker_start_s = sweep.one("result", job), making["time_s"] - epoch["time_s"]
    assert result["first_batch_s"] > worker_start_s + making["duration_s"]
    assert min(worker_start_s, result["first_batch_s"] - result["iter_s"]) > 0


def test_memory_is_reported_for_the_tree_and_each_process(sweep):
    result = sweep.one("result", 3)
    assert (
        result["peak_memory_bytes"]
        >= result["memory_started_bytes"]
        > result["memory_before_bytes"]
    )
    assert result["peak_shm_bytes"] >= 8 * 3 * 224 * 224 * 4
    readings = sweep.records("memory", 3)
    assert {reading["role"] for reading in readings} == {"main", "worker", "helper"}
    assert all(r["uss_bytes"] <= r["pss_bytes"] <= r["rss_bytes"] for r in readings)


@pytest.mark.parametrize("job", [0, 2, 3])
def test_stages_cover_the_whole_pipeline(sweep, job):
    stages = sweep.records("stage", job)
    names = ["read", "decode", "Resize", "CenterCrop", "ToTensor", "Normalize", "collate", "other"]
    assert [stage["name"] for stage in stages] == names
    assert sum(stage["share"] for stage in stages) == pytest.approx(1)
    assert sweep.records("slow_sample", job)[0]["file"].endswith(".jpg")
    assert sweep.records("hot_line", job)
    assert sweep.one("handover", job)["batch_bytes"] == 8 * (3 * 224 * 224 * 4 + 8)


def test_the_environment_is_recorded(sweep):
    environment = sweep.one("run", 0)["environment"]
    assert environment["torch"]["location"].endswith("torch")
    assert environment["python"]["location"] == sys.executable
    assert 0 < environment["usable_cores"] <= environment["logical_cores"]
    assert environment["dataset_filesystem"]["type"]
    assert "OMP_NUM_THREADS" in environment["variables"]
    assert environment["seed"] == 0


def test_the_table_and_csv_have_the_swept_keys_and_one_best_row(sweep):
    with (sweep.out / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    settings = [(row["loader.num_workers"], row["mp_context"]) for row in rows]
    assert settings == [("0", "fork"), ("0", "spawn"), ("1", "fork"), ("1", "spawn")]
    assert [row["best"] for row in rows].count("True") == 1
    assert float(rows[2]["samples_per_s"]) == sweep.one("summary", 2)["samples_per_s"]
    assert "mp_context" in sweep.stdout
    assert "sample data" in sweep.stdout
    assert "\x1b" not in sweep.stdout + sweep.stderr


def test_tensorboard_gets_scalars_histograms_and_matching_hparams(sweep):
    hparams = []
    for job in range(4):
        events = EventAccumulator(str(sweep.out / str(job) / "tensorboard")).Reload()
        rate = sweep.one("summary", job)["samples_per_s"]
        assert events.Scalars("result/samples_per_s")[0].value == pytest.approx(rate)
        assert events.Histograms("train/histograms/wait_s")
        content = events.PluginTagToContent("hparams")[SESSION_START_INFO_TAG]
        values = parse_session_start_info_plugin_data(content).hparams
        hparams.append({key: value.WhichOneof("kind") for key, value in values.items()})
    assert hparams[0]["loader.num_workers"] == "number_value"
    assert all(each == hparams[0] for each in hparams)


def test_the_trace_links_each_batch_from_its_worker_to_the_consumer(sweep):
    with gzip.open(sweep.out / "2" / "trace.json.gz") as file:
        events = json.load(file)["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert tracks == {0: "consumer", 1: "worker 0"}
    starts, ends = ({e["id"]: e for e in events if e["ph"] == phase} for phase in "sf")
    assert len(starts) == len(ends) == len(sweep.records("batch", 2))
    assert all(starts[n]["ts"] < ends[n]["ts"] and starts[n]["tid"] == 1 for n in starts)


def test_load_gives_tables_with_the_swept_keys(sweep):
    tables = dlprof.load(sweep.out)
    assert list(tables.result["loader.num_workers"]) == [0, 0, 1, 1]
    assert list(tables["summary"]["status"]) == ["ok"] * 4
    assert len(dlprof.load(sweep.out / "0").result) == 1


def test_report_rebuilds_a_copied_sweep_without_torch(sweep, tmp_path):
    shutil.copytree(sweep.out, tmp_path / "copy", ignore=shutil.ignore_patterns("*.csv", "*.gz"))
    program = (
        "import sys, dlprof.cli.main as m; m.run(sys.argv[1:]); assert 'torch' not in sys.modules"
    )
    for folder, expected in (("copy", "best"), ("copy/2", "Throughput")):
        arguments = [sys.executable, "-c", program, "report", tmp_path / folder]
        assert expected in subprocess.check_output(arguments, text=True)
    assert (tmp_path / "copy/results.csv").read_text() == (sweep.out / "results.csv").read_text()
    assert (tmp_path / "copy/0/trace.json.gz").exists()


def test_existing_results_are_refused_and_untouched(sweep, cli):
    before = {path: path.read_bytes() for path in sweep.out.rglob("*") if path.is_file()}
    for arguments, out in ((["-m"], sweep.out), ([], sweep.out), ([], sweep.out / "0")):
        done = cli(*arguments, "seed=1", out=out)
        assert (done.code, "already holds results" in done.stderr) == (2, True)
    assert before == {path: path.read_bytes() for path in sweep.out.rglob("*") if path.is_file()}
