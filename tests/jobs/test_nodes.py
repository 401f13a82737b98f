"""`watch` on several nodes, `live`, and the launchers' ways of placing ranks."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from datetime import datetime, timedelta

import psutil
import pytest
from rich.console import Console
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dlprof.analysis.conclusion import complete_run
from dlprof.analysis.derived import rederive
from dlprof.analysis.steady import estimate, thin_windows
from dlprof.cli import nodes
from dlprof.errors import ConfigError
from dlprof.records.parts import read_live_status
from dlprof.records.run import Run, read_run
from dlprof.reports import live
from dlprof.supervisor.resources.tree import ProcessTree
from dlprof.supervisor.resources.usage import UsageMonitor

import support
from support import TESTS, finish, unwrapped, wait_for, write_records
from watched_runs import start

JOB = TESTS.parent / "scripts" / "pipelines" / "long_job.py"
PROBED = ("stage", "hot_line", "call_path", "traced_line", "handover", "effort", "slow_sample")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]


@pytest.mark.parametrize(
    ("command", "variables", "is_many"),
    [
        ("torchrun --nnodes=1 --nproc-per-node=8 train.py", {}, False),
        ("torchrun --nnodes 16 train.py", {}, True),
        ("torchrun --nnodes=1:4 train.py", {}, True),
        ("accelerate launch --num_machines 2 train.py", {}, True),
        ("python train.py", {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}, True),
        ("python train.py", {"SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, False),  # a batch script
        ("srun torchrun --nnodes=2 train.py", {}, False),
    ],
)
def test_a_node_knows_that_it_is_one_of_many(command, variables, is_many, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    assert nodes.is_one_of_many(command.split()) == is_many


def part(watched, folder, node, late_s=0, slower=1, has_end=True):
    """A real run's records, as those of one node of three."""
    records = [json.loads(json.dumps(each)) for each in watched]
    started = datetime.fromisoformat(records[0]["started"]) + timedelta(seconds=late_s)
    records[0]["started"] = started.isoformat()
    records[0]["environment"]["host"] = f"host{node}"
    for each in records:
        each |= {key: node for key in ("rank",) if each.get(key) is not None}
        each |= {"world_size": 3} if each["kind"] == "loader" else {}
        if each["kind"] == "window" and each["make_s"]:
            each["make_s"] *= slower
    end = next(nth for nth, each in enumerate(records) if each["kind"] == "steps")
    write_records(folder / "nodes" / f"{node}-{late_s}", records if has_end else records[:end])


@pytest.fixture(scope="module")
def watched(stored):
    return support.records(stored / "schema1" / "watch")


def test_parts_merge_on_one_clock_and_the_slow_and_missing_nodes_are_named(watched, tmp_path, cli):
    part(watched, tmp_path, 0, late_s=-3600)  # an earlier attempt
    part(watched, tmp_path, 0)
    part(watched, tmp_path, 2, late_s=1, slower=3, has_end=False)
    write_records(tmp_path / "nodes" / "torn", [])
    text = unwrapped(cli("report", str(tmp_path)).stdout)
    for words in ("The slow node is host2", "rank 1 (node 1)", "host2 have no end", "1 part of an"):
        assert words in text
    assert "torn/stats.jsonl" in text.replace(" ", "")
    summary, windows = support.records(tmp_path, "summary")[0], support.records(tmp_path, "window")
    own = [each for each in watched if each["kind"] == "summary"][0]  # noqa: RUF015
    assert (summary["ranks"], summary["samples"]) == (2, 2 * own["samples"])
    first, second = ([each["time_s"] for each in windows if each["rank"] == n] for n in (0, 2))
    assert min(second) - min(first) == pytest.approx(1)
    assert (
        cli("report", str(tmp_path)).code == cli("compare", str(tmp_path), str(tmp_path)).code == 0
    )


def test_a_late_nodes_start_is_on_the_common_clock_too(stored, tmp_path, cli):
    job = support.records(stored / "schema1" / "long_job")
    part(job, tmp_path, 0)
    part(job, tmp_path, 1, late_s=2)
    cli("report", str(tmp_path))
    starts = [each["started_s"] for each in read_run(tmp_path).select("totals", rank=0)]
    later = [each["started_s"] - 2 for each in read_run(tmp_path).select("totals", rank=1)]
    assert starts and later == pytest.approx(starts)


