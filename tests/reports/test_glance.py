"""The one screen that a run prints by default."""

import shutil

import pytest
from rich.console import Console

from dlprof.analysis.derived import rederive
from dlprof.config.sections import WhatIf
from dlprof.records.run import read_run
from dlprof.reports import console, glance

from support import STORED, records, unwrapped, write_records

FAULTS = sorted(path.name.partition(".")[0] for path in (STORED / "faulty").iterdir())


@pytest.mark.parametrize("name", ["watch", "watch_gpu", "long_job", "run", "ranks"])
def test_the_report_is_one_screen_and_names_the_rest(name, stored, cli, tmp_path, monkeypatch):
    shutil.copytree(stored / "schema1" / name, tmp_path / "copy")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(console, "PIPED_WIDTH", 80)
    text = cli("report", "copy", is_full=False).stdout
    assert len(text.splitlines()) <= 40 and max(map(len, text.splitlines())) <= 80
    (verdict,) = rederive(read_run(tmp_path / "copy")).select("verdict")
    assert unwrapped(text).startswith(verdict["message"])
    assert "dlprof report --full copy" in text and "Per batch" not in text


@pytest.mark.parametrize("fault", FAULTS)
def test_every_finding_is_at_least_named_however_little_room_there_is(fault, stored):
    run, screen = rederive(read_run(stored / "faulty" / fault), predicts=False), Console(width=80)
    with screen.capture() as capture:
        screen.print(glance.screen(run, screen, room=0))
    found, text = run.select("finding"), "".join(capture.get().split())
    assert "".join(found[0]["message"].split()) in text
    assert all(each["code"] in text for each in found)


def test_notes_name_their_loaders_and_appear_once(stored, cli, tmp_path):
    *body, summary = records(stored / "schema1/watch")
    said = [
        ("train_loader", "busy_machine", "Other programs took 1 core."),
        ("val_loader", "busy_machine", "Other programs took 1.1 cores."),
        ("train_loader", "dataset", "Of both."),
        ("val_loader", "dataset", "Of both."),
        ("val_loader", "not_steady", "Of one."),
    ]
    notes = [
        {"kind": "note", "trial": 0, "loader": loader, "code": code, "message": message}
        for loader, code, message in said
    ]
    text = cli("report", str(write_records(tmp_path, [*body, *notes, summary]))).stdout
    assert text.count("Other programs") == text.count("Of both") == 1
    assert "train_loader and val_loader: Of both." in text and "  val_loader: Of one." in text


def test_what_if_names_cores_that_the_model_itself_finds_enough(stored):
    def what_if(**keys):
        run = rederive(read_run(stored / "faulty/cpu_saturated"), WhatIf(**keys))
        return run.select("what_if")[0]["message"]

    cores = int(what_if().split()[1])
    assert f"About {cores} cores" in what_if(cores=2) and cores > 2
    assert "still waits" not in what_if(cores=2 * cores)


def test_an_answer_that_was_asked_for_is_shown_however_little_room_there_is(stored):
    run, screen = rederive(read_run(stored / "schema1/long_job"), WhatIf(cores=64)), Console()
    with screen.capture() as capture:
        screen.print(glance.screen(run, screen, room=0))
    for words in ("64 cores", "This is an extrapolation", "could not be made"):
        assert words in unwrapped(capture.get())


def test_a_run_of_whole_epochs_gets_the_full_report(stored):
    run = rederive(read_run(stored / "schema1/run"))
    assert glance.fits_one_screen(run)
    run.header["config"]["measure"]["epochs"] = 10
    assert not glance.fits_one_screen(run)


def test_a_folder_of_runs_may_hold_one_without_a_timeline(stored, cli, tmp_path):
    for nth, name in enumerate(["proof", "run"]):
        shutil.copytree(stored / "schema1" / name, tmp_path / "runs" / str(nth))
    done = cli("report", str(tmp_path / "runs"))
    assert done.code == 0 and "not written" not in done.stderr
