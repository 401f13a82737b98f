"""Rules on wasted work: what is repeated for every sample, and bytes that are read but not used."""

import re
from dataclasses import replace

from dlprof import units
from dlprof.analysis.diagnosis.capacity import GENERIC_CODES
from dlprof.analysis.diagnosis.case import DECODING_STAGES, Case, Finding
from dlprof.analysis.diagnosis.spots import Spot, ends_in_match, lines_of
from dlprof.analysis.diagnosis.work import (
    CONVERTING,
    GENERIC_BUT_WORKERS,
    LARGE,
    NOTICEABLE_S,
    decodes,
)
from dlprof.analysis.frames import frames_of
from dlprof.records import measured, schema

REPEATING = 0.25
WASTEFUL, WASTED_BYTES = 10.0, 32 << 10
DECODING = re.compile(r"decode|imread|Image", re.IGNORECASE)
LOADING = re.compile(
    r"(read|recv|open|load|fromfile|fetch|copy|clone|array|download)\w*\(|socket|http|h5py|zarr|arrow|mmap",
    re.IGNORECASE,
)
SYMPTOMS = (*GENERIC_BUT_WORKERS, "slow_collate", "gc_pauses", "thread_oversubscription")
ONCE = (
    "do this once and keep it: in __init__, or for a file or a connection, on its first use in "
    "each worker. dlprof fix can try that for a call"
)
REPETITIONS: dict[schema.Repetition, tuple[str, str]] = {
    "result": ("gives the same result every time", ONCE),
    "setup": ("is set up with the same arguments every time", ONCE),
    "few_results": (
        "gives the same few results again and again",
        "do this once for each of them, and keep the results (functools.lru_cache)",
    ),
}
# A copy is made in order to be changed, so it cannot be kept.
COPYING, COPY_LESS = re.compile(r"(copy|clone)$"), "copy only the part that a sample changes"
READ_LESS = "read only the part that a sample uses, or store the data in pieces of that size"
# By the library that the line calls.
HINTS = {
    r"torch\.(serialization|load)": "if these were saved as views, each file holds its whole "
    "storage, so save tensor.clone(); otherwise use torch.load(..., mmap=True)",
    "h5py|zarr": "index the dataset itself, not a copy of it, and make its chunks the shape of one "
    "read, since a read unpacks whole chunks",
    "parquet|pyarrow|read_csv": "name the columns that are used, and read a row group once for all "
    "its samples",
    r"np\.load|numpy.*\.load|npyio": "keep arrays as .npy, and use np.load(..., mmap_mode='r')",
    "soundfile|torchaudio|librosa": "read only the frames that are used, by their start and count",
    "decord|torchcodec": "choose the frames first, and ask the decoder for only those",
    "requests|urllib|boto|http": "ask for only the bytes that are used, with a Range header",
}


def repeated_work(case: Case) -> Finding | None:
    repeated = [each for each in case.select(schema.TracedLine) if each["repeats"]]
    outermost = [each for each in repeated if not any(_holds(other, each) for other in repeated)]
    spots = [(case.paths.of(each), each) for each in outermost]
    share = min(1.0, sum(spot.share for spot, _ in spots))
    if share < REPEATING or share * case.make_s < NOTICEABLE_S:
        return None
    spot, line = max(spots, key=lambda each: each[0].share)
    call = line["call"] or spot.line["calls"]
    what, fix = REPETITIONS[measured(line["repeats"])]
    fix = COPY_LESS if COPYING.search(call or "") else fix
    others = "" if spot.share > share - 0.05 else "With other such lines, "
    takes = f"{others}that" if others else "That"
    return case.slowdown(
        case.at_best(share),
        f"{spot.place}{f' ({call})' if call else ''} {what}, in the "
        f"{line['compared']} runs that were compared. {takes} takes {units.percent(share)} of each "
        f"sample, {units.seconds(share * case.sample_s)}.",
        fix,
        {"share": share, "repeats": line["repeats"], "compared": line["compared"], "call": call},
        explains=(*SYMPTOMS, "wasted_reads") if share >= LARGE else ("hot_spot",),
        precedes=GENERIC_CODES,  # a freshly built object is often slow to use, too
        spot=spot,
    )


def _holds(outer: schema.TracedLine, inner: schema.TracedLine) -> bool:
    """Return whether `outer` contains `inner`. A line contains its calls, and all that they run."""
    own, other = lines_of(outer["frames"]), lines_of(inner["frames"])
    if own == other:
        return outer["call"] is None and inner["call"] is not None
    return other[: len(own)] == own


