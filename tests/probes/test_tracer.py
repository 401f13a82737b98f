"""The tracer, with the totals that the supervisor makes of its reports."""

import gc
import io
import random
import sys
import time
import weakref

import numpy as np
import pytest
import torch

from dlprof.instrument.core.source import frame_at
from dlprof.instrument.objects.digests import digest
from dlprof.instrument.worker import tracer
from dlprof.supervisor.aggregate.code_totals import PathTotals
from dlprof.system.procfs import ThreadCounter

SAMPLES = 12
TABLE = {"pad": 0}


@pytest.fixture(autouse=True)
def without_a_budget(monkeypatch):
    monkeypatch.setattr(tracer, "BUDGET_NS", 10**15)


def slowly(value):
    time.sleep(2 * tracer.SLOW_NS / 1e9)
    return value


def trace(read):
    samples, index = [], 0
    own = tracer.Tracer(None, lambda: index, ThreadCounter("io"))
    own.start()
    try:
        for index in range(SAMPLES):
            samples.append(read(index))
    finally:
        sys.settrace(None)
    return own.report(0, SAMPLES), samples


def first_line(read):
    """Its record, as if all the time had been sampled there."""
    totals, frame = PathTotals(), frame_at(read.__code__, read.__code__.co_firstlineno + 1)
    totals.add_trace(trace(read)[0])
    totals.add_paths("making", [([frame], None, 1.0)])
    lines = [each for each in totals.records() if each["kind"] == "traced_line"]
    own = [each for each in lines if each["frames"] == [frame]]
    (line,) = (each for each in own if each["call"] is None)
    return line | {"repeats": next(filter(None, (each["repeats"] for each in [line, *own])), None)}


def same_array(index):
    bank = slowly(np.arange(1000))
    return bank[index]


def same_lookup(index):
    pad = slowly(TABLE)["pad"]
    return pad + index


def new_client(index):
    client = storage_client("bucket")
    return client, index


def storage_client(name):
    return slowly(object())


def random_background(index):
    background = load_background("folder")
    return background, index


def load_background(folder):
    return slowly(random.choice([object(), object()]))


def alike_replies(index):
    reply = slowly(io.BytesIO(bytes(range(11, 255)) * 4).readline())
    return reply, index


def two_arrays(index):
    calendar = slowly(np.arange(10_000) + index % 2)
    return calendar[index]


def other_array(index):
    noise = slowly(np.random.default_rng(index).random(10_000))
    return noise[0]


def same_label_by_chance(index):
    label = slowly(index // 100)
    return label + 1


def blank_canvas(index):
    canvas = slowly(np.zeros(10_000))
    return canvas[index]


@pytest.mark.parametrize(
    ("read", "repeats"),
    [
        (same_array, "result"),
        (same_lookup, "result"),
        (new_client, "setup"),
        (two_arrays, "few_results"),
        (random_background, None),
        (alike_replies, None),
        (other_array, None),
        (same_label_by_chance, None),
        (blank_canvas, None),
    ],
)
def test_only_work_that_could_be_done_once_is_said_to_repeat(read, repeats):
    line = first_line(read)
    assert (line["repeats"], line["compared"], line["runs"]) == (repeats, SAMPLES, 1)


def test_a_line_has_the_bytes_that_it_reads_and_makes(tmp_path):
    np.save(path := tmp_path / "rows.npy", np.random.default_rng(0).random((100, 1000)))

    def read(index):
        rows = slowly(np.load(path))
        return rows[index]

    line = first_line(read)
    assert line["made_bytes"] == 800_000
    assert line["read_bytes"] == pytest.approx(800_000, abs=2 * io.DEFAULT_BUFFER_SIZE)


def test_a_view_is_traced_to_its_line_with_its_storage():
    def read(index):
        frames = torch.zeros(100_000)[:10]
        return frames + index

    assert first_line(read)["storage_bytes"] == 400_000


def test_lines_are_counted_for_each_sample():
    def read(index):
        for _ in range(25):
            index += 1

    runs = {line["frames"][-1]["source"]: line["runs"] for line in trace(read)[0]["lines"]}
    assert runs["index += 1"] == 25 * SAMPLES


def test_traced_code_runs_as_it_would():
    def read(index):
        total, freed = 0, []

        def add(amount):
            nonlocal total
            total += amount

        tensor = slowly(torch.arange(4.0))
        weakref.finalize(tensor, freed.append, True)
        tensor.resize_(8)
        del tensor
        was_freed = bool(freed)
        for number in (slowly(n) for n in range(index)):
            add(number)
        try:
            raise KeyError(total)
        except KeyError as error:
            return error.args, was_freed

    def resizes(index):
        rows = slowly(np.arange(4))
        rows.resize(max(8, index))  # refused if anything else refers to it
        return len(rows)

    gc.disable()
    try:
        for each in (read, resizes):
            assert trace(each)[1] == list(map(each, range(SAMPLES)))
    finally:
        gc.enable()


def test_another_threads_write_is_not_undone(monkeypatch):
    version, arguments = 0, tracer._arguments

    def load_row(index):
        return version + index

    def meanwhile(frame):
        nonlocal version
        checksum = arguments(frame)
        version += 1
        return checksum

    monkeypatch.setattr(tracer, "_arguments", meanwhile)
    monkeypatch.setattr(tracer, "SLOW_NS", 0)
    trace(lambda index: load_row(index))
    assert version == SAMPLES


def test_a_generator_frees_what_it_deletes_once_the_trace_is_over():
    def stream():
        shard = np.zeros(4)
        watched = weakref.ref(shard)
        yield from range(SAMPLES)
        del shard
        yield watched()

    samples = stream()
    trace(lambda _: next(samples))
    assert next(samples) is None


@pytest.mark.filterwarnings("error")
def test_a_complex_tensor_is_compared_without_a_warning():
    assert digest(torch.fft.fft(torch.arange(8.0))).checksum


@pytest.mark.parametrize(("seconds", "sampled_on"), [((0.01, 1e-6), 1), ((0.01, 0.01), 2)])
def test_a_sample_goes_back_to_the_line_that_held_the_gil(seconds, sampled_on):
    start = same_array.__code__.co_firstlineno
    frames = [frame_at(same_array.__code__, start + nth) for nth in (1, 2)]
    event = trace(same_array)[0]
    for line in (each for each in event["lines"] if len(each["frames"]) == 1):
        line["took"] = SAMPLES * 1e9 * seconds[frames.index(line["frames"][0])]
    totals = PathTotals()
    totals.add_trace(event)
    totals.add_paths("making", [([frames[1]], None, 1.0)])
    totals.move_late_samples(sample_s=0.01)
    assert totals.records()[0]["frames"][0]["line"] == start + sampled_on


def cut_off_in_its_second_line(index):
    image = slowly(index)
    return exhaust_the_budget(image)


def exhaust_the_budget(value):
    sys.gettrace().spend(tracer.BUDGET_NS)
    return value


def test_a_line_that_the_trace_was_cut_off_in_keeps_its_samples():
    code, totals = cut_off_in_its_second_line.__code__, PathTotals()
    own = tracer.Tracer(None, lambda: 0, ThreadCounter("io"))
    own.start()
    cut_off_in_its_second_line(0)
    totals.add_trace(own.report(0, 1))
    totals.add_paths("making", [([frame_at(code, code.co_firstlineno + 2)], None, 1.0)])
    assert totals.move_late_samples(sample_s=2 * tracer.SLOW_NS / 1e9) == {}
