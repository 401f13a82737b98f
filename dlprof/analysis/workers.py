"""How busy each worker was, and what handing its batches over cost, from the timed windows."""

from collections.abc import Iterator

from dlprof.analysis.result import rank_estimates, timed_windows
from dlprof.records import Record, group, ratio, schema, select, total


def worker_records(records: list[Record]) -> Iterator[schema.Worker]:
    timed = timed_windows(records, rank_estimates(records))
    loaders = group(select(records, schema.Loader), lambda each: each["rank"])
    for rank, windows in group(timed, lambda window: window["rank"]).items():
        seconds = sum(window["duration_s"] for window in windows)
        seen = max(len(window["worker_busy_s"]) for window in windows)
        loader = loaders[rank][0]
        if seen and loader["is_stream"]:  # it may give a worker nothing at all
            seen = max(seen, loader["num_workers"] or 0)
        for worker in range(seen):
            busy = sum(sum(window["worker_busy_s"][worker : worker + 1]) for window in windows)
            # A batch that was begun before the first window can push this just past 1.
            share = min(1.0, busy / seconds)
            yield {"kind": "worker", "rank": rank, "worker": worker, "busy_share": share}


def of_a_crew(
    crew: schema.Crew, loader: schema.Loader, result: schema.Result
) -> Iterator[schema.Worker]:
    """On the average rank. Threads have no numbers, so the first is whichever is at work."""
    rate = (result["samples_per_s"] or 0.0) / result["ranks"]
    for worker in range(loader["num_workers"] or 0) if rate else ():
        share = min(1.0, sum(crew["busy_s"][worker : worker + 1]) * rate)
        yield {"kind": "worker", "rank": 0, "worker": worker, "busy_share": share}


def with_receiving(sending: schema.Handover, records: list[Record]) -> schema.Handover:
    windows = timed_windows(records, rank_estimates(records))
    batches = sum(window["batches"] for window in windows)
    seconds = sum(window["duration_s"] for window in windows)
    return sending | {
        "receive_s": ratio(total(each["receive_s"] for each in windows), batches),
        "pin_s": ratio(total(each["pin_s"] for each in windows), batches),
        # Little's law: the time that batches spent ready, over the time that passed.
        "queue_depth": ratio(total(each["ready_s"] for each in windows), seconds),
    }
