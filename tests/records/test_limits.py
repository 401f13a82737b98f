"""Files that are too large or too tangled are refused, under a cap on memory and on CPU time."""

import os
import resource
import subprocess
import sys

import pytest

from dlprof.errors import ConfigError, DataError
from dlprof.fixes import plan
from dlprof.system import text

from support import STORED, unwrapped

ALIASES = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)


def capped(*arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    variables = os.environ | {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap, env=variables)
    return done.returncode, unwrapped(done.stderr)


def sparse(file, size):
    with file.open("wb") as opened:
        opened.truncate(size)
    return file


@pytest.mark.parametrize(
    ("write", "said"),
    [
        (lambda file: file.write_text(ALIASES), "with its aliases"),
        (lambda file: file.write_text("a: &a [*a]"), "with its aliases"),
        (lambda file: file.write_text("[" * 100_000), "nested over"),
        (lambda file: sparse(file, 54 << 20), "may have 256 KiB"),
        (lambda file: file.write_text("version: 1\nversion: 1"), "key version twice"),
    ],
    ids=["aliases", "a cycle", "nesting", "size", "a repeated key"],
)
@pytest.mark.parametrize("kind", ["plan", pytest.param("config", marks=pytest.mark.slow)])
def test_yaml(write, said, kind, tmp_path):
    (tmp_path / "experiment").mkdir()
    write(file := tmp_path / "experiment" / "mine.yaml")
    as_config = ["--config-dir", tmp_path, "experiment=mine", f"hydra.run.dir={tmp_path}/out"]
    code, error = capped("-m", "dlprof", *(as_config, ["apply", file, __file__])[kind == "plan"])
    assert code == 2 and said in error and "mine.yaml" in error


def test_records_that_do_not_fit_in_memory(tmp_path):
    sparse(tmp_path / "stats.jsonl", 1 << 30)
    code, error = capped("-m", "dlprof", "report", tmp_path)
    assert code == 2 and "has 1.00 GiB" in error and "Read it where there is more" in error


@pytest.mark.parametrize("reader", ["read_json(file)", "read_table(file, ())"])
def test_annotations_that_do_not_fit_in_memory(reader, tmp_path):
    program = "import sys; from dlprof.system.text import *; file = Path(sys.argv[1]); " + reader
    _, error = capped("-c", program, sparse(tmp_path / "large", 1 << 30))
    assert "DataError" in error and "of memory to read" in error


def test_a_file_without_an_end_or_a_bottom(tmp_path):
    (tmp_path / "zeros").symlink_to("/dev/zero")
    (tmp_path / "deep").write_text("[" * 1_000_000)
    for name, said in (("zeros", "a device or a pipe"), ("deep", "too deeply|not valid JSON")):
        with pytest.raises(DataError, match=said):
            text.read_json(tmp_path / name)


def test_a_plan_with_a_slip_in_its_workers(tmp_path):
    stored = next(e for e in sorted(STORED.rglob("*.yaml")) if "num_workers: " in e.read_text())
    slipped = stored.read_text().replace("num_workers: ", "num_workers: 20000")
    (tmp_path / plan.FILE).write_text(slipped)
    with pytest.raises(ConfigError, match="expected a whole number from 0 to 1024"):
        plan.read(tmp_path)
