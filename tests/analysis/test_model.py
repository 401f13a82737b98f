from dataclasses import replace

import pytest

from dlprof.analysis.model.costs import costs_of
from dlprof.analysis.model.predict import LoaderModel, simulate_dispatch
from dlprof.analysis.views import views
from dlprof.records.run import read_run

from support import unwrapped


def rate(makes, workers, prefetch=2, in_order=True, consumer_s=0.0):
    return simulate_dispatch(
        makes, workers, prefetch, in_order, consumer_s, lambda _: 1.0
    ).batches_per_s


def test_regular_batches_flow_as_fast_as_the_workers_or_the_step_allow():
    assert rate([0.1] * 400, workers=4) == pytest.approx(40, rel=0.02)
    assert rate([0.1] * 400, workers=4, consumer_s=0.05) == pytest.approx(20, rel=0.02)


def test_a_slow_batch_holds_the_others_up_unless_the_order_or_the_queue_gives_way():
    makes = [1.0 if n % 21 == 0 else 0.01 for n in range(420)]
    assert rate(makes, 4) * 1.5 < min(rate(makes, 4, prefetch=8), rate(makes, 4, in_order=False))


def model_of(directory):
    return LoaderModel(costs_of(next(views(read_run(directory)))))


def test_one_run_predicts_another_that_was_measured(stored):
    model, other = model_of(stored / "faulty/io_bound"), read_run(stored / "repaired/io_bound")
    setting = replace(model.measured, workers=other.select("loader")[0]["num_workers"])
    assert setting != model.measured
    assert model.predict(setting).samples_per_s == pytest.approx(
        other.summary["samples_per_s"], rel=0.15
    )


def test_workers_beyond_the_cores_add_memory_and_no_speed(stored):
    model = model_of(stored / "faulty/cpu_saturated")
    few, many, roomy = (
        model.predict(replace(model.measured, workers=workers, cores=cores, step_s=0))
        for workers, cores in ((4, 2), (16, 2), (16, 32))
    )
    assert many.samples_per_s == pytest.approx(few.samples_per_s, rel=0.05)
    assert many.peak_memory_bytes > few.peak_memory_bytes
    assert 7 < roomy.samples_per_s / few.samples_per_s < 10


def test_another_machine_is_labelled_as_an_extrapolation(stored, cli):
    keys = ["what_if.cores=64", "what_if.ranks=8", "what_if.step_time=0.08"]
    shown = unwrapped(cli("report", str(stored / "schema1/run"), *keys).stdout)
    assert "64 cores and 8 ranks at 80.0 ms a step need" in shown
    assert "This is an extrapolation. It assumes" in shown
    assert "What if (extrapolated)" in (stored / "schema1/run/report.html").read_text()
    assert cli("report", str(stored / "schema1/run"), "what_if.cores=-1").code == 2
