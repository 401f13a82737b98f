"""The search's decisions, on constructed timings."""

import math
import random
from types import SimpleNamespace

import pytest

from dlprof.analysis.blocks import BlockTime, block_time
from dlprof.analysis.sameness.recorded import Judgement
from dlprof.fixes import dump_fix, parse_fixes
from dlprof.fixes.settings import Workers
from dlprof.workloads.fix import search
from dlprof.workloads.fix.script import OutOfTime, TrialError
from dlprof.workloads.fix.trials import LoaderTrials, Timing
from dlprof.workloads.fix.tuning import WorkerSetting, best_workers

from support import profile


def doubling(names, _epoch):
    return 0.5 ** len(names)


class Constructed(LoaderTrials):
    """A batch takes `time(names of the fixes, epoch)`."""

    def __init__(self, fix, time, workers, risk=None, failures=None, held=None):
        loader = {"name": "loader", "num_workers": workers, "batches": 99, "places": {}}
        loader |= {"is_stream": False, "is_persistent": False, "prefetch_factor": None}
        loader["fingerprint"] = {"cores": 2}
        super().__init__(SimpleNamespace(is_protected=True), loader, profile(), 0, 1, 1)
        found = {"fix": dump_fix(parse_fixes([fix])[0]), "title": "it", "about": "loader"}
        found |= {"by_hand": None, "size_bytes": int(fix == "cache")}
        found["sample_bytes"] = 1 if fix == "cache" else None
        self.survey = lambda: {"risk": risk, "candidates": [found], "failures": failures or {}}
        self.sameness = lambda *_: Judgement("identical", 64)
        self.time, self.held, self.blocks = time, held or (0, 0), []

    def _block(self, fixes, epoch, _seconds, is_guarded, is_alone):
        names = [each.name for each in fixes]
        self.blocks += [] if is_alone else [names]
        held = self.held["shared_records" in names]
        return Timing(BlockTime(self.time(names, epoch), 0.001, 0), held)


@pytest.fixture
def searched(monkeypatch):
    def run(fix, time=doubling, workers=1, tuned=None, **more):
        monkeypatch.setattr(search, "best_workers", lambda *_: tuned and WorkerSetting(tuned))
        found = search.LoaderSearch(Constructed(fix, time, workers, **more), "equivalent", id)
        found.run()
        if found.kept:
            found.confirm()
        kept = [each["name"] for each in found.records if each["kept"]]
        assert sorted(kept) == sorted(each.name for each in found.kept)
        return found

    return run


def test_a_fix_that_needs_workers_outlasts_a_change_of_their_number(searched):
    def time(names, _):
        return 0.5 ** len(names) / (1 + ("workers" in names and next(late, 1)))

    late = iter([0] * 3)  # the blocks with the first number of workers
    kept = searched("overlap", time, workers=0, tuned=5).kept
    assert [each.name for each in kept] == ["overlap", "workers"]


def test_workers_with_a_risk_are_timed_and_only_advised(searched):
    found = searched("jpeg_rows", workers=0, tuned=5, risk="it holds an open file")
    advice = found.records[0]
    assert (advice["speedup"], advice["risk"]) == (pytest.approx(2), "it holds an open file")
    assert [each.name for each in found.kept] == ["jpeg_rows"]


def test_a_cache_that_hangs_in_its_first_epoch_goes_and_the_rest_stays(searched):
    def time(names, epoch):
        if "cache" in names and epoch == "first":
            raise TrialError("it hung")
        return doubling(names, epoch)

    found = searched("cache", time, tuned=5)
    assert found.kept == [Workers(5)] and found.records[-1]["reason"] == "it hung"


@pytest.mark.parametrize(("filling_s", "is_kept"), [(10, False), (2, True)])
def test_a_cache_must_repay_its_first_epoch(searched, filling_s, is_kept):
    found = searched(
        "cache", lambda names, e: 1 if not names else 0.5 if e == "later" else filling_s
    )
    (record,) = found.records
    assert record["kept"] == is_kept and record["speedup"] == pytest.approx(10 / (filling_s + 4.5))
    assert is_kept or "does not pay within 10 epochs" in record["reason"]
    assert record["cache"]["later_speedup"] == (pytest.approx(2) if is_kept else None)


