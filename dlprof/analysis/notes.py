"""Checks what a reader must know before trusting a result. Each check gives a `note`, or none."""

from collections.abc import Callable, Iterator

from dlprof import units
from dlprof.analysis.interval import half_width, rate_interval
from dlprof.analysis.result import rank_estimates
from dlprof.analysis.steady import MIN_BLOCKS
from dlprof.analysis.views import View
from dlprof.analysis.wall_time import rate_over_epochs
from dlprof.records import by_label, schema

# Other programs matter once they take this share of the usable cores.
BUSY_MACHINE = 0.1
# The two halves of a run differ by this much, beyond their intervals, before it has drifted.
DRIFT = 0.1
# A cold cache holds at most this share of the files, and a warm one lacks at most this share.
CACHE_SLACK = 0.1
# The codes of notes that say the same of every loader in a run.
ABOUT_THE_MACHINE = ("busy_machine", "no_pss", "pss_is_rss")


def notes(view: View) -> Iterator[schema.Note]:
    for check in CHECKS:
        if message := check(view):
            yield {"kind": "note", "code": check.__name__, "message": message}
    for message in view.loader["notes"]:
        yield {"kind": "note", "code": "dataset", "message": message}


def not_steady(view: View) -> str | None:
    result = view.result
    if result["basis"] == "body" and rate_over_epochs(view):
        return None
    if result["basis"] == "start":
        return "It ended before the loader had settled, so the rate includes its first batches."
    if result["basis"] == "epochs" and any("restarted" in e for e in view.select(schema.Epoch)):
        return "The loop keeps making new iterators, so the rate includes starting each of them."
    if result["basis"] == "epochs":
        batches = max(epoch["batches"] for epoch in view.select(schema.Epoch))
        copies = (
            ", or repeat it with dataset.copies=N" if "copies" in view.config("dataset") else ""
        )
        remedy = f"Use more data or smaller batches{copies}"
        if batches == view.config("measure").get("max_batches"):
            remedy = "Raise measure.max_batches"
        return (
            f"The dataset is too small to reach steady state: an epoch ends after "
            f"{units.count(batches, 'batch', 'batches')}. The rate is that of whole epochs, with "
            f"their start-up. {remedy}."
        )
    if result["basis"] != "body":
        return None
    if result["drained_s"] > 0.01 * (result["measured_s"] or 0.0):
        return (
            "The queue of ready batches was still draining, so the rate is what the workers "
            "produced, not the higher rate consumed. Measure for longer to see it settle."
        )
    return (
        f"Only {units.seconds(result['measured_s'])} lay between start-up and the end, too "
        "little to call steady. Measure more batches."
    )


def imprecise(view: View) -> str | None:
    result = view.result
    width = half_width(result["samples_per_s"], result["samples_per_s_ci95"])
    if not result["steady"] or result["stop_reason"] != "max_seconds" or width is None:
        return None
    is_rung = (
        "rung_seconds" in view.config("workload") and not view.config("measure")["max_seconds"]
    )
    key = "workload.rung_seconds" if is_rung else "measure.max_seconds"
    if result["blocks"] < MIN_BLOCKS:
        return (
            f"Time ran out after {result['blocks']} rounds (a batch from each worker), too few to "
            f"meet rare stalls. Raise {key}."
        )
    if width <= view.config("measure")["precision"]:
        return None
    return f"Time ran out with the rate known to ±{units.percent(width)}. Raise {key} to narrow it."


def busy_machine(view: View) -> str | None:
    others, cores = view.cores_of_others, view.cores
    if others is None or others < BUSY_MACHINE * cores:
        return None
    return (
        f"Other programs kept {units.brief(others)} of {units.count(cores, 'core')} busy during "
        "the measurement, which can lower the rate."
    )


