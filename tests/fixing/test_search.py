"""What a search says of its fixes is what its plan holds, whatever is replaced or goes wrong."""

from itertools import cycle
from types import SimpleNamespace

import pytest
from dlprof.workloads.fix.lab import LabError

from dlprof.analysis.sameness.recorded import Judgement
from dlprof.fixes import dump_fix, parse_fixes
from dlprof.fixes.settings import Workers
from dlprof.workloads.fix import search
from dlprof.workloads.fix.trials import FixGain, LoaderTrials, Step

from support import profile


@pytest.fixture
def searched(monkeypatch):
    """Every fix doubles the rate, and the tuner wants 5."""
    monkeypatch.setattr(search, "best_workers", lambda *_: Workers(5))

    def run(fix, size_bytes=0, workers=0, hangs_when_first=False, filling=2.0, risk=None, **more):
        def gain(before, after, is_first=False):
            if is_first and hangs_when_first:
                raise LabError("it hung")
            return more.get("gain") or FixGain(filling if is_first and before else 2.0, 0, 0)

        suggestion = {"fix": dump_fix(parse_fixes([fix])[0]), "title": "it", "about": "loader"}
        suggestion |= {"by_hand": None, "size_bytes": size_bytes}
        trials = SimpleNamespace(
            loader={"name": "loader", "num_workers": workers, "batches": 9, "places": {}},
            survey=lambda _: {
                "risk": risk,
                "candidates": [suggestion],
                "failures": more.get("failures", {}),
            },
            has_short_epochs=lambda _: False,
            timing=lambda *_, **__: None,
            gain=gain,
            sameness=lambda *_: Judgement("identical", 64),
        )
        view = SimpleNamespace(cores=2, local_ranks=1, loader={"loader": "loader"})
        found = search.LoaderSearch(
            trials, view, profile("io_bound"), "equivalent", lambda: True, print
        )
        found.run()
        kept = [each["name"] for each in found.records if each["kept"]]
        assert sorted(kept) == sorted(each.name for each in found.kept)
        return found

    return run


def test_a_fix_that_needs_workers_outlasts_a_change_of_their_number(searched):
    assert {each.name for each in searched("overlap").kept} == {"overlap", "workers"}


def test_workers_with_a_risk_are_timed_and_only_advised(searched):
    found = searched("jpeg_rows", risk="it holds an open file")
    advice = found.records[0]
    assert (advice["speedup"], advice["risk"]) == (2, "it holds an open file")
    assert [each.name for each in found.kept] == ["jpeg_rows"]


def test_a_cache_that_hangs_in_its_first_epoch_goes_and_the_rest_stays(searched):
    found = searched("cache", size_bytes=1, hangs_when_first=True)
    assert found.kept == [Workers(5)] and found.records[-1]["reason"] == "it hung"


def test_a_caches_gains_are_withdrawn_with_the_fixes_that_they_were_timed_with(searched):
    found = searched("cache", size_bytes=1, workers=1)
    assert found.cache["cache"]["later_speedup"] == 2
    found.drop([Workers(5)], "the batches were different")
    assert found.cache["cache"]["later_speedup"] is None


@pytest.mark.parametrize(("filling", "is_kept"), [(0.1, False), (0.5, True)])
def test_a_cache_must_repay_its_first_epoch_by_itself(searched, filling, is_kept):
    found = searched("cache", size_bytes=1, workers=1, filling=filling)
    assert bool(found.caches) == is_kept and Workers(5) in found.kept
    assert is_kept or "does not pay within 10 epochs" in found.records[-1]["reason"]


def test_a_fixs_own_error_is_reported(searched):
    record = searched("jpeg_rows", failures={"overlap": "KeyError: 3"}).records[0]
    assert (record["name"], record["kept"]) == ("overlap", False)
    assert "looking for it failed (KeyError: 3)" in record["reason"]


@pytest.mark.parametrize(
    ("fix", "gain", "is_kept"),
    [
        ("jpeg_rows", FixGain(1.06, 0, 0), True),
        ("jpeg_rows", FixGain(1.04, 0, 0), False),
        ("jpeg_rows", FixGain(1.0, 1 << 30, 1 << 31), False),
        ("shared_records", FixGain(0.97, 1 << 30, 1 << 31), True),
        ("shared_records", FixGain(0.9, 1 << 30, 1 << 31), False),
        ("shared_records", FixGain(1.0, 1 << 20, 1 << 21), False),
        ("shared_records", FixGain(1.0, 1 << 27, 1 << 31), False),
    ],
)
def test_a_fix_is_kept_for_5_percent_of_time_or_much_memory(searched, fix, gain, is_kept):
    assert (fix in [each.name for each in searched(fix, workers=1, gain=gain).kept]) == is_kept


@pytest.mark.parametrize(
    ("rates", "speedup", "pairs"),
    [([200], 2, 2), ([100], 1, 2), ([50], 0.5, 2), ([110], 1.1, 3), ([125, 80], 1, 5)],
)
def test_pairs_go_on_until_the_gain_is_clear(rates, speedup, pairs, monkeypatch):
    """The loader as written makes 100 batches a second."""
    monkeypatch.setattr("dlprof.workloads.fix.trials.COMPARISON_S", 1e9)
    timed, rates = [], cycle(rates)

    def timing(fixes, *_):
        timed.append(bool(fixes))
        return {"batches_per_s": next(rates) if fixes else 100, "worker_bytes": 0}

    trials = LoaderTrials(None, {"batches": None}, Step(0, 0), 1)
    trials.timing = timing
    assert trials.gain([], [Workers(2)]).speedup == pytest.approx(speedup, rel=0.05)
    assert timed == [False, True, True, False, False, True, True, False, False, True][: 2 * pairs]
