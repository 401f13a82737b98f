"""Whether samples that come over a network wait for its latency, or for its bandwidth."""

from typing import NamedTuple

from dlprof import units
from dlprof.analysis.diagnosis.case import Case

OVERLAP = "have each worker make several requests at once, as dlprof fix does"
FEWER_BYTES = (
    "fetch fewer bytes, or keep them on a local disk, as dlprof fix does. More workers help only "
    "if the limit is on each connection"
)


class Fetching(NamedTuple):
    message: str
    fix: str | None
    is_latency: bool
    evidence: dict[str, float | None]


def fetching(case: Case, off_cpu: float) -> Fetching | None:
    """What is not the wait for a first byte is the transfer."""
    if not (requests := case.effort.get("requests")):
        return None
    size, latency_s = case.effort["fetched_bytes"], case.effort["latency_s"]
    evidence = {"requests": requests, "fetched_bytes": size, "latency_s": latency_s}
    said = f"Each sample makes {units.count(requests, 'request')}"
    said += f" for {units.size(size)}." if size else "."
    if latency_s is None:
        return Fetching(said, None, False, evidence)
    waiting_s = off_cpu * case.sample_s
    evidence["latency_share"] = share = min(1.0, requests * latency_s / waiting_s)
    first_byte = f"{units.seconds(latency_s)} until the first byte of each"
    if share >= 0.5:
        said += f" The limit is latency: {first_byte}, or {units.percent(share)} of the wait."
        return Fetching(said, OVERLAP, True, evidence)
    rate = f", at {units.size(size / ((1 - share) * waiting_s))}/s a worker" if size else ""
    said += (
        f" The limit is bandwidth: the transfer is {units.percent(1 - share)} of the wait{rate}."
    )
    return Fetching(said, FEWER_BYTES, False, evidence)
