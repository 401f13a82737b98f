"""Rules about the package itself that no linter checks."""

import ast
import importlib
import re
import subprocess
import sys

import pytest

from dlprof.system import code_owners
from dlprof.system.code_owners import PACKAGE, Owner, owner_of

SOURCES = {file: file.read_text() for file in PACKAGE.rglob("*.py")}
TORCHS_PRIVATE_NAMES = re.compile(
    r"_(iterator|get_iterator|index_sampler|auto_collation|sampler_iter|next_data|next_index"
    r"|task_info|base_seed|try_put_index|shutdown_workers|data_queue|num_yielded|DatasetKind"
    r"|BaseDataLoaderIter|dataset_fetcher|worker_info)"
)


def words_in(text):
    keys = ("attr", "id", "value", "arg", "name")
    words = (getattr(node, key, None) for node in ast.walk(ast.parse(text)) for key in keys)
    return {word for word in words if isinstance(word, str)}


def test_only_one_package_names_the_private_parts_of_a_dataloader():
    naming = {
        file.parent.name
        for file, text in SOURCES.items()
        if any(map(TORCHS_PRIVATE_NAMES.fullmatch, words_in(re.sub(r"self\._", "self.own_", text))))
    }
    assert naming == {"dataloader"}


def test_only_one_thread_samples_stacks():
    assert [file.name for file, text in SOURCES.items() if "_current_frames" in text] == [
        "sampler.py"
    ]


def test_every_module_that_a_string_names_exists():
    """No linter follows these when a file is moved."""
    names = {
        name
        for text in SOURCES.values()
        for name in words_in(text)
        if re.fullmatch(r"dlprof(\.\w+){2,}", name)
    }
    assert len(names) > 20
    for name in names:
        try:
            importlib.import_module(name)
        except ModuleNotFoundError:
            module, _, attribute = name.rpartition(".")
            assert hasattr(importlib.import_module(module), attribute), name


def test_the_folders_that_are_known_by_name_exist():
    assert (code_owners.SITE / "sitecustomize.py").is_file()
    assert code_owners.INSTRUMENT.is_dir() and code_owners.DATASETS.is_dir()


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A folder as `pip install --target` leaves it, which also has the user's script."""
    (tmp_path / "shelf-1.0.dist-info").mkdir()
    (tmp_path / "shelf-1.0.dist-info" / "RECORD").write_text('shelf/a.py,,\n"lone.py",,\n')
    (tmp_path / "mine.egg-info").mkdir()
    (tmp_path / "mine.egg-info" / "SOURCES.txt").write_text("mine/data.py\n")
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "owner"),
    [
        ("shelf/deep/b.py", Owner.LIBRARY),
        ("lone.py", Owner.LIBRARY),
        ("env/lib/python3.12/json/decoder.py", Owner.LIBRARY),
        ("train.py", Owner.USER),
        ("mine/data.py", Owner.USER),
        ("my-site-packages-study/train.py", Owner.USER),
    ],
)
def test_a_library_is_known_wherever_it_is_installed(name, owner, installed):
    assert owner_of(str(installed / name)) is owner


@pytest.mark.parametrize(
    ("first", "module"),
    [
        ("sys", "dlprof"),
        ("sys", "dlprof.instrument.script.recording.seeds"),
        ("torch", "dlprof.instrument.script.loaders"),
    ],
)
def test_what_enters_a_script_needs_no_library_that_it_may_lack(first, module):
    script = (
        f"import sys, {first}; before = set(sys.modules); import {module};"
        "new = {name.partition('.')[0] for name in set(sys.modules) - before};"
        "print(*new - {*sys.stdlib_module_names, 'torch', 'numpy'})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "dlprof\n"
