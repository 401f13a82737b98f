"""The verdict on a job that was only seen from outside."""

from dlprof import units
from dlprof.analysis.loss import MOST_LOST
from dlprof.records import schema


def verdict_from_outside(seen: schema.Outside) -> schema.Verdict:
    """The host's wait is all that shows, and a GPU may be at work during some of it."""
    share, interval = seen["wait_share"], seen["wait_share_ci95"]
    message = f"The share of time that is lost to data is unknown: {seen['why_unknown']}."
    headroom = None if share is None else 1 / (1 - min(MOST_LOST, share))
    if headroom and interval:
        message = (
            f"Training waits for data {units.percent(share)} of the time "
            f"({units.span(interval, units.percent)}). A perfect loader would make it at most "
            f"{units.times(headroom)} as fast."
        )
    return {
        "kind": "verdict",
        "message": message,
        "healthy": False,
        "wait_share": share,
        "least_wait_share": None if share is None else 0.0,
        "basis": "bounds",
        "headroom": headroom,
    }
