"""Rules on ranks that differ."""

from statistics import median

from dlprof import units
from dlprof.analysis.diagnosis.capacity import GENERIC_CODES
from dlprof.analysis.diagnosis.case import WORTH_A_WARNING, Case, Finding
from dlprof.analysis.ranks import lost_share, straggler_wait_s
from dlprof.records import Json, measured, schema

SLOWER = 1.3
VARIED = 0.4  # a deviation of the time to make a batch, as a share of its mean


def rank_straggler(case: Case) -> Finding | None:
    ranks = [
        rank for rank in case.select(schema.Rank) if rank["samples_per_s"] and rank["make_mean_s"]
    ]
    if len(ranks) < 2 or not case.batch_s:
        return None
    *others, slowest = sorted(ranks, key=lambda rank: measured(rank["make_mean_s"]))
    make_s = measured(slowest["make_mean_s"])
    usual_make_s = median(measured(rank["make_mean_s"]) for rank in others)
    evidence: Json
    if make_s >= SLOWER * usual_make_s:
        batch_s = case.batch_size / measured(slowest["samples_per_s"])
        lost_s = _wait_s(case, slowest) - median(_wait_s(case, rank) for rank in others)
        fix = (
            f"find what sets rank {slowest['rank']} apart: costlier samples in its shard (shuffle "
            f"before sharding), or the storage and cores of {slowest['node']}"
        )
        message = (
            f"Rank {slowest['rank']} takes {units.seconds(make_s)} to make a batch, and the others "
            f"{units.seconds(usual_make_s)}. Ranks that share gradients all wait for it."
        )
        evidence = {"rank": slowest["rank"], "make_s": make_s, "usual_make_s": usual_make_s}
    else:
        variation = measured(case.result["make_std_s"]) / measured(case.result["make_mean_s"])
        lost_s = (straggler_wait_s(case) or 0.0) if variation >= VARIED else 0.0
        batch_s = case.batch_s
        fix = (
            "no rank is at fault: give all ranks batches of like cost at each step, or more "
            "workers to ride out the costly ones"
        )
        message = (
            "Batches differ so much that each step waits for another rank, on average "
            f"{units.seconds(lost_s)} longer than for a typical one."
        )
        evidence = {"rank": None}
    speedup = batch_s / max(batch_s / 100, batch_s - lost_s)
    if speedup < WORTH_A_WARNING:
        return None
    return Finding(
        "warning" if case.has_step else "info",
        message,
        fix,
        evidence | {"lost_s": lost_s},
        speedup,
        explains=GENERIC_CODES,
    )


def _wait_s(case: Case, rank: schema.Rank) -> float:
    return lost_share(rank) * case.batch_size / measured(rank["samples_per_s"])


def uneven_ranks(case: Case) -> Finding | None:
    firsts = {e["rank"]: e for e in case.select(schema.Epoch) if e["epoch"] == 0 and e["complete"]}
    counts = {rank: epoch["batches"] for rank, epoch in firsts.items()}
    counts |= {
        each["rank"]: each["length"]
        for each in case.select(schema.Loader)
        if each["length"] is not None
    }
    counts |= {
        each["rank"]: 0 for each in case.select(schema.Rank) if not each["batches"] and firsts
    }
    longer = [rank for rank, epoch in firsts.items() if epoch.get("had_more")]
    if {rank for rank, count in counts.items() if count} == {0} and not longer:
        return None  # rank 0 reads for all
    do_differ = len(set(counts.values())) > 1
    if do_differ:
        fewest, most = (pick(counts, key=counts.__getitem__) for pick in (min, max))
        detail = (
            f"rank {fewest} has {counts[fewest]:,} an epoch, and rank {most} has {counts[most]:,}"
        )
    elif longer:
        detail = f"rank {longer[0]} had more"
    else:
        return None
    return Finding(
        "critical" if case.loader["is_training"] else "info",
        f"Ranks have different batch counts: {detail}. Plain DDP hangs when the shortest runs out.",
        "cut or pad every rank's epoch to one length, or train inside DDP's join()",
        {
            "batches": {str(rank): count for rank, count in sorted(counts.items())[:64]},
            "had_more": longer,
        },
        explains=("rank_straggler",) if do_differ and not case.result["steady"] else (),
    )
