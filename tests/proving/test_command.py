"""`dlprof prove` as users call it. A budget of one second is one pair, whatever the machine."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from dlprof.cli.prove import _exit_status
from dlprof.wire.recordings import Plan
from dlprof.workloads.prove import commands

import changed
import support
from support import unwrapped

BRIEF = ("--budget", "1s", "--stop-after", "0.3s", "--samples", "60")


@pytest.fixture
def prove(cli, tmp_path, photos, monkeypatch):
    for name in ("SECOND_EPOCH_S", "SECOND_EPOCH_SHARE"):  # or a quick machine would reach one
        monkeypatch.setattr(f"dlprof.workloads.prove.{name}", 0)

    def call(both, only_b, *options, python="warm"):
        a = f"{python} {changed.__file__} {photos} {both}"
        return cli("prove", "--out", str(tmp_path / "out"), *BRIEF, *options, a, f"{a} {only_b}")

    return call


@pytest.mark.slow
def test_other_data_fails_and_is_shown(prove, cli):
    done = prove("", "bgr")
    proof, text = done.one("proof"), unwrapped(done.stdout)
    assert (done.code, proof["sameness"], proof["outcome"]) == (1, "different", "undecided")
    assert "goes to a private copy" in done.stderr
    assert {"field": "batch['image']", "shape_a": [3, 64, 64], "sample": 0}.items() <= proof[
        "difference"
    ].items()
    for words in ("(60 samples compared)", "grey levels", "--no-samples", "would probably settle"):
        assert words in text
    assert [turn["side"] for turn in done.records("turn")] == ["A", "B"]
    page = done.out / "report.html"
    assert page.read_text().count("<img") == 3
    (done.out / "sample_a.png").unlink()
    assert "swapped channels" in cli("report", str(done.out)).stdout
    assert page.read_text().count("<img") == 2
    assert "came from dlprof prove" in cli("rerun", str(done.out)).stderr


@pytest.mark.table
@pytest.mark.slow
@pytest.mark.parametrize("is_shown", [True, False])
def test_the_users_text_stays_text_or_stays_out(is_shown, prove):
    done = prove("", "caption", "--markdown", *([] if is_shown else ["--no-samples"]))
    page = (done.out / "report.html").read_text()
    assert "photo of" not in done.stdout
    assert "different" in done.stdout.splitlines()[0]
    assert ("photo of &lt;b&gt;" in page) == is_shown
    assert ("photo of" in (done.out / "stats.jsonl").read_text()) == is_shown


@pytest.mark.exhaustive
def test_two_ranks_under_torchrun(prove, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = f"{Path(sys.executable).with_name('torchrun')} --nproc-per-node=2"
    loopback = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    done = prove("", "workers", "--json", python=f"{torchrun} {loopback}")
    proof = json.loads(done.stdout)
    assert (done.code, proof["sameness"], proof["samples_compared"]) == (0, "equivalent", 120)
    assert {result["ranks"] for result in done.records("result")} == {2}


@pytest.mark.exhaustive
def test_spawned_workers_are_aligned_too(prove):
    done = prove("", "spawn workers", python=sys.executable)
    assert (done.code, done.one("proof")["sameness"]) == (0, "equivalent")


@pytest.mark.slow
def test_short_epochs_count_with_their_restarts(prove):
    done = prove("small plain", "persistent")
    assert all(turn["epoch_samples_per_s"] for turn in done.records("turn"))
    assert "epoch restart" in done.stdout


def test_a_command_that_fails_is_named_with_its_last_words(cli, tmp_path):
    failing = "echo $WANDB_MODE, password=hunter22; exit 3"
    done = cli("prove", "--json", "--out", str(tmp_path / "out"), failing, "true")
    assert (done.code, json.loads(done.stdout)["status"]) == (1, "failed")
    assert "A (echo" in done.stderr and "status 3" in done.stderr and "disabled," in done.stderr
    assert "hunter22" not in (done.out / "stats.jsonl").read_text()


def test_a_command_that_hangs_is_ended(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "PATIENCE_S", 0.1)
    monkeypatch.setenv("DLPROF_TEST_MARK", out := str(tmp_path / "out"))
    done = cli("prove", "--out", out, "--budget", "0.1s", "sleep 1000 & sleep 1000", "true")
    assert (done.code, "gave no batch" in done.stdout) == (1, True)
    assert [each for each in support.strays(out) if each.name() == "sleep"] == []


@pytest.mark.parametrize(
    ("command", "words"),
    [("true", "no loader seen"), ("python 'train.py", "not a shell command"), (" ", "empty")],
)
def test_a_wrong_call(command, words, cli, tmp_path):
    done = cli("prove", "--out", str(tmp_path / "out"), command, "true")
    assert (done.code, words in unwrapped(done.stdout + done.stderr)) == (2, True)


@pytest.mark.parametrize(
    ("sameness", "outcome", "interval", "tolerance", "code"),
    [
        ("identical", "slower", (0.8, 0.9), 0.05, 1),
        ("identical", "slower", (0.8, 0.9), None, 0),
        ("identical", "slower", (0.8, 0.9), 0.25, 0),
        ("unknown", "undecided", (0.6, 1.1), 0.05, 0),
        ("close", "faster", (2.0, 2.2), 0.05, 0),
        ("different", "faster", (2.0, 2.2), None, 1),
    ],
)
def test_the_gate(sameness, outcome, interval, tolerance, code):
    proof = {"sameness": sameness, "outcome": outcome, "speedup_ci95": interval}
    assert _exit_status(proof | {"speedup": sum(interval) / 2}, tolerance) == code


@pytest.mark.slow
def test_a_loader_that_never_comes_does_not_start_a_whole_training(prove, monkeypatch):
    write = Plan.write
    monkeypatch.setattr(Plan, "write", lambda plan, to: write(replace(plan, patience_s=1), to))
    done = prove("", "", "--loader", "trian")
    assert done.code == 2
    assert done.records("trial") and all(epoch["epoch"] == 0 for epoch in done.records("epoch"))
    assert "iterated no trian" in unwrapped(done.stdout)
