import gzip
import json
import shutil

import pytest

import support
from support import custom, records, unwrapped

URL = "https://ann:hunter22@host/data"


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """Its settings come from a user's own experiment, which is then deleted."""
    folder = tmp_path_factory.mktemp("first")
    (folder / "conf/experiment").mkdir(parents=True)
    (folder / "conf/experiment/mine.yaml").write_text(
        "# @package _global_\r\nseed: 5\r\nloader: {batch_size: 3, num_workers: 0}\r\n",
        encoding="utf-8-sig",
    )
    keys = [*custom("Private", url=f"'{URL}'", log=folder / "log"), "measure.epochs=1"]
    keys += ["--config-dir", str(folder / "conf"), "experiment=mine"]
    done = support.run(folder / "out", *keys, MY_SETTING="not for sharing")
    assert done.code == 0, done.stderr
    shutil.rmtree(folder / "conf")
    done.log = folder / "log"
    return done


def test_credentials_and_other_variables_stay_out_of_what_is_shared(first):
    files = [p for p in first.out.rglob("*") if p.is_file() and ".hydra" not in p.parts]
    assert {"stats.jsonl", "report.html", "trace.json.gz"} < {file.name for file in files}
    for file in files:
        data = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        assert b"hunter22" not in data and b"not for sharing" not in data
    assert "hunter22" not in first.stdout
    assert not (first.out / ".hydra").stat().st_mode & 0o077


def test_it_asks_for_a_withheld_value(first, cli):
    done = cli("rerun", str(first.out))
    assert (done.code, "dataset.url=..." in done.stderr) == (2, True)


def test_it_repeats_the_config_and_the_order_and_says_what_changed(first, cli, tmp_path):
    header, *rest = first.records()
    header["environment"]["packages"]["numpy"] = "0.1"
    header["environment"]["code"]["pipelines.py"] = "edited"
    old = support.write_records(tmp_path / "old", [header, *rest])
    order = first.log.read_text().splitlines()
    first.log.unlink()
    done = cli("rerun", str(old), f"dataset.url='{URL}'", f"hydra.run.dir={tmp_path}/again")
    assert done.code == 0, done.stderr
    (again,) = records(tmp_path / "again", "run")
    assert (again["config"], again["config_hash"]) == (header["config"], header["config_hash"])
    assert again["config"]["seed"] == 5
    assert first.log.read_text().splitlines() == order != sorted(order, key=json.loads)
    assert "packages.numpy: 0.1 →" in unwrapped(done.stderr)
    assert "pipelines.py differs" in unwrapped(done.stderr)


@pytest.mark.exhaustive
def test_a_sweep_is_rerun_as_a_sweep_and_can_be_compared(stored, cli, tmp_path):
    before, again = str(stored / "schema1/sweep"), tmp_path / "again"
    keys = ["loader.num_workers=0", "measure.epochs=1", "measure.max_batches=2"]
    assert cli("rerun", before, *keys, f"hydra.sweep.dir={again}").code == 0
    headers = [records(again / job, "run")[0] for job in "01"]
    assert [each["swept"] for each in headers] == [{"loader.batch_size": n} for n in (8, 32)]
    assert headers[0]["config_hash"] != headers[1]["config_hash"]
    assert "loader.num_workers" in cli("compare", f"{before}/2", f"{again}/0").stdout
