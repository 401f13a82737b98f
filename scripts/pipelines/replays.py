"""Plays recorded run-to-run noise through the paired engine.

`noise.json` has consecutive timed runs of one CPU-bound command on a shared 2-core machine, as
`[samples/s, speed of the cores, busy cores]`. `bench_prove.py` with NOISE_FILE set records more.
"""

import json
import random
from collections import Counter
from pathlib import Path

from dlprof.analysis.pairs import TimedRun
from dlprof.workloads.paired import in_pairs

RECORDED = Path(__file__).with_name("noise.json")


def recorded_noise():
    return [TimedRun(*run) for run in json.loads(RECORDED.read_text())]


def outcomes(noise, speedup, pairs, tries):
    """Each try is made of neighbouring runs from anywhere, in either order."""
    chance, found = random.Random(0), Counter()
    for _ in range(tries):
        starts = chance.sample(range(len(noise) - 1), pairs)
        drawn = [chance.sample(noise[start : start + 2], 2) for start in starts]

        def measure(side, pair, drawn=drawn):
            a, b = drawn[pair]
            return a if side == "A" else b._replace(rate=b.rate * speedup)

        *_, last = in_pairs(measure, lambda done: done < pairs)
        found[last.outcome] += 1
    return found
