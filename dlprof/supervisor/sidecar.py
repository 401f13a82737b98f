"""`python -m dlprof.supervisor.sidecar SCRATCH`: supervises the process that called `profile`."""

import json
import os
import platform
import shutil
import signal
import sys
import threading
from pathlib import Path

from dlprof.config.sections import Measure
from dlprof.records.progress import Display
from dlprof.supervisor.nodes.observed import ObservedNode
from dlprof.supervisor.nodes.rank import Rank
from dlprof.supervisor.processes.awake import Clock
from dlprof.supervisor.provenance import environment
from dlprof.supervisor.run import Supervisor
from dlprof.supervisor.trial import Policy


def main() -> None:
    scratch = Path(sys.argv[1])
    spec = json.loads((scratch / "spec.json").read_text(encoding="utf-8"))
    measure = Measure(**spec["config"]["measure"])
    threading.Thread(target=_exit_with_caller, args=[scratch], daemon=True).start()
    machine = environment(Path.cwd(), None, None)
    supervisor = Supervisor(Path(spec["directory"]), spec["config"], machine, Display())
    clock = Clock()
    rank = Rank(0, scratch, measure, clock.origin)
    node = ObservedNode({spec["pid"]: rank}, clock, platform.node())
    print("ready", flush=True)
    outcome = supervisor.follow("profile", [node], Policy(measure), clock)
    supervisor.finish(outcome)
    if outcome.is_stuck:
        (scratch / "interrupted").touch()
        os.kill(spec["pid"], signal.SIGINT)  # it is waiting for a batch that will never come


def _exit_with_caller(scratch: Path) -> None:
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main()
