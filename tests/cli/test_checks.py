import argparse
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

from dlprof.cli import checks
from dlprof.cli.app import CONF
from dlprof.cli.arguments import quoted
from dlprof.cli.plan import resolved
from dlprof.config.sections import Measure

from support import TESTS

REFUSED = {
    "loader.num_worker=2": "Did you mean loader.num_workers?",
    "num_workers=2": "Did you mean loader.num_workers?",
    "+loader.num_worker=2": "Did you mean num_workers?",
    "loader.num_workers=-1": "loader.num_workers: got -1, expected a whole number from 0 to 1024",
    "loader.batch_size=1.5": "expected a whole number, 1 or more or null",
    "loader.shuffle=yes": "expected true or false",
    "loader.batch_size=null loader.drop_last=true": "loader.drop_last: needs batches",
    "-m loader.num_workers=0,1,two": "got 'two'",
    "loader.num_workers=0,1": "Add -m",
    "mp_context=frok": "The options are: default, fork, forkserver, spawn",
    "mp_context=1": "takes the name of an option",
    "measure.cache=hot": "one of as_is, warm, cold",
    "measure.precision=3": "a share between 0 and 1",
    "measure.min_seconds=9 measure.max_seconds=2": "Raise that too",
    "workload.step_time=nan": "seconds, 0 or more",
    "dataset.resolution=big": "376x512",
    "dataset=synthetic dataset.resolution=native": "no native size",
    "dataset=custom": "dataset._target_ needs a value",
    "dataset.root=/no/such/(földer)": "/no/such/(földer) does not exist",
    "dataset.root=support.py": "is a file",
    "dataset.root=cli": "no images under cli",
    "seed=é(": "quote it",
    "-m seed=range(20000)": "the limit is 10,000",
    "-m seed=range(0,1000000000)": "has 1,000,000,000 jobs",
    "-m workload.step_time=range(0,1,1e-9)": "has 1,000,000,000 jobs",
    "-m seed=range(0,5,0)": "cannot be 0",
    "reprot": "Did you mean: dlprof report",
    "wacth train.py --epochs 3": "Did you mean: dlprof watch",
    "train.py --epochs 3": "Try: dlprof watch train.py",
    "xyzzy": "neither a verb nor KEY=VALUE",
    "--num-workers 4": "Write: loader.num_workers=4",
    "--batch_size=8 seed=1": "Write: loader.batch_size=8",
    "--out here": "Write: hydra.run.dir=here",
    "--xyzzy": "dlprof --help lists the keys",
}


@pytest.mark.parametrize(("arguments", "message"), REFUSED.items())
def test_a_wrong_call_is_refused_before_anything_is_written(cli, arguments, message):
    done = cli(*shlex.split(arguments))
    assert done.code == 2
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert not done.out.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dataset._target_=nowhere.Data", "there is no module nowhere"),
        ("dataset._target_=pipelines.Noisey", "Did you mean Noisy?"),
        ("-m dataset._target_=pipelines.Noisy,pipelines.Faulty", "Add +dataset.how="),
        ("dataset._target_=pipelines.Stream +dataset.lenght=3", "Did you mean length?"),
    ],
)
def test_users_targets_are_checked_before_the_first_job(cli, arguments, message):
    done = cli("dataset=custom", *arguments.split())
    assert (done.code, done.out.exists()) == (2, False)
    assert message in done.stderr


def test_a_single_run_imports_the_users_module_once(cli, tmp_path, monkeypatch):
    module = "print(file=open('imports', 'a'))\ndef data(): return list(range(64))\n"
    (tmp_path / "counted.py").write_text(module)
    monkeypatch.chdir(tmp_path)
    keys = "dataset=custom", "dataset._target_=counted.data", "loader.num_workers=0"
    assert cli(*keys, "measure.epochs=1").code == 0
    assert (tmp_path / "imports").read_text() == "\n"


