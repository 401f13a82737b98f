"""Rules on wrong data. These are reported whatever they cost."""

from collections import Counter
from itertools import combinations

from dlprof import units
from dlprof.analysis.diagnosis.case import Case, Finding
from dlprof.analysis.diagnosis.spots import spot_at, where_built
from dlprof.records import group, schema
from dlprof.wire.recordings import PEEK

# Fewer samples than this can agree by chance.
MIN_SAMPLES = 8
# Samples that repeat within one worker, as constant or redrawn ones do, tell nothing.
DISTINCT = 0.9
SHARED = 0.75
OVERRUN = 1.9
# A stream's length may be an estimate, but not by more than this.
ROUGHLY = 0.1
BEYOND_CHANCE = 6
ONE_ORDER = "give all workers and ranks one order, from one seed, before each takes its share"
SHARD = "shard the stream in __iter__ by torch.utils.data.get_worker_info(), and by rank"


def shared_offset(case: Case) -> Finding | None:
    if not (clues := case.clues("shared_offset")):
        return None
    name, file = clues[0]["name"], clues[0]["detail"]
    return Finding(
        "critical",
        f"{name} had {units.short_path(file)} open before the workers were forked, so they share "
        "one position in it. Each moves it under the others, who then read the wrong bytes.",
        "open it on its first use in each worker, or read with os.pread",
        {"name": name, "file": file},
        explains=("duplicate_samples",),
        spot=spot_at(clues[0]["frame"]),
    )


def stale_epoch(case: Case) -> Finding | None:
    if not (clues := case.clues("stale")):
        return None
    name, change = clues[0]["name"], clues[0]["detail"]
    repeats = " So each epoch has the same order." if same_order(case) else ""
    return Finding(
        "critical",
        f"{name} was changed {f'{change} ' if change else ''}between epochs, but persistent "
        f"workers keep the copy that they began with.{repeats}",
        "keep it in shared memory (a tensor's share_memory_(), or multiprocessing.Value), or use "
        + case.typed(persistent_workers=False),
        {"name": name},
        explains=("same_order",),
        spot=spot_at(clues[0]["frame"]) or where_built(case),
    )


def mutated_samples(case: Case) -> Finding | None:
    if not (clues := case.clues("mutated")):
        return None
    name = clues[0]["name"]
    return Finding(
        "critical",
        f"Making a sample changes its stored array in {name}, and does so again each time. So "
        "transforms pile up on the data from one epoch to the next.",
        "copy the array (clone(), copy() or copy.deepcopy) before anything works on it in place",
        {"name": name},
        spot=spot_at(clues[0]["frame"]) or spot_at(case.loader.get("dataset_at")),
    )


def duplicate_samples(case: Case) -> Finding | None:
    is_stream = case.loader["is_stream"]
    is_meant_to_differ = case.loader["shuffles"] or case.origin.is_real_training
    pair = _duplicate_workers(case)
    if pair and (is_stream or (case.loader["is_training"] and is_meant_to_differ)):
        first, second = pair
        if first["rank"] == second["rank"]:
            who = f"Workers {first['worker']} and {second['worker']}"
            fix = SHARD
        elif is_stream and not case.loader["is_training"]:
            return None
        else:
            who = f"Ranks {first['rank']} and {second['rank']}"
            fix = (
                "shard the stream by rank as well as by worker"
                if is_stream
                else "use a DistributedSampler"
            )
        message = (
            f"{who} yield the same samples, so each is seen more than once, and the rate counts "
            "the copies."
        )
        evidence = {
            "ranks": [first["rank"], second["rank"]],
            "workers": [first["worker"], second["worker"]],
        }
        spot = spot_at(case.loader.get("dataset_at")) if is_stream else where_built(case)
        explains = ("repeated_randomness",)
        return Finding("critical", message, fix, evidence, explains=explains, spot=spot)
    return _wrong_length(case) or _partly_duplicated(case)


def _wrong_length(case: Case) -> Finding | None:
    """Report a stream whose epoch has many more or fewer samples than it says that it has."""
    length, size = case.loader["dataset_length"], case.loader["batch_size"]
    if not (case.loader["is_stream"] and length and size and case.workers > 1):
        return None
    epochs, slack = case.select(schema.Epoch), ROUGHLY * length + case.workers * size
    seen = max((epoch["samples"] for epoch in epochs), default=0)
    is_short = any(e["complete"] for e in epochs) and seen * case.result["ranks"] < length - slack
    if not (is_short or seen > length + slack or seen >= OVERRUN * length):
        return None
    why = "some never come" if is_short else "some come twice"
    why = "each worker reads all of it" if seen >= OVERRUN * length else f"{why}, or __len__ is off"
    return Finding(
        "critical" if seen >= OVERRUN * length else "warning",
        f"An epoch gave {seen:,} samples of a dataset that has {length:,}: {why}.",
        SHARD if seen >= OVERRUN * length else ONE_ORDER,
        {"samples": seen, "dataset_length": length},
        explains=("repeated_randomness",),
        spot=spot_at(case.loader.get("dataset_at")),
    )


