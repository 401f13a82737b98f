import signal
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest

import dlprof
from dlprof.analysis.diagnosis.capacity import idle_workers
from dlprof.analysis.diagnosis.case import Case
from dlprof.analysis.views import views
from dlprof.cli import rerun
from dlprof.records.run import read_run

from stalled import frozen
from support import QUICK, Finished, finish, has_record, strays, unwrapped, wait_for
from watched_runs import PROGRAMS, samples, start, watch

PLAIN = str(PROGRAMS / "plain.py")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    (folder / "input").write_text("typed")
    arguments = ["plain.py", "--end", "3", "--trained", str(folder / "a b,(é)")]
    with (folder / "input").open() as stdin:
        done = watch(folder / "out", "--skip", "5", *arguments, stdin=stdin)
    done.alone = subprocess.run(
        [sys.executable, *arguments], cwd=PROGRAMS, input="typed", capture_output=True, text=True
    )
    (folder / "a b,(é)").unlink()
    return done


def test_a_seeded_script_prints_the_same_and_exits_the_same(plain):
    assert (plain.code, plain.stdout) == (3, plain.alone.stdout)
    assert "typed" in plain.stdout
    assert plain.one("summary")["status"] == "failed"


def test_each_loader_is_recorded_under_its_name(plain):
    assert samples(plain) == {"train_loader": 400 + 25 * 8, "val_loader": 24}
    assert plain.one("summary")["loader"] == "train_loader"
    assert [
        (e["batches"], e["complete"])
        for e in plain.records("epoch")
        if e["loader"] == "train_loader"
    ] == [(50, True), (25, False)]
    assert {"sin", "cos", "collate"} < {stage["name"] for stage in plain.records("stage")}
    assert any(line["source"].endswith("# the slow line") for line in plain.records("hot_line"))
    assert plain.one("summary")["peak_memory_bytes"] > 0
    assert plain.one("run")["config"]["dataset"]["path"] == "plain.py"
    skipped = [w for w in plain.records("window") if w["epoch"] == 0 and w["index"] < 5]
    assert skipped and "body" not in {window["phase"] for window in skipped}


def test_validation_and_checkpoints_are_pauses_and_an_unseen_step_is_null(plain):
    pauses = {p["other_loader"]: p for p in plain.records("pause") if p["loader"] == "train_loader"}
    assert pauses["val_loader"]["count"] == 1
    assert pauses[None]["duration_s"] >= 0.6
    steps = {
        (b["epoch"], b["index"]): b["step_s"]
        for b in plain.records("batch")
        if b["loader"] == "train_loader"
    }
    assert steps[0, 10] is steps[0, 30] is steps[1, 24] is None
    known = [step for step in steps.values() if step is not None]
    assert len(steps) - len(known) == 2 + pauses[None]["count"]  # validation, and the break
    assert min(known) >= 0.01
    assert plain.one("summary")["transfer_mean_s"] is None


