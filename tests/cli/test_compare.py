import json
from pathlib import Path

import pytest

from dlprof.records.run import read_run
from dlprof.supervisor.provenance import add_code

from support import records, unwrapped, write_records


@pytest.fixture
def made(stored, tmp_path):
    """A real run, with one repeat for each of the given rates."""

    def make(name, *rates, swept=None, status="ok", **environment):
        header, *body, summary = records(stored / "schema1/run")
        header |= {"swept": swept or {}, "environment": header["environment"] | environment}
        header["config"]["seed"] = len(rates)
        repeats = [
            record | {"trial": trial, "repeat": trial} | rated(rate)
            for trial, rate in enumerate(rates)
            for record in body
            if record["kind"] in ("trial", "loader", "result", "stage")
        ]
        return str(write_records(tmp_path / name, [header, *repeats, summary | {"status": status}]))

    return make


def rated(rate):
    return {"samples_per_s": rate, "samples_per_s_ci95": [rate * 0.995, rate * 1.005]}


def figures(done):
    return {each["name"]: each for each in json.loads(done.stdout)["pairs"][0]["figures"]}


@pytest.mark.parametrize(
    ("after", "verdict"),
    [
        ((120, 121, 119), "faster"),
        ((90, 91, 89), "slower"),
        ((101, 99, 102), "within noise"),
        ((70, 90, 110), "within noise"),
    ],
)
def test_the_verdict_weighs_the_ratio_against_the_repeats(after, verdict, made, cli):
    found = figures(cli("compare", made("a", 100, 101, 99), made("b", *after), "--json"))
    rate = found["throughput"]
    assert (rate["verdict"], rate["ratio"]) == (verdict, pytest.approx(sum(after) / 300, rel=0.02))
    assert rate["ratio_ci95"][0] < rate["ratio"] < rate["ratio_ci95"][1]
    assert {"first batch", "peak memory", "stage decode"} < set(found)


@pytest.mark.parametrize(
    ("after", "status", "code"),
    [
        ((90, 91, 89), "ok", 1),
        ((96, 97, 96), "ok", 0),
        ((60, 90, 120), "ok", 0),
        ((100,), "hung", 1),
    ],
)
def test_ci_fails_only_past_the_limit_and_the_noise(after, status, code, made, cli):
    a, b = made("a", 100, 101, 99), made("b", *after, status=status)
    assert cli("compare", a, b, "--fail-if-slower", "5%").code == code


def test_it_says_what_differs_and_that_repeats_are_missing(made, cli):
    done = cli("compare", made("a", 100), made("b", 200, 200, host="a|<b>"))
    for expected in (
        "B is 2.0x faster than A.",
        "seed: 1 → 2",
        "host → a|<b>",
        "measure.repeats=3",
    ):
        assert expected in unwrapped(done.stdout)
    markdown = cli("compare", str(done.out.parent / "a"), str(done.out.parent / "b"), "--markdown")
    assert "| samples/s | 100 | 200 | 2.00 |" in markdown.stdout
    assert "a&#124;&#60;b&#62;" in markdown.stdout


def test_sweeps_are_matched_by_their_values_not_their_order(made, cli, tmp_path):
    for name, workers, rate in [("a/0", 1, 100), ("a/1", 2, 200), ("b/0", 2, 200), ("b/1", 4, 50)]:
        made(name, rate, swept={"loader.num_workers": workers})
    compared = json.loads(cli("compare", f"{tmp_path}/a", f"{tmp_path}/b", "--json").stdout)
    (pair,) = compared["pairs"]
    assert (pair["swept"], pair["figures"][0]["ratio"]) == ({"loader.num_workers": 2}, 1)
    assert [each["side"] for each in compared["unmatched"]] == ["a", "b"]


def test_sweeps_with_nothing_in_common_are_refused(made, cli, tmp_path):
    for name in ("a/0", "a/1", "b/0", "b/1"):
        made(name, 100, swept={"seed": name})
    done = cli("compare", f"{tmp_path}/a", f"{tmp_path}/b")
    assert (done.code, "same swept values" in done.stderr) == (2, True)


def test_a_stage_that_only_waited_for_a_core_is_not_called_slower(stored, cli, tmp_path):
    crowded = records(stored / "schema1/run")
    for record in crowded:
        if record["kind"] == "effort":
            record["queued_share"] = 0.4
        if record["kind"] == "stage" and record["name"] == "CenterCrop":
            record["mean_s"], record["share"] = 5 * record["mean_s"], 5 * record["share"]
    after = write_records(tmp_path / "b", crowded)
    stage = figures(cli("compare", str(stored / "schema1/run"), str(after), "--json"))[
        "stage CenterCrop"
    ]
    assert (stage["ratio"], stage["verdict"]) == (pytest.approx(5), "within noise")


def test_an_unfinished_side_is_said_to_be(stored, cli):
    done = cli("compare", str(stored / "schema1/killed"), str(stored / "schema1/run"))
    assert "A was killed, or is still going" in unwrapped(done.stdout)


def test_a_wide_interval_is_not_passed_off_as_no_change(made, cli):
    a, b = made("a", 100, 101, 99), made("b", 78, 85, 104)
    done = cli("compare", a, b, "--fail-if-slower", "5%")
    assert (done.code, "neither shown nor ruled out" in done.stderr) == (0, True)
    assert "These runs cannot tell" in done.stdout and "dlprof prove" in done.stdout
    assert figures(cli("compare", a, b, "--json"))["throughput"]["undecided"]


@pytest.mark.parametrize(("busy_cores", "verdict"), [(1.0, "within noise"), (0.1, "slower")])
def test_repeats_cannot_rule_out_that_the_cores_slowed(busy_cores, verdict, made, cli, tmp_path):
    for name, rate in (("a", 100), ("b", 93)):
        kept = read_run(Path(made(name, rate, rate, rate))).records
        busy = [r | {"busy_cores": busy_cores} if r["kind"] == "result" else r for r in kept]
        write_records(tmp_path / name, busy)
    done = cli("compare", f"{tmp_path}/a", f"{tmp_path}/b", "--json")
    assert figures(done)["throughput"]["verdict"] == verdict


def test_changed_code_is_named_by_its_files(made, cli, tmp_path):
    files = {"train.py": "from data import sets", "data/sets.py": "from . import io", "old.py": ""}
    (tmp_path / "data").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    sides = []
    for side in "ab":
        for name in ("data/io.py", "old.py"):
            (tmp_path / name).write_text(f"# {side}")
        add_code(machine := {}, {"dataset": {"path": "train.py"}}, tmp_path)
        sides.append(made(side, 100, git={"commit": "1", "edits": side}, **machine))
    lines = cli("compare", *sides).stdout.splitlines()
    assert [line.split(None, 1)[1] for line in lines if line.startswith("Code")] == [
        "data/io.py differs"
    ]


@pytest.mark.parametrize(("others", "verdict"), [(0.0, "faster"), (0.8, "within noise")])
def test_what_other_programs_took_of_the_cores_is_no_gain(others, verdict, made, cli):
    before, after = made("a", 100), made("b", 140)
    load = {"other_busy_cores": others, "busy_cores": 1.2}
    busy = [
        e | load if e["kind"] in ("result", "summary") else e
        for e in read_run(Path(before)).records
    ]
    write_records(Path(before), busy)
    assert figures(cli("compare", "--json", before, after))["throughput"]["verdict"] == verdict
