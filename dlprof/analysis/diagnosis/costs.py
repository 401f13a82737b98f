"""Reports the account of a sample: its parts, what was seen of the costly ones, and what helps."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from dlprof import units
from dlprof.analysis.diagnosis.account import NOTABLE, PARSER, Part
from dlprof.analysis.diagnosis.capacity import GENERIC_CODES, is_crowded
from dlprof.analysis.diagnosis.case import WORTH_A_WARNING, Case, Finding
from dlprof.analysis.diagnosis.handover import MANY_STORAGES
from dlprof.analysis.diagnosis.spots import MOST, NEARLY_ALL, Spot, lines_of
from dlprof.analysis.diagnosis.work import LARGE, NOTICEABLE_S
from dlprof.records import known, measured, schema

# A repair seldom makes work free, so a gain leaves this share of it.
LEFT = 0.1
WASTES = ("repeated_work", "wasted_reads", "oversized_source", "sparse_keyframes")
LISTED, LEAST_LISTED = 8, 0.02
# Collating is slow once it takes this many times as long as copying the batch would.
SLOW_COPY, COPY_BYTES_PER_S, SHORTEST_COLLATE_S = 3.0, 1e9, 0.002


def cost_records(case: Case, found: list[schema.Finding]) -> Iterator[schema.Cost]:
    """Yield the largest parts of a sample, and then the loop's own data work."""
    wasteful = {each["location"] for each in found if each["code"] in WASTES}
    for part in case.account[:LISTED]:
        if part.share >= LEAST_LISTED and case.sample_s:
            is_known = case.has_step and case.batch_s is not None
            yield {
                "kind": "cost",
                "loader": case.loader["loader"],
                "work": "collate" if _is_collating(case, part) else "sample",
                "name": part.name,
                "lines": list(part.lines),
                "share": part.share,
                "mean_s": part.share * case.sample_s,
                "is_needed": part.is_needed
                and wasteful.isdisjoint(Spot(line).location for line in part.lines),
                "speedup": max(1.0, case.at_best(part.share)) if is_known else None,
            }
    if (lines := case.loop_data_lines) and case.loss.in_loop >= LEAST_LISTED:
        yield {
            "kind": "cost",
            "loader": case.loader["loader"],
            "work": "loop",
            "name": None,
            "lines": lines,
            "share": case.loss.in_loop,
            "mean_s": case.loss.in_loop * measured(case.batch_s) / case.batch_size,
            "is_needed": False,
            "speedup": case.without_loop_work,
        }


def hot_spot(case: Case) -> list[Finding]:
    measured(case.effort["gc_share"])  # a collection is charged to the line that it interrupts
    found: list[Finding] = []
    parts = (each for each in case.account if not _is_collating(case, each))
    for part in sorted(parts, key=lambda each: each.is_needed):
        if part.share < (MOST if part.is_needed else NOTABLE):
            continue
        rank = gain = case.at_best(part.share * (1 - LEFT))
        if part.is_needed:  # it can seldom go whole, so it counts by half, and after the rest
            rank = min(gain, case.without(part.share / 2), *known(e.speedup for e in found))
        if gain < WORTH_A_WARNING or part.share * case.make_s < NOTICEABLE_S:
            continue
        # With workers in the run queue, the user has already tried more, so that finding must stay.
        is_the_story = not is_crowded(case) and (part.share >= NEARLY_ALL or not case.fast_pipeline)
        seen, fix = _advice(case, part)
        time = units.seconds(part.share * case.sample_s)
        finding = case.slowdown(
            rank,
            f"{_subject(part)} {units.percent(part.share)} of each sample, {time}.{seen}"
            f"{case.unevenness}",
            fix,
            {"name": part.name or _place(part), "share": part.share},
            explains=("cpu_saturated",) if is_the_story else (),
            ceiling=gain,
            spot=part.spot,
            part=part,
        )
        found.append(finding)
    return found


def slow_collate(case: Case) -> Finding | None:
    share, size = case.stage_share("collate"), measured(case.handover["batch_bytes"])
    seconds, least_s = share * case.make_s, size / COPY_BYTES_PER_S
    own_s = seconds * (1 - case.queued_share)
    part = next((each for each in case.account if _is_collating(case, each)), None)
    if not part or share < NOTABLE or own_s < max(SHORTEST_COLLATE_S, SLOW_COPY * least_s):
        return None
    (seen, fix), spot = _advice(case, part), part.spot
    if part.name == "collate":
        # torch's own is slow only on lists, of which it makes a tensor for each position.
        storages = measured(case.handover["batch_storages"])
        if share < LARGE or storages < MANY_STORAGES:
            return None
        seen = f" It makes {units.brief(storages)} tensors, one for each place in a sample's lists."
        fix, spot = "return arrays from the dataset, in place of lists", case.returning_line
    gain = case.at_best(share * (1 - LEFT - 2 * least_s / seconds))  # it is made, and stacked
    if gain < WORTH_A_WARNING and share < LARGE:
        return None
    where = f", mostly at {_place(part)}" if part.spot and part.name != "collate" else ""
    return case.slowdown(
        gain,
        f"Collating takes {units.percent(share)} of each batch: {units.seconds(seconds)} for "
        f"{units.size(size)}{where}.{seen}",
        fix,
        {"share": share, "collate_s": seconds},
        explains=(*GENERIC_CODES, "tiny_samples") if share >= LARGE else ("cpu_saturated",),
        spot=spot,
        part=part,
    )