def test_a_fixs_own_error_is_reported(searched):
    record = searched("jpeg_rows", failures={"overlap": "KeyError: 3"}).records[0]
    assert (record["name"], record["kept"]) == ("overlap", False)
    assert "looking for it failed (KeyError: 3)" in record["reason"]


@pytest.mark.parametrize(
    ("fix", "gain", "held", "is_kept"),
    [
        ("jpeg_rows", 1.06, None, True),
        ("jpeg_rows", 1.04, None, False),
        ("shared_records", 0.97, (2 << 30, 1 << 30), True),
        ("shared_records", 0.9, (2 << 30, 1 << 30), False),
        ("shared_records", 1.0, (2 << 20, 1 << 20), False),
        ("shared_records", 1.0, (16 << 27, 15 << 27), False),
    ],
)
def test_a_fix_is_kept_for_5_percent_of_time_or_much_memory(searched, fix, gain, held, is_kept):
    found = searched(fix, lambda names, _: 1 / gain if names else 1, held=held)
    assert bool(found.kept) == is_kept


@pytest.mark.parametrize(("gain", "blocks"), [(0.5, 0), (0.97, 2), (2, 2 + 4)])
def test_the_loop_gives_a_fix_no_more_blocks_than_it_takes_to_judge_it(searched, gain, blocks):
    found = searched("jpeg_rows", lambda names, _: 1 / gain if names else 1)
    assert found.trials.blocks.count(["jpeg_rows"]) == blocks


def test_a_gain_that_does_not_come_again_is_not_kept(searched):
    lucky = iter([0.5] * 3)
    found = searched("jpeg_rows", lambda names, _: next(lucky, 1.03) if names else 1)
    assert not found.kept and "timed again, it showed no gain" in found.records[0]["reason"]


@pytest.mark.parametrize(("again_s", "is_kept"), [(1.03, False), (0.8, True)])
def test_a_confirmation_that_is_cut_short_still_counts(again_s, is_kept):
    def time(names, _):
        if names and (batch_s := next(times, None)) is None:
            raise OutOfTime
        return batch_s if names else 1

    times = iter([0.5] * 3 + [again_s] * 2)
    found = search.LoaderSearch(Constructed("jpeg_rows", time, 0), "equivalent", id)
    found.tune = lambda _: None
    found.run()
    with pytest.raises(OutOfTime):
        found.confirm()
    assert bool(found.kept) == is_kept and found.tentative.speedup == pytest.approx(1 / again_s)


def test_nothing_is_tried_once_the_loop_no_longer_waits(searched):
    found = searched("jpeg_rows", lambda names, _: 0.001 if names else 1, tuned=4)
    assert "no longer waits" in found.records[-1]["reason"] and found.kept == [Workers(4)]


@pytest.mark.parametrize(("gain", "kept"), [(1, range(3)), (1.3, range(190, 201))])
def test_noise_is_seldom_taken_for_a_gain_and_seldom_hides_one(searched, gain, kept):
    draws = random.Random(0)

    def time(names, _):
        return math.exp(draws.gauss(0, 0.08)) / (gain if names else 1)

    assert sum(bool(searched("jpeg_rows", time).kept) for _ in range(200)) in kept


@pytest.mark.parametrize(
    ("start", "cores", "making_s", "is_waiting", "expected"),
    [
        (0, 8, 0.035, False, 6),  # as many as keep up, with one to spare
        (1, 4, 1.0, False, 4),
        (2, 2, 1.0, False, None),
        (1, 2, 0.08, True, 8),  # beyond the cores, while that helps
        (8, 8, 0.01, False, None),
    ],
)
def test_the_choice_of_workers(start, cores, making_s, is_waiting, expected):
    def time(setting):
        at_work = setting.workers if is_waiting else min(setting.workers, cores)
        batch_s = max(0.01, making_s / at_work) if at_work else making_s + 0.01
        return Timing(BlockTime(batch_s, 0.01, 0), 0, 0 if is_waiting else making_s / batch_s)

    assert best_workers(time, start, cores, None) == (expected and WorkerSetting(expected))


