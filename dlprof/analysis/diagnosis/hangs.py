"""The rule on a loader that stopped."""

import re

from dlprof import units
from dlprof.analysis.diagnosis.case import Case, Finding
from dlprof.errors import first_line
from dlprof.records import schema

STUCK = re.compile(
    r"((?:Worker \d+|The main process) \(pid \d+\)) is (idle|spinning) while (.*?)\. No progress"
)
REOPEN = (
    "open readers, locks and connections inside the worker, not before it is forked; or use spawn"
)


def worker_hang(case: Case) -> Finding | None:
    if stalls := case.select(schema.Stall):
        stall = stalls[-1]
        if not stall["has_ended"] and case.status == "ok":
            return None  # it was only slow
        who = "The main process" if stall["worker"] is None else f"Worker {stall['worker']}"
        return Finding(
            "critical",
            f"{who} (pid {stall['pid']}) has been {stall['activity']} for "
            f"{units.duration(stall['duration_s'])}.",
            f"check that sample's file; {REOPEN}",
            {
                "rank": stall["rank"],
                "worker": stall["worker"],
                "activity": stall["activity"],
                "duration_s": stall["duration_s"],
            },
        )
    stuck = STUCK.search(first_line(case.error))
    if case.status != "hung" or not stuck:
        return None
    who, state, activity = stuck.groups()
    is_idle = state == "idle"
    return Finding(
        "critical",
        f"{who} {'is deadlocked, with no use of the CPU,' if is_idle else 'spins without end'} "
        f"while {activity}.",
        REOPEN if is_idle else "mend or remove that sample; its stack shows the loop",
        {"state": state, "activity": activity},
    )
