"""`python -m dlprof.trial SCRATCH`: runs the task that the supervisor left in that folder."""

import json
import multiprocessing
import os
import sys
import warnings
from pathlib import Path

from dlprof.measure import Measure
from dlprof.trial.session import Session
from dlprof.wire.stacks import offer_stacks


def main() -> None:
    scratch = Path(sys.argv.pop(1))
    spec = json.loads((scratch / "spec.json").read_text(encoding="utf-8"))
    config = spec["config"]
    session = Session(scratch, Measure(**config["measure"]), spec["rank"], config["ranks"])
    offer_stacks(scratch)
    session.journal.send("hello", role="main", worker=None)
    session.announce("importing torch")
    # Killed workers cannot remove their sockets, so those go where the guardian cleans up.
    multiprocessing.current_process()._config["tempdir"] = str(scratch)  # type: ignore[attr-defined]
    warnings.filterwarnings("ignore", "This DataLoader will create")  # dlprof measures that
    try:
        from dlprof import targets
        from dlprof.trial import ranks
        from dlprof.trial.build import Trial

        trial = Trial(session, config, spec["local_rank"])
        if session.ranks > 1:
            ranks.join(trial, spec.get("group", "dlprof"), spec["store_file"])
        targets.factory(spec["task"])(trial)
        if session.ranks > 1:
            ranks.leave(trial)
    except BaseException as error:
        session.report(error)
        os._exit(1)  # torch would add errors of its own as it shuts the workers down
    session.journal.send("done")


if __name__ == "__main__":
    main()
