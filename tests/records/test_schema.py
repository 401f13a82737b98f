"""Every run that any test reads is also held to the declared types: see `support.records`."""

import json
import subprocess
import sys
from typing import get_type_hints

import pytest
from pydantic import ValidationError

import dlprof
from dlprof.analysis.derived import rederive
from dlprof.records import KIND_NAMES, schema
from dlprof.records.run import read_run

import records_table
from support import TESTS, check_types, records, unwrapped, write_records


def test_every_stored_run_has_the_declared_types(stored):
    found = [each for file in stored.rglob("stats.jsonl") for each in records(file.parent)]
    assert len({each["kind"] for each in found}) > 30


@pytest.mark.parametrize("change", [{"share": "most"}, {"shaer": 0.5}, {"mean_s": None}])
def test_the_check_of_types_can_fail(change, stored):
    with pytest.raises(ValidationError):
        check_types(records(stored / "schema1/run", "stage")[0] | change)


def test_no_declared_kind_is_missing_from_the_registry():
    kinds = [
        each for each in vars(schema).values() if "kind" in getattr(each, "__annotations__", ())
    ]
    assert set(kinds) == set(KIND_NAMES)


def test_the_manual_has_the_declared_kinds_and_keys():
    assert records_table.page() == records_table.PAGE.read_text(), "run scripts/records_table.py"


@pytest.mark.parametrize("name", ["faulty", "repaired", "innocent"])
def test_a_stored_run_keeps_its_findings(name, stored):
    expected = json.loads((TESTS / "stored/findings.json").read_text())
    for folder in (stored / name).iterdir():
        found = rederive(read_run(folder), predicts=False).select("finding")
        assert [f"{f['code']} {f['severity']}" for f in found] == expected[f"{name}/{folder.name}"]


def without(stored, name, kind, key, folder):
    edited = [
        {k: v for k, v in each.items() if (each["kind"], k) != (kind, key)}
        for each in records(stored / name)
    ]
    return write_records(folder, edited)


def test_a_rule_abstains_without_its_figure_and_no_other_takes_its_place(stored, tmp_path):
    run = rederive(read_run(without(stored, "faulty/gc_pauses", "effort", "gc_share", tmp_path)))
    assert not {"gc_pauses", "hot_spot"} & {each["code"] for each in run.select("finding")}
    assert ["gc_pauses", "hot_spot"] in [gap["codes"] for gap in run.select("unchecked")]


@pytest.mark.parametrize("kind", [schema.Effort, schema.Handover])
def test_any_figure_of_the_probes_may_be_missing(kind, stored, cli, tmp_path):
    for key in get_type_hints(kind).keys() - {"kind", "trial", "loader"}:
        folder = without(stored, "faulty/many_tensors", KIND_NAMES[kind], key, tmp_path)
        assert cli("report", str(folder)).code == 0, key


def test_a_record_without_a_key_that_it_must_have_is_named(stored, cli, tmp_path):
    done = cli("report", str(without(stored, "schema1/run", "stage", "share", tmp_path)))
    assert done.code == 2
    assert "this stage record lacks share" in unwrapped(done.stderr)
    assert len(dlprof.load(tmp_path).stage)


MISSPELT = """
from dlprof.records import schema
from dlprof.wire.journal import Journal

def read(effort: schema.Effort) -> object:
    return effort["gc_shaer"]

def get(effort: schema.Effort) -> object:
    return effort.get("gc_shaer")

def write() -> schema.Worker:
    return {"kind": "worker", "worker": 0, "busy_share": 1.0, "busy_shaer": 1.0}

def send(journal: Journal) -> None:
    journal.send({"event": "phase", "phaes": "importing"})

def sound(effort: schema.Effort) -> float | None:
    return effort.get("gc_share")
"""


@pytest.mark.exhaustive
def test_mypy_refuses_a_misspelt_key_at_either_end(tmp_path):
    (tmp_path / "misspelt.py").write_text(MISSPELT)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "misspelt.py"]
    command += ["--cache-dir", tmp_path / "cache", "--no-warn-unused-configs"]
    said = subprocess.run(command, cwd=TESTS.parent, capture_output=True, text=True).stdout
    lines = {int(line.split(":")[1]) for line in said.splitlines() if ": error:" in line}
    assert lines == {6, 9, 12, 15}, said
