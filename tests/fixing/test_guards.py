"""With a plan, the loop gets what the script's own loader would have given it."""

import argparse
import functools
import http.server
import multiprocessing
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import threading
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
import pytest
import soundfile
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)
from torchvision import datasets

import dlprof
from dlprof.fixes.guards import iterator
from dlprof.fixes.notices import ledger
from dlprof.fixes.state.snapshot import Snapshot
from dlprof.instrument.objects.generators import reseed
from dlprof.instrument.objects.pieces import pieces_of

import traps
from support import Tally, wait_for

PROGRAMS = Path(__file__).with_name("programs")
SIZE, GAIN = 96, 1
in_workers = Tally()


def workers(count):
    return {"workers": {"num_workers": count}}


@pytest.fixture(autouse=True)
def audits(monkeypatch):
    """Every batch asks for one, whatever the clock says."""
    monkeypatch.setattr(iterator, "AUDIT_EVERY_S", -1.0)
    monkeypatch.setattr(iterator, "AUDIT_SHARE", -1.0)
    in_workers.take()


class Shift:
    def __init__(self):
        self.amount = 0

    def __call__(self, value):
        return (value + self.amount) * GAIN


def length_of(file):
    return len(file.read_text())


class Table(Dataset):
    """A sample shows each of its sources. It also reads those of another sample."""

    level = 0

    def __init__(self, file=None, draws=False):
        self.file, self.draws, self.transform = file, draws, Shift()
        self.flags, self.labels = argparse.Namespace(scale=1), list(range(SIZE))
        self.weights, self.tensor = np.zeros((SIZE, 2048)), torch.zeros(SIZE, 4096)
        self.records = [{"boxes": [0]} for _ in range(SIZE)]
        self.by_name = {str(each): 0 for each in range(SIZE)}

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        if get_worker_info():
            in_workers.add()
        other = (index + 1) % SIZE
        values = [
            *(index, self.transform(index), self.flags.scale, self.level, self.labels[other]),
            *(self.weights[other, -1], self.tensor[other, -1].item(), self.by_name[str(other)]),
            *(self.records[other]["boxes"][0], length_of(self.file) if self.file else 0),
        ]
        draws = [random.random(), np.random.random()] if self.draws else []
        return torch.tensor(values), torch.tensor(draws, dtype=torch.float64)


def each_item(change):
    return lambda data, n: [change(data, index, n) for index in range(SIZE)]


