import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlprof.analysis.interval import mean_interval, rate_interval, student_t
from dlprof.analysis.result import combine_repeats
from dlprof.analysis.steady import Estimate, decide_stop, estimate
from dlprof.config.sections import Measure
from dlprof.records import select
from dlprof.records.run import fill_missing
from dlprof.supervisor.aggregate.measurement import BURST_S
from dlprof.supervisor.aggregate.probe_totals import ProbeTotals

from simulation import long_run_rate, result_of, simulate, stalling


def constant(seconds):
    return lambda _: seconds


def slow_first(seconds):
    return lambda batch: seconds if batch else 3.0


@given(
    workers=st.sampled_from([0, 1, 2, 4, 8]),
    prefetch=st.integers(1, 6),
    make_s=st.floats(0.02, 0.5),
    step_s=st.sampled_from([0.0, 0.01, 0.05]),
    boot_s=st.sampled_from([0.0, 2.0]),
    length=st.sampled_from([None, 150]),
)
def test_the_rate_of_a_regular_pipeline_is_exact(workers, prefetch, make_s, step_s, boot_s, length):
    shape = {"workers": workers, "prefetch": prefetch, "boot_s": boot_s, "length": length}
    result = result_of(simulate(constant(make_s), constant(step_s), **shape))
    period = max(make_s / workers, step_s) if workers else make_s + step_s
    assert result["samples_per_s"] == pytest.approx(8 / period, rel=0.01)
    assert result["wait_share"] == pytest.approx(1 - step_s / period, abs=0.01)


def test_a_slowly_draining_backlog_is_waited_out():
    result = result_of(simulate(constant(0.46), slow_first(0.05), workers=8, prefetch=4))
    assert result["steady"]
    assert result["samples_per_s"] / 8 == pytest.approx(17.39, rel=0.002)
    assert result["wait_share"] == pytest.approx(0.13, abs=0.005)


def test_while_a_backlog_drains_the_rate_is_what_was_produced():
    records = simulate(constant(0.46), slow_first(0.05), workers=8, prefetch=8, max_seconds=4)
    result = result_of(records)
    assert not result["steady"]
    assert result["samples_per_s"] / 8 == pytest.approx(17.39, rel=0.02)
    assert result["wait_share"] == pytest.approx(0.13, abs=0.02)
    assert "draining" in select(records, "note", code="not_steady")[0]["message"]


def test_a_drain_of_less_than_one_batch_is_seen():
    result = result_of(simulate(constant(0.206), slow_first(0.2), workers=1, prefetch=4))
    assert result["samples_per_s"] / 8 == pytest.approx(1 / 0.206, rel=0.005)


def test_short_epochs_are_joined_without_their_ramps_and_tails():
    records = simulate(constant(0.1), workers=4, length=40, boot_s=0.3)
    assert len(select(records, "epoch")) > 3
    assert result_of(records)["steady"]
    assert result_of(records)["samples_per_s"] == pytest.approx(320, rel=0.001)


def test_a_dataset_too_small_to_settle_says_so_and_gives_whole_epochs():
    records = simulate(constant(0.1), workers=4, length=8, boot_s=0.2)
    result = result_of(records)
    assert (result["steady"], result["stop_reason"]) == (False, "too_small")
    assert result["samples_per_s"] == pytest.approx(64 / (0.8 + 0.2), rel=0.01)
    assert "too small" in select(records, "note")[0]["message"]


def test_a_run_is_never_precise_on_a_handful_of_rounds():
    result = result_of(simulate(constant(2.0), workers=2))
    assert result["stop_reason"] == "max_seconds"
    assert result["blocks"] < 20


def test_a_noisy_run_stops_at_the_time_limit_and_says_so():
    records = simulate(stalling(0, 0.02, 0.05, 0.3), workers=1, max_seconds=6)
    assert result_of(records)["stop_reason"] == "max_seconds"
    assert result_of(records)["measured_s"] == pytest.approx(6, abs=0.8)
    assert select(records, "note", code="imprecise")


def test_drift_is_noted_only_where_the_rate_moves():
    slowing = simulate(lambda batch: 0.02 + batch * 1e-4, workers=1, max_seconds=6)
    assert "slower" in select(slowing, "note", code="drift")[0]["message"]
    assert not select(simulate(stalling(0, 0.02, 0, 0), workers=1), "note")


