"""`dlprof fix` as users call it. Everything really runs, but the tests set the timings."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dlprof.analysis.pairs import TimedRun
from dlprof.fixes import plan
from dlprof.fixes.settings import Workers
from dlprof.supervisor.processes import interrupts
from dlprof.workloads import fix as fixing
from dlprof.workloads.fix import search, trials
from dlprof.workloads.prove import speed

import support
import traps
import walkthrough
from support import unwrapped

PROGRAMS = Path(__file__).with_name("programs")
BRIEF = {(fixing, "WATCHING_S"): (0.5, 4, 64), (fixing, "SAMPLES"): 24, (trials, "TIMED_S"): 0.0}


@pytest.fixture
def fix(cli, tmp_path, monkeypatch):
    for (module, name), value in BRIEF.items():
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(fixing, "MARGIN", -1)  # so that any script has something to gain
    monkeypatch.setattr(fixing, "FEWEST_BATCHES", 0)
    monkeypatch.setattr(speed, "SHORTEST_S", 0.2)
    monkeypatch.setattr("dlprof.workloads.prove.measuring_time_s", lambda _: 0.2)
    real_time, real_tuner = speed.SpeedComparison._time, search.best_workers

    def call(*arguments, paying, workers=None, on_the_script=2.0, filling=None):
        def gain(self, before, after, is_first=False):
            self.timing(after, False, is_first)
            added = {each.name for each in after} - {each.name for each in before}
            added = added - {"workers"} or added  # those that come with a fix earn it nothing
            return trials.FixGain(2.0 if added & set(paying) else 1.0, 0, 0)

        def time(self, side, pair):
            real_time(self, side, pair)
            is_filling = "cache" in self._commands.variables["B"][plan.VARIABLE]
            fixed = filling[pair % len(filling)] if filling and is_filling else on_the_script
            return TimedRun(fixed if side == "B" else 1.0)

        def tune(*arguments):
            if workers:
                real_tuner(*arguments)
            return workers and Workers(workers)

        monkeypatch.setattr(trials.LoaderTrials, "gain", gain)
        monkeypatch.setattr(speed.SpeedComparison, "_time", time)
        monkeypatch.setattr(search, "best_workers", tune)
        return cli("fix", "--out", str(tmp_path / "out"), *map(str, arguments))

    return call


def by_name(done):
    return {each["name"]: each for each in done.records("fix")}


def planned(done):
    return [each.name for each in plan.read(done.out)[0].fixes]


@pytest.mark.slow
def test_from_a_script_to_a_confirmed_plan(fix, cli, pictures):
    paying = ["workers", "uint8_images", "reduced_jpeg"]
    done = fix("--", "warm", traps.__file__, "plain", pictures, paying=paying, workers=2)
    tried, text = by_name(done), unwrapped(done.stdout)
    assert done.code == 0 and planned(done) == ["workers", "uint8_images"]
    assert [tried[name]["sameness"] for name in paying] == ["equivalent", "identical", "close"]
    assert tried["reduced_jpeg"]["is_offered"] and 0 < tried["reduced_jpeg"]["mean_error"] < 5
    assert tried["jpeg_rows"]["reason"] == "no gain"
    file, line = tried["uint8_images"]["location"].split(":")
    assert "Normalize" in Path(file).read_text().splitlines()[int(line) - 1]
    assert done.one("proof")["sameness"] == "equivalent" and done.one("remedy")["confirmed"]
    for words in ("workers 1 -> 2", "Add --allow close", "Together 2.00x", "dlprof apply"):
        assert (
            words in text and words.replace(">", "&gt;") in (done.out / "report.html").read_text()
        )
    assert "Together 2.00x" in cli("report", str(done.out)).stdout
    assert "came from dlprof fix" in cli("rerun", str(done.out)).stderr


@pytest.mark.slow
def test_the_walk_through_ends_with_a_fixed_training(fix, tmp_path, monkeypatch):
    shutil.copytree(support.TESTS.parent / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    for command in walkthrough.commands():
        program, *words = command.split()
        if words[0] == "fix":  # the last --out counts
            done = fix(*words[1:], paying=["workers", "uint8_images"], workers=2)
            assert done.code == 0 and "Together 2.00x" in done.stdout
            continue
        python = [sys.executable] if program == "python" else [sys.executable, "-m", program]
        fewer = ["--count=128"] if "make_photos" in command else []
        done = subprocess.run([*python, *words, *fewer], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert words[0] != "watch" or "dlprof report --full runs/watch" in done.stderr
    assert "ran with workers, uint8_images" in done.stderr and "epoch 2" in done.stdout
    watched = [sys.executable, "-m", "dlprof", "watch", "--", *python, *words]
    said = subprocess.run(watched, capture_output=True, text=True, check=True).stderr
    assert "ran with workers, uint8_images" in said and "without" not in said  # for the probes


@pytest.mark.slow
def test_fixes_that_crash_hang_or_change_the_data_are_rejected(fix, pictures, monkeypatch):
    monkeypatch.setattr(fixing, "STALL_S", 10)
    paying = ["uint8_images", "jpeg_rows", "reduced_jpeg"]
    done = fix("--", "warm", PROGRAMS / "troubled.py", pictures, paying=paying)
    tried = by_name(done)
    assert tried["uint8_images"]["sameness"] == "different"
    assert "it changes batch[1]" in tried["uint8_images"]["reason"]
    assert "it failed" in tried["jpeg_rows"]["reason"]
    assert "it hung" in tried["reduced_jpeg"]["reason"]
    assert done.code == 0 and not (done.out / plan.FILE).exists()
    assert "dlprof prove" in done.one("remedy")["next_steps"]["Then"]


@pytest.mark.slow
def test_workers_that_the_guards_drop_on_the_script_are_not_kept(fix, pictures, monkeypatch):
    monkeypatch.setattr(fixing, "SAMPLES", 48)
    monkeypatch.setattr(fixing, "RECORDING_S", 1e6)
    arguments = "--", "warm", traps.__file__, "relabelled", pictures
    done = fix(*arguments, paying=["workers", "uint8_images", "jpeg_rows"], workers=1)
    assert planned(done) == ["jpeg_rows"] and done.one("proof")["sameness"] == "identical"
    assert "keeps changing dataset.labels" in by_name(done)["workers"]["reason"]


@pytest.mark.slow
def test_a_proof_follows_a_loader_that_goes_back_to_the_main_process(fix, pictures):
    arguments = "--", "warm", traps.__file__, "steered_unseen", pictures
    done = fix(*arguments, paying=["workers"], workers=1)
    assert planned(done) == ["workers"] and done.one("proof")["sameness"] == "equivalent"


@pytest.mark.slow
def test_a_gain_that_the_script_does_not_show_is_not_kept(fix, pictures):
    arguments = "--", "warm", traps.__file__, "stateful", pictures
    done = fix(*arguments, paying=["workers", "jpeg_rows"], workers=1, on_the_script=1.0)
    assert "seen changes" in by_name(done)["workers"]["risk"]
    assert "advice" in done.stdout and "First rule out this risk" in unwrapped(done.stdout)
    assert "no faster" in done.one("remedy")["message"] and not (done.out / plan.FILE).exists()


def test_ctrl_c_keeps_what_is_proven_so_far(fix, pictures, monkeypatch):
    note = search.LoaderSearch._note

    def note_and_interrupt(self, record):
        note(self, record)
        if record["kept"]:
            interrupts._pending.set()

    monkeypatch.setattr(search.LoaderSearch, "_note", note_and_interrupt)
    done = fix("--", "warm", traps.__file__, "plain", pictures, paying=["uint8_images"])
    assert done.code == 130 and planned(done) == ["uint8_images"]
    assert not done.one("remedy")["confirmed"] and "dlprof prove" in done.stdout


def test_a_script_with_nothing_to_gain_is_only_watched(fix, pictures, monkeypatch):
    monkeypatch.setattr(fixing, "MARGIN", 1e9)
    monkeypatch.setattr(fixing, "WATCHING_S", (0.5, 0.6, 4, 64))
    monkeypatch.setattr(fixing, "FEWEST_BATCHES", 10**9)  # so the first watch is not enough
    done = fix("--", "warm", traps.__file__, "plain", pictures, paying=[])
    assert done.code == 0 and "Nothing to gain" in done.stdout
    assert {each["label"] for each in done.records("trial")} == {"watch"}
    assert len(done.records("trial")) > 1


@pytest.mark.slow
def test_a_config_run_is_fixed_and_rerun_with_its_plan(fix, cli, tmp_path):
    first = cli(
        "loader.batch_size=2", "measure.epochs=1", "measure.max_batches=40", out=tmp_path / "a"
    )
    assert f"dlprof fix {first.out}" in first.stdout
    done = fix("--budget=1h", first.out, paying=["uint8_images"])
    assert planned(done) == ["uint8_images"] and done.one("proof")["sameness"] == "identical"
    again = tmp_path / "again"
    shutil.copy(done.out / plan.FILE, tmp_path)
    cli("rerun", str(first.out), f"fixes={tmp_path / plan.FILE}", f"hydra.run.dir={again}")
    sizes = [support.records(each, "handover")[0]["batch_bytes"] for each in (first.out, again)]
    assert sizes[0] / sizes[1] == pytest.approx(4, rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["fix", "missing.py"], "dlprof fix -- missing.py"),
        (["fix", "stored"], "has no stats.jsonl"),
        (["apply", "missing.yaml", "support.py"], "Cannot read missing.yaml"),
        (["fixes=[uint8_image]"], "Did you mean uint8_images?"),
        (["fixes=[whole_batch]"], "a __getitem__ that only indexes arrays"),
    ],
)
def test_a_wrong_call_names_the_way_out(arguments, words, cli):
    done = cli(*arguments)
    assert done.code == 2 and words in unwrapped(done.stderr + done.stdout)


@pytest.mark.slow
def test_a_cache_is_reported_with_its_size_and_leaves_nothing_behind(
    fix, pictures, monkeypatch, tmp_path
):
    monkeypatch.setenv("DLPROF_SAMPLE_CACHE", str(tmp_path / "cache"))
    script = "--", "warm", PROGRAMS / "costly.py", "--epochs=20"
    done = fix(*script, paying=["cache"], on_the_script=0.9)
    cache, text = by_name(done)["cache"], unwrapped(done.stdout)
    assert planned(done) == ["cache"] and cache["sameness"] == "identical"
    assert cache["cache"]["epochs"] == 20 and cache["cache"]["size_bytes"] == 64 * 4096
    assert "1.9x faster over 20 epochs. The first epoch, which fills the cache: 0.90x" in text
    assert not (tmp_path / "cache").exists()


@pytest.mark.slow
def test_a_cache_that_costs_the_script_too_much_goes_and_the_rest_stays(fix, monkeypatch):
    monkeypatch.setattr(fixing, "MARGIN", 0)
    script = "--", "warm", PROGRAMS / "costly.py", "--epochs=2"
    done = fix(*script, paying=["workers", "cache"], workers=2, filling=[0.3])
    assert planned(done) == ["workers"] and done.one("remedy")["speedup"] == pytest.approx(2)
    assert "filling it cost more" in by_name(done)["cache"]["reason"]


@pytest.mark.slow
def test_a_cache_is_not_confirmed_by_runs_that_disagree(fix, monkeypatch):
    monkeypatch.setattr(fixing, "FIRST_EPOCH_PAIRS", 2)
    done = fix("--", "warm", PROGRAMS / "costly.py", paying=["cache"], filling=[0.5, 2.0])
    assert planned(done) == ["cache"] and not done.one("remedy")["confirmed"]


@pytest.mark.slow
def test_evaluation_is_fixed_even_if_training_is_fed(fix, monkeypatch):
    monkeypatch.setattr(fixing, "MARGIN", 1e9)
    done = fix("--", "warm", PROGRAMS / "costly.py", "--evaluate", paying=["cache"])
    assert [[fix.name for fix in e.fixes] for e in plan.read(done.out)] == [[], ["cache"]]
    assert "The training loader stays as it is" in done.one("remedy")["message"]