CHANGES = {
    "setting": lambda data, n: setattr(data.transform, "amount", n),
    "flag": lambda data, n: setattr(data.flags, "scale", n),
    "new attribute": lambda data, n: setattr(data, "level", n),
    "class attribute": lambda data, n: setattr(Table, "level", n),
    "global": lambda data, n: globals().update(GAIN=n),
    "list": each_item(lambda data, index, n: data.labels.__setitem__(index, n)),
    "dict": each_item(lambda data, index, n: data.by_name.__setitem__(str(index), n)),
    "record": each_item(lambda data, index, n: data.records[index]["boxes"].__setitem__(0, n)),
    "array": lambda data, n: data.weights[:, -1].fill(n),
    "tensor": lambda data, n: data.tensor.numpy()[:, -1].fill(n),
    "file": lambda data, n: data.file.write_text("x" * n),
}


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("DLPROF_SAMPLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Table, "level", 0)
    monkeypatch.setitem(globals(), "GAIN", 1)

    def new(**options):
        Table.level, globals()["GAIN"] = 0, 1
        (file := tmp_path / "label").write_text("")
        reseed(0)
        return Table(file, **options)

    return new


@pytest.mark.parametrize("change", CHANGES)
def test_the_next_batch_shows_a_change_and_workers_come_back(change, table, applied, monkeypatch):
    monkeypatch.setattr(iterator, "RESTING_BATCHES", 2)
    monkeypatch.setattr(iterator, "FIRST_AUDIT", 10**9)  # so that it cannot cover for the guard

    def rows(loader):
        found = []
        for step, (values, _) in enumerate(loader):
            found += values.tolist()
            if step == 5:
                CHANGES[change](loader.dataset.dataset, 7)
            if step == 7:
                in_workers.take()
        return found

    expected = rows(DataLoader(Subset(table(), range(SIZE)), 4, True))
    assert rows(applied(DataLoader(Subset(table(), range(SIZE)), 4, True), workers(2))) == expected
    # A plan holds only for the settings that it was proven with.
    is_of_data = change in ("list", "dict", "record", "array", "tensor", "file")
    assert in_workers.take() == (SIZE - 8 * 4) * is_of_data


def test_a_change_is_seen_though_the_script_forks_afterwards():
    snapshot = Snapshot({"array": (array := np.ones(1 << 20))}, None, ())
    with multiprocessing.get_context("fork").Pool(1):
        assert snapshot.change() is None
        array[500_000] = 2
        with multiprocessing.get_context("fork").Pool(1):
            assert snapshot.change() == "array"


class Positioned:
    def __init__(self):
        self.position = 0

    def __len__(self):
        return SIZE

    def __iter__(self):
        for self.position in range(self.position, SIZE):  # noqa: B020
            yield self.position
        self.position = 0


def fixed_seed(worker):
    reseed(worker)


def from_torchs_seed(_worker):
    reseed(get_worker_info().seed % 2**32)


SAMPLERS = {
    "in order": lambda data: {"batch_size": 8},
    "shuffled": lambda data: {"batch_size": 8, "shuffle": True},
    "own generator": lambda data: {
        "batch_sampler": BatchSampler(
            RandomSampler(data, generator=torch.Generator().manual_seed(1)), 7, False
        )
    },
    "a rank's": lambda data: {"batch_size": 4, "sampler": DistributedSampler(data, 2, 1)},
    "with a position": lambda data: {"batch_size": 8, "sampler": Positioned()},
    "unbatched": lambda data: {"batch_size": None, "sampler": range(12)},
}
scripts = st.fixed_dictionaries(
    {
        "workers": st.sampled_from([0, 0, 1, 2]),
        "is_persistent": st.booleans(),
        "sampler": st.sampled_from(list(SAMPLERS)),
        "init": st.sampled_from([None, None, fixed_seed, from_torchs_seed]),
        "changes": st.dictionaries(st.integers(0, 30), st.sampled_from(list(CHANGES)), max_size=3),
        "restarts": st.booleans(),
        "resumes_at": st.sampled_from([None, 5]),
    }
)
CALLS = {"calls": [f"{__name__}:Shift.__call__", f"{__name__}:length_of"]}
KERNELS = ["uint8_images", "jitter_tables", "separable_blur", "uint8_resize"]
plans = st.sampled_from(
    [
        *([workers(2)], [workers(3), "keep_workers"], ["keep_workers"], [workers(0)]),
        *([workers(2), {"call_cache": CALLS}], [{"call_cache": CALLS}, "keep_workers"]),
        *([workers(2), {"hoist": CALLS}], ["one_buffer", *KERNELS]),
    ]
)


def run(script, data, prepare):
    """Return the values that the loop got, the positions that it could save, and the draws."""
    loader = DataLoader(
        data,
        num_workers=script["workers"],
        persistent_workers=script["is_persistent"] and script["workers"] > 0,
        worker_init_fn=script["init"],
        **SAMPLERS[script["sampler"]](data),
    )
    prepare(loader)
    values, draws, step = [], [], 0
    for epoch in range(3):
        getattr(loader.sampler, "set_epoch", int)(epoch)
        if script["restarts"] and epoch == 2:
            loader._iterator = None
        for batch, drawn in islice(loader, script["resumes_at"] if epoch == 1 else None):
            values.append((batch.tolist(), getattr(loader.sampler, "position", None)))
            draws += drawn.flatten().tolist()
            name = script["changes"].get(step := step + 1)
            if name and not (name == "file" and script["workers"]):  # a race without us too
                CHANGES[name](data, step)
    return values, draws


@pytest.mark.slow
@settings(max_examples=80, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(script=scripts, fixes=plans)
def test_no_script_can_tell_a_plan_from_its_own_loader(script, fixes, table, applied):
    values, draws = run(script, table(draws=True), lambda loader: None)
    ours, our_draws = run(script, table(draws=True), lambda loader: applied(loader, *fixes))
    assert ours == values
    if "num_workers" not in str(fixes):
        assert our_draws == draws
    assert len(set(our_draws)) >= len(set(draws))


@pytest.mark.exhaustive
@pytest.mark.parametrize("own", [0, 1])
def test_200_epochs_with_evaluation(own, table, applied):
    def epochs(prepare):
        data = table(draws=True)
        training, evaluation = (
            prepare(DataLoader(Subset(data, range(8)), 4, shuffles, num_workers=own))
            for shuffles in (True, False)
        )
        for epoch in range(200):
            data.weights[:, -1] = epoch // 50
            yield from training
            if epoch % 10 == 0:
                with torch.no_grad():
                    yield from evaluation

    plain = [(x.tolist(), draws.tolist()) for x, draws in epochs(lambda loader: loader)]
    descriptors = len(os.listdir("/dev/fd"))
    batches = epochs(lambda loader: applied(loader, workers(2), "keep_workers"))
    ours = [(x.tolist(), draws.tolist()) for x, draws in batches]
    assert [x for x, _ in ours] == [x for x, _ in plain]
    assert len({draw for _, rows in ours for row in rows for draw in row}) == 2 * 8 * 220
    assert "keep_workers" in ledger.fixes["loader"] and ledger.audited
    assert len(os.listdir("/dev/fd")) <= descriptors + 4


def all_draws(loader):
    return [draw for _, draws in loader for draw in draws.flatten().tolist()]


def as_the_trainer_seeds(rank, _worker):
    reseed((2 * rank + torch.initial_seed()) % 2**32)


@pytest.mark.parametrize("own", [0, 2])
def test_ranks_repeat_each_others_draws_only_if_they_did(own, table, applied):
    """They all give torch the same seed, for the model's sake."""

    def of_rank(rank):
        init = functools.partial(as_the_trainer_seeds, rank) if own else None
        loader = DataLoader(table(draws=True), 8, num_workers=own, worker_init_fn=init)
        random.seed(rank)
        np.random.seed(rank)
        return all_draws(applied(loader, workers(4)))

    first = of_rank(0)
    assert max(Counter(first + of_rank(1)).values()) == 1
    assert of_rank(0) == first and in_workers.take() >= 3 * SIZE


def test_loaders_that_begin_together_draw_apart(table, applied):
    one, other = (applied(DataLoader(table(draws=True), 8), workers(1)) for _ in range(2))
    draws = [d for pair in zip(one, other, strict=True) for d in all_draws(pair)]
    assert len(set(draws)) == len(draws)


class Holding(Dataset):
    def __init__(self, held, read=lambda held, index: index):
        self.held, self.read = held, read

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.read(self.held, index)


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (lambda stack: stack(open(__file__)), {}, "dataset.held holds an open file"),  # noqa: SIM115
        (lambda stack: stack(socket.socket()), {}, "holds a socket"),
        (lambda _: multiprocessing.Value("i"), {}, "a value that processes share"),
        (lambda _: torch.zeros(1).share_memory_(), {}, "shared memory"),
        (lambda _: np.empty(3 << 30, np.uint8), {}, "more than can be checked"),
        (lambda _: None, {"worker_init_fn": fixed_seed}, "worker_init_fn has never run"),
        (lambda _: None, {"sampler": Positioned()}, "its sampler, Positioned"),
    ],
)
def test_what_cannot_be_guarded_gets_no_workers(make, options, words, applied, capfd, request):
    def stack(handle):
        request.addfinalizer(handle.close)
        return handle

    loader = applied(DataLoader(Holding(make(stack)), 4, **options), workers(2))
    next(batches := iter(loader))
    assert batches._num_workers == 0
    assert words in capfd.readouterr().err


