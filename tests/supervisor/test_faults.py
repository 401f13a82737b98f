import signal
from pathlib import Path

import pytest

from support import custom, finish, has_record, records, run, start, strays, wait_for

IN_ORDER = ["loader.shuffle=false", "loader.batch_size=4", "loader.collate_fn=pipelines.as_list"]
FAULTS = {
    "raise": ("failed", "KeyError: '[bold]no such label[/bold]'"),
    "kill": ("failed", "killed by SIGKILL"),
    "segfault": ("failed", "killed by SIGSEGV"),
    "exit": ("failed", "sys.exit(3)"),
    "idle": ("hung", "is idle"),
    "spin": ("hung", "is spinning"),
    "unpicklable": ("failed", "cannot be pickled"),
    "nothing": ("ok", None),
}


def shared_memory(out):
    """The segments that torch named after a process of the run."""
    pids = {
        each["pid"] for file in out.rglob("stats.jsonl") for each in records(file.parent, "process")
    }
    assert pids
    return [file for pid in pids for file in Path("/dev/shm").glob(f"torch_{pid}_*")]


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    out, temporary = tmp_path_factory.mktemp("faults") / "out", tmp_path_factory.mktemp("t")
    dataset = custom("Faulty", how=",".join(FAULTS))
    done = run(
        out,
        "-m",
        *dataset,
        *IN_ORDER,
        "measure.stall_seconds=2",
        "measure.epochs=1",
        TMPDIR=str(temporary),
    )
    # torch opens empty files when a worker dies, and its own notice of the death can strand one.
    done.litter = [each for each in temporary.iterdir() if each.is_dir() or each.stat().st_size]
    return done


@pytest.mark.parametrize("how", list(FAULTS)[:-1])
def test_a_fault_ends_its_job_with_the_cause(faults, how):
    job = list(FAULTS).index(how)
    summary, (status, cause) = faults.one("summary", job), FAULTS[how]
    headline = summary["error"].splitlines()[0]
    assert summary["status"] == faults.one("trial", job)["status"] == status
    assert cause in headline
    assert headline in faults.stderr
    assert how == "unpicklable" or "sample 37 (/data/clip_37.mp4)" in headline
    assert how in ("unpicklable", "kill") or "in go_wrong" in summary["error"]
    assert sum(w["samples"] for w in faults.records("window", job)) == summary["samples"] <= 36


def test_what_was_measured_before_a_fault_is_kept(faults):
    assert faults.one("summary", 0)["samples"] == 36


def test_a_hang_shows_every_process(faults):
    error = faults.one("summary", list(FAULTS).index("spin"))["error"]
    assert error.count("most recent call first") >= 3


def test_the_sweep_goes_on_and_leaves_nothing_behind(faults):
    assert faults.code == 1
    assert faults.one("summary", len(FAULTS) - 1)["samples"] == 400
    assert not strays(faults.out)
    assert not faults.litter
    assert not shared_memory(faults.out)


@pytest.mark.table
@pytest.mark.parametrize(
    ("how", "setting", "cause"),
    [
        ("segfault", "loader.num_workers=0", "The main process"),
        ("spin", "loader.num_workers=0", "is spinning"),
        pytest.param(
            "segfault", "mp_context=forkserver", "killed by SIGSEGV", marks=pytest.mark.slow
        ),
        ("idle", "loader.in_order=false", "is idle"),
    ],
)
@pytest.mark.slow
def test_faults_are_told_however_samples_are_read(tmp_path, how, setting, cause):
    done = run(tmp_path, *custom("Faulty", how=how), *IN_ORDER, setting, "measure.stall_seconds=2")
    error = done.one("summary")["error"]
    assert done.code == 1
    assert cause in error
    assert "sample 37" in error
    assert "in go_wrong" in error
    assert not strays(tmp_path)
    assert not shared_memory(tmp_path)


@pytest.mark.slow
def test_a_slow_start_and_a_workers_slow_exit_are_no_hang(cli):
    slow = [*custom("SlowStartAndExit", seconds=4.5), "mp_context=spawn", "loader.num_workers=1"]
    done = cli(*slow, "measure.stall_seconds=1", "measure.epochs=1")
    assert done.code == 0, done.stderr


ENDLESS = ["-m", "dataset=synthetic", "loader.batch_size=2", "measure.min_seconds=300", "seed=0,1"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_stops_the_sweep_and_still_reports(tmp_path, number):
    process = start(tmp_path, *ENDLESS)
    wait_for(lambda: has_record(tmp_path / "0", "window"))
    process.send_signal(number)
    done = finish(process, tmp_path)
    assert done.code == 130
    assert done.one("summary", 0)["status"] == "interrupted"
    assert done.one("summary", 0)["samples"] > 0
    assert "interrupted" in done.stdout
    assert (tmp_path / "results.csv").exists()
    assert not (tmp_path / "1").exists()
    assert not strays(tmp_path)


@pytest.mark.slow
def test_a_killed_supervisor_leaves_no_process_or_shared_memory(tmp_path, cli):
    out = tmp_path / "run"
    spinning = [*custom("Faulty", how="spin"), *IN_ORDER, "mp_context=forkserver"]
    process = start(out, *spinning, TMPDIR=str(tmp_path))
    wait_for(lambda: has_record(out, "batch") and has_record(out, "process"))
    assert len(strays(out)) >= 6
    process.kill()
    finish(process, out)
    wait_for(lambda: not strays(out))
    assert not shared_memory(out)
    assert list(Path(tmp_path).iterdir()) == [out]
    assert "UNFINISHED" in cli("report", str(out)).stdout
