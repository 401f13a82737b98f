"""Stalls and drift: found among constructed batches, and named in a real run."""

from types import SimpleNamespace

import numpy as np
import pytest

from dlprof.analysis.drift import drift
from dlprof.supervisor.aggregate.long_waits import LongWaits
from dlprof.supervisor.aggregate.trend import MOST_PERIODS, Trend
from dlprof.wire import journal as column

from support import TESTS, unwrapped
from watched_runs import watch

JOB = TESTS.parent / "scripts" / "pipelines" / "long_job.py"


def feed(handler, batches, workers=2):
    """Each batch is its wait, its step, its time in the making, and its stages."""
    handler.handle({"event": "pipeline", "rank": 0, "workers": workers})
    now = 0.0
    for number, (wait, step, making, stages) in enumerate(batches):
        row = np.full((1, len(column.COLUMNS)), column.NONE)
        moments = {column.ASKED: now, column.ARRIVED: now + wait, column.DONE: now + wait + step}
        moments |= {column.MAKING: now + wait - making, column.MADE: now + wait, column.STEP: step}
        row[0, list(moments)] = [round(1e9 * each) for each in moments.values()]
        row[0, column.WORKER] = number % workers
        handler.handle({"event": "rows", "rank": 0, "rows": row})
        timed = [([name], round(1e9 * each), 0, 1) for name, each in stages.items()]
        own = {"stages": timed, "amounts": {"samples": 1}, "is_first": False, "time_s": now}
        handler.handle({"event": "stages", "rank": 0, **own})
        now += wait + step
    return handler.records()


def stalling(is_stall, count=600, seconds=lambda number: 2.0):
    usual = (0.01, 0.1, 0.2, {})
    return ((seconds(n), 0.1, 2.2, {}) if is_stall(n) else usual for n in range(count))


def test_stalls_at_each_shard_recur_and_scattered_ones_do_not():
    (shards,) = feed(LongWaits(lambda _: None), stalling(lambda n: n % 100 in (50, 51)))
    assert (shards["count"], shards["period_batches"]) == (12, 100)
    (others,) = feed(LongWaits(lambda _: None), stalling(lambda n: n in (20, 64, 300, 333, 590)))
    assert (others["count"], others["period_s"]) == (5, None)


def test_the_rounds_of_slow_workers_and_an_epochs_start_are_no_stalls():
    rounds = ((4.0 if n % 8 == 0 else 0.001, 0.01, 4.0, {}) for n in range(200))
    assert feed(LongWaits(lambda _: None), rounds, workers=8) == []
    assert feed(LongWaits(lambda _: None), stalling(lambda n: n == 0)) == []


def test_ever_worse_stalls_take_bounded_room():
    written = []
    batches = stalling(lambda n: n % 10 == 9, 10_000, lambda number: 2 + number / 10_000)
    (found,) = feed(LongWaits(written.append), batches)
    assert found["count"] == 1000 and len(written) < 120
    assert max(each["duration_s"] for each in written) > 3 / 1.1


def drift_of(batches):
    (trend,) = feed(Trend(), batches)
    assert len(trend["periods"]) <= MOST_PERIODS
    return drift(SimpleNamespace(one=lambda _: trend))


def run_of(read=lambda share: 1, step=lambda share: 1, is_felt=True):
    noise = np.random.default_rng(0).uniform(0.9, 1.1, 3000)
    for number, factor in enumerate(noise):
        stages = {"read": 0.1 * read(number / 3000) * factor, "decode": 0.1 * factor}
        stages |= {"rare": 0.1} if number == 1000 else {}
        yield sum(stages.values()) if is_felt else 0, 0.1 * step(number / 3000), 0.2, stages


def test_a_run_that_slows_down_says_when_and_what_grew():
    assert drift_of(run_of()) is None
    slow = drift_of(run_of(read=lambda share: 1 + share))
    assert "gradually" in slow.message and "stage 'read' grew from 1" in slow.message
    sudden = drift_of(run_of(read=lambda share: 3 if share > 0.5 else 1))
    assert sudden.batch.is_sudden and sudden.batch.since_s == pytest.approx(450, abs=32)
    assert "step itself" in drift_of(run_of(step=lambda share: 1 + 2 * share)).message
    hidden = drift_of(run_of(read=lambda share: 1 + share, is_felt=False))
    assert "does not feel it yet" in hidden.message


@pytest.mark.slow
@pytest.mark.table
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stall_is_named_with_its_sample_and_line(workers, tmp_path):
    flags = "--batches=120", "--stall=803", "--stall-seconds=5", f"--workers={workers}"
    done = watch(tmp_path / "out", JOB, *flags)
    stall = next(each for each in done.records("long_wait") if each["sample"] == "803")
    assert stall["batch"] == 100 and "the planted stall" in stall["path"][-1]["source"]
    assert "sample 803" in unwrapped(done.stderr) + (done.out / "report.html").read_text()