def count_rarely(held, index):
    held[0] += index == 9
    return held[0].item() if hasattr(held[0], "item") else held[0]


def count_in_a_record(held, index):
    held[50][0] += index == 9
    return held[50][0]


def write_rarely(held, index):
    return held.write_text("") if index == 9 else 0


def fail_in_a_worker(_held, index):
    assert index != 9 or not get_worker_info()
    return index


@pytest.mark.parametrize(
    ("make", "read", "words"),
    [
        (lambda _: [0], count_rarely, "dataset.held changes as samples are read"),
        (lambda _: torch.zeros(20 << 20), count_rarely, "dataset.held changes"),
        (lambda _: [[0] for _ in range(100)], count_in_a_record, "dataset.held changes"),
        (lambda _: np.random.default_rng(0), lambda held, _: held.random(), "dataset.held changes"),
        (lambda folder: folder / "scratch", write_rarely, "writes files"),
        (lambda _: None, fail_in_a_worker, "a worker failed"),
    ],
)
def test_a_rare_sample_sends_the_dataset_back(make, read, words, applied, capfd, tmp_path):
    plain, loader = (DataLoader(Holding(make(tmp_path), read), 2) for _ in range(2))
    applied(loader, workers(2))
    for _ in range(2):
        assert torch.cat(list(loader)).equal(torch.cat(list(plain)))
    assert words in capfd.readouterr().err


