"""The paired engine, on made-up runs and on recorded noise."""

import math
import random
from collections import Counter

import pytest

from dlprof.analysis.interval import student_t
from dlprof.analysis.pairs import TimedRun, estimate_speedup
from dlprof.analysis.proof import speed_clause
from dlprof.workloads.paired import in_pairs

import replays


def comparison(measure, most=12):
    return list(in_pairs(measure, lambda pairs: pairs < most))[-1]


def noisy(speedup, noise, chance):
    return lambda side, _: TimedRun(
        chance.lognormvariate(0, noise) * (speedup if side == "B" else 1)
    )


@pytest.mark.parametrize(
    ("speedup", "noise", "outcome", "words"),
    [
        (2.4, 0.01, "faster", "B is 2.4x faster (2."),
        (1 / 1.2, 0.01, "slower", "x slower (1."),
        (1.0, 0.005, "level", "B is level with A (0.9"),
        (1.0, 0.3, "undecided", "B's speed is undecided (0."),
    ],
)
def test_the_outcomes(speedup, noise, outcome, words):
    found = comparison(noisy(speedup, noise, random.Random(1)))
    assert found.outcome == outcome
    assert found.interval[0] < speedup < found.interval[1]
    assert (found.pairs == 12) == (outcome == "undecided")
    assert words in speed_clause(found)


@pytest.mark.parametrize("most", [4, 30])
def test_looking_after_every_pair_keeps_the_confidence(most):
    chance = random.Random(0)
    outcomes = Counter(comparison(noisy(1, 0.15, chance), most).outcome for _ in range(1500))
    assert 0.01 < (outcomes["faster"] + outcomes["slower"]) / 1500 <= 0.05


def test_a_change_of_the_margin_is_seldom_called_level():
    chance = random.Random(0)
    outcomes = Counter(comparison(noisy(1.051, 0.02, chance), 20).outcome for _ in range(500))
    assert outcomes["level"] / 500 <= 0.025


def test_a_small_change_that_few_pairs_agree_on_does_not_end_them():
    found = comparison(lambda side, _: TimedRun(104.5 if side == "B" else 100))
    assert (found.outcome, found.pairs) == ("faster", 12)


def test_a_steady_drift_falls_on_both():
    runs = iter(range(100))
    assert comparison(lambda *_: TimedRun(1.06 ** next(runs)), most=4).speedup == pytest.approx(1)


@pytest.mark.parametrize(("busy_b", "speedup"), [(1.0, 1.5), (2.0, 1.5 * 0.8)])
def test_slow_cores_are_taken_out_unless_b_may_have_slowed_them(busy_b, speedup):
    speeds = [0.8 * math.exp(drift) for drift in (-0.3, 0.3, -0.1, 0.1, -0.2, 0.2)]
    pairs = [(TimedRun(100, 1, 1), TimedRun(150 * speed, speed, busy_b)) for speed in speeds]
    assert estimate_speedup(pairs, is_last=True).speedup == pytest.approx(speedup)


def test_restarts_count_only_if_every_run_has_shown_them():
    whole, cut = (
        (TimedRun(100, epoch_rate=50), TimedRun(100, epoch_rate=100)),
        (TimedRun(100), TimedRun(100)),
    )
    assert estimate_speedup([whole, whole], True).speedup == pytest.approx(2)
    assert estimate_speedup([whole, cut], True).speedup == pytest.approx(1)


def test_the_budget_that_an_undecided_asks_for_usually_settles_it():
    chance = random.Random(0)
    firsts = [comparison(noisy(1.1, 0.1, chance), 5) for _ in range(100)]
    wanted = [each.pairs_needed() for each in firsts if each.outcome == "undecided"]
    seconds = Counter(
        comparison(noisy(1.1, 0.1, chance), min(pairs, 100)).outcome for pairs in wanted
    )
    assert seconds["faster"] > 0.7 * len(wanted) > 30


def test_a_tighter_margin_asks_for_more_pairs():
    pairs = [(TimedRun(100), TimedRun(rate)) for rate in (90, 111, 95, 105)]
    assert (
        estimate_speedup(pairs, True, margin=0.02).pairs_needed()
        > estimate_speedup(pairs, True).pairs_needed()
    )


def test_on_recorded_noise_it_is_seldom_wrong_and_catches_a_tenth_more_work():
    noise = replays.recorded_noise()
    same = replays.outcomes(noise, 1, pairs=12, tries=1000)
    assert same["faster"] + same["slower"] <= 50
    assert replays.outcomes(noise, 1 / 1.1, pairs=12, tries=300)["slower"] >= 0.85 * 300


@pytest.mark.parametrize(("degrees", "rate", "value"), [(2, 0.002, 22.33), (30, 0.0001, 4.482)])
def test_students_t_far_in_the_tail(degrees, rate, value):
    assert student_t(degrees, rate) == pytest.approx(value, rel=0.002)
