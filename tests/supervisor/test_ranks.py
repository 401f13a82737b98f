import json
import sys

import pytest

from dlprof.analysis.ranks import slowest_first

from support import QUICK, custom, finish, run, start, strays, unwrapped

DDP = ["ranks=2", "workload=train", "model=tiny", "loader.num_workers=0", "loader.batch_size=2"]


@pytest.mark.parametrize(("rate", "slowest"), [(50, 1), (99.9, 0), (None, 1)])
def test_the_slowest_rank_has_the_lowest_rate_or_if_in_step_waits_most(rate, slowest):
    ranks = [{"samples_per_s": 100, "wait_share": 0.8}, {"samples_per_s": rate, "wait_share": 0.1}]
    ranks = [rank | {"device_idle_share": None} for rank in ranks]
    assert slowest_first(ranks)[0] is ranks[slowest]


def test_two_ranks_shard_the_data_and_report_as_one(cli, tmp_path):
    log = tmp_path / "log"
    done = cli(
        *custom("Logged", log=log),
        "ranks=2",
        "loader.total_batch_size=4",
        "loader.num_workers=0",
        "measure.epochs=1",
    )
    assert done.code == 0, done.stdout
    ranks, indices, splits, draws = zip(*map(json.loads, log.read_text().splitlines()), strict=True)
    assert sorted(indices) == list(range(64))
    assert (ranks.count(0), len(set(splits)), len(set(draws))) == (32, 1, 64)
    assert [loader["batch_size"] for loader in done.records("loader")] == [2, 2]
    summary, each = done.one("summary"), done.records("rank")
    assert summary["samples_per_s"] == pytest.approx(sum(rank["samples_per_s"] for rank in each))
    slowest = slowest_first(each)[0]["rank"]
    assert (summary["samples"], summary["slowest_rank"]) == (64, slowest)
    assert each[1]["samples_per_s"] < 100  # its samples sleep for 10 ms, and rank 0's for 2
    assert all(rank["first_batch_s"] and rank["wait_p99_s"] for rank in each)
    assert done.one("node")["ranks"] == [0, 1]
    assert f"{slowest} slowest" in done.stdout


@pytest.mark.slow
def test_ddp_ranks_stop_together_and_get_a_ceiling_and_a_trace(cli):
    done = cli("dataset=synthetic", *DDP, "workload.amp=true", "workload.trace_steps=2", *QUICK)
    assert done.code == 0, done.stdout
    for loader in ("train", "cached"):
        first, second = (rank for rank in done.records("rank") if rank["loader"] == loader)
        assert first["batches"] == second["batches"] > 0
    ceiling = done.one("ceiling")
    assert (
        ceiling["headroom"]
        == ceiling["cached_samples_per_s"] / done.one("summary")["samples_per_s"]
    )
    assert "A perfect loader would" in done.stdout
    assert (done.out / "torch_trace.json.gz").stat().st_size > 1000


def test_uneven_ddp_ranks_are_reported_and_do_not_deadlock(cli):
    done = cli(*custom("UnevenStream"), *DDP, "workload.ceiling=false", "measure.epochs=2")
    assert done.code == 0, done.stdout
    assert [rank["batches"] for rank in done.records("rank")] == [8, 8]
    assert "different batch counts: rank 1 had more" in unwrapped(done.stdout)


@pytest.mark.slow
def test_a_rank_without_data_does_not_hold_the_others_up(cli):
    done = cli(*custom("OnlyRankZero"), "ranks=2", "loader.num_workers=0", *QUICK)
    assert done.one("summary")["samples_per_s"] == done.records("rank")[0]["samples_per_s"] > 0
    assert "uneven_ranks" not in done.stdout  # rank 0 may read for all


@pytest.mark.parametrize(
    ("how", "status", "cause"), [("kill", "failed", "SIGKILL"), ("idle", "hung", "is idle")]
)
def test_a_rank_that_dies_or_hangs_ends_the_job_and_is_named(tmp_path, how, status, cause):
    done = run(
        tmp_path,
        *custom("FaultyRank", how=how),
        *DDP,
        "loader.shuffle=false",
        "measure.stall_seconds=2",
    )
    summary = done.one("summary")
    assert (done.code, summary["status"]) == (1, status)
    assert summary["error"].startswith("Rank 1: ")
    assert cause in summary["error"]
    assert not strays(tmp_path)


@pytest.mark.exhaustive
def test_two_torchrun_nodes_run_a_sweep_with_no_shared_folder(tmp_path, port):
    sweep = [
        "-m",
        *custom("FaultyRank", how="kill,nothing"),
        "loader.num_workers=0",
        "loader.batch_size=4",
        "measure.epochs=1",
    ]
    nodes = {}
    for node in (0, 1):
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nnodes=2",
            f"--node-rank={node}",
        ]
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        out = tmp_path / str(node)
        nodes[out] = start(out, "--", *sweep, launcher=torchrun, cold=True, GLOO_SOCKET_IFNAME="lo")
    first, second = (finish(process, out) for out, process in nodes.items())
    assert first.one("summary", 0)["error"].startswith("Rank 1: The main process"), first.stderr
    assert (first.one("summary", 1)["status"], first.one("summary", 1)["samples"]) == ("ok", 400)
    assert [node["ranks"] for node in first.records("node", 1)] == [[0], [1]]
    assert all(node["peak_memory_bytes"] for node in first.records("node", 1))
    assert (first.code, second.code) == (1, 1)
    assert (first.out / "results.csv").exists()
    assert not second.out.exists()
    assert not strays(first.out) + strays(second.out)


@pytest.mark.exhaustive
def test_a_sweep_through_submitit_gets_its_table_and_a_warning_of_overlap(tmp_path):
    keys = ["hydra/launcher=submitit_local", "dataset=synthetic", "loader.batch_size=1,2", *QUICK]
    # submitit's local executor opens a job's log before it makes that job's own folder.
    done = run(tmp_path / "out", "-m", *keys, f"hydra.launcher.submitit_folder={tmp_path}")
    assert done.code == 0, done.stderr
    assert len((done.out / "results.csv").read_text().splitlines()) == 3
    assert done.one("run", 1)["swept"] == {"loader.batch_size": 2}
    assert "Jobs 0, 1 ran at the same time" in unwrapped(done.stdout)
