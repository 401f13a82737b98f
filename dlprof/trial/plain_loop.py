"""`python -m dlprof.trial.plain_loop DIR STEP_S`: a stored run's loader in a bare training loop.

It gives `dlprof fix` a script for a run that came from a config.
"""

import itertools
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from dlprof.records.run import read_run
from dlprof.trial import emulation
from dlprof.trial.build import Pipeline, Trial


def main(directory: str, step_s: str) -> None:
    config: dict[str, Any] = read_run(Path(directory)).header["config"] | {"fixes": []}
    session: Any = SimpleNamespace(rank=0, ranks=1, announce=lambda _: None)
    trial = Trial(session, config, 0)
    train = Pipeline(trial, config["dataset"], config["loader"]).loader()
    consume = trial.device.consumer(emulation.emulated_step(trial.device, float(step_s)))
    for _ in itertools.count():
        for batch in train:
            consume(batch)


if __name__ == "__main__":
    main(*sys.argv[1:])
