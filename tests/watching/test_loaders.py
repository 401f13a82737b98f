"""Loaders other than a plain DataLoader, with the real libraries."""

import json
import signal
import subprocess
import sys
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import dlprof
from dlprof.analysis.views import spell_setting
from dlprof.instrument.loaders.adapters import LIBRARY_ADAPTERS
from dlprof.instrument.script.naming import suggested_name
from dlprof.records.run import read_run
from dlprof.reports.sections import workloads
from dlprof.system.code_owners import SITE

from support import QUICK, TESTS, finish, unwrapped
from watched_runs import PROGRAMS, samples, start, watch

LIBRARIES = TESTS.parent / "scripts" / "pipelines" / "libraries.py"
SAMPLES = 3200
# For each of libraries.py: workers, what they are, and a stage.
EXPECTED = {
    "stateful": (1, "fork", "collate"),
    "lit": (1, "fork", "load_row"),
    "lit_threads": (1, "threads", "load_row"),
    "nodes": (2, "threads", "load"),
    "nodes_bare": (0, None, "load"),
    "nodes_processes": (2, "processes", "load"),
    "grain": (2, "threads", "load"),
    "grain_processes": (1, "processes", "Rows.__getitem__"),
    "hf_iter": (0, None, "load_row"),
    "hf_stream": (2, "fork", "load_row"),
    "rebatched": (1, "fork", "from_tar"),
    "spdl": (2, "threads", "load"),
    "monai_threads": (2, "threads", "Rows.__getitem__"),
}


def digests(output):
    lines = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    return {each["name"]: each["digest"] for each in lines}


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    """Both runs mostly sleep, so they go at the same time."""
    own, other = tmp_path_factory.mktemp("watched"), tmp_path_factory.mktemp("alone")
    command = [sys.executable, LIBRARIES, other, str(SAMPLES), *EXPECTED]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as alone:
        process = start(own / "out", LIBRARIES, own, SAMPLES, *EXPECTED, HF_HUB_OFFLINE="1")
        done = finish(process, own / "out", timeout=1200)
        done.alone = digests(alone.communicate()[0])
    assert done.code == 0, done.stderr
    done.loaders = dict(zip(EXPECTED, done.records("loader"), strict=True))
    return done


@pytest.mark.exhaustive
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("name", EXPECTED)
def test_a_librarys_loader_gives_the_same_batches_and_is_seen_into(libraries, name):
    loader, (workers, method, stage) = libraries.loaders[name], EXPECTED[name]

    def own(kind):
        return [each for each in libraries.records(kind) if each["loader"] == loader["loader"]]

    assert digests(libraries.stdout)[name] == libraries.alone[name]
    assert "probe failed" not in libraries.stderr
    assert own("result")[0]["samples"] == SAMPLES
    assert (loader["batch_size"], loader["num_workers"]) == (16, workers)
    assert loader["start_method"] == method
    assert loader["built_at"].startswith(f"{LIBRARIES}:")
    assert stage in {each["name"] for each in own("stage")}
    assert any(line["source"].endswith("# the slow line") for line in own("hot_line"))


