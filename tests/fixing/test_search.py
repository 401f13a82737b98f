"""What a search says of its fixes is what its plan holds, whatever is replaced or goes wrong."""

from types import SimpleNamespace

import pytest

from dlprof.analysis.sameness.recorded import Judgement
from dlprof.fixes import parsed, spelled
from dlprof.fixes.workers import Workers
from dlprof.workloads.fix import search
from dlprof.workloads.fix.lab import Problem
from dlprof.workloads.fix.trials import Gain


@pytest.fixture
def searched(monkeypatch):
    """Every fix doubles the rate, and the tuner wants 5."""
    monkeypatch.setattr(search, "best_workers", lambda *_: Workers(5))

    def run(fix, size_bytes=0, workers=0, hangs_when_first=False, filling=2.0, risk=None):
        def gain(before, after, is_first=False):
            if is_first and hangs_when_first:
                raise Problem("it hung")
            return Gain(filling if is_first and before else 2.0, 0, 0)

        suggestion = {"fix": spelled(parsed([fix])[0]), "title": "it", "about": "loader"}
        suggestion |= {"by_hand": None, "size_bytes": size_bytes}
        trials = SimpleNamespace(
            loader={"name": "loader", "num_workers": workers, "batches": 9, "places": {}},
            survey=lambda: {"risk": risk, "suggestions": [suggestion]},
            timing=lambda *_, **__: None,
            gain=gain,
            sameness=lambda *_: Judgement("identical", 64),
        )
        view = SimpleNamespace(cores=2, local_ranks=1, loader={"loader": "loader"})
        found = search.LoaderSearch(
            trials, view, {"io_bound"}, "equivalent", None, 10, lambda: True, print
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