def read_unknown(folder, index):
    return torch.from_file(f"{folder}/{index}.bin", size=1, dtype=torch.uint8).item()


def read_in_a_thread(folder, index):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(Path(f"{folder}/{index}.bin").read_bytes).result()[0]


def read_hdf5(folder, index):
    with h5py.File(f"{folder}/{index}.h5", "r", locking=False) as file:
        return int(file["label"][()])


def read_sound(folder, index):
    return int(soundfile.read(f"{folder}/{index}.wav", dtype="int16")[0][0])


def write_labels(folder, label):
    for index in range(16):
        (folder / f"{index}.bin").write_bytes(bytes([label]))
        soundfile.write(folder / f"{index}.wav", np.int16([label]), 8000)
        with h5py.File(folder / f"{index}.h5", "w", locking=False) as file:
            file["label"] = label


@pytest.mark.parametrize(
    ("read", "words"),
    [
        (read_unknown, "runs without workers: it opens a file in native code"),
        (read_in_a_thread, "runs without workers: it reads in threads"),
        (read_hdf5, "runs with workers"),
        (read_sound, "runs with workers"),
        (None, "runs without workers: it reads over a network"),
    ],
)
def test_the_next_batch_shows_data_that_python_did_not_open(
    read, words, applied, capfd, tmp_path, request, monkeypatch
):
    monkeypatch.setattr(iterator, "FIRST_AUDIT", 10**9)
    (folder := tmp_path / "data").mkdir()
    write_labels(folder, 0)
    address = str(folder)
    if not read:
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
        server = http.server.HTTPServer(("127.0.0.1", 0), handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        request.addfinalizer(lambda: (server.shutdown(), server.server_close()))
        address, read = f"http://127.0.0.1:{server.server_port}", read_http
    batches = iter(applied(DataLoader(Holding(address, read), 2), workers(2)))
    assert next(batches).tolist() == next(batches).tolist() == [0, 0]
    write_labels(folder, 1)
    assert torch.cat(list(batches)).tolist() == [1] * 12
    assert words in capfd.readouterr().err


def read_rarely(folder, index):
    return read_unknown(folder, index) if index == 11 else 0


def collate_labels(paths):
    return torch.tensor([Path(each).read_bytes()[0] for each in paths])


def copy_over(file):
    file.with_name("new").write_bytes(b"P")
    subprocess.run(["cp", file.with_name("new"), file], check=True)


def rename_over(file):
    file.with_name("new").write_bytes(b"P")
    file.with_name("new").replace(file)


@pytest.mark.parametrize(
    ("read", "collate", "write"),
    [
        (read_rarely, None, lambda file: file.write_bytes(b"P")),
        (read_rarely, None, rename_over),
        (read_rarely, None, copy_over),
        (read_rarely, None, lambda file: torch.save(0, str(file))),  # a zip, which starts with P
        (lambda folder, n: f"{folder}/{n}.bin", collate_labels, lambda f: f.write_bytes(b"P")),
    ],
)
def test_a_batch_made_ahead_shows_a_file_that_the_loop_overwrote(
    read, collate, write, applied, tmp_path, monkeypatch
):
    monkeypatch.setattr(iterator, "FIRST_AUDIT", 10**9)
    write_labels(tmp_path, 0)
    loader = DataLoader(Holding(str(tmp_path), read), collate_fn=collate)
    batches = iter(applied(loader, workers(2)))
    assert not any(islice(batches, 11))
    wait_for(lambda: 11 in batches._task_info and _has_arrived(batches))
    write(tmp_path / "11.bin")
    assert next(batches) == ord("P")


def _has_arrived(batches):
    return batches._data_queue.qsize() == batches._tasks_outstanding


def test_logs_and_new_files_leave_the_workers_running(applied, tmp_path, capfd):
    (log := tmp_path / "log").write_text("")
    for step, _ in enumerate(applied(DataLoader(Holding(None)), workers(2))):
        with log.open("a") as file:
            print(step, file=file)
        (tmp_path / "status").write_text(str(step))
        torch.save(step, tmp_path / f"{step}.pt")
    assert capfd.readouterr().err == "dlprof: loader runs with workers.\n"


def read_http(address, index):
    with urllib.request.urlopen(f"{address}/{index}.bin") as answer:
        return answer.read()[0]


def test_an_audit_moves_no_generator_that_a_library_keeps(applied):
    def draws(*fixes):
        dataset = Holding(None, lambda *_: tempfile.mktemp())
        loader = DataLoader(dataset, 1, num_workers=1, worker_init_fn=seed)
        return list(applied(loader, *fixes) if fixes else loader)

    def seed(_):
        tempfile._get_candidate_names().rng.seed(0)

    assert draws() == draws("gc_freeze")


def test_a_batch_that_cannot_be_sent_is_made_in_the_main_process(applied, capfd):
    loader = DataLoader(Holding(None), 4, collate_fn=lambda samples: lambda: samples)
    assert [batch()[0] for batch in applied(loader, workers(2))] == [0, 4, 8, 12]
    assert "cannot leave its worker" in capfd.readouterr().err and not ledger.fixes["loader"]


@pytest.mark.parametrize("make", [lambda: [[0] for _ in range(99)], lambda: torch.zeros(16, 1)])
def test_what_the_loop_does_to_a_part_of_the_dataset_is_not_lost(make, applied):
    loader = DataLoader(Holding(make(), lambda held, index: held[index]), 4, collate_fn=list)
    for samples in applied(loader, workers(2)):
        samples[1][0] += 1
    assert loader.dataset.held[5][0] == 1


@pytest.mark.parametrize(
    ("make", "step", "change"),
    [
        (lambda data: DistributedSampler(data, 1, 0), 0, lambda own: own.sampler.set_epoch(2)),
        (
            lambda _: WeightedRandomSampler([1] * 16, 16),
            0,
            lambda own: own.sampler.weights[4:].zero_(),
        ),
        (
            lambda _: SubsetRandomSampler(list(range(16))),
            2,
            lambda own: own.sampler.indices.reverse(),
        ),
        (RandomSampler, 2, lambda own: setattr(own, "batch_size", 5)),
    ],
)
def test_a_change_to_the_sampler_counts_as_it_would_have(make, step, change, applied):
    def batches(prepare):
        torch.manual_seed(0)
        loader = DataLoader(data := Holding(None), 2, sampler=make(data), in_order=False)
        epoch = iter(prepare(loader))
        first = list(islice(epoch, step))
        change(loader.batch_sampler)
        return [each.tolist() for each in (*first, *epoch, *loader)]

    assert batches(lambda loader: applied(loader, workers(2))) == batches(lambda loader: loader)
    assert ledger.fixes["loader"]


@pytest.mark.slow
def test_a_tokenizers_settings_are_watched_and_its_scratch_is_not(applied, capfd):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import DataCollatorWithPadding, PreTrainedTokenizerFast

    native = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
    native.pre_tokenizer = pre_tokenizers.Whitespace()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=native, pad_token="a")
    texts = Holding(wrapped, lambda held, n: held("b " * n, truncation=True, max_length=9))
    list(applied(DataLoader(texts, 4, collate_fn=DataCollatorWithPadding(wrapped)), workers(2)))
    assert "without" not in capfd.readouterr().err
    loader = DataLoader(Holding(native, lambda held, _: len(held.encode("b b b"))))
    assert next(batches := iter(applied(loader, workers(2)))) == 3
    native.enable_truncation(2)
    assert next(batches) == 2