def test_wrong_data_counts_as_unchecked_until_a_run_has_ended(stored, tmp_path):
    records = support.records(stored / "schema1" / "watch")
    end = next(nth for nth, each in enumerate(records) if each["kind"] == "steps")
    so_far = [*records[:end], *(each for each in records[end:] if each["kind"] in PROBED)]
    run = rederive(complete_run(read_run(write_records(tmp_path, so_far))), predicts=False)
    assert any("duplicate_samples" in each["codes"] for each in run.select("unchecked"))


def test_an_earlier_attempt_that_was_killed_and_slower_takes_nothing_away(watched, tmp_path, cli):
    for node in range(4):
        part(watched, tmp_path, node, late_s=-3600, slower=5, has_end=False)
    for node in range(3):
        part(watched, tmp_path, node)
    assert "4 parts of an earlier attempt" in unwrapped(cli("report", str(tmp_path)).stdout)
    (summary,) = support.records(tmp_path, "summary")
    assert (summary["ranks"], summary["status"]) == (3, "ok") and support.records(tmp_path, "stage")


def test_a_folder_that_the_script_has_written_to_does_not_stop_a_node(tmp_path):
    (tmp_path / "tensorboard").mkdir()
    assert nodes.folders(tmp_path, ["train"])[1].parent == tmp_path / "nodes"


def test_a_sweeps_folder_stops_a_node(stored):
    with pytest.raises(ConfigError, match="already holds results"):
        nodes.folders(stored / "schema1/sweep", ["train"])


def test_thinning_keeps_the_rate_and_the_totals(stored):
    windows = read_run(stored / "schema1" / "run").select("window")
    fewer = thin_windows(windows, 4)
    assert len(fewer) < len(windows) / 2
    assert estimate(fewer, []).rate == pytest.approx(estimate(windows, []).rate)
    assert sum(e["samples"] for e in fewer) == sum(e["samples"] for e in windows)


@pytest.mark.parametrize("size", [(80, 24), (160, 50), (40, 10)])
def test_the_live_view_fits_its_terminal(size, stored):
    run = rederive(read_run(stored / "schema1" / "watch"))
    now = {"written": 0, "silence_s": 30, "memory_bytes": 1 << 30, "rates": [1, 2], "tick_s": 2}
    console = Console(width=size[0], height=size[1])
    lines = console.render_lines(live.screen(run, [now], console), pad=False)
    text = "\n".join("".join(segment.text for segment in line) for line in lines)
    assert len(lines) <= size[1] and max(map(len, text.splitlines())) <= size[0]
    assert "killed, or suspended" in unwrapped(text)
    assert ("Per sample" in text) == (size[1] > 24) or size == (80, 24)


@pytest.mark.parametrize("name", ["watch", "long_job"])
def test_a_run_is_shown_wherever_its_records_end(name, stored, tmp_path):
    """What the probes have seen can be ahead of the file, as `so_far` puts them together."""
    records = support.records(stored / "schema1" / name)
    kinds = [each["kind"] for each in records]
    probed = [each for each in records if each["kind"] in PROBED]
    for end in sorted({kinds.index(kind) + 1 for kind in kinds}):
        early = [each for each in records[:end] if each["kind"] not in PROBED]
        run = read_run(write_records(tmp_path / str(end), early))
        run = rederive(Run(run.directory, [*run.records, *probed]), predicts=False)
        console = Console(width=160, height=50)
        assert console.render_lines(live.screen(run, [], console))


@pytest.mark.slow
def test_a_run_is_followed_while_it_keeps_out_of_its_commands_way(tmp_path, cli):
    out, stop = tmp_path / "new" / "out", tmp_path / "stop"
    process = start(out, JOB, f"--until={stop}")
    assert f"dlprof live {out}" in process.stderr.readline()
    charts = process.stderr.readline().split()[-1]
    wait_for(lambda: "samples/s" in cli("live", str(out)).stdout and os.path.isdir(charts))
    assert "going for" in cli("live", str(out)).stdout and not out.exists()
    wait_for(
        lambda: "loader/live/wait_share" in EventAccumulator(charts).Reload().Tags()["scalars"]
    )
    stop.touch()
    assert finish(process, out).code == 0 and not read_live_status(out)
    assert "has ended" in cli("live", str(out)).stdout
    assert EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loader/live/wait_share")


