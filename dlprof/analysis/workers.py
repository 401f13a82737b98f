"""How busy each worker was, and what handing its batches over cost, from the timed windows."""

from collections.abc import Iterator

from dlprof.analysis.result import rank_estimates, timed_windows
from dlprof.records import Record, group, ratio, total


def worker_records(records: list[Record]) -> Iterator[Record]:
    for rank, windows in group(timed_windows(records, rank_estimates(records)), "rank").items():
        seconds = total(windows, "duration_s")
        for worker in range(max(len(window["worker_busy_s"]) for window in windows)):
            busy = sum(sum(window["worker_busy_s"][worker : worker + 1]) for window in windows)
            # A batch that was begun before the first window can push this just past 1.
            yield {"rank": rank, "worker": worker, "busy_share": min(1.0, busy / seconds)}


def handover(records: list[Record]) -> Record:
    windows = timed_windows(records, rank_estimates(records))
    batches = total(windows, "batches")
    return {
        "receive_s": ratio(total(windows, "receive_s"), batches),
        "pin_s": ratio(total(windows, "pin_s"), batches),
        # Little's law: the time that batches spent ready, over the time that passed.
        "queue_depth": ratio(total(windows, "ready_s"), total(windows, "duration_s")),
    }