def _is_collating(case: Case, part: Part) -> bool:
    """Return whether a part is in collate_fn, which is all that runs outside a dataset's entry."""
    return part.is_collating or bool(
        part.paths and not part.is_in_the_dataset and case.stage_share("collate") >= part.share / 2
    )


def _place(part: Part) -> str:
    """Return a part's line, and any others, such as `data.py:20 in read (with lines 19, 21)`."""
    if not (spot := part.spot):
        return part.name or ""
    others = sorted(
        each["line"]
        for each in part.lines
        if each["file"] == spot.line["file"] and each["line"] != spot.line["line"]
    )
    numbers = ", ".join(map(str, others[:LISTED]))
    return f"{spot.place} (with line{'s' * (len(others) > 1)} {numbers})" if others else spot.place


def _subject(part: Part) -> str:
    if part.name and part.spot:
        return f"{part.name}, from {part.spot.place}, takes"
    calls = part.spot.line["calls"] if part.spot and len(part.lines) == 1 else None
    return f"{_place(part)}{f' ({calls})' if calls else ''} takes"


class Advice(NamedTuple):
    seen: str  # sentences, each with a space before it
    fix: str  # empty if nothing that was seen tells what would help


MANY_RUNS = 24
# A line makes or searches much more than a sample keeps from this factor on, and this size.
SURPLUS, SURPLUS_BYTES = 4, 128 << 10
SEARCHING = re.compile(r"[=!<>]=|\bin\b|\.(index|count|query|isin|loc)\b|where|nonzero|sort|unique")
STORING = re.compile(r"(self\.\w+)\[.*\]\s*=[^=]")
CACHE = "dlprof fix can try to cache it"
# By the library that a line calls, or the name of its transform.
HINTS = {
    "h5py|zarr": "a read unpacks whole chunks, so store one sample a chunk, lightly compressed",
    r"pandas.*(indexing|__getitem__|query)": (
        "take the columns out as NumPy arrays once, and index those"
    ),
    r"formatting\.": 'ask the table for arrays, with with_format("numpy"), and only for the '
    "columns in use",
    PARSER.pattern: "parse it once ahead of training, and store arrays",
    "ColorJitter|GaussianBlur": "dlprof fix can try a quicker kernel for it",
    r"\b(ToTensor|Normalize)\b": "dlprof fix can try to send bytes, and convert them later",
}


def _advice(case: Case, part: Part) -> Advice:
    """Say what was seen of a part, and the remedy that follows from it, if one does."""
    if part.is_deterministic:
        seen = " That comes before any random transform, so each epoch repeats it."
        return Advice(seen, f"{CACHE}; or use MONAI's CacheDataset or PersistentDataset")
    words = " ".join([part.name or "", part.spot.words if part.spot else ""])
    hints = [hint for pattern, hint in HINTS.items() if re.search(pattern, words)]
    observed = list(_observations(case, part, part.spot)) if part.spot else []
    is_cacheable = part.is_needed and case.loader.get("is_a_dataloader", True)
    is_cacheable &= not case.loader["is_stream"]
    fixes = [each.fix for each in observed if each.fix] + hints + [CACHE] * is_cacheable
    return Advice("".join(each.seen for each in observed), "; or ".join(fixes[:2]))


def _observations(case: Case, part: Part, spot: Spot) -> Iterator[Advice]:
    own = {lines_of(path["frames"]) for path in part.paths if not part.name}
    traced = [e for e in case.select(schema.TracedLine) if lines_of(e["frames"]) in own]
    traced = [each for each in traced if each["call"] is None]
    handover, source = case.one(schema.Handover), spot.line["source"].partition("#")[0]
    kept = ((handover and handover["batch_bytes"]) or 0.0) / max(1.0, case.batch_size)
    surplus = max(SURPLUS * kept, SURPLUS_BYTES)
    is_forgotten = case.has_worker_processes and case.loader["persistent_workers"] is False
    if is_forgotten and (store := STORING.match(source)):
        yield Advice(
            f" It fills {store[1]}, but each worker has its own, and loses it after an epoch.",
            f"fill {store[1]} in __init__, before the workers start",
        )
    if (runs := max((each["runs"] for each in traced), default=0.0)) >= 2:
        fix = "do that loop's work in one call on whole arrays" * (runs >= MANY_RUNS)
        yield Advice(f" It runs {units.brief(runs)} times a sample.", fix)
    searched = (each for each in traced if each["frames"][-1]["line"] == spot.line["line"])
    for line in (each for each in searched if each.get("input_bytes", 0) >= surplus):
        if SEARCHING.search(source):
            size = units.size(line["input_bytes"])
            yield Advice(
                f" It goes through {line['input_name']}, which has {size}.",
                "group or index that once, so that a sample only looks up its own part",
            )
    if (
        kept
        and not part.is_needed
        and (made := sum(each["made_bytes"] for each in traced)) >= surplus
    ):
        dtype = max(traced, key=lambda each: each["made_bytes"]).get("dtype", "")
        yield Advice(
            f" It makes {units.size(made)}{f', mostly {dtype},' if dtype else ''} for a sample of "
            f"{units.size(kept)}.",
            "use a narrower type for these arrays" * dtype.endswith("64"),
        )