@pytest.mark.slow
@pytest.mark.table
@pytest.mark.parametrize("is_killed", [False, True])
def test_two_torchrun_nodes_give_one_report(is_killed, tmp_path, port, cli):
    out, stop = tmp_path / "out", tmp_path / "stop"
    launcher = [*TORCHRUN, f"--master-port={port}", "--nnodes=2"]
    script = [JOB, f"--until={stop}", "--slow-rank=1", "--work=0.02"]
    first, second = (start(out, "--", *launcher, f"--node-rank={n}", *script) for n in (0, 1))

    def has_both():
        files = list(out.glob("nodes/*/stats.jsonl"))
        return len(files) == 2 and all(each.read_text().count('"body"') > 8 for each in files)

    wait_for(has_both)
    assert "Node, of 2" in cli("live", str(out)).stdout
    if is_killed:
        for process in [(top := psutil.Process(second.pid)), *top.children(recursive=True)][::-1]:
            with suppress(psutil.Error):
                process.kill()
    stop.touch()
    second.communicate()
    if is_killed:  # its agent would wait five minutes for the other's
        agent = next(
            e for e in psutil.Process(first.pid).children() if e.cmdline()[1:3] == TORCHRUN[1:3]
        )
        wait_for(lambda: not agent.children())
        agent.kill()
    assert "Node, of 2" in finish(first, out).stderr
    assert ("have no end" in unwrapped(cli("report", str(out)).stdout)) == is_killed
    (summary,) = support.records(out, "summary")
    assert summary["ranks"] == 2 and (is_killed or summary["status"] == "ok")
    assert [each["ranks"] for each in support.records(out, "node")] == [[0], [1]]


@pytest.mark.exhaustive
def test_tasks_that_a_daemon_starts_are_measured_as_under_srun(tmp_path):
    out, srun = tmp_path / "out", tmp_path / "srun"
    finished, stop = tmp_path / "finished", tmp_path / "stop"
    task = f'("$@"; touch {finished}) &'  # which init adopts
    srun.write_text(f"#!/bin/sh\n({task})\nuntil [ -e {finished} ]; do sleep 0.1; done\n")
    srun.chmod(0o755)
    process = start(out, "--", srun, sys.executable, JOB, f"--until={stop}")
    wait_for(lambda: ((read_live_status(out) or {}).get("memory_bytes") or 0) > 100 << 20)
    wait_for(lambda: support.has_record(out, "window"))
    stop.touch()
    done = finish(process, out)
    assert done.one("summary")["peak_memory_bytes"] > 100 << 20
    assert "srun ... dlprof watch --out DIR" in done.stderr


@pytest.mark.exhaustive
@pytest.mark.skipif(not shutil.which("taskset") or os.cpu_count() < 2, reason="it needs two cores")
def test_each_rank_keeps_the_cores_and_the_gpu_that_torchrun_gave_it(tmp_path, port):
    """As --numa-binding does, which needs GPUs, a wrapper binds each process to a core."""
    cores, out = sorted(os.sched_getaffinity(0))[:2], tmp_path / "out"
    keys = [*support.custom("Placed", folder=tmp_path), "loader.num_workers=0", "measure.epochs=1"]
    bound = f'exec taskset -c $([ $RANK = 0 ] && echo {cores[0]} || echo {cores[1]}) "$@"'
    launcher = [*TORCHRUN, f"--master-port={port}", "--nproc-per-node=2", "--virtual-local-rank"]
    launcher += ["--no-python", "--", "sh", "-c", bound, "sh"]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "6,7"}
    command = [*launcher, *support.command(out, *keys)]
    done = subprocess.run(command, cwd=TESTS, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert support.records(out, "summary")[0]["ranks"] == 2
    places = [(tmp_path / f"place-{rank}").read_text() for rank in (0, 1)]
    assert places == [f"0 6 {[cores[0]]}", f"0 7 {[cores[1]]}"]


def test_small_processes_that_come_and_go_do_not_cost_the_memory_total():
    script = "while read line; do sleep 600 & echo $!; done"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", script], text=True, **pipes) as shell:
        usage = UsageMonitor(ProcessTree({shell.pid: 0}), lambda _: None)
        usage.poll(0.0, "started")
        print(file=shell.stdin, flush=True)
        sleeper = int(shell.stdout.readline())
        usage.latest_bytes, usage._next_glance = None, 0.0
        usage.poll(0.0)  # a glance, since no scan is due
        os.kill(sleeper, signal.SIGKILL)
    assert usage.latest_bytes