def drift(view: View) -> str | None:
    first_rank = rank_estimates(by_label(view.records, "rank").get(0, []))
    blocks = [block for each in first_rank.values() for block in each.blocks]
    if not view.result["steady"] or len(blocks) < MIN_BLOCKS:
        return None
    halves = [
        ([b["samples"] for b in half], [b["duration_s"] for b in half])
        for half in (blocks[: len(blocks) // 2], blocks[len(blocks) // 2 :])
    ]
    early, late = (sum(samples) / sum(seconds) for samples, seconds in halves)
    first, second = (rate_interval(*half) for half in halves)
    are_apart = first and second and (first[1] < second[0] or second[1] < first[0])
    if not are_apart or abs(late / early - 1) < DRIFT:
        return None
    return (
        f"The rate drifted: the second half was {units.percent(abs(late / early - 1))} "
        f"{'faster' if late > early else 'slower'} than the first. A cache may be filling, or "
        "the machine's load changing."
    )


def cache(view: View) -> str | None:
    if not (state := view.one(schema.Cache)):
        return None
    wanted, cached = state["wanted"], state["cached_share"]
    if not state["files"]:
        return (
            f"measure.cache={wanted} did nothing: the dataset does not name its files. "
            "Give it a dlprof_files() method that lists them."
        )
    if cached is None:
        return f"The cache may not be {wanted}: this system would not say which pages it holds."
    if abs(cached - (1 if wanted == "warm" else 0)) > CACHE_SLACK:
        why = "they may be on tmpfs, or in use" if wanted == "cold" else "they may not fit"
        return (
            f"The cache is not {wanted}: {units.percent(cached)} of the dataset's files are in "
            f"memory ({why})."
        )
    return None


def counted_by_structure(view: View) -> str | None:
    if view.loader["counted_by"] != "structure" or not view.result["batches"]:
        return None
    size = view.loader["batch_size"]
    if size and size / 2 < view.batch_size <= size:  # as its user has set it
        return None
    prefix = view.origin.measure_prefix
    remedy = "" if prefix is None else f" If that is wrong, set {prefix}samples_per_batch."
    return (
        "This loader has no indices, so samples were counted from the shape of each batch: "
        f"{units.brief(view.batch_size)} a batch.{remedy}"
    )


def no_probes(view: View) -> str | None:
    problem = view.loader["probe_problem"]
    if problem:
        return f"dlprof cannot look inside the workers: {problem}. It measured from outside."
    is_unseen = view.result["batches"] and not view.select(schema.Stage)
    if is_unseen and view.loader["probes"]:
        return (
            "There are no stages or lines. This loader's are sampled once it has run for a second, "
            "and it was too short or too quick for that, or works outside Python."
        )
    return None


def unsharded_stream(view: View) -> str | None:
    copies = {"worker": view.workers, "rank": view.result["ranks"]}
    is_unchecked = view.loader["is_stream"] and not view.select(schema.Fingerprint)
    if is_unchecked and (kinds := [kind for kind in copies if copies[kind] > 1]):
        return (
            f"An iterable dataset must shard itself by {' and '.join(kinds)}. If this one does "
            "not, the rate counts duplicate samples."
        )
    return None


def no_pss(view: View) -> str | None:
    has_pss = any(each["pss_bytes"] is not None for each in view.select(schema.Memory))
    if view.result["peak_memory_bytes"] is None and view.select(schema.Usage) and not has_pss:
        return "This system does not report PSS, so there is no total of the processes' memory."
    return None


def pss_is_rss(view: View) -> str | None:
    """Note a PSS that equals the RSS, which cannot be true of a forked worker's shared pages."""
    workers = [each for each in view.select(schema.Memory) if each["role"] == "worker"]
    if workers and all(each["pss_bytes"] == each["rss_bytes"] for each in workers):
        return (
            "This system gives each process's RSS as its PSS, as gVisor does. Pages that the "
            "processes share are then counted once for each, so the memory total is too high."
        )
    return None


CHECKS: tuple[Callable[[View], str | None], ...] = (
    not_steady,
    imprecise,
    busy_machine,
    drift,
    cache,
    counted_by_structure,
    no_probes,
    unsharded_stream,
    no_pss,
    pss_is_rss,
)
