"""Rules on the work that goes into a sample or a batch."""

import re
from statistics import fmean, median

from dlprof import units
from dlprof.analysis.diagnosis.capacity import GENERIC_CODES
from dlprof.analysis.diagnosis.case import DECODING_STAGES, FAST_PIPELINE, Case, Finding, line_text
from dlprof.analysis.diagnosis.spots import (
    ends_in_match,
    spot_at,
)
from dlprof.analysis.frames import NEARBY, Frames, frames_of
from dlprof.records import measured, schema

LARGE = 0.35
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
CHANGES_PIXELS = "That changes the pixels slightly"
# More workers are a remedy of their own, and one that leaves the data as it is.
GENERIC_BUT_WORKERS = tuple(code for code in GENERIC_CODES if code != "too_few_workers")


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
        case.at_best(share * (1 - kept / decoded)),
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
        case.at_best(share),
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
    stages = (s for s in case.select(schema.Stage) if s["name"] in DECODING_STAGES)
    return sum(
        s["calls_per_sample"] or 0.0 for s in stages if "decode" not in "".join(s["parents"])
    )


def gc_pauses(case: Case) -> Finding | None:
    share = measured(case.effort["gc_share"])
    if share < COLLECTING or share * case.make_s < NOTICEABLE_S:
        return None
    return case.slowdown(
        case.at_best(share),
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