def test_no_library_is_imported_for_its_adapter():
    program = (
        "import runpy, sys, dlprof.instrument.script.libraries, dlprof.instrument.script.loaders;"
        f"print(*runpy.run_path({str(SITE / '_dlprof_attach.py')!r})['LIBRARIES']);"
        "print(*sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    awaited, imported = (set(line.split()) for line in output.splitlines())
    assert awaited == {
        name.rpartition(".")[0] for each in LIBRARY_ADAPTERS for name in each.classes
    }
    assert not {name.partition(".")[0] for name in awaited} & imported


WITHOUT_TORCH = {
    "a checkout": ([], "import grain\nlist(grain.MapDataset.range(6).batch(2).to_iter_dataset())"),
    "a function": (["--fetch", "draw"], "def draw():\n    return [1, 2]\ndraw(), draw(), draw()"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WITHOUT_TORCH)
def test_a_script_that_has_not_imported_torch_is_watched(name, tmp_path):
    flags, script = WITHOUT_TORCH[name]
    (tmp_path / "grain").symlink_to(Path(find_spec("grain").origin).parent)  # beside the script
    (tmp_path / "train.py").write_text(script)
    done = watch(tmp_path / "out", *flags, tmp_path / "train.py")
    assert "cannot attach" not in done.stderr and "probe failed" not in done.stderr
    assert [result["batches"] for result in done.records("result")] == [3]


@pytest.fixture(scope="module")
def own_terms(tmp_path_factory):
    return watch(tmp_path_factory.mktemp("terms") / "out", "own_terms.py", "-j", "1")


def test_a_users_adapter_makes_their_loader_known(own_terms):
    feed = own_terms.records("loader")[0]
    assert (own_terms.stdout, samples(own_terms)["feed"]) == ("50\n", 50)
    assert (feed["batch_size"], feed["num_workers"], feed["start_method"]) == (7, 2, "threads")
    assert spell_setting(feed, "num_workers", 4) == "Feed(threads=4)"


def test_loaders_are_spoken_of_in_the_scripts_terms(own_terms):
    assert samples(own_terms) == {"feed": 50, "train": 80, "validation": 24}
    lines = (PROGRAMS / "own_terms.py").read_text().splitlines()
    number = next(n for n, line in enumerate(lines, 1) if line.endswith("# both"))
    assert f"Built at own_terms.py:{number}, with -j 1" in unwrapped(own_terms.stderr)


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ("-j 2 -b 2", "-j 4 in place of -j 2"),
        ("-j2", "-j4 in place of -j2"),
        ("--workers=2 --val-workers=2", "--workers=4 in place of --workers=2"),
        ("data.num_workers=2", "data.num_workers=4 in place of data.num_workers=2"),
        ("--workers 3", "num_workers=4"),  # the script makes something else of it
        ("--epochs 2", "num_workers=4"),
        ("--workers 2 --threads 2", "num_workers=4"),
    ],
)
def test_a_flag_is_named_only_where_it_surely_sets_the_value(args, expected):
    loader = {"num_workers": 2, "is_training": True, "script": {"args": args.split()}}
    assert spell_setting(loader, "num_workers", 4) == expected


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (dlprof.Adapter(), "needs a subclass"),
        (type("Empty", (dlprof.Adapter,), {}), "Empty needs its loader's class"),
        (type("Bare", (dlprof.Adapter,), {"classes": list}), "Bare needs its loader's class"),
    ],
)
def test_a_faulty_adapter_is_refused(kind, reason):
    with pytest.raises(TypeError, match=reason):
        dlprof.register_adapter(kind)


@pytest.mark.slow
def test_a_function_of_a_usual_name_needs_no_flag(tmp_path, cli):
    done = watch(tmp_path / "watched", "no_loader.py")
    assert samples(done) == {"get_batch(train)": 45 * 6, "get_batch(val)": 5 * 6}
    again = cli("rerun", str(done.out))
    assert (again.code, "is no torch DataLoader" in again.stderr) == (2, True)


@pytest.mark.exhaustive
def test_with_no_loader_the_likely_function_is_named_while_the_script_runs(tmp_path):
    process = start(tmp_path / "first", "unusual_name.py", 10**6)
    said = next(line for line in process.stderr if "no loader has appeared" in line)
    process.send_signal(signal.SIGINT)
    finish(process, tmp_path / "first")
    assert "again with --fetch Replay.draw (" in said
    assert "train_step" not in said
    done = watch(tmp_path / "second", "--fetch", "Replay.draw", "unusual_name.py", 20)
    assert samples(done) == {"replay.draw": 80}


@pytest.mark.slow
def test_adapted_loaders_and_guessed_methods_behave_as_they_do_unwatched(tmp_path):
    alone = subprocess.check_output([sys.executable, "adapted.py"], cwd=PROGRAMS, text=True)
    done = watch(tmp_path, "adapted.py")
    assert (done.code, done.stdout) == (0, alone), done.stderr
    assert "probe failed" not in done.stderr
    counted = samples(done)
    assert counted.pop("train_data.next_batch") == 3 * 8
    assert counted.pop("train_data.next_batch(no_grad)") == 8
    assert counted.pop("val_data.next_batch") == 2
    assert counted == {"skipping": 4 * 4, "listed": 4, "resized": 4 + 8, "rewinding": 2 * 3 * 4}