def wasted_reads(case: Case) -> Finding | None:
    return _unused_pictures(case) or _unused_bytes(case)


def _unused_pictures(case: Case) -> Finding | None:
    decoded, kept = decodes(case), measured(case.effort["kept_frames"])
    spot = case.paths.costliest(ends_in_match(DECODING))
    # Frames that are not used still have to be decoded on the way, but not converted.
    stages = ("seek and decode", "convert") if "video" in case.effort else DECODING_STAGES
    share = sum(map(case.stage_share, stages))
    if not spot or decoded < WASTEFUL * max(1.0, kept) or max(share, spot.share) < LARGE:
        return None
    # Whatever else that line does to the pictures is wasted with them.
    through = (e for e in case.paths.all if lines_of([spot.line])[0] in lines_of(e["frames"]))
    share = max(share, sum(each["share"] for each in through))
    return case.slowdown(
        case.at_best(share * _spared(case, kept / decoded)),
        f"Each sample decodes {units.count(decoded, 'picture')} and returns {units.brief(kept)}. "
        f"That takes {units.percent(share)} of its time, at {spot.place}.",
        "select the columns, cameras or frames that are used before they are decoded",
        {"decodes": decoded, "kept_frames": kept, "share": share},
        explains=(*SYMPTOMS, "oversized_source"),
        precedes=("too_few_workers",),
        spot=spot,
    )


def _unused_bytes(case: Case) -> Finding | None:
    handover = case.handover
    size = measured(handover["batch_bytes"]) - handover.get("batch_unused_bytes", 0.0)
    used = size / measured(handover.get("batch_samples", case.batch_size) or None)
    least = max(WASTEFUL * used, WASTED_BYTES)
    lines = [each for each in case.select(schema.TracedLine) if each["call"] is None]
    taken = {lines_of(each["frames"]): _bytes_loaded(case, each) for each in lines}
    wasteful = [key for key, (_, amount) in taken.items() if amount >= least]

    def is_wasteful(path: schema.CallPath) -> bool:
        return any(lines_of(path["frames"])[: len(key)] == key for key in wasteful)

    share = sum(path["share"] for path in case.paths.all if is_wasteful(path))
    spot = case.paths.costliest(is_wasteful)
    if not (spot and used) or share < LARGE or share * case.make_s < NOTICEABLE_S:
        return None
    along = [taken[key] for key in wasteful if lines_of(spot.path)[: len(key)] == key]
    verb, amount = max(along, key=lambda each: each[1])
    hint = _hint(spot)
    # The function that is given the whole, and passes on a part, is the one to change.
    outer = min((key for key in wasteful if lines_of(spot.path)[: len(key)] == key), key=len)
    if taken[outer][0] == "loads":
        spot = replace(spot, line=spot.path[len(outer) - 1])
    return case.slowdown(
        case.at_best(share * _spared(case, used / amount)),
        f"{spot.place} {verb} {units.size(amount)} for each sample, and a sample is "
        f"{units.size(used)}. That takes {units.percent(share)} of its time.",
        f"{hint}. If all of it is needed, store the smaller result",
        {"taken_bytes": amount, "used_bytes": used, "share": share},
        explains=(*SYMPTOMS, "head_of_line"),
        precedes=("too_few_workers", "memory_growth"),  # large pieces that come and go leave gaps
        spot=spot,
    )


def _spared(case: Case, kept: float) -> float:
    """Return the share of a read that would go. Frames of video that are not converted may still
    have to be decoded on the way to others, so half of those count."""
    frames, used = frames_of(case.effort, case.select(schema.Video)), case.effort["kept_frames"]
    if not (frames and used):
        return 1 - kept
    spared = CONVERTING * max(0.0, frames.converted - used) + max(0.0, frames.decoded - used) / 2
    return spared / (frames.decoded + CONVERTING * frames.converted)


def _bytes_loaded(case: Case, line: schema.TracedLine) -> tuple[str, float]:
    """Return a verb and the bytes that a line takes in. Bytes that it makes count only if it loads
    or copies, since features may well be smaller than their source."""
    own = (e for e in case.select(schema.TracedLine) if e["frames"] == line["frames"])
    made = max(each["made_bytes"] for each in own)
    is_loading = line["read_bytes"] > 0 or LOADING.search(case.paths.of(line).words)
    if is_loading and made > 1.5 * line["read_bytes"]:
        return "loads", made
    return "reads", line["read_bytes"]


def _hint(spot: Spot) -> str:
    return next((hint for name, hint in HINTS.items() if re.search(name, spot.words)), READ_LESS)
