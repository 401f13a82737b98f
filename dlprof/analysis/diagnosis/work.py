"""Rules on the work that goes into a sample or a batch."""

import re
from dataclasses import dataclass
from statistics import fmean, median

from dlprof import units
from dlprof.analysis.diagnosis.capacity import CROWDED, GENERIC_CODES
from dlprof.analysis.diagnosis.case import FAST_PIPELINE, WORTH_A_WARNING, Case, Finding, line_text
from dlprof.analysis.diagnosis.spots import (
    ENTRY_METHODS,
    MOST,
    NEARLY_ALL,
    Spot,
    ends_in_match,
    spot_at,
)
from dlprof.analysis.frames import NEARBY, Frames, frames_of
from dlprof.records import measured, schema

LARGE = 0.35
# Collating is slow once it takes this many times as long as copying the batch would.
SLOW_COPY, COPY_BYTES_PER_S, SHORTEST_COLLATE_S = 3.0, 1e9, 0.002
TINY_SAMPLE_S, TINY_BATCH_S = 30e-6, 0.002
# About what reading a batch at once saves on each sample.
ONE_BY_ONE_S = 10e-6
# Less than this in a whole batch is not worth a finding.
NOTICEABLE_S = 0.0005
OVERSIZED = 9.0  # three times a side
SPARSE_SPACING, FRAMES_WASTED = 24, 3.0
SEEKING, CONVERTING = ("seek", "decode", "seek and decode"), 1.0  # the latter in decoded frames
COLLECTING = 0.15
SHRINKING = re.compile(
    r"decode|resize|imread|thumbnail|convert|interpolate|scale|\.load", re.IGNORECASE
)
VIDEO_DECODING = re.compile(
    r"decode|decord|torchcodec|get_batch|get_frame|seek|\bav\.|read_video|cap\w*\.(read|set|grab)"
    r"|video|reader|\bvr\b|container",
    re.IGNORECASE,
)
# Lines that take this share of the time do not merely call the stages.
UNEXPLAINED = 0.5
# A stage and a line are the same cost if their shares are this close.
ALIKE = 0.15
MANY_RUNS, MANY_STORAGES = 32, 24
TRANSFORMING = re.compile(r"transform|compose|augment", re.IGNORECASE)
IN_ONE_CALL = "do that loop's work in one call on whole arrays, or once ahead of training"
STACK_ONCE = "return arrays from the dataset, and stack each field once (np.stack, torch.stack)"
CHEAPER = "make it cheaper, or do it once ahead of training"
CHANGES_PIXELS = "That changes the pixels slightly"
# More workers are a remedy of their own, and one that leaves the data as it is.
GENERIC_BUT_WORKERS = tuple(code for code in GENERIC_CODES if code != "too_few_workers")
# By the library that a hot line calls.
HINTS = {
    "h5py|zarr": "a read unpacks whole chunks, so store one sample a chunk, lightly compressed",
    r"pandas.*(indexing|__getitem__|query)": (
        "take the columns out as NumPy arrays once, and index those"
    ),
}


@dataclass(frozen=True)
class _Cost:
    name: str
    share: float
    detail: str
    spot: Spot | None


def hot_spot(case: Case) -> Finding | None:
    measured(case.effort["gc_share"])  # a collection is charged to the line that it interrupts
    cost = _hottest(case)
    if cost is None or cost.share < MOST or case.without(cost.share) < WORTH_A_WARNING:
        return None
    if cost.share * case.make_s < NOTICEABLE_S:
        return None
    time = units.seconds(cost.share * case.sample_s)
    # With workers in the run queue, the user has already tried more, so that finding must stay.
    is_crowded = case.queued_share >= CROWDED and case.workers * case.local_ranks > case.cores
    is_the_story = cost.share >= NEARLY_ALL or not (
        is_crowded or case.is_settable("dataset.pipeline")
    )
    words = cost.spot.words if cost.spot else ""
    hints = (hint for library, hint in HINTS.items() if re.search(library, words))
    runs = (cost.spot.runs or 0.0) if cost.spot else 0.0
    often = f" That line runs {units.brief(runs)} times a sample." if runs >= 2 else ""
    return case.slowdown(
        case.without(cost.share / 2),
        f"{cost.name} takes {units.percent(cost.share)} of each sample, {time}{cost.detail}."
        f"{case.unevenness}{often}",
        next(hints, IN_ONE_CALL if runs >= MANY_RUNS else CHEAPER),
        {"name": cost.name, "share": cost.share},
        explains=("cpu_saturated",) if is_the_story else (),
        ceiling=case.at_best(cost.share),
        spot=cost.spot,
    )