def test_a_loader_with_its_own_data_gets_no_sample_data(cli, tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text("def loader(): return [[1, 2]] * 8\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DLPROF_CACHE", str(tmp_path / "cache"))
    assert cli("loader=custom", "loader._target_=own.loader", "measure.epochs=1").code == 0
    assert not list(tmp_path.glob("cache/images*"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_a_missing_device_is_a_clear_error(cli):
    done = cli("device=cuda")
    assert (done.code, done.out.exists()) == (2, False)
    assert "finds no CUDA device" in done.stderr


@pytest.mark.parametrize("arguments", [["--help"], ["loader.num_workers=-1"], ["dataset.root=cli"]])
def test_help_and_refusals_do_not_import_torch(arguments):
    command = [Path(sys.executable).with_name("dlprof"), *arguments]
    done = subprocess.run(
        command, cwd=TESTS, env={"PYTHONPROFILEIMPORTTIME": "1"}, capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "hydra" in imported
    assert "torch" not in imported
    assert done.returncode == 2 or "dlprof -m loader.num_workers=0,1,2,4" in done.stdout


OPTIONS = [
    f"{'+' if path.parent.name == 'video_profile' else ''}{path.parent.name}={path.stem}"
    for path in sorted(CONF.glob("*/*.yaml"))
    if path.stem not in ("custom", "script")
]


@pytest.mark.parametrize("option", OPTIONS)
def test_every_packaged_option_passes_the_checks_without_a_preflight(option):
    with initialize_config_dir(str(CONF), version_base="1.3"):
        config = resolved(compose("config", ["workload=train", option]))
    assert checks.check(config) == []


def test_a_closed_pipe_ends_it_quietly():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-u", "-m", "dlprof", "--help"], **pipes) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_the_supervising_layers_do_not_import_torch():
    layers = ["cli", "workloads", "supervisor", "analysis", "reports", "records", "wire"]
    files = [file for layer in layers for file in (CONF.parent / "dlprof" / layer).rglob("*.py")]
    names = (".".join(file.relative_to(CONF.parent).with_suffix("").parts) for file in files)
    modules = ", ".join(name.removesuffix(".__init__") for name in names)
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"],
        check=True,
    )


def test_help_imports_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "dlprof", "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "hydra" in imported
    assert not imported & {"numpy", "pandas", "torch"}


def test_the_config_and_profile_share_their_defaults():
    with initialize_config_dir(str(CONF), version_base="1.3"):
        assert Measure(**compose("config").measure) == Measure()


@given(
    st.text(st.characters(min_codepoint=32, exclude_categories=["Cs"]) | st.sampled_from("\\\"', "))
)
def test_the_quoted_form_gives_back_the_text(text):
    assert OverridesParser.create().parse_override(quoted("key", text)).value() == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_yaml_is_read_as_windows_saves_it(encoding, cli, tmp_path):
    (tmp_path / "experiment").mkdir()
    text = "---\r\n# mine\r\n# @package _global_\r\ndataset:\r\n  root: fötos\r\n"
    (tmp_path / "experiment/mine.yaml").write_bytes(text.encode(encoding))
    done = cli("--config-dir", str(tmp_path), "experiment=mine")
    assert "fötos does not exist" in done.stderr


def test_broken_yaml_is_named_with_its_line(cli, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("loader:\n\tnum_workers: 2\n")
    done = cli("--config-dir", str(tmp_path), "experiment=mine")
    assert (done.code, "mine.yaml" in done.stderr, "line 2" in done.stderr) == (2, True, True)


def test_hydras_lazy_help_passes_the_check_of_python_3_14(cli, monkeypatch):
    def add_argument(self, *names, **options):
        getattr(self, "_check_help", lambda action: "%" in (action.help or ""))(
            action := own(self, *names, **options)
        )
        return action

    own = argparse.ArgumentParser.add_argument
    monkeypatch.setattr(argparse.ArgumentParser, "add_argument", add_argument)
    assert cli("--cfg", "job").code == 0
