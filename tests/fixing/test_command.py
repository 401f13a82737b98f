"""`dlprof fix` as users call it. Everything really runs, but the tests set the timings."""

import errno
import json
import math
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import dlprof
from dlprof.analysis.blocks import BlockTime
from dlprof.cli import fix as verb
from dlprof.fixes import plan
from dlprof.supervisor.processes import interrupts
from dlprof.workloads import fix as fixing
from dlprof.workloads.fix import script, search, trials
from dlprof.workloads.fix.tuning import WorkerSetting
from dlprof.workloads.prove.commands import Budget

import support
import traps
import walkthrough
from support import unwrapped

PROGRAMS = Path(__file__).with_name("programs")
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *LOOPBACK]
BRIEF = {
    (fixing, "WATCHING_S"): 1.0,
    (fixing, "WATCHED_BATCHES"): 8,
    (fixing, "STALL_S"): 120,
    (fixing, "MARGIN"): -1,  # so that any script has something to gain
    (fixing, "REACHING_S"): 0,
    **{(trials, name): trials.Duration(0, 0) for name in ("SCREENING", "TRYING", "CONFIRMING")},
    (trials, "FEWEST_BATCHES"): 4,
    (search, "CONFIRMING_PAIRS"): range(2, 4),
    (script, "STRAGGLER_S"): 60,
}


@pytest.fixture
def timed(monkeypatch):
    """Makes each of the `paying` fixes halve a batch's time, and returns the blocks that ran."""
    for (module, name), value in BRIEF.items():
        monkeypatch.setattr(module, name, value)
    real_block = trials.LoaderTrials._block

    def set_timings(paying, workers=None, filling=0.5):
        def block(self, fixes, epoch, seconds, is_guarded, is_alone):
            real_block(self, fixes, epoch, seconds, is_guarded, is_alone)
            blocks.append((self.loader["name"], [fix.name for fix in fixes], epoch, is_alone))
            factors = (
                filling if fix.warms_up and epoch == "first" else 0.5
                for fix in fixes
                if fix.name in paying
            )
            return trials.Timing(BlockTime(math.prod(factors), 0.001, 0), 0)

        def tune(time, *_):
            return workers and time(WorkerSetting(workers)) and WorkerSetting(workers)

        blocks = []
        monkeypatch.setattr(trials.LoaderTrials, "_block", block)
        monkeypatch.setattr(search, "best_workers", tune)
        return blocks

    return set_timings


@pytest.fixture
def fix(cli, tmp_path, timed):
    def call(*arguments, paying, **timings):
        blocks = timed(paying, **timings)
        done = cli("fix", "--out", str(tmp_path / "out"), "--budget=1h", *map(str, arguments))
        done.blocks = blocks
        return done

    return call


@pytest.fixture
def evidence(tmp_path):
    (folder := tmp_path / "evidence").mkdir()
    return folder


def by_name(done, loader=None):
    return {e["name"]: e for e in done.records("fix") if loader in (None, e["loader"])}


def planned(done):
    return [each.name for each in plan.read(done.out)[0].fixes]


def lines(file):
    return file.read_text().splitlines()


def test_from_a_script_to_a_confirmed_plan(fix, cli, pictures):
    paying = ["workers", "uint8_images", "reduced_jpeg"]
    done = fix(
        "--epochs=1", "--", "warm", traps.__file__, "plain", pictures, paying=paying, workers=2
    )
    tried, text = by_name(done), unwrapped(done.stdout)
    assert done.code == 0 and planned(done) == ["workers", "uint8_images"]
    assert [tried[name]["sameness"] for name in paying] == ["equivalent", "identical", "close"]
    assert tried["reduced_jpeg"]["is_offered"] and 0 < tried["reduced_jpeg"]["mean_error"] < 5
    assert tried["jpeg_rows"]["reason"] == "no gain"
    file, line = tried["uint8_images"]["location"].split(":")
    assert "Normalize" in lines(Path(file))[int(line) - 1]
    proof, remedy = done.one("proof"), done.one("remedy")
    assert (proof["sameness"], proof["speedup"]) == ("equivalent", pytest.approx(4))
    assert remedy["confirmed"] and remedy["starts"] == 1
    headline = "Training is 4.00x faster (3.96 to 4.04) in your own loop"
    for words in ("workers 1 -> 2", "Add --allow close", headline, "dlprof apply"):
        page = (done.out / "report.html").read_text()
        assert words in text and words.replace(">", "&gt;") in page
    assert "4.00x faster" in cli("report", str(done.out)).stdout
    assert "came from dlprof fix" in cli("rerun", str(done.out)).stderr


