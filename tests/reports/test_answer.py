"""`--json`: the answer that programs read."""

import json
import shutil

import pytest

from dlprof.reports.answer import MOST_BYTES

from support import STORED, records, write_records

KINDS = sorted({each.name.partition(".")[0] for each in (STORED / "schema1").iterdir()})


@pytest.fixture
def answer(cli, stored, tmp_path):
    def report(name):
        done = cli("report", "--json", str(shutil.copytree(stored / name, tmp_path / "run")))
        assert done.code == 0 and len(done.stdout.encode()) <= MOST_BYTES
        return json.loads(done.stdout)

    return report


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_run_has_an_answer(name, answer):
    assert {"verdict", "findings", "hot_lines", "next"} <= answer(f"schema1/{name}").keys()


def test_it_has_the_line_to_change_and_the_next_command(answer):
    found = answer("faulty/repeated_work")
    first, hottest = found["findings"][0], found["hot_lines"][0]
    assert (first["code"], first["file"]) == ("repeated_work", "/data/faulty.py") and first["line"]
    assert hottest["file"] == first["file"] and hottest["share"] > 0.5
    assert found["verdict"]["headroom"] >= first["speedup"] > 1.15
    assert found["next"].startswith("dlprof fix ")


def test_a_long_answer_is_cut_and_says_so(cli, stored, tmp_path):
    *body, summary = records(stored / "faulty/hot_spot")
    notes = [{"kind": "note", "code": "dataset", "message": f"{n} {'é' * 900}"} for n in range(40)]
    done = cli("report", "--json", str(write_records(tmp_path, [*body, *notes, summary])))
    found = json.loads(done.stdout)
    assert len(done.stdout.encode()) <= MOST_BYTES and found["left_out"] and found["findings"]