def _hottest(case: Case) -> _Cost | None:
    stages = [
        stage for stage in case.select(schema.Stage) if stage["name"] not in ("other", "collate")
    ]
    stage, spot = max(stages, key=lambda each: each["share"], default=None), case.paths.costliest()
    is_by_stages = stage is not None and (not spot or case.stage_share("other") < UNEXPLAINED)
    if stage and is_by_stages and (stage["share"] >= MOST or not _is_one_job(case, spot)):
        own = spot if spot and spot.share > stage["share"] - ALIKE else None
        own = spot_of_stage(case, stage) or own
        detail = f" (at {own.place})" if own else ""
        return _Cost(f"The stage {stage['name']}", stage["share"], detail, own)
    if not spot or case.stage_share("collate") > MOST:
        return None
    if spot.is_loop:
        return _Cost(spot.place, spot.share, " (with the rest of its loop)", spot)
    if (
        not case.one(schema.CallPath)
        and spot.share < MOST
        and spot.line["function"] not in ENTRY_METHODS
    ):
        lines = case.select(schema.HotLine)
        share = sum(each["share"] for each in lines if each["function"] == spot.line["function"])
        return _Cost(spot.place, share, " (with the rest of that function)", spot)
    calls = spot.line["calls"]
    return _Cost(spot.place, spot.share, f" ({calls})" if calls else "", spot)


def _is_one_job(case: Case, spot: Spot | None) -> bool:
    """Return whether the stages at `spot` are one job, like read and decode, not transforms."""
    is_traced = case.one(schema.TracedLine) is not None
    return bool(spot and is_traced and not TRANSFORMING.search(spot.words))


def spot_of_stage(case: Case, stage: schema.Stage) -> Spot | None:
    """Return the line that builds a library's transform, or None."""
    built = (each for each in case.clues("transform") if each["name"] == stage["name"])
    return spot_at(next((each["frame"] for each in built), None))


def slow_collate(case: Case) -> Finding | None:
    share = case.stage_share("collate")
    seconds = share * case.make_s
    copying = measured(case.handover["batch_bytes"]) / COPY_BYTES_PER_S
    own_time = seconds * (1 - case.queued_share)
    if share < LARGE or own_time < max(SHORTEST_COLLATE_S, SLOW_COPY * copying):
        return None
    spot = case.paths.costliest(lambda path: path["frames"][0]["function"] not in ENTRY_METHODS)
    spot = spot if spot and spot.share >= share / 3 else None
    if spot and "default_collate" in spot.line["function"] + spot.words:
        # It is slow only on lists, of which it makes a tensor for each position.
        if measured(case.handover["batch_storages"]) < MANY_STORAGES:
            return None
        spot = case.returning_line
    return case.slowdown(
        case.without(share),
        f"Collating takes {units.percent(share)} of each batch: {units.seconds(seconds)} for "
        f"{units.size(case.handover['batch_bytes'])}{f', mostly at {spot.place}' if spot else ''}.",
        IN_ONE_CALL if spot and (spot.runs or 0) >= MANY_RUNS else STACK_ONCE,
        {"share": share, "collate_s": seconds},
        explains=(*GENERIC_CODES, "tiny_samples"),
        spot=spot,
    )


def tiny_samples(case: Case) -> Finding | None:
    own_time = case.sample_s * (1 - case.queued_share)
    make_s = own_time * case.batch_size
    is_one_by_one = not (case.loader["reads_batches"] or case.loader["is_stream"])
    is_one_by_one &= (case.loader["batch_size"] or 0) > 1
    is_remote = bool(case.workers) and make_s < min(TINY_BATCH_S, 2 * case.receive_s)
    is_tiny = 0 < own_time < TINY_SAMPLE_S
    if not (is_tiny and (is_one_by_one or is_remote)) or case.headroom < case.usual_headroom:
        return None
    fixes, receiving = [], ""
    if is_remote:
        fixes.append(case.typed(num_workers=0))
        receiving = f", and taking it from a worker {units.seconds(case.receive_s)}"
    if is_one_by_one:
        fixes.append("give the dataset a __getitems__ that indexes a whole batch at once")
    left_s = max(own_time / 5, own_time - ONE_BY_ONE_S) if is_one_by_one else own_time
    if is_remote and case.batch_s:
        speedup = 1 / (1 - case.waiting + left_s * case.batch_size / case.batch_s)
    else:
        speedup = case.with_cheaper_handover(1 - left_s / own_time)
    return case.slowdown(
        speedup,
        f"A sample takes only {units.seconds(own_time)}, so the loader's own overhead is most of "
        f"the work. Making a batch takes {units.seconds(make_s)}{receiving}.",
        ", and ".join(fixes),
        {"sample_s": own_time, "receive_s": case.receive_s},
        overrides=case.overrides(num_workers=0) if is_remote else {},
        explains=GENERIC_CODES,
        spot=case.returning_line or spot_at(case.loader.get("dataset_at")),
    )