def test_an_error_of_the_dataset_is_raised_where_it_was(applied):
    batches = iter(applied(DataLoader(Holding(0, lambda _, index: 1 // (index - 1))), workers(2)))
    assert next(batches) == -1
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert next(batches) == 1


@pytest.mark.slow
def test_ordinary_holdings_keep_their_workers(applied, capfd, tmp_path):
    import pandas

    np.save(tmp_path / "rows.npy", np.arange(100))
    frame = pandas.DataFrame({"name": list(map(str, range(100))), "label": range(100)})
    for held, read in (
        (frame, lambda held, index: len(held.iloc[index]["name"]) + held["label"][index]),
        (np.load(tmp_path / "rows.npy", mmap_mode="r"), lambda held, index: int(held[index])),
        ([(tmp_path / str(n), n) for n in range(100)], lambda held, i: len(str(held[i][0]))),
        ([torch.ones(n) for n in range(100)], lambda held, index: held[index].sum()),
        ({n: {"id": n} for n in range(100)}, lambda held, index: held.get(index)["id"]),
        (OmegaConf.create({"a": {"b": 2, "c": "${a.b}"}}), lambda held, index: held.a.c * index),
        (re.compile("a"), lambda held, index: len(held.findall("a" * index))),
    ):
        loader = DataLoader(Holding(held, read), 2)
        assert torch.cat(list(applied(loader, workers(2)))).equal(
            torch.cat(list(DataLoader(Holding(held, read), 2)))
        )
        assert capfd.readouterr().err in ("dlprof: loader runs with workers.\n", "")


def test_an_audit_finds_what_no_guard_sees(applied, capfd):
    loader = DataLoader(Holding(None, lambda *_: get_worker_info() is None), 1)
    assert torch.cat(list(applied(loader, workers(1))))[-8:].all()
    assert "WARNING: an audit found" in capfd.readouterr().err
    assert torch.cat(list(loader)).all()


def test_a_dataset_that_never_repeats_itself_raises_no_alarm(applied, capfd):
    loader = DataLoader(Holding(None, lambda *_: np.random.default_rng().random()), 1)
    assert len(list(applied(loader, workers(1)))) == 16
    assert "WARNING" not in capfd.readouterr().err and not ledger.audited


@pytest.mark.slow
@pytest.mark.parametrize("case", traps.CASES)
def test_audits_neither_change_a_batch_nor_raise_a_false_alarm(case, pictures, applied, capfd):
    def contents(loader):
        torch.manual_seed(0)
        return [[e for e, _ in pieces_of(each, 4)] for each in traps.batches(case, loader, 3)]

    loader = applied(traps.loader_of(case, pictures), "one_buffer", "uint8_images", "jpeg_rows")
    assert contents(loader) == contents(traps.loader_of(case, pictures))
    assert "WARNING" not in capfd.readouterr().err
    assert ledger.audited or case != "plain"


@pytest.mark.parametrize("fixes", [[workers(1), "uint8_images"], ["reduced_jpeg"]])
def test_images_pass_their_audits(fixes, pictures, applied, capfd):
    loader = applied(DataLoader(datasets.ImageFolder(pictures, traps.usual()), 1, True), *fixes)
    monitor = dlprof.monitor(loader)
    assert len(list(loader)) == monitor.metrics()["data/batches"] == 16
    assert ledger.audited and "without" not in capfd.readouterr().err


def test_images_are_not_put_off_for_code_that_asks_for_their_type(applied, capfd):
    loader = DataLoader(Holding(0, lambda held, _: type(held) is torch.Tensor), num_workers=1)
    iter(applied(loader, "uint8_images"))
    assert "without uint8_images: <lambda>() asks for" in capfd.readouterr().err


def test_kept_workers_do_not_miss_what_their_init_function_reads(applied):
    def init(_worker):
        random.seed(epoch)

    dataset = Holding(None, lambda *_: random.random())
    loader = DataLoader(dataset, 16, num_workers=1, worker_init_fn=init)
    epoch, draws = 0, []
    applied(loader, "keep_workers")
    for epoch in range(3):  # noqa: B007
        draws += next(iter(loader)).tolist()
    assert len(set(draws)) == 48


def test_workers_are_kept_while_the_script_holds_an_iterator_that_has_run_out(applied):
    loader = DataLoader(Holding(None, lambda *_: get_worker_info().id), 8, num_workers=1)
    first = iter(applied(loader, "keep_workers"))
    (worker,), _ = first._workers, (next(first), next(first))
    second = iter(loader)
    assert second._workers == [worker] and list(first) == [] and len(list(second)) == 2


@pytest.mark.slow
def test_spawned_workers_are_guarded_too(applied, monkeypatch, capfd):
    monkeypatch.setattr(
        torch.multiprocessing, "Process", multiprocessing.get_context("spawn").Process
    )
    for name in ("Queue", "Event"):
        monkeypatch.setattr(
            torch.multiprocessing, name, getattr(multiprocessing.get_context("spawn"), name)
        )
    labels = np.zeros(1 << 20)
    batches = iter(applied(DataLoader(Subset(labels, range(16))), workers(1)))
    assert not any(islice(batches, 8)) and batches._num_workers
    labels[8] = 1
    assert next(batches) == 1


@pytest.mark.slow
def test_ranks_under_ddp_get_their_own_data(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *loopback, PROGRAMS / "ranks.py", tmp_path]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("ran with workers") == 1
