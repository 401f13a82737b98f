"""`python -m dlprof.trial SCRATCH`: runs the task that the supervisor left in that folder."""

import gc
import json
import multiprocessing
import os
import sys
import warnings
from pathlib import Path
from typing import NoReturn

from dlprof.config.options import Config
from dlprof.config.script import SETTING_UP, is_from_script
from dlprof.config.sections import Measure
from dlprof.instrument.core.session import Session
from dlprof.wire.side_files import enable_stack_dumps


def main() -> None:
    scratch = Path(sys.argv.pop(1))
    spec = json.loads((scratch / "spec.json").read_text(encoding="utf-8"))
    config = spec["config"]
    session = Session(scratch, Measure(**config["measure"]), spec["rank"], config["ranks"])
    enable_stack_dumps(scratch)
    session.say_hello()
    session.announce("importing torch")
    # Killed workers cannot remove their sockets, so those go where the guardian cleans up.
    multiprocessing.current_process()._config["tempdir"] = str(scratch)  # type: ignore[attr-defined]
    warnings.filterwarnings("ignore", "This DataLoader will create")  # dlprof measures that
    try:
        _run(session, spec)
    except BaseException as error:
        session.report(error)
        os._exit(1)  # torch would add errors of its own as it shuts the workers down
    gc.freeze()  # Python's last collections would go through all of torch, several times


def _run(session: Session, spec: Config) -> None:
    from dlprof.config import targets
    from dlprof.trial import ranks
    from dlprof.trial.build import Trial

    trial, task = Trial(session, spec["config"], spec["local_rank"]), targets.factory(spec["task"])
    if session.ranks > 1:
        ranks.join(trial, spec.get("group", "dlprof"), spec["store_file"])

    def work() -> None:
        task(trial)
        if session.ranks > 1:
            ranks.leave(trial)
        session.journal.send({"event": "done"})

    def work_inside_script() -> NoReturn:
        """Run the task and never return, since the script would train, or save a checkpoint."""
        try:
            session.announce("taking the script's loader")
            work()
        except BaseException as error:
            session.report(error)
        session.hold()

    def give_up(error: BaseException) -> NoReturn:
        session.report(error)
        session.hold()

    if not is_from_script(trial.config["dataset"]):
        return work()
    from dlprof.trial.borrowing import borrow

    session.announce(SETTING_UP)
    is_distributed = spec.get("is_distributed", session.ranks > 1)
    borrow(trial.config["dataset"], session.scratch, is_distributed, work_inside_script, give_up)


if __name__ == "__main__":
    main()