def oversized_source(case: Case) -> Finding | None:
    kept, decoded = measured(case.effort["kept_pixels"]), case.effort["decoded_pixels"]
    videos = case.select(schema.Video)
    if videos and not decoded:
        decoded = fmean(v["width"] * v["height"] for v in videos) * measured(
            case.effort["kept_frames"]
        )
    share = matching_share(case, SHRINKING)
    if videos:
        share = max(share, matching_share(case, VIDEO_DECODING))
    # Of several pictures, each may be of a sound size.
    pictures = max(1.0, decodes(case) / max(1.0, measured(case.effort["kept_frames"])))
    if not (kept and decoded) or decoded < OVERSIZED * kept * pictures or share < LARGE:
        return None
    fix = "resize the files once, ahead of training"
    if case.fast_pipeline:
        fix = f"{FAST_PIPELINE}, or {fix}"
    elif not videos:
        fix += ", or decode JPEGs at a reduced size (Image.draft)"
    return case.slowdown(
        case.without(share * (1 - kept / decoded)),
        f"Each sample decodes {units.brief(decoded / 1e6)} megapixels, which is "
        f"{units.brief(decoded / kept)} times as many as reach the model. Decoding and shrinking "
        f"them takes {units.percent(share)} of its time.{case.unevenness}",
        f"{fix}. {CHANGES_PIXELS}",
        {"decoded_pixels": decoded, "kept_pixels": kept, "share": share},
        overrides=case.fast_pipeline,
        explains=(*GENERIC_BUT_WORKERS, "wasted_reads"),
        spot=case.paths.costliest(ends_in_match(VIDEO_DECODING if videos else SHRINKING)),
    )


def sparse_keyframes(case: Case) -> Finding | None:
    """Report distant keyframes only if closer ones would spare much of a sample's time."""
    videos, kept = case.select(schema.Video), measured(case.effort["kept_frames"])
    is_counted = "video" in case.effort
    frames = frames_of(case.effort, videos) if is_counted else _frames_by_time(case, videos, kept)
    if not (frames and kept and frames.avoidable >= FRAMES_WASTED * kept):
        return None
    decoding = (
        sum(map(case.stage_share, SEEKING)) if is_counted else matching_share(case, VIDEO_DECODING)
    )
    share = decoding * frames.avoidable / (frames.decoded + CONVERTING * frames.converted)
    if share < LARGE:
        return None
    spacings = [video["keyframe_spacing"] for video in videos]
    apart = f"{units.brief(median(spacings))} frames" if spacings else "far"
    return case.slowdown(
        case.without(share),
        f"Keyframes are {apart} apart, and a seek decodes from the one before. A sample decodes "
        f"{units.brief(frames.decoded)} frames, and keeps {units.brief(kept)}.",
        "dlprof fix can cache its frames. Or re-encode with close keyframes "
        f"(ffmpeg -i IN -g 8 OUT). {CHANGES_PIXELS}",
        {
            "keyframe_spacing": median(spacings) if spacings else None,
            "decoded_frames": frames.decoded,
            "kept_frames": kept,
            "share": share,
        },
        explains=(*GENERIC_BUT_WORKERS, "head_of_line", "wasted_reads"),
        spot=case.paths.costliest(ends_in_match(VIDEO_DECODING)),
    )


def _frames_by_time(case: Case, videos: list[schema.Video], kept: float) -> Frames | None:
    """Estimate the frames of a decoder that the probes do not know, from the time that it takes."""
    if not videos or (spacing := median(e["keyframe_spacing"] for e in videos)) < SPARSE_SPACING:
        return None
    cpu_s = matching_share(case, VIDEO_DECODING) * case.sample_s * case.cpu_share
    cpu_s -= kept * median(video["convert_s"] for video in videos)
    decoded = cpu_s / max(median(video["decode_s"] for video in videos), 1e-6)
    avoidable = min(decoded - kept, spacing / 2) - NEARBY
    return Frames(min(decoded, kept * spacing), kept, avoidable)


def decodes(case: Case) -> float:
    """Return the number of pictures decoded for each sample."""
    if frames := frames_of(case.effort, case.select(schema.Video)):
        return frames.converted
    stages = (s for s in case.select(schema.Stage) if s["name"] in ("decode", "read and decode"))
    return sum(
        s["calls_per_sample"] or 0.0 for s in stages if "decode" not in "".join(s["parents"])
    )


def gc_pauses(case: Case) -> Finding | None:
    share = measured(case.effort["gc_share"])
    if share < COLLECTING or share * case.make_s < NOTICEABLE_S:
        return None
    return case.slowdown(
        case.without(share),
        f"Python's garbage collector takes {units.percent(share)} of the time to make a batch.",
        "call gc.freeze() once the dataset is built (under spawn, in worker_init_fn), and drop "
        "any gc.collect() in it",
        {"gc_share": share},
        explains=(*GENERIC_CODES, "head_of_line", "copy_on_access", "slow_collate"),
        spot=case.paths.costliest(ends_in_match(re.compile(r"gc\.collect"))),
    )


def matching_share(case: Case, pattern: re.Pattern[str]) -> float:
    """Return the share of time in the stages or the lines that match, whichever is larger."""
    stages = [stage for stage in case.select(schema.Stage) if pattern.search(stage["name"])]
    lines = [line for line in case.select(schema.HotLine) if pattern.search(line_text(line))]
    return max(sum(each["share"] for each in stages), sum(each["share"] for each in lines))