@pytest.mark.exhaustive
def test_the_interval_covers_the_truth_despite_rare_stalls():
    shape = (0.02, 0.02, 0.2)
    truth = long_run_rate(stalling(99, *shape), workers=2, batches=100_000)
    runs = (result_of(simulate(stalling(seed, *shape), workers=2)) for seed in range(30))
    assert sum(low <= truth <= high for low, high in (r["samples_per_s_ci95"] for r in runs)) >= 27


def test_records_stay_bounded_and_still_cover_every_batch():
    def run(length):
        return simulate(constant(0.01), workers=2, length=length, epochs=1, poll_s=5)

    short, long = run(20_000), run(200_000)
    assert len(long) < 1.2 * len(short)
    assert sum(window["batches"] for window in select(long, "window")) == 200_000


def test_thousands_of_epochs_share_windows_and_records():
    records = simulate(constant(0.01), workers=0, length=3, epochs=3000)
    assert len(select(records, "window")) < 1000
    assert len(select(records, "epoch")) < 1100
    assert result_of(records)["batches"] == 9000
    assert result_of(records)["samples_per_s"] == pytest.approx(800, rel=0.01)


def test_percentiles_are_within_one_percent():
    result = result_of(simulate(lambda n: 0.01 * (1 + n % 100), workers=0, length=1001, epochs=1))
    for percent in (1, 5, 50, 95, 99):
        assert result[f"wait_p{percent}_s"] == pytest.approx(0.01 * percent, rel=0.012)
    assert result["wait_std_s"] == pytest.approx(0.289, rel=0.01)
    assert result["step_mean_s"] is None


@pytest.mark.parametrize(("degrees", "value"), [(1, 12.706), (5, 2.571), (10, 2.228), (23, 2.069)])
def test_students_t(degrees, value):
    assert student_t(degrees) == pytest.approx(value, rel=0.002)


def test_one_block_has_no_interval():
    assert rate_interval([8], [0.1]) is None
    assert mean_interval([5.0]) is None


def test_repeats_widen_the_interval_to_the_noise_between_them():
    repeats = [
        fill_missing({"kind": "result", "samples_per_s": rate, "steady": True})
        | {"samples_per_s_ci95": [rate - 1, rate + 1]}
        for rate in (90, 100, 110)
    ]
    combined = combine_repeats(repeats)
    assert combined["samples_per_s"] == 100
    assert combined["samples_per_s_ci95"] == pytest.approx([75.2, 124.8], abs=0.1)


@pytest.mark.parametrize(
    ("seconds", "activity"),
    [
        ([], "warming up"),
        ([0.1] * 25, "measuring"),
        ([1.0] * 7, "measuring round 7 of 20"),
        ([0.02, 0.02, 0.02, 0.02, 1.0] * 5, "measuring for longer, as the rate varies"),
    ],
)
def test_progress_says_what_a_measurement_waits_for(seconds, activity):
    blocks = [{"samples": 8, "duration_s": each} for each in seconds]
    ranks = [Estimate("steady" if blocks else "nothing", blocks)]
    assert decide_stop(ranks, sum(seconds), 0, Measure()).activity == activity


def test_line_sampling_that_cannot_work_is_given_up_early(monkeypatch):
    monkeypatch.setattr(ProbeTotals, "is_probed", True)
    monkeypatch.setattr(ProbeTotals, "records", lambda *_, **__: [])
    records = simulate(constant(0.1), workers=2, length=1, probes=True)
    sampling = select(records, "window", phase="sampling")
    assert sum(window["duration_s"] for window in sampling) == pytest.approx(BURST_S, abs=0.3)


@pytest.mark.parametrize(("busy_s", "drained_s"), [(0.05, 0), (1.5, 0.25)])
def test_a_falling_lead_is_a_backlog_only_if_the_workers_are_busy(busy_s, drained_s):
    window = {"phase": "body", "epoch": 0, "samples": 8, "duration_s": 1.25}
    window |= {"lead_start_s": 1.5, "lead_end_s": 1.25, "worker_busy_s": [busy_s]}
    assert estimate([window], []).drained_s == drained_s