@pytest.mark.slow
@pytest.mark.table
@pytest.mark.parametrize(
    ("kind", "launcher", "ranks"),
    [
        ("wrapped", ["bash", "-c", 'SET_BY_THE_WRAPPER=1 "$@"; exit', "-", sys.executable], 1),
        ("torchrun", TORCHRUN, 2),
        ("mp.spawn", [sys.executable], 2),
        ("lightning", [sys.executable], 1),
        ("trainer", [sys.executable], 1),
        ("stream", ["warm"], 1),
    ],
)
def test_one_start_however_it_is_launched(kind, launcher, ranks, fix, evidence, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [*launcher, PROGRAMS / "launched.py", kind, evidence]
    paying = ["workers", "one_buffer"]
    done = fix("--epochs=1", "--writable", evidence, "--", *command, paying=paying, workers=2)
    assert done.code == 0, done.stdout
    assert len(lines(evidence / "starts")) == ranks
    assert set(planned(done)) == set(paying[kind == "stream" :])
    assert "in your own loop" in done.one("remedy")["message"].partition("batches")[0]


@pytest.mark.slow
def test_the_walk_through_ends_with_a_fixed_training(fix, tmp_path, monkeypatch):
    shutil.copytree(support.TESTS.parent / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    for command in walkthrough.commands():
        program, *words = command.split()
        if words[0] == "fix":  # the last --out counts
            done = fix("--epochs=1", *words[1:], paying=["workers", "uint8_images"], workers=2)
            assert done.code == 0 and "4.00x faster" in done.stdout
            continue
        python = [sys.executable] if program == "python" else [sys.executable, "-m", program]
        fewer = ["--count=256"] if "make_photos" in command else []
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
    done = fix("--epochs=1", "--", "warm", PROGRAMS / "troubled.py", pictures, paying=paying)
    tried = by_name(done)
    assert tried["uint8_images"]["sameness"] == "different"
    assert "it changes batch[1]" in tried["uint8_images"]["reason"]
    assert tried["jpeg_rows"]["reason"].startswith(("it failed", "it crashed"))
    assert "it hung" in tried["reduced_jpeg"]["reason"]
    assert done.code == 0 and not (done.out / plan.FILE).exists()
    assert "and kept none" in done.one("remedy")["message"]


@pytest.mark.slow
def test_workers_that_the_guards_drop_in_the_loop_are_only_advice(fix, pictures, monkeypatch):
    monkeypatch.setattr(trials, "FEWEST_BATCHES", 40)
    arguments = "--epochs=1", "--", "warm", PROGRAMS / "endings.py", "relabels"
    done = fix(*arguments, paying=["workers"], workers=1)
    assert "keeps changing dataset.labels" in by_name(done)["workers"]["risk"]
    assert "Other workers make it 2.0x faster" in done.one("remedy")["message"]
    assert "First rule out this risk" in unwrapped(done.stdout)
    assert not (done.out / plan.FILE).exists()


def ending(fix, case, *arguments, **timings):
    command = "--", "warm", PROGRAMS / "endings.py", case, *arguments
    return fix("--epochs=1", *command, paying=["one_buffer"], **timings)


@pytest.fixture
def at_once(monkeypatch):
    """Makes the script wait at its 40th step until it is no longer watched."""
    monkeypatch.setenv("WAITS_FOR_THE_SEARCH", "1")


@pytest.mark.exhaustive
def test_a_script_that_ends_is_started_again_and_the_search_goes_on(fix, at_once):
    done = ending(fix, "ends")
    assert planned(done) == ["one_buffer"] and done.one("remedy")["starts"] > 1
    assert "in your own loop" in done.one("remedy")["message"]
    assert [name for _, name, _, is_alone in done.blocks if is_alone] == [["one_buffer"]]


@pytest.mark.slow
@pytest.mark.table
@pytest.mark.parametrize("case", ["fails_later", "fails_at_once", "has_a_bad_sample"])
def test_a_script_that_fails_by_itself_gets_the_blame(case, fix, at_once):
    done = ending(fix, case)
    assert done.code == 1 and not (done.out / plan.FILE).exists()
    assert "fails without any fix" in unwrapped(done.stdout) and "its own fault" in done.stdout
    assert not any("fault" in (each["reason"] or "") for each in done.records("fix"))


@pytest.mark.slow
def test_a_fix_that_the_step_cannot_take_gets_the_blame(fix, at_once):
    done = ending(fix, "minds_the_fix")
    assert done.code == 0 and "the script failed with it" in by_name(done)["one_buffer"]["reason"]


@pytest.mark.exhaustive
def test_a_script_that_minds_a_long_epoch_gets_its_own(fix, at_once):
    done = ending(fix, "counts_its_batches")
    assert planned(done) == ["one_buffer"] and done.one("remedy")["starts"] == 2
    assert "in your own loop" in done.one("remedy")["message"]


@pytest.mark.table
@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["keeps_its_position", "needs_whole_batches", "gathers_statistics"]
)
def test_a_healthy_script_with_ways_of_its_own_is_fixed(case, fix):
    done = ending(fix, case)
    assert done.code == 0 and planned(done) == ["one_buffer"]
    assert plan.read(done.out)[0].name == "train_loader"
    assert done.one("remedy")["message"].startswith("Training is")


def test_with_a_step_time_the_scripts_step_never_runs(fix):
    command = "--", "warm", PROGRAMS / "endings.py", "fails_at_once"
    done = fix("--epochs=1", "--step-time=4ms", *command, paying=["one_buffer"])
    assert planned(done) == ["one_buffer"] and "pause of 4.00 ms" in done.one("remedy")["message"]
    assert min(done.one("steps")["steps_s"]) > 0.001


def stop_after_the_first_kept(monkeypatch, stop):
    note = search.LoaderSearch._note

    def note_and_stop(self, record):
        note(self, record)
        if record["kept"]:
            stop()

    monkeypatch.setattr(search.LoaderSearch, "_note", note_and_stop)


def test_ctrl_c_keeps_what_the_loop_has_shown(fix, pictures, monkeypatch):
    stop_after_the_first_kept(monkeypatch, interrupts._pending.set)
    script = "--epochs=1", "--", "warm", traps.__file__, "plain", pictures
    done = fix(*script, paying=["uint8_images", "jpeg_rows"])
    assert done.code == 130 and planned(done) == ["uint8_images"]
    assert not done.one("remedy")["confirmed"] and "about 2.0x faster" in unwrapped(done.stdout)


def test_the_budget_ends_the_search(fix, pictures, monkeypatch):
    stop_after_the_first_kept(monkeypatch, lambda: monkeypatch.setattr(Budget, "spent_s", 1e6))
    script = "--epochs=1", "--", "warm", traps.__file__, "plain", pictures
    done = fix(*script, paying=["uint8_images", "jpeg_rows"])
    assert done.code == 0 and planned(done) == ["uint8_images"]
    assert done.blocks[-1][1] in ([], ["uint8_images"]) and not done.records("proof")
    assert "Run it again with --budget 120m" in done.one("remedy")["message"]


def test_a_script_with_nothing_to_gain_is_only_watched(fix, pictures, monkeypatch):
    monkeypatch.setattr(fixing, "MARGIN", 1e9)
    done = fix("--", "warm", traps.__file__, "plain", pictures, paying=[])
    assert done.code == 0 and "Nothing to gain" in done.stdout and not done.blocks


@pytest.mark.slow
def test_a_refusal_names_the_transform_and_a_critical_finding_is_repeated(fix):
    done = fix(
        "--", "warm", PROGRAMS / "endings.py", "repeats_its_draws", paying=["workers"], workers=3
    )
    text = unwrapped(done.stdout)
    assert "Warning 2 workers draw the same random numbers from Tracking.generator" in text
    assert "Tracking.seen changes as samples are read" in by_name(done)["workers"]["risk"]
    assert "Keep that state in local variables" in text


@pytest.mark.exhaustive
def test_commands_can_be_pasted_after_a_run_folder_from_elsewhere(fix, tmp_path, monkeypatch):
    (project := tmp_path / "a project").mkdir()
    shutil.copy(PROGRAMS / "endings.py", project)
    watch = [sys.executable, "-m", "dlprof", "watch", "--out", tmp_path / "watched"]
    subprocess.run([*watch, "endings.py", "ends"], cwd=project, check=True, capture_output=True)
    monkeypatch.chdir(tmp_path)
    done = fix("--epochs=1", "--step-time=1ms", "watched", paying=["one_buffer"])
    dlprof = f'dlprof() {{ {shlex.quote(sys.executable)} -m dlprof "$@"; }}'
    pasted = ["bash", "-c", f"{dlprof}; {done.one('remedy')['next_steps']['Train with']}"]
    assert "ran with one_buffer" in subprocess.run(pasted, capture_output=True, text=True).stderr


@pytest.mark.exhaustive
def test_a_config_run_is_fixed_and_rerun_with_its_plan(fix, cli, tmp_path):
    first = cli(
        "loader.batch_size=2", "measure.epochs=1", "measure.max_batches=40", out=tmp_path / "a"
    )
    assert f"dlprof fix {first.out}" in first.stdout
    done = fix("--epochs=1", first.out, paying=["uint8_images"])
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
        (["apply", "missing.yaml", "support.py"], "missing.yaml cannot be read"),
        (["fixes=[uint8_image]"], "Did you mean uint8_images?"),
        (["fixes=[whole_batch]"], "a __getitem__ that only indexes arrays"),
    ],
)
def test_a_wrong_call_names_the_way_out(arguments, words, cli):
    done = cli(*arguments)
    assert done.code == 2 and words in unwrapped(done.stderr + done.stdout)