@pytest.mark.parametrize("luck", [0.5, 2])
def test_one_blocks_luck_neither_leaves_cores_idle_nor_crowds_them(luck):
    def time(setting):
        batch_s = luck**setting.workers / max(1, min(setting.workers, 2))
        return Timing(BlockTime(batch_s, 0.001, 0), 0, min(setting.workers, 2))

    assert best_workers(time, 0, 2, None) == WorkerSetting(2)


@pytest.mark.parametrize(("batches", "expected"), [(1, None), (4, None), (6, WorkerSetting(6))])
def test_no_more_workers_are_tried_than_an_epoch_has_batches(batches, expected):
    def time(setting):
        return Timing(BlockTime(1 / max(0.5, setting.workers), 0.001, 0), 0)

    assert best_workers(time, 4, 16, None, batches) == expected


@pytest.mark.parametrize(("handover_s", "first"), [(0.4, "uint8_images"), (0.01, "cache")])
def test_a_costly_handover_is_mended_before_a_cache_is_tried(monkeypatch, handover_s, first):
    monkeypatch.setattr(search, "best_workers", lambda *_: None)
    trials, other = (Constructed(fix, doubling, 2) for fix in ("cache", "uint8_images"))
    both = trials.survey() | {"candidates": [e.survey()["candidates"][0] for e in (trials, other)]}
    trials.survey = lambda: both
    (found := search.LoaderSearch(trials, "equivalent", id, handover_s=handover_s)).run()
    assert (found.records[0]["name"], len(found.kept)) == (first, 2)


def test_workers_are_added_only_while_they_fit_in_memory(monkeypatch):
    monkeypatch.setattr("dlprof.workloads.fix.tuning.usable_memory", lambda: 12 << 30)

    def time(setting):
        return Timing(BlockTime(1 / setting.workers, 0.001, 0), setting.workers << 30)

    assert best_workers(time, 1, 64, None) == WorkerSetting(6)


def rows(*epochs, step_s=0.01):
    return [(nth, wait_s, step_s) for waits in epochs for nth, wait_s in enumerate(waits)]


@pytest.mark.parametrize(
    ("block", "length", "expected_s"),
    [
        (rows([5, 0, 0.08, 0, 0.08, 0, 0.08]), None, 0.05),  # no warm-up, and no half round
        (rows([1.08, 0, 0.08, 0]), 100, 0.05 + 1 / 100),
        (rows([9, 0], [0.58, 0, 0.08, 0]), 100, 0.05 + 0.5 / 100),  # its workers were kept
        (rows([9, 0], [7], [1.08, 0, 0.08, 0]), 100, 0.05 + 1 / 100),  # the script ended one
        (rows([9], [0.3, 0], [0.3, 0], [7]), 100, 0.16),  # it ends each after two batches
        (rows([9, 0, 0], [0.3, 0, 0], [0.6, 0, 0]), 3, 0.16),
        (rows([9], [0.3, 0, 0], [7]), 3, 0.11),
        ([*rows([1, 0, 0.04]), (3, 0.04, 30.0), (4, 0.04, None), (5, 0.04, 0.01)], None, 0.05),
    ],
)
def test_a_blocks_time_is_that_of_a_whole_epoch(block, length, expected_s):
    assert block_time(block, 2, 2, length).batch_s == pytest.approx(expected_s)


def test_a_block_of_nothing_but_warm_ups_has_no_time():
    assert block_time(rows([1, 0], [1, 0, 0]), 2, 2, 100) is None


def test_a_wait_for_the_gpus_backlog_is_no_pause():
    block = [*rows([0] * 11, step_s=0.001), (11, 0, 0.991)]
    assert block_time(block, 2, 2, None, watched_step_s=0.1).batch_s == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("batch_s", "workers", "length", "expected"),
    [(0.01, 2, 999, 4 + 70), (1, 2, 999, 4 + 6), (1, 8, 999, 16 + 16), (0.01, 2, 35, 3 * 35)],
)
def test_a_blocks_length_follows_the_step_and_the_queue(batch_s, workers, length, expected):
    timed = Constructed("jpeg_rows", None, workers)
    timed.watched_s, timed.loader["batches"] = batch_s, length
    assert timed._block_length([], "first", 0.7, 2 * workers) == (expected, None)
