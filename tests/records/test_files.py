import ast
import csv
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest

from dlprof import units
from dlprof.errors import ConfigError
from dlprof.records.run import Run, read_runs, summary_of
from dlprof.records.writer import Writer, require_free
from dlprof.reports.console import text
from dlprof.reports.sweep import best, write_csv
from dlprof.storage import folders
from dlprof.wire import journal

HEADER = '{"kind": "run", "schema": 1}\n'


def test_what_is_not_a_number_is_written_as_null(tmp_path):
    Writer(tmp_path).write({"kind": "x", "values": [math.nan, {"deep": math.inf}]})
    assert json.loads((tmp_path / "stats.jsonl").read_text())["values"] == [None, {"deep": None}]
    with pytest.raises(ConfigError, match="never overwrites"):
        Writer(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_readers_pass_over_a_torn_line_and_keep_unknown_kinds(tmp_path, encoding):
    lines = HEADER + '{"kind": "future"}\r\n\n{"kind": "summ'
    (tmp_path / "stats.jsonl").write_text(lines, encoding)
    (run,) = read_runs(tmp_path)
    assert [record["kind"] for record in run.records] == ["run", "future"]
    assert run.summary["status"] == "unfinished"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No stats.jsonl"),
        ('{"kind": "run", "schema": 2}\n', "Upgrade dlprof"),
        (HEADER + "garbage\n{}\n", "line 2"),
        ('{"loss": 1}\n', "not dlprof's"),
    ],
)
def test_an_unusable_file_is_refused_with_the_reason(tmp_path, content, message):
    if content:
        (tmp_path / "stats.jsonl").write_text(content)
    with pytest.raises(ConfigError, match=message):
        read_runs(tmp_path)


def test_a_journal_is_read_in_order_and_its_full_parts_are_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "PART_BYTES", 50)
    writer, reader, seen = journal.Journal(tmp_path), journal.JournalReader(tmp_path), []
    for number in range(300):
        writer.write(b"%d\n" % number)
        if number % 130 == 0 or number == 299:
            seen += [int(n) for _, (rows,) in reader.read() for n in rows.split()]
    assert seen == list(range(300))
    assert len(list(tmp_path.iterdir())) <= 1


def job(folder, swept, rate, steady=True):
    summary = summary_of(None, "ok") | {"samples_per_s": rate, "steady": steady}
    return Run(folder, [{"kind": "run", "swept": {"key": swept}}, summary])


def test_a_cell_never_becomes_a_formula(tmp_path):
    write_csv(tmp_path, [job(tmp_path, "=1+1", 5), job(tmp_path, -3, 6)])
    with (tmp_path / "results.csv").open() as file:
        assert [row["key"] for row in csv.DictReader(file)] == ["'=1+1", "-3"]


def test_a_cell_has_no_control_characters(tmp_path):
    write_csv(tmp_path, [job(tmp_path, "a\x1b[2J\x00", 5)])
    assert "a\\x1b[2J\\x00" in (tmp_path / "results.csv").read_text()


@pytest.mark.parametrize("name", ["fixes.yaml", "tuned.yaml", "sample_a.png"])
def test_a_folder_with_a_kept_plan_or_picture_is_not_free(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ConfigError, match="already holds results"):
        require_free(tmp_path)


def test_a_temporary_cache_that_is_a_link_is_refused(tmp_path, monkeypatch):
    monkeypatch.delenv("DLPROF_CACHE", raising=False)
    monkeypatch.setattr(folders.os, "access", lambda *_: False)
    monkeypatch.setattr(folders.tempfile, "tempdir", str(tmp_path))
    own = folders.cache_folder()
    assert not own.stat().st_mode & 0o077
    own.rmdir()
    own.symlink_to(tmp_path)
    with pytest.raises(ConfigError, match="DLPROF_CACHE"):
        folders.cache_folder()


def test_an_unsteady_rate_does_not_win(tmp_path):
    assert best([job(tmp_path, "a", 900, steady=False), job(tmp_path, "b", 5)]).swept["key"] == "b"


def test_users_text_cannot_steer_the_terminal():
    assert text("\x1b[2J[red]x").plain == "\\x1b[2J[red]x"


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (units.number(12345.6), "12,346"),
        (units.number(9.996), "10.0"),
        (units.seconds(0.99996), "1.00 s"),
        (units.seconds(0.0000421), "42.1 µs"),
        (units.size(1536), "1.50 KiB"),
        (units.percent(0.0234), "2.3%"),
        (units.seconds(None), "-"),
    ],
)
def test_numbers_have_three_digits(written, expected):
    assert written == expected


def test_probes_that_outlive_their_modules_end_quietly(tmp_path):
    program = (
        "import os, pathlib; from dlprof.system import procfs;"
        "from dlprof.wire import journal;"
        "os.kept = [journal.Journal(pathlib.Path()), procfs.ThreadCounter('io'), journal, procfs];"
        "os.kept[0].send({}); os.kept[1].read()"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_only_units_formats_a_fraction():
    package = Path(units.__file__).parent
    formats = (
        f"{file.name}:{node.lineno}"
        for file in package.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.FormattedValue) and node.format_spec and file.name != "units.py"
        if re.search(r"[efg%]'$", ast.unparse(node.format_spec))
    )
    assert not list(formats)