@pytest.mark.exhaustive
def test_rerun_sweeps_the_scripts_loader_with_its_steps_and_never_trains(plain, tmp_path):
    keys = [
        "-m",
        "mp_context=fork,spawn",
        "loader.batch_size=2",
        *QUICK,
        f"hydra.sweep.dir={tmp_path}/out",
    ]
    again = subprocess.run(
        [sys.executable, "-m", "dlprof", "rerun", plain.out, *keys],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert again.returncode == 0, again.stderr
    assert "Took train_loader (batch_size=8, num_workers=1)" in unwrapped(again.stderr)
    done = Finished(0, "", "", tmp_path / "out")
    loader, summary = done.one("loader", 1), done.one("summary", 1)
    assert (loader["start_method"], loader["batch_size"], loader["num_workers"]) == ("spawn", 2, 1)
    assert loader["sampler"].endswith("RandomSampler")
    assert (
        done.one("run", 1)["config"]["workload"]["step_time"]
        == plain.records("steps")[0]["steps_s"]
    )
    assert summary["step_mean_s"] >= 0.009
    assert summary["dataset_build_s"] is None
    assert not (plain.out.parent / "a b,(é)").exists()


def test_another_loader_can_be_picked_for_any_workload(cli):
    done = cli(
        "dataset=script", f"dataset.path={PLAIN}", "dataset.loader=val_loader", "workload=overview"
    )
    assert done.one("overview")["length"] == 12


def test_a_borrowed_loader_keeps_its_batch_sampler_and_its_open_files(cli):
    done = cli(
        "dataset=script",
        f"dataset.path={PROGRAMS}/unguarded.py",
        "loader.num_workers=1",
        "measure.epochs=1",
    )
    assert [batch["samples"] for batch in done.records("batch")] == [1, 2, 3]


@pytest.mark.parametrize(
    ("script", "keys", "reason"),
    [
        ("unguarded", "-m loader.num_workers=1 loader.batch_size=2,4", "own batch_sampler decides"),
        (
            "unguarded",
            "-m loader.num_workers=1 mp_context=fork,spawn",
            "run the whole script again",
        ),
        (
            "plain",
            "dataset.loader=tain",
            "named tain. Choose with dataset.loader= one of: val_loader, train_loader",
        ),
        ("unguarded", "loader=spdl", "loader.num_workers: got 0"),
        ("missing", "", "is not a file"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(cli, script, keys, reason):
    done = cli("dataset=script", f"dataset.path={PROGRAMS}/{script}.py", *keys.split())
    assert (done.code, done.out.exists()) == (2, False)
    assert reason in done.stderr


@pytest.mark.exhaustive
def test_real_frameworks_are_counted_and_named(tmp_path):
    done = watch(tmp_path, "-m", "frameworks", HF_HUB_OFFLINE="1")
    assert done.code == 0, done.stderr
    assert "a probe failed" not in done.stderr
    assert samples(done) == {
        "train_dataloader": 80,
        "val_dataloader": 8 + 24,  # Lightning's sanity check comes first
        "train_dataloader #2": 48,
        "prepared": 42,
        "mapped": 30,
        "streamed": 30,
        "shards": 18,
        "augmented": 64,
        "endless": 66,
        "train_dataloader #3": 48,
    }
    stages = {stage["name"] for stage in done.records("stage")}
    assert {"featurise", "RandAugment"} < stages
    assert stages & {"Rotate", "ShearX", "ShearY", "Solarize", "Invert", "Equalize", "Color"}
    assert not any("AugmentOp" in name for name in stages)
    streaming = done.records("loader")[-1]
    assert streaming["spelling"]["num_workers"] == "dataloader_num_workers={}"
    # Whether the run lists it depends on this loader's share of the time.
    (view,) = (each for each in views(read_run(done.out)) if each.loader == streaming)
    assert "has only 1 shard" in idle_workers(Case.of(view)).message
    assert sum(epoch["loader"] == "endless" for epoch in done.records("epoch")) == 3


@pytest.mark.slow
def test_spawned_ranks_are_merged_and_a_users_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['OWN_SITE'] = 'ran'")
    program = f"{sys.executable} spawned.py {tmp_path}/store && {sys.executable} -c "
    program += "\"import os; print(os.environ['OWN_SITE'])\""
    done = watch(tmp_path / "out", "--", "sh", "-c", program, PYTHONPATH=str(tmp_path))
    assert (done.code, done.stdout) == (0, "ran\n"), done.stderr
    assert [(rank["rank"], rank["samples"]) for rank in done.records("rank")] == [(0, 32), (1, 32)]
    assert "Saw only" not in done.stderr


def test_loaders_that_are_rebuilt_or_used_inside_the_step(tmp_path, cli):
    done = watch(tmp_path / "watched", "habits.py")
    assert samples(done) == {
        "loader": 2,
        "loader #2": 32,
        "shard": 3 + 4 + 5,
        "phases[train]": 20,
        "phases[val]": 6,
        "unlabelled": 40,
    }
    pauses = [p["count"] for p in done.records("pause") if p["loader"] == "phases[train]"]
    assert sum(pauses) < 10  # of 20 steps, each of which used the other loader
    again = cli(
        "dataset=script",
        f"dataset.path={PROGRAMS}/habits.py",
        'dataset.loader="loader #2"',
        "workload=overview",
    )
    assert again.one("run")["config"]["loader"]["batch_size"] == 16


@pytest.mark.slow
def test_the_main_threads_lines_are_sampled_behind_a_prefetching_thread(tmp_path):
    done = watch(tmp_path, "prefetching.py")
    (line,) = (each for each in done.records("loop_line") if each["function"] == "augment")
    assert (line["activity"], line["source"].endswith("the work on the data")) == (
        "data_work",
        True,
    )
    assert done.one("blind_spot")["about"] == "thread"
    assert done.one("loop")["blocked_s"] > 0
    assert "prefetching.py:18 in augment" in done.records("finding")[0]["message"]
    assert "is data work in its own loop" in " ".join(done.stderr.split())


@pytest.mark.slow
def test_lightning_starts_no_ranks_of_its_own(cli, tmp_path):
    (started := tmp_path / "started").mkdir()
    script = [f"dataset.path={PROGRAMS}/lightning_ranks.py", f"dataset.args=[{started}]"]
    done = cli("dataset=script", *script, "measure.epochs=1", f"--writable={started}")
    assert done.code == 0, done.stderr
    assert len(list(started.iterdir())) == 2  # to read its settings, and for the trial


def test_the_script_of_several_ranks_is_asked_for_its_settings_as_one_of_them(cli, tmp_path):
    """Hugging Face's Trainer multiplies the batch by the GPU count, unless it finds this."""
    (tmp_path / "t.py").write_text(
        "import os, torch\n"
        "size = 2 if 'local_rank'.upper() in os.environ else 16\n"
        "list(torch.utils.data.DataLoader(range(32), size))"
    )
    done = cli("dataset=script", f"dataset.path={tmp_path}/t.py", "ranks=2", "measure.epochs=1")
    assert [each["batch_size"] for each in done.records("loader")] == [2, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "variables", "size"), [("'RANK'", {}, 16), ("'rank'.upper()", {"RANK": "0"}, 2)]
)
def test_a_borrowed_script_is_a_rank_only_if_the_watched_one_was(
    cli, tmp_path, name, variables, size
):
    (tmp_path / "t.py").write_text(
        "import os, torch\n"
        f"loader = torch.utils.data.DataLoader(range(64), 2 if {name} in os.environ else 16)\n"
        "list(loader)"
    )
    watched = watch(tmp_path / "watched", tmp_path / "t.py", **variables)
    again = cli("rerun", str(watched.out), "measure.epochs=1", f"hydra.run.dir={tmp_path}/out")
    assert [each.one("loader")["batch_size"] for each in (watched, again)] == [size, size]


def test_a_rerun_has_as_many_ranks_as_were_watched(stored, tmp_path):
    run = read_run(stored / "schema1/watch")
    second = run.select("loader", loader=run.summary["loader"])[0] | {"rank": 1}
    assert rerun._config(replace(run, records=[*run.records, second]), {}).ranks == 2


def test_a_scripts_own_iter_that_passes_dataloaders_by_is_still_seen(tmp_path):
    program = (
        "import torch\n"
        "class Own(torch.utils.data.DataLoader):\n"
        "    def __iter__(self): yield from self._get_iterator()\n"
        "list(Own(range(12), 4))"
    )
    assert watch(tmp_path, "--", sys.executable, "-c", program).one("summary")["samples"] == 12


def test_fetch_refuses_a_generator_and_says_that_nothing_was_timed(tmp_path):
    done = watch(
        tmp_path,
        "--fetch",
        "batches",
        "--",
        sys.executable,
        "-c",
        "def batches(): yield 1\nprint(*batches())",
    )
    assert done.stdout == "1\n"
    assert "batches yields" in done.stderr
    assert "No call of batches was timed" in unwrapped(done.stderr)


def test_a_function_can_be_timed_and_missing_ranks_are_said(tmp_path):
    done = watch(tmp_path, "--fetch", "get_batch", "no_loader.py", RANK="1", WORLD_SIZE="4")
    assert samples(done) == {"get_batch(train)": 45 * 6, "get_batch(val)": 5 * 6}
    assert "no records of ranks 0, 2-3" in unwrapped(done.stderr)


def test_with_nothing_seen_it_says_so(tmp_path):
    done = watch(tmp_path, "--", sys.executable, "-c", "print('hello')")
    assert (done.code, done.stdout) == (0, "hello\n")
    assert "no loader seen" in done.stderr


@pytest.mark.slow
def test_a_hydra_script_that_raises_keeps_its_error_and_its_measurements(tmp_path):
    done = watch(
        tmp_path / "out", "with_hydra.py", "+batch_size=5", f"hydra.run.dir={tmp_path}/own"
    )
    assert done.code == 1
    assert "RuntimeError: diverged" in done.stderr
    assert done.one("summary")["samples"] == 25


def test_a_probe_that_cannot_attach_says_so_and_training_goes_on(tmp_path):
    program = "import os, torch; os.environ['DLPROF_WATCH'] = '/no/such/folder'; "
    program += "print(len(list(torch.utils.data.DataLoader(range(3)))))"
    done = watch(tmp_path, "--", sys.executable, "-c", program)
    assert (done.code, done.stdout) == (0, "3\n")
    assert "training goes on" in done.stderr


@pytest.mark.slow
def test_stop_after_ends_a_long_training(tmp_path):
    done = watch(tmp_path, "--stop-after", "1s", "plain.py", "--epochs", "1000")
    assert (done.code, done.one("summary")["stop_reason"]) == (0, "stop_after")
    assert "Traceback" not in done.stderr
    assert not strays(tmp_path)


@pytest.mark.exhaustive
def test_a_suspension_is_told_of_and_does_not_use_up_stop_after(tmp_path):
    process = start(tmp_path, "--stop-after", "5s", "plain.py", "--epochs", "1000")
    wait_for(lambda: has_record(tmp_path, "epoch"))
    with frozen(psutil.Process(process.pid)):
        time.sleep(6)
    done = finish(process, tmp_path)
    assert done.code == 0
    assert "suspended" in [note["code"] for note in done.records("note")]
    readings = [reading["time_s"] for reading in done.records("usage")]
    assert max(readings) - min(readings) > 9


def test_ctrl_c_reaches_the_script_and_the_report_is_still_made(tmp_path):
    process = start(tmp_path, "plain.py", "--epochs", "1000")
    wait_for(lambda: has_record(tmp_path, "window"))
    process.send_signal(signal.SIGINT)
    done = finish(process, tmp_path)
    assert (done.code, done.one("summary")["status"]) == (-signal.SIGINT, "interrupted")
    assert "KeyboardInterrupt" in done.stderr
    assert len(dlprof.load(tmp_path).result)


@pytest.mark.slow
def test_training_outlives_a_killed_supervisor(tmp_path, plain):
    process = start(tmp_path, "plain.py")
    wait_for(lambda: has_record(tmp_path, "loader"))
    (supervisor,) = (
        child
        for child in psutil.Process(process.pid).children()
        if "dlprof.cli.watch_supervisor" in child.cmdline()
    )
    supervisor.kill()
    assert (
        finish(process, tmp_path).stdout.partition("__main__")[0]
        == plain.alone.stdout.partition("__main__")[0]
    )