def read_row(index):
    time.sleep(0.002)
    return torch.full((3,), index)


def get_batch(size):
    return torch.stack([read_row(index) for index in range(size)])


def test_a_function_can_be_profiled():
    result = dlprof.profile(partial(get_batch, 4), min_seconds=0.3, max_seconds=0.6)
    assert result.samples == 4 * result.batches > 0
    assert "read_row" in {stage.name for stage in result.stages}
    assert "read_row" in {line.function for line in result.hot_lines}
    with pytest.raises(ValueError, match="a function has no epochs"):
        dlprof.profile(partial(get_batch, 4), epochs=1)


def test_profiling_threads_leaves_no_hook_behind():
    from threading import Thread

    from torchdata import nodes

    mapped = nodes.ParallelMapper(nodes.IterableWrapper(range(10**6)), read_row, num_workers=2)
    loader = nodes.Loader(nodes.Mapper(nodes.Batcher(mapped, 5), torch.stack))
    before = Thread.start, DataLoader.__iter__, sys.getswitchinterval()
    result = dlprof.profile(loader, min_seconds=0.3, max_seconds=0.6)
    assert result.samples == 5 * result.batches > 0
    assert "read_row" in {line.function for line in result.hot_lines}
    assert (Thread.start, DataLoader.__iter__, sys.getswitchinterval()) == before


SUBCLASSES = """
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

class Own(DataLoader):
    def __init__(self, data, size, workers):
        super().__init__(data, size, num_workers=workers, persistent_workers=True)

class Stubborn(DataLoader):
    def __init__(self, data):
        super().__init__(data)
        self.num_workers = 0

stateful = StatefulDataLoader(range(48), 4, shuffle=True)
own, stubborn = Own(range(48), 4, 2), Stubborn(range(48))
list(stateful)
"""


@pytest.mark.parametrize(
    ("keys", "kind", "workers"),
    [
        ("dataset.loader=stateful loader.num_workers=1", "StatefulDataLoader", 1),
        ("dataset.loader=own loader.num_workers=0", "Own", 0),
        ("dataset.loader=stubborn loader.num_workers=1 loader.subclass=null", "DataLoader", 1),
    ],
)
def test_a_borrowed_subclass_keeps_its_class(cli, tmp_path, keys, kind, workers):
    (tmp_path / "t.py").write_text(SUBCLASSES)
    script = ["dataset=script", f"dataset.path={tmp_path}/t.py", *keys.split()]
    done = cli(*script, "loader.batch_size=6", "measure.epochs=1")
    loader = done.one("loader")
    assert (loader["type"].rpartition(".")[2], loader["num_workers"]) == (kind, workers)
    assert [batch["samples"] for batch in done.records("batch")] == [6] * 8


def test_tune_pastes_the_subclass(stored):
    run = read_run(stored / "schema1/tune")
    config = run.header["config"]
    config["loader"]["subclass"] = {"name": "subclass"}
    for loader in run.select("loader"):
        loader["type"] = "torchdata.StatefulDataLoader"
    blocks = workloads.recommendation(run)
    assert "'StatefulDataLoader(..., " in repr(list(blocks))


def test_a_setting_that_a_subclass_ignores_is_not_measured(cli, tmp_path):
    (tmp_path / "t.py").write_text(SUBCLASSES)
    script = ["dataset=script", f"dataset.path={tmp_path}/t.py", "dataset.loader=stubborn"]
    done = cli(*script, "loader.num_workers=1", *QUICK)
    assert done.code != 0
    assert "Stubborn does not let it be set" in unwrapped(done.stdout + done.stderr)


def test_a_loader_that_makes_its_own_iterator_is_not_called_self():
    class Endless(torch.utils.data.DataLoader):
        def __iter__(self):
            yield suggested_name(self)

    assert next(iter(Endless(range(2)))) != "self"