def _partly_duplicated(case: Case) -> Finding | None:
    """Report samples that two workers or ranks both make in an epoch, though none repeats its own.
    Sampling with replacement and duplicate files would repeat as often within each."""
    if not case.loader["is_training"]:
        return None
    is_stream = case.loader["is_stream"]
    by_epoch = group(case.select(schema.Fingerprint), lambda each: _epoch_of(case, each))
    for number, prints in by_epoch.items():
        makers = group(prints, lambda each: _worker_key(each) if is_stream else each["rank"])
        seen = [[key for each in own for key in _keys(each)] for own in makers.values()]
        count, own_pairs = sum(map(len, seen)), sum(len(each) ** 2 for each in seen)
        distinct = sum(len(set(each)) for each in seen)
        shared = distinct - len({key for each in seen for key in each})
        by_chance = (count - distinct + 1) * (count**2 - own_pairs) / max(1, own_pairs)
        if number is None or shared < max(MIN_SAMPLES, BEYOND_CHANCE * by_chance):
            continue
        whole = [e for e in case.select(schema.Epoch) if e["epoch"] == number and e["complete"]]
        share = min(0.5, shared * sum(each["samples"] for each in whole) / count**2)
        size = f"About {units.percent(share)} of an epoch comes" if whole else "Samples come"
        return Finding(
            "critical" if whole else "warning",  # an endless stream may be meant to resample
            f"{size} twice, from different {'workers' if is_stream else 'ranks'}, and others then "
            f"never: {shared:,} of the {count:,} samples that were compared.",
            ONE_ORDER if is_stream else "use a DistributedSampler, with one seed for all ranks",
            {"compared": count, "shared": shared, "epoch": number},
            spot=(spot_at(case.loader.get("dataset_at")) if is_stream else None)
            or where_built(case),
        )
    return None


def _keys(fingerprint: schema.Fingerprint) -> list[int]:
    return [*fingerprint["samples"], *fingerprint.get("later", ())]


def _epoch_of(case: Case, fingerprint: schema.Fingerprint) -> int | None:
    own = (each for each in case.select(schema.Epoch) if each["rank"] == fingerprint["rank"])
    begun = [each["epoch"] for each in own if each["time_s"] <= fingerprint["time_s"]]
    return begun[-1] if begun else None


def _worker_key(fingerprint: schema.Fingerprint) -> tuple[int, int]:
    return fingerprint["rank"], fingerprint["worker"]


def _duplicate_workers(case: Case) -> tuple[schema.Fingerprint, schema.Fingerprint] | None:
    """Return the fingerprints of two workers whose first epochs began with the same samples."""
    passes = group(case.select(schema.Fingerprint), _worker_key)
    owners: dict[int, schema.Fingerprint] = {}
    for first in (passes[maker][0] for maker in sorted(passes)):
        prints = set(first["samples"])
        if len(prints) < max(MIN_SAMPLES, DISTINCT * len(first["samples"])):
            continue
        others = Counter(_worker_key(owners[each]) for each in prints if each in owners)
        for maker, count in others.most_common(1):
            twin = passes[maker][0]
            is_possible = case.loader["is_stream"] or twin["rank"] != first["rank"]
            if is_possible and count >= SHARED * min(len(prints), len(twin["samples"])):
                return twin, first
        owners = dict.fromkeys(prints, first) | owners
    return None


def repeated_randomness(case: Case) -> Finding | None:
    alike = group(
        case.select(schema.Generator), lambda g: (g["rank"], g["name"], g["state"], g["stream"])
    )
    copies = max(alike.values(), key=len, default=[])
    if len(copies) < 2:
        return None
    return Finding(
        "critical" if case.loader["is_training"] else "info",
        f"{len(copies)} workers draw the same random numbers from {copies[0]['name']}, so their "
        "augmentations repeat each other.",
        "seed it in worker_init_fn with torch.utils.data.get_worker_info().seed",
        {"generator": copies[0]["name"], "workers": sorted(each["worker"] for each in copies)},
        spot=spot_at(copies[0].get("frame")) or where_built(case),
    )


def same_order(case: Case) -> Finding | None:
    if not (case.loader["shuffles"] and case.loader["is_training"]):
        return None
    rank, is_stream = case.loader["rank"], case.loader["is_stream"]
    epochs = {epoch["epoch"]: epoch for epoch in case.select(schema.Epoch) if epoch["rank"] == rank}
    orders: dict[int, list[int]] = {}
    for each in case.select(schema.Fingerprint):
        epoch = None if (number := _epoch_of(case, each)) is None else epochs.get(number)
        if (
            epoch
            and (each["rank"], each["worker"]) == (rank, 0)
            and (epoch["complete"] or epoch["batches"] > PEEK)
        ):
            # The last counts, as one before it may have been dropped.
            orders[epoch["epoch"]] = each["samples"] if is_stream else each["indices"]
    for (one, first), (other, second) in combinations(orders.items(), 2):
        order = first[: min(len(first), len(second))]
        is_shuffled = len(set(order)) >= MIN_SAMPLES and order != sorted(order)
        if is_shuffled and order == second[: len(order)]:
            owner = "dataset" if is_stream else "sampler"
            return Finding(
                "critical",
                f"Epochs {one} and {other} begin with the same "
                f"{units.count(len(order), 'sample')} in the same order, though the {owner} "
                "shuffles.",
                f"call {owner}.set_epoch(epoch) before each epoch, and seed its shuffle with that",
                {"epochs": [one, other], "sampler": case.loader["sampler"]},
                spot=(spot_at(case.loader.get("dataset_at")) if is_stream else None)
                or where_built(case),
            )
    return None