@pytest.mark.parametrize(
    ("arguments", "epochs"),
    [
        ("--epochs 12 --lr_drop_epochs 200 --warmup-epochs 50", ["12"]),
        ("--save_every_n_epochs 1", []),
        ("--num_train_epochs=3 trainer.max_epochs=4 +epochs=5", ["3", "4", "5"]),
    ],
)
def test_only_the_trainings_epochs_are_read_from_its_flags(arguments, epochs):
    assert verb.EPOCHS.findall(f"train.py {arguments}") == epochs


@pytest.mark.slow
def test_the_answer_in_json_leads_to_a_plan_that_found_no_room(fix, pictures, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(verb, "atomic_path", full)
    monkeypatch.setattr(tempfile, "tempdir", str(pictures.parent))
    script = "warm", traps.__file__, "plain", pictures
    done = fix("--json", "--epochs=1", "--", *script, paying=["uint8_images"])
    answer = json.loads(done.stdout)
    assert [each["name"] for each in answer["fixes"] if each["kept"]] == ["uint8_images"]
    rescued = Path(shlex.split(answer["next"])[2])
    assert rescued.parent != done.out and plan.read(rescued)[0].fixes[0].name == "uint8_images"


@pytest.mark.slow
def test_a_cache_is_reported_with_its_size_and_leaves_nothing_behind(fix, monkeypatch, tmp_path):
    monkeypatch.setenv("DLPROF_SAMPLE_CACHE", str(tmp_path / "cache"))
    done = fix("--", "warm", PROGRAMS / "costly.py", "--epochs=20", paying=["cache"], filling=1.25)
    cache, text = by_name(done)["cache"], unwrapped(done.stdout)
    assert planned(done) == ["cache"] and cache["sameness"] == "identical"
    assert cache["cache"]["epochs"] == 20 and cache["cache"]["size_bytes"] == 64 * 4096
    assert "1.86x faster (1.84 to 1.88) in your own loop, over 20 epochs" in text
    assert "0.80x as fast in the first epoch, and 2.0x in later ones" in text
    assert not (tmp_path / "cache").exists()


@pytest.mark.exhaustive
@pytest.mark.parametrize(("reach_s", "where"), [(0, "with a pause of"), (1e9, "in your own loop")])
def test_evaluation_is_fixed_even_if_training_is_fed(reach_s, where, fix, monkeypatch):
    monkeypatch.setattr(fixing, "MARGIN", 1e9)
    monkeypatch.setattr(fixing, "REACHING_S", reach_s or -1e9)
    evaluates = "--evaluate" if reach_s else "--build"
    done = fix("--", "warm", PROGRAMS / "costly.py", evaluates, paying=["cache"])
    assert [[fix.name for fix in e.fixes] for e in plan.read(done.out)] == [[], ["cache"]]
    remedy = done.one("remedy")
    assert "Nothing to gain in training" in remedy["message"] and remedy["starts"] == 1
    assert f"val_loader is 2.00x faster (1.98 to 2.02) {where}" in remedy["message"]


@pytest.mark.slow
def test_in_a_notebook(timed, pictures, unhooked, tmp_path):
    def contents(loader):
        torch.manual_seed(0)
        return [images for images, _ in loader]

    timed(["uint8_images"])
    loader = traps.loader_of("plain", pictures)
    expected, own = contents(loader), dict(vars(loader))
    fixes = dlprof.fix(loader, step_time=0.001, epochs=1)
    assert fixes.speedup == pytest.approx(2) and "send images as uint8" in repr(fixes)
    assert vars(loader) == own and not torch.multiprocessing.active_children()
    fixes.save(tmp_path / "saved.yaml")
    assert plan.read(tmp_path / "saved.yaml") == fixes.entries
    assert all(map(torch.equal, contents(dlprof.apply(loader, fixes)), expected))
    assert list(dlprof.fixes.notices.ledger.fixes["loader"]) == ["uint8_images"]


def test_in_a_notebook_no_fix_is_no_error(timed, unhooked):
    timed([])
    loader = DataLoader(range(64), 4)
    assert len(list(dlprof.apply(loader, dlprof.fix(loader, step_time=0.001)))) == 16
