"""Every dlprof command in the manual is tried, in a small project with what it names.

Each verb and the first job of each kind run to their end. The other jobs pass every check.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from dlprof.cli import app, job
from dlprof.cli.main import VERBS, run

import page
import walkthrough
from support import QUICK, TESTS

ROOT = TESTS.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_MORE = re.compile(r"launcher=slurm|sweeper=optuna")
SMALLER = {
    "0,1,2,4 mp_context=fork,spawn": "0,1 mp_context=fork",
    "device=cuda": "device=cpu",
    "amp=true": "amp=true model=tiny loader.batch_size=2",  # some CPUs only emulate bf16
    "dataset.root=DIR workload.step_time=0.05": "dataset.root=DIR workload.step_time=0.001",
    "prove --budget 3m --fail-if-slower 5%": "prove --fail-if-slower 90%",
    " --budget 20m": "",
    "fix ": "fix --budget 1s ",
    "prove ": "prove --budget 1s --stop-after 0.3s ",
    '"python ': f'"{sys.executable} ',
    "--stop-after 60s": "--stop-after 1s",
    "/mnt/data": ".",
    "4GB": "4MB",
    "--nproc-per-node=8": "--nproc-per-node=1 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0",
    "torchrun": str(Path(sys.executable).with_name("torchrun")),
}


def commands():
    pages = (each for each in PAGES if each != walkthrough.PAGE)  # which has a test of its own
    blocks = (b for each in pages for b in re.findall(r"```sh\n(.*?)```", each.read_text(), re.S))
    lines = (line for block in blocks for line in block.replace("\\\n", "").splitlines())
    own = (line.partition("  #")[0].strip() for line in lines if line.startswith("dlprof "))
    return list(dict.fromkeys(line for line in own if not NEEDS_MORE.search(line)))


def kind_of(command):
    """Jobs differ in kind by their verb, their workload and any code of the user's."""
    verb = command.split()[1]
    if verb in VERBS and verb != "rerun":
        return command
    return verb == "rerun", *re.findall(r"workload=(?!ladder)\w+|\w+=custom|=script", command)


FIRST_OF_A_KIND = {kind_of(each): each for each in reversed(commands())}.values()


@pytest.fixture(scope="module")
def project(tmp_path_factory, stored, images):
    folder = shutil.copytree(TESTS / "docs/project", tmp_path_factory.mktemp("docs") / "project")
    shutil.copytree(TESTS / "docs/project", folder / "package")
    shutil.copy(folder / "train.py", folder / "train_new.py")
    shutil.copytree(images, folder / "DIR")
    for name, kept in {"RUN_DIR": "run", "TUNE_DIR": "tune"}.items():
        shutil.copytree(stored / "schema1" / kept, folder / name)
    for name in ("before", "after"):
        shutil.copytree(stored / "schema1/run", folder / "kept" / name)
    weights = {"2.weight": torch.zeros(10, 3), "2.bias": torch.zeros(10)}
    torch.save(weights, folder / "best.pt")
    save_file(weights, folder / "1.safetensors")
    index = {"weight_map": dict.fromkeys(weights, "1.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for arguments in ("watch --out WATCH_DIR train.py", "report TUNE_DIR"):
        subprocess.run([sys.executable, "-m", "dlprof", *arguments.split()], cwd=folder, check=True)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("command", commands())
def test_a_command_of_the_manual_works(command, project, monkeypatch):
    monkeypatch.chdir(project)
    monkeypatch.setattr(sys, "path", sys.path[:])
    is_run, is_a_job, approved = command in FIRST_OF_A_KIND, kind_of(command) != command, []
    if not is_run:
        monkeypatch.setattr(job, "run_job", lambda config, _: approved.append(config))
        monkeypatch.setattr(app, "_report", lambda _: 0)
    if "experiment=video" in command or "experiment=multiview" in command:
        command = command.replace("=DIR", "=null")  # their sample data
    command = command.replace("compare before after", "compare kept/before kept/after")
    for large, small in SMALLER.items():
        command = command.replace(large, small)
    assert run([*shlex.split(command)[1:], *(QUICK if is_run and is_a_job else ())]) == 0
    assert is_run or approved


def test_the_files_that_the_architecture_names_exist():
    text = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`(\w+/[\w/]*\w(?:\.py|\.md|/))`", text)
    assert len(paths) > 40
    assert not [p for p in paths if not ((ROOT / p).exists() or (ROOT / "dlprof" / p).exists())]


@pytest.mark.parametrize("manual", PAGES, ids=lambda each: each.name)
def test_links_lead_somewhere(manual):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", manual.read_text()):
        target = manual.parent / file if file else manual
        assert target.exists(), file
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
        assert not anchor or anchor in anchors, f"{file}#{anchor}"


def test_a_benchmark_rewrites_its_own_table_and_no_other(tmp_path):
    copy = Path(shutil.copy(page.PAGE, tmp_path))
    before = copy.read_text().split("\n## ")
    page.write("guards", "a machine", [(False, "3% | slow", "2%")], copy)
    (changed,) = [b for a, b in zip(before, copy.read_text().split("\n## "), strict=True) if a != b]
    assert changed.startswith("`guards`") and "| 3% / slow | 2%, **missed** |" in changed


def test_each_benchmark_has_a_table_under_its_method():
    names = [each.stem.removeprefix("bench_") for each in page.FOLDER.glob("bench_*.py")]
    text = page.PAGE.read_text()
    assert names and not [e for e in names if f"## `{e}`\n\n{page.method(e)} On " not in text]
