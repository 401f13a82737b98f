"""A script gives the same output, files and exit status whether it is watched or not."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from dlprof.system.code_owners import SITE

from support import records

PROGRAMS = Path(__file__).with_name("programs")
WATCH = [sys.executable, "-m", "dlprof", "watch"]


def run(folder, *command, **options):
    folder.mkdir(exist_ok=True)
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, **options)


def saved(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.pt")}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("fork", marks=pytest.mark.slow),
        pytest.param("spawn", marks=pytest.mark.exhaustive),
    ],
)
def pair(request, tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("corpus"), [PROGRAMS / "corpus.py", request.param]
    plain = run(folder / "plain", sys.executable, *script)
    watched = run(folder / "watched", *WATCH, *script)
    (results,) = folder.glob("watched/outputs/*/*/report.html")
    return folder, plain, watched, results.parent


def test_output_files_and_exit_status_are_the_same(pair):
    folder, plain, watched, _ = pair
    assert plain.stderr.endswith("KeyError: 'no such label'\n"), plain.stderr
    assert watched.stdout == plain.stdout, watched.stderr
    assert watched.returncode == plain.returncode == 1
    assert saved(folder / "watched") == saved(folder / "plain") != {}
    assert "probe failed" not in watched.stderr
    if sys.version_info >= (3, 11):  # before that, a frame that re-raises shows itself
        assert plain.stderr[plain.stderr.rindex("Traceback") :] in watched.stderr


def test_it_was_all_measured_meanwhile(pair):
    results = pair[-1]
    stages = {stage["name"] for stage in records(results, "stage")}
    assert {"Flip", "shift", "sin", "Compose", "abs"} <= stages
    assert records(results)[-1]["kind"] == "summary"


@pytest.mark.parametrize("pair", ["fork"], indirect=True)
@pytest.mark.slow
def test_threads_are_counted_and_what_was_not_understood_is_said(pair):
    lengths = {each["loader"]: each["dataset_length"] for each in records(pair[-1], "loader")}
    samples = {each["loader"]: each["samples"] for each in records(pair[-1], "result")}
    assert sum(samples[name] for name in samples if lengths[name] == 656) == 4 * 10 * 656
    assert (samples["one_iterator"], samples["threaded"]) == (400, 320)
    notes = {(note.get("loader"), note["message"]) for note in records(pair[-1], "note")}
    assert any(name == "doubling" and "__iter__ of its own" in text for name, text in notes)


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)  # it trains several hundred times
def test_no_fault_in_any_probe_reaches_the_script(tmp_path):
    variables = {
        "PYTHONPATH": str(SITE),
        "DLPROF_WATCH": str(tmp_path),
        "DLPROF_FETCH": "get_batch",
    }
    done = run(tmp_path, sys.executable, PROGRAMS / "sabotage.py", env=os.environ | variables)
    assert done.returncode == 0, done.stderr[-3000:]
    verdict = json.loads(done.stdout)
    assert verdict["harmful"] == []
    assert {"Observer.asking", "Meter.write", "Journal.send", "Stopwatch.enter"} < {
        *verdict["struck"]
    }
    assert len(verdict["struck"]) > 100


CLEARS = "import shutil, sys; shutil.rmtree(sys.argv[1], ignore_errors=True)"
MAKES = "import os, sys; os.makedirs(sys.argv[1])"


@pytest.mark.parametrize(
    ("out", "program", "argument"),
    [("outputs/a", MAKES, "outputs"), ("run", MAKES, "run"), ("kept/a", CLEARS, "kept")],
)
def test_a_chosen_folder_may_be_made_or_cleared_by_the_script(tmp_path, out, program, argument):
    (tmp_path / "kept").mkdir()
    done = run(tmp_path, *WATCH, "--out", out, "--", sys.executable, "-c", program, argument)
    assert done.returncode == 0, done.stderr
    kinds = [record["kind"] for record in records(tmp_path / out)]
    assert (kinds[0], kinds[-1]) == ("run", "summary")
    assert (tmp_path / out / "report.html").exists()


def test_results_go_elsewhere_if_the_script_has_taken_their_place(tmp_path):
    done = run(tmp_path, *WATCH, "--", "sh", "-c", "echo mine > outputs")
    assert (done.returncode, (tmp_path / "outputs").read_text()) == (0, "mine\n")
    folder = done.stderr.partition("They are in ")[2].partition(" instead")[0]
    assert records(folder)[-1]["kind"] == "summary"


def test_secrets_of_a_command_reach_neither_the_records_nor_the_page(tmp_path):
    inner = f"{sys.executable} -c pass --token hunter22 -password=a,hunter33 -u bob:hunter44"
    run(
        tmp_path, *WATCH, "--out", "out", "--", "bash", "-c", inner, "t.py", "--db-pass", "hunter55"
    )
    texts = [(tmp_path / "out" / name).read_text() for name in ("stats.jsonl", "report.html")]
    assert not any("hunter" in text for text in texts)


@pytest.mark.slow
def test_no_module_of_the_project_is_run_by_its_name(tmp_path):
    for name in ("statistics", "secrets", "decimal", "fractions"):
        (tmp_path / f"{name}.py").write_text("print(__name__, 'ran')")
    (tmp_path / "t.py").write_text("import torch\nprint(*torch.utils.data.DataLoader(range(1)))")
    assert run(tmp_path, *WATCH, "t.py").stdout == run(tmp_path, sys.executable, "t.py").stdout
