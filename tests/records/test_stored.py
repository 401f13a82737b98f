"""Runs of schema 1, which every later release must open. Add to them, and never change them."""

import random
import shutil

import pytest

import dlprof

from support import STORED, records, unwrapped, write_records

NAMES = sorted(path.name.partition(".")[0] for path in (STORED / "schema1").iterdir())


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_run_opens_whole(name, stored, cli, tmp_path):
    copy = shutil.copytree(stored / "schema1" / name, tmp_path / "copy")
    before = {path: path.read_bytes() for path in copy.rglob("stats.jsonl")}
    assert cli("report", str(copy), is_full=False).code == 0
    assert "What was measured" in (copy / "report.html").read_text()
    assert before == {path: path.read_bytes() for path in before}
    kinds = [record["kind"] for path in before for record in records(path.parent)]
    tables = dlprof.load(copy)
    assert {kind: len(tables[kind]) for kind in kinds} == {
        kind: kinds.count(kind) for kind in kinds
    }


def test_a_killed_run_has_its_rate_so_far(stored, cli):
    shown = unwrapped(cli("report", str(stored / "schema1/killed")).stdout)
    assert "killed, or is still going" in shown
    assert "samples/s" in shown


@pytest.mark.parametrize("name", ["run", "watch", "tune", "ladder", "ranks", "tensor_load"])
def test_a_run_cut_off_anywhere_still_has_a_report(name, stored, cli, tmp_path):
    data = (stored / "schema1" / name / "stats.jsonl").read_bytes()
    first = data.index(b"\n") + 1
    for cut in [first, len(data) - 20, *random.Random(0).sample(range(first, len(data)), 4)]:
        (tmp_path / "stats.jsonl").write_bytes(data[:cut])
        done = cli("report", str(tmp_path), is_full=cut % 2)
        assert (done.code, "still going" in unwrapped(done.stdout)) == (0, True)


def test_a_large_sweep_is_rebuilt_in_several_processes(stored, cli, tmp_path):
    for job in range(40):
        shutil.copytree(stored / "schema1/killed", tmp_path / str(job))
    assert cli("report", str(tmp_path)).code == 0
    jobs = [line.partition(",")[0] for line in (tmp_path / "results.csv").read_text().splitlines()]
    assert jobs[1:] == [str(job) for job in range(40)]
    assert len(list((tmp_path / "tensorboard").iterdir())) == 40


@pytest.mark.parametrize("key", ["seed", "ranks", "dataset", "dataset.transforms.0.size", "new"])
def test_any_kind_of_key_may_have_been_swept(key, stored, cli, tmp_path):
    header, *rest = records(stored / "schema1/run")
    for job in (1, 2):
        write_records(tmp_path / str(job), [header | {"swept": {key: job}}, *rest])
    assert cli("report", str(tmp_path)).code == 0
    assert f"Throughput against {key}" in (tmp_path / "report.html").read_text()


def test_a_folder_of_runs_keeps_the_files_that_are_its_own(stored, cli, tmp_path):
    shutil.copytree(stored / "schema1/run", tmp_path / "before")
    theirs = ["results.csv", "report.html", "tensorboard/before/events.out.tfevents.1.host"]
    for name in theirs:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("mine")
    for _ in range(2):
        done = cli("report", str(tmp_path))
    assert [(tmp_path / name).read_text() for name in theirs] == ["mine"] * 3
    assert (done.code, done.stderr.count("is not dlprof's")) == (0, 2)
    assert len(list((tmp_path / "tensorboard").iterdir())) == 2


def test_a_sweep_can_be_reported_on_again(stored, cli, tmp_path):
    copy = shutil.copytree(stored / "schema1/sweep", tmp_path / "copy")
    cli("report", str(copy))
    files = set(copy.rglob("*"))
    assert "not written" not in cli("report", str(copy)).stderr
    assert set(copy.rglob("*")) == files


def test_checkpoint_loads_end_with_the_fastest_reader(stored, cli, tmp_path):
    copy = shutil.copytree(stored / "schema1/tensor_load", tmp_path / "copy")
    assert "The fastest copy of" in cli("report", str(copy)).stdout
    assert "<h1>The fastest copy of" in (copy / "report.html").read_text()
